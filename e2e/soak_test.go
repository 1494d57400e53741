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

// drillLoad is what the serving process holds.
type drillLoad struct{ goroutines, descriptors, threads float64 }

func (d *drill) load() drillLoad {
	d.t.Helper()
	tasks, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", d.ServingPID()))
	d.must(err)
	return drillLoad{d.Metric("go_goroutines"), d.Metric("process_open_fds"), float64(len(tasks))}
}

func (l drillLoad) within(base, margin drillLoad) error {
	if l.goroutines > base.goroutines+margin.goroutines || l.descriptors > base.descriptors+margin.descriptors || l.threads > base.threads+margin.threads {
		return fmt.Errorf("the daemon holds %+v, which is more than %+v above %+v", l, margin, base)
	}
	return nil
}

func inCrowd(size int, work func(i int) error) <-chan error {
	return drillGo(func() error {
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
	rounds := drillCount(8, 4)
	d := startDrill(t, "")
	small, large := d.offer("small", drillSmall), d.offer("large", drillLarge)
	round := func() {
		readers := inCrowd(4, func(int) error {
			return errors.Join(checkColdTree(small, drillSmall), checkColdTree(large, drillLarge))
		})
		for _, dataset := range []string{"small", "large"} {
			d.must(d.stage(t.Context(), dataset, api.StageRequest{Lease: "job", TTLSeconds: 600, Warm: true}))
		}
		d.must(d.await("a reader", readers))
		d.OK("verify", "small@v1")
		d.OK("release", "job")
		d.must(os.WriteFile(d.origin("small", "note"), []byte(strconv.Itoa(int(d.nas.Counts().Total()))), 0o644))
		d.must(d.stage(t.Context(), "small", api.StageRequest{Refresh: true}))
		if d.stage(t.Context(), "absent", api.StageRequest{}) == nil {
			t.Fatal("an absent dataset was staged")
		}
		d.evict("small")
		d.evict("large")
		d.waitOnlyData(nil)
	}
	// The daemon keeps up to 16 idle readers of requests. Each open or close ends one that is spare.
	empty := testtree.Flat{Files: 1}
	idle := filepath.Join(d.offer("idle", empty), empty.Path(0))
	load := func() drillLoad {
		for range 16 {
			f, err := drillOpen(idle)
			d.must(err)
			d.must(f.Close())
		}
		return d.load()
	}
	round()
	round()
	base := load()
	for range rounds {
		round()
	}
	d.waitMetric(0, "stagefs_open_handles")
	// Go keeps idle threads, so they may stay at a busier moment's number.
	d.until(func() error { return load().within(base, drillLoad{3, 3, 32}) })
	t.Logf("before %+v, after %d rounds %+v", base, rounds, d.load())
}

func TestSoakOfThousandsOfReaders(t *testing.T) {
	t.Parallel()
	d := startDrill(t, drillPlain)
	files := testtree.Flat{Files: drillCount(2000, 700), Size: 600, PerDir: 100, Seed: 11}
	root := d.offer("crowd", files)
	d.inodes(root)
	base := d.load()

	d.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Open}})
	readers := inCrowd(files.Files, func(i int) error { return checkColdPath(root, files, i) })
	harness.Eventually(t, "all readers to wait", func() bool { return d.Metric("go_goroutines") > base.goroutines+float64(files.Files) })
	t.Logf("idle %+v, with %d readers waiting %+v", base, files.Files, d.load())
	if err := d.load().within(base, drillLoad{4 * float64(files.Files), 300, 300}); err != nil {
		t.Error(err)
	}
	d.nas.ClearFault()
	d.must(d.await("a reader", readers))
	d.evict("crowd")
	d.until(func() error { return d.load().within(base, drillLoad{16, 8, 300}) })
	t.Logf("afterwards %+v", d.load())
}
