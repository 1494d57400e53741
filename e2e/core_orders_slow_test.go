//go:build slow

package e2e

import (
	"fmt"
	"io/fs"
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
	"stagefs/internal/text"
)

func TestSlowLeaseLimitOutlivesItsRequest(t *testing.T) {
	for name, c := range map[string]struct {
		config string
		leases int
	}{"over the limit": {quarterLeased, 0}, "within it": {"[users]\nmax_leased = \"60%\"\n", 1}} {
		t.Run(name, func(t *testing.T) {
			n, residents := startWithSlowVersion(t, c.config, 50)
			n.stageAs(labOwner, "slow@v1", "--no-wait", "--lease", "job")
			n.waitHung()
			n.Replace(syscall.SIGKILL)
			n.nas.ClearFault()
			if c.leases > 0 {
				n.WaitState("slow@v1", api.Ready)
			} else {
				awaitLogLine(t, n.Daemon, "a version was taken off a lease", 1)
				n.wantNothingToResume()
				n.wantStates(api.Ready, residents...)
			}
			wantSame(t, "leases", n.Info().Leases, c.leases)
		})
	}
}

func TestSlowRefusalLeavesAnothersOrder(t *testing.T) {
	n, _ := startWithSlowVersion(t, quarterLeased, 50)
	n.stageAs(labOwner, "slow@v1", "--no-wait", "--lease", "job")
	n.stageAs(labMember, "slow@v1", "--no-wait")
	n.waitHung()
	n.Replace(syscall.SIGKILL)
	n.nas.ClearFault()
	n.WaitState("slow@v1", api.Ready)
	harness.Eventually(t, "the lease to be refused", func() bool { return n.Info().Leases == 0 })
}

func TestSlowCancelLeavesTheOtherVersionsIfNobodyWaits(t *testing.T) {
	for name, listed := range map[string]bool{"being listed": false, "short of room": true} {
		t.Run(name, func(t *testing.T) {
			n, _ := startWithSlowVersion(t, "", 50)
			n.write("sets/small/v1/file", "small")
			reached, release := n.holdReads(func(path string, _ int64) bool { return strings.Contains(path, "small") })
			n.stageAs(labOwner, "slow@v1", "small@v1", "--no-wait")
			harness.Eventually(t, "a read", reached)
			if listed {
				n.nas.ClearFault()
				// A split has its turn only once the request's run has ended.
				n.Stage("slow@v1", "--exclude", "**")
			}
			cancelled := inBackground(func() error {
				_, err := n.Command("cancel", "small@v1").Run()
				return err
			})
			harness.Eventually(t, "the cancel to take effect", func() bool { return strings.Contains(n.Log(), "staging was cancelled") })
			release()
			n.nas.ClearFault()
			n.must(n.await("the cancel", cancelled))
			n.WaitState("slow@v1", api.Ready)
		})
	}
}

func TestSlowResumedLeaseIsNotBlamedForALaterOne(t *testing.T) {
	n, _ := startWithSlowVersion(t, quarterLeased, 50)
	n.write("sets/slow/v0/small", "small")
	n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Readdir}, Prefix: "sets/slow"})
	_, release := n.holdReads(func(path string, _ int64) bool { return strings.Contains(path, "small") })
	n.stageAs(labOwner, "slow@v0", "--no-wait", "--lease", "job")
	n.stageAs(labOwner, "slow@v1", "--no-wait", "--lease", "job")
	n.Replace(syscall.SIGKILL)
	n.nas.ClearFault()
	harness.Eventually(t, "the large version to be refused", func() bool { return len(n.Status("slow@v1").Leases) == 0 })
	wantSame(t, "leases of the small version", len(n.Status("slow@v0").Leases), 1)
	release()
	n.WaitState("slow@v0", api.Ready)
}

func TestSlowRefusedVersionIsNotResumedWithTheRest(t *testing.T) {
	n, residents := startWithSlowVersion(t, quarterLeased, 50)
	n.write("sets/small/v1/file", "small")
	reached, release := n.holdReads(func(path string, _ int64) bool { return strings.Contains(path, "small") })
	n.stageAs(labOwner, "small@v1", "slow@v1", "--no-wait", "--lease", "job")
	harness.Eventually(t, "a read", reached)
	n.nas.ClearFault()
	awaitLogLine(t, n.Daemon, "a version was taken off a lease", 1)
	n.awaitNothingToResume() // while the request is still in progress
	release()
	n.wantStates(api.Ready, residents...)
}

func TestSlowResumedVersionsGetTheirRoomTogether(t *testing.T) {
	n, residents := startWithSlowVersion(t, "", 60)
	n.fillShare(60, "other")
	n.stageAs(labOwner, "slow@v1", "other@v1", "--no-wait")
	n.waitHung()
	n.Replace(syscall.SIGKILL)
	n.nas.ClearFault()
	n.awaitNothingToResume()
	n.wantStates(api.Ready, residents...)
}

func TestSlowResumedVersionsStayTogetherBesideAnotherRequest(t *testing.T) {
	for _, shared := range []string{"slow", "other"} {
		t.Run("whose split of "+shared+" came first", func(t *testing.T) {
			n, residents := startWithSlowVersion(t, "", 60)
			n.fillShare(60, "other")
			n.write("sets/"+shared+"/v1/tiny", "data")
			_, release := n.holdReads(func(string, int64) bool { return true })
			n.stageAs(labMember, shared+"@v1", "--include", "tiny", "--no-wait")
			n.stageAs(labOwner, "slow@v1", "other@v1", "--no-wait", "--lease", "job")
			n.Replace(syscall.SIGKILL)
			release()
			n.nas.ClearFault()
			n.awaitNothingToResume()
			n.wantStates(api.Ready, residents...)
		})
	}
}

func TestSlowRefusedPublicationEvictsNothing(t *testing.T) {
	n, residents := startWithSlowVersion(t, "", 50)
	n.nas.ClearFault()
	n.write("closed/file", "in root's directory")
	n.write("occupied/slow/v1/file", "no publication")
	n.RunAs(labOwner, "publish", "slow@v1", "--to", n.nas.BackingPath("closed")).Want(t, 6, "cannot publish")
	n.Run("publish", "slow@v1", "--to", n.nas.BackingPath("occupied")).Want(t, 2, "no publication")
	n.wantStates(api.Ready, residents...)
}

func TestSlowLeaseLimitSparesARequestThatHasEvicted(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startCrampedNode(t, "[users]\nmax_leased = \"50%\"\n")
	n.fillShare(50, "checked")
	n.Stage("checked@v1")
	digest := n.Status("checked@v1").Digest
	n.OK("evict", "checked@v1")
	n.settleResidents(20)
	n.Stage("r1@v1", "--lease", "stays")
	reached, release := n.holdReads(func(string, int64) bool { return strings.Contains(n.Log(), "to make room for") })
	result := n.stageInBackground(labOwner, "checked@v1", "--expect", digest, "--lease", "first")
	harness.Eventually(t, "a read after the eviction", reached)
	second := n.RunAs(labOwner, "stage", "r1@v1", "--lease", "second")
	release()
	result().Want(t, 0)
	second.Want(t, 4, "max_leased")
}

func TestSlowListingOfALeasedVersionFailsNoOtherRequest(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startCrampedNode(t, "[users]\nmax_leased = \"50%\"\n")
	n.fillShare(50, "next", "wide/v1/rest")
	n.write("sets/wide/v1/split/file", "small")
	n.settleResidents(20)
	split := n.stageAs(labOwner, n.nas.Path("sets/wide/v1/split"), "--lease", "first")
	reached, release := n.holdReads(func(string, int64) bool { return strings.Contains(n.Log(), "to make room for") })
	result := n.stageInBackground(labOwner, "next@v1", "--lease", "second")
	harness.Eventually(t, "a read after the eviction", reached)
	n.must(filepath.WalkDir(filepath.Dir(split), func(_ string, _ fs.DirEntry, err error) error { return err }))
	release()
	result().Want(t, 0)
}

func TestSlowResumedPrologChecksItsFingerprint(t *testing.T) {
	for name, changes := range map[string]bool{"changed": true, "as resolved": false} {
		t.Run(name, func(t *testing.T) {
			n, residents := startWithSlowVersion(t, "", 50)
			n.nas.ClearFault()
			n.Stage("slow@v1")
			fingerprint := n.Status("slow@v1").Fingerprint
			n.OK("evict", "slow@v1")
			n.OK(append([]string{"stage"}, residents...)...)
			if changes {
				n.write("sets/slow/v1/last/added", "since it was resolved")
			}
			n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Readdir}, Prefix: "sets/slow/v1/last"})
			harness.Run(t, n.prologOf(1, labOwner, "slow@v1@fp-"+fingerprint)).Want(t, 0)
			harness.Eventually(t, "the order", func() bool { return len(n.ordersOnRecord()) > 0 })
			n.Replace(syscall.SIGKILL)
			n.nas.ClearFault()
			n.awaitNothingToResume()
			if changes {
				n.wantStates(api.Ready, residents...)
			} else {
				n.WaitState("slow@v1", api.Ready)
			}
		})
	}
}

func TestSlowInterruptedOrderOutlastsAnothersFailure(t *testing.T) {
	for name, c := range map[string]struct {
		user  harness.User
		flags []string
	}{
		"not permitted": {labStranger, nil},
		"other content": {labOwner, []string{"--expect", strings.Repeat("0", 64)}},
	} {
		t.Run(name, func(t *testing.T) {
			n, _ := startWithSlowVersion(t, "", 50)
			n.write("sets/slow/v1/last/private", "the owner's")
			private := n.nas.BackingPath("sets/slow/v1/last/private")
			n.must(os.Chown(private, int(labOwner.UID), int(labOwner.GID)), os.Chmod(private, 0o600))
			n.nas.SetFault(testnas.Fault{Errno: syscall.EIO, Ops: []testnas.Op{testnas.Readdir}, Prefix: "sets/slow/v1/last"})
			n.stageAs(labOwner, "slow@v1", "--no-wait")
			reloadAndWait(t, n.Daemon, n.Config+"miss_timeout = \"1s\"\n") // only now, since it also bounds a stage's wait for the NAS
			awaitLogLine(t, n.Daemon, "a version is not ready", 2)
			n.nas.ClearFault()
			n.RunAs(c.user, append([]string{"stage", "slow@v1"}, c.flags...)...) // how it fails depends on whether the order was resumed first
			n.WaitState("slow@v1", api.Ready)
		})
	}
}

func TestSlowRestartResumesTheOldestOfManySplits(t *testing.T) {
	t.Parallel()
	n := startNode(t, "hot_files = 0\n")
	const splits = 70
	for i := range splits {
		n.write(fmt.Sprintf("sets/array/v1/%d/file", i), "small")
	}
	n.must(smallFiles.Write(n.source("array", "1")))
	_, release := n.holdReads(func(string, int64) bool { return true })
	for i := range splits {
		n.must(n.tryStage(t.Context(), "array", api.StageRequest{Include: []text.Raw{text.Raw(fmt.Sprint(i))}, NoWait: true}))
	}
	n.Replace(syscall.SIGKILL)
	release()
	harness.Eventually(t, "the first split that waited", func() bool { return n.Status("array@v1").LocalBytes >= smallFiles.Bytes() })
}

func TestSlowPublicationOverAColleagues(t *testing.T) {
	n, residents := startWithSlowVersion(t, "", 50)
	n.nas.ClearFault()
	to := testnas.New(t, testnas.Options{Client: testnas.Uncached, Writable: true})
	for dir, mode := range map[string]uint32{"sticky": 0o1777, "open": 0o777} {
		manifest := to.BackingPath(dir, "slow/v1/manifest")
		n.must(os.MkdirAll(filepath.Dir(manifest), 0o755), os.WriteFile(manifest, nil, 0o644), syscall.Chmod(to.BackingPath(dir, "slow"), mode))
	}
	n.RunAs(labOwner, "publish", "slow@v1", "--to", to.Path("sticky")).Want(t, 6, "cannot publish")
	n.wantStates(api.Ready, residents...)

	n.must(os.Chown(to.BackingPath("sticky/slow/v1"), int(labOwner.UID), int(labOwner.GID)))
	n.RunAs(labOwner, "publish", "slow@v1", "--to", to.Path("sticky")).Want(t, 0)
	n.RunAs(labOwner, "publish", "slow@v1", "--to", to.Path("open")).Want(t, 0) // although the old one cannot be removed
}

func TestSlowArrayIsResumedSoonAfterAnOutage(t *testing.T) {
	t.Parallel()
	n := startNode(t, "hot_files = 0\n")
	const splits = 12 // if each doubled the pause, that would be half an hour
	for i := range splits + 1 {
		n.write(fmt.Sprintf("sets/array/v1/%d/file", i), "small")
	}
	n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Read}})
	t.Cleanup(n.nas.ClearFault)
	for i := range splits {
		n.must(n.tryStage(t.Context(), "array", api.StageRequest{Include: []text.Raw{text.Raw(fmt.Sprint(i))}, NoWait: true}))
	}
	reloadAndWait(t, n.Daemon, "hot_files = 0\nmiss_timeout = \"200ms\"\n")
	n.nas.SetFault(testnas.Fault{Errno: syscall.EIO})
	awaitLogLine(t, n.Daemon, "a version is not ready", splits)
	n.nas.ClearFault()
	harness.Eventually(t, "all the splits", func() bool { return n.completeSplits("array@v1") == splits })
}

func TestSlowRequestIsResumedWholeAfterItsIndexIsLost(t *testing.T) {
	t.Parallel()
	n := startNode(t, "hot_files = 0\n")
	n.must(smallFiles.Write(n.source("quick", "dir")), smallFiles.Write(n.source("slow", "dir")))
	n.nas.SetFault(testnas.Fault{Errno: syscall.EIO, Ops: []testnas.Op{testnas.Read}})
	n.OK("stage", "quick@v1", "slow@v1", "--no-wait")
	n.Stop()
	n.must(os.RemoveAll(filepath.Join(n.CacheDir, "index")))

	_, release := n.holdReads(func(path string, _ int64) bool { return strings.Contains(path, "quick") })
	n.nas.SetFault(testnas.Fault{Hang: true, Prefix: "sets/slow"})
	t.Cleanup(n.nas.ClearFault)
	n.Start()
	n.waitHung()
	time.Sleep(time.Second) // for sweeps that would resume one version alone
	n.nas.ClearFault()
	harness.Eventually(t, "the slow one to be staged beside the other", func() bool { return n.Status("slow@v1").LocalBytes > 0 })
	release()
	n.WaitState("quick@v1", api.Ready)
	n.WaitState("slow@v1", api.Ready)
}

func TestSlowRequestOutlastsAnIndexThatIsLostInAnOutage(t *testing.T) {
	t.Parallel()
	n := startNode(t, "hot_files = 0\nmiss_timeout = \"200ms\"\n")
	n.must(smallFiles.Write(n.source("set", "dir")))
	n.nas.SetFault(testnas.Fault{Errno: syscall.EIO, Ops: []testnas.Op{testnas.Read}})
	t.Cleanup(n.nas.ClearFault)
	n.OK("stage", "set@v1", "--no-wait")
	n.Stop()
	n.must(os.RemoveAll(filepath.Join(n.CacheDir, "index")))

	n.nas.SetFault(testnas.Fault{Errno: syscall.EIO})
	n.Start()
	n.waitMetric(0, "stagefs_source_up")
	time.Sleep(time.Second) // for the sweep that replaces what is lost
	n.nas.ClearFault()
	n.waitMetric(1, "stagefs_source_up")
	n.WaitState("set@v1", api.Ready)
}
