package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"stagefs/fusefs"
	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testtree"
)

// wantSealed checks what status says against the kernel's table of mounts.
func (n *node) wantSealed(dataset string, sealed bool) {
	n.t.Helper()
	n.until(func() error {
		mounts, err := testenv.Mounts(n.Mount)
		served := n.Status(dataset + "@v1").Served
		if mounted := slices.Contains(mounts, n.Path(dataset, "v1")); mounted != sealed || sealed != (served == "sealed") {
			return fmt.Errorf("%s is served as %q with the mounts %q; want sealed to be %t", dataset, served, mounts, sealed)
		}
		return err
	})
}

func TestSealedMountsFollowAVersionsLife(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "")
	n.ready("shards", largeFiles)
	n.wantSealed("shards", !n.Info().Passthrough)

	root := n.offer("small", smallFiles)
	early := n.open(filepath.Join(root, smallFiles.Path(0)))
	n.Stage("small@v1")
	n.wantServed("small", "main")
	n.must(errors.Join(checkColdFile(early, smallFiles, 0), early.Close()))
	n.wantSealed("small", true)
	n.wantSameAsSource("small")
	n.waitMetric(1, "stagefs_version_sealed", "dataset=small")

	held := n.open(filepath.Join(root, smallFiles.Path(1)))
	n.Run("evict", "small@v1").Want(t, 4)
	n.wantSealed("small", true)
	n.must(checkColdFile(held, smallFiles, 1))

	// After a refresh the path means the new data, and the open file the old.
	next := smallFiles
	next.Seed++
	n.must(os.RemoveAll(n.source("small")))
	n.offer("small", next)
	n.Stage("small@v1", "--refresh")
	n.must(errors.Join(checkColdTree(root, next), checkColdFile(held, smallFiles, 1), held.Close()))
	n.wantSealed("small", true)

	n.Restart()
	n.wantSealed("small", true)
	n.evict("small@v1")
	n.wantSealed("small", false)
	n.must(checkColdTree(root, next))
	n.evict("small@v1")
	n.evict("shards@v1")
	n.waitOnlyData(nil)
}

// A version is ready a moment before it is sealed and warmed, and the helper that warms it has its directories open.
func TestWarmingThatIsAboutToStartIsNoUse(t *testing.T) {
	t.Parallel()
	n := newRootNode(t, harness.Options{Config: "settle_time = 0\n[[rule]]\ndataset = \"data\"\n"})
	n.offer("data", testtree.Flat{Files: 100, Size: 10, PerDir: 1})
	n.Start()
	reloadAndWait(t, n.Daemon, n.Config) // which applies the rule at once
	ref := api.RefRequest{Ref: "data@v1"}
	n.until(func() error {
		list, err := n.Client.Status(t.Context(), ref)
		n.must(err)
		if state := list.Versions[0].State; state != api.Ready {
			return fmt.Errorf("it is %s", state)
		}
		_, err = n.Client.Evict(t.Context(), api.EvictRequest{RefRequest: ref, DryRun: true})
		if err != nil && strings.Contains(err.Error(), fusefs.ErrBusy.Error()) {
			t.Fatalf("nobody has read it: %v", err)
		}
		return err
	})
}

// It runs alone, since a new namespace holds the mounts of other tests for a moment.
func TestSealedMountInAnotherNamespace(t *testing.T) {
	n := startRootNode(t, "warm = false\n")
	root := n.ready("small", smallFiles)
	n.wantSealed("small", true)
	// A container would copy only its own mounts; those of other tests must not stay alive in it.
	script := `for m in $(findmnt -rn -o TARGET | grep "^$2" | grep -v "^$1" | sort -r); do umount -l "$m"; done; exec sleep 600`
	pid, exited := n.spawn(harness.Command{
		Program: testenv.NeedProgram(t, "unshare"),
		Args:    []string{"--mount", "--propagation", "private", "sh", "-c", script, "sh", n.Mount, filepath.Dir(n.Dir) + "/"},
	})
	harness.Eventually(t, "the namespace", func() bool {
		name, _ := n.process(pid).Comm()
		return name == "sleep"
	})
	inside := fmt.Sprintf("/proc/%d/root%s", pid, root)
	file := n.open(filepath.Join(inside, smallFiles.Path(0)))
	n.must(checkColdTree(inside, smallFiles))

	n.Replace(syscall.SIGKILL)
	n.must(checkColdTree(inside, smallFiles))
	n.Run("evict", "small@v1").Want(t, 4)
	n.wantState(api.Ready, "small@v1")
	n.must(errors.Join(checkColdFile(file, smallFiles, 0), checkColdTree(inside, smallFiles), checkColdTree(root, smallFiles), file.Close()))

	n.must(syscall.Kill(pid, syscall.SIGKILL))
	_ = n.await("the namespace's process", exited)
	n.evict("small@v1")
	n.waitOnlyData(nil)
}

func residentPages(path string) (resident int, err error) {
	f, err := openUnpolled(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	return residentPagesOf(f)
}

func residentPagesOf(f *os.File) (resident int, err error) {
	info, err := f.Stat()
	if err != nil {
		return 0, err
	}
	data, err := unix.Mmap(int(f.Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return 0, err
	}
	pages := make([]byte, (len(data)+os.Getpagesize()-1)/os.Getpagesize())
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)), uintptr(unsafe.Pointer(&pages[0]))); errno != 0 {
		err = errno
	}
	for _, page := range pages {
		resident += int(page & 1)
	}
	return resident, errors.Join(err, unix.Munmap(data))
}

// pageHistory counts a file's pages in the page cache, and those that the kernel has reclaimed from it, as it may at any time.
// Pages that were invalidated are neither.
func pageHistory(path string) (resident, reclaimed int, err error) {
	f, err := openUnpolled(path)
	if err != nil {
		return 0, 0, err
	}
	defer f.Close()
	var stat unix.Cachestat_t
	if unix.Cachestat(uint(f.Fd()), &unix.CachestatRange{}, &stat, 0) != nil { // before Linux 6.5, or under a seccomp filter
		resident, err = residentPagesOf(f)
		return resident, 0, err
	}
	return int(stat.Cache), int(stat.Evicted), nil
}

func TestSealedEpochsAreTheKernelsAlone(t *testing.T) {
	t.Parallel()
	files := testtree.Flat{Files: 300, Size: 11_000, PerDir: 50, Seed: 13}
	disk := harness.NewDisk(t, 128<<20) // the temporary directory may be a tmpfs, which is all page cache
	n := newRootNode(t, harness.Options{Config: "warm = false\n", CacheDir: disk.Dir + "/cache"})
	n.Start()
	requests := func() float64 { return n.Metric("stagefs_fuse_request_seconds_count") }
	// An epoch's count leaves out one request for each page that the kernel had, and has reclaimed.
	epochAs := func(user harness.User, root string) (sent float64) {
		excused := requests()
		for i := range files.Files {
			_, reclaimed, err := pageHistory(filepath.Join(root, files.Path(i)))
			n.must(err)
			excused += float64(reclaimed)
			asLabUser(user, func() { n.must(files.CheckFile(root, i)) })
		}
		return requests() - excused
	}
	epoch := func(root string) (sent float64) { return epochAs(harness.User{}, root) }
	// The kernel may ask about the path to the version, and once whether files need opening.
	const few = 10

	root := n.ready("cold", files)
	if sent := epoch(root); sent < float64(files.Files) {
		t.Errorf("a cold epoch sent only %v requests", sent)
	}
	if sent := epoch(root); sent > few {
		t.Errorf("a warm epoch of %d files sent %v requests", files.Files, sent)
	}
	root = n.offer("warmed", files)
	n.Stage("warmed@v1", "--warm")
	if sent := epoch(root); sent > few {
		t.Errorf("the first epoch after --warm sent %v requests", sent)
	}
	n.Restart()
	n.Stage("cold@v1", "--warm")
	if sent := epoch(n.Path("cold", "v1")); sent > few {
		t.Errorf("the first epoch after a restart and --warm sent %v requests", sent)
	}

	// Of a file that is not the reader's own, the kernel also wants the ACL.
	root = n.offer("foreign", files)
	n.Stage("foreign@v1", "--warm", "--user", strconv.Itoa(int(labStranger.UID)))
	if seen := labTry(labStranger, "stat", filepath.Join(root, files.Path(0))); seen == labRefused {
		t.Fatal("the gates refuse the user")
	}
	if sent := epochAs(labStranger, root); sent > few {
		t.Errorf("the first epoch after --warm, of a user who does not own the files, sent %v requests", sent)
	}

	n.Reload("hot_files = 0\nbwlimit = \"1GB/s\"\n")
	harness.Eventually(t, "the reload", func() bool { return n.Info().Limits.BytesPerSecond > 0 })
	root = n.ready("unasked", files)
	harness.Eventually(t, "staging to warm the last file", func() bool {
		resident, reclaimed, err := pageHistory(filepath.Join(root, files.Path(files.Files-1)))
		n.must(err)
		return resident+reclaimed > 0
	})
	epoch(root)

	segments := n.dataFiles()
	if len(segments) < 3 {
		t.Fatalf("three versions have the segments %q", segments)
	}
	for _, segment := range segments {
		if pages, err := residentPages(segment); err != nil || pages > 0 {
			t.Errorf("%d pages of %s are held a second time (%v)", pages, segment, err)
		}
	}
}

func TestSourcePagesAreNotKept(t *testing.T) {
	t.Parallel()
	eachStagingEngine(t, func(t *testing.T, engine string) {
		n := startEngineNode(t, unsealedConfig, engine)
		files := map[string]string{"small": noise(1, 2000), "large": noise(2, 6<<20)}
		layFiles(t, n.source("staged"), files)
		layFiles(t, n.source("missed"), files)
		packWith(t, `tar -cf "$0" .`, n.source("staged"), n.archivePath("packed", ".tar"))
		var sources []*os.File // opened first, since each open empties the test NAS's page cache
		for _, path := range []string{"staged/v1/small", "staged/v1/large", "missed/v1/small", "missed/v1/large", "packed/v1.tar"} {
			f, err := openUnpolled(n.nas.Path("sets", path))
			succeed(t, err)
			t.Cleanup(func() { _ = f.Close() })
			sources = append(sources, f)
		}
		n.stage("staged")
		n.stage("packed")
		wantOnlyFiles(t, n.mounted("missed"), files)
		for _, f := range sources {
			if pages, err := residentPagesOf(f); err != nil || pages > 0 {
				t.Errorf("the page cache has %d pages of %s (%v)", pages, f.Name(), err)
			}
		}
	})
}
