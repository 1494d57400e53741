package keeper

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"stagefs/internal/dying"
)

const runningBinary = "/proc/self/exe"

// outcome is how a child ended.
type outcome struct {
	code   int            // as a shell reports it
	signal syscall.Signal // 0 if it exited
}

func killedBy(signal syscall.Signal) outcome { return outcome{128 + int(signal), signal} }

func (o outcome) String() string {
	if o.signal != 0 {
		return "signal: " + o.signal.String()
	}
	return "exit code " + strconv.Itoa(o.code)
}

// child is one serving process. Its times are on the supervisor's clock.
type child struct {
	process *os.Process
	reaped  chan outcome

	ready, stopping bool
	lastPing        time.Duration

	// Once the child is known to be ending, it has until giveUpAt to be reaped.
	// After that it is taken to have ended as expected.
	ending   bool
	giveUpAt time.Duration
	expected outcome
}

// binaryPath returns the path at which an upgrade will appear. The name that the
// user ran comes first, since an upgrade may switch a symbolic link on the way.
func binaryPath() string {
	if path, err := exec.LookPath(os.Args[0]); err == nil {
		named, err1 := os.Stat(path)
		running, err2 := os.Stat(runningBinary)
		absolute, err3 := filepath.Abs(path)
		if errors.Join(err1, err2, err3) == nil && os.SameFile(named, running) {
			return absolute
		}
	}
	if path, err := os.Executable(); err == nil {
		return path
	}
	return runningBinary
}

// startChild must be called on a thread that outlives the child: the
// parent-death signal follows the thread, not the process.
func startChild(path, notify string, watchdog time.Duration, held fdSet) (*child, error) {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(protocolVars, name)
	})
	if watchdog > 0 {
		env = append(env, fmt.Sprintf("WATCHDOG_USEC=%d", watchdog.Microseconds()))
	}
	names := slices.Sorted(maps.Keys(held))
	attr := &syscall.ProcAttr{
		Env: append(env,
			"NOTIFY_SOCKET="+notify,
			fmt.Sprintf("%s=%d", supervisorVar, os.Getpid()),
			fmt.Sprintf("LISTEN_FDS=%d", len(names)),
			"LISTEN_FDNAMES="+strings.Join(names, ":")),
		Files: []uintptr{0, 1, 2},
		Sys:   &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
	}
	for _, name := range names {
		attr.Files = append(attr.Files, uintptr(held[name]))
	}
	pid, err := syscall.ForkExec(path, os.Args, attr)
	if errors.Is(err, syscall.ENOENT) {
		pid, err = syscall.ForkExec(runningBinary, os.Args, attr)
	}
	if err != nil {
		return nil, fmt.Errorf("run %q: %w", path, err)
	}
	process, err := os.FindProcess(pid)
	if err != nil {
		return nil, err
	}
	c := &child{process: process, reaped: make(chan outcome, 1)}
	go c.reap() // not waited for: a stuck child may outlast the supervisor
	return c, nil
}

func (c *child) reap() {
	state, err := c.process.Wait()
	if err != nil {
		c.reaped <- outcome{code: 1}
	} else if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		c.reaped <- killedBy(status.Signal())
	} else {
		c.reaped <- outcome{code: state.ExitCode()}
	}
}

// signal ignores failure, which means that the child has ended.
func (c *child) signal(s os.Signal) { _ = c.process.Signal(s) }

// dying reports whether the child will run no more code. Wait does not tell as
// long as one of its threads is stuck in the kernel.
func (c *child) dying() bool {
	process, err := procfs.NewProc(c.process.Pid)
	if err != nil {
		return false
	}
	stat, err := process.Stat()
	ours := err == nil && stat.PPID == os.Getpid() // /proc may belong to another pid namespace
	return ours && dying.Process(c.process.Pid)
}
