package e2e

import (
	"fmt"
	"os"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/testpool"
	"stagefs/internal/testkit/testtree"
)

func TestSpreadOverTwoNodes(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 2})
	data := testtree.Flat{Files: 40, Size: 10_000, PerDir: 10, Seed: 1}
	succeed(t, data.Write(pool.Source("set")))
	succeed(t, pool.Nodes[1].TryStage("set@v1", "--spread", "node[1-2]", "--lease", "train").Err)
	pool.ResetNAS()
	var local int64
	for _, node := range pool.Nodes {
		status := node.Status("set@v1")
		wantSame(t, node.Name+"'s state", status.State, api.Spread)
		wantSame(t, node.Name+"'s leases", len(status.Leases), 1)
		succeed(t, data.CheckAll(string(status.Path)))
		local += status.LocalBytes
	}
	wantSame(t, "the bytes that the nodes hold", local, data.Bytes())
	wantSame(t, "bytes from the NAS", pool.NASCounts().BytesRead, 0)
}

func TestLeasedSpreadStaysAsStagedOnEveryNode(t *testing.T) {
	t.Parallel()
	pool := testpool.Start(t, testpool.Options{Nodes: 2})
	staged, rewritten, unchanged := map[string]string{}, map[string]string{}, map[string]string{}
	for i := range 32 {
		staged[fmt.Sprint("f", i)], rewritten[fmt.Sprint("f", i)], unchanged[fmt.Sprint("same", i)] = "old", "newer", "same"
	}
	layFiles(t, pool.Source("set"), staged)
	layFiles(t, pool.Source("set"), unchanged)
	path := pool.Nodes[1].Stage("set@v1", "--spread", "node[1-2]", "--lease", "train")
	layFiles(t, pool.Source("set"), rewritten)
	for name := range staged {
		// The NAS has not been asked about any file of this kind yet, so this may fail.
		if got, err := os.ReadFile(path + "/" + name); err == nil {
			wantSame(t, name, string(got), "old")
		}
	}
	pool.Nodes[1].Stage("set@v1", "--spread", "node[1-2]", "--lease", "second")
	for _, node := range pool.Nodes {
		for _, files := range []map[string]string{unchanged, staged} {
			for name, content := range files {
				wantFileContent(t, node.Path("set/v1", name), content)
			}
		}
	}
}
