package e2e

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testtree"
)

// rewrite changes a file on the NAS in place, and puts its modification time back.
func (n *node) rewrite(path, content string) {
	n.t.Helper()
	before, err := os.Stat(n.nas.BackingPath(path))
	n.must(err)
	n.write(path, content)
	n.must(os.Chtimes(n.nas.BackingPath(path), before.ModTime(), before.ModTime()))
}

func TestRefreshOfANamedVersion(t *testing.T) {
	for name, config := range map[string]string{"sealed": "", "unsealed": unsealedConfig} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startMixedNode(t, config)
			n.fill("sets/set/v1", 20, 10<<10)
			n.write("sets/set/v1/changed", "old")
			n.write("sets/set/v1/removed", "old")
			path := n.Stage("set@v1", "--lease", "job")
			n.write("sets/set/v1/changed", "newer")
			n.write("sets/set/v1/added", "added")
			n.must(os.Remove(n.nas.BackingPath("sets/set/v1/removed")))

			n.Stage("set@v1")
			n.Run("stage", "set@v1", "--refresh").Want(t, 4, "the lease job")
			n.wantFile(path+"/removed", "old")
			if _, err := os.Stat(path + "/added"); !os.IsNotExist(err) {
				t.Errorf("a leased version has gained a file: %v", err)
			}
			n.OK("release", "job")

			open, err := os.Open(path + "/changed")
			n.must(err)
			defer open.Close()
			n.nas.Reset()
			n.wantPath(n.Stage("set@v1", "--refresh"), "set/v1")
			if read := n.nas.Counts().BytesRead; read != int64(len("newer"+"added")) {
				t.Errorf("the refresh read %d bytes, want only the two new files", read)
			}
			n.must(testtree.Compare(n.nas.BackingPath("sets/set/v1"), path, testtree.SkipRoot))
			if old, err := io.ReadAll(open); err != nil || string(old) != "old" {
				t.Errorf("a file opened before the refresh reads %q, %v", old, err)
			}
		})
	}
}

func TestRefreshOfUnversionedData(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, "")
	n.fill("flat/notes", 20, 10<<10)
	n.write("flat/notes/file", "old")
	first := n.Stage("notes", "--lease", "job")
	if again := n.Stage("notes"); again != first {
		t.Errorf("unchanged data moved from %s to %s", first, again)
	}
	n.rewrite("flat/notes/file", "new")
	n.nas.Reset()
	if again := n.Stage("notes", "--lease", "job"); again != first || n.nas.Counts().Total() != 0 {
		t.Errorf("the same lease got %s after %s, for the requests %v", again, first, n.nas.Counts().Ops)
	}
	second := n.Stage("notes")
	if read := n.nas.Counts().BytesRead; read != 3 {
		t.Errorf("the new generation read %d bytes, want only the changed file", read)
	}
	n.wantFile(second+"/file", "new")
	n.wantFile(first+"/file", "old")
	n.wantFile(n.Path("notes/current/file"), "new")

	n.Config = n.mixedConfig(`revalidate_after = "1h"`, "")
	n.Restart()
	n.write("flat/notes/file", "newest")
	n.wantFile(n.Stage("notes")+"/file", "new")
	n.wantFile(n.Stage("notes", "--refresh")+"/file", "newest")
	n.wantFile(first+"/file", "old")
}

func TestRefreshLeavesALeasedSplitAlone(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, "")
	paths := map[string]string{}
	for ref, dir := range map[string]string{"set@v1": "sets/set/v1", "notes": "flat/notes"} {
		n.write(dir+"/train/file", "old")
		n.write(dir+"/val/file", "other")
		paths[ref] = n.Stage(ref, "--include", "train", "--lease", "job")
		wantSame(t, "the path of another job", n.Stage(ref, "--include", "train"), paths[ref])
		n.write(dir+"/train/file", "newer")
	}
	n.Run("stage", "set@v1", "--refresh").Want(t, 4, "the lease job")
	n.wantFile(n.Stage("notes")+"/train/file", "newer")
	for _, path := range paths {
		n.wantFile(path+"/train/file", "old")
	}
}

// The path of an evicted generation goes on working, but no longer says which data it is.
func TestRefreshGivesNoNewJobAnEvictedPath(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, "")
	n.write("flat/notes/file", "old")
	first := n.Stage("notes")
	n.evict("notes")
	n.Restart()
	n.write("flat/notes/file", "newer")
	n.wantFile(first+"/file", "newer")
	if second := n.Stage("notes"); second == first {
		t.Errorf("%s was printed for two states of the data", first)
	}
}

func TestRefreshOfAFileThatChangesDuringItsCopy(t *testing.T) {
	for _, engine := range []string{"auto", "threads"} {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			n := startMixedNode(t, fmt.Sprintf("engine = %q\n", engine))
			for _, size := range []int{100, 3 << 20} {
				for _, changes := range []int64{1, 1 << 30} {
					ref, path := fmt.Sprintf("set@%d-%d", size, changes), fmt.Sprintf("sets/set/%d-%d/busy", size, changes)
					n.write(path, strings.Repeat("a", size))
					var reads atomic.Int64
					n.nas.BeforeRead(func(read string, offset int64) {
						if read != path || offset == 0 && size > 100 {
							return
						}
						if read := reads.Add(1); read <= changes {
							f, _ := os.OpenFile(n.nas.BackingPath(path), os.O_WRONLY, 0)
							defer f.Close()
							for _, at := range []int{0, size - 1} {
								if _, err := f.WriteAt([]byte{byte('b' + read%20)}, int64(at)); err != nil {
									t.Error(err)
								}
							}
						}
					})
					r := n.Run("stage", ref)
					n.nas.BeforeRead(nil)
					if changes == 1 {
						r.Want(t, 0)
					} else if r.Code == 0 || !strings.Contains(r.Stderr, "busy") || n.Status(ref).State == api.Ready {
						t.Fatalf("want the file to be reported: %v", r)
					}
					n.must(testtree.Compare(filepath.Dir(n.nas.BackingPath(path)), n.Stage(ref), testtree.SkipRoot))
				}
			}
		})
	}
}

func TestRefreshDeltas(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, "")
	for name, data := range map[string]testtree.Flat{"small": {Files: 300, Size: 32 << 10}, "large": {Files: 5, Size: 2<<20 + 4096}} {
		n.subtest(t, "1% of "+name+" files changed", func(t *testing.T, n *node) {
			v1, v2 := "sets/"+name+"/v1", "sets/"+name+"/v2"
			n.must(data.Write(n.nas.BackingPath(v1)))
			n.Stage(name + "@v1")
			n.linkCopy(v1, v2)
			for i := range data.Files / 100 {
				n.replace(v2+"/"+data.Path(i*100), strings.Repeat("n", int(data.Size)))
			}
			if name == "large" { // too few for one to be 1%
				n.write(v2+"/index", strings.Repeat("n", int(data.Bytes()/100)))
			}
			before, counted := n.onDisk(), n.Info().UsedBytes
			n.nas.Reset()
			path := n.Stage(name + "@v2")
			if read := n.nas.Counts().BytesRead; read == 0 || read > data.Bytes()/50 {
				t.Errorf("read %d of %d bytes from the NAS, want at most 2%%", read, data.Bytes())
			}
			if disk, used := n.onDisk()-before, n.Info().UsedBytes-counted; max(disk, used) > data.Bytes()/4 {
				t.Errorf("a version of %d bytes, nearly all shared, added %d on disk and %d to the use", data.Bytes(), disk, used)
			}
			n.evict(name + "@v1")
			n.nas.Reset()
			n.OK("verify", name+"@v2")
			n.must(testtree.Compare(n.nas.BackingPath(v2), path, testtree.SkipRoot))
			if read, used := n.nas.Counts().BytesRead, n.Info().UsedBytes; read != 0 || used < data.Bytes() {
				t.Errorf("without its base, the version read %d bytes from the NAS, and the use is %d", read, used)
			}
		})
	}
	n.subtest(t, "a hard link that was rewritten with its time kept", func(_ *testing.T, n *node) {
		n.write("sets/linked/v1/file", "old")
		n.Stage("linked@v1")
		n.rewrite("sets/linked/v1/file", "new")
		n.wantFile(n.Stage("linked@v1", "--refresh")+"/file", "new")
		n.linkCopy("sets/linked/v1", "sets/linked/v2")
		n.must(os.Remove(n.nas.BackingPath("sets/linked/v1/file")))
		n.rewrite("sets/linked/v2/file", "NEW")
		n.wantFile(n.Stage("linked@v2")+"/file", "NEW")
	})
}

func TestRefreshTrustsTimesOnlyWhenTold(t *testing.T) {
	for keys, want := range map[string]string{"trust_mtime = false": "new", "trust_mtime = true": "old"} {
		t.Run(keys, func(t *testing.T) {
			t.Parallel()
			n := newMixedNode(t, harness.Options{})
			n.Config = n.mixedConfig("", keys)
			n.Start()
			n.write("sets/set/v1/file", "old")
			n.Stage("set@v1")
			harness.Run(t, harness.Command{Program: "cp", Args: []string{"-a", "v1", "v2"}, Dir: n.nas.BackingPath("sets/set")}).Want(t, 0)
			n.rewrite("sets/set/v2/file", "new")
			n.wantFile(n.Stage("set@v2")+"/file", want)
		})
	}
}
