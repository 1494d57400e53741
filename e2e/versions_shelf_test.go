package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
)

// unsealedShelf makes cold reads reach the daemon, and keeps them from starting a prefetch.
const unsealedShelf = "seal = false\nwarm = false\nhot_files = 0\n"

// shelf is a daemon over a NAS with a source of each kind:
// sets/{dataset}/{version}, vision/.snapshot/{version}/{dataset}, flat/{dataset} and the root scratch.
type shelf struct {
	*harness.Daemon
	nas *testnas.NAS
	t   testing.TB
}

// newShelf does not start the daemon.
func newShelf(t testing.TB, opts harness.Options) *shelf {
	t.Helper()
	s := &shelf{nas: testnas.New(t, testnas.Options{PageCache: true}), t: t}
	for _, dir := range []string{"sets", "vision/.snapshot", "flat", "scratch"} {
		s.write(dir+"/README", "an empty source counts as not mounted")
	}
	s.Daemon = harness.New(t, opts)
	s.Config = s.config(opts.Config, "")
	return s
}

func startShelf(t testing.TB, config string) *shelf {
	t.Helper()
	s := newShelf(t, harness.Options{Config: config})
	s.Start()
	return s
}

// config adds the sources to head. The keys go in the section of sets.
func (s *shelf) config(head, keys string) string {
	return fmt.Sprintf("%s\n[[source]]\npath = %q\n%s\n[[source]]\npath = %q\n[[source]]\npath = %q\n[[root]]\npath = %q\n",
		head, s.nas.Path("sets/{dataset}/{version}"), keys, s.nas.Path("vision/.snapshot/{version}/{dataset}"),
		s.nas.Path("flat/{dataset}"), s.nas.Path("scratch"))
}

// in returns the shelf for use in a subtest.
func (s *shelf) in(t *testing.T, name string, test func(t *testing.T, s *shelf)) {
	t.Run(name, func(t *testing.T) { test(t, &shelf{s.For(t), s.nas, t}) })
}

func (s *shelf) check(errs ...error) {
	s.t.Helper()
	if err := errors.Join(errs...); err != nil {
		s.t.Fatal(err)
	}
}

// write writes a file on the NAS, in place if it exists.
func (s *shelf) write(path, content string) {
	s.t.Helper()
	path = s.nas.BackingPath(path)
	s.check(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644))
}

// replace gives a name on the NAS a new file, and leaves the old one's other names alone.
func (s *shelf) replace(path, content string) {
	s.t.Helper()
	s.write("incoming", content)
	s.check(os.Rename(s.nas.BackingPath("incoming"), s.nas.BackingPath(path)))
}

func (s *shelf) symlink(target, path string) {
	s.t.Helper()
	path = s.nas.BackingPath(path)
	s.check(os.MkdirAll(filepath.Dir(path), 0o755), os.Symlink(target, path))
}

// fill writes a dataset of equal files on the NAS.
func (s *shelf) fill(dir string, files int, size int64) testtree.Flat {
	s.t.Helper()
	data := testtree.Flat{Files: files, Size: size, PerDir: 50}
	for _, c := range dir {
		data.Seed = data.Seed*31 + uint64(c)
	}
	s.check(data.Write(s.nas.BackingPath(dir)))
	return data
}

// linkCopy is `cp -al` on the NAS.
func (s *shelf) linkCopy(from, to string) {
	s.t.Helper()
	s.check(os.MkdirAll(filepath.Dir(s.nas.BackingPath(to)), 0o755))
	harness.Run(s.t, harness.Command{Program: "cp", Args: []string{"-al", s.nas.BackingPath(from), s.nas.BackingPath(to)}}).Want(s.t, 0)
}

func (s *shelf) wantFile(path, want string) {
	s.t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		s.t.Fatalf("%s holds %.60q (%d bytes, %v), want %.60q (%d bytes)", path, got, len(got), err, want, len(want))
	}
}

func (s *shelf) wantState(want api.State, refs ...string) {
	s.t.Helper()
	for _, ref := range refs {
		if got := s.Status(ref); got.State != want {
			s.t.Fatalf("%s is %s, want %s: %+v", ref, got.State, want, got)
		}
	}
}

// wantWhy requires a phrase among the reasons that a version is there.
func (s *shelf) wantWhy(ref, phrase string) {
	s.t.Helper()
	if why := s.Status(ref).Why; !strings.Contains(fmt.Sprint(why), phrase) {
		s.t.Fatalf("%s is there because %q, want %q", ref, why, phrase)
	}
}

// evict waits out the kernel's late word of a close.
func (s *shelf) evict(ref string) {
	s.t.Helper()
	harness.Eventually(s.t, ref+" to be evicted", func() bool {
		r := s.Run("evict", ref)
		return r.Code != 4 && r.Want(s.t, 0).Code == 0
	})
}

// listedRefs returns the sorted references in the JSON of ls or status.
func (s *shelf) listedRefs(r harness.Result) string {
	s.t.Helper()
	var refs []string
	for _, v := range harness.JSON[api.StatusList](s.t, r.Want(s.t, 0)).Versions {
		refs = append(refs, string(v.Dataset+"@"+v.Version))
	}
	slices.Sort(refs)
	return strings.Join(refs, " ")
}

// onDisk measures the cache directory as du does.
func (s *shelf) onDisk() (bytes int64) {
	seen := map[uint64]bool{}
	_ = filepath.Walk(s.CacheDir, func(_ string, info fs.FileInfo, err error) error {
		if err != nil {
			return nil //nolint:nilerr // files come and go under a live daemon
		}
		if st, ok := info.Sys().(*syscall.Stat_t); ok && !seen[st.Ino] {
			seen[st.Ino] = true
			bytes += st.Blocks * 512
		}
		return nil
	})
	return bytes
}
