package harness

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/testenv"
)

// Daemon is a Process for a test. Where a method hides one of Process, it fails
// the test instead of returning the error.
type Daemon struct {
	*Process
	t testing.TB
}

// Start runs a daemon until the test ends, when it must stop cleanly. If the test fails, its log is printed.
// A NAS or Disk that it uses is to be made first, so that it goes last.
func Start(t testing.TB, opts Options) *Daemon {
	t.Helper()
	d := New(t, opts)
	d.Start()
	return d
}

// New is Start without the start.
func New(t testing.TB, opts Options) *Daemon {
	t.Helper()
	testenv.NeedFUSE(t)
	if opts.User != nil {
		testenv.NeedRoot(t)
	}
	if opts.Dir == "" {
		opts.Dir = testenv.TempDir(t)
	}
	d := &Daemon{newProcess(opts), t}
	t.Cleanup(func() {
		if err := d.Close(); err != nil {
			t.Error(err)
		}
		if t.Failed() {
			t.Logf("the daemon's log:\n%s", tail(d.Log()))
		}
	})
	return d
}

func (d *Daemon) must(err error) {
	d.t.Helper()
	if err != nil {
		d.t.Fatal(err)
	}
}

// Start starts the daemon, also after Stop or Kill.
func (d *Daemon) Start() { d.t.Helper(); d.must(d.Process.Start()) }

// Stop requires a clean exit on SIGTERM.
func (d *Daemon) Stop() { d.t.Helper(); d.must(d.Process.Stop()) }

// Kill ends all its processes, and leaves a dead mount.
func (d *Daemon) Kill() { d.t.Helper(); d.must(d.Process.Kill()) }

// Restart is Stop and Start. The mount is a new one.
func (d *Daemon) Restart() { d.t.Helper(); d.Stop(); d.Start() }

// ServingPID is the process that answers requests.
func (d *Daemon) ServingPID() int {
	d.t.Helper()
	pid, err := d.WaitServing(0)
	d.must(err)
	return pid
}

// Replace ends the serving process, with SIGKILL for a crash or SIGUSR2 for a
// planned restart, and waits until its successor has taken over.
func (d *Daemon) Replace(sig syscall.Signal) {
	d.t.Helper()
	old := d.ServingPID()
	d.must(syscall.Kill(old, sig))
	_, err := d.WaitServing(old)
	d.must(err)
}

// Reload writes a new configuration and sends SIGHUP. It does not wait for the effect.
func (d *Daemon) Reload(config string) {
	d.t.Helper()
	d.Config = config
	d.must(os.WriteFile(d.ConfigPath(), []byte(config), 0o644))
	d.must(d.Signal(syscall.SIGHUP))
}

// Path joins elements to the mount point.
func (d *Daemon) Path(elem ...string) string { return filepath.Join(d.Mount, filepath.Join(elem...)) }

// Run runs a stagefs command against the daemon.
func (d *Daemon) Run(args ...string) Result { d.t.Helper(); return Run(d.t, d.Command(args...)) }

// RunAs is Run as another user.
func (d *Daemon) RunAs(user User, args ...string) Result {
	d.t.Helper()
	testenv.NeedRoot(d.t)
	c := d.Command(args...)
	c.User = &user
	return Run(d.t, c)
}

// OK runs a command that must exit 0, and returns its stdout without the last newline.
func (d *Daemon) OK(args ...string) string {
	d.t.Helper()
	return strings.TrimSuffix(d.Run(args...).Want(d.t, 0).Stdout, "\n")
}

// Stage stages a reference and returns the path that was printed.
func (d *Daemon) Stage(ref string, flags ...string) string {
	d.t.Helper()
	return d.OK(append([]string{"stage", ref}, flags...)...)
}

// Status is `status REF --json`.
func (d *Daemon) Status(ref string) api.Status {
	d.t.Helper()
	return JSON[api.Status](d.t, d.Run("status", ref, "--json").Want(d.t, 0))
}

// WaitState waits until a version is in a state.
func (d *Daemon) WaitState(ref string, state api.State) (status api.Status) {
	d.t.Helper()
	Eventually(d.t, ref+" to be "+string(state), func() bool {
		status = d.Status(ref)
		return status.State == state
	})
	return status
}

// Info describes the daemon.
func (d *Daemon) Info() api.Info {
	d.t.Helper()
	info, err := d.Client.Info(d.t.Context())
	d.must(err)
	return info
}

// Metrics scrapes /metrics.
func (d *Daemon) Metrics() Metrics {
	d.t.Helper()
	m, err := d.Scrape()
	d.must(err)
	return m
}

// Metric scrapes /metrics and sums the series that match, of which there must be one:
//
//	d.Metric("stagefs_read_bytes_total", "dataset=imagenet", "result=miss")
func (d *Daemon) Metric(name string, labels ...string) float64 {
	d.t.Helper()
	sum, err := d.Metrics().Sum(name, labels...)
	d.must(err)
	return sum
}

// For returns the same daemon for a subtest, which its methods then fail.
func (d *Daemon) For(t testing.TB) *Daemon { return &Daemon{d.Process, t} }
