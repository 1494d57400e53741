package testenv

import (
	"log"
	"os"
	"runtime"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// refuseVariable makes a test binary the wrapper that Refusing returns.
const refuseVariable = "TESTENV_REFUSE"

// Refusing returns a command that runs its arguments with one system call failing
// with EPERM, as under a container's seccomp profile.
func Refusing(call int) []string {
	self, _ := os.Executable() // the command then fails, and says so
	return []string{"env", refuseVariable + "=" + strconv.Itoa(call), self}
}

func init() {
	call, err := strconv.Atoi(os.Getenv(refuseVariable))
	if err != nil {
		return
	}
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: uint32(call), Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	runtime.LockOSThread()
	_ = os.Unsetenv(refuseVariable)
	if err = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err == nil {
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
			err = errno
		} else {
			err = unix.Exec(os.Args[1], os.Args[1:], os.Environ())
		}
	}
	log.Fatalf("running %q without system call %d: %v", os.Args[1:], call, err)
}
