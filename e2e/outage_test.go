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
	s := startShelf(t, "")
	s.write("sets/set/v1/file", "data")
	s.nas.SetFault(testnas.Fault{Hang: true, Prefix: "flat"})
	defer s.nas.ClearFault()
	if r := s.Run("ls", "set", "--json"); s.listedRefs(r) != "set@v1" || r.Stderr != "" || strings.Contains(r.Stdout, "warnings") {
		t.Errorf("want the version, and no word of the other source: %v", r)
	}
}

func TestOutageHoldsUpOnlyMisses(t *testing.T) {
	t.Parallel()
	eachOutage(t, func(t *testing.T, begin, end func(*testnas.NAS)) {
		other := testenv.TempDir(t)
		d := newDrill(t, harness.Options{Config: "warm = false\n", Roots: []string{other}})
		d.must(drillSmall.Write(filepath.Join(other, "data")))
		d.Start()
		small, large, cold := d.ready("small", drillSmall), d.ready("large", drillLarge), d.offer("cold", drillSmall)
		file := d.open(filepath.Join(cold, drillSmall.Path(0)))
		d.offer("slow", drillSmall)
		d.OK("limit", "--bwlimit", "100KB/s")
		staging := drillGo(func() error { return d.stage(t.Context(), "slow", api.StageRequest{}) })
		harness.Eventually(t, "staging to begin", func() bool { return d.Status("slow@v1").LocalFiles > 0 })

		begin(d.nas)
		d.OK("limit", "--bwlimit", "off")
		waiters := map[string]<-chan error{
			"staging":  staging,
			"a read":   drillGo(func() error { return checkColdFile(file, drillSmall, 0) }),
			"an open":  drillGo(func() error { return checkColdPath(cold, drillSmall, 1) }),
			"a lookup": drillGo(func() error { return checkColdPath(cold, drillSmall, 20) }),
		}
		d.must(d.await("a ready version", drillGo(func() error {
			return errors.Join(checkColdTree(small, drillSmall), checkColdTree(large, drillLarge))
		})))
		d.wantState("small", api.Ready)
		d.OK("status")
		d.Stage("large@v1")
		for _, path := range []string{"/metrics", "/healthz", "/readyz"} {
			d.wantHTTP(path, http.StatusOK)
		}
		d.must(checkColdTree(d.Stage(filepath.Join(other, "data")), drillSmall))
		time.Sleep(200 * time.Millisecond)
		for what, done := range waiters {
			if len(done) > 0 {
				t.Fatalf("%s did not wait for the NAS: %v", what, <-done)
			}
		}

		end(d.nas)
		for what, done := range waiters {
			d.must(d.await(what, done))
		}
		d.wantState("slow", api.Ready)
		d.wantSameAsOrigin("slow")
		d.wantSameAsOrigin("cold")

		// Neither stopping nor starting needs the NAS, even with a request waiting for it.
		unread := d.offer("unread", drillSmall)
		begin(d.nas)
		stranded := drillGo(func() error { return checkColdPath(unread, drillSmall, 0) })
		time.Sleep(100 * time.Millisecond)
		d.Stop()
		if err := d.await("a reader of a stopped daemon", stranded); err == nil {
			t.Error("a file that was never fetched was read")
		}
		d.Start()
		d.must(checkColdTree(small, drillSmall))
		d.Stop()
	})
}

func TestOutageBeyondTheMissTimeout(t *testing.T) {
	t.Parallel()
	eachOutage(t, func(t *testing.T, begin, end func(*testnas.NAS)) {
		d := startDrill(t, "warm = false\nmiss_timeout = \"1s\"\n")
		kept, cold, unseen := d.ready("kept", drillSmall), d.offer("cold", drillSmall), d.offer("unseen", drillSmall)
		file := d.open(filepath.Join(cold, drillSmall.Path(0)))

		begin(d.nas)
		misses := map[string]<-chan error{
			"a read":             drillGo(func() error { return checkColdFile(file, drillSmall, 0) }),
			"an open":            drillGo(func() error { return checkColdPath(cold, drillSmall, 1) }),
			"a lookup":           drillGo(func() error { return checkColdPath(cold, drillSmall, 20) }),
			"an unknown dataset": drillGo(func() error { return checkColdPath(unseen, drillSmall, 0) }),
			"a listing":          drillGo(func() error { _, err := os.ReadDir(filepath.Join(cold, drillSmall.DirName(1))); return err }),
		}
		refresh := drillGo(func() error { return d.stage(t.Context(), "kept", api.StageRequest{Refresh: true}) })
		d.Run("stage", "unseen@v1").Want(t, 8)
		for what, done := range misses {
			if err := d.await(what, done); !errors.Is(err, syscall.EIO) {
				t.Errorf("%s got %v, want EIO", what, err)
			}
		}
		if err := d.await("a refresh", refresh); err == nil {
			t.Error("a refresh succeeded without the NAS")
		}
		d.wantState("kept", api.Ready)
		d.must(checkColdTree(kept, drillSmall))

		// Nothing was taken for deleted.
		end(d.nas)
		d.until(func() error { return checkColdFile(file, drillSmall, 0) })
		for _, dataset := range []string{"kept", "cold", "unseen"} {
			d.wantSameAsOrigin(dataset)
		}
		d.waitMetric(1, "stagefs_source_up")
	})
}

func TestOutageLeavesReadersKillable(t *testing.T) {
	t.Parallel()
	d := startDrill(t, drillPlain)
	for _, op := range []testnas.Op{testnas.Lookup, testnas.Open, testnas.Read} {
		for _, flag := range []string{"fullblock", "direct"} {
			for _, warned := range []bool{false, true} {
				dataset := fmt.Sprintf("%s-%s-%t", op, flag, warned)
				t.Log(dataset)
				root := d.offer(dataset, drillSmall)
				d.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{op}, Prefix: dataset})
				pid, exited := d.spawn(harness.Command{Program: "dd", Args: []string{"if=" + filepath.Join(root, drillSmall.Path(0)), "of=/dev/null", "bs=64k", "iflag=" + flag}})
				d.waitHung()
				if warned { // dd catches it, and the kernel sends its only INTERRUPT
					d.must(syscall.Kill(pid, syscall.SIGUSR1))
					time.Sleep(60 * time.Millisecond)
				}
				if len(exited) > 0 {
					t.Fatalf("the reader ended early: %v", <-exited)
				}
				d.must(syscall.Kill(pid, syscall.SIGKILL))
				_ = d.await("a killed reader", exited)
				d.nas.ClearFault()
				d.must(checkColdPath(root, drillSmall, 0))
				harness.Eventually(t, "the NAS to answer", func() bool { return d.nas.Counts().Hung == 0 })
			}
		}
	}
	d.waitMetric(0, "stagefs_open_handles")
}

func TestOutageWithSignalsFailsNoRead(t *testing.T) {
	t.Parallel()
	d := startDrill(t, drillPlain)
	for _, op := range []testnas.Op{testnas.Lookup, testnas.Open, testnas.Read} {
		root := d.offer(string(op), drillSmall)
		d.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{op}})
		// The reader that starts the fetch is killed, and one that shares it is signalled.
		pid, exited := d.spawn(harness.Command{Program: "cat", Args: []string{filepath.Join(root, drillSmall.Path(0))}})
		d.waitHung()
		thread := make(chan int)
		survivor := drillGo(func() error {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			thread <- unix.Gettid()
			return checkColdPath(root, drillSmall, 0)
		})
		tid := <-thread
		for i := range 6 {
			time.Sleep(30 * time.Millisecond)
			if d.must(unix.Tgkill(os.Getpid(), tid, syscall.SIGURG)); i == 2 {
				d.must(syscall.Kill(pid, syscall.SIGKILL))
				_ = d.await("a killed reader", exited)
			}
		}
		d.nas.ClearFault()
		d.must(d.await("the signalled reader", survivor))
	}
}
