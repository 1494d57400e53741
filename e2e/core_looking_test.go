package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

// wantFound runs find as a user who has staged nothing, and counts the files.
func (n *node) wantFound(dir string, files int) {
	n.t.Helper()
	r := harness.Run(n.t, harness.Command{Program: "find", Args: []string{dir, "-type", "f", "-printf", "."}, User: &labStranger})
	wantSame(n.t, "files found", len(r.Want(n.t, 0).Stdout), files)
}

func TestFindOfArchivesEvictsNothing(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startCrampedNode(t, "")
	residents := n.settleResidents(20)
	archive, members := n.tarOfShare(t, 40)
	n.write("sets/packed/v1.tar", archive)
	n.write("sets/packed/v2.tar.gz", gzipped(t, archive))
	n.wantFound(n.Path("packed"), 2*members)
	time.Sleep(severalSweeps)
	n.wantStates(api.Ready, residents...)
}

func TestListingTheMountCostsWhatListingTheNASDoes(t *testing.T) {
	t.Parallel()
	const count = 200
	n := startNode(t, unsealedConfig)
	for i := range count {
		n.write(fmt.Sprintf("sets/set%d/v1/file", i), "data")
		n.write(fmt.Sprintf("sets/set0/v%d/file", i), "data")
	}
	requests := func(dir string) int64 {
		n.nas.Reset()
		entries, err := os.ReadDir(dir)
		n.must(err)
		if len(entries) < count {
			t.Fatalf("%s lists %d names of %d", dir, len(entries), count)
		}
		return n.nas.Counts().Total()
	}
	for _, dir := range []string{"", "set0"} {
		// The allowance is for finding the directory and for probes. A request for each name would exceed it.
		own, mounted := requests(n.nas.Path("sets", dir)), requests(n.Path(dir))
		if mounted > own+count/2 {
			t.Errorf("listing %q took %d requests through the mount, and %d on the NAS", dir, mounted, own)
		}
	}
}

func TestListingIsCompleteOrAnError(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		outage func(nas *testnas.NAS)
		dirs   []string
	}{
		"the NAS fails":    {func(nas *testnas.NAS) { nas.SetFault(testnas.Fault{Errno: syscall.EIO}) }, []string{"", "staged"}},
		"it is unmounted":  {(*testnas.NAS).Unmount, []string{"", "staged"}},
		"one source fails": {func(nas *testnas.NAS) { nas.SetFault(testnas.Fault{Errno: syscall.EIO, Prefix: "flat"}) }, []string{""}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startMixedNode(t, unsealedConfig)
			for _, dir := range []string{"sets/staged/v1", "sets/staged/v2", "sets/other/v1", "flat/notes"} {
				n.write(dir+"/file", "data")
			}
			complete := map[string]string{"": "notes other staged", "staged": "latest v1 v2"}
			path := n.Stage("staged@v1")
			c.outage(n.nas)
			for _, dir := range c.dirs {
				if got, err := namesIn(n.Path(dir)); err == nil && got != complete[dir] {
					t.Errorf("%q lists %q without an error, and has %q", dir, got, complete[dir])
				}
			}
			n.wantFile(path+"/file", "data")
		})
	}
}

// readInBackground reads with another process, which is killed if it hangs.
func readInBackground(path, want string) <-chan error {
	return inBackground(func() error {
		r, err := harness.Command{Program: "cat", Args: []string{path}}.Run()
		if err == nil && r.Stdout != want {
			return fmt.Errorf("want %q: %v", want, r)
		}
		return err
	})
}

func TestReaderOfAnArchiveSurvivesItsEviction(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/packed/v1.tar", tarText(t, tarMember{name: "file", text: "data"}))
	reached, release := n.holdReads(func(path string, _ int64) bool { return strings.HasSuffix(path, ".tar") })
	read := readInBackground(n.mounted("packed", "file"), "data")
	harness.Eventually(t, "the archive to be read", reached)

	var evicted harness.Result
	evicting := inBackground(func() (err error) {
		evicted, err = n.Command("evict", "packed@v1").Run()
		return err
	})
	time.Sleep(severalSweeps) // the eviction may itself wait for the NAS
	release()
	n.must(n.await("the eviction", evicting), n.await("the reader", read))
	if evicted.Code != 0 && evicted.Code != 4 {
		t.Errorf("want the eviction to be done or refused: %v", evicted)
	}
}

func TestFirstReadOfAnArchiveDoesNotWaitForSealing(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, sealedConfig)
	n.write("packed/v1.tar", tarText(t, tarMember{name: "dir/file", text: "data"}))
	// Sealing needs the reader's lookup to end. If the lookup waits for the sealing, that times out and is given up.
	n.must(n.await("the reader", readInBackground(n.mounted("packed", "dir/file"), "data")))
	harness.Eventually(t, "the archive to be sealed", func() bool {
		if log := n.Log(); strings.Contains(log, "cannot give a version its own, faster mount") {
			t.Fatal("the sealing failed")
		}
		return n.Status("packed@v1").Served == "sealed"
	})
	n.wantFile(n.mounted("packed", "dir/file"), "data")
}

func TestUnpinDuringAHangHoldsUpNoLease(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.ready("set", smallFiles)
	n.offer("hung", smallFiles)
	n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Opendir}, Prefix: "sets/hung/v1"})
	defer n.nas.ClearFault()
	_, unpinned := n.spawn(n.Command("unpin", "hung@v1"))
	harness.Eventually(t, "unpin to hang or to end", func() bool { return n.nas.Counts().Hung > 0 || len(unpinned) > 0 })

	n.Stage("set@v1", "--lease", "job", "--timeout", "10s") // before unpin gives up on the NAS
	n.OK("release", "job")
	n.nas.ClearFault()
	n.must(n.await("unpin", unpinned))
}

func TestVerifyOfAVersionThatWasOnlyListedFindsNothingToCheck(t *testing.T) {
	t.Parallel()
	n := startNode(t, "hot_files = 0\n")
	n.write("sets/set/v1/file", "data")
	_, err := os.ReadDir(n.mounted("set"))
	n.must(err)
	n.Run("verify", "set@v1").Want(t, 3, "stage it first")
	n.wantFile(n.mounted("set", "file"), "data")
	n.until(func() error { return wantPhrases(n.Run("verify", "set@v1").Stdout, "1 file") })
}
