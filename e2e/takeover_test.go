package e2e

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
)

func (d *drill) needResend() {
	d.t.Helper()
	if !d.Info().Resend {
		testenv.Missing(d.t, "the kernel cannot send FUSE requests again")
	}
}

func (d *drill) needPassthrough() {
	d.t.Helper()
	if !d.Info().Passthrough {
		testenv.Missing(d.t, "the kernel has no FUSE passthrough")
	}
}

func TestTakeoverSealsWhatWasWaitingForThat(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "warm = false\n")
	file := d.open(filepath.Join(d.offer("data", drillSmall), drillSmall.Path(0)))
	d.Stage("data@v1")
	d.wantServed("data", "main")
	d.Replace(syscall.SIGUSR2)
	d.must(file.Close())
	harness.Eventually(t, "the version to be sealed", func() bool { return d.Status("data@v1").Served == "sealed" })
}

func TestTakeoverOfManyKillsUnderReaders(t *testing.T) {
	d := startDrill(t, "warm = false\n")
	d.needResend()
	shards := testtree.Flat{Files: 3, Size: 2<<20 + 4097, Seed: 3}
	unstaged := testtree.Flat{Files: 1500, Size: 5000, PerDir: 50, Seed: 4}
	// Large files beside them keep small ones on the main mount.
	d.must(shards.Write(d.origin("main", "shards")))
	targets := []struct {
		root  string
		files testtree.Flat
	}{
		{d.ready("main", drillSmall), drillSmall}, {d.ready("sealed", drillSmall), drillSmall},
		{d.ready("shards", shards), shards}, {d.offer("unstaged", unstaged), unstaged},
	}
	d.wantServed("sealed", "sealed")
	passthrough := d.Info().Passthrough
	if passthrough {
		d.wantServed("main", "main")
	}

	var readers sync.WaitGroup
	var stop atomic.Bool
	var reads [16]atomic.Int64
	failures := make([]error, len(reads))
	defer stop.Store(true)
	for r := range reads {
		readers.Go(func() {
			target, random := targets[r%len(targets)], rand.New(rand.NewPCG(1, uint64(r)))
			for !stop.Load() && failures[r] == nil {
				failures[r] = checkColdPath(target.root, target.files, random.IntN(target.files.Files))
				reads[r].Add(1)
				time.Sleep(time.Duration(target.files.Size) * 5) // leaves the successor some processor time
			}
		})
	}
	kills, random := drillCount(100, 8), rand.New(rand.NewPCG(2, 0))
	var pauses []time.Duration
	for range kills {
		time.Sleep(time.Duration(random.IntN(20)) * time.Millisecond)
		old, began := d.ServingPID(), time.Now()
		d.must(syscall.Kill(old, syscall.SIGKILL))
		d.waitSuccessor(old)
		d.must(d.await("a read", drillGo(func() error { return checkColdPath(targets[0].root, drillSmall, 0) })))
		pauses = append(pauses, time.Since(began))
	}
	d.must(checkColdPath(targets[2].root, shards, 0))
	stop.Store(true)
	d.must(d.await("a reader", drillGo(func() error { readers.Wait(); return errors.Join(failures...) })))

	var total int64
	for r := range reads {
		if total += reads[r].Load(); reads[r].Load() < 2 {
			t.Errorf("reader %d read only %d files", r, reads[r].Load())
		}
	}
	slices.Sort(pauses)
	median := pauses[kills/2]
	t.Logf("%d kills, %d files checked; from a kill to the end of the next read: median %v, longest %v", kills, total, median, pauses[kills-1])
	if median >= time.Second {
		t.Errorf("the median pause is %v, want under 1s", median)
	}
	if passthrough && d.Metric("stagefs_passthrough_opens_total", "dataset=shards") == 0 {
		t.Error("the last successor does not use passthrough")
	}
	d.waitMetric(float64(kills), "stagefs_takeovers")
	d.waitMetric(0, "stagefs_open_handles")
	for _, dataset := range []string{"main", "sealed", "shards", "unstaged"} {
		d.evict(dataset)
	}
	d.waitOnlyData(nil)
}

// drillHolder is what a job holds on to in one version.
type drillHolder struct {
	root, bind string
	files      testtree.Flat
	file       *os.File
	mapping    []byte
	shell      int // a process whose working directory is the version
}

func (d *drill) hold(root string, files testtree.Flat) drillHolder {
	d.t.Helper()
	h := drillHolder{root: root, files: files, bind: testenv.TempDir(d.t), file: d.open(filepath.Join(root, files.Path(0)))}
	var err error
	h.mapping, err = unix.Mmap(int(h.file.Fd()), 0, int(files.Size), unix.PROT_READ, unix.MAP_SHARED)
	d.must(err)
	d.t.Cleanup(func() { _ = unix.Munmap(h.mapping) })
	d.must(unix.Mount(root, h.bind, "", unix.MS_BIND, ""))
	h.shell, _ = d.spawn(harness.Command{Program: "sleep", Args: []string{"600"}, Dir: root})
	return h
}

// checkMapping has the kernel touch the pages, so that a bad one is an error and not a SIGBUS.
func (h drillHolder) checkMapping() error {
	fd, err := unix.MemfdCreate("copy", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	scratch, data := os.NewFile(uintptr(fd), "copy"), make([]byte, len(h.mapping))
	defer scratch.Close()
	dropped := errors.Join(unix.Madvise(h.mapping, unix.MADV_DONTNEED), unix.Fadvise(int(h.file.Fd()), 0, 0, unix.FADV_DONTNEED))
	_, wrote := scratch.Write(h.mapping)
	_, read := scratch.ReadAt(data, 0)
	return errors.Join(dropped, wrote, read, h.files.Check(data, 0, 0))
}

func (h drillHolder) check() error {
	return errors.Join(
		checkColdFile(h.file, h.files, 0), h.checkMapping(),
		checkColdPath(h.root, h.files, 0), // a second open must agree with the first about passthrough
		checkColdTree(h.bind, h.files), checkColdTree(fmt.Sprintf("/proc/%d/cwd", h.shell), h.files))
}

func TestTakeoverKeepsWhatJobsHold(t *testing.T) {
	binary, trigger := filepath.Join(testenv.TempDir(t), "stagefs"), newTrigger(t)
	install := func() {
		harness.Run(t, harness.Command{Program: "cp", Args: []string{"--remove-destination", harness.Binary(t), binary}}).Want(t, 0)
	}
	install()
	d := newDrill(t, harness.Options{Env: trigger.env(), Wrapper: []string{"sh", "-c", `shift; exec "$0" "$@"`, binary}})
	d.Start()
	d.needResend()
	leader := d.PID()
	holders := []drillHolder{
		d.hold(d.ready("sealed", drillSmall), drillSmall), d.hold(d.ready("shards", drillLarge), drillLarge),
		d.hold(d.offer("unstaged", drillSmall), drillSmall),
	}
	d.wantServed("sealed", "sealed")

	for _, event := range []struct {
		name  string
		cause func()
	}{
		{"kill", func() { d.Replace(syscall.SIGKILL) }},
		{"restart", func() { d.Replace(syscall.SIGUSR2) }},
		{"panic", func() {
			old := d.ServingPID()
			d.must(trigger.arm("panic", 1))
			d.ready("panicky", drillSmall)
			d.waitSuccessor(old)
		}},
		{"upgrade", func() {
			install()
			old := d.ServingPID()
			d.must(d.Signal(syscall.SIGUSR2))
			d.waitSuccessor(old)
			if running, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", d.ServingPID())); running != binary {
				t.Errorf("the successor runs %q, want the new %s", running, binary)
			}
		}},
	} {
		t.Log(event.name)
		root := d.offer(event.name, drillSmall)
		file := d.open(filepath.Join(root, drillSmall.Path(0)))
		d.nas.SetFault(testnas.Fault{Hang: true, Prefix: event.name + "/v1/" + drillSmall.DirName(0)})
		reading := drillGo(func() error { return checkColdFile(file, drillSmall, 0) })
		opening := drillGo(func() error { return checkColdPath(root, drillSmall, 1) })
		harness.Eventually(t, "both requests to hang", func() bool { return d.nas.Counts().Hung >= 2 })
		event.cause()
		d.nas.ClearFault()
		d.must(d.await("the read in flight", reading))
		d.must(d.await("the open in flight", opening))
		for _, h := range holders {
			d.must(d.await("what the job holds", drillGo(h.check)))
		}
	}
	if !d.Running() || d.PID() != leader {
		t.Error("the process that was started did not stay")
	}
	d.waitMetric(4, "stagefs_takeovers")
	d.wantServed("sealed", "sealed")
	d.wantState("panicky", api.Ready)
	d.Run("evict", "shards@v1").Want(t, 4, "open")
	d.Run("evict", "sealed@v1").Want(t, 4)
}

func TestTakeoverKeepsTheLastGoodConfiguration(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "capacity = \"1GiB\"\n")
	file := d.open(filepath.Join(d.ready("data", drillSmall), drillSmall.Path(0)))
	good := strings.Replace(d.Config, "1GiB", "2GiB", 1)
	d.Reload(good)
	d.waitMetric(2<<30, "stagefs_cache_capacity_bytes")
	for _, spoil := range []func() error{
		func() error { return os.WriteFile(d.ConfigPath(), []byte("this is no TOML"), 0o644) },
		func() error {
			return os.WriteFile(d.ConfigPath(), fmt.Appendf(nil, "require_mount = %q", d.Dir), 0o644) // only a start finds that out
		},
		func() error { return os.Remove(d.ConfigPath()) },
	} {
		d.must(spoil())
		d.Replace(syscall.SIGKILL)
		d.must(checkColdFile(file, drillSmall, 0))
		d.waitMetric(2<<30, "stagefs_cache_capacity_bytes")
	}
	awaitLogLine(t, d.Daemon, "the old one stays in force", 3)
	awaitLogLine(t, d.Daemon, "the last start with it failed", 1)
	d.must(os.WriteFile(d.ConfigPath(), []byte(strings.Replace(good, "2GiB", "3GiB", 1)), 0o644))
	d.Replace(syscall.SIGUSR2)
	d.waitMetric(3<<30, "stagefs_cache_capacity_bytes")
}

func TestTakeoverThatCannotHappenFailsReaders(t *testing.T) {
	t.Parallel()
	d := newDrill(t, harness.Options{Config: "warm = false\n", Env: []string{"STAGEFS_RESTART_LIMIT=2s"}})
	d.Start()
	roots := []string{d.ready("sealed", drillSmall), d.offer("unstaged", drillSmall)}
	var readers []<-chan error
	files := []*os.File{d.open(filepath.Join(roots[0], drillSmall.Path(0))), d.open(filepath.Join(roots[1], drillSmall.Path(0)))}
	format := d.CacheDir + "/format"
	d.whileUnserved(func() {
		d.must(errors.Join(os.Rename(format, format+".good"), os.WriteFile(format, []byte("stagefs cache format 99"), 0o644)))
		for _, f := range files {
			readers = append(readers, drillGo(func() error { return checkColdFile(f, drillSmall, 0) }))
		}
	})
	for _, reader := range readers {
		if err := d.await("a reader", reader); !errors.Is(err, unix.ENOTCONN) && !errors.Is(err, unix.ECONNABORTED) && !errors.Is(err, unix.EIO) {
			t.Errorf("a reader got %v, want the error of a lost mount", err)
		}
	}
	if code, err := d.Wait(); err != nil || code == 0 {
		t.Fatalf("the daemon exited %d (%v), want a failure", code, err)
	}
	if mounts, err := testenv.Mounts(d.Mount); err != nil || len(mounts) > 0 {
		t.Errorf("dead mounts are left: %q (%v)", mounts, err)
	}
	d.Env = nil
	d.must(os.Rename(format+".good", format))
	d.Start()
	d.wantState("sealed", api.Ready)
	d.must(checkColdTree(roots[0], drillSmall))
}

// A helper that outlived its daemon would keep a version busy, and could wait on its mount for good.
func TestTakeoverLeavesNoHelperBehind(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "warm = false\n")
	root := d.ready("data", testtree.Flat{Files: 2000, Size: 10, PerDir: 1000})
	proc := func(pid int, name string) string { return fmt.Sprintf("/proc/%d/%s", pid, name) }
	stopHelper := func() int {
		for _, pid := range d.PIDs()[2:] {
			fds, _ := filepath.Glob(proc(pid, "fd/*"))
			for _, fd := range fds {
				if target, _ := os.Readlink(fd); target == root && syscall.Kill(pid, syscall.SIGSTOP) == nil {
					return pid
				}
			}
		}
		return 0
	}
	helper := 0
	d.until(func() error {
		d.Restart() // which empties the kernel's caches
		warmed := drillGo(func() error {
			_, err := d.Command("stage", "data@v1", "--warm", "--user", fmt.Sprint(labStranger.UID)).Run()
			return err
		})
		for ; helper == 0; helper = stopHelper() {
			if len(warmed) > 0 {
				return errors.Join(errors.New("no helper was seen at work"), <-warmed)
			}
		}
		return nil
	})
	t.Cleanup(func() {
		if t.Failed() {
			_ = syscall.Kill(helper, syscall.SIGKILL)
		}
	})
	d.Replace(syscall.SIGKILL)
	harness.Eventually(t, "the helper to end", func() bool {
		fds, _ := os.ReadDir(proc(helper, "fd"))
		return len(fds) == 0
	})
}
