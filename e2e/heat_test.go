package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
)

func TestHeatRulesKeepTheNewestOnceSettled(t *testing.T) {
	t.Parallel()
	const settle = time.Second
	n := newMixedNode(t, harness.Options{Config: "poll_interval = \"100ms\"\nsettle_time = \"1s\"\n[[rule]]\ndataset = \"imagenet\"\nnewest = 2\n"})
	for _, version := range []string{"v8", "v9", "v10"} {
		n.write("sets/imagenet/"+version+"/file", version)
	}
	n.Start()
	n.WaitState("imagenet@v10", api.Ready)
	n.WaitState("imagenet@v9", api.Ready)
	n.wantWhy("imagenet@v9", "the newest 2 of imagenet")

	// An upload goes on deep in the tree. Should this test itself stall for the settle time, the rule may rightly start.
	files, stalled := int64(0), false
	for began, last := time.Now(), time.Now(); time.Since(began) < 2*settle; time.Sleep(50 * time.Millisecond) {
		n.write(fmt.Sprint("sets/imagenet/v11/a/b/", files), "uploaded")
		files, stalled, last = files+1, stalled || time.Since(last) > settle*3/4, time.Now()
	}
	if opens := n.nas.Opens("sets/imagenet/v11"); opens != 0 && !stalled {
		t.Errorf("%d files were copied while the version was changing", opens)
	}
	if got := n.WaitState("imagenet@v11", api.Ready).Files; got != files && !stalled {
		t.Errorf("staged %d of %d files", got, files)
	}
	harness.Eventually(t, "the rule to let go of v9", func() bool { return !strings.Contains(fmt.Sprint(n.Status("imagenet@v9").Why), "rule:") })
}

func TestHeatComesFromReadingThrough(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, "hot_files = 20\nhot_bytes = \"1MiB\"\n")
	browsed, read := n.fill("sets/browsed/v1", 100, 1<<10), n.fill("sets/read/v1", 100, 1<<10)
	large := strings.Repeat("x", 3<<20)
	n.write("sets/browsed/v1/large", large)
	for _, c := range []harness.Command{{Program: "ls", Args: []string{"-lR"}}, {Program: "find", Args: []string{"-size", "+1"}}, {Program: "du"}} {
		c.Dir = n.Path("browsed/v1")
		harness.Run(t, c).Want(t, 0)
	}
	n.wantFile(n.Path("browsed/v1/large"), large)

	for i := range 25 {
		n.must(read.CheckFile(n.Path("read/v1"), i))
	}
	n.WaitState("read@v1", api.Ready)
	n.wantWhy("read@v1", "hot")
	n.nas.Reset()
	if n.must(read.CheckAll(n.Path("read/v1"))); n.nas.Counts().BytesRead != 0 {
		t.Error("a hot version is still read from the NAS")
	}
	// The other version has had at least as long to be prefetched.
	if got := n.Status("browsed@v1"); got.State != api.Partial || got.LocalFiles != 1 {
		t.Errorf("ls, find and one cat fetched %d of %d files; the state is %s", got.LocalFiles, browsed.Files+1, got.State)
	}
	n.wantWhy("browsed@v1", "read through")
}

func TestHeatReloadOnSIGHUP(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, `capacity = "500 MiB"`)
	n.write("sets/set/v1/file", "one")
	n.write("later/extra/v1/file", "extra")
	n.Run("stage", "extra@v1").Want(t, 3)
	good := n.mixedConfig(fmt.Sprintf("capacity = \"0.4GB\"\npoll_interval = \"100ms\"\nsettle_time = 0\n[[rule]]\ndataset = \"set\"\n[[source]]\npath = %q\n",
		n.nas.Path("later/{dataset}/{version}")+"/"), "")
	n.Reload("\ufeff" + strings.ReplaceAll(good, "\n", "\r\n"))
	n.WaitState("set@v1", api.Ready)
	n.wantFile(n.Stage("extra@v1")+"/file", "extra")

	for bad, phrase := range map[string]string{`capacty = "1G"`: "did you mean", `capacity = "lots"`: "lots"} {
		n.Reload(bad)
		harness.Eventually(t, "the log to say "+phrase, func() bool { return strings.Contains(n.Log(), phrase) })
	}
	n.write("upload/file", "two")
	n.must(os.Rename(n.nas.BackingPath("upload"), n.nas.BackingPath("sets/set/v2")))
	n.WaitState("set@v2", api.Ready)
	if got := n.Info().CapacityBytes; got != 400e6 {
		t.Errorf("the capacity is %d, want that of the last good file", got)
	}
}

func TestHeatRuleFollowsALink(t *testing.T) {
	t.Parallel()
	n := newMixedNode(t, harness.Options{Config: "poll_interval = \"100ms\"\nsettle_time = 0\n[[rule]]\ndataset = \"set\"\nversions = [\"stable\"]\n"})
	n.fill("sets/set/v1", 10, 10<<10)
	n.linkCopy("sets/set/v1", "sets/set/v2")
	n.write("sets/set/v2/added", "added")
	n.symlink("v1", "sets/set/stable")
	n.Start()
	n.WaitState("set@stable", api.Ready)
	n.nas.Reset()
	n.relink("v2", "sets/set/stable")
	harness.Eventually(t, "the path to switch", func() bool {
		now := n.Status("set@stable")
		wantSame(t, "state meanwhile", now.State == api.Ready || now.Files == 11, true)
		added, _ := os.ReadFile(n.Path("set/stable/added"))
		return string(added) == "added"
	})
	wantBytesRead(t, n.nas, int64(len("added")))
}
