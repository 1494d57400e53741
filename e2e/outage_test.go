package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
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

func eachOutage(t *testing.T, test func(t *testing.T, begin, end func(*testnas.NAS))) {
	fault := func(f testnas.Fault) func(*testnas.NAS) { return func(n *testnas.NAS) { n.SetFault(f) } }
	for name, ends := range map[string][2]func(*testnas.NAS){
		"hung":      {fault(testnas.Fault{Hang: true}), (*testnas.NAS).ClearFault},
		"failing":   {fault(testnas.Fault{Errno: syscall.EIO}), (*testnas.NAS).ClearFault},
		"unmounted": {(*testnas.NAS).Unmount, (*testnas.NAS).Remount},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, ends[0], ends[1])
		})
	}
}

func TestOutageOfAnotherSourceDoesNotTroubleAListing(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, "")
	n.write("sets/set/v1/file", "data")
	n.nas.SetFault(testnas.Fault{Hang: true, Prefix: "flat"})
	defer n.nas.ClearFault()
	if r := n.Run("ls", "set", "--json"); n.listedRefs(r) != "set@v1" || r.Stderr != "" || strings.Contains(r.Stdout, "warnings") {
		t.Errorf("want the version, and no word of the other source: %v", r)
	}
}

func TestOutageHoldsUpOnlyMisses(t *testing.T) {
	t.Parallel()
	eachOutage(t, func(t *testing.T, begin, end func(*testnas.NAS)) {
		other := testenv.TempDir(t)
		n := newRootNode(t, harness.Options{Config: "warm = false\n", Roots: []string{other}})
		n.must(smallFiles.Write(filepath.Join(other, "data")))
		n.Start()
		small, large, cold := n.ready("small", smallFiles), n.ready("large", largeFiles), n.offer("cold", smallFiles)
		file := n.open(filepath.Join(cold, smallFiles.Path(0)))
		n.offer("slow", testtree.Flat{Files: 100, Size: 40_000}) // which would take 40 s at the limit
		n.OK("limit", "--bwlimit", "100KB/s")
		staging := inBackground(func() error { return n.tryStage(t.Context(), "slow", api.StageRequest{}) })
		harness.Eventually(t, "staging to begin", func() bool { return n.Status("slow@v1").LocalFiles > 0 })

		begin(n.nas)
		n.OK("limit", "--bwlimit", "off")
		waiters := map[string]<-chan error{
			"staging":  staging,
			"a read":   inBackground(func() error { return checkColdFile(file, smallFiles, 0) }),
			"an open":  inBackground(func() error { return checkColdPath(cold, smallFiles, 1) }),
			"a lookup": inBackground(func() error { return checkColdPath(cold, smallFiles, 20) }),
		}
		n.must(n.await("a ready version", inBackground(func() error {
			return errors.Join(checkColdTree(small, smallFiles), checkColdTree(large, largeFiles))
		})))
		n.wantState(api.Ready, "small@v1")
		n.OK("status")
		n.Stage("large@v1")
		n.wantHTTP("/metrics", http.StatusOK)
		n.wantHTTP("/readyz", http.StatusOK)
		harness.Eventually(t, "/healthz to pass", func() bool { // it rightly fails while the disk is slow to sync
			status, _, err := n.Get("/healthz")
			n.must(err)
			return status == http.StatusOK
		})
		n.must(checkColdTree(n.Stage(filepath.Join(other, "data")), smallFiles))
		time.Sleep(200 * time.Millisecond)
		for what, done := range waiters {
			if len(done) > 0 {
				t.Fatalf("%s did not wait for the NAS: %v", what, <-done)
			}
		}

		end(n.nas)
		for what, done := range waiters {
			n.must(n.await(what, done))
		}
		n.wantState(api.Ready, "slow@v1")
		n.wantSameAsSource("slow")
		n.wantSameAsSource("cold")

		// Neither stopping nor starting needs the NAS, even with a request waiting for it.
		unread := n.offer("unread", smallFiles)
		begin(n.nas)
		stranded := inBackground(func() error { return checkColdPath(unread, smallFiles, 0) })
		time.Sleep(100 * time.Millisecond)
		n.Stop()
		if err := n.await("a reader of a stopped daemon", stranded); err == nil {
			t.Error("a file that was never fetched was read")
		}
		n.Start()
		n.must(checkColdTree(small, smallFiles))
		n.Stop()
	})
}

func TestOutageBeyondTheMissTimeout(t *testing.T) {
	t.Parallel()
	eachOutage(t, func(t *testing.T, begin, end func(*testnas.NAS)) {
		n := startRootNode(t, "warm = false\n")
		kept, cold, unseen := n.ready("kept", smallFiles), n.offer("cold", smallFiles), n.offer("unseen", smallFiles)
		file := n.open(filepath.Join(cold, smallFiles.Path(0)))

		// The timeout is short only for the outage, since on a busy machine a NAS that works can take as long.
		patient := n.Config
		reloadAndWait(t, n.Daemon, patient+"miss_timeout = \"1s\"\n")
		begin(n.nas)
		misses := map[string]<-chan error{
			"a read":             inBackground(func() error { return checkColdFile(file, smallFiles, 0) }),
			"an open":            inBackground(func() error { return checkColdPath(cold, smallFiles, 1) }),
			"a lookup":           inBackground(func() error { return checkColdPath(cold, smallFiles, 20) }),
			"an unknown dataset": inBackground(func() error { return checkColdPath(unseen, smallFiles, 0) }),
			"a listing":          inBackground(func() error { _, err := os.ReadDir(filepath.Join(cold, smallFiles.DirName(1))); return err }),
		}
		refresh := inBackground(func() error { return n.tryStage(t.Context(), "kept", api.StageRequest{Refresh: true}) })
		n.Run("stage", "unseen@v1").Want(t, 8)
		for what, done := range misses {
			if err := n.await(what, done); !errors.Is(err, syscall.EIO) {
				t.Errorf("%s got %v, want EIO", what, err)
			}
		}
		if err := n.await("a refresh", refresh); err == nil {
			t.Error("a refresh succeeded without the NAS")
		}
		n.wantState(api.Ready, "kept@v1")
		n.must(checkColdTree(kept, smallFiles))

		// Nothing was taken for deleted.
		end(n.nas)
		reloadAndWait(t, n.Daemon, patient)
		n.until(func() error { return checkColdFile(file, smallFiles, 0) })
		for _, dataset := range []string{"kept", "cold", "unseen"} {
			n.wantSameAsSource(dataset)
		}
		n.waitMetric(1, "stagefs_source_up")
	})
}

func TestOutageLeavesReadersKillable(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, plainConfig)
	for _, op := range []testnas.Op{testnas.Lookup, testnas.Open, testnas.Read} {
		for _, flag := range []string{"fullblock", "direct"} {
			for _, warned := range []bool{false, true} {
				dataset := fmt.Sprintf("%s-%s-%t", op, flag, warned)
				t.Log(dataset)
				root := n.offer(dataset, smallFiles)
				n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{op}, Prefix: dataset})
				pid, exited := n.spawn(harness.Command{Program: "dd", Args: []string{"if=" + filepath.Join(root, smallFiles.Path(0)), "of=/dev/null", "bs=64k", "iflag=" + flag}})
				n.waitHung()
				if warned { // dd catches it, and the kernel sends its only INTERRUPT
					n.must(syscall.Kill(pid, syscall.SIGUSR1))
					time.Sleep(60 * time.Millisecond)
				}
				if len(exited) > 0 {
					t.Fatalf("the reader ended early: %v", <-exited)
				}
				n.must(syscall.Kill(pid, syscall.SIGKILL))
				_ = n.await("a killed reader", exited)
				n.nas.ClearFault()
				n.must(checkColdPath(root, smallFiles, 0))
				harness.Eventually(t, "the NAS to answer", func() bool { return n.nas.Counts().Hung == 0 })
			}
		}
	}
	n.waitMetric(0, "stagefs_open_handles")
}

func TestOutageWithSignalsFailsNoRead(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, plainConfig)
	for _, op := range []testnas.Op{testnas.Lookup, testnas.Open, testnas.Read} {
		root := n.offer(string(op), smallFiles)
		n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{op}})
		// The reader that starts the fetch is killed, and one that shares it is signalled.
		pid, exited := n.spawn(harness.Command{Program: "cat", Args: []string{filepath.Join(root, smallFiles.Path(0))}})
		n.waitHung()
		thread := make(chan int)
		survivor := inBackground(func() error {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			thread <- unix.Gettid()
			return checkColdPath(root, smallFiles, 0)
		})
		tid := <-thread
		for i := range 6 {
			time.Sleep(30 * time.Millisecond)
			n.must(unix.Tgkill(os.Getpid(), tid, syscall.SIGURG))
			if i == 2 {
				n.must(syscall.Kill(pid, syscall.SIGKILL))
				_ = n.await("a killed reader", exited)
			}
		}
		n.nas.ClearFault()
		n.must(n.await("the signalled reader", survivor))
	}
}
