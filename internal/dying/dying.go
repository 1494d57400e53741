// Package dying recognises a process that has been ended and cannot finish.
//
// A thread that waits for a hung file system may be beyond any signal. Until its
// call returns, the process keeps all its descriptors, with their locks and ports,
// and cannot be reaped. But none of its threads returns to its code again.
package dying

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"

	"github.com/prometheus/procfs"
)

// The kernel's flags of a thread on its way out. One that waits for its io_uring requests is not yet exiting.
const (
	exiting      = 0x4   // PF_EXITING
	pastCoreDump = 0x8   // PF_POSTCOREDUMP, the first step of any exit from Linux 5.16
	signaled     = 0x400 // PF_SIGNALED
)

// Process reports whether a Go process exists and will run no more of its code.
//
// Its first thread tells for all: an exit or a fatal signal gives every other
// thread SIGKILL at once, and Go never ends the first one alone.
func Process(pid int) bool {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	stat, err := process.Stat()
	if err != nil {
		return false
	}
	return stat.Flags&(exiting|signaled|pastCoreDump) != 0 || killPending(pid)
}

// killPending reads the status file itself, since procfs leaves out the pending signals.
func killPending(pid int) bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return false
	}
	for line := range strings.Lines(string(status)) {
		key, value, _ := strings.Cut(line, ":")
		if key != "SigPnd" && key != "ShdPnd" {
			continue
		}
		pending, err := strconv.ParseUint(strings.TrimSpace(value), 16, 64)
		if err == nil && pending&(1<<(syscall.SIGKILL-1)) != 0 {
			return true
		}
	}
	return false
}
