package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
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

// lifePhases is a version's life, in order.
var lifePhases = []string{"stage", "refresh", "evict"}

// fetchingPhases are those that ask the NAS, and so the only ones that a fault of the NAS can strike.
var fetchingPhases = []string{"stage", "refresh"}

// offerMixed puts a small version on the NAS that has both packed and large files.
func (n *node) offerMixed(dataset string) {
	n.t.Helper()
	n.offer(dataset, testtree.Flat{Files: 4, Size: 3000, PerDir: 2, Seed: 5})
	n.must(testtree.Flat{Files: 1, Size: 2<<20 + 5, Seed: 6}.Write(n.source(dataset, "shards")))
	n.must(os.Symlink("shards", n.source(dataset, "link")))
}

// live takes a version through its life. In the given phase, disturbed makes the first attempt;
// a second attempt must then succeed. At the end, none of the version's data may be left.
func (n *node) live(dataset, phase string, disturbed func(attempt func(context.Context) error)) {
	n.t.Helper()
	others := n.dataFiles()
	for _, now := range lifePhases {
		attempt := func(ctx context.Context) error {
			return n.tryStage(ctx, dataset, api.StageRequest{Refresh: now == "refresh"})
		}
		switch now {
		case "refresh":
			if phase == "stage" {
				continue
			}
			n.must(os.WriteFile(n.source(dataset, "note"), fmt.Append(nil, time.Now()), 0o644))
		case "evict":
			attempt = func(ctx context.Context) error { return n.tryEvict(ctx, dataset) }
		}
		if now == phase {
			disturbed(attempt)
		}
		if now == "evict" {
			n.evict(dataset + "@v1")
			break
		}
		n.must(attempt(n.t.Context()))
		if now == phase {
			n.wantState(api.Ready, dataset+"@v1")
			n.nas.Reset()
			n.wantSameAsSource(dataset)
			if read := n.nas.Counts().BytesRead; read > 0 {
				n.t.Fatalf("a ready version read %d bytes from the NAS", read)
			}
			n.waitNoWaste(dataset, others)
		}
	}
	n.waitOnlyData(others)
}

// waitNoWaste waits until the data files, but for others, take little more than the version's size.
func (n *node) waitNoWaste(dataset string, others []string) {
	n.t.Helper()
	most := n.Status(dataset+"@v1").Bytes + 64<<10
	n.until(func() error {
		var used int64
		seen := map[uint64]bool{}
		for _, path := range n.dataFiles() {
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
// A phase in which no fault strikes has not been tested, and fails the test.
func (n *node) sweep(phases []string, stride int, disturb func(step int, attempt func(context.Context) error) (struck bool)) {
	n.t.Helper()
	n.offerMixed("swept")
	others, _ := filepath.Glob(n.CacheDir + "/gen/*")
	var phase string
	var step int
	defer func() {
		if n.t.Failed() {
			n.t.Logf("that was at step %d of %s", step, phase)
		}
	}()
	for _, phase = range phases {
		strikes := 0
		for step = 1; ; step += stride {
			struck := false
			n.live("swept", phase, func(attempt func(context.Context) error) { struck = disturb(step, attempt) })
			if !struck {
				break
			}
			strikes++
		}
		if strikes == 0 {
			n.t.Fatalf("no fault struck in %s", phase)
		}
		n.t.Logf("%s: disturbed %d steps", phase, strikes)
	}
	n.Restart() // so that the kernel knows no generation
	n.until(func() error {
		if left, _ := filepath.Glob(n.CacheDir + "/gen/*"); !slices.Equal(left, others) {
			return fmt.Errorf("the folders %q are left, want %q", left, others)
		}
		return nil
	})
}

func TestCrashAtSeveralSteps(t *testing.T) {
	t.Parallel()
	sweepWrites(t, shortOr(17, 11))
}

func sweepWrites(t *testing.T, stride int) {
	for action, engine := range map[string]string{"fail": "auto", "full": "threads", "kill": "auto"} {
		t.Run(action, func(t *testing.T) {
			t.Parallel()
			stride := stride
			if action == "full" { // it takes the paths of "fail" at most steps
				stride += 2
			}
			trigger := newTrigger(t)
			n := newRootNode(t, harness.Options{Config: fmt.Sprintf("warm = false\nengine = %q\n", engine), Env: trigger.env()})
			n.Start()
			n.sweep(lifePhases, stride, func(step int, attempt func(context.Context) error) bool {
				pid := n.ServingPID()
				n.must(trigger.arm(action, step))
				err := attempt(t.Context())
				struck := trigger.disarm()
				if !struck {
					n.must(err)
				} else if action == "kill" {
					n.waitSuccessor(pid)
				} else if n.ServingPID() != pid {
					t.Fatal("a failed write ended the serving process")
				}
				return struck
			})
		})
	}
}

func TestCrashOfSeveralNASRequests(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\n")
	// The slow suite fails every one.
	n.sweep(fetchingPhases, shortOr(101, 43), n.failRequest)
	n.waitMetric(0, "stagefs_takeovers")
}

// A piece takes more than one READ, so a failure can come after part of it has arrived.
func TestCrashOfEachNASRead(t *testing.T) {
	t.Parallel()
	for _, engine := range []string{"auto", "threads"} {
		for _, client := range []testnas.Client{testnas.Uncached, testnas.NFSClient} {
			t.Run(fmt.Sprintf("%s,pageCache=%t", engine, client != testnas.Uncached), func(t *testing.T) {
				n := newRootNodeOn(t, testnas.Options{Client: client}, harness.Options{Config: plainConfig + fmt.Sprintf("engine = %q\n", engine)})
				n.Start()
				n.offer("shard", testtree.Flat{Files: 1, Size: 2<<20 + 5, Seed: 6})
				step := 1
				for ; step <= 4; step++ { // read-ahead makes many more
					struck := n.failRequestOf([]testnas.Op{testnas.Read}, step, func(ctx context.Context) error { return n.tryStage(ctx, "shard", api.StageRequest{}) })
					n.Stage("shard@v1")
					n.wantSameAsSource("shard")
					n.evict("shard@v1")
					if !struck {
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

func (n *node) failRequest(step int, attempt func(context.Context) error) (struck bool) {
	return n.failRequestOf(nil, step, attempt)
}

func (n *node) failRequestOf(ops []testnas.Op, step int, attempt func(context.Context) error) (struck bool) {
	n.nas.Reset()
	n.nas.SetFault(testnas.Fault{Errno: syscall.EIO, Ops: ops, Nth: int64(step)})
	err := attempt(n.t.Context())
	n.nas.ClearFault()
	struck = n.nas.Counts().Faulted > 0
	if !struck {
		n.must(err)
	}
	return struck
}

func (n *node) cutPower(disk *harness.Disk) {
	n.t.Helper()
	disk.PowerCut()
	n.Kill()
	if strings.Contains(n.Config, imagesOn) { // their mounts would outlive the daemon, and keep the disk
		n.must(testenv.Detach(n.Mount))
	}
	disk.Remount()
}

// sweepPowerCuts takes the way in which ready versions are served.
func sweepPowerCuts(t *testing.T, served string, stride int) {
	config := "warm = false\n"
	if served == "image" {
		needImageSupport(t)
		config += imagesOn + sealedConfig
	}
	disk, trigger := harness.NewDisk(t, 128<<20), newTrigger(t)
	n := newRootNode(t, harness.Options{Config: config, Env: trigger.env(), CacheDir: disk.Dir + "/cache"})
	n.Start()
	kept := n.ready("kept", smallFiles)
	n.sweep(lifePhases, stride, func(step int, attempt func(context.Context) error) bool {
		ctx, cancel := context.WithCancel(t.Context())
		n.must(trigger.arm("stop", step))
		done := inBackground(func() error { return attempt(ctx) })
		harness.Eventually(t, "the step or the end", func() bool { return trigger.hit() || len(done) > 0 })
		struck := trigger.disarm()
		cancel()
		if err := <-done; !struck {
			n.must(err)
		}
		n.cutPower(disk)
		n.nas.Reset()
		n.Start()
		n.wantState(api.Ready, "kept@v1")
		n.waitServed("kept", served, "")
		n.must(checkColdTree(kept, smallFiles))
		if opens := n.nas.Opens("kept"); opens > 0 {
			t.Fatalf("%d files of a ready version were fetched again", opens)
		}
		return struck
	})
}

func TestCrashOfPowerAtSeveralSteps(t *testing.T) {
	t.Parallel()
	sweepPowerCuts(t, "sealed", shortOr(100, 23))
}

func TestCrashOfPowerUnderAnImage(t *testing.T) {
	needImageSupport(t)
	disk := harness.NewDisk(t, 128<<20)
	n := newRootNode(t, harness.Options{Config: imagesOn, CacheDir: disk.Dir + "/cache"})
	n.Start()
	root := n.ready("data", smallFiles)
	n.wantImage("data")
	n.cutPower(disk)
	n.nas.Unmount()
	n.Start()
	n.waitServed("data", "image", "")
	n.must(checkColdTree(root, smallFiles))
}

// durableFiles counts the files that the debug log has called durable.
func (n *node) durableFiles() (files int) {
	n.t.Helper()
	for _, line := range regexp.MustCompile(`"fetched data is durable" generation=\d+ files=(\d+)\n`).FindAllStringSubmatch(n.Log(), -1) {
		count, err := strconv.Atoi(line[1])
		n.must(err)
		files += count
	}
	return files
}

func TestCrashOfPowerKeepsWhatWasDurable(t *testing.T) {
	t.Parallel()
	disk := harness.NewDisk(t, 128<<20)
	n := newRootNode(t, harness.Options{Config: "log_level = \"debug\"\n", CacheDir: disk.Dir + "/cache"})
	n.Start()
	root := n.offer("half", smallFiles)
	n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Read}, Prefix: "half/v1/" + smallFiles.Path(smallFiles.Files-1)})
	n.must(n.tryStage(t.Context(), "half", api.StageRequest{NoWait: true}))
	// Only one file hangs: several could take all of the run's slots before the others are copied.
	harness.Eventually(t, "all other files to be local", func() bool { return n.Status("half@v1").LocalFiles == int64(smallFiles.Files-1) })
	harness.Eventually(t, "them to be durable", func() bool { return n.durableFiles() == smallFiles.Files-1 })
	n.cutPower(disk)
	n.nas.ClearFault()
	n.nas.Reset()
	n.Start()
	n.WaitState("half@v1", api.Ready) // with nobody asking again
	const probes = 64                 // the few bytes that tell whether io_uring suits this source
	if read, want := n.nas.Counts().BytesRead, smallFiles.Size; read < want || read > want+probes {
		t.Errorf("resuming read %d bytes from the NAS, want the %d that were missing", read, want)
	}

	n.cutPower(disk)
	n.nas.Unmount()
	n.Start()
	n.wantState(api.Ready, "half@v1")
	n.must(checkColdTree(root, smallFiles))
}

// Opening badger is the one part of a start that grows with the cache.
func TestCrashRecoveryDoesNotWaitForTheIndex(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "")
	root := n.ready("data", smallFiles)
	n.Stop()
	// A lease holds up whoever else opens the file.
	held := n.open(n.CacheDir + "/index/MANIFEST")
	_, err := unix.FcntlInt(held.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	n.must(err)

	n.Start()
	n.wantHTTP("/readyz", http.StatusOK)
	n.wantServed("data", "sealed")
	n.Stage("data@v1")
	read := inBackground(func() error { return smallFiles.CheckAll(root) })
	readEarly := len(read) > 0
	// The kernel takes a lease away after 45 s, and giving it up then fails.
	_, err = unix.FcntlInt(held.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	if err != nil || readEarly {
		t.Errorf("the index was opened before all that: %v", err)
	}
	n.must(n.await("the reader", read))
}

func TestCrashLosesNoRequest(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\n")
	refreshed := n.ready("refreshed", smallFiles)
	n.must(os.WriteFile(n.source("refreshed", "added"), []byte("added"), 0o644))
	n.offer("split", smallFiles)
	n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Read}})
	n.Stage("refreshed@v1", "--refresh", "--no-wait")
	n.Stage("split@v1", "--include", "/"+smallFiles.DirName(1), "--no-wait")
	n.waitSuccessor(n.whileUnserved(n.nas.ClearFault))
	harness.Eventually(t, "the refresh to end", func() bool {
		data, _ := os.ReadFile(refreshed + "/added")
		return string(data) == "added"
	})
	n.wantState(api.Ready, "refreshed@v1")
	harness.Eventually(t, "the split to be local", func() bool {
		s := n.Status("split@v1")
		return s.State == api.Partial && s.LocalFiles == int64(smallFiles.PerDir)
	})
}
