//go:build slow

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testpool"
	"stagefs/internal/testkit/testtree"
)

func startPoolWithFiles(t *testing.T, opts testpool.Options) *testpool.Pool {
	t.Helper()
	pool := testpool.Start(t, opts)
	succeed(t, pooledFiles.Write(pool.Source("data")))
	return pool
}

func TestSlowPoolAnswersReadersMisses(t *testing.T) {
	t.Parallel()
	pool, _, other := startHeld(t, testpool.Options{Config: "hot_files = 0\n"}, func(string) {})
	wantPooledFiles(t, other.Path("data", "v1"))
	if requests := pool.NASCounts().Total(); requests >= int64(pooledFiles.Files) {
		t.Errorf("reading %d files that a peer holds took %d requests", pooledFiles.Files, requests)
	}
	wantReadOnce(t, pool, 0)
	wantSame(t, "bytes that missed", other.Status("data@v1").Traffic.MissBytes+other.Status("data@v1").Traffic.HitBytes > 0, true)
}

func TestSlowPoolSharesASplit(t *testing.T) {
	t.Parallel()
	pool := startPoolWithFiles(t, testpool.Options{Nodes: 4})
	half := []string{"--include", "d000000[0-5]"}
	testpool.StageAll(t, pool.Nodes[:3], "data@v1", half...)
	wantReadOnce(t, pool, pooledFiles.Bytes()/2)
	for _, staged := range testpool.StageAll(t, pool.Nodes[3:], "data@v1", half...) {
		wantSame(t, "local bytes", staged.Status.LocalBytes, pooledFiles.Bytes()/2)
	}
	wantReadOnce(t, pool, 0)
}

func TestSlowPoolOfFullCachesStillReadsOnce(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 3, Config: fmt.Sprintf("%scapacity = \"%d\"\n", unsealedConfig, crampedCapacity)})
	const size = 20_000
	data := testtree.Flat{Files: int(pool.Nodes[0].Info().RoomBytes * 7 / 10 / size), Size: size, PerDir: 25}
	for _, dataset := range []string{"old", "new"} {
		succeed(t, data.Write(pool.Source(dataset)))
		for _, path := range stageTogether(t, pool.Nodes, dataset+"@v1") {
			succeed(t, data.CheckAll(path))
		}
		wantReadOnce(t, pool, data.Bytes())
	}
}

func TestSlowPoolSharesARefresh(t *testing.T) {
	t.Parallel()
	pool := startPoolWithFiles(t, testpool.Options{Nodes: 3})
	stageTogether(t, pool.Nodes, "data@v1")
	added := noise(1, 100_000)
	succeed(t, os.WriteFile(filepath.Join(pool.Source("data"), pooledFiles.DirName(3), "added"), []byte(added), 0o644))
	pool.ResetNAS()
	for _, path := range stageTogether(t, pool.Nodes, "data@v1", "--refresh") {
		wantFileContent(t, filepath.Join(path, pooledFiles.DirName(3), "added"), added)
	}
	wantReadOnce(t, pool, int64(len(added)))
}

func TestSlowPoolNeverFailsAStage(t *testing.T) {
	t.Parallel()
	for name, strike := range map[string]func(t *testing.T, pool *testpool.Pool, peer *testpool.Node){
		"killed":    func(_ *testing.T, _ *testpool.Pool, peer *testpool.Node) { peer.Kill() },
		"restarted": func(_ *testing.T, _ *testpool.Pool, peer *testpool.Node) { peer.Replace(syscall.SIGKILL) },
		"stopped": func(t *testing.T, _ *testpool.Pool, peer *testpool.Node) {
			pid := peer.ServingPID()
			succeed(t, syscall.Kill(pid, syscall.SIGSTOP))
			t.Cleanup(func() { _ = syscall.Kill(pid, syscall.SIGCONT) })
		},
		"cut off from the NAS": func(t *testing.T, _ *testpool.Pool, peer *testpool.Node) {
			peer.NAS.SetFault(testnas.Fault{Hang: true})
			t.Cleanup(peer.NAS.ClearFault)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pool := startPoolWithFiles(t, testpool.Options{Nodes: 3})
			peer, others := pool.Nodes[0], pool.Nodes[1:]
			// The others then wait for it when it is struck. A killed peer ends only once its reads do, so its share takes seconds.
			peer.NAS.SetBandwidth(10 * pooledFiles.Size)
			var asking sync.WaitGroup
			asking.Go(func() { peer.TryStage("data@v1", "--no-wait") })
			wait := testpool.BeginStage(others, "data@v1")
			asking.Wait()
			harness.Eventually(t, "the peer to receive something", func() bool { return peer.Metric(receivedMetric) > 0 })
			strike(t, pool, peer)
			peer.NAS.SetBandwidth(0)
			for _, staged := range wait() {
				succeed(t, staged.Err)
				wantPooledFiles(t, string(staged.Status.Path))
			}
		})
	}
}

func TestSlowPoolWaitsOutAnOutageTogether(t *testing.T) {
	t.Parallel()
	pool := startPoolWithFiles(t, testpool.Options{Nodes: 3})
	for _, n := range pool.Nodes {
		n.NAS.SetBandwidth(10 * pooledFiles.Size)
	}
	wait := testpool.BeginStage(pool.Nodes, "data@v1")
	harness.Eventually(t, "the copy to begin", func() bool { return pool.Nodes[0].Metric(receivedMetric) > 0 })
	for _, n := range pool.Nodes {
		n.NAS.SetFault(testnas.Fault{Hang: true})
		n.NAS.SetBandwidth(0)
	}
	time.Sleep(10 * time.Second) // twice as long as a source may be silent
	for _, n := range pool.Nodes {
		n.NAS.ClearFault()
	}
	for _, staged := range wait() {
		succeed(t, staged.Err)
		wantPooledFiles(t, string(staged.Status.Path))
	}
	wantReadOnce(t, pool, pooledFiles.Bytes()*3/2)
}

func TestSlowPoolLeavesAHolderThatTrickles(t *testing.T) {
	t.Parallel()
	pool, _, _ := startHeld(t, testpool.Options{Args: []string{"--pool-bwlimit", "2kB"}}, func(string) {})
	wantPooledFiles(t, stageTogether(t, pool.Nodes[1:], "data@v1")...)
	wantSame(t, "fallbacks are counted", pool.Nodes[1].Metric("stagefs_pool_fallbacks_total") > 0, true)
}

func TestSlowPoolUnpacksAnArchiveWhoseHolderIsLost(t *testing.T) {
	t.Parallel()
	pool := startPoolWithFiles(t, testpool.Options{Nodes: 2, Args: []string{"--pool-bwlimit", "300kB"}})
	holder, other := pool.Nodes[0], pool.Nodes[1]
	succeed(t, os.MkdirAll(filepath.Dir(pool.Source("packed")), 0o755))
	packWith(t, `tar -czf "$0" .`, pool.Source("data"), pool.Source("packed")+".tar.gz")
	holder.Stage("packed@v1")
	wait := testpool.BeginStage(pool.Nodes[1:], "packed@v1")
	harness.Eventually(t, "the copy to begin", func() bool { return other.Metric(receivedMetric) > 0 })
	holder.Kill()
	succeed(t, wait()[0].Err)
	wantSame(t, "state", other.Status("packed@v1").State, api.Ready)
	wantPooledFiles(t, other.Path("packed", "v1"))
}

func TestSlowPoolFailsOnEveryNodeForAnArchiveThatIsInvalid(t *testing.T) {
	t.Parallel()
	pool := startPoolWithFiles(t, testpool.Options{Nodes: 4})
	succeed(t, os.MkdirAll(filepath.Dir(pool.Source("cut")), 0o755))
	packWith(t, `tar -czf "$0" . && truncate -s 1000000 "$0"`, pool.Source("data"), pool.Source("cut")+".tar.gz")
	for _, staged := range testpool.BeginStage(pool.Nodes, "cut@v1")() {
		if staged.Err == nil || errors.Is(staged.Err, os.ErrDeadlineExceeded) || staged.Node.Status("cut@v1").State != api.Failed {
			t.Errorf("%s: %v", staged.Node.Name, staged.Err)
		}
	}
}

func TestSlowPoolLeavesAHolderThatIsCutOffFromTheNAS(t *testing.T) {
	t.Parallel()
	pool, holder, _ := startHeld(t, testpool.Options{}, func(string) {})
	holder.NAS.SetFault(testnas.Fault{Hang: true})
	t.Cleanup(holder.NAS.ClearFault)
	wantPooledFiles(t, stageTogether(t, pool.Nodes[1:], "data@v1", "--timeout", "40s")...)
}

func TestSlowPoolComparesAPublicationOnceThoughItMustEvict(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 3, Config: fmt.Sprintf("%scapacity = \"%d\"\n", unsealedConfig, crampedCapacity)})
	const size = 20_000
	holder, full, empty := pool.Nodes[0], pool.Nodes[1], pool.Nodes[2]
	data := testtree.Flat{Files: int(full.Info().RoomBytes * 7 / 10 / size), Size: size, PerDir: 100}
	succeed(t, data.Write(pool.Source("old")), data.Write(pool.Source("new")))
	full.Stage("old@v1")
	publishFrom(t, pool, holder, "new@v1")
	statsOf := func(n *testpool.Node) int {
		succeed(t, data.CheckAll(stageTogether(t, []*testpool.Node{n}, "new@v1")[0]))
		return int(n.Metric("stagefs_source_ops_total", "dataset=new", "op=stat"))
	}
	if plain, evicting := statsOf(empty), statsOf(full); evicting > plain+data.Files/2 {
		t.Errorf("%d files took %d stats with an eviction, and %d without", data.Files, evicting, plain)
	}
}

func TestSlowPoolAnswersTheMissesOfAFullCache(t *testing.T) {
	t.Parallel()
	pool := startPoolWithFiles(t, testpool.Options{Nodes: 1})
	reader := pool.Add(testpool.NodeOptions{Config: fmt.Sprintf("hot_files = 0\ncapacity = \"%d\"\n", crampedCapacity)})
	testpool.WaitMembers(t, pool.Nodes)
	large := testtree.Flat{Files: 1, Size: 2 * crampedCapacity, Seed: 1}
	succeed(t, large.Write(pool.Source("large")))
	pool.Nodes[0].Stage("large@v1")
	pool.Nodes[0].Stage("data@v1")

	succeed(t, large.CheckAll(reader.Path("large", "v1")))
	if received := int64(reader.Metric(receivedMetric)); received > large.Bytes()*5/4 {
		t.Errorf("reading %d bytes took %d from the holder", large.Bytes(), received)
	}
	pool.ResetNAS()
	wantPooledFiles(t, reader.Path("data", "v1"))
	if requests := pool.NASCounts().Total(); requests >= int64(pooledFiles.Files) {
		t.Errorf("reading %d files that a peer holds took %d requests", pooledFiles.Files, requests)
	}
}

// startFullPool returns nodes that must evict for the files of new@v1, and one outside the pool that has staged them.
func startFullPool(t *testing.T) (pool *testpool.Pool, outsider *testpool.Node, data testtree.Flat) {
	t.Helper()
	pool = testpool.Start(t, testpool.Options{Nodes: 3, Config: fmt.Sprintf("%scapacity = \"%d\"\n", unsealedConfig, crampedCapacity)})
	const size = 100_000
	data = testtree.Flat{Files: int(pool.Nodes[0].Info().RoomBytes * 7 / 10 / size), Size: size, PerDir: 5}
	succeed(t, data.Write(pool.Source("old")), data.Write(pool.Source("new")))
	stageTogether(t, pool.Nodes, "old@v1")
	outsider = pool.Add(testpool.NodeOptions{NoPool: true})
	outsider.Stage("new@v1")
	pool.ResetNAS()
	return pool, outsider, data
}

func TestSlowPoolOfFullCachesChecksADigestWithoutWaiting(t *testing.T) {
	t.Parallel()
	pool, outsider, _ := startFullPool(t)
	stageTogether(t, pool.Members(), "new@v1", "--expect", outsider.Status("new@v1").Digest, "--timeout", "30s")
}

func TestSlowPoolOfFullCachesDoesNotWaitForEachOthersRoom(t *testing.T) {
	t.Parallel()
	pool, outsider, data := startFullPool(t)
	publishFrom(t, pool, outsider, "new@v1", "--data")
	for _, path := range stageTogether(t, pool.Members(), "new@v1", "--timeout", "30s") {
		succeed(t, data.CheckAll(path))
	}
	wantReadOnce(t, pool, sizeOfFiles(t, pool.Published())*3/2) // some is read twice around the eviction
}

func TestSlowPoolServesThePrologAndRules(t *testing.T) {
	t.Parallel()
	pool, _, other := startHeld(t, testpool.Options{}, func(string) {})
	job := &node{Daemon: other.For(t), t: t}
	harness.Run(t, job.prologOf(7, labOwner, "data@v1")).Want(t, 0)
	other.WaitState("data@v1", api.Ready)
	wantReadOnce(t, pool, 0)

	ruled := pool.Add(testpool.NodeOptions{})
	testpool.WaitMembers(t, pool.Nodes)
	config, err := os.ReadFile(ruled.ConfigPath())
	succeed(t, err)
	config = fmt.Appendf(nil, "poll_interval = \"100ms\"\nsettle_time = 0\n%s\n[[rule]]\ndataset = \"data\"\n", config)
	succeed(t, os.WriteFile(ruled.ConfigPath(), config, 0o644))
	succeed(t, syscall.Kill(ruled.ServingPID(), syscall.SIGHUP))
	ruled.WaitState("data@v1", api.Ready)
	wantReadOnce(t, pool, 0)
	wantPooledFiles(t, other.Path("data", "v1"), ruled.Path("data", "v1"))
}
