//go:build slow

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testpool"
	"stagefs/internal/testkit/testtree"
)

// crowdedPool has three nodes, each of which must evict old@v1 for its share of new@v1.
type crowdedPool struct {
	*testpool.Pool
	t    *testing.T
	data testtree.Flat
}

func startCrowdedPool(t *testing.T) crowdedPool {
	t.Helper()
	p := crowdedPool{t: t, data: testtree.Flat{Files: 480, Size: 100_000, PerDir: 60, Seed: 2}}
	p.Pool = testpool.Start(t, testpool.Options{Nodes: 3, Config: plainConfig, Args: []string{"--capacity", "32MiB"}})
	succeed(t, testtree.Flat{Files: 220, Size: 100_000, PerDir: 60, Seed: 1}.Write(p.Source("old")))
	succeed(t, p.data.Write(p.Source("new")))
	testpool.StageAll(t, p.Nodes, "old@v1")
	return p
}

func (p crowdedPool) spread(flags ...string) harness.Result {
	return p.Nodes[1].RunAs(testpool.User(), append([]string{"stage", "new@v1", "--spread", "node[1-3]", "--lease", "train"}, flags...)...)
}

// awaitNoLease is for after a failure, which is reported without the nodes that take seconds to give the lease back.
func awaitNoLease(t *testing.T, ref string, nodes ...*testpool.Node) {
	t.Helper()
	for _, node := range nodes {
		harness.Eventually(t, node.Name+" to lose the lease of "+ref, func() bool { return len(node.Status(ref).Leases) == 0 })
	}
}

func (p crowdedPool) wantUntouched(nodes ...*testpool.Node) {
	p.t.Helper()
	awaitNoLease(p.t, "new@v1", nodes...)
	for _, node := range nodes {
		wantSame(p.t, "old@v1 on "+node.Name, node.Status("old@v1").State, api.Ready)
	}
}

func (p crowdedPool) wantSpread() {
	p.t.Helper()
	for _, node := range p.Nodes {
		status := node.WaitState("new@v1", api.Spread)
		wantSame(p.t, "leases on "+node.Name, len(status.Leases), 1)
		wantSame(p.t, "old@v1 on "+node.Name, node.Status("old@v1").State, api.Absent)
	}
	succeed(p.t, p.data.CheckAll(p.Nodes[0].Path("new", "v1")))
}

// stallLast keeps the last node at work, and returns once the others have filled their free room.
func (p crowdedPool) stallLast() {
	p.t.Helper()
	p.Nodes[2].OK("limit", "--bwlimit", "50kB") // at which its free room takes minutes
	p.spread("--no-wait").Want(p.t, 0)
	for _, node := range p.Nodes[:2] {
		harness.Eventually(p.t, node.Name+" to fill its free room", func() bool { return node.Status("new@v1").LocalBytes > 5<<20 })
	}
	time.Sleep(2 * time.Second) // in which they would evict
	for _, node := range p.Nodes {
		wantSame(p.t, "old@v1 on "+node.Name, node.Status("old@v1").State, api.Ready)
	}
}

func TestSlowSpreadEvictsNothingIfOneNodeRefuses(t *testing.T) {
	t.Parallel()
	p := startCrowdedPool(t)
	last := p.Nodes[2]

	last.OK("pin", "old@v1")
	p.spread().Want(t, 4, "node node3: its share of new@v1 does not fit")
	p.wantUntouched(p.Nodes...)
	for _, staged := range testpool.BeginStage(p.Nodes, "new@v1", "--spread", "node[1-3]", "--lease", "train")() {
		wantSame(t, "a failure on "+staged.Node.Name, staged.Err != nil, true)
	}
	p.wantUntouched(p.Nodes...)
	last.OK("unpin", "old@v1")

	open, err := os.Open(last.Path("old", "v1"))
	succeed(t, err)
	defer open.Close()
	p.spread().Want(t, 4, "node node3: its share of new@v1 does not fit")
	p.wantUntouched(p.Nodes...)
	succeed(t, open.Close())

	reloadAndWait(t, last.Daemon, plainConfig+"[users]\nmax_leased = \"1MiB\"\n")
	p.spread().Want(t, 4, "node node3: ", "the limit is")
	p.wantUntouched(p.Nodes...)

	reloadAndWait(t, last.Daemon, plainConfig+"[users]\nmax_leased = \"24MiB\"\n") // less than the version, and more than a share
	p.spread().Want(t, 0)
	p.wantSpread()

	reloadAndWait(t, last.Daemon, plainConfig+"[users]\nmax_leased = \"1MiB\"\n")
	p.spread().Want(t, 4, "the limit is")
	p.wantSpread() // the lease is the earlier request's
}

func TestSlowSpreadEvictsNothingForAnUnreadableFile(t *testing.T) {
	t.Parallel()
	p := startCrowdedPool(t)
	succeed(t, os.Chmod(filepath.Join(p.Source("new"), p.data.Path(p.data.Files-1)), 0o600))
	p.spread().Want(t, 6)
	p.wantUntouched(p.Nodes...)
}

func TestSlowSpreadEvictsNothingIfListingsDiffer(t *testing.T) {
	t.Parallel()
	p := startCrowdedPool(t)
	small := testtree.Flat{Files: 4, Size: 1000, PerDir: 2, Seed: 3}
	succeed(t, small.Write(p.Source("small")))
	p.Nodes[2].Stage("small@v1")
	succeed(t, os.Remove(filepath.Join(p.Source("small"), small.Path(3))))
	p.spread("small@v1").Want(t, 9, "do not have the same data")
	p.wantUntouched(p.Nodes...)
}

func TestSlowSpreadEvictsNothingIfANodeDiesEarly(t *testing.T) {
	t.Parallel()
	p := startCrowdedPool(t)
	p.stallLast()
	p.Nodes[0].Replace(syscall.SIGKILL) // its successor must not resume the share by itself
	p.Nodes[2].Kill()
	p.wantUntouched(p.Nodes[:2]...)
}

func TestSlowSpreadEndsIfItsLeaderDies(t *testing.T) {
	t.Parallel()
	p := startCrowdedPool(t)
	p.stallLast()
	p.Nodes[1].Kill()
	p.Nodes[2].OK("limit", "--bwlimit", "off")
	time.Sleep(time.Minute)
	p.wantUntouched(p.Members()...)
}

func TestSlowSpreadEvictsOnceAllAgree(t *testing.T) {
	t.Parallel()
	p := startCrowdedPool(t)
	p.stallLast()
	p.Nodes[2].OK("limit", "--bwlimit", "off")
	p.wantSpread()
}

func TestSlowSpreadThatIsGivenBackIsNotResumed(t *testing.T) {
	t.Parallel()
	p := startCrowdedPool(t)
	first := p.Nodes[0]
	first.NAS.BeforeRead(func(string, int64) {
		if strings.Contains(first.Log(), "to make room for") {
			<-t.Context().Done()
		}
	})
	hasOrder := func() bool { return len(ordersIn(t, first.CacheDir)) > 0 }
	p.spread("--no-wait").Want(t, 0)
	harness.Eventually(t, "the agreement", hasOrder)
	first.RunAs(testpool.User(), "release", "train").Want(t, 0)
	awaitLogLine(t, p.Nodes[1].Daemon, "cannot spread a version", 1)
	harness.Eventually(t, "the order to be withdrawn", func() bool { return !hasOrder() })
}

func TestSlowSpreadRefusesWhatPeersMayNotServe(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 2})
	succeed(t, testtree.Flat{Files: 20, Size: 1000, PerDir: 10, Seed: 4}.Write(pool.Source("tree")))
	other, template := pool.Nodes[1], filepath.Join(pool.Backing, "sets/{dataset}/{version}")
	other.Sources = nil
	for refusal, settings := range map[string]string{
		`access = "server"`:   "access = \"server\"\n",
		`trust = "published"`: "[pool]\ntrust = \"published\"\n",
	} {
		other.Config = fmt.Sprintf("[[source]]\npath = %q\n%s", template, settings)
		other.Restart()
		testpool.WaitMembers(t, pool.Nodes)
		for _, node := range pool.Nodes {
			node.RunAs(testpool.User(), "stage", "tree@v1", "--spread", "node[1-2]", "--lease", "train").Want(t, 2, "node node2: ", refusal)
			awaitNoLease(t, "tree@v1", pool.Nodes...)
		}
	}
}
