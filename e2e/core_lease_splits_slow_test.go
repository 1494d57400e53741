//go:build slow

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/lease"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testpool"
	"stagefs/internal/testkit/testtree"
	"stagefs/internal/text"
)

// manySplits is more than status remembers.
const manySplits = 65

func TestSlowManySplitsLeaveALeasedShareInPlace(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 2})
	staged := map[string]string{}
	for i := range 32 {
		staged[fmt.Sprint("f", i)] = "old"
	}
	layFiles(t, pool.Source("set"), staged)
	layFiles(t, pool.Source("set"), map[string]string{"same": "same"})
	node := pool.Nodes[1]
	path := node.Stage("set@v1", "--spread", "node[1-2]", "--lease", "train")
	node.Stage("set@v1", "--include", "same")
	for i := range manySplits {
		node.Stage("set@v1", "--include", "same", "--exclude", fmt.Sprint(i), "--no-wait")
	}
	isShare := func(s api.Split) bool { return s.SpreadOver == 2 && s.State == api.SplitComplete }
	wantSame(t, "whether the share is complete", slices.ContainsFunc(node.Status("set@v1").Splits, isShare), true)
	pool.ResetNAS()
	for name, content := range staged {
		wantFileContent(t, path+"/"+name, content)
	}
	wantSame(t, "bytes from the NAS", pool.NASCounts().BytesRead, 0)
}

func TestSlowFailedSpreadLeavesALeasedShareComplete(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 2})
	data := testtree.Flat{Files: 16, Size: 100, PerDir: 8, Seed: 1}
	succeed(t, data.Write(pool.Source("set")))
	spread := func(name string) harness.Result {
		return pool.Nodes[1].RunAs(testpool.User(), "stage", "set@v1", "--spread", "node[1-2]", "--lease", name)
	}
	spread("train").Want(t, 0)
	succeed(t, os.Chmod(filepath.Join(pool.Source("set"), filepath.Dir(data.Path(0))), 0o700))
	spread("second").Want(t, 6)
	for _, node := range pool.Nodes {
		node.WaitState("set@v1", api.Spread)
	}
}

func TestSlowReleaseAfterARefreshEndsASpreadEverywhere(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 2})
	succeed(t, testtree.Flat{Files: 8, Size: 100, PerDir: 4, Seed: 1}.Write(pool.Source("set")))
	node := pool.Nodes[1]
	node.Stage("set@v1", "--spread", "node[1-2]", "--lease", "train")
	layFiles(t, pool.Source("set"), map[string]string{"added": "new"})
	node.Stage("set@v1", "--refresh", "--lease", "train")
	node.Restart()
	node.OK("release", "train")
	wantSame(t, "the other node's leases", len(pool.Nodes[0].Status("set@v1").Leases), 0)
}

func TestSlowLeaseWithManySplitsHoldsNoRoomForARefusedOne(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	n.writeShards(4, 40)
	n.write("sets/data/v1/small", "small")
	n.fillShare(60, "other")
	for i := range manySplits {
		n.Stage("data@v1", "--include", "small", "--exclude", fmt.Sprint(i), "--lease", "job")
	}
	n.Run("stage", "data@v1", "--include", "shard*", "--lease", "job").Want(t, 4)
	n.Stage("other@v1")
}

func TestSlowSplitsBeyondTheLimitCountAsTheWholeVersion(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	shards := n.writeShards(8, 20)
	n.fillShare(70, "other")
	n.Stage("data@v1", "--include", "shard0", "--lease", "job")
	n.Stop()
	n.fillOnlyLeaseWithSplits()
	n.Start()

	path := n.Stage("data@v1", "--include", "shard1", "--lease", "job")
	n.Run("stage", "other@v1").Want(t, 4, "data@v1")
	n.nas.Reset()
	n.wantFile(path+"/shard1", shards[1])
	wantBytesRead(t, n.nas, 0)

	n.Run("stage", "data@v1", "--include", "shard*", "--lease", "job").Want(t, 4, "capacity")
	n.Stage("other@v1")
	n.nas.Reset()
	n.wantFile(path+"/shard0", shards[0])
	wantBytesRead(t, n.nas, 0)
}

// fillOnlyLeaseWithSplits stands in for a thousand requests. The daemon must be stopped.
func (n *node) fillOnlyLeaseWithSplits() {
	n.t.Helper()
	files, err := filepath.Glob(filepath.Join(n.CacheDir, "notes", "lease*"))
	if err != nil || len(files) != 1 {
		n.t.Fatalf("the leases are %q (%v)", files, err)
	}
	var stored lease.Lease
	data, err := os.ReadFile(files[0])
	n.must(err, json.Unmarshal(data, &stored))
	for hold := &stored.Holds[0]; len(hold.Scopes) < lease.MaxSplits; {
		split := hold.Scopes[0]
		split.Exclude = []text.Raw{text.Raw(fmt.Sprint(len(hold.Scopes)))}
		hold.Scopes = append(hold.Scopes, split)
	}
	data, err = json.Marshal(&stored)
	n.must(err, os.WriteFile(files[0], data, 0o600))
}

func TestSlowNothingIsEvictedForAChangedFileAmongManyShedOnes(t *testing.T) {
	t.Parallel()
	const files = 800 // more than a rehearsal opens
	n := startCrampedNode(t, "")
	room := int(n.Info().RoomBytes)
	size := room * 55 / 100 / files
	for i := range files {
		n.write(fmt.Sprintf("sets/data/v1/many/%03d", i), noise(uint64(i), size))
	}
	n.write("sets/data/v1/small", "small")
	large := noise(files, room*85/100)
	n.write("sets/data/v1/large", large)
	n.Stage("data@v1", "--include", "small", "--lease", "running")
	n.Stage("data@v1", "--include", "many")
	n.Stage("data@v1", "--include", "large") // in the room of many
	last := lastListed(t, n.Path("data/v1/many"))
	n.write("sets/data/v1/many/"+last, noise(files+1, size+1))
	n.Run("stage", "data@v1", "--include", "many").Want(t, 9, last)
	n.nas.Reset()
	n.wantFile(n.Path("data/v1/large"), large)
	wantBytesRead(t, n.nas, 0)
}

// lastListed returns the name that a directory lists last.
func lastListed(t *testing.T, path string) string {
	t.Helper()
	dir, err := os.Open(path)
	succeed(t, err)
	defer dir.Close()
	names, err := dir.Readdirnames(-1)
	succeed(t, err)
	return names[len(names)-1]
}
