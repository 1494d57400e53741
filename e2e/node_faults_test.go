package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

// whileUnserved kills the serving process, and runs work before a successor can start.
func (n *node) whileUnserved(work func()) (killed int) {
	n.t.Helper()
	killed = n.ServingPID()
	n.must(n.Signal(syscall.SIGSTOP))
	defer func() { n.must(n.Signal(syscall.SIGCONT)) }()
	n.waitStopped(n.PID())
	n.must(syscall.Kill(killed, syscall.SIGKILL))
	harness.Eventually(n.t, "the serving process to die", func() bool { return harness.Gone(killed) })
	work()
	return killed
}

// waitStopped follows a SIGSTOP, after which a process's other threads run on until one has taken the signal.
func (n *node) waitStopped(pid int) {
	n.t.Helper()
	harness.Eventually(n.t, "a process to stop", func() bool {
		stat, err := n.process(pid).Stat()
		return err == nil && stat.State == "T"
	})
}

func (n *node) process(pid int) procfs.Proc {
	n.t.Helper()
	proc, err := procfs.NewProc(pid)
	n.must(err)
	return proc
}

func (n *node) waitSuccessor(old int) {
	n.t.Helper()
	_, err := n.WaitServing(old)
	n.must(err)
}

// faultTrigger is the file that STAGEFS_FAULT names.
type faultTrigger string

func newTrigger(t *testing.T) faultTrigger {
	return faultTrigger(filepath.Join(testenv.TempDir(t), "fault"))
}

func (f faultTrigger) env() []string { return []string{"STAGEFS_FAULT=" + string(f)} }

func (f faultTrigger) arm(action string, step int, uncounted ...string) error {
	_ = os.Remove(string(f) + ".hit")
	next := string(f) + ".next"
	return errors.Join(os.WriteFile(next, fmt.Appendf(nil, "%s %d %s", action, step, strings.Join(uncounted, " ")), 0o600), os.Rename(next, string(f)))
}

func (f faultTrigger) hit() bool {
	_, err := os.Stat(string(f) + ".hit")
	return err == nil
}

// disarm reports whether the fault struck.
func (f faultTrigger) disarm() bool {
	_ = os.Remove(string(f)) // a fault that struck has renamed it
	return f.hit()
}
