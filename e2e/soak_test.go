package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
)

// daemonLoad is what the serving process holds.
type daemonLoad struct{ goroutines, descriptors, threads float64 }

func (n *node) load() daemonLoad {
	n.t.Helper()
	stat, err := n.process(n.ServingPID()).Stat()
	n.must(err)
	return daemonLoad{n.Metric("go_goroutines"), n.Metric("process_open_fds"), float64(stat.NumThreads)}
}

func (l daemonLoad) within(base, margin daemonLoad) error {
	if l.goroutines > base.goroutines+margin.goroutines || l.descriptors > base.descriptors+margin.descriptors || l.threads > base.threads+margin.threads {
		return fmt.Errorf("the daemon holds %+v, which is more than %+v above %+v", l, margin, base)
	}
	return nil
}

func inCrowd(size int, work func(i int) error) <-chan error {
	return inBackground(func() error {
		var crowd sync.WaitGroup
		errs := make([]error, size)
		for i := range errs {
			crowd.Go(func() { errs[i] = work(i) })
		}
		crowd.Wait()
		return errors.Join(errs...)
	})
}

func TestSoakLeaksNothing(t *testing.T) {
	t.Parallel()
	rounds := shortOr(4, 8)
	n := startRootNode(t, "")
	small, large := n.offer("small", smallFiles), n.offer("large", largeFiles)
	round := func() {
		readers := inCrowd(4, func(int) error {
			return errors.Join(checkColdTree(small, smallFiles), checkColdTree(large, largeFiles))
		})
		for _, dataset := range []string{"small", "large"} {
			n.must(n.tryStage(t.Context(), dataset, api.StageRequest{Lease: "job", TTLSeconds: 600, Warm: true}))
		}
		n.must(n.await("a reader", readers))
		n.OK("verify", "small@v1")
		n.OK("release", "job")
		n.must(os.WriteFile(n.source("small", "note"), []byte(strconv.Itoa(int(n.nas.Counts().Total()))), 0o644))
		n.must(n.tryStage(t.Context(), "small", api.StageRequest{Refresh: true}))
		if n.tryStage(t.Context(), "absent", api.StageRequest{}) == nil {
			t.Fatal("an absent dataset was staged")
		}
		n.evict("small@v1")
		n.evict("large@v1")
		n.waitOnlyData(nil)
	}
	// The daemon keeps up to 16 idle readers of requests. Each open or close ends one that is spare.
	empty := testtree.Flat{Files: 1}
	idle := filepath.Join(n.offer("idle", empty), empty.Path(0))
	load := func() daemonLoad {
		for range 16 {
			f, err := openUnpolled(idle)
			n.must(err)
			n.must(f.Close())
		}
		return n.load()
	}
	round()
	round()
	base := load()
	for range rounds {
		round()
	}
	n.waitMetric(0, "stagefs_open_handles")
	// Go keeps idle threads, so they may stay at a busier moment's number.
	n.until(func() error { return load().within(base, daemonLoad{3, 3, 32}) })
	t.Logf("before %+v, after %d rounds %+v", base, rounds, n.load())
}

func TestSoakOfThousandsOfReaders(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, plainConfig)
	files := testtree.Flat{Files: shortOr(700, 2000), Size: 600, PerDir: 100, Seed: 11}
	root := n.offer("crowd", files)
	n.inodes(root)
	base := n.load()

	n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Open}})
	readers := inCrowd(files.Files, func(i int) error { return checkColdPath(root, files, i) })
	harness.Eventually(t, "all readers to wait", func() bool { return n.Metric("go_goroutines") > base.goroutines+float64(files.Files) })
	t.Logf("idle %+v, with %d readers waiting %+v", base, files.Files, n.load())
	if err := n.load().within(base, daemonLoad{4 * float64(files.Files), 300, 300}); err != nil {
		t.Error(err)
	}
	n.nas.ClearFault()
	n.must(n.await("a reader", readers))
	n.evict("crowd@v1")
	n.until(func() error { return n.load().within(base, daemonLoad{16, 8, 300}) })
	t.Logf("afterwards %+v", n.load())
}
