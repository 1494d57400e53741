package lease

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/prometheus/procfs"
)

// Process is one process of one boot, whatever becomes of its number. It stays the same across an exec.
type Process struct {
	PID   int    `json:"pid"`
	Start string `json:"start"` // clock ticks since boot, "@", and the boot's ID
}

// ProcessOf returns the process that has this number now, or the zero Process if it is gone or a zombie.
func ProcessOf(pid int) Process {
	p, _ := findProcess(pid) // zero with an error
	return p
}

// Alive reports whether the process still runs. One that cannot be looked up for the
// moment counts as alive, so a daemon that is out of descriptors ends no lease for that.
func (p Process) Alive() bool {
	if p.PID == 0 {
		return false
	}
	current, err := findProcess(p.PID)
	if err != nil {
		return !outOfSight(err)
	}
	return current == p
}

func findProcess(pid int) (Process, error) {
	procs, err := procfs.NewDefaultFS()
	if err != nil {
		return Process{}, err
	}
	proc, err := procs.Proc(pid)
	if err != nil {
		return Process{}, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return Process{}, err
	}
	// The state is the first thread's. That one is a zombie after its pthread_exit, and
	// for a moment while another thread calls exec, although the process lives on.
	if stat.State == "Z" && stat.NumThreads <= 1 {
		return Process{}, syscall.ESRCH
	}
	boot, err := procs.SysctlStrings("kernel.random.boot_id")
	if err != nil && !outOfSight(err) { // a container may mask /proc/sys
		return Process{}, err
	}
	start := fmt.Sprintf("%d@", stat.Starttime)
	if len(boot) > 0 {
		start += boot[0]
	}
	return Process{PID: pid, Start: start}, nil
}

// outOfSight reports whether an error of /proc means that the process is gone, or is not for this user to see.
func outOfSight(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ESRCH) || errors.Is(err, fs.ErrPermission)
}
