//go:build slow

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testtree"
)

func TestSlowWritableRunOfARelinkedCopyEvictsNothing(t *testing.T) {
	n := startAccessNode(t, fmt.Sprintf("%scapacity = \"%d\"\n", unsealedConfig, crampedCapacity))
	user := newResearcher(n)
	residents := n.settleResidents(20)
	n.fillShare(50, "named")
	n.write("sets/named/v1/first", "staged")
	n.write("sets/named/v2/first", "other")
	n.symlink("v1", "sets/named/stable")
	n.Stage("named@stable", "--include", "first", "--lease", "job")
	n.must(os.Remove(n.nas.BackingPath("sets/named/stable")))
	n.symlink("v2", "sets/named/stable")

	user.run("true", "named@stable", "--in-place", "--writable").Want(t, 9, "leads to another directory")
	n.wantStates(api.Ready, residents...)

	n.fill("scratch/one", int(n.Info().RoomBytes/2>>17), 1<<17)
	n.write("scratch/one/first", "staged")
	n.write("scratch/two/first", "other")
	n.symlink("one", "scratch/data")
	path := n.Stage(n.nas.Path("scratch/data"), "--include", "first")
	n.must(os.Remove(n.nas.BackingPath("scratch/data")))
	n.symlink("two", "scratch/data")

	user.run("true", path, "--in-place", "--writable").Want(t, 9, "leads to another directory")
	n.wantStates(api.Ready, residents...)
}

// startWithoutRoomForAnImage has room for all of data@v1 but its image, unless cold@v1 goes.
func startWithoutRoomForAnImage(t *testing.T) *node {
	t.Helper()
	const (
		config   = "warm = false\ncapacity = \"%d\"\n"
		capacity = 96 << 20
		leftFree = 300 << 10
	)
	n := startImageNode(t, fmt.Sprintf(config, capacity))
	n.ready("cold", testtree.Flat{Files: 4, Size: 16 << 20, Seed: 3})
	n.offer("data", testtree.Flat{Files: 1000, PerDir: 100})
	n.offer("huge", testtree.Flat{Files: 5, Size: 16 << 20, Seed: 4})
	n.OK("pin", "cold@v1")
	free := n.Info().RoomBytes
	n.OK("unpin", "cold@v1")
	n.Reload(noPrefetchConfig + imagesOn + fmt.Sprintf(config, capacity-(free-leftFree)*128/127))
	awaitLogLine(t, n.Daemon, "reloaded the configuration", 1)
	return n
}

func TestSlowImageEvictsNothingForARequestThatFails(t *testing.T) {
	for name, failing := range map[string]struct {
		args []string
		code int
	}{
		"another digest":          {[]string{"--expect", strings.Repeat("0", 64)}, 9},
		"beside one that is huge": {[]string{"huge@v1"}, 4},
	} {
		t.Run(name, func(t *testing.T) {
			n := startWithoutRoomForAnImage(t)
			n.Run(append([]string{"stage", "data@v1"}, failing.args...)...).Want(t, failing.code)
			harness.Eventually(t, "the attempt at an image to end", func() bool {
				return !strings.Contains(string(n.status("data").WhyNoImage), "being prepared")
			})
			n.wantState(api.Ready, "cold@v1")
			n.waitServed("data", "sealed", "its image needs")

			wantSame(t, "served once a stage has succeeded", n.stage("data").Served, "image")
			n.wantState(api.Absent, "cold@v1")
		})
	}
	t.Run("but for one that succeeds", func(t *testing.T) {
		n := startWithoutRoomForAnImage(t)
		wantSame(t, "served", n.stage("data").Served, "image")
		n.wantState(api.Absent, "cold@v1")
	})
}

func TestSlowSplitThatKeepsLosingAFileFails(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/quick/v1/val/file", "first")
	n.write("sets/quick/v1/meta.json", "{}")
	n.write("sets/quick/v1/train/file", "unwanted")
	n.write("sets/slow/v1/train/file", "unwanted")
	// Each of the request's four tries waits for a new file of the slow version.
	const tries = 4
	reached, goOn := make(chan struct{}, tries), make(chan struct{})
	defer close(goOn)
	n.nas.BeforeRead(func(path string, offset int64) {
		if strings.Contains(path, "held") && offset == 0 {
			reached <- struct{}{}
			<-goOn
		}
	})
	n.write("sets/slow/v1/val/held0", "data")
	val := n.nas.Path("sets/quick/v1/val")
	var r harness.Result
	staged := inBackground(func() (err error) {
		r, err = n.Command("stage", val, n.nas.Path("sets/slow/v1/val")).Run()
		return err
	})
	for try := 1; try <= tries; try++ {
		harness.Eventually(t, "the slow version to be read", func() bool { return len(reached) == try })
		awaitLogLine(t, n.Daemon, "msg=staged version=quick@v1", 2*try-1)
		n.replace("sets/quick/v1/val/file", strings.Repeat("x", try))
		n.Stage("quick@v1", "--include", "**/*.json") // which lists val, and drops the old file
		n.write(fmt.Sprint("sets/slow/v1/val/held", try), "data")
		goOn <- struct{}{}
	}
	n.must(n.await("the stage", staged))

	r.Want(t, 9, "keeps changing")
	wantSame(t, "the split", n.Status(val).Split.State, api.SplitIncomplete)
	n.wantFile(n.Stage(val)+"/file", strings.Repeat("x", tries))
	wantSame(t, "the split after another stage", n.Status(val).Split.State, api.SplitComplete)
}
