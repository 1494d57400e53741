package e2e

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
)

// drillPhases is a version's life, in order.
var drillPhases = []string{"stage", "refresh", "evict"}

// offerMixed puts a small version on the NAS that has both packed and large files.
func (d *drill) offerMixed(dataset string) {
	d.t.Helper()
	d.offer(dataset, testtree.Flat{Files: 4, Size: 3000, PerDir: 2, Seed: 5})
	d.must(testtree.Flat{Files: 1, Size: 2<<20 + 5, Seed: 6}.Write(d.origin(dataset, "shards")))
	d.must(os.Symlink("shards", d.origin(dataset, "link")))
}

func (d *drill) wantSameAsOrigin(dataset string) {
	d.t.Helper()
	d.must(testtree.Compare(d.origin(dataset), d.Path(dataset, "v1"), testtree.SkipRoot))
}

// live takes a version through its life. In the given phase, disturbed makes the first attempt;
// a second attempt must then succeed. At the end, none of the version's data may be left.
func (d *drill) live(dataset, phase string, disturbed func(attempt func(context.Context) error)) {
	d.t.Helper()
	others := d.dataFiles()
	for _, now := range drillPhases {
		attempt := func(ctx context.Context) error {
			return d.stage(ctx, dataset, api.StageRequest{Refresh: now == "refresh"})
		}
		switch now {
		case "refresh":
			if phase == "stage" {
				continue
			}
			d.must(os.WriteFile(d.origin(dataset, "note"), fmt.Append(nil, time.Now()), 0o644))
		case "evict":
			attempt = func(ctx context.Context) error { return d.tryEvict(ctx, dataset) }
		}
		if now == phase {
			disturbed(attempt)
		}
		if now == "evict" {
			d.evict(dataset)
			break
		}
		d.must(attempt(d.t.Context()))
		if now == phase {
			d.wantState(dataset, api.Ready)
			d.nas.Reset()
			d.wantSameAsOrigin(dataset)
			if read := d.nas.Counts().BytesRead; read > 0 {
				d.t.Fatalf("a ready version read %d bytes from the NAS", read)
			}
			d.waitNoWaste(dataset, others)
		}
	}
	d.waitOnlyData(others)
}

// waitNoWaste waits until the data files, but for others, take little more than the version's size.
func (d *drill) waitNoWaste(dataset string, others []string) {
	d.t.Helper()
	most := d.Status(dataset+"@v1").Bytes + 64<<10
	d.until(func() error {
		var used int64
		seen := map[uint64]bool{}
		for _, path := range d.dataFiles() {
			var st syscall.Stat_t
			if syscall.Stat(path, &st) == nil && !seen[st.Ino] && !slices.Contains(others, path) {
				seen[st.Ino], used = true, used+st.Blocks*512
			}
		}
		if used > most {
			return fmt.Errorf("the data takes %d bytes, want at most %d", used, most)
		}
		return nil
	})
}

// sweep disturbs steps 1, 1+stride, … of each phase, until a phase has no such step.
func (d *drill) sweep(stride int, disturb func(step int, attempt func(context.Context) error) (struck bool)) {
	d.t.Helper()
	d.offerMixed("swept")
	others, _ := filepath.Glob(d.CacheDir + "/gen/*")
	var phase string
	var step int
	defer func() {
		if d.t.Failed() {
			d.t.Logf("that was at step %d of %s", step, phase)
		}
	}()
	for _, phase = range drillPhases {
		count := -1
		for struck := true; struck; count++ {
			step = 1 + (count+1)*stride
			d.live("swept", phase, func(attempt func(context.Context) error) { struck = disturb(step, attempt) })
		}
		if d.t.Logf("%s: disturbed %d steps", phase, count); count == 0 && phase != "evict" {
			d.t.Errorf("no fault struck in %s", phase)
		}
	}
	d.Restart() // so that the kernel knows no generation
	d.until(func() error {
		if left, _ := filepath.Glob(d.CacheDir + "/gen/*"); !slices.Equal(left, others) {
			return fmt.Errorf("the folders %q are left, want %q", left, others)
		}
		return nil
	})
}

func TestCrashAtEachStep(t *testing.T) {
	t.Parallel()
	for action, engine := range map[string]string{"fail": "auto", "full": "threads", "kill": "auto"} {
		t.Run(action, func(t *testing.T) {
			t.Parallel()
			stride := drillCount(1, 17)
			if action == "full" { // it takes the paths of "fail" at most steps
				stride += 2
			}
			trigger := newTrigger(t)
			d := newDrill(t, harness.Options{Config: fmt.Sprintf("warm = false\nengine = %q\n", engine), Env: trigger.env()})
			d.Start()
			d.sweep(stride, func(step int, attempt func(context.Context) error) bool {
				pid := d.ServingPID()
				d.must(trigger.arm(action, step))
				err := attempt(t.Context())
				struck := trigger.disarm()
				if !struck {
					d.must(err)
				} else if action == "kill" {
					d.waitSuccessor(pid)
				} else if d.ServingPID() != pid {
					t.Fatal("a failed write ended the serving process")
				}
				return struck
			})
		})
	}
}

func TestCrashOfSeveralNASRequests(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "warm = false\n")
	// The slow suite fails every one.
	d.sweep(drillCount(17, 101), d.failRequest)
	d.waitMetric(0, "stagefs_takeovers")
}

// A piece takes more than one READ, so a failure can come after part of it has arrived.
func TestCrashOfEachNASRead(t *testing.T) {
	t.Parallel()
	for _, engine := range []string{"auto", "threads"} {
		for _, pageCache := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s,pageCache=%t", engine, pageCache), func(t *testing.T) {
				d := newDrillOn(t, testnas.Options{PageCache: pageCache}, harness.Options{Config: drillPlain + fmt.Sprintf("engine = %q\n", engine)})
				d.Start()
				d.offer("shard", testtree.Flat{Files: 1, Size: 2<<20 + 5, Seed: 6})
				step := 1
				for ; step <= 4; step++ { // read-ahead makes many more
					struck := d.failRequestOf([]testnas.Op{testnas.Read}, step, func(ctx context.Context) error { return d.stage(ctx, "shard", api.StageRequest{}) })
					d.Stage("shard@v1")
					d.wantSameAsOrigin("shard")
					if d.evict("shard"); !struck {
						break
					}
				}
				if step < 3 {
					t.Errorf("only %d reads were failed", step-1)
				}
			})
		}
	}
}

func (d *drill) failRequest(step int, attempt func(context.Context) error) (struck bool) {
	return d.failRequestOf(nil, step, attempt)
}

func (d *drill) failRequestOf(ops []testnas.Op, step int, attempt func(context.Context) error) (struck bool) {
	d.nas.Reset()
	d.nas.SetFault(testnas.Fault{Errno: syscall.EIO, Ops: ops, Nth: int64(step)})
	err := attempt(d.t.Context())
	d.nas.ClearFault()
	if struck = d.nas.Counts().Faulted > 0; !struck {
		d.must(err)
	}
	return struck
}

func (d *drill) cutPower(disk *harness.Disk) {
	d.t.Helper()
	disk.PowerCut()
	d.Kill()
	disk.Remount()
}

func sweepPowerCuts(t *testing.T, stride int) {
	disk, trigger := harness.NewDisk(t, 128<<20), newTrigger(t)
	d := newDrill(t, harness.Options{Config: "warm = false\n", Env: trigger.env(), CacheDir: disk.Dir + "/cache"})
	d.Start()
	kept := d.ready("kept", drillSmall)
	d.sweep(stride, func(step int, attempt func(context.Context) error) bool {
		ctx, cancel := context.WithCancel(t.Context())
		d.must(trigger.arm("stop", step))
		done := drillGo(func() error { return attempt(ctx) })
		harness.Eventually(t, "the step or the end", func() bool { return trigger.hit() || len(done) > 0 })
		struck := trigger.disarm()
		cancel()
		if err := <-done; !struck {
			d.must(err)
		}
		d.cutPower(disk)
		d.nas.Reset()
		d.Start()
		d.wantState("kept", api.Ready)
		d.must(checkColdTree(kept, drillSmall))
		if opens := d.nas.Opens("kept"); opens > 0 {
			t.Fatalf("%d files of a ready version were fetched again", opens)
		}
		return struck
	})
}

func TestCrashOfPowerAtSeveralSteps(t *testing.T) {
	t.Parallel()
	sweepPowerCuts(t, drillCount(9, 100))
}

func TestCrashOfPowerKeepsWhatWasDurable(t *testing.T) {
	t.Parallel()
	disk := harness.NewDisk(t, 128<<20)
	d := newDrill(t, harness.Options{CacheDir: disk.Dir + "/cache"})
	d.Start()
	root := d.offer("half", drillSmall)
	d.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Read}, Prefix: "half/v1/" + drillSmall.DirName(2)})
	d.must(d.stage(t.Context(), "half", api.StageRequest{NoWait: true}))
	harness.Eventually(t, "two directories to be local", func() bool { return d.Status("half@v1").LocalFiles == 16 })
	time.Sleep(3 * time.Second) // fetched data becomes durable each second, and nothing outside shows when
	d.cutPower(disk)
	d.nas.ClearFault()
	d.nas.Reset()
	d.Start()
	d.WaitState("half@v1", api.Ready) // with nobody asking again
	const probes = 64                 // the few bytes that tell whether io_uring suits this source
	if read, want := d.nas.Counts().BytesRead, 8*drillSmall.Size; read < want || read > want+probes {
		t.Errorf("resuming read %d bytes from the NAS, want the %d that were missing", read, want)
	}

	d.cutPower(disk)
	d.nas.Unmount()
	d.Start()
	d.wantState("half", api.Ready)
	d.must(checkColdTree(root, drillSmall))
}

func TestCrashRecoveryReadsNoMoreOfALargeCache(t *testing.T) {
	t.Parallel()
	plain := testenv.TempDir(t)
	d := newDrill(t, harness.Options{Config: drillPlain, Sources: []string{plain + "/{dataset}/{version}"}})
	d.Start()
	// Time depends on the machine's load; what a start reads and allocates does not.
	startCost := func(dataset string, files int) (read, allocations float64) {
		d.must(testtree.Flat{Files: files, Size: 1}.Write(plain + "/" + dataset + "/v1"))
		d.Stage(dataset + "@v1")
		read, allocations = math.Inf(1), math.Inf(1)
		for range 3 { // background work adds to some starts
			d.Restart()
			d.wantState(dataset, api.Ready)
			io, err := os.ReadFile(fmt.Sprintf("/proc/%d/io", d.ServingPID()))
			d.must(err)
			var chars float64
			_, err = fmt.Sscanf(string(io), "rchar: %f", &chars)
			d.must(err)
			read, allocations = min(read, chars), min(allocations, d.Metric("go_memstats_mallocs_total"))
		}
		return read, allocations
	}
	const files = 5000
	fewRead, fewAllocations := startCost("few", 10)
	read, allocations := startCost("many", files)
	t.Logf("a start read %v bytes and allocated %v times; with %d more files, %v and %v", fewRead, fewAllocations, files, read, allocations)
	if read-fewRead > 10*files || allocations-fewAllocations > files {
		t.Error("the work of starting grows with the number of files")
	}
}

// Opening badger is the one part of a start that grows with the cache.
func TestCrashRecoveryDoesNotWaitForTheIndex(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "")
	root := d.ready("data", drillSmall)
	d.Stop()
	// A lease holds up whoever else opens the file.
	held := d.open(d.CacheDir + "/index/MANIFEST")
	_, err := unix.FcntlInt(held.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	d.must(err)

	d.Start()
	d.wantHTTP("/readyz", http.StatusOK)
	d.wantServed("data", "sealed")
	d.Stage("data@v1")
	read := drillGo(func() error { return drillSmall.CheckAll(root) })
	// The kernel takes a lease away after 45 s, and giving it up then fails.
	_, err = unix.FcntlInt(held.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	if err != nil || len(read) > 0 {
		t.Errorf("the index was opened before all that: %v", err)
	}
	d.must(d.await("the reader", read))
}

func TestCrashLosesNoRequest(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "warm = false\n")
	refreshed := d.ready("refreshed", drillSmall)
	d.must(os.WriteFile(d.origin("refreshed", "added"), []byte("added"), 0o644))
	d.offer("split", drillSmall)
	d.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Read}})
	d.Stage("refreshed@v1", "--refresh", "--no-wait")
	d.Stage("split@v1", "--include", "/"+drillSmall.DirName(1), "--no-wait")
	d.waitSuccessor(d.whileUnserved(d.nas.ClearFault))
	harness.Eventually(t, "the refresh to end", func() bool {
		data, _ := os.ReadFile(refreshed + "/added")
		return string(data) == "added"
	})
	d.wantState("refreshed", api.Ready)
	harness.Eventually(t, "the split to be local", func() bool {
		s := d.Status("split@v1")
		return s.State == api.Partial && s.LocalFiles == int64(drillSmall.PerDir)
	})
}
