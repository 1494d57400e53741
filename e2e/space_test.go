package e2e

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testtree"
)

func (s *shelf) wantWithin(capacity int64) {
	s.t.Helper()
	if disk, used := s.onDisk(), s.Info().UsedBytes; max(disk, used) > capacity {
		s.t.Fatalf("the cache takes %d bytes and reports %d, above its capacity of %d", disk, used, capacity)
	}
}

// fillShare writes versions that each take a share of the room that the cache has now.
func (s *shelf) fillShare(percent int64, datasets ...string) map[string]testtree.Flat {
	const size = 128 << 10
	files, all := int(s.Info().RoomBytes*percent/100/size), map[string]testtree.Flat{}
	for _, dataset := range datasets {
		all[dataset] = s.fill("sets/"+dataset+"/v1", files, size)
	}
	return all
}

func TestSpaceIsMadeByEvictingTheColdest(t *testing.T) {
	for name, config := range map[string]string{"sealed": "hot_files = 0\n", "unsealed": unsealedShelf} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const capacity = 32 << 20
			s := startShelf(t, config+`capacity = "32 MiB"`)
			data := s.fillShare(17, "pinned", "leased", "open", "warm", "cold", "new", "newer")
			s.Stage("pinned")
			s.OK("pin", "pinned")
			s.Stage("leased", "--lease", "job")
			open, err := os.Open(s.Stage("open") + "/" + data["open"].Path(0))
			s.check(err)
			defer open.Close()
			s.Stage("warm")
			s.Stage("cold")
			s.Stage("warm")
			s.wantState(api.Ready, "pinned", "leased", "open", "warm", "cold")

			s.Stage("new")
			s.wantState(api.Absent, "cold")
			s.wantState(api.Ready, "pinned", "leased", "open", "warm", "new")
			s.wantWithin(capacity)
			s.Stage("newer")
			s.wantState(api.Absent, "warm")
			s.wantWithin(capacity)

			for ref, reason := range map[string]string{"pinned": "pinned", "leased": "lease", "open": "cannot evict"} {
				s.Run("evict", ref).Want(t, 4, reason)
				if r := s.Run("evict", ref, "--dry-run"); r.Code != 4 || !strings.Contains(r.Stderr, reason) {
					t.Errorf("want the dry run to be refused too: %v", r)
				}
			}
			s.fillShare(100, "huge")
			s.fill("sets/huge/v1/more", 1, capacity/2)
			s.Run("stage", "huge").Want(t, 4, "does not fit")
			s.wantState(api.Ready, "pinned", "leased", "open")
			s.wantWithin(capacity)
			s.check(data["cold"].CheckAll(s.Path("cold/v1")), open.Close())
			s.OK("unpin", "pinned")
			s.OK("release", "job")
			for _, ref := range []string{"pinned", "leased", "open"} {
				s.evict(ref)
				s.wantState(api.Absent, ref)
			}
		})
	}
}

func TestSpaceEvictionLeavesThePathWorking(t *testing.T) {
	for name, config := range map[string]string{"sealed": "hot_files = 0\n", "unsealed": unsealedShelf} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startShelf(t, config)
			data := s.fill("sets/set/v1", 32, 128<<10)
			path := s.Stage("set@v1")
			before := s.onDisk()
			plan := harness.JSON[api.Evicted](t, s.Run("evict", "set@v1", "--dry-run", "--json").Want(t, 0))
			s.wantState(api.Ready, "set@v1")
			s.evict("set@v1")
			if freed := before - s.onDisk(); !plan.DryRun || min(freed, plan.FreedBytes) < data.Bytes()*9/10 {
				t.Errorf("evicting %d bytes freed %d, and the dry run said %+v", data.Bytes(), freed, plan)
			}
			s.check(data.CheckAll(path))

			// A descriptor of this kind holds a directory just as a working directory does.
			cwd, err := unix.Open(s.Stage("set@v1"), unix.O_PATH|unix.O_CLOEXEC, 0)
			s.check(err)
			defer unix.Close(cwd)
			if name == "sealed" { // there it cannot be told from an open file
				s.Run("evict", "set@v1").Want(t, 4)
			} else {
				s.evict("set@v1")
			}
			s.check(data.CheckAll(fmt.Sprintf("/proc/self/fd/%d", cwd)), data.CheckAll(path))
		})
	}
}

func TestSpaceOnASharedDisk(t *testing.T) {
	t.Parallel()
	const size, minFree = 128 << 20, 64 << 20
	disk := harness.NewDisk(t, size)
	s := newShelf(t, harness.Options{CacheDir: disk.Dir + "/cache", Config: "capacity = \"90%\"\nmin_free = \"64M\"\n"})
	s.Start()
	stat := func() (st unix.Statfs_t) {
		s.check(unix.Statfs(disk.Dir, &st))
		return st
	}
	free := func() int64 { return int64(stat().Bavail) * 4096 }
	if got, want := s.Info().CapacityBytes, int64(stat().Blocks)*4096*9/10; got < want-4096 || got > want+4096 {
		t.Errorf("90%% of the disk is %d bytes, want %d", got, want)
	}
	data := s.fillShare(40, "first", "second", "third")
	for _, ref := range []string{"first", "second", "third"} {
		if s.Stage(ref); free() < minFree {
			t.Fatalf("after staging %s, %d bytes are free", ref, free())
		}
	}
	s.wantState(api.Absent, "first")
	s.wantState(api.Ready, "second", "third")

	scratch, err := os.Create(disk.Dir + "/scratch")
	s.check(err)
	s.check(unix.Fallocate(int(scratch.Fd()), 0, 0, free()-minFree+data["second"].Bytes()/2), scratch.Close())
	s.WaitState("second", api.Absent)
	harness.Eventually(t, "the space to come back", func() bool { return free() >= minFree })
	s.wantState(api.Ready, "third")
}

func TestSpaceRespectsInodes(t *testing.T) {
	t.Parallel()
	disk := harness.NewDisk(t, 128<<20, "-N", "1024")
	s := newShelf(t, harness.Options{CacheDir: disk.Dir + "/cache"})
	s.Start()
	data := s.fill("sets/set/v1", 3, 2<<20+1)
	var st unix.Statfs_t
	s.check(unix.Statfs(disk.Dir, &st), os.Mkdir(disk.Dir+"/scratch", 0o755))
	for i := range st.Ffree - 8 {
		s.check(os.WriteFile(fmt.Sprint(disk.Dir, "/scratch/", i), nil, 0o644))
	}
	s.Run("stage", "set@v1").Want(t, 4)
	s.check(data.CheckAll(s.Path("set/v1")), os.RemoveAll(disk.Dir+"/scratch"))
	s.check(data.CheckAll(s.Stage("set@v1")))
}

func TestSpaceForAVersionThatDoesNotFit(t *testing.T) {
	t.Parallel()
	const capacity, size = 96 << 20, 256 << 10
	s := startShelf(t, `capacity = "96MiB"`)
	data := s.fill("sets/big/v1", capacity*12/10/size, size)
	path := strings.TrimSpace(s.Run("stage", "big@v1").Want(t, 4, "115 MiB", "96", "--partial").Stdout)
	s.wantPath(path, "big/v1")
	s.wantPath(s.Stage("big@v1", "--partial"), "big/v1")
	s.wantState(api.Partial, "big@v1")

	order, hits := rand.New(rand.NewPCG(1, 2)), 0.0
	for range 2 {
		s.nas.Reset()
		hits = -s.Metric("stagefs_read_bytes_total", "result=hit")
		for _, i := range order.Perm(data.Files) {
			s.check(data.CheckFile(path, i))
			f, err := os.Open(path + "/" + data.Path(i))
			s.check(err)
			s.check(unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close())
		}
		hits += s.Metric("stagefs_read_bytes_total", "result=hit")
		s.wantWithin(capacity)
	}
	ratio, fetched := hits/float64(data.Bytes()), float64(s.nas.Counts().BytesRead)/float64(data.Bytes())
	t.Logf("the second epoch had %.1f%% byte hits, and read %.1f%% from the NAS", 100*ratio, 100*fetched)
	if ratio < 0.7 || fetched > 0.3 || fetched < 1-1/1.2 {
		t.Error("want at least 70% hits, and the rest from the NAS")
	}
	if evictions := s.Metric("stagefs_evictions_total"); evictions != 0 {
		t.Errorf("%v evictions", evictions)
	}
}
