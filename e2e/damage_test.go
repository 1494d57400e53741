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

func (n *node) inodes(root string) map[string]uint64 {
	n.t.Helper()
	inodes := map[string]uint64{}
	n.must(filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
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
	n := startRootNode(t, "warm = false\n")
	small, large := n.ready("small", smallFiles), n.ready("large", largeFiles)
	n.OK("pin", "small@v1")
	n.must(n.tryStage(t.Context(), "large", api.StageRequest{Lease: "job", TTLSeconds: 3600}))
	inodes := []map[string]uint64{n.inodes(small), n.inodes(large)}
	n.nas.Unmount()

	each := func(pattern string, harm func(string) error) func() {
		return func() {
			paths, _ := filepath.Glob(filepath.Join(n.CacheDir, pattern))
			if len(paths) == 0 {
				t.Fatalf("the cache has no %s", pattern)
			}
			for _, path := range paths {
				n.must(harm(path))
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
			packed, shard := n.open(filepath.Join(small, smallFiles.Path(3))), n.open(filepath.Join(large, largeFiles.Path(1)))
			n.waitSuccessor(n.whileUnserved(c.harm))
			n.must(errors.Join(checkColdFile(packed, smallFiles, 3), checkColdFile(shard, largeFiles, 1), packed.Close(), shard.Close()))
		} else {
			n.Stop()
			c.harm()
			n.Start()
		}
		n.must(errors.Join(checkColdTree(small, smallFiles), checkColdTree(large, largeFiles)))
		if !n.wantState(api.Ready, "small@v1").Pinned {
			t.Error("the pin is lost")
		}
		if leases := n.wantState(api.Ready, "large@v1").Leases; len(leases) != 1 || leases[0].ID != "job" {
			t.Errorf("the leases are %+v, want the one called job", leases)
		}
		if !maps.Equal(inodes[0], n.inodes(small)) || !maps.Equal(inodes[1], n.inodes(large)) {
			t.Error("inode numbers have changed")
		}
	}
	if _, err := os.Stat(filepath.Join(n.CacheDir, "index.damaged")); err != nil {
		t.Errorf("no damaged index was set aside: %v", err)
	}
}

// readyWithData stages a dataset, and returns its files in the cache.
func (n *node) readyWithData(dataset string, files testtree.Flat) []string {
	n.t.Helper()
	before := n.dataFiles()
	n.ready(dataset, files)
	added := slices.DeleteFunc(n.dataFiles(), func(path string) bool { return slices.Contains(before, path) })
	if len(added) == 0 {
		n.t.Fatalf("staging %s added no file to the cache", dataset)
	}
	return added
}

func TestDamagedDataIsRefetchedOrRefused(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\npassthrough = false\n")
	shard := testtree.Flat{Files: 1, Size: 2<<20 + 77, Seed: 7}
	kinds := map[string]testtree.Flat{"packed": smallFiles, "large": shard}
	harms := map[string]func(string) error{"spoilt": spoilFile, "cut": cutFile, "missing": os.Remove}
	data := map[string][]string{}
	for kind, files := range kinds {
		for _, story := range []string{"spoilt-same", "cut-same", "missing-same", "spoilt-changed", "missing-changed", "spoilt-gone"} {
			data[kind+"-"+story] = n.readyWithData(kind+"-"+story, files)
		}
	}
	n.Stop()
	for dataset, paths := range data {
		words := strings.Split(dataset, "-")
		for _, path := range paths {
			n.must(harms[words[1]](path))
		}
		first := n.source(dataset, kinds[words[0]].Path(0))
		switch words[2] {
		case "changed": // with its size and time kept, so that only the checksum can tell
			info, err := os.Stat(first)
			n.must(err)
			n.must(errors.Join(os.WriteFile(first, bytes.Repeat([]byte{'x'}, int(info.Size())), 0), os.Chtimes(first, info.ModTime(), info.ModTime())))
		case "gone":
			n.must(os.Remove(first))
		}
	}
	n.Start()
	for dataset := range data {
		root, files := n.Path(dataset, "v1"), kinds[strings.Split(dataset, "-")[0]]
		if !strings.HasSuffix(dataset, "-same") {
			if err := checkColdPath(root, files, 0); !errors.Is(err, syscall.EIO) {
				t.Errorf("%s: got %v, want EIO", dataset, err)
			}
			if state := n.Status(dataset + "@v1").State; state == api.Ready {
				t.Errorf("%s is still called ready", dataset)
			}
			continue
		}
		n.must(checkColdTree(root, files))
		n.WaitState(dataset+"@v1", api.Ready)
		n.OK("verify", dataset+"@v1")
	}
	if n.Metric("stagefs_damaged_reads_total") == 0 || !strings.Contains(n.Log(), "a reader got EIO") {
		t.Error("the damage is not both counted and logged")
	}
}

func TestDamagedPassthroughFiles(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\n")
	n.needPassthrough()
	paths, root := n.readyWithData("shards", largeFiles), n.Path("shards", "v1")

	n.must(spoilFile(paths[0]))
	if got := harness.JSON[api.Verified](t, n.Run("verify", "shards@v1", "--json").Want(t, 9)); got.Bad != 1 {
		t.Errorf("verify found %+v, want one bad file", got)
	}
	n.must(spoilFile(paths[1]))
	n.OK("verify", "shards@v1", "--repair")
	n.OK("verify", "shards@v1")
	n.must(checkColdTree(root, largeFiles))

	// A file that is missing or short is noticed when it is opened, even if the daemon still has it open from a check.
	for _, harm := range []func(string) error{os.Remove, cutFile} {
		n.WaitState("shards@v1", api.Ready)
		n.OK("verify", "shards@v1")
		n.waitMetric(0, "stagefs_open_handles")
		n.must(harm(paths[0]))
		n.must(checkColdTree(root, largeFiles))
		n.WaitState("shards@v1", api.Ready)
		n.must(checkColdTree(root, largeFiles))
	}

	// The scrub needs no reader and no command.
	want, err := os.ReadFile(paths[0])
	n.must(errors.Join(err, spoilFile(paths[0])))
	n.Reload(n.Config + "scrub_after = \"1s\"\nscrub_rate = \"1GiB/s\"\n")
	harness.Eventually(t, "the scrub to repair the file", func() bool {
		got, _ := os.ReadFile(paths[0])
		return bytes.Equal(got, want)
	})
	n.must(checkColdTree(root, largeFiles))
}

func TestDamagedSplitIsMendedAndStaysASplit(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\n")
	root := n.offer("shards", largeFiles)
	n.Stage("shards@v1", "--include", largeFiles.Path(0))
	path := n.dataFiles()[0]
	want, err := os.ReadFile(path)
	n.must(err)
	mended := func() bool {
		got, _ := os.ReadFile(path)
		marks, _ := filepath.Glob(n.CacheDir + "/gen/*/damaged")
		return bytes.Equal(got, want) && len(marks) == 0
	}
	n.must(errors.Join(cutFile(path), checkColdPath(root, largeFiles, 0)))
	harness.Eventually(t, "damage that was seen to be mended", mended)
	n.must(spoilFile(path))
	n.Reload(n.Config + "scrub_after = \"1s\"\nscrub_rate = \"1GiB/s\"\n")
	harness.Eventually(t, "the scrub to mend it", mended)
	wantSame(t, "local bytes", n.wantState(api.Partial, "shards@v1").LocalBytes, largeFiles.Size)
	n.must(checkColdPath(root, largeFiles, 0))
}

func TestDamagedManifestIsWrittenAgain(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\n")
	root := n.ready("data", smallFiles)
	digest := n.Status("data@v1").Digest
	for _, harm := range []func(string) error{cutFile, os.Remove} {
		n.Stop()
		paths, _ := filepath.Glob(n.CacheDir + "/gen/*/manifest")
		n.must(harm(paths[0]))
		n.nas.Reset()
		n.Start()
		wantSame(t, "digest", n.WaitState("data@v1", api.Ready).Digest, digest)
		n.must(checkColdTree(root, smallFiles))
		wantBytesRead(t, n.nas, 0)
	}
}
