//go:build slow

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
)

func TestSlowSplitThatLosesAFileWhileItsRequestWaitsIsFetchedAgain(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/quick/v1/val/file", "old")
	n.write("sets/quick/v1/meta.json", "{}")
	n.write("sets/quick/v1/train/file", "unwanted")
	n.write("sets/slow/v1/held", "data")
	reached, release := n.holdReads(func(path string, _ int64) bool { return strings.HasSuffix(path, "held") })
	val := n.nas.Path("sets/quick/v1/val")
	_, staged := n.spawn(n.Command("stage", val, "slow@v1", "--lease", "job"))
	harness.Eventually(t, "the slow version to be read", reached)
	awaitLogLine(t, n.Daemon, "msg=staged version=quick@v1", 1)

	n.replace("sets/quick/v1/val/file", "new content")
	n.Stage("quick@v1", "--include", "**/*.json") // which lists val, and drops the old file
	release()
	n.must(n.await("the stage", staged))

	if split := n.Status(val).Split; split.State != api.SplitComplete {
		t.Errorf("stage exited 0, and its split is %s", split.State)
	}
	n.must(os.Remove(n.source("quick", "val/file")))
	n.wantFile(n.mounted("quick", "val/file"), "new content")
}

func TestSlowInPlaceShowsAnEarlierCopyAtNoOtherDirectorysPath(t *testing.T) {
	n := startAccessNode(t, plainConfig)
	user := newResearcher(n)
	// Each link leads from two to one. The script reads the copy, and then one.
	offer := func(dir, link string) (script string, repoint func()) {
		n.write(dir+"/one/file", "one\n")
		n.write(dir+"/two/file", "two\n")
		n.symlink("two", dir+"/"+link)
		return `cat "$STAGEFS_PATH/file" ` + n.nas.Path(dir, "one/file"), func() {
			n.must(os.Remove(n.nas.BackingPath(dir, link)))
			n.symlink("one", dir+"/"+link)
		}
	}
	check := func(what string, r harness.Result) {
		t.Helper()
		if r.Code != 0 || r.Stdout != "two\none\n" || !strings.Contains(r.Stderr, "leads to another directory") {
			t.Errorf("%s: want the earlier copy, the link's new target and a warning: %v", what, r)
		}
	}

	script, repoint := offer("sets/named", "stable")
	n.Stage("named@stable")
	digest := n.Status("named@stable").Digest
	repoint()
	check("by its digest", user.run(script, "named@stable", "--in-place", "--expect", digest))

	script, repoint = offer("scratch", "data")
	path := n.Stage(n.nas.Path("scratch/data"))
	resolved := strings.TrimSpace(n.OK("resolve", n.nas.Path("scratch/data")))
	repoint()
	check("by its path in the mount", user.run(script, path, "--in-place"))
	check("by its path, without waiting", user.run(script, path, "--in-place", "--no-wait"))
	check("by its fingerprint", user.run(script, resolved, "--in-place"))

	n.symlink("data/file", "scratch/single.h5")
	n.must(os.Remove(n.nas.BackingPath("scratch/data")))
	n.symlink("two", "scratch/data")
	path = n.Stage(n.nas.Path("scratch/single.h5"))
	script = `cat "$STAGEFS_PATH" ` + n.nas.Path("scratch/one/file")
	wantSame(t, "the path of a single file that is still as staged",
		user.run(`echo "$STAGEFS_PATH"`, path, "--in-place").Want(t, 0).Stdout, n.nas.Path("scratch/single.h5")+"\n")
	repoint()
	check("a single file", user.run(script, path, "--in-place"))

	script, repoint = offer("sets/slow", "stable")
	reached, release := n.holdReads(func(path string, _ int64) bool { return strings.HasSuffix(path, "slow/two/file") })
	var r harness.Result
	ran := inBackground(func() (err error) {
		r, err = user.script(script, "slow@stable", "--in-place").Run()
		return err
	})
	harness.Eventually(t, "the copy to begin", reached)
	repoint()
	release()
	n.must(n.await("the run", ran))
	check("repointed during the copy", r)
}

func TestSlowDiffOfALeasedSplitWhoseDirectoryWasReplaced(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	for name, content := range map[string]string{"val/changed": "old", "val/same": "same", "val/removed": "gone", "train/file": "unwanted"} {
		n.write("sets/set/v1/"+name, content)
	}
	n.Stage(n.nas.Path("sets/set/v1/val"), "--lease", "job")
	n.must(os.Rename(n.source("set"), n.nas.BackingPath("earlier")))
	for name, content := range map[string]string{"val/changed": "new", "val/same": "same", "val/added": "more", "train/file": "other"} {
		n.write("sets/set/v1/"+name, content)
	}

	for _, staged := range []string{"set@v1", n.mounted("set")} {
		diff := harness.JSON[api.Diff](t, n.Run("diff", staged, n.nas.Path("sets/set/v1"), "--json").Want(t, 0))
		wantSame(t, "what was added, removed and changed", fmt.Sprint(diff.Added, diff.Removed, diff.Changed), "[val/added] [val/removed] [val/changed]")
	}
	n.wantFile(n.mounted("set", "val/changed"), "old")
}

func TestSlowVerifyAcceptsASplitOfEmptyFiles(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/set/v1/_SUCCESS", "")
	n.write("sets/set/v1/file", "unwanted")
	n.Stage("set@v1", "--include", "_SUCCESS")
	n.Run("verify", "set@v1").Want(t, 0)
}
