//go:build slow

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testtree"
)

func TestSlowRefreshThatHasEvictedIsNotUndoneByItsOwnTimeout(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	data := n.fillShare(30, "set")["set"]
	residents := n.settleResidents(15)
	before := n.stage("set").Digest
	n.wantStates(api.Ready, residents...)
	data.Seed++
	n.offer("set", data)
	_, release := n.holdReads(func(string, int64) bool { return strings.Contains(n.Log(), "msg=evicted") })
	n.Run("stage", "set@v1", "--refresh", "--lease", "job", "--timeout", "5s").Want(t, 5)
	release()
	harness.Eventually(t, "the refresh to end", func() bool { return strings.Count(n.Log(), "version=set@v1 state=ready") == 2 })
	time.Sleep(severalSweeps)
	if n.Status("set@v1").Digest == before {
		n.wantStates(api.Ready, residents...)
	}
}

func TestSlowRequestDoesNotWaitOutAnotherJobsStagingWhileColdDataCanGo(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{"leased": {"--lease", "job"}, "split": {"--exclude", "absent"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startCrampedNode(t, "")
			slow, fits := n.fillShare(40, "slow")["slow"], n.fillShare(35, "fits")["fits"]
			n.settleResidents(12)
			n.crawl("sets/slow/", int64(slow.Files-14), 3*time.Second)
			n.OK(append([]string{"stage", "slow@v1", "--no-wait"}, flags...)...)
			harness.Eventually(t, "the free room to be taken", func() bool { return n.onDisk() > crampedCapacity-fits.Bytes() })
			n.Stage("fits@v1")
			n.wantState(api.Staging, "slow@v1")
		})
	}
}

func TestSlowStagingThatFitsIsNotFetchedTwiceToSpareColdData(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	slow, fits := n.fillShare(40, "slow")["slow"], n.fillShare(35, "fits")["fits"]
	n.settleResidents(12)
	reads, resume := n.crawl("sets/slow/", int64(slow.Files-10), time.Second)
	done := inBackground(func() error { _, err := n.Command("stage", "slow@v1").Run(); return err })
	harness.Eventually(t, "the free room to be taken", func() bool { return n.onDisk() > crampedCapacity-fits.Bytes() })
	n.Stage("fits@v1")
	resume()
	n.must(n.await("the slow one", done))
	if got := reads.Load(); got > int64(slow.Files)*5/4 {
		t.Errorf("%d reads for %d files", got, slow.Files)
	}
}

func TestSlowStagingThatFitsIsNotRefusedForALaterRequest(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	data := n.fillShare(60, "first", "later")["first"]
	_, resume := n.crawl("sets/first/", int64(data.Files-10), time.Second)
	first := inBackground(func() error { _, err := n.Command("stage", "first@v1").Run(); return err })
	harness.Eventually(t, "most of it to be local", func() bool { return n.onDisk() > data.Bytes()*3/4 })
	defer time.AfterFunc(5*time.Second, resume).Stop()
	n.Run("stage", "later@v1", "--lease", "job")
	resume()
	n.must(n.await("the first", first))
	if strings.Contains(n.Log(), "first@v1 does not fit") {
		t.Error("the later request took the room of the one that was being staged")
	}
}

func TestSlowJobsThatKeepArrivingWithTwoSplitsAllGetRoom(t *testing.T) {
	t.Parallel()
	n := startWideNode(t)
	n.writeShards(4, 22)
	residents := n.settleResidents(24)
	reached, release := n.holdReads(func(string, int64) bool { return strings.Contains(n.Log(), "to make room for") })
	array := []<-chan error{n.stageSplitInBackground("shard0", "first")}
	harness.Eventually(t, "a read after an eviction", reached)
	n.nas.SetLatency(50 * time.Millisecond) // so that a new job's run is under way whenever an earlier job looks for room
	for i := range 40 {
		array = append(array, n.stageSplitInBackground(fmt.Sprint("shard", 1+i%2), fmt.Sprint("job", i)))
		time.Sleep(100 * time.Millisecond)
		if i == 3 { // the first job ends while others wait
			n.waitMetric(5, "stagefs_leases")
			time.Sleep(time.Second)
			release()
		}
	}
	n.nas.SetLatency(0)
	for _, done := range array {
		n.must(n.await("a job's stage", done))
	}
	if left := n.stillReady(residents); len(left) != 1 {
		t.Errorf("%v are left, and evicting three made room for the splits", left)
	}
}

func TestSlowRoomOfACopyThatIsBeingRemovedIsWaitedFor(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	room := int(n.Info().RoomBytes)
	n.write("sets/renewed/v1/file", noise(1, room*47/100))
	n.write("sets/next/v1/file", noise(2, room*40/100))
	n.Stage("renewed@v1", "--lease", "job")
	// These make the removal as slow as that of a version with many large files.
	old := filepath.Dir(n.dataFiles()[0])
	n.must(os.Mkdir(old+"/ballast", 0o700), os.WriteFile(old+"/ballast/first", nil, 0o600))
	for i := range 30_000 {
		n.must(os.Link(old+"/ballast/first", fmt.Sprintf("%s/ballast/%d", old, i)))
	}
	n.replace("sets/renewed/v1/file", noise(3, room*47/100))
	n.Stage("renewed@v1", "--lease", "job", "--refresh")
	harness.Eventually(t, "the old copy's removal to begin", func() bool {
		_, err := os.Stat(old)
		return err != nil
	})
	n.Stage("next@v1")
}

func TestSlowSealedVersionInUseIsNotTheColdest(t *testing.T) {
	t.Parallel()
	files := testtree.Flat{Files: 10, Size: 1 << 20, Seed: 12}
	n := startRootNode(t, "capacity = \"28MiB\"\n")
	busy := n.ready("busy", files)
	n.wantSealed("busy", true)
	n.must(files.CheckAll(busy))
	n.ready("idle", files)
	// From here on the kernel has all of it, and no read reaches the daemon.
	n.until(func() error {
		n.must(files.CheckAll(busy))
		if busy, idle := n.Status("busy@v1").LastUsed, n.Status("idle@v1").LastUsed; !busy.After(idle) {
			time.Sleep(200 * time.Millisecond)
			return fmt.Errorf("a version that is being read was last used at %v, and an idle one at %v", busy, idle)
		}
		return nil
	})
	n.ready("new", files)
	n.wantState(api.Ready, "busy@v1")
	n.wantState(api.Absent, "idle@v1")
}

func TestSlowArchiveThatIsBeingListedGivesItsRoomUp(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	n.fillShare(80, "big")
	archive, _ := n.tarOfShare(t, 60)
	n.write("sets/packed/v1.tar", archive)
	reached, release := n.holdReads(func(path string, offset int64) bool {
		return strings.HasSuffix(path, ".tar") && offset > int64(len(archive))*3/5
	})
	listed := inBackground(func() error {
		_, err := os.ReadDir(n.mounted("packed"))
		return err
	})
	harness.Eventually(t, "most of the archive to be read", reached)
	n.Stage("big@v1")
	release()
	n.must(n.await("the listing", listed))
	n.wantState(api.Ready, "big@v1")
}
