package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testtree"
)

// wantSealed checks what status says against the kernel's table of mounts.
func (d *drill) wantSealed(dataset string, sealed bool) {
	d.t.Helper()
	d.until(func() error {
		mounts, err := testenv.Mounts(d.Mount)
		served := d.Status(dataset + "@v1").Served
		if mounted := slices.Contains(mounts, d.Path(dataset, "v1")); mounted != sealed || sealed != (served == "sealed") {
			return fmt.Errorf("%s is served as %q with the mounts %q; want sealed to be %t", dataset, served, mounts, sealed)
		}
		return err
	})
}

func TestSealedMountsFollowAVersionsLife(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "")
	d.ready("shards", drillLarge)
	d.wantSealed("shards", !d.Info().Passthrough)

	root := d.offer("small", drillSmall)
	early := d.open(filepath.Join(root, drillSmall.Path(0)))
	d.Stage("small@v1")
	d.wantServed("small", "main")
	d.must(errors.Join(checkColdFile(early, drillSmall, 0), early.Close()))
	d.wantSealed("small", true)
	d.wantSameAsOrigin("small")
	d.waitMetric(1, "stagefs_version_sealed", "dataset=small")

	held := d.open(filepath.Join(root, drillSmall.Path(1)))
	d.Run("evict", "small@v1").Want(t, 4)
	d.wantSealed("small", true)
	d.must(checkColdFile(held, drillSmall, 1))

	// After a refresh the path means the new data, and the open file the old.
	next := drillSmall
	next.Seed++
	d.must(os.RemoveAll(d.origin("small")))
	d.offer("small", next)
	d.Stage("small@v1", "--refresh")
	d.must(errors.Join(checkColdTree(root, next), checkColdFile(held, drillSmall, 1), held.Close()))
	d.wantSealed("small", true)

	d.Restart()
	d.wantSealed("small", true)
	d.evict("small")
	d.wantSealed("small", false)
	d.must(checkColdTree(root, next))
	d.evict("small")
	d.evict("shards")
	d.waitOnlyData(nil)
}

// It runs alone, since a new namespace holds the mounts of other tests for a moment.
func TestSealedMountInAnotherNamespace(t *testing.T) {
	d := startDrill(t, "warm = false\n")
	root := d.ready("small", drillSmall)
	d.wantSealed("small", true)
	// A container would copy only its own mounts; those of other tests must not stay alive in it.
	script := `for m in $(findmnt -rn -o TARGET | grep "^$2" | grep -v "^$1" | sort -r); do umount -l "$m"; done; exec sleep 600`
	pid, exited := d.spawn(harness.Command{
		Program: testenv.NeedProgram(t, "unshare"),
		Args:    []string{"--mount", "--propagation", "private", "sh", "-c", script, "sh", d.Mount, filepath.Dir(d.Dir) + "/"},
	})
	harness.Eventually(t, "the namespace", func() bool {
		name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
		return string(name) == "sleep\n"
	})
	inside := fmt.Sprintf("/proc/%d/root%s", pid, root)
	file := d.open(filepath.Join(inside, drillSmall.Path(0)))
	d.must(checkColdTree(inside, drillSmall))

	d.Replace(syscall.SIGKILL)
	d.must(checkColdTree(inside, drillSmall))
	d.Run("evict", "small@v1").Want(t, 4)
	d.wantState("small", api.Ready)
	d.must(errors.Join(checkColdFile(file, drillSmall, 0), checkColdTree(inside, drillSmall), checkColdTree(root, drillSmall), file.Close()))

	d.must(syscall.Kill(pid, syscall.SIGKILL))
	_ = d.await("the namespace's process", exited)
	d.evict("small")
	d.waitOnlyData(nil)
}

func TestSealedVersionInUseIsNotTheColdest(t *testing.T) {
	t.Parallel()
	files := testtree.Flat{Files: 10, Size: 1 << 20, Seed: 12}
	d := startDrill(t, "capacity = \"28MiB\"\n")
	busy := d.ready("busy", files)
	d.wantSealed("busy", true)
	d.must(files.CheckAll(busy))
	d.ready("idle", files)
	// From here on the kernel has all of it, and no read reaches the daemon.
	d.until(func() error {
		d.must(files.CheckAll(busy))
		if busy, idle := d.Status("busy@v1").LastUsed, d.Status("idle@v1").LastUsed; !busy.After(idle) {
			time.Sleep(200 * time.Millisecond)
			return fmt.Errorf("a version that is being read was last used at %v, and an idle one at %v", busy, idle)
		}
		return nil
	})
	d.ready("new", files)
	d.wantState("busy", api.Ready)
	d.wantState("idle", api.Absent)
}

func residentPages(path string) (resident int, err error) {
	f, err := drillOpen(path)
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

func TestSealedEpochsAreTheKernelsAlone(t *testing.T) {
	t.Parallel()
	files := testtree.Flat{Files: 300, Size: 11_000, PerDir: 50, Seed: 13}
	disk := harness.NewDisk(t, 128<<20) // the temporary directory may be a tmpfs, which is all page cache
	d := newDrill(t, harness.Options{Config: "warm = false\n", CacheDir: disk.Dir + "/cache"})
	d.Start()
	requests := func() float64 { return d.Metric("stagefs_fuse_request_seconds_count") }
	epoch := func(root string) (sent float64) {
		before := requests()
		d.must(files.CheckAll(root))
		return requests() - before
	}
	// The kernel may ask about the path to the version, and once whether files need opening.
	const few = 10

	root := d.ready("cold", files)
	if sent := epoch(root); sent < float64(files.Files) {
		t.Errorf("a cold epoch sent only %v requests", sent)
	}
	if sent := epoch(root); sent > few {
		t.Errorf("a warm epoch of %d files sent %v requests", files.Files, sent)
	}
	root = d.offer("warmed", files)
	d.Stage("warmed@v1", "--warm")
	if sent := epoch(root); sent > few {
		t.Errorf("the first epoch after --warm sent %v requests", sent)
	}
	d.Restart()
	d.Stage("cold@v1", "--warm")
	if sent := epoch(d.Path("cold", "v1")); sent > few {
		t.Errorf("the first epoch after a restart and --warm sent %v requests", sent)
	}

	// Of a file that is not the reader's own, the kernel also wants the ACL.
	root = d.offer("foreign", files)
	d.Stage("foreign@v1", "--warm", "--user", strconv.Itoa(int(labStranger.UID)))
	if seen := labTry(labStranger, "stat", filepath.Join(root, files.Path(0))); seen == labRefused {
		t.Fatal("the gates refuse the user")
	}
	before := requests()
	asLabUser(labStranger, func() {
		for i := range files.Files {
			d.must(files.CheckFile(root, i))
		}
	})
	if sent := requests() - before; sent > few {
		t.Errorf("the first epoch after --warm, of a user who does not own the files, sent %v requests", sent)
	}

	d.Reload("hot_files = 0\nbwlimit = \"1GB/s\"\n")
	harness.Eventually(t, "the reload", func() bool { return d.Info().Limits.BytesPerSecond > 0 })
	root = d.ready("unasked", files)
	harness.Eventually(t, "staging to warm the last file", func() bool {
		pages, err := residentPages(filepath.Join(root, files.Path(files.Files-1)))
		d.must(err)
		return pages > 0
	})
	epoch(root)

	segments := d.dataFiles()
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
		r := newEngineRig(t, unsealedConfig, engine)
		files := map[string]string{"small": noise(1, 2000), "large": noise(2, 6<<20)}
		layFiles(t, r.source("staged"), files)
		layFiles(t, r.source("missed"), files)
		packWith(t, `tar -cf "$0" .`, r.source("staged"), r.archivePath("packed", ".tar"))
		var sources []*os.File // opened first, since each open empties the test NAS's page cache
		for _, path := range []string{"staged/v1/small", "staged/v1/large", "missed/v1/small", "missed/v1/large", "packed/v1.tar"} {
			f, err := drillOpen(r.nas.Path("data", path))
			succeed(t, err)
			t.Cleanup(func() { _ = f.Close() })
			sources = append(sources, f)
		}
		r.stage("staged")
		r.stage("packed")
		wantOnlyFiles(t, r.mounted("missed"), files)
		for _, f := range sources {
			if pages, err := residentPagesOf(f); err != nil || pages > 0 {
				t.Errorf("the page cache has %d pages of %s (%v)", pages, f.Name(), err)
			}
		}
	})
}
