//go:build slow

package e2e

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testpool"
	"stagefs/internal/testkit/testtree"
)

// spreadData is twice the cache of a node: many small files, and one that is larger than the cache by itself.
type spreadData struct{ small, large testtree.Flat }

func startSpreadPool(t *testing.T) (*testpool.Pool, spreadData) {
	t.Helper()
	pool := testpool.Start(t, testpool.Options{Nodes: 4, Args: []string{"--capacity", "32MiB"}})
	data := spreadData{
		small: testtree.Flat{Files: 600, Size: 40_000, PerDir: 100, Seed: 1},
		large: testtree.Flat{Files: 1, Size: 40<<20 + 123, Seed: 2},
	}
	succeed(t, data.small.Write(filepath.Join(pool.Source("big"), "small")))
	succeed(t, data.large.Write(filepath.Join(pool.Source("big"), "large")))
	return pool, data
}

func (d spreadData) bytes() int64 { return d.small.Bytes() + d.large.Bytes() }

// epoch checks every byte on a node, and leaves none in the page cache.
func (d spreadData) epoch(t *testing.T, node *testpool.Node) {
	t.Helper()
	for dir, files := range map[string]testtree.Flat{"small": d.small, "large": d.large} {
		root := node.Path("big", "v1", dir)
		succeed(t, files.CheckAll(root))
		for i := range files.Files {
			f, err := os.Open(filepath.Join(root, files.Path(i)))
			succeed(t, err)
			succeed(t, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
			succeed(t, f.Close())
		}
	}
}

// wantEpochWithoutNAS allows for the few requests that admit a user.
func (d spreadData) wantEpochWithoutNAS(t *testing.T, pool *testpool.Pool, node *testpool.Node) {
	t.Helper()
	pool.ResetNAS()
	d.epoch(t, node)
	counts := pool.NASCounts()
	wantSame(t, "bytes from the NAS for an epoch on "+node.Name, counts.BytesRead, 0)
	var requests int64
	for _, n := range counts.Ops {
		requests += n
	}
	if requests > int64(d.small.Files)/3 {
		t.Errorf("an epoch on %s cost the NAS %d requests: %v", node.Name, requests, counts.Ops)
	}
}

func TestSlowSpreadHoldsMoreThanOneNode(t *testing.T) {
	t.Parallel()
	pool, data := startSpreadPool(t)
	nodes := pool.Nodes
	succeed(t, nodes[1].TryStage("big@v1", "--spread", "node[1-4]", "--lease", "train").Err)
	if read := pool.NASCounts().BytesRead; read > data.bytes()*105/100 {
		t.Errorf("the nodes read %d bytes from the NAS, for %d of data", read, data.bytes())
	}
	wantHeldOnce := func() {
		t.Helper()
		var local int64
		for _, node := range nodes {
			status := node.Status("big@v1")
			wantSame(t, node.Name+"'s state", status.State, api.Spread)
			wantSame(t, node.Name+"'s leases", len(status.Leases), 1)
			local += status.LocalBytes
		}
		wantSame(t, "the bytes that the nodes hold", local, data.bytes())
	}
	wantHeldOnce()
	data.wantEpochWithoutNAS(t, pool, nodes[0])

	nodes[2].Restart()
	nodes[3].Replace(syscall.SIGKILL)
	testpool.WaitMembers(t, nodes)
	data.wantEpochWithoutNAS(t, pool, nodes[2])
	data.wantEpochWithoutNAS(t, pool, nodes[3])
	wantHeldOnce()

	nodes[0].RunAs(testpool.User(), "stage", "big@v1").Want(t, 4, "does not fit")
	wantSame(t, "the state after a plain stage", nodes[0].Status("big@v1").State, api.Spread)

	lost, before := nodes[3].Status("big@v1").LocalBytes, nodes[1].Status("big@v1").LocalBytes
	nodes[3].Kill()
	pool.ResetNAS()
	data.epoch(t, nodes[1])
	if read := pool.NASCounts().BytesRead; read > lost*110/100 {
		t.Errorf("an epoch read %d bytes from the NAS, after %d were lost", read, lost)
	}
	wantSame(t, "local bytes after reading from the NAS", nodes[1].Status("big@v1").LocalBytes, before)

	nodes[2].RunAs(testpool.User(), "release", "train").Want(t, 0, "could not be ended on node node4")
	for _, node := range nodes[:3] {
		wantSame(t, node.Name+"'s leases", len(node.Status("big@v1").Leases), 0)
	}
}

func TestSlowSpreadFromEveryNodeAtOnce(t *testing.T) {
	t.Parallel()
	pool, data := startSpreadPool(t)
	for _, staged := range testpool.StageAll(t, pool.Nodes, "big@v1", "--spread=node[1-3]") { // the fourth holds only the index
		wantSame(t, staged.Node.Name+"'s state", staged.Status.State, api.Spread)
	}
	if read := pool.NASCounts().BytesRead; read > data.bytes()*105/100 {
		t.Errorf("the nodes read %d bytes from the NAS, for %d of data", read, data.bytes())
	}
	data.wantEpochWithoutNAS(t, pool, pool.Nodes[3])
	wantSame(t, "the bytes on a node that is not in the list", pool.Nodes[3].Status("big@v1").LocalBytes, 0)
}

func TestSlowReleaseReachesALeadOutsideTheList(t *testing.T) {
	t.Parallel()
	pool, _ := startSpreadPool(t)
	lead := pool.Nodes[3]
	lead.RunAs(testpool.User(), "stage", "big@v1", "--spread=node[1-3]", "--lease", "train").Want(t, 0)
	wantSame(t, "the lead's leases", len(lead.Status("big@v1").Leases), 1)
	pool.Nodes[0].RunAs(testpool.User(), "release", "train").Want(t, 0)
	for _, node := range pool.Nodes {
		wantSame(t, node.Name+"'s leases", len(node.Status("big@v1").Leases), 0)
	}
}

func TestSlowSpreadNamesWhatFails(t *testing.T) {
	t.Parallel()
	pool, _ := startSpreadPool(t)
	stage := func(args ...string) harness.Result {
		return pool.Nodes[0].RunAs(testpool.User(), append([]string{"stage"}, args...)...)
	}
	stage("big@v1", "--spread", "node[1-5]").Want(t, 3, "node5 is not in the pool")
	stage("big@v1", "--spread").Want(t, 2, "outside a Slurm job")
	stage("big@v1", "--spread", "node[1-4]", "--include", "small").Want(t, 2, "leave out --include")
	stage("none@v1", "--spread", "node[1-4]").Want(t, 3)
	succeed(t, os.MkdirAll(pool.Source("closed"), 0o755))
	succeed(t, os.Chmod(pool.Source("closed"), 0o700))
	stage("closed@v1", "--spread", "node[1-4]").Want(t, 6)
	wantSame(t, "bytes from the NAS", pool.NASCounts().BytesRead, 0)
}

func TestSlowSpreadOfAPublicationWithLinks(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 3})
	root, data := pool.Source("linked"), testtree.Flat{Files: 90, Size: 30_000, PerDir: 30, Seed: 3}
	succeed(t, data.Write(root))
	for i := range 10 {
		succeed(t, os.Link(filepath.Join(root, data.Path(i)), filepath.Join(root, "hard-"+data.FileName(i))))
		succeed(t, os.Symlink(data.Path(i), filepath.Join(root, "soft-"+data.FileName(i))))
		succeed(t, os.WriteFile(filepath.Join(root, "empty-"+data.FileName(i)), nil, 0o644))
	}
	succeed(t, os.MkdirAll(pool.Published(), 0o755))
	publisher := harness.Start(t, harness.Options{ // the nodes' mounts are read-only
		Sources: []string{filepath.Join(pool.Backing, "sets/{dataset}/{version}")}, Args: []string{"--published", pool.Published()},
	})
	publisher.OK("publish", "linked@v1", "--data")
	publisher.Run("stage", "linked@v1", "--spread", "node[1-3]").Want(t, 2, "needs a pool")

	job := pool.Nodes[0].Command("stage", "--spread", "linked@v1")
	job.Env = append(job.Env, "SLURM_JOB_ID=77", "SLURM_JOB_NODELIST=node[1-3]")
	harness.Run(t, job).Want(t, 0)
	pool.ResetNAS()
	for _, node := range pool.Members() {
		status := node.Status("linked@v1")
		wantSame(t, node.Name+"'s state", status.State, api.Spread)
		wantSame(t, node.Name+"'s origin", status.Origin, "publication")
		wantSame(t, node.Name+"'s leases", len(status.Leases), 1)
		succeed(t, data.CheckAll(string(status.Path)))
		for _, name := range []string{"hard-", "soft-"} {
			content, err := os.ReadFile(node.Path("linked", "v1", name+data.FileName(5)))
			succeed(t, err)
			succeed(t, data.Check(content, 5, 0))
		}
	}
	wantSame(t, "bytes from the NAS", pool.NASCounts().BytesRead, 0)

	pool.Nodes[1].OK("release", "--job", "77")
	for _, node := range pool.Members() {
		wantSame(t, node.Name+"'s leases after the job", len(node.Status("linked@v1").Leases), 0)
	}
	pool.Nodes[2].Stage("linked@v1")
	wantSame(t, "the state after a plain stage that fits", pool.Nodes[2].Status("linked@v1").State, api.Ready)
}

func TestSlowSpreadRefusesOtherData(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 2})
	root, data := pool.Source("tree"), testtree.Flat{Files: 20, Size: 1000, PerDir: 10, Seed: 4}
	succeed(t, data.Write(root))
	pool.Nodes[1].Stage("tree@v1")
	succeed(t, os.Remove(filepath.Join(root, data.Path(3))))
	pool.Nodes[0].Run("stage", "tree@v1", "--spread", "node[1-2]").Want(t, 9, "node1 and node2 do not have the same data")

	emptyTar := make([]byte, 1024)
	succeed(t, os.WriteFile(filepath.Join(filepath.Dir(root), "v2.tar"), emptyTar, 0o644))
	pool.Nodes[0].Run("stage", "tree@v2", "--spread", "node[1-2]").Want(t, 2, "is an archive")
}

func TestSlowSpreadOutlastsRestartsWhileStaging(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 3, Args: []string{"--bwlimit", "100kB"}}) // at which a share takes over a minute
	data := testtree.Flat{Files: 240, Size: 100_000, PerDir: 40, Seed: 5}
	succeed(t, data.Write(pool.Source("tree")))
	for _, node := range pool.Nodes[:2] { // with only each other as seeds, they could be slow to find the third again
		node.Args = append(node.Args, "--pool-seed", pool.Nodes[2].Address.String())
		node.Restart()
	}
	testpool.WaitMembers(t, pool.Nodes)
	wait := testpool.BeginStage(pool.Nodes[2:], "tree@v1", "--spread", "node[1-3]", "--lease", "train")
	defer wait()
	for _, node := range pool.Nodes[:2] { // the first passes the request on
		node.WaitState("tree@v1", api.Staging)
		node.Replace(syscall.SIGKILL)
	}
	for _, node := range pool.Nodes {
		node.OK("limit", "--bwlimit", "off")
	}
	succeed(t, wait()[0].Err)
	pool.ResetNAS()
	succeed(t, data.CheckAll(pool.Nodes[2].Path("tree", "v1")))
	wantSame(t, "bytes from the NAS", pool.NASCounts().BytesRead, 0)
}

func TestSlowSpreadTakesSharesFromAHolder(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 3})
	data := testtree.Flat{Files: 200, Size: 50_000, PerDir: 40, Seed: 6}
	succeed(t, data.Write(pool.Source("tree")))
	pool.Nodes[2].Stage("tree@v1")
	pool.ResetNAS()
	succeed(t, pool.Nodes[0].TryStage("tree@v1", "--spread", "node[1-2]").Err)
	wantSame(t, "bytes from the NAS", pool.NASCounts().BytesRead, 0)
	wantSame(t, "the bytes that the two hold", pool.Nodes[0].Status("tree@v1").LocalBytes+pool.Nodes[1].Status("tree@v1").LocalBytes, data.Bytes())
	pool.Nodes[2].Kill()
	succeed(t, data.CheckAll(pool.Nodes[0].Path("tree", "v1")))
}
