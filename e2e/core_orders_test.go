package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

const quarterLeased = "[users]\nmax_leased = \"25%\"\n"

// wantNothingToResume checks the stored records, since a sweep or a restart would evict for an order that is still in one.
func (n *node) wantNothingToResume() {
	n.t.Helper()
	if datasets := n.ordersOnRecord(); len(datasets) > 0 {
		n.t.Errorf("the orders for %q would be resumed", datasets)
	}
}

func (n *node) awaitNothingToResume() {
	n.t.Helper()
	harness.Eventually(n.t, "all orders to end", func() bool { return len(n.ordersOnRecord()) == 0 })
}

func (n *node) ordersOnRecord() []string { return ordersIn(n.t, n.CacheDir) }

func ordersIn(t testing.TB, cacheDir string) (datasets []string) {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(cacheDir, "gen/*/record.json"))
	succeed(t, err)
	if len(paths) == 0 {
		t.Fatal("found no record")
	}
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if os.IsNotExist(err) {
			continue
		}
		var record struct {
			Dataset  string
			Wanted   bool
			Requests []json.RawMessage
		}
		succeed(t, err, json.Unmarshal(data, &record))
		if record.Wanted || len(record.Requests) > 0 {
			datasets = append(datasets, record.Dataset)
		}
	}
	return datasets
}

// startWithSlowVersion has residents that leave a fifth of the room, and slow@v1, whose share of the room cannot be listed until the fault is cleared.
func startWithSlowVersion(t *testing.T, config string, percent int64) (n *node, residents []string) {
	testenv.NeedRoot(t)
	t.Parallel()
	n = startCrampedNode(t, config)
	residents = n.settleResidents(20)
	n.fillShare(percent, "slow/v1/last")
	n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Readdir}, Prefix: "sets/slow/v1/last"})
	t.Cleanup(n.nas.ClearFault)
	return n, residents
}

// stageInBackground returns a function that waits for the command's result.
func (n *node) stageInBackground(user harness.User, args ...string) (result func() harness.Result) {
	command := n.Command(append([]string{"stage"}, args...)...)
	command.User = &user
	var r harness.Result
	done := inBackground(func() (err error) {
		r, err = command.Run()
		return err
	})
	return func() harness.Result {
		n.t.Helper()
		n.must(n.await("the stage", done))
		return r
	}
}

// leaseEnd returns when a version's only lease expires, or the zero time.
func (n *node) leaseEnd(ref string) time.Time {
	if leases := n.Status(ref).Leases; len(leases) > 0 {
		return leases[0].Expires
	}
	return time.Time{}
}

func TestRequestRefusedAfterARestartEvictsNothing(t *testing.T) {
	n, residents := startWithSlowVersion(t, quarterLeased, 50)
	result := n.stageInBackground(labOwner, "slow@v1", "--lease", "job")
	n.waitHung()
	first := n.leaseEnd("slow@v1")
	n.Replace(syscall.SIGKILL)
	harness.Eventually(t, "the client to ask again", func() bool { return n.leaseEnd("slow@v1").After(first) })
	n.nas.ClearFault()

	result().Want(t, 4, "max_leased")
	n.wantNothingToResume()
	n.wantStates(api.Ready, residents...)
	wantSame(t, "leases", n.Info().Leases, 0)
}

func TestCancelledRequestEvictsNothingForItsOtherVersions(t *testing.T) {
	n, residents := startWithSlowVersion(t, "", 50)
	n.write("sets/slow/v2/last/file", "small")
	n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Readdir}, Prefix: "sets/slow"})
	result := n.stageInBackground(labOwner, "slow@v1", "slow@v2")
	harness.Eventually(t, "both to be staged", func() bool { return strings.Count(n.Log(), "why=\"staged by user") >= len(residents)+2 })
	cancelled := inBackground(func() error {
		_, err := n.Command("cancel", "slow@v2").Run()
		return err
	})
	result().Want(t, 1, "cancelled")
	n.wantNothingToResume()
	n.nas.ClearFault()
	n.must(n.await("the cancel", cancelled))
	n.wantStates(api.Ready, residents...)
}

// queueThreeSplits has a request for each of a, b and c of queue@v1 in progress. The first cannot end before release is called.
func (n *node) queueThreeSplits() (release func()) {
	for _, dir := range []string{"a", "b", "c", "rest"} {
		n.must(smallFiles.Write(n.source("queue", dir)))
	}
	reached, release := n.holdReads(func(string, int64) bool { return true })
	for _, dir := range []string{"a", "b", "c"} {
		n.Stage("queue@v1", "--include", dir, "--lease", dir, "--no-wait")
	}
	harness.Eventually(n.t, "a read", reached)
	return release
}

func (n *node) completeSplits(ref string) (count int) {
	for _, split := range n.Status(ref).Splits {
		if split.State == api.SplitComplete {
			count++
		}
	}
	return count
}

func TestRestartResumesSplitsThatWaitedForTheirTurn(t *testing.T) {
	t.Parallel()
	n := startNode(t, "hot_files = 0\n")
	release := n.queueThreeSplits()
	n.Replace(syscall.SIGKILL)
	release()
	harness.Eventually(t, "all three splits", func() bool { return n.completeSplits("queue@v1") == 3 })
	wantSame(t, "local bytes", n.Status("queue@v1").LocalBytes, 3*smallFiles.Bytes())
}

func TestCancelEndsSplitsThatWaitForTheirTurn(t *testing.T) {
	t.Parallel()
	n := startNode(t, "hot_files = 0\n")
	release := n.queueThreeSplits()
	defer time.AfterFunc(time.Second, release).Stop() // a cancel waits for the reads in flight
	n.OK("cancel", "queue@v1")
	n.wantNothingToResume()
}
