package lease

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"
)

const (
	// maxAncestors bounds a lineage, which processes that end meanwhile could make a loop.
	maxAncestors = 64
	// jobPatience is how long a reader's request is held up to learn its job.
	jobPatience = 200 * time.Millisecond
	// maxStuck bounds the questions under way, with those that have outlasted it.
	maxStuck = 256
)

// Lineage is a process, its parent, and so on upwards, as far as /proc shows them.
type Lineage []Ancestor

// Ancestor is one process of a lineage.
type Ancestor struct {
	PID  int
	Name string
}

// LineageOf returns the lineage of a thread's process. It reads only status files,
// which need no lock that a process holds while it waits for a file system.
func LineageOf(tid int) (lineage Lineage) {
	for pid := tid; pid > 0 && len(lineage) < maxAncestors; {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		if err != nil {
			break
		}
		var process Ancestor
		process, pid = parseStatus(string(status))
		lineage = append(lineage, process)
	}
	return lineage
}

// parseStatus is needed since procfs leaves out the parent.
func parseStatus(status string) (process Ancestor, parent int) {
	for line := range strings.Lines(status) {
		key, value, _ := strings.Cut(line, ":")
		value = strings.TrimSpace(value)
		switch key {
		case "Name":
			process.Name = value
		case "Tgid":
			process.PID, _ = strconv.Atoi(value)
		case "PPid":
			parent, _ = strconv.Atoi(value)
			return process, parent
		}
	}
	return process, 0
}

// Has reports whether the ancestor so many generations up, with 0 for the process itself, has a process ID.
func (l Lineage) Has(up, pid int) bool { return up < len(l) && l[up].PID == pid }

// IsCommandOf reports whether the process is one that is attached to a lease, or descends from one.
func (l Lineage) IsCommandOf(lease *Lease) bool {
	for _, ancestor := range l {
		for _, attached := range lease.Attached {
			if ancestor.PID == attached.PID {
				return true
			}
		}
	}
	return false
}

// Prepares reports whether the process is the `stagefs run` that took a lease, or its launcher before that becomes the command.
func (l Lineage) Prepares(lease *Lease) bool {
	if !strings.HasPrefix(string(lease.ID), RunPrefix) || !lease.Tied() {
		return false
	}
	// The launcher is started as /proc/self/exe.
	isLauncher := len(lease.Attached) == 0 && l.Has(1, lease.Process.PID) && l[0].Name == "exe"
	return l.Has(0, lease.Process.PID) || isLauncher
}

// mountListers are programs that stat every mount of the node, and read nothing in any.
var mountListers = []string{"df", "findmnt", "fuser", "lsof"}

// ListsMounts reports whether a thread is one of those. Health checks and job scripts run them as a matter of course.
func ListsMounts(tid int) bool {
	thread, err := procfs.NewProc(tid)
	if err != nil {
		return false
	}
	name, _ := thread.Comm() // empty with an error
	return slices.Contains(mountListers, name)
}

// JobFinder tells in which Slurm job a process runs. It is safe for concurrent use.
type JobFinder struct{ asking atomic.Int32 }

// JobOf goes by the step that a process descends from, and without one by its environment. It returns "" if it cannot tell.
//
// Reading an environment hangs while that process waits for some requests, perhaps for the very one that asks. Hence the patience.
func (f *JobFinder) JobOf(l Lineage) string {
	if f.asking.Add(1) > maxStuck || len(l) == 0 {
		f.asking.Add(-1)
		return ""
	}
	found := make(chan string, 1)
	go func() { // nobody waits for it: it may be stuck in the kernel
		defer f.asking.Add(-1)
		found <- l.job()
	}()
	select {
	case job := <-found:
		return job
	case <-time.After(jobPatience):
		return ""
	}
}

func (l Lineage) job() string {
	ask := func(pid int, question func(procfs.Proc) (string, error)) string {
		p, err := procfs.NewProc(pid)
		if err != nil {
			return ""
		}
		job, _ := question(p) // empty with an error
		return job
	}
	for _, ancestor := range l {
		if ancestor.Name != "slurmstepd" {
			continue
		}
		if job := ask(ancestor.PID, stepOf); job != "" {
			return job
		}
	}
	return ask(l[0].PID, claimOf)
}
