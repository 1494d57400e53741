//go:build slow

package e2e

import (
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
)

func TestSlowGoDistribution(t *testing.T) {
	t.Parallel()
	compareGoTree(t, ".")
}

func TestSlowDirectoryOfAMillionEntries(t *testing.T) {
	t.Parallel()
	checkWideDirectory(t, 1_000_000)
}

func TestSlowFileOver4GiB(t *testing.T) {
	t.Parallel()
	eachStagingEngine(t, func(t *testing.T, engine string) { checkSparseFile(t, engine, 5<<30+1<<29) })
}

func TestSlowPublicationOf100000Files(t *testing.T) {
	t.Parallel()
	flat := testtree.Flat{Files: 100_000, Size: 2048}
	nas := testnas.New(t, testnas.Options{Synthetic: &flat, SyntheticAt: "data/d/v1", Timeout: time.Minute})
	publisher := stageRigOn(t, nas, unsealedConfig)
	shelf := testnas.New(t, testnas.Options{Timeout: time.Minute})
	published := harness.JSON[api.Published](t, publisher.run("publish", "d@v1", "--data", "--json", "--to", shelf.Backing).Want(t, 0))
	logRequests(t, "100000 files as tree", nas.Counts(), 1)
	publisher.Stop()
	nas.Unmount()
	nas.Remount()
	node := stageRigOn(t, nas, unsealedConfig, "--published", shelf.Dir)
	nas.Reset()
	wantSame(t, "origin", node.stage("d", "--expect", published.Digest).Origin, "publication")
	counts := shelf.Counts()
	wantSame(t, "opens of source files", nas.Counts().Ops[testnas.Open], 0)
	for op, n := range nas.Counts().Ops {
		counts.Ops[op] += n
	}
	if logRequests(t, "100000 files as data", counts, 1); counts.Metadata() >= 200 {
		t.Errorf("%d metadata requests", counts.Metadata())
	}
	for i := 0; i < flat.Files; i += 997 {
		succeed(t, flat.CheckFile(node.mounted("d"), i))
	}
}
