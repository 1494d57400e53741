package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
	"stagefs/internal/text"
)

const (
	// drillPlain makes every cold read reach the daemon through the main mount.
	drillPlain = "seal = false\nwarm = false\n"
	// drillPatience only catches hangs.
	drillPatience = 30 * time.Second
)

var (
	drillSmall = testtree.Flat{Files: 24, Size: 30_000, PerDir: 8, Seed: 1}
	drillLarge = testtree.Flat{Files: 2, Size: 4<<20 + 123, Seed: 2}
)

// drill is a root daemon over a NAS, for rehearsing faults. Each dataset has the one version v1.
type drill struct {
	*harness.Daemon
	t   *testing.T
	nas *testnas.NAS
}

// newDrill prepares a daemon that has not started. Only what a test stages or reads becomes local.
func newDrill(t *testing.T, opts harness.Options) *drill {
	t.Helper()
	return newDrillOn(t, testnas.Options{}, opts)
}

func newDrillOn(t *testing.T, nasOptions testnas.Options, opts harness.Options) *drill {
	t.Helper()
	testenv.NeedRoot(t)
	nas := testnas.New(t, nasOptions)
	opts.Sources = append(opts.Sources, nas.Path("{dataset}", "{version}"))
	opts.Config = "hot_files = 0\n" + opts.Config
	return &drill{harness.New(t, opts), t, nas}
}

func startDrill(t *testing.T, config string) *drill {
	t.Helper()
	d := newDrill(t, harness.Options{Config: config})
	d.Start()
	return d
}

func (d *drill) must(err error) {
	d.t.Helper()
	if err != nil {
		d.t.Fatal(err)
	}
}

func (d *drill) origin(dataset string, elem ...string) string {
	return d.nas.BackingPath(dataset, "v1", filepath.Join(elem...))
}

// offer puts a dataset on the NAS, and returns its path in the mount.
func (d *drill) offer(dataset string, files testtree.Flat) string {
	d.t.Helper()
	d.must(files.Write(d.origin(dataset)))
	return d.Path(dataset, "v1")
}

func (d *drill) ready(dataset string, files testtree.Flat) string {
	d.t.Helper()
	path := d.offer(dataset, files)
	d.must(d.stage(d.t.Context(), dataset, api.StageRequest{}))
	return path
}

func (d *drill) stage(ctx context.Context, dataset string, r api.StageRequest) error {
	ctx, cancel := context.WithTimeout(ctx, drillPatience)
	defer cancel()
	r.Refs = []text.Raw{text.Raw(dataset + "@v1")}
	_, err := d.Client.Stage(ctx, r, nil)
	return err
}

func (d *drill) tryEvict(ctx context.Context, dataset string) error {
	ctx, cancel := context.WithTimeout(ctx, drillPatience)
	defer cancel()
	_, err := d.Client.Evict(ctx, api.EvictRequest{RefRequest: api.RefRequest{Ref: text.Raw(dataset + "@v1")}})
	return err
}

// evict insists, since a child that another test forks holds this process's files until it execs.
func (d *drill) evict(dataset string) {
	d.t.Helper()
	d.until(func() error { return d.tryEvict(d.t.Context(), dataset) })
}

// until waits for check to pass, and else fails with its last error.
func (d *drill) until(check func() error) {
	d.t.Helper()
	err := check()
	for start := time.Now(); err != nil && time.Since(start) < drillPatience; err = check() {
		time.Sleep(20 * time.Millisecond)
	}
	d.must(err)
}

func (d *drill) waitMetric(want float64, name string, labels ...string) {
	d.t.Helper()
	d.until(func() error {
		if got := d.Metric(name, labels...); got != want {
			return fmt.Errorf("%s%q is %v, want %v", name, labels, got, want)
		}
		return nil
	})
}

func (d *drill) wantState(dataset string, want api.State) api.Status {
	d.t.Helper()
	status := d.Status(dataset + "@v1")
	if status.State != want {
		d.t.Fatalf("%s is %s, want %s: %+v", dataset, status.State, want, status)
	}
	return status
}

func (d *drill) wantServed(dataset, want string) {
	d.t.Helper()
	if got := d.Status(dataset + "@v1").Served; got != want {
		d.t.Fatalf("%s is served as %q, want %q", dataset, got, want)
	}
}

func (d *drill) wantHTTP(path string, want int) {
	d.t.Helper()
	if got, body, err := d.Get(path); err != nil || got != want {
		d.t.Fatalf("%s answered %d %q (%v), want %d", path, got, body, err, want)
	}
}

func (d *drill) waitHung() {
	d.t.Helper()
	harness.Eventually(d.t, "a request to hang on the NAS", func() bool { return d.nas.Counts().Hung > 0 })
}

// dataFiles lists the cache's segments and large files.
func (d *drill) dataFiles() []string {
	segments, _ := filepath.Glob(filepath.Join(d.CacheDir, "gen", "*", "seg-*"))
	large, _ := filepath.Glob(filepath.Join(d.CacheDir, "gen", "*", "file-*"))
	return append(segments, large...)
}

// waitOnlyData waits until the cache holds no data but these files.
func (d *drill) waitOnlyData(want []string) {
	d.t.Helper()
	d.until(func() error {
		if got := d.dataFiles(); !slices.Equal(got, want) {
			return fmt.Errorf("the cache holds %q, want %q", got, want)
		}
		return nil
	})
}

func (d *drill) open(path string) *os.File {
	d.t.Helper()
	f, err := drillOpen(path)
	d.must(err)
	d.t.Cleanup(func() { _ = f.Close() })
	return f
}

// drillOpen keeps the file from Go's poller, whose request would hold up the runtime while nobody serves.
func drillOpen(path string) (*os.File, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// checkColdFile drops a file's pages, reads it and checks every byte. Unlike os.File it does not repeat after EINTR.
func checkColdFile(f *os.File, files testtree.Flat, i int) error {
	if err := unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
		return err
	}
	buf := make([]byte, min(files.Size+1, 256<<10))
	for off := int64(0); ; {
		n, err := unix.Pread(int(f.Fd()), buf, off)
		switch {
		case err != nil:
			return &os.PathError{Op: "read", Path: f.Name(), Err: err}
		case n == 0 && off != files.Size:
			return fmt.Errorf("%s ends at byte %d: %w", f.Name(), off, io.ErrUnexpectedEOF)
		case n == 0:
			return nil
		}
		if err := files.Check(buf[:n], i, off); err != nil {
			return fmt.Errorf("%s: %w", f.Name(), err)
		}
		off += int64(n)
	}
}

func checkColdPath(root string, files testtree.Flat, i int) error {
	f, err := drillOpen(filepath.Join(root, files.Path(i)))
	if err != nil {
		return err
	}
	return errors.Join(checkColdFile(f, files, i), f.Close())
}

func checkColdTree(root string, files testtree.Flat) (err error) {
	for i := 0; i < files.Files && err == nil; i++ {
		err = checkColdPath(root, files, i)
	}
	return err
}

func drillGo(work func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	return done
}

func (d *drill) await(what string, done <-chan error) error {
	d.t.Helper()
	select {
	case err := <-done:
		return err
	case <-time.After(drillPatience):
		d.t.Fatalf("%s still hangs after %v", what, drillPatience)
		return nil
	}
}

// spawn starts a command that ends with the test at the latest.
func (d *drill) spawn(c harness.Command) (pid int, exited <-chan error) {
	d.t.Helper()
	cmd, err := c.Cmd(d.t.Context())
	d.must(err)
	d.must(cmd.Start())
	return cmd.Process.Pid, drillGo(cmd.Wait)
}

// whileUnserved kills the serving process, and runs work before a successor can start.
func (d *drill) whileUnserved(work func()) (killed int) {
	d.t.Helper()
	killed = d.ServingPID()
	d.must(d.Signal(syscall.SIGSTOP))
	defer func() { d.must(d.Signal(syscall.SIGCONT)) }()
	d.must(syscall.Kill(killed, syscall.SIGKILL))
	harness.Eventually(d.t, "the serving process to die", func() bool {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", killed))
		return err != nil || strings.Contains(string(status), "(zombie)") && strings.Contains(string(status), "Threads:\t1\n")
	})
	work()
	return killed
}

func (d *drill) waitSuccessor(old int) {
	d.t.Helper()
	_, err := d.WaitServing(old)
	d.must(err)
}

// drillTrigger is the file that STAGEFS_FAULT names.
type drillTrigger string

func newTrigger(t *testing.T) drillTrigger {
	return drillTrigger(filepath.Join(testenv.TempDir(t), "fault"))
}

func (f drillTrigger) env() []string { return []string{"STAGEFS_FAULT=" + string(f)} }

func (f drillTrigger) arm(action string, step int) error {
	_ = os.Remove(string(f) + ".hit")
	next := string(f) + ".next"
	return errors.Join(os.WriteFile(next, fmt.Appendf(nil, "%s %d", action, step), 0o600), os.Rename(next, string(f)))
}

func (f drillTrigger) hit() bool {
	_, err := os.Stat(string(f) + ".hit")
	return err == nil
}

// disarm reports whether the fault struck.
func (f drillTrigger) disarm() bool { return os.Remove(string(f)) != nil }

func drillCount(full, short int) int {
	if testing.Short() {
		return short
	}
	return full
}
