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
func (s *shelf) rewrite(path, content string) {
	s.t.Helper()
	before, err := os.Stat(s.nas.BackingPath(path))
	s.check(err)
	s.write(path, content)
	s.check(os.Chtimes(s.nas.BackingPath(path), before.ModTime(), before.ModTime()))
}

func TestRefreshOfANamedVersion(t *testing.T) {
	for name, config := range map[string]string{"sealed": "", "unsealed": unsealedShelf} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startShelf(t, config)
			s.fill("sets/set/v1", 20, 10<<10)
			s.write("sets/set/v1/changed", "old")
			s.write("sets/set/v1/removed", "old")
			path := s.Stage("set@v1", "--lease", "job")
			s.write("sets/set/v1/changed", "newer")
			s.write("sets/set/v1/added", "added")
			s.check(os.Remove(s.nas.BackingPath("sets/set/v1/removed")))

			s.Stage("set@v1")
			s.Run("stage", "set@v1", "--refresh").Want(t, 4, "the lease job")
			s.wantFile(path+"/removed", "old")
			if _, err := os.Stat(path + "/added"); !os.IsNotExist(err) {
				t.Errorf("a leased version has gained a file: %v", err)
			}
			s.OK("release", "job")

			open, err := os.Open(path + "/changed")
			s.check(err)
			defer open.Close()
			s.nas.Reset()
			s.wantPath(s.Stage("set@v1", "--refresh"), "set/v1")
			if read := s.nas.Counts().BytesRead; read != int64(len("newer"+"added")) {
				t.Errorf("the refresh read %d bytes, want only the two new files", read)
			}
			s.check(testtree.Compare(s.nas.BackingPath("sets/set/v1"), path, testtree.SkipRoot))
			if old, err := io.ReadAll(open); err != nil || string(old) != "old" {
				t.Errorf("a file opened before the refresh reads %q, %v", old, err)
			}
		})
	}
}

func TestRefreshOfUnversionedData(t *testing.T) {
	t.Parallel()
	s := startShelf(t, "")
	s.fill("flat/notes", 20, 10<<10)
	s.write("flat/notes/file", "old")
	first := s.Stage("notes", "--lease", "job")
	if again := s.Stage("notes"); again != first {
		t.Errorf("unchanged data moved from %s to %s", first, again)
	}
	s.rewrite("flat/notes/file", "new")
	s.nas.Reset()
	if again := s.Stage("notes", "--lease", "job"); again != first || s.nas.Counts().Total() != 0 {
		t.Errorf("the same lease got %s after %s, for the requests %v", again, first, s.nas.Counts().Ops)
	}
	second := s.Stage("notes")
	if read := s.nas.Counts().BytesRead; read != 3 {
		t.Errorf("the new generation read %d bytes, want only the changed file", read)
	}
	s.wantFile(second+"/file", "new")
	s.wantFile(first+"/file", "old")
	s.wantFile(s.Path("notes/current/file"), "new")

	s.Config = s.config(`revalidate_after = "1h"`, "")
	s.Restart()
	s.write("flat/notes/file", "newest")
	s.wantFile(s.Stage("notes")+"/file", "new")
	s.wantFile(s.Stage("notes", "--refresh")+"/file", "newest")
	s.wantFile(first+"/file", "old")
}

func TestRefreshLeavesALeasedSplitAlone(t *testing.T) {
	t.Parallel()
	s := startShelf(t, "")
	paths := map[string]string{}
	for ref, dir := range map[string]string{"set@v1": "sets/set/v1", "notes": "flat/notes"} {
		s.write(dir+"/train/file", "old")
		s.write(dir+"/val/file", "other")
		paths[ref] = s.Stage(ref, "--include", "train", "--lease", "job")
		wantSame(t, "the path of another job", s.Stage(ref, "--include", "train"), paths[ref])
		s.write(dir+"/train/file", "newer")
	}
	s.Run("stage", "set@v1", "--refresh").Want(t, 4, "the lease job")
	s.wantFile(s.Stage("notes")+"/train/file", "newer")
	for _, path := range paths {
		s.wantFile(path+"/train/file", "old")
	}
}

// The path of an evicted generation goes on working, but no longer says which data it is.
func TestRefreshGivesNoNewJobAnEvictedPath(t *testing.T) {
	t.Parallel()
	s := startShelf(t, "")
	s.write("flat/notes/file", "old")
	first := s.Stage("notes")
	s.evict("notes")
	s.Restart()
	s.write("flat/notes/file", "newer")
	s.wantFile(first+"/file", "newer")
	if second := s.Stage("notes"); second == first {
		t.Errorf("%s was printed for two states of the data", first)
	}
}

func TestRefreshOfAFileThatChangesDuringItsCopy(t *testing.T) {
	for _, engine := range []string{"auto", "threads"} {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			s := startShelf(t, fmt.Sprintf("engine = %q\n", engine))
			for _, size := range []int{100, 3 << 20} {
				for _, changes := range []int64{1, 1 << 30} {
					ref, path := fmt.Sprintf("set@%d-%d", size, changes), fmt.Sprintf("sets/set/%d-%d/busy", size, changes)
					s.write(path, strings.Repeat("a", size))
					var reads atomic.Int64
					s.nas.BeforeRead(func(read string, offset int64) {
						if read != path || offset == 0 && size > 100 {
							return
						}
						if n := reads.Add(1); n <= changes {
							f, _ := os.OpenFile(s.nas.BackingPath(path), os.O_WRONLY, 0)
							defer f.Close()
							for _, at := range []int{0, size - 1} {
								if _, err := f.WriteAt([]byte{byte('b' + n%20)}, int64(at)); err != nil {
									t.Error(err)
								}
							}
						}
					})
					r := s.Run("stage", ref)
					s.nas.BeforeRead(nil)
					if changes == 1 {
						r.Want(t, 0)
					} else if r.Code == 0 || !strings.Contains(r.Stderr, "busy") || s.Status(ref).State == api.Ready {
						t.Fatalf("want the file to be reported: %v", r)
					}
					s.check(testtree.Compare(filepath.Dir(s.nas.BackingPath(path)), s.Stage(ref), testtree.SkipRoot))
				}
			}
		})
	}
}

func TestRefreshDeltas(t *testing.T) {
	t.Parallel()
	s := startShelf(t, "")
	for name, data := range map[string]testtree.Flat{"small": {Files: 300, Size: 32 << 10}, "large": {Files: 5, Size: 2<<20 + 4096}} {
		s.in(t, "1% of "+name+" files changed", func(t *testing.T, s *shelf) {
			v1, v2 := "sets/"+name+"/v1", "sets/"+name+"/v2"
			s.check(data.Write(s.nas.BackingPath(v1)))
			s.Stage(name + "@v1")
			s.linkCopy(v1, v2)
			for i := range data.Files / 100 {
				s.replace(v2+"/"+data.Path(i*100), strings.Repeat("n", int(data.Size)))
			}
			if name == "large" { // too few for one to be 1%
				s.write(v2+"/index", strings.Repeat("n", int(data.Bytes()/100)))
			}
			before, counted := s.onDisk(), s.Info().UsedBytes
			s.nas.Reset()
			path := s.Stage(name + "@v2")
			if read := s.nas.Counts().BytesRead; read == 0 || read > data.Bytes()/50 {
				t.Errorf("read %d of %d bytes from the NAS, want at most 2%%", read, data.Bytes())
			}
			if disk, used := s.onDisk()-before, s.Info().UsedBytes-counted; max(disk, used) > data.Bytes()/4 {
				t.Errorf("a version of %d bytes, nearly all shared, added %d on disk and %d to the use", data.Bytes(), disk, used)
			}
			s.evict(name + "@v1")
			s.nas.Reset()
			s.OK("verify", name+"@v2")
			s.check(testtree.Compare(s.nas.BackingPath(v2), path, testtree.SkipRoot))
			if read, used := s.nas.Counts().BytesRead, s.Info().UsedBytes; read != 0 || used < data.Bytes() {
				t.Errorf("without its base, the version read %d bytes from the NAS, and the use is %d", read, used)
			}
		})
	}
	s.in(t, "a hard link that was rewritten with its time kept", func(_ *testing.T, s *shelf) {
		s.write("sets/linked/v1/file", "old")
		s.Stage("linked@v1")
		s.rewrite("sets/linked/v1/file", "new")
		s.wantFile(s.Stage("linked@v1", "--refresh")+"/file", "new")
		s.linkCopy("sets/linked/v1", "sets/linked/v2")
		s.check(os.Remove(s.nas.BackingPath("sets/linked/v1/file")))
		s.rewrite("sets/linked/v2/file", "NEW")
		s.wantFile(s.Stage("linked@v2")+"/file", "NEW")
	})
}

func TestRefreshTrustsTimesOnlyWhenTold(t *testing.T) {
	for keys, want := range map[string]string{"trust_mtime = false": "new", "trust_mtime = true": "old"} {
		t.Run(keys, func(t *testing.T) {
			t.Parallel()
			s := newShelf(t, harness.Options{})
			s.Config = s.config("", keys)
			s.Start()
			s.write("sets/set/v1/file", "old")
			s.Stage("set@v1")
			harness.Run(t, harness.Command{Program: "cp", Args: []string{"-a", "v1", "v2"}, Dir: s.nas.BackingPath("sets/set")}).Want(t, 0)
			s.rewrite("sets/set/v2/file", "new")
			s.wantFile(s.Stage("set@v2")+"/file", want)
		})
	}
}
