package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
)

func TestRepointedLinkMeansItsNewTargetInEveryCommand(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, unsealedConfig)
	n.write("scratch/mon/v1/file", "monday")
	n.write("scratch/tue/v1/file", "tuesday")
	n.write("sets/tuesday/v1/file", "tuesday")
	digest := n.stage("tuesday").Digest

	commands := map[string]func(n *node, ref string){
		"stage":   func(n *node, ref string) { n.wantFile(n.Stage(ref)+"/file", "tuesday") },
		"refresh": func(n *node, ref string) { n.wantFile(n.Stage(ref, "--refresh")+"/file", "tuesday") },
		"diff":    func(n *node, ref string) { n.OK("diff", "--exit-code", ref, "tuesday@v1") },
		"pin": func(n *node, ref string) {
			n.OK("pin", ref)
			status := n.WaitState(ref, api.Ready)
			wantSame(n.t, "pinned", status.Pinned, true)
			n.wantFile(string(status.Path)+"/file", "tuesday")
		},
		"publish": func(n *node, ref string) {
			r := n.Run("publish", ref, "--json", "--to", n.nas.BackingPath("published")).Want(n.t, 0)
			wantSame(n.t, "the digest", harness.JSON[api.Published](n.t, r).Digest, digest)
		},
	}
	// In each, the dataset's name or the day takes the place of %s.
	links := map[string]struct{ link, target, ref, mounted string }{
		"version":     {"sets/%s/stable", "../../scratch/%s/v1", "%s@stable", "%s/stable"},
		"dataset":     {"sets/%s", "../scratch/%s", "%s@v1", "%s/v1"},
		"unversioned": {"flat/%s", "../scratch/%s/v1", "%s", "%s/current"},
	}
	for kind, l := range links {
		for command, run := range commands {
			for _, before := range []string{"staged", "listed"} {
				name := kind + "-" + before + "-" + command
				n.subtest(t, name, func(_ *testing.T, n *node) {
					link, ref := fmt.Sprintf(l.link, name), fmt.Sprintf(l.ref, name)
					n.symlink(fmt.Sprintf(l.target, "mon"), link)
					if before == "staged" {
						n.Stage(ref)
					}
					_, err := os.ReadDir(n.Path(fmt.Sprintf(l.mounted, name)))
					n.must(err, os.Remove(n.nas.BackingPath(link)))
					n.symlink(fmt.Sprintf(l.target, "tue"), link)
					run(n, ref)
				})
			}
		}
	}
}

func TestWrongFingerprintIsRefusedByEveryCommand(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, unsealedConfig)
	n.write("sets/other/v1/file", "data")
	published := n.nas.BackingPath("published")
	for name, line := range map[string]string{
		"stage": "stage REF --lease job", "no-wait": "stage REF --no-wait --lease job", "refresh": "stage REF --refresh",
		"run": "run REF -- true", "status": "status REF", "resolve": "resolve REF", "verify": "verify REF",
		"pin": "pin REF", "unpin": "unpin REF", "evict": "evict REF", "recheck": "recheck REF",
		"diff-from": "diff REF other@v1", "diff-to": "diff other@v1 REF", "publish": "publish REF --to " + published,
	} {
		n.subtest(t, name, func(t *testing.T, n *node) {
			run := func(ref string) harness.Result {
				return n.Run(strings.Fields(strings.Replace(line, "REF", ref, 1))...)
			}
			n.write("flat/"+name+"/file", "data")
			path, right := n.Stage(name), n.OK("resolve", name)
			pinned := name == "unpin"
			if pinned {
				n.OK("pin", name)
			}
			run(name+"@fp-"+strings.Repeat("0", 20)).Want(t, 9)
			if s := n.wantState(api.Ready, name); string(s.Path) != path || s.Pinned != pinned || len(s.Leases) > 0 {
				t.Errorf("the refused command had an effect: %+v", s)
			}
			if _, err := os.Stat(filepath.Join(published, name)); err == nil {
				t.Error("the refused command published")
			}
			run(right).Want(t, 0)
		})
	}
}

func TestExpectIsCheckedBeforeAnythingChanges(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, unsealedConfig)
	for name, c := range map[string]struct {
		ref, dir, mounted string
		flags             []string
	}{
		"refresh":           {"a@v1", "sets/a/v1", "a/v1", []string{"--refresh"}},
		"refresh and lease": {"b@v1", "sets/b/v1", "b/v1", []string{"--refresh", "--lease", "job"}},
		"unversioned":       {"c", "flat/c", "c/current", []string{"--lease", "job"}},
	} {
		n.subtest(t, name, func(t *testing.T, n *node) {
			n.write(c.dir+"/file", "good")
			path := n.Stage(c.ref)
			digest := n.Status(c.ref).Digest
			n.write(c.dir+"/file", "tampered")
			n.Run(slices.Concat([]string{"stage", c.ref, "--expect", digest}, c.flags)...).Want(t, 9)
			n.wantFile(path+"/file", "good")
			n.wantFile(n.Path(c.mounted, "file"), "good")
			wantSame(t, "the digest", n.wantState(api.Ready, path).Digest, digest)
			wantSame(t, "leases", n.Metric("stagefs_leases"), 0)
		})
	}
	n.subtest(t, "first stage", func(t *testing.T, n *node) {
		n.write("sets/d/v1/file", "data")
		n.Run("stage", "d@v1", "--lease", "job", "--expect", wrongDigest).Want(t, 9)
		wantSame(t, "leases", n.Metric("stagefs_leases"), 0)
	})
}

func TestDiffAgainstASourcePathSeesTheSourceAsItIsNow(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, unsealedConfig)
	for dir, flags := range map[string][]string{
		"sets/named/v1": nil, "sets/leased/v1": {"--lease", "job"}, "flat/unversioned": nil, "scratch/project": {"--lease", "job"},
	} {
		n.subtest(t, dir, func(t *testing.T, n *node) {
			staged := map[string]string{"same": "1", "changed": "2", "removed": "3"}
			layFiles(t, n.nas.BackingPath(dir), staged)
			source := n.nas.Path(dir)
			path := n.Stage(source, flags...)
			n.OK("diff", "--exit-code", path, source)
			n.write(dir+"/changed", "two")
			n.write(dir+"/added", "4")
			n.must(os.Remove(n.nas.BackingPath(dir, "removed")))

			diff := harness.JSON[api.Diff](t, n.Run("diff", "--exit-code", "--json", path, source).Want(t, 9))
			wantSame(t, "added, removed and changed", fmt.Sprint(diff.Added, diff.Removed, diff.Changed), "[added] [removed] [changed]")
			wantOnlyFiles(t, path, staged)
		})
	}
}

func TestStageFetchesWhatWasDeletedWhileTheDaemonWasDown(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		prefix string // of the cache's files
		spoil  func(path string) error
	}{
		"everything":     {"", os.Remove},
		"segments":       {"seg-", os.Remove},
		"large files":    {"file-", os.Remove},
		"cut to nothing": {"", func(path string) error { return os.Truncate(path, 0) }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startNode(t, unsealedConfig)
			n.must(smallFiles.Write(n.source("set", "small")), largeFiles.Write(n.source("set", "large")))
			n.stage("set")
			n.Stop()
			spoilt := 0
			for _, path := range n.dataFiles() {
				if strings.HasPrefix(filepath.Base(path), c.prefix) {
					n.must(c.spoil(path))
					spoilt++
				}
			}
			if spoilt == 0 {
				t.Fatal("the cache has no such files")
			}
			n.Start()
			path := n.Stage("set@v1")
			n.nas.Reset()
			n.must(smallFiles.CheckAll(path+"/small"), largeFiles.CheckAll(path+"/large"))
			wantBytesRead(t, n.nas, 0)
		})
	}
}

func TestResolveNamesADatasetWithAnAtSignByItsPath(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, unsealedConfig)
	n.write("sets/a/b@v1/file", "another dataset")
	for _, dir := range []string{"sets/a@b/v1", "flat/x@y"} {
		n.write(dir+"/file", dir)
		n.wantFile(n.Stage(n.OK("resolve", n.nas.Path(dir)))+"/file", dir)
	}
}

func TestMistypedPathIntoAVersionChangesNothing(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, unsealedConfig)
	for _, dir := range []string{"sets/ready/v1", "sets/split/v1", "sets/absent/v1", "flat/notes"} {
		layFiles(t, n.nas.BackingPath(dir), splitFiles)
	}
	n.write("sets/packed/v1.tar", tarText(t, tarMember{name: "val/c", text: "4444"}))
	n.write("scratch/one.h5", "data")
	var staged []string
	for _, path := range []string{"sets/ready/v1", "sets/split/v1/val", "sets/packed/v1", "flat/notes", "scratch/one.h5"} {
		staged = append(staged, n.Stage(n.nas.Path(path)))
	}
	published := n.nas.BackingPath("published")
	for _, path := range append([]string{n.nas.Path("sets/absent/v1")}, staged...) {
		before := n.Status(path)
		for _, command := range []string{"evict", "cancel", "pin", "unpin", "verify", "resolve", "recheck"} {
			n.Run(command, path+"/typo").Want(t, 3, "typo")
		}
		n.Run("publish", path+"/typo", "--to", published).Want(t, 3, "typo")
		if after := n.Status(path); after.State != before.State || after.LocalBytes != before.LocalBytes || after.Pinned {
			t.Errorf("a refused command had an effect: %+v", after)
		}
	}
	n.Run("recheck", "ready@typo").Want(t, 3, "typo")

	// A path counts if either the source or the local copy has it.
	n.write("flat/notes/new/file", "new")
	n.OK("resolve", n.nas.Path("flat/notes/new"))
	n.must(os.RemoveAll(n.nas.BackingPath("sets/split/v1/val")))
	n.OK("evict", n.nas.Path("sets/split/v1/val"))
	n.wantState(api.Absent, "split@v1")
}

func TestCopyCalledLatestStaysUntilItsNewTargetIsStaged(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, unsealedConfig)
	// It stages a directory called latest, which then becomes a link to another version.
	stageAndRelink := func(dataset string) (path string) {
		dir := "sets/" + dataset
		n.write(dir+"/latest/file", "old")
		path = n.Stage(dataset)
		n.must(os.Rename(n.nas.BackingPath(dir, "latest"), n.nas.BackingPath(dir, "v1")))
		n.write(dir+"/v2/file", "new")
		n.symlink("v2", dir+"/latest")
		return path
	}
	path := stageAndRelink("set")
	n.OK("ls")
	n.OK("status", "set")
	n.OK("evict", "set", "--dry-run")
	n.Run("stage", "set@latest@fp-"+strings.Repeat("0", 20)).Want(t, 9)
	n.Run("stage", "set", "--expect", wrongDigest).Want(t, 9)
	wantSame(t, "the version at its path", n.wantState(api.Ready, path).Version, "latest")
	wantSame(t, "the difference", n.OK("diff", path, n.nas.Path("sets/set/latest")), "changed  file")
	n.wantFile(path+"/file", "old")

	n.wantPath(n.Stage("set"), "set/v2")
	wantSame(t, "the version at its path", n.Status(path).Version, "v2")

	path = stageAndRelink("evicted")
	wantSame(t, "evicted", harness.JSON[api.Evicted](t, n.Run("evict", path, "--json").Want(t, 0)).Version, "latest")
}
