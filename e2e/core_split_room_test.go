package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stagefs/internal/testkit/testenv"
	"stagefs/internal/units"
)

// writeShards gives data@v1 the files shard0, shard1 and so on, each with a share of the room, and returns their content.
func (n *node) writeShards(count, percent int) (shards []string) {
	room := int(n.Info().RoomBytes)
	for i := range count {
		shards = append(shards, noise(uint64(i), room*percent/100))
		n.write(fmt.Sprint("sets/data/v1/shard", i), shards[i])
	}
	return shards
}

func TestSplitTakesTheRoomOfAnEarlierSplitThatNothingHolds(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	shards := n.writeShards(3, 40)
	n.Stage("data@v1", "--include", "shard0", "--lease", "running")
	n.OK("run", "data@v1", "--include", "shard1", "--", "true")
	path := n.Stage("data@v1", "--include", "shard2", "--lease", "next")
	n.nas.Reset()
	n.wantFile(path+"/shard0", shards[0])
	n.wantFile(path+"/shard2", shards[2])
	wantBytesRead(t, n.nas, 0)
	n.wantFile(path+"/shard1", shards[1])
}

func TestSplitEvictsAColderVersionBeforeAnEarlierSplit(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	shards := n.writeShards(3, 35)
	n.fillShare(50, "cold")
	n.Stage("cold@v1")
	n.Stage("data@v1", "--include", "shard0")
	path := n.Stage("data@v1", "--include", "shard1")
	n.nas.Reset()
	n.wantFile(path+"/shard0", shards[0])
	wantBytesRead(t, n.nas, 0)
}

func TestErrorAboutASplitsRoomNamesTheOtherSplits(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startCrampedNode(t, "")
	shards := n.writeShards(3, 60)
	n.stageAs(labOwner, "data@v1", "--include", "shard0", "--lease", "their-lease")
	r := n.RunAs(labStranger, "stage", "data@v1", "--include", "shard1", "--lease", "my-lease")
	lacking := 2*int64(len(shards[0])) - n.status("data").LocalBytes
	r.Want(t, 4, "it lacks "+units.Size(lacking), "other files of data@v1", "another user's lease")
	if strings.Contains(r.Stderr, "their-") || strings.Contains(r.Stderr, "my-lease") {
		t.Errorf("a lease is named that is another's, or holds none of those files: %v", r)
	}
	n.Run("stage", "data@v1", "--include", "shard1").Want(t, 4, "their-lease")
}

func TestShedFileNeverReadsAsNewContentUnderALease(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	shards := n.writeShards(3, 40)
	path := n.Stage("data@v1", "--include", "shard0", "--lease", "running")
	n.Stage("data@v1", "--include", "shard1")
	n.Stage("data@v1", "--include", "shard2") // in the room of shard1
	n.Restart()
	n.write("sets/data/v1/shard1", "new")
	if got, err := os.ReadFile(path + "/shard1"); err == nil && string(got) != shards[1] {
		t.Errorf("the file has become %.20q", got)
	}
	n.OK("release", "running")
	n.wantFile(n.Stage("data@v1", "--include", "shard1")+"/shard1", "new")
}

func TestChangedShedFileWaitsOnlyForTheLeasesThatHadItLocal(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	n.writeShards(3, 40)
	n.Stage("data@v1", "--include", "shard0", "--lease", "running")
	n.Stage("data@v1", "--include", "shard1")
	n.Stage("data@v1", "--include", "shard2") // in the room of shard1
	n.Stage("data@v1", "--include", "shard2", "--lease", "later")
	n.write("sets/data/v1/shard1", "new")
	n.Run("stage", "data@v1", "--include", "shard1", "--lease", "refused").Want(t, 9, "shard1", "once the lease has ended")
	wantSame(t, "leases after the refusal", len(n.status("data").Leases), 2)
	n.Restart()
	n.OK("release", "running")
	n.wantFile(n.Stage("data@v1", "--include", "shard1", "--lease", "refused")+"/shard1", "new")
}

func TestFileThatWasShedBeforeAJobHadItsPathFollowsTheSource(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	n.writeShards(2, 60)
	n.Stage("data@v1", "--include", "shard0")
	n.Stage("data@v1", "--include", "shard1", "--lease", "running") // in the room of shard0
	n.write("sets/data/v1/shard0", "new")
	n.wantFile(n.Stage("data@v1", "--include", "shard0")+"/shard0", "new")
}
