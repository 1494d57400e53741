package e2e

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testtree"
)

func (d *drill) inodes(root string) map[string]uint64 {
	d.t.Helper()
	inodes := map[string]uint64{}
	d.must(filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		var st syscall.Stat_t
		err = errors.Join(err, syscall.Lstat(path, &st))
		inodes[path] = st.Ino
		return err
	}))
	return inodes
}

// spoilFile inverts a byte in every thousand of a file's first MiB.
func spoilFile(path string) error {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	data := make([]byte, 1<<20)
	n, _ := f.Read(data)
	for i := 0; i < n; i += 1000 {
		data[i] ^= 0xff
	}
	_, err = f.WriteAt(data[:n], 0)
	return errors.Join(err, f.Sync(), f.Close())
}

func cutFile(path string) error { return os.Truncate(path, 100) }

func TestDamagedIndexIsRebuiltWithoutTheNAS(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "warm = false\n")
	small, large := d.ready("small", drillSmall), d.ready("large", drillLarge)
	d.OK("pin", "small@v1")
	d.must(d.stage(t.Context(), "large", api.StageRequest{Lease: "job", TTLSeconds: 3600}))
	inodes := []map[string]uint64{d.inodes(small), d.inodes(large)}
	d.nas.Unmount()

	each := func(pattern string, harm func(string) error) func() {
		return func() {
			paths, _ := filepath.Glob(filepath.Join(d.CacheDir, pattern))
			if len(paths) == 0 {
				t.Fatalf("the cache has no %s", pattern)
			}
			for _, path := range paths {
				d.must(harm(path))
			}
		}
	}
	for _, c := range []struct {
		name string
		live bool
		harm func()
	}{
		{"spoilt tables", false, each("index/*.sst", spoilFile)},
		{"missing", false, each("index", os.RemoveAll)},
		{"truncated", false, each("index/*", cutFile)},
		{"missing tables", false, each("index/*.sst", os.Remove)},
		{"missing under a live mount", true, each("index", os.RemoveAll)},
		{"truncated under a live mount", true, each("index/*", cutFile)},
		{"spoilt under a live mount", true, each("index/*", spoilFile)},
	} {
		t.Log(c.name)
		if c.live {
			packed, shard := d.open(filepath.Join(small, drillSmall.Path(3))), d.open(filepath.Join(large, drillLarge.Path(1)))
			d.waitSuccessor(d.whileUnserved(c.harm))
			d.must(errors.Join(checkColdFile(packed, drillSmall, 3), checkColdFile(shard, drillLarge, 1), packed.Close(), shard.Close()))
		} else {
			d.Stop()
			c.harm()
			d.Start()
		}
		d.must(errors.Join(checkColdTree(small, drillSmall), checkColdTree(large, drillLarge)))
		if !d.wantState("small", api.Ready).Pinned {
			t.Error("the pin is lost")
		}
		if leases := d.wantState("large", api.Ready).Leases; len(leases) != 1 || leases[0].ID != "job" {
			t.Errorf("the leases are %+v, want the one called job", leases)
		}
		if !maps.Equal(inodes[0], d.inodes(small)) || !maps.Equal(inodes[1], d.inodes(large)) {
			t.Error("inode numbers have changed")
		}
	}
	if _, err := os.Stat(filepath.Join(d.CacheDir, "index.damaged")); err != nil {
		t.Errorf("no damaged index was set aside: %v", err)
	}
}

// readyWithData stages a dataset, and returns its files in the cache.
func (d *drill) readyWithData(dataset string, files testtree.Flat) []string {
	d.t.Helper()
	before := d.dataFiles()
	d.ready(dataset, files)
	added := slices.DeleteFunc(d.dataFiles(), func(path string) bool { return slices.Contains(before, path) })
	if len(added) == 0 {
		d.t.Fatalf("staging %s added no file to the cache", dataset)
	}
	return added
}

func TestDamagedDataIsRefetchedOrRefused(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "warm = false\npassthrough = false\n")
	shard := testtree.Flat{Files: 1, Size: 2<<20 + 77, Seed: 7}
	kinds := map[string]testtree.Flat{"packed": drillSmall, "large": shard}
	harms := map[string]func(string) error{"spoilt": spoilFile, "cut": cutFile, "missing": os.Remove}
	data := map[string][]string{}
	for kind, files := range kinds {
		for _, story := range []string{"spoilt-same", "cut-same", "missing-same", "spoilt-changed", "missing-changed", "spoilt-gone"} {
			data[kind+"-"+story] = d.readyWithData(kind+"-"+story, files)
		}
	}
	d.Stop()
	for dataset, paths := range data {
		words := strings.Split(dataset, "-")
		for _, path := range paths {
			d.must(harms[words[1]](path))
		}
		first := d.origin(dataset, kinds[words[0]].Path(0))
		switch words[2] {
		case "changed": // with its size and time kept, so that only the checksum can tell
			info, err := os.Stat(first)
			d.must(err)
			d.must(errors.Join(os.WriteFile(first, bytes.Repeat([]byte{'x'}, int(info.Size())), 0), os.Chtimes(first, info.ModTime(), info.ModTime())))
		case "gone":
			d.must(os.Remove(first))
		}
	}
	d.Start()
	for dataset := range data {
		root, files := d.Path(dataset, "v1"), kinds[strings.Split(dataset, "-")[0]]
		if !strings.HasSuffix(dataset, "-same") {
			if err := checkColdPath(root, files, 0); !errors.Is(err, syscall.EIO) {
				t.Errorf("%s: got %v, want EIO", dataset, err)
			}
			if state := d.Status(dataset + "@v1").State; state == api.Ready {
				t.Errorf("%s is still called ready", dataset)
			}
			continue
		}
		d.must(checkColdTree(root, files))
		d.WaitState(dataset+"@v1", api.Ready)
		d.OK("verify", dataset+"@v1")
	}
	if d.Metric("stagefs_damaged_reads_total") == 0 || !strings.Contains(d.Log(), "a reader got EIO") {
		t.Error("the damage is not both counted and logged")
	}
}

func TestDamagedPassthroughFiles(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "warm = false\n")
	d.needPassthrough()
	paths, root := d.readyWithData("shards", drillLarge), d.Path("shards", "v1")

	d.must(spoilFile(paths[0]))
	if got := harness.JSON[api.Verified](t, d.Run("verify", "shards@v1", "--json").Want(t, 9)); got.Bad != 1 {
		t.Errorf("verify found %+v, want one bad file", got)
	}
	d.must(spoilFile(paths[1]))
	d.OK("verify", "shards@v1", "--repair")
	d.OK("verify", "shards@v1")
	d.must(checkColdTree(root, drillLarge))

	// A file that is missing or short is noticed when it is opened, even if the daemon still has it open from a check.
	for _, harm := range []func(string) error{os.Remove, cutFile} {
		d.WaitState("shards@v1", api.Ready)
		d.OK("verify", "shards@v1")
		d.waitMetric(0, "stagefs_open_handles")
		d.must(harm(paths[0]))
		d.must(checkColdTree(root, drillLarge))
		d.WaitState("shards@v1", api.Ready)
		d.must(checkColdTree(root, drillLarge))
	}

	// The scrub needs no reader and no command.
	want, err := os.ReadFile(paths[0])
	d.must(errors.Join(err, spoilFile(paths[0])))
	d.Reload(d.Config + "scrub_after = \"1s\"\nscrub_rate = \"1GiB/s\"\n")
	harness.Eventually(t, "the scrub to repair the file", func() bool {
		got, _ := os.ReadFile(paths[0])
		return bytes.Equal(got, want)
	})
	d.must(checkColdTree(root, drillLarge))
}

func TestDamagedSplitIsMendedAndStaysASplit(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "warm = false\n")
	root := d.offer("shards", drillLarge)
	d.Stage("shards@v1", "--include", drillLarge.Path(0))
	path := d.dataFiles()[0]
	want, err := os.ReadFile(path)
	d.must(err)
	mended := func() bool {
		got, _ := os.ReadFile(path)
		marks, _ := filepath.Glob(d.CacheDir + "/gen/*/damaged")
		return bytes.Equal(got, want) && len(marks) == 0
	}
	d.must(errors.Join(cutFile(path), checkColdPath(root, drillLarge, 0)))
	harness.Eventually(t, "damage that was seen to be mended", mended)
	d.must(spoilFile(path))
	d.Reload(d.Config + "scrub_after = \"1s\"\nscrub_rate = \"1GiB/s\"\n")
	harness.Eventually(t, "the scrub to mend it", mended)
	wantSame(t, "local bytes", d.wantState("shards", api.Partial).LocalBytes, drillLarge.Size)
	d.must(checkColdPath(root, drillLarge, 0))
}

func TestDamagedManifestIsWrittenAgain(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "warm = false\n")
	root := d.ready("data", drillSmall)
	digest := d.Status("data@v1").Digest
	for _, harm := range []func(string) error{cutFile, os.Remove} {
		d.Stop()
		paths, _ := filepath.Glob(d.CacheDir + "/gen/*/manifest")
		d.must(harm(paths[0]))
		d.nas.Reset()
		d.Start()
		wantSame(t, "digest", d.WaitState("data@v1", api.Ready).Digest, digest)
		d.must(checkColdTree(root, drillSmall))
		wantBytesRead(t, d.nas, 0)
	}
}
