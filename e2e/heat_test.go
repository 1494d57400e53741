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
	// An upload that stalls for the settle time may rightly be staged, and so proves nothing.
	// A slow machine gets a longer settle time, until one upload has kept its pace.
	for settle := time.Second; settle <= 8*time.Second; settle *= 2 {
		n := newMixedNode(t, harness.Options{
			Config: fmt.Sprintf("poll_interval = \"100ms\"\nsettle_time = %q\n[[rule]]\ndataset = \"imagenet\"\nnewest = 2\n", settle),
		})
		for _, version := range []string{"v8", "v9", "v10"} {
			n.write("sets/imagenet/"+version+"/file", version)
		}
		n.Start()
		n.WaitState("imagenet@v10", api.Ready)
		n.WaitState("imagenet@v9", api.Ready)
		n.wantWhy("imagenet@v9", "the newest 2 of imagenet")

		files, keptPace := n.uploadWhileWatched("sets/imagenet/v11/a/b", settle)
		if !keptPace {
			t.Logf("the upload stalled with a settle time of %v", settle)
			n.Stop()
			continue
		}
		wantSame(t, "files staged", n.WaitState("imagenet@v11", api.Ready).Files, files)
		harness.Eventually(t, "the rule to let go of v9", func() bool { return !strings.Contains(fmt.Sprint(n.Status("imagenet@v9").Why), "rule:") })
		return
	}
	t.Fatal("every upload stalled, so nothing was checked")
}

// uploadWhileWatched adds files to a directory on the NAS, and fails the test if the daemon copies one meanwhile.
// It ends once the daemon has judged a listing that it took more than the settle time after its first,
// which is when a daemon that overlooked the changes would start. It gives up if it stalls.
func (n *node) uploadWhileWatched(dir string, settle time.Duration) (files int64, keptPace bool) {
	n.t.Helper()
	const (
		unseen    = iota // the daemon has yet to list the directory
		watched          // the settle time since its first listing is running
		judgeable        // it has run out
	)
	var (
		phase         = unseen
		firstListing  time.Time
		earlyListings int64
	)
	began := time.Now()
	for lastWrite := began; time.Since(began) < 2*settle+patience; time.Sleep(50 * time.Millisecond) {
		thisWrite := time.Now()
		n.write(fmt.Sprint(dir, "/", files), "uploaded")
		files++
		opens, listings := n.nas.Opens(dir), n.nas.Listings(dir)
		// The pace is checked after counting, so that no stall can lie behind the counts.
		if time.Since(lastWrite) > settle/2 {
			return files, false
		}
		lastWrite = thisWrite
		if opens > 0 {
			n.t.Fatalf("%d files were copied while the version was changing", opens)
		}
		switch {
		case phase == unseen && listings > 0:
			phase, firstListing = watched, time.Now()
		case phase == watched && time.Since(firstListing) > settle*3/2:
			phase, earlyListings = judgeable, listings
		case phase == judgeable && listings >= earlyListings+3:
			// Polls do not overlap, so the later listings show that the first was judged.
			return files, true
		}
	}
	n.t.Fatalf("the daemon listed %s only %d times during the upload", dir, n.nas.Listings(dir))
	return files, false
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
	n.must(read.CheckAll(n.Path("read/v1")))
	if n.nas.Counts().BytesRead != 0 {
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
