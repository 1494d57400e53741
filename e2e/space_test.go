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

func (n *node) wantWithin(capacity int64) {
	n.t.Helper()
	if disk, used := n.onDisk(), n.Info().UsedBytes; max(disk, used) > capacity {
		n.t.Fatalf("the cache takes %d bytes and reports %d, above its capacity of %d", disk, used, capacity)
	}
}

// fillShare writes versions that each take a share of the room that the cache has now.
func (n *node) fillShare(percent int64, datasets ...string) map[string]testtree.Flat {
	const size = 128 << 10
	files, all := int(n.Info().RoomBytes*percent/100/size), map[string]testtree.Flat{}
	for _, dataset := range datasets {
		all[dataset] = n.fill("sets/"+dataset+"/v1", files, size)
	}
	return all
}

func TestSpaceIsMadeByEvictingTheColdest(t *testing.T) {
	for name, config := range map[string]string{"sealed": "hot_files = 0\n", "unsealed": unsealedConfig} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const capacity = 32 << 20
			n := startMixedNode(t, config+`capacity = "32 MiB"`)
			data := n.fillShare(17, "pinned", "leased", "open", "warm", "cold", "new", "newer")
			n.Stage("pinned")
			n.OK("pin", "pinned")
			n.Stage("leased", "--lease", "job")
			open, err := os.Open(n.Stage("open") + "/" + data["open"].Path(0))
			n.must(err)
			defer open.Close()
			n.Stage("warm")
			n.Stage("cold")
			n.Stage("warm")
			n.wantStates(api.Ready, "pinned", "leased", "open", "warm", "cold")

			n.Stage("new")
			n.wantState(api.Absent, "cold")
			n.wantStates(api.Ready, "pinned", "leased", "open", "warm", "new")
			n.wantWithin(capacity)
			n.Stage("newer")
			n.wantState(api.Absent, "warm")
			n.wantWithin(capacity)

			for ref, reason := range map[string]string{"pinned": "pinned", "leased": "lease", "open": "cannot evict"} {
				n.Run("evict", ref).Want(t, 4, reason)
				if r := n.Run("evict", ref, "--dry-run"); r.Code != 4 || !strings.Contains(r.Stderr, reason) {
					t.Errorf("want the dry run to be refused too: %v", r)
				}
			}
			n.fillShare(100, "huge")
			n.fill("sets/huge/v1/more", 1, capacity/2)
			n.Run("stage", "huge").Want(t, 4, "does not fit")
			n.wantStates(api.Ready, "pinned", "leased", "open")
			n.wantWithin(capacity)
			n.must(data["cold"].CheckAll(n.Path("cold/v1")), open.Close())
			n.OK("unpin", "pinned")
			n.OK("release", "job")
			for _, ref := range []string{"pinned", "leased", "open"} {
				n.evict(ref)
				n.wantState(api.Absent, ref)
			}
		})
	}
}

func TestSpaceEvictionLeavesThePathWorking(t *testing.T) {
	for name, config := range map[string]string{"sealed": "hot_files = 0\n", "unsealed": unsealedConfig} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startMixedNode(t, config)
			data := n.fill("sets/set/v1", 32, 128<<10)
			path := n.Stage("set@v1")
			before := n.onDisk()
			plan := harness.JSON[api.Evicted](t, n.Run("evict", "set@v1", "--dry-run", "--json").Want(t, 0))
			n.wantState(api.Ready, "set@v1")
			n.evict("set@v1")
			if freed := before - n.onDisk(); !plan.DryRun || min(freed, plan.FreedBytes) < data.Bytes()*9/10 {
				t.Errorf("evicting %d bytes freed %d, and the dry run said %+v", data.Bytes(), freed, plan)
			}
			n.must(data.CheckAll(path))

			n.wantPath(n.Stage("set@v1"), "set/v1")
			n.wantSealed("set", name == "sealed") // which waits for the kernel's word that those files are closed
			// A descriptor of this kind holds a directory just as a working directory does.
			cwd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
			n.must(err)
			defer unix.Close(cwd)
			if name == "sealed" { // there it cannot be told from an open file
				n.Run("evict", "set@v1").Want(t, 4)
			} else {
				n.evict("set@v1")
			}
			n.must(data.CheckAll(fmt.Sprintf("/proc/self/fd/%d", cwd)), data.CheckAll(path))
		})
	}
}

func TestSpaceOnASharedDisk(t *testing.T) {
	t.Parallel()
	const size, minFree = 128 << 20, 64 << 20
	disk := harness.NewDisk(t, size)
	n := newMixedNode(t, harness.Options{CacheDir: disk.Dir + "/cache", Config: "capacity = \"90%\"\nmin_free = \"64M\"\n"})
	n.Start()
	stat := func() (st unix.Statfs_t) {
		n.must(unix.Statfs(disk.Dir, &st))
		return st
	}
	free := func() int64 { return int64(stat().Bavail) * 4096 }
	if got, want := n.Info().CapacityBytes, int64(stat().Blocks)*4096*9/10; got < want-4096 || got > want+4096 {
		t.Errorf("90%% of the disk is %d bytes, want %d", got, want)
	}
	data := n.fillShare(40, "first", "second", "third")
	for _, ref := range []string{"first", "second", "third"} {
		n.Stage(ref)
		if free() < minFree {
			t.Fatalf("after staging %s, %d bytes are free", ref, free())
		}
	}
	n.wantState(api.Absent, "first")
	n.wantStates(api.Ready, "second", "third")

	scratch, err := os.Create(disk.Dir + "/scratch")
	n.must(err)
	n.must(unix.Fallocate(int(scratch.Fd()), 0, 0, free()-minFree+data["second"].Bytes()/2), scratch.Close())
	n.WaitState("second", api.Absent)
	harness.Eventually(t, "the space to come back", func() bool { return free() >= minFree })
	n.wantState(api.Ready, "third")
}

func TestSpaceRespectsInodes(t *testing.T) {
	t.Parallel()
	disk := harness.NewDisk(t, 128<<20, "-N", "1024")
	n := newMixedNode(t, harness.Options{CacheDir: disk.Dir + "/cache"})
	n.Start()
	data := n.fill("sets/set/v1", 3, 2<<20+1)
	var st unix.Statfs_t
	n.must(unix.Statfs(disk.Dir, &st), os.Mkdir(disk.Dir+"/scratch", 0o755))
	for i := range st.Ffree - 8 {
		n.must(os.WriteFile(fmt.Sprint(disk.Dir, "/scratch/", i), nil, 0o644))
	}
	n.Run("stage", "set@v1").Want(t, 4)
	n.must(data.CheckAll(n.Path("set/v1")), os.RemoveAll(disk.Dir+"/scratch"))
	n.must(data.CheckAll(n.Stage("set@v1")))
}

func TestSpaceForAVersionThatDoesNotFit(t *testing.T) {
	t.Parallel()
	const capacity, size = 96 << 20, 256 << 10
	n := startMixedNode(t, `capacity = "96MiB"`)
	data := n.fill("sets/big/v1", capacity*12/10/size, size)
	path := strings.TrimSpace(n.Run("stage", "big@v1").Want(t, 4, "115 MiB", "96", "--partial").Stdout)
	n.wantPath(path, "big/v1")
	n.wantPath(n.Stage("big@v1", "--partial"), "big/v1")
	n.wantState(api.Partial, "big@v1")

	order, hits := rand.New(rand.NewPCG(1, 2)), 0.0
	for range 2 {
		n.nas.Reset()
		hits = -n.Metric("stagefs_read_bytes_total", "result=hit")
		for _, i := range order.Perm(data.Files) {
			n.must(data.CheckFile(path, i))
			f, err := os.Open(path + "/" + data.Path(i))
			n.must(err)
			n.must(unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close())
		}
		hits += n.Metric("stagefs_read_bytes_total", "result=hit")
		n.wantWithin(capacity)
	}
	ratio, fetched := hits/float64(data.Bytes()), float64(n.nas.Counts().BytesRead)/float64(data.Bytes())
	t.Logf("the second epoch had %.1f%% byte hits, and read %.1f%% from the NAS", 100*ratio, 100*fetched)
	if ratio < 0.7 || fetched > 0.3 || fetched < 1-1/1.2 {
		t.Error("want at least 70% hits, and the rest from the NAS")
	}
	if evictions := n.Metric("stagefs_evictions_total"); evictions != 0 {
		t.Errorf("%v evictions", evictions)
	}
}
