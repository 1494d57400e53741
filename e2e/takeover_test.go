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

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
)

func (n *node) needResend() {
	n.t.Helper()
	if !n.Info().Resend {
		testenv.Missing(n.t, "the kernel cannot send FUSE requests again")
	}
}

func (n *node) needPassthrough() {
	n.t.Helper()
	if !n.Info().Passthrough {
		testenv.Missing(n.t, "the kernel has no FUSE passthrough")
	}
}

func TestTakeoverSealsWhatWasWaitingForThat(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\n")
	file := n.open(filepath.Join(n.offer("data", smallFiles), smallFiles.Path(0)))
	n.Stage("data@v1")
	n.wantServed("data", "main")
	n.Replace(syscall.SIGUSR2)
	n.must(file.Close())
	harness.Eventually(t, "the version to be sealed", func() bool { return n.Status("data@v1").Served == "sealed" })
}

func TestTakeoverFreesThePathOfAVersionWhoseRecordIsLost(t *testing.T) {
	n := startRootNode(t, sealedConfig)
	n.ready("data", smallFiles)
	n.waitServed("data", "sealed", "")
	record := filepath.Join(filepath.Dir(n.dataFiles()[0]), "record.json")
	n.waitSuccessor(n.whileUnserved(func() { n.must(os.Truncate(record, 1)) }))
	n.stage("data")
	n.wantSameAsSource("data")
}

func TestTakeoverOfSeveralKillsUnderReaders(t *testing.T) { checkKillsUnderReaders(t, 8) }

// checkKillsUnderReaders returns the median time from a kill to the end of the next read.
func checkKillsUnderReaders(t *testing.T, kills int) time.Duration {
	n := startRootNode(t, "warm = false\n")
	n.needResend()
	shards := testtree.Flat{Files: 3, Size: 2<<20 + 4097, Seed: 3}
	unstaged := testtree.Flat{Files: 1500, Size: 5000, PerDir: 50, Seed: 4}
	// Large files beside them keep small ones on the main mount.
	n.must(shards.Write(n.source("main", "shards")))
	targets := []struct {
		root  string
		files testtree.Flat
	}{
		{n.ready("main", smallFiles), smallFiles}, {n.ready("sealed", smallFiles), smallFiles},
		{n.ready("shards", shards), shards}, {n.offer("unstaged", unstaged), unstaged},
	}
	n.wantServed("sealed", "sealed")
	passthrough := n.Info().Passthrough
	if passthrough {
		n.wantServed("main", "main")
	}

	var readers sync.WaitGroup
	var stop, failed atomic.Bool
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
			if failures[r] != nil {
				failed.Store(true)
			}
		})
	}
	random := rand.New(rand.NewPCG(2, 0))
	var pauses []time.Duration
	for range kills {
		time.Sleep(time.Duration(random.IntN(20)) * time.Millisecond)
		old, began := n.ServingPID(), time.Now()
		n.must(syscall.Kill(old, syscall.SIGKILL))
		n.waitSuccessor(old)
		n.must(n.await("a read", inBackground(func() error { return checkColdPath(targets[0].root, smallFiles, 0) })))
		pauses = append(pauses, time.Since(began))
	}
	n.must(checkColdPath(targets[2].root, shards, 0))
	// The kills may have come too fast for a miss to end between two of them.
	for r := range reads {
		harness.Eventually(t, fmt.Sprintf("reader %d to have read two files", r), func() bool { return failed.Load() || reads[r].Load() >= 2 })
	}
	stop.Store(true)
	n.must(n.await("a reader", inBackground(func() error { readers.Wait(); return errors.Join(failures...) })))

	var total int64
	for r := range reads {
		total += reads[r].Load()
	}
	slices.Sort(pauses)
	median := pauses[kills/2]
	t.Logf("%d kills, %d files checked; from a kill to the end of the next read: median %v, longest %v", kills, total, median, pauses[kills-1])
	if passthrough && n.Metric("stagefs_passthrough_opens_total", "dataset=shards") == 0 {
		t.Error("the last successor does not use passthrough")
	}
	n.waitMetric(float64(kills), "stagefs_takeovers")
	n.waitMetric(0, "stagefs_open_handles")
	for _, dataset := range []string{"main", "sealed", "shards", "unstaged"} {
		n.evict(dataset + "@v1")
	}
	n.waitOnlyData(nil)
	return median
}

// holder is what a job holds on to in one version.
type holder struct {
	root, bind  string
	files       testtree.Flat
	file        *os.File
	mapping     []byte
	unmap       func() error // once only, since the address may then be another mapping's
	shell       int          // a process whose working directory is the version
	shellExited <-chan error
}

func (n *node) hold(root string, files testtree.Flat) holder {
	n.t.Helper()
	h := holder{root: root, files: files, bind: testenv.TempDir(n.t), file: n.open(filepath.Join(root, files.Path(0)))}
	var err error
	h.mapping, err = unix.Mmap(int(h.file.Fd()), 0, int(files.Size), unix.PROT_READ, unix.MAP_SHARED)
	n.must(err)
	h.unmap = sync.OnceValue(func() error { return unix.Munmap(h.mapping) })
	n.t.Cleanup(func() { _ = h.unmap() })
	n.must(unix.Mount(root, h.bind, "", unix.MS_BIND, ""))
	h.shell, h.shellExited = n.spawn(harness.Command{Program: "sleep", Args: []string{"600"}, Dir: root})
	return h
}

// letGo ends the job before the test ends.
func (h holder) letGo() error {
	if err := syscall.Kill(h.shell, syscall.SIGKILL); err != nil {
		return err
	}
	if err := <-h.shellExited; err == nil {
		return errors.New("the job's process had ended by itself")
	}
	return errors.Join(h.unmap(), h.file.Close(), testenv.Detach(h.bind))
}

// checkMapping has the kernel touch the pages, so that a bad one is an error and not a SIGBUS.
func (h holder) checkMapping() error {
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

func (h holder) check() error {
	return errors.Join(
		checkColdFile(h.file, h.files, 0), h.checkMapping(),
		checkColdPath(h.root, h.files, 0), // a second open must agree with the first about passthrough
		checkColdTree(h.bind, h.files), checkColdTree(fmt.Sprintf("/proc/%d/cwd", h.shell), h.files))
}

// installBinary replaces a program as a package manager does, so that running processes keep the old file.
func installBinary(t testing.TB, from, to string) {
	t.Helper()
	harness.Run(t, harness.Command{Program: "cp", Args: []string{"--remove-destination", from, to}}).Want(t, 0)
}

func TestTakeoverKeepsWhatJobsHold(t *testing.T) {
	binary, trigger := filepath.Join(testenv.TempDir(t), "stagefs"), newTrigger(t)
	installBinary(t, harness.Binary(t), binary)
	n := newRootNode(t, harness.Options{Env: trigger.env(), Binary: binary})
	n.Start()
	n.needResend()
	leader := n.PID()
	holders := []holder{
		n.hold(n.ready("sealed", smallFiles), smallFiles), n.hold(n.ready("shards", largeFiles), largeFiles),
		n.hold(n.offer("unstaged", smallFiles), smallFiles),
	}
	n.wantServed("sealed", "sealed")

	for _, event := range []struct {
		name  string
		cause func()
	}{
		{"kill", func() { n.Replace(syscall.SIGKILL) }},
		{"restart", func() { n.Replace(syscall.SIGUSR2) }},
		{"panic", func() {
			old := n.ServingPID()
			n.must(trigger.arm("panic", 1))
			n.ready("panicky", smallFiles)
			n.waitSuccessor(old)
		}},
		{"upgrade", func() {
			installBinary(t, harness.Binary(t), binary)
			old := n.ServingPID()
			n.must(n.Signal(syscall.SIGUSR2))
			n.waitSuccessor(old)
			if running, _ := n.process(n.ServingPID()).Executable(); running != binary {
				t.Errorf("the successor runs %q, want the new %s", running, binary)
			}
		}},
	} {
		t.Log(event.name)
		root := n.offer(event.name, smallFiles)
		file := n.open(filepath.Join(root, smallFiles.Path(0)))
		n.nas.SetFault(testnas.Fault{Hang: true, Prefix: event.name + "/v1/" + smallFiles.DirName(0)})
		reading := inBackground(func() error { return checkColdFile(file, smallFiles, 0) })
		opening := inBackground(func() error { return checkColdPath(root, smallFiles, 1) })
		harness.Eventually(t, "both requests to hang", func() bool { return n.nas.Counts().Hung >= 2 })
		event.cause()
		n.nas.ClearFault()
		n.must(n.await("the read in flight", reading))
		n.must(n.await("the open in flight", opening))
		for _, h := range holders {
			n.must(n.await("what the job holds", inBackground(h.check)))
		}
	}
	if !n.Running() || n.PID() != leader {
		t.Error("the process that was started did not stay")
	}
	n.waitMetric(4, "stagefs_takeovers")
	n.wantServed("sealed", "sealed")
	n.wantState(api.Ready, "panicky@v1")
	n.Run("evict", "shards@v1").Want(t, 4, "open")
	n.Run("evict", "sealed@v1").Want(t, 4)
}

func TestTakeoverKeepsTheLastGoodConfiguration(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "capacity = \"1GiB\"\n")
	file := n.open(filepath.Join(n.ready("data", smallFiles), smallFiles.Path(0)))
	good := strings.Replace(n.Config, "1GiB", "2GiB", 1)
	n.Reload(good)
	n.waitMetric(2<<30, "stagefs_cache_capacity_bytes")
	for _, spoil := range []func() error{
		func() error { return os.WriteFile(n.ConfigPath(), []byte("this is no TOML"), 0o644) },
		func() error {
			return os.WriteFile(n.ConfigPath(), fmt.Appendf(nil, "require_mount = %q", n.Dir), 0o644) // only a start finds that out
		},
		func() error { return os.Remove(n.ConfigPath()) },
	} {
		n.must(spoil())
		n.Replace(syscall.SIGKILL)
		n.must(checkColdFile(file, smallFiles, 0))
		n.waitMetric(2<<30, "stagefs_cache_capacity_bytes")
	}
	awaitLogLine(t, n.Daemon, "the old one stays in force", 3)
	awaitLogLine(t, n.Daemon, "the last start with it failed", 1)
	n.must(os.WriteFile(n.ConfigPath(), []byte(strings.Replace(good, "2GiB", "3GiB", 1)), 0o644))
	n.Replace(syscall.SIGUSR2)
	n.waitMetric(3<<30, "stagefs_cache_capacity_bytes")
}

func TestTakeoverThatCannotHappenFailsReaders(t *testing.T) {
	t.Parallel()
	n := newRootNode(t, harness.Options{Config: "warm = false\n", Env: []string{"STAGEFS_RESTART_LIMIT=2s"}})
	n.Start()
	roots := []string{n.ready("sealed", smallFiles), n.offer("unstaged", smallFiles)}
	var readers []<-chan error
	files := []*os.File{n.open(filepath.Join(roots[0], smallFiles.Path(0))), n.open(filepath.Join(roots[1], smallFiles.Path(0)))}
	format := n.CacheDir + "/format"
	n.whileUnserved(func() {
		n.must(errors.Join(os.Rename(format, format+".good"), os.WriteFile(format, []byte("stagefs cache format 99"), 0o644)))
		for _, f := range files {
			readers = append(readers, inBackground(func() error { return checkColdFile(f, smallFiles, 0) }))
		}
	})
	for _, reader := range readers {
		if err := n.await("a reader", reader); !errors.Is(err, unix.ENOTCONN) && !errors.Is(err, unix.ECONNABORTED) && !errors.Is(err, unix.EIO) {
			t.Errorf("a reader got %v, want the error of a lost mount", err)
		}
	}
	if code, err := n.Wait(); err != nil || code == 0 {
		t.Fatalf("the daemon exited %d (%v), want a failure", code, err)
	}
	if mounts, err := testenv.Mounts(n.Mount); err != nil || len(mounts) > 0 {
		t.Errorf("dead mounts are left: %q (%v)", mounts, err)
	}
	n.Env = nil
	n.must(os.Rename(format+".good", format))
	n.Start()
	n.wantState(api.Ready, "sealed@v1")
	n.must(checkColdTree(roots[0], smallFiles))
}

// A helper that outlived its daemon would keep a version busy, and could wait on its mount for good.
func TestTakeoverLeavesNoHelperBehind(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\n")
	n.write("data/v1/dir/file", "content")
	root := n.Stage("data@v1")
	n.wantSealed("data", true)
	openFiles := func(pid int) []string {
		proc, err := procfs.NewProc(pid)
		if err != nil {
			return nil
		}
		targets, _ := proc.FileDescriptorTargets() // it may end meanwhile
		return targets
	}

	// The helper that warms the version walks into this mount, and waits there.
	trap, dir := testnas.New(t, testnas.Options{}), filepath.Join(root, "dir")
	n.must(unix.Mount(trap.Dir, dir, "", unix.MS_BIND, ""))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	trap.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Readdir}})
	n.spawn(n.Command("stage", "data@v1", "--warm"))
	harness.Eventually(t, "the helper to reach the trap", func() bool { return trap.Counts().Hung > 0 })
	pids := n.PIDs()
	at := slices.IndexFunc(pids, func(pid int) bool { return slices.Contains(openFiles(pid), dir) })
	if at < 0 {
		t.Fatalf("none of the processes %v has %s open", pids, dir)
	}
	helper := pids[at]
	t.Cleanup(func() {
		if t.Failed() {
			_ = syscall.Kill(helper, syscall.SIGKILL)
		}
	})
	// Once it is stopped, only a kill can end it.
	n.must(syscall.Kill(helper, syscall.SIGSTOP))
	trap.ClearFault()
	harness.Eventually(t, "the helper to stop", func() bool {
		stat, err := n.process(helper).Stat()
		return err == nil && stat.State == "T"
	})

	n.Replace(syscall.SIGKILL)
	harness.Eventually(t, "the helper to end", func() bool { return len(openFiles(helper)) == 0 })
}
