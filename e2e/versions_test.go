package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
)

func TestVersionsAreFoundByName(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, "")
	for _, version := range []string{"v2", "v9", "v10"} {
		n.write("sets/imagenet/"+version+"/file", version)
	}
	n.subtest(t, "latest", func(_ *testing.T, n *node) {
		n.wantFile(n.Path("imagenet/latest/file"), "v10")
		n.wantPath(n.Stage("imagenet"), "imagenet/v10")
		n.wantPath(n.Stage("imagenet@latest"), "imagenet/v10")
		n.write("sets/linked/v1/file", "v1")
		n.write("sets/linked/v2/file", "v2")
		n.symlink("v1", "sets/linked/latest")
		n.wantPath(n.Stage("linked"), "linked/v1")
		n.wantFile(n.Path("linked/latest/file"), "v1")
	})
	n.subtest(t, "a reference in each form", func(_ *testing.T, n *node) {
		for _, ref := range []string{"imagenet@v9", "imagenet@v9/", n.nas.Path("sets/imagenet/v9") + "/", n.Path("imagenet/v9")} {
			n.wantPath(n.Stage(ref), "imagenet/v9")
		}
		n.wantPath(n.Stage("imagenet/"), "imagenet/v10")
		n.wantFile(n.Path("imagenet/v9/file"), "v9")
	})
	n.subtest(t, "snapshots", func(_ *testing.T, n *node) {
		n.write("vision/.snapshot/daily.2026-01-01/faces/file", "first")
		n.write("vision/.snapshot/daily.2026-01-02/faces/file", "second")
		n.write("vision/.snapshot/daily.2026-01-03/hands/file", "without faces")
		n.wantPath(n.Stage("faces"), "faces/daily.2026-01-02")
		n.wantFile(n.Stage("faces@daily.2026-01-01")+"/file", "first")
		n.Run("stage", "faces@daily.2026-01-03").Want(n.t, 3)
	})
	n.subtest(t, "a directory under a root", func(t *testing.T, n *node) {
		n.write("scratch/ann/data/file", "ann's")
		n.write("scratch/bob/data/file", "bob's")
		ann := n.Stage(n.nas.Path("scratch/ann/data"))
		n.wantFile(n.Stage(n.nas.Path("scratch/bob/data"))+"/file", "bob's")
		n.wantFile(ann+"/file", "ann's")
		relative := n.Command("stage", "./data/")
		relative.Dir = n.nas.Path("scratch/ann")
		if r := harness.Run(t, relative).Want(t, 0); r.Stdout != ann+"\n" {
			t.Errorf("want %s: %v", ann, r)
		}
	})
	n.subtest(t, "ls and tags", func(t *testing.T, n *node) {
		n.write("sets/tagged/v1/.stagefs.toml", `split = "train"`)
		n.write("sets/tagged/v2/.stagefs.toml", `split = "val"`)
		n.write("sets/tagged/v3/.stagefs.toml", "\ufeffsplit = \"train\"\r\n")
		n.write("sets/tagged/v4/file", "no tags")
		n.Stage("tagged@v1")
		list := harness.JSON[api.StatusList](t, n.Run("ls", "tagged", "--json")).Versions
		if len(list) != 4 || list[0].State != api.Ready || list[1].State != api.Absent || list[1].Tags["split"] != "val" || list[0].Latest || !list[3].Latest {
			t.Errorf("ls shows %+v", list)
		}
		for tag, want := range map[string]string{"split=train": "tagged@v1 tagged@v3", "split": "tagged@v1 tagged@v2 tagged@v3", "split=test": ""} {
			if got := n.listedRefs(n.Run("ls", "--tag", tag, "--json")); got != want {
				t.Errorf("--tag %s selects %q, want %q", tag, got, want)
			}
		}
		wantSame(t, "ls of one version", n.listedRefs(n.Run("ls", "tagged@v2", "--json")), "tagged@v2")
		wantSame(t, "the same with another tag", n.listedRefs(n.Run("ls", "tagged@v2", "--tag", "split=train", "--json")), "")
		if table := n.OK("ls", "tagged"); !strings.Contains(table, "split=val") {
			t.Errorf("the table has no tags:\n%s", table)
		}
	})
	n.subtest(t, "mistakes name the nearest match", func(t *testing.T, n *node) {
		n.Run("stage", "imagnet@v2").Want(t, 3, "imagnet", "did you mean imagenet")
		n.Run("stage", "imagenet@10").Want(t, 3, "did you mean v10")
		n.Run("ls", "imagnet").Want(t, 3, "did you mean imagenet")
		n.write("sets/twice/v1/file", "one")
		n.write("flat/twice/file", "other")
		n.Run("stage", "twice").Want(t, 2, n.nas.Path("sets"), n.nas.Path("flat"))
	})
	n.subtest(t, "names reach nothing outside the source", func(t *testing.T, n *node) {
		n.write("outside/v1/file", "outside")
		for _, ref := range []string{
			"imagenet@..", "imagenet@.", "imagenet@../../outside", "..@outside", "imagenet@v2/../../../outside", "imagenet/../../outside@v1", "@v2", "imagenet@",
			n.nas.Path("outside"), n.nas.Path("scratch") + "/../outside", n.nas.Path("sets") + "/../outside/v1", n.Mount + "/imagenet/../..",
		} {
			if r := n.Run("stage", ref); r.Code != 2 && r.Code != 3 || r.Stdout != "" {
				t.Errorf("want a refusal: %v", r)
			}
		}
		n.symlink("../outside", "scratch/door")
		if r := n.Run("stage", n.nas.Path("scratch/door")); r.Code == 0 {
			t.Errorf("a link led out of the root: %v", r)
		}
		if opens := n.nas.Opens("outside"); opens != 0 {
			t.Errorf("%d files outside the sources were opened", opens)
		}
	})
}

func (n *node) wantPath(got, want string) {
	n.t.Helper()
	if got != n.Path(want) {
		n.t.Fatalf("the path is %s, want %s", got, n.Path(want))
	}
}

func TestVersionsResolveAlikeOnEveryNode(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, "")
	n.write("sets/set/v1/file", "one")
	n.write("flat/notes/dir/file", "one")
	n.write("scratch/me/dir/file", "one")
	fixed := []string{n.OK("resolve", "notes"), n.OK("resolve", n.nas.Path("scratch/me"))}
	if got := n.OK("resolve", "set"); got != "set@v1" || !strings.HasPrefix(fixed[0], "notes@fp-") {
		t.Fatalf("resolve printed %q and %q", got, fixed)
	}
	early, late := harness.Start(t, harness.Options{Config: n.Config}), harness.Start(t, harness.Options{Config: n.Config})
	for _, ref := range fixed {
		n.wantFile(early.Stage(ref)+"/dir/file", "one")
		n.Stage(ref)
		if n.Status(ref).Digest != early.Status(ref).Digest {
			t.Errorf("%s has two digests", ref)
		}
	}
	n.write("flat/notes/dir/file", "other")
	n.write("scratch/me/dir/added", "other")
	for _, ref := range fixed {
		late.Run("stage", ref, "--no-wait").Want(t, 9, "changed")
		late.Run("stage", ref).Want(t, 9, "changed")
		n.wantFile(early.Stage(ref)+"/dir/file", "one")
	}
	if again := n.OK("resolve", "notes"); again == fixed[0] {
		t.Errorf("changed data still resolves to %s", again)
	} else {
		n.wantFile(late.Stage(again, "--no-wait")+"/dir/file", "other")
	}
}

func TestVersionsThatAreReadyCostOnlyTheLookupOfTheirPath(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, "")
	data := n.fill("sets/set/v1", 200, 2<<10)
	path := n.Stage("set@v1")
	for _, when := range []string{"at once", "after a restart"} {
		n.nas.Reset()
		n.Stage("set@v1")
		counts := n.nas.Counts()
		ofThePath := counts.Ops[testnas.Lookup] + counts.Ops[testnas.Getattr] + counts.Ops[testnas.Xattr]
		if counts.Total() != ofThePath || ofThePath > 24 {
			t.Errorf("%s, staging again asked the NAS for more than where its path leads: %v", when, counts.Ops)
		}
		n.nas.Reset()
		n.must(data.CheckAll(path))
		if counts := n.nas.Counts(); counts.Total() != 0 {
			t.Errorf("%s, reading again asked the NAS: %v", when, counts.Ops)
		}
		n.Restart()
	}
}

func TestVersionsAreComparedAndVerified(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, unsealedConfig)
	for path, content := range map[string]string{
		"v1/same": "same", "v1/dir/removed": "x", "v1/grown": "x", "v1/rewritten": "aaaa",
		"v2/same": "same", "v2/new/added": "x", "v2/grown": "xx", "v2/rewritten": "bbbb",
	} {
		n.write("sets/set/"+path, content)
	}
	for _, ref := range []string{"set@v1", "set@v2"} {
		const want = "added    new/added\nremoved  dir/removed\nchanged  grown\nchanged  rewritten"
		if got := n.OK("diff", "set@v1", "set@v2"); got != want {
			t.Errorf("before %s is staged, diff prints:\n%s", ref, got)
		}
		n.Stage(ref)
	}
	n.Run("diff", "set@v1", "set@v2", "--exit-code").Want(t, 9)
	n.Run("diff", "set@v1", "set@v1", "--exit-code").Want(t, 0)

	wantBad := func(path string, args ...string) {
		t.Helper()
		r := n.Run(append(args, "--json")...).Want(t, 9)
		if v := harness.JSON[api.Verified](t, r); v.Bad != 1 || string(v.Problems[0].Path) != path {
			t.Errorf("want %s alone to be bad: %v", path, r)
		}
	}
	n.linkCopy("sets/set/v1", "sets/linked/v1") // which moves each file's change time
	n.OK("verify", "set@v1", "--source")
	n.rewrite("sets/set/v1/rewritten", "cccc")
	n.nas.Reset()
	n.OK("verify", "set@v1")
	if n.nas.Counts().BytesRead != 0 {
		t.Error("verify read from the NAS without --source")
	}
	wantBad("rewritten", "verify", "set@v1", "--source")
	n.must(os.Chmod(n.nas.BackingPath("sets/set/v2"), 0o775))
	wantBad(".", "verify", "set@v2", "--source")

	data := n.fill("sets/large/v1", 1, 3<<20)
	path := n.Stage("large@v1")
	files, _ := filepath.Glob(n.CacheDir + "/gen/*/file-*")
	if len(files) != 1 {
		t.Fatalf("the cache has the large files %q", files)
	}
	f, err := os.OpenFile(files[0], os.O_WRONLY, 0)
	n.must(err)
	_, err = f.WriteAt([]byte("damage"), 1<<20)
	n.must(err, f.Close())
	wantBad(data.Path(0), "verify", "large@v1")
	n.OK("verify", "large@v1", "--repair")
	n.must(data.CheckAll(path))
}

func TestVersionsBesideAnEmptySource(t *testing.T) {
	t.Parallel()
	n := newMixedNode(t, harness.Options{})
	n.must(os.Remove(n.nas.BackingPath("vision/.snapshot/README")))
	n.write("sets/set/v1/file", "data")
	n.write("sets/closed/v1/file", "data")
	n.Start()
	n.wantFile(n.Stage("set")+"/file", "data")
	harness.Run(t, harness.Command{Program: "stat", Args: []string{n.Path("typo")}, Timeout: 20 * time.Second}).Want(t, 1)
	n.must(os.Chmod(n.nas.BackingPath("sets/closed"), 0o700))
	n.RunAs(labStranger, "stage", "closed@v1").Want(t, 6)
}
