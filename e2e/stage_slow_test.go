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
	eachStagingEngine(t, func(t *testing.T, engine string) { checkSparseFile(t, unsealedConfig, "main", engine, 5<<30+1<<29) })
}

func TestSlowPublicationOf100000Files(t *testing.T) {
	t.Parallel()
	flat := testtree.Flat{Files: 100_000, Size: 2048}
	nas := testnas.New(t, testnas.Options{Synthetic: &flat, SyntheticAt: "sets/d/v1", Timeout: time.Minute})
	publisher := startNodeOn(t, nas, unsealedConfig)
	publications := testnas.New(t, testnas.Options{Timeout: time.Minute})
	published := harness.JSON[api.Published](t, publisher.Run("publish", "d@v1", "--data", "--json", "--to", publications.Backing).Want(t, 0))
	logRequests(t, "100000 files as tree", nas.Counts(), 1)
	publisher.Stop()
	nas.Unmount()
	nas.Remount()
	peer := startNodeOn(t, nas, unsealedConfig, "--published", publications.Dir)
	nas.Reset()
	wantSame(t, "origin", peer.stage("d", "--expect", published.Digest).Origin, "publication")
	counts := publications.Counts()
	wantSame(t, "opens of source files", nas.Counts().Ops[testnas.Open], 0)
	for op, n := range nas.Counts().Ops {
		counts.Ops[op] += n
	}
	logRequests(t, "100000 files as data", counts, 1)
	if counts.Metadata() >= 200 {
		t.Errorf("%d metadata requests", counts.Metadata())
	}
	for i := 0; i < flat.Files; i += 997 {
		succeed(t, flat.CheckFile(peer.mounted("d"), i))
	}
}
