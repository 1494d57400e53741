package keeper

import (
	"os"

	"golang.org/x/sys/unix"
)

// fdSet owns descriptors, at most one under each name.
type fdSet map[string]int

func (s fdSet) put(name string, fd int) {
	s.drop(name)
	s[name] = fd
}

func (s fdSet) drop(name string) {
	if fd, ok := s[name]; ok {
		_ = unix.Close(fd)
		delete(s, name)
	}
}

func (s fdSet) dropAll() {
	for name := range s {
		s.drop(name)
	}
}

func duplicate(fd int) (int, error) {
	return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, firstFD)
}

// sameOpenFile reports whether a and b are known to be copies of one descriptor.
// Comparing inodes would not do: all FUSE connections share that of /dev/fuse.
func sameOpenFile(a, b int) bool {
	const dupfdQuery, kcmpFile = 1027, 0 // F_DUPFD_QUERY (Linux 6.10), KCMP_FILE
	if same, err := unix.FcntlInt(uintptr(a), dupfdQuery, b); err == nil {
		return same == 1
	}
	pid := uintptr(os.Getpid())
	order, _, errno := unix.Syscall6(unix.SYS_KCMP, pid, pid, kcmpFile, uintptr(a), uintptr(b), 0)
	return errno == 0 && order == 0
}

// validName applies systemd's rule for FDNAME.
func validName(name string) bool {
	for _, c := range []byte(name) {
		if c < ' ' || c > '~' || c == ':' {
			return false
		}
	}
	return name != "" && len(name) <= 255
}
