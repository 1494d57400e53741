package harness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"stagefs/internal/api"
	"stagefs/internal/testkit/testenv"
)

// patience bounds every wait. It is there to catch hangs.
const patience = 30 * time.Second

// Options says how to run a daemon.
type Options struct {
	// Dir holds the log, the configuration and what is not placed elsewhere.
	// Launch needs it; Start makes one.
	Dir                     string
	Mount, CacheDir, Socket string // given as flags; in Dir by default

	Sources []string // templates
	Roots   []string
	Config  string // the text of a configuration file
	Single  string // if set, run `stagefs mount` on this directory or archive

	Binary  string   // the stagefs that the daemon and its commands run; Build's if empty
	Args    []string // more flags
	Env     []string
	User    *User    // who runs it, and then owns Dir
	Wrapper []string // a command that execs the daemon, such as prlimit
}

// Process is a daemon, and its successors on the same directories. Its Options may
// be changed before Start. Start, Stop, Kill and Close must not overlap.
type Process struct {
	Options
	Client *api.Client

	leader *os.Process
	exited chan struct{}
	code   int // valid once exited is closed
}

func newProcess(opts Options) *Process {
	opts.Mount = cmp.Or(opts.Mount, filepath.Join(opts.Dir, "mnt"))
	opts.CacheDir = cmp.Or(opts.CacheDir, filepath.Join(opts.Dir, "cache"))
	opts.Socket = cmp.Or(opts.Socket, filepath.Join(opts.Dir, "sock"))
	return &Process{Options: opts, Client: api.NewClient(opts.Socket)}
}

// Launch starts a daemon and waits until its socket answers.
func Launch(opts Options) (*Process, error) {
	p := newProcess(opts)
	if err := p.Start(); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// ConfigPath is where Options.Config is written.
func (p *Process) ConfigPath() string { return filepath.Join(p.Dir, "stagefs.toml") }

func (p *Process) logPath() string { return filepath.Join(p.Dir, "log") }

// Log is what every run so far has printed.
func (p *Process) Log() string {
	data, err := os.ReadFile(p.logPath())
	if err != nil {
		return err.Error()
	}
	return string(data)
}

func (p *Process) commandLine() ([]string, error) {
	binary := p.Binary
	if binary == "" {
		var err error
		if binary, err = Build(); err != nil {
			return nil, err
		}
	}
	// The file is always named, so that the machine's own is never read.
	args := []string{binary, "daemon", "--config", p.ConfigPath(), "--mount", p.Mount}
	if p.Single != "" {
		args = []string{binary, "mount", p.Single, p.Mount}
	}
	args = append(args, "--cache-dir", p.CacheDir, "--socket", p.Socket)
	for _, source := range p.Sources {
		args = append(args, "--source", source)
	}
	for _, root := range p.Roots {
		args = append(args, "--root", root)
	}
	return slices.Concat(p.Wrapper, args, p.Args), nil
}

// Start starts the daemon, which must not be running, and waits until its socket answers.
func (p *Process) Start() error {
	if p.Running() {
		return errors.New("the daemon is already running")
	}
	args, err := p.commandLine()
	if err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(p.Dir, 0o755), os.WriteFile(p.ConfigPath(), []byte(p.Config), 0o644)); err != nil {
		return err
	}
	if u := p.User; u != nil {
		if err := os.Chown(p.Dir, int(u.UID), int(u.GID)); err != nil {
			return err
		}
	}
	if err := p.spawn(args); err != nil {
		return err
	}
	_, err = p.WaitServing(0)
	return err
}

func (p *Process) spawn(args []string) error {
	log, err := os.OpenFile(p.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd, err := Command{Program: args[0], Args: args[1:], Env: p.Env, User: p.User}.Cmd(context.Background())
	if err != nil {
		return err
	}
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr.Pdeathsig = syscall.SIGTERM
	started, exited := make(chan error), make(chan struct{})
	go func() {
		runtime.LockOSThread() // Pdeathsig follows the thread that forked
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait()
			p.code = exitCode(cmd.ProcessState)
			close(exited)
		}
	}()
	if err := <-started; err != nil {
		return err
	}
	p.leader, p.exited = cmd.Process, exited
	return nil
}

// WaitServing waits until a process other than old answers on the socket, and returns its ID.
func (p *Process) WaitServing(old int) (int, error) {
	for start := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		info, err := p.Client.Info(ctx)
		cancel()
		switch {
		case !p.Running():
			return 0, fmt.Errorf("the daemon exited %d:\n%s", p.code, tail(p.Log()))
		case err == nil && info.PID != old:
			return info.PID, nil
		case time.Since(start) > patience:
			return 0, errors.Join(fmt.Errorf("no new process served within %v:\n%s", patience, tail(p.Log())), err)
		}
	}
}

func tail(log string) string {
	const most = 32 << 10
	if len(log) > most {
		return "…" + log[len(log)-most:]
	}
	return log
}

// Running reports whether the process that was started is still there.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return p.leader != nil
	}
}

// PID is the process that was started. It keeps the mounts, while a child of it serves them.
func (p *Process) PID() int { return p.leader.Pid }

// PIDs lists the process that was started and all its descendants.
func (p *Process) PIDs() []int {
	if !p.Running() {
		return nil
	}
	children := map[int][]int{}
	all, _ := procfs.AllProcs()
	for _, proc := range all {
		if stat, err := proc.Stat(); err == nil {
			children[stat.PPID] = append(children[stat.PPID], proc.PID)
		}
	}
	pids := []int{p.PID()}
	for i := 0; i < len(pids); i++ {
		pids = append(pids, children[pids[i]]...)
	}
	return pids
}

// Gone reports whether every thread of a process has ended, and so its files are closed.
func Gone(pid int) bool {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return true
	}
	stat, err := proc.Stat()
	return err != nil || stat.State == "Z" && stat.NumThreads == 1
}

// Signal signals the process that was started.
func (p *Process) Signal(sig syscall.Signal) error { return p.leader.Signal(sig) }

// Wait waits for the daemon to exit, and returns its exit code.
func (p *Process) Wait() (int, error) {
	select {
	case <-p.exited:
		return p.code, nil
	case <-time.After(patience):
		return 0, fmt.Errorf("the daemon did not exit within %v", patience)
	}
}

// Stop sends SIGTERM, and requires that the daemon exits 0 and leaves no mount.
func (p *Process) Stop() error {
	if err := p.Signal(syscall.SIGTERM); err != nil {
		return fmt.Errorf("stopping the daemon: %w", err)
	}
	code, err := p.Wait()
	if err != nil {
		// A stack dump from every process says where it was stuck.
		for _, pid := range slices.Backward(p.PIDs()) {
			_ = syscall.Kill(pid, syscall.SIGQUIT)
			time.Sleep(200 * time.Millisecond)
		}
		return errors.Join(err, p.Kill())
	}
	mounts, err := testenv.Mounts(p.Mount)
	if err == nil && (code != 0 || len(mounts) > 0) {
		err = fmt.Errorf("after SIGTERM the daemon exited %d and left the mounts %q", code, mounts)
	}
	return err
}

// Kill ends all of the daemon's processes with SIGKILL, which leaves a dead mount.
func (p *Process) Kill() error {
	if !p.Running() {
		return nil
	}
	_ = p.Signal(syscall.SIGSTOP) // or it could start another child meanwhile
	pids := p.PIDs()
	_ = syscall.Kill(-p.PID(), syscall.SIGKILL)
	for _, pid := range pids {
		_ = syscall.Kill(pid, syscall.SIGKILL)
	}
	for start := time.Now(); len(pids) > 0; pids = slices.DeleteFunc(pids, Gone) {
		if time.Since(start) > patience {
			return fmt.Errorf("SIGKILL did not end the processes %v", pids)
		}
		time.Sleep(2 * time.Millisecond)
	}
	_, err := p.Wait()
	return err
}

// Close stops the daemon if it runs, and clears its mounts. It reports an unclean stop or a data race.
func (p *Process) Close() (err error) {
	if p.Running() {
		err = p.Stop()
	}
	if _, report, found := strings.Cut(p.Log(), raceReport); found {
		err = errors.Join(err, fmt.Errorf("the daemon had a data race:%.6000s", report))
	}
	return errors.Join(err, testenv.Detach(p.Mount))
}

// Command is a stagefs command that talks to this daemon, as the user who runs it.
func (p *Process) Command(args ...string) Command {
	return Command{Program: p.Binary, Args: args, Env: []string{"STAGEFS_SOCKET=" + p.Socket}, User: p.User}
}
