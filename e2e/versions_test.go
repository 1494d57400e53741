package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
)

func TestVersionsAreFoundByName(t *testing.T) {
	t.Parallel()
	s := startShelf(t, "")
	for _, version := range []string{"v2", "v9", "v10"} {
		s.write("sets/imagenet/"+version+"/file", version)
	}
	s.in(t, "latest", func(_ *testing.T, s *shelf) {
		s.wantFile(s.Path("imagenet/latest/file"), "v10")
		s.wantPath(s.Stage("imagenet"), "imagenet/v10")
		s.wantPath(s.Stage("imagenet@latest"), "imagenet/v10")
		s.write("sets/linked/v1/file", "v1")
		s.write("sets/linked/v2/file", "v2")
		s.symlink("v1", "sets/linked/latest")
		s.wantPath(s.Stage("linked"), "linked/v1")
		s.wantFile(s.Path("linked/latest/file"), "v1")
	})
	s.in(t, "a reference in each form", func(_ *testing.T, s *shelf) {
		for _, ref := range []string{"imagenet@v9", "imagenet@v9/", s.nas.Path("sets/imagenet/v9") + "/", s.Path("imagenet/v9")} {
			s.wantPath(s.Stage(ref), "imagenet/v9")
		}
		s.wantPath(s.Stage("imagenet/"), "imagenet/v10")
		s.wantFile(s.Path("imagenet/v9/file"), "v9")
	})
	s.in(t, "snapshots", func(_ *testing.T, s *shelf) {
		s.write("vision/.snapshot/daily.2026-01-01/faces/file", "first")
		s.write("vision/.snapshot/daily.2026-01-02/faces/file", "second")
		s.write("vision/.snapshot/daily.2026-01-03/hands/file", "without faces")
		s.wantPath(s.Stage("faces"), "faces/daily.2026-01-02")
		s.wantFile(s.Stage("faces@daily.2026-01-01")+"/file", "first")
		s.Run("stage", "faces@daily.2026-01-03").Want(s.t, 3)
	})
	s.in(t, "a directory under a root", func(t *testing.T, s *shelf) {
		s.write("scratch/ann/data/file", "ann's")
		s.write("scratch/bob/data/file", "bob's")
		ann := s.Stage(s.nas.Path("scratch/ann/data"))
		s.wantFile(s.Stage(s.nas.Path("scratch/bob/data"))+"/file", "bob's")
		s.wantFile(ann+"/file", "ann's")
		relative := s.Command("stage", "./data/")
		relative.Dir = s.nas.Path("scratch/ann")
		if r := harness.Run(t, relative).Want(t, 0); r.Stdout != ann+"\n" {
			t.Errorf("want %s: %v", ann, r)
		}
	})
	s.in(t, "ls and tags", func(t *testing.T, s *shelf) {
		s.write("sets/tagged/v1/.stagefs.toml", `split = "train"`)
		s.write("sets/tagged/v2/.stagefs.toml", `split = "val"`)
		s.write("sets/tagged/v3/.stagefs.toml", "\ufeffsplit = \"train\"\r\n")
		s.write("sets/tagged/v4/file", "no tags")
		s.Stage("tagged@v1")
		list := harness.JSON[api.StatusList](t, s.Run("ls", "tagged", "--json")).Versions
		if len(list) != 4 || list[0].State != api.Ready || list[1].State != api.Absent || list[1].Tags["split"] != "val" || list[0].Latest || !list[3].Latest {
			t.Errorf("ls shows %+v", list)
		}
		for tag, want := range map[string]string{"split=train": "tagged@v1 tagged@v3", "split": "tagged@v1 tagged@v2 tagged@v3", "split=test": ""} {
			if got := s.listedRefs(s.Run("ls", "--tag", tag, "--json")); got != want {
				t.Errorf("--tag %s selects %q, want %q", tag, got, want)
			}
		}
		wantSame(t, "ls of one version", s.listedRefs(s.Run("ls", "tagged@v2", "--json")), "tagged@v2")
		wantSame(t, "the same with another tag", s.listedRefs(s.Run("ls", "tagged@v2", "--tag", "split=train", "--json")), "")
		if table := s.OK("ls", "tagged"); !strings.Contains(table, "split=val") {
			t.Errorf("the table has no tags:\n%s", table)
		}
	})
	s.in(t, "mistakes name the nearest match", func(t *testing.T, s *shelf) {
		s.Run("stage", "imagnet@v2").Want(t, 3, "imagnet", "did you mean imagenet")
		s.Run("stage", "imagenet@10").Want(t, 3, "did you mean v10")
		s.Run("ls", "imagnet").Want(t, 3, "did you mean imagenet")
		s.write("sets/twice/v1/file", "one")
		s.write("flat/twice/file", "other")
		s.Run("stage", "twice").Want(t, 2, s.nas.Path("sets"), s.nas.Path("flat"))
	})
	s.in(t, "names reach nothing outside the source", func(t *testing.T, s *shelf) {
		s.write("outside/v1/file", "outside")
		for _, ref := range []string{
			"imagenet@..", "imagenet@.", "imagenet@../../outside", "..@outside", "imagenet@v2/../../../outside", "imagenet/../../outside@v1", "@v2", "imagenet@",
			s.nas.Path("outside"), s.nas.Path("scratch") + "/../outside", s.nas.Path("sets") + "/../outside/v1", s.Mount + "/imagenet/../..",
		} {
			if r := s.Run("stage", ref); r.Code != 2 && r.Code != 3 || r.Stdout != "" {
				t.Errorf("want a refusal: %v", r)
			}
		}
		s.symlink("../outside", "scratch/door")
		if r := s.Run("stage", s.nas.Path("scratch/door")); r.Code == 0 {
			t.Errorf("a link led out of the root: %v", r)
		}
		if opens := s.nas.Opens("outside"); opens != 0 {
			t.Errorf("%d files outside the sources were opened", opens)
		}
	})
}

func (s *shelf) wantPath(got, want string) {
	s.t.Helper()
	if got != s.Path(want) {
		s.t.Fatalf("the path is %s, want %s", got, s.Path(want))
	}
}

func TestVersionsResolveAlikeOnEveryNode(t *testing.T) {
	t.Parallel()
	s := startShelf(t, "")
	s.write("sets/set/v1/file", "one")
	s.write("flat/notes/dir/file", "one")
	s.write("scratch/me/dir/file", "one")
	fixed := []string{s.OK("resolve", "notes"), s.OK("resolve", s.nas.Path("scratch/me"))}
	if got := s.OK("resolve", "set"); got != "set@v1" || !strings.HasPrefix(fixed[0], "notes@fp-") {
		t.Fatalf("resolve printed %q and %q", got, fixed)
	}
	early, late := harness.Start(t, harness.Options{Config: s.Config}), harness.Start(t, harness.Options{Config: s.Config})
	for _, ref := range fixed {
		s.wantFile(early.Stage(ref)+"/dir/file", "one")
		if s.Stage(ref); s.Status(ref).Digest != early.Status(ref).Digest {
			t.Errorf("%s has two digests", ref)
		}
	}
	s.write("flat/notes/dir/file", "other")
	s.write("scratch/me/dir/added", "other")
	for _, ref := range fixed {
		late.Run("stage", ref, "--no-wait").Want(t, 9, "changed")
		late.Run("stage", ref).Want(t, 9, "changed")
		s.wantFile(early.Stage(ref)+"/dir/file", "one")
	}
	if again := s.OK("resolve", "notes"); again == fixed[0] {
		t.Errorf("changed data still resolves to %s", again)
	} else {
		s.wantFile(late.Stage(again, "--no-wait")+"/dir/file", "other")
	}
}

func TestVersionsThatAreReadyCostNoRequest(t *testing.T) {
	t.Parallel()
	s := startShelf(t, "")
	data := s.fill("sets/set/v1", 200, 2<<10)
	path := s.Stage("set@v1")
	for _, when := range []string{"at once", "after a restart"} {
		s.nas.Reset()
		s.Stage("set@v1")
		s.check(data.CheckAll(path))
		if counts := s.nas.Counts(); counts.Total() != 0 {
			t.Errorf("%s, staging and reading again asked the NAS: %v", when, counts.Ops)
		}
		s.Restart()
	}
}

func TestVersionsAreComparedAndVerified(t *testing.T) {
	t.Parallel()
	s := startShelf(t, unsealedShelf)
	for path, content := range map[string]string{
		"v1/same": "same", "v1/dir/removed": "x", "v1/grown": "x", "v1/rewritten": "aaaa",
		"v2/same": "same", "v2/new/added": "x", "v2/grown": "xx", "v2/rewritten": "bbbb",
	} {
		s.write("sets/set/"+path, content)
	}
	for _, ref := range []string{"set@v1", "set@v2"} {
		const want = "added    new/added\nremoved  dir/removed\nchanged  grown\nchanged  rewritten"
		if got := s.OK("diff", "set@v1", "set@v2"); got != want {
			t.Errorf("before %s is staged, diff prints:\n%s", ref, got)
		}
		s.Stage(ref)
	}
	s.Run("diff", "set@v1", "set@v2", "--exit-code").Want(t, 9)
	s.Run("diff", "set@v1", "set@v1", "--exit-code").Want(t, 0)

	wantBad := func(path string, args ...string) {
		t.Helper()
		r := s.Run(append(args, "--json")...).Want(t, 9)
		if v := harness.JSON[api.Verified](t, r); v.Bad != 1 || string(v.Problems[0].Path) != path {
			t.Errorf("want %s alone to be bad: %v", path, r)
		}
	}
	s.linkCopy("sets/set/v1", "sets/linked/v1") // which moves each file's change time
	s.OK("verify", "set@v1", "--source")
	s.rewrite("sets/set/v1/rewritten", "cccc")
	s.nas.Reset()
	if s.OK("verify", "set@v1"); s.nas.Counts().BytesRead != 0 {
		t.Error("verify read from the NAS without --source")
	}
	wantBad("rewritten", "verify", "set@v1", "--source")
	s.check(os.Chmod(s.nas.BackingPath("sets/set/v2"), 0o775))
	wantBad(".", "verify", "set@v2", "--source")

	data := s.fill("sets/large/v1", 1, 3<<20)
	path := s.Stage("large@v1")
	files, _ := filepath.Glob(s.CacheDir + "/gen/*/file-*")
	if len(files) != 1 {
		t.Fatalf("the cache has the large files %q", files)
	}
	f, err := os.OpenFile(files[0], os.O_WRONLY, 0)
	s.check(err)
	_, err = f.WriteAt([]byte("damage"), 1<<20)
	s.check(err, f.Close())
	wantBad(data.Path(0), "verify", "large@v1")
	s.OK("verify", "large@v1", "--repair")
	s.check(data.CheckAll(path))
}

func TestVersionsBesideAnEmptySource(t *testing.T) {
	t.Parallel()
	s := newShelf(t, harness.Options{})
	s.check(os.Remove(s.nas.BackingPath("vision/.snapshot/README")))
	s.write("sets/set/v1/file", "data")
	s.write("sets/closed/v1/file", "data")
	s.Start()
	s.wantFile(s.Stage("set")+"/file", "data")
	harness.Run(t, harness.Command{Program: "stat", Args: []string{s.Path("typo")}, Timeout: 20 * time.Second}).Want(t, 1)
	s.check(os.Chmod(s.nas.BackingPath("sets/closed"), 0o700))
	s.RunAs(labStranger, "stage", "closed@v1").Want(t, 6)
}
