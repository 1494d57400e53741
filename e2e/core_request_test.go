package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
)

func isSlow(path string, _ int64) bool { return strings.HasSuffix(path, "slow") }

func TestReleasedLeaseStaysReleased(t *testing.T) {
	t.Parallel()
	t.Run("its refresh goes on", func(t *testing.T) {
		t.Parallel()
		n := startNode(t, unsealedConfig)
		n.write("sets/set/v1/file", "old")
		n.Stage("set@v1")
		n.write("sets/set/v1/slow", "holds up the refresh")
		reached, release := n.holdReads(isSlow)
		n.Run("stage", "set@v1", "--refresh", "--lease", "job", "--timeout", "1s").Want(t, 5)
		harness.Eventually(t, "the refresh to reach the NAS", reached)
		harness.Eventually(t, "the lease", func() bool { return len(n.Status("set@v1").Leases) == 1 })
		n.OK("release", "job")
		release()
		time.Sleep(2 * severalSweeps)
		wantSame(t, "leases", len(n.Status("set@v1").Leases), 0)
	})
	t.Run("its request is overtaken", func(t *testing.T) {
		t.Parallel()
		n := startNode(t, unsealedConfig)
		n.write("sets/set/v1/slow", "holds up the request")
		n.write("sets/set/v2/file", "second")
		n.symlink("v1", "sets/set/stable")
		reached, release := n.holdReads(isSlow)
		n.Stage("set@stable", "--no-wait", "--lease", "job")
		harness.Eventually(t, "staging to reach the NAS", reached)
		n.OK("release", "job")
		n.must(os.Remove(n.nas.BackingPath("sets/set/stable")))
		n.symlink("v2", "sets/set/stable")
		n.Stage("set@stable")
		release()
		time.Sleep(2 * severalSweeps)
		wantSame(t, "leases", len(n.Status("set@stable").Leases), 0)
	})
}

// startTwoRefreshes has two jobs refresh set@v1, each under its own lease.
func (n *node) startTwoRefreshes() (wantBothToSucceed func()) {
	var jobs errgroup.Group
	results := make([]harness.Result, 2)
	for i, lease := range []string{"one", "two"} {
		jobs.Go(func() (err error) {
			results[i], err = n.Command("stage", "set@v1", "--refresh", "--lease", lease).Run()
			return err
		})
	}
	return func() {
		n.t.Helper()
		n.must(jobs.Wait())
		for _, result := range results {
			result.Want(n.t, 0)
		}
	}
}

func TestRefreshesOfTwoJobsSurviveAnUpgrade(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/set/v1/file", "old")
	path := n.Stage("set@v1")
	n.write("sets/set/v1/file", "newer")
	n.write("sets/set/v1/slow", "holds up the refresh")
	reached, release := n.holdReads(isSlow)
	wantBothToSucceed := n.startTwoRefreshes()
	harness.Eventually(t, "the refresh to reach the NAS", reached)
	harness.Eventually(t, "the second job to join it", func() bool {
		return len(harness.JSON[api.JobList](t, n.Run("job", "--list", "--json").Want(t, 0)).Jobs) == 2
	})
	time.AfterFunc(severalSweeps, release)
	n.Replace(syscall.SIGUSR2)
	wantBothToSucceed()
	n.wantFile(path+"/file", "newer")
}

func TestRefreshThatAsksAgainLateGetsWhatItWaitedFor(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/set/v1/file", "old")
	n.Stage("set@v1")
	n.write("sets/set/v1/slow", "holds up the refresh")
	reached, release := n.holdReads(isSlow)
	late, exited := n.spawn(n.Command("stage", "set@v1", "--refresh", "--lease", "late"))
	harness.Eventually(t, "the refresh to reach the NAS", reached)
	n.must(syscall.Kill(late, syscall.SIGSTOP))
	n.Replace(syscall.SIGKILL)
	release()
	n.Stage("set@v1", "--refresh", "--lease", "prompt")
	n.must(syscall.Kill(late, syscall.SIGCONT), n.await("the late stage", exited))
	wantSame(t, "leases", len(n.Status("set@v1").Leases), 2)
}

// leaseASplitAndChangeTheSource leaves set@v1 with train/ leased, and a source that has changed in and beside that.
func (n *node) leaseASplitAndChangeTheSource() {
	n.t.Helper()
	n.write("sets/set/v1/train/file", "old")
	n.write("sets/set/v1/val/file", "old")
	n.Stage("set@v1", "--include", "train", "--lease", "first")
	n.write("sets/set/v1/train/file", "newer")
	n.write("sets/set/v1/val/file", "newer")
	n.write("sets/set/v1/test/file", "added")
}

func TestSplitThatALeaseKeepsOutIsNoSuccess(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.leaseASplitAndChangeTheSource()
	if result := n.Run("stage", "set@v1", "--include", "test", "--lease", "second"); result.Code == 0 {
		n.wantFile(n.Path("set", "v1", "test", "file"), "added")
	}
}

func TestEveryJobIsToldOfAMixedVersion(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.leaseASplitAndChangeTheSource()
	for _, lease := range []string{"second", "third"} {
		result := n.Run("stage", "set@v1", "--lease", lease)
		if result.Code == 0 && !strings.Contains(result.Stderr, "parts of this copy are older") {
			t.Errorf("the %s job got train/ of before and val/ of after a change, without a word: %v", lease, result)
		}
	}
}

func TestDiffOfALeasedPathComparesWhatItServes(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/set/v1/file", "first")
	n.write("sets/set/v2/file", "the second")
	n.symlink("v1", "sets/set/stable")
	path := n.Stage("set@stable", "--lease", "job")
	n.must(os.Remove(n.nas.BackingPath("sets/set/stable")))
	n.symlink("v2", "sets/set/stable")
	n.wantFile(n.Stage("set@stable")+"/file", "first")
	n.Run("diff", "--exit-code", path, "set@v2").Want(t, 9)
}

func TestWrongExpectationLeavesASplitAsItWas(t *testing.T) {
	t.Parallel()
	for name, args := range map[string][]string{
		"digest":      {"stage", "set@v1", "--expect", strings.Repeat("0", 64)},
		"fingerprint": {"stage", "set@v1@fp-" + strings.Repeat("0", 20)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startNode(t, unsealedConfig)
			n.write("sets/set/v1/train/file", "old")
			n.write("sets/set/v1/val/file", "old")
			path := n.Stage("set@v1", "--include", "train")
			n.write("sets/set/v1/train/file", "newer")
			n.Run(args...).Want(t, 9)
			n.wantState(api.Partial, "set@v1")
			n.wantFile(path+"/train/file", "old")
		})
	}
}

func TestStageOfAMissingPathBehindALinkFails(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/set/v1/dir/file", "content")
	n.symlink("dir", "sets/set/v1/link")
	n.Run("stage", filepath.Join(n.Path("set", "v1"), "link", "missing")).Want(t, 3)
}

func TestJobsWithSplitsOutlastAChangeElsewhereInTheVersion(t *testing.T) {
	t.Parallel()
	for name, split := range map[string]string{"already local": "train", "untouched": "test"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startNode(t, unsealedConfig)
			for _, dir := range []string{"train", "val", "test"} {
				n.write("sets/set/v1/"+dir+"/file", dir)
			}
			n.Stage("set@v1", "--include", "train", "--include", "val", "--lease", "first")
			n.write("sets/set/v1/NOTES", "added")
			n.wantFile(n.Stage("set@v1", "--include", split, "--lease", "second")+"/"+split+"/file", split)
		})
	}
}

func TestHolderRefreshesAllOfItsSplitsTogether(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	for _, dir := range []string{"train", "val", "test"} {
		n.write("sets/set/v1/"+dir+"/file", "old")
	}
	n.Stage("set@v1", "--include", "train", "--lease", "job")
	n.Stage("set@v1", "--include", "val", "--lease", "job")
	n.write("sets/set/v1/train/file", "newer")
	path := n.Stage("set@v1", "--refresh", "--include", "train", "--include", "val", "--lease", "job")
	n.wantFile(path+"/train/file", "newer")
}

func TestFirstRefreshesOfTwoJobsSurviveAnUpgrade(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/set/v1/slow", "holds up the staging")
	reached, release := n.holdReads(isSlow)
	wantBothToSucceed := n.startTwoRefreshes()
	harness.Eventually(t, "staging to reach the NAS", reached)
	harness.Eventually(t, "both leases", func() bool { return len(n.Status("set@v1").Leases) == 2 })
	time.AfterFunc(2*severalSweeps, release)
	n.Replace(syscall.SIGUSR2)
	wantBothToSucceed()
}

func TestSplitOfUnversionedDataThatItsOwnLeaseKeepsOutIsNoSuccess(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, unsealedConfig)
	n.write("flat/set/train/file", "old")
	n.write("flat/set/val/file", "old")
	n.Stage("set", "--include", "train", "--lease", "job")
	n.write("flat/set/test/file", "added")
	if result := n.Run("stage", "set", "--include", "test", "--lease", "job"); result.Code == 0 {
		n.wantFile(strings.TrimSpace(result.Stdout)+"/test/file", "added")
	}
}

func TestSplitThatTheLeaseOfAPartialVersionKeepsOutIsNoSuccess(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig, "--capacity", "32MiB")
	n.fill("sets/set/v1/train", 12, 4<<20)
	n.Stage("set@v1", "--partial", "--lease", "first")
	n.write("sets/set/v1/test/file", "added")
	if result := n.Run("stage", "set@v1", "--include", "test", "--lease", "second"); result.Code == 0 {
		n.wantFile(n.Path("set", "v1", "test", "file"), "added")
	}
}

func TestSplitThatACompletedMixedVersionLacksIsNoSuccess(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.leaseASplitAndChangeTheSource()
	n.Stage("set@v1", "--lease", "second")
	if result := n.Run("stage", "set@v1", "--include", "test", "--lease", "third"); result.Code == 0 {
		n.wantFile(n.Path("set", "v1", "test", "file"), "added")
	}
}

func TestEndedLeaseRefusesNoSplit(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.leaseASplitAndChangeTheSource()
	n.Stage("set@v1", "--include", "train", "--lease", "first")
	n.OK("release", "first")
	n.Run("stage", "set@v1", "--include", "absent").Want(t, 3, "no file matches") // and not 4, as under the lease
}

func TestSplitThatIsBroughtUpToDateIsNotCalledOlder(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.leaseASplitAndChangeTheSource()
	n.Stage("set@v1", "--include", "train", "--lease", "first")
	n.OK("release", "first")
	result := n.Run("stage", "set@v1", "--include", "train")
	result.Want(t, 0)
	n.wantFile(n.Path("set", "v1", "train", "file"), "newer")
	if strings.Contains(result.Stderr, "parts of this copy are older") {
		t.Errorf("a copy that is up to date is called older: %v", result)
	}
}

func TestRefusedSplitKeepsTheLeaseThatItsJobAlreadyHad(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/set/v1/train/file", "old")
	n.write("sets/set/v1/val/file", "old")
	path := n.Stage("set@v1", "--include", "test", "--lease", "job", "--no-wait")
	harness.Eventually(t, "status to say that nothing matches", func() bool {
		split := n.status("set").Splits[0]
		return split.State == api.SplitIncomplete && strings.Contains(string(split.Error), "no file matches")
	})
	n.wantFile(path+"/train/file", "old")
	n.write("sets/set/v1/train/file", "newer")
	n.write("sets/set/v1/test/file", "added")
	n.Run("stage", "set@v1", "--include", "test", "--lease", "job").Want(t, 4)
	n.Run("stage", "set@v1", "--refresh").Want(t, 4)
	n.wantFile(path+"/train/file", "old")
}

func TestCopyThatHasFollowedARemovedDirectoryIsNotCalledOlder(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/set/v1/train/kept/file", "old")
	n.write("sets/set/v1/train/gone/file", "old")
	n.write("sets/set/v1/val/file", "old")
	n.Stage("set@v1", "--include", "train", "--lease", "first")
	n.must(os.RemoveAll(n.nas.BackingPath("sets/set/v1/train/gone")))
	n.Stage("set@v1", "--include", "train", "--lease", "first")
	n.OK("release", "first")
	result := n.Run("stage", "set@v1")
	result.Want(t, 0)
	if strings.Contains(result.Stderr, "parts of this copy are older") {
		t.Errorf("a copy that is up to date is called older: %v", result)
	}
}
