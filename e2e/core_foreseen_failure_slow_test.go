//go:build slow

package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

func TestSlowPublicationThatALeaseKeepsOutEvictsNothing(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	residents := n.settleResidents(20)
	n.fillShare(50, "fits")
	n.write("sets/fits/v1/val/first", "staged")
	n.Stage("fits@v1", "--include", "val", "--lease", "job")
	n.write("sets/fits/v1/val/second", "kept out")

	n.Run("publish", "fits@v1", "--to", n.nas.BackingPath("published")).Want(t, 9, "has changed")
	n.wantStates(api.Ready, residents...)

	n.OK("release", "job")
	n.OK("publish", "fits@v1", "--to", n.nas.BackingPath("published"))
}

func TestSlowRunOfAScriptThatCannotStartEvictsNothing(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	residents := n.settleResidents(20)
	n.fillShare(50, "fits")
	dir := t.TempDir()
	n.must(os.WriteFile(filepath.Join(dir, "plain.sh"), []byte("#!/bin/sh\n"), 0o644))
	n.must(os.Symlink("python3", filepath.Join(dir, "python")), os.Symlink(filepath.Join(dir, "gone/python3"), filepath.Join(dir, "python3")))

	for script, code := range map[string]int{"trian.sh": 127, "venv/bin/python": 127, "python": 127, "plain.sh": 126} {
		n.Run("run", "fits@v1", "--", filepath.Join(dir, script)).Want(t, code, script)
	}
	n.wantStates(api.Ready, residents...)
}

func TestSlowRunOfAScriptInAClosedDirectoryEvictsNothing(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startCrampedNode(t, "")
	residents := n.settleResidents(20)
	n.fillShare(50, "fits")
	closed := t.TempDir()
	script := filepath.Join(closed, "train.sh")
	n.must(os.WriteFile(script, []byte("#!/bin/sh\n"), 0o755), os.Chmod(closed, 0o700))

	n.RunAs(labOwner, "run", "fits@v1", "--", script).Want(t, 126, "train.sh")
	n.wantStates(api.Ready, residents...)
}

func TestSlowRunOfAScriptThatOnlyTheCopyHas(t *testing.T) {
	t.Parallel()
	local := t.TempDir() // the test NAS is a FUSE mount, on which no command is checked
	n := newRootNode(t, harness.Options{Sources: []string{filepath.Join(local, "{dataset}", "{version}")}})
	link, script := filepath.Join(t.TempDir(), "link"), filepath.Join(local, "data/v1/new.sh")
	n.must(smallFiles.Write(filepath.Dir(script)))
	n.Start()
	n.Stage("data@v1")
	n.must(os.WriteFile(script, []byte("#!/bin/sh\nexit 17\n"), 0o755), os.Symlink(n.mounted("data"), link))

	n.Run("run", "data@v1", "--refresh", "--", filepath.Join(link, "new.sh")).Want(t, 17)
	n.must(os.Remove(script), os.Remove(link), os.Symlink(script, link))
	n.Run("run", "data@v1", "--in-place", "--", script).Want(t, 17)
	n.Run("run", "data@v1", "--in-place", "--", link).Want(t, 17)
}

func TestSlowListingOfItsVersionFailsNoSplitThatHasEvicted(t *testing.T) {
	for name, restarts := range map[string]bool{"with its client": false, "resumed": true} {
		t.Run(name, func(t *testing.T) {
			testenv.NeedRoot(t)
			t.Parallel()
			n := startCrampedNode(t, "[users]\nmax_leased = \"50%\"\n")
			n.fillShare(40, "wide/v1/split")
			n.fillShare(60, "wide/v1/rest")
			n.settleResidents(20)
			reached, release := n.holdReads(func(string, int64) bool { return strings.Contains(n.Log(), "to make room for") })
			n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Readdir}, Prefix: "sets/wide/v1/split/v1"})
			t.Cleanup(n.nas.ClearFault)
			split := n.stageAs(labOwner, n.nas.Path("sets/wide/v1/split"), "--no-wait", "--lease", "job")
			n.waitHung()
			if restarts {
				n.Replace(syscall.SIGKILL)
			}
			n.nas.ClearFault()
			harness.Eventually(t, "a read after the eviction", reached)
			n.must(filepath.WalkDir(n.mounted("wide"), func(_ string, _ fs.DirEntry, err error) error { return err }))
			release()

			n.awaitNothingToResume()
			n.awaitLeasesMeasured()
			wantSame(t, "leases", n.Info().Leases, 1)
			wantSame(t, "the split's state", n.Status(split).Split.State, api.SplitComplete)
		})
	}
}

func TestSlowListingCountsAgainstNobodysLeaseLimit(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startCrampedNode(t, quarterLeased)
	n.fillShare(10, "wide/v1/a", "wide/v1/b", "other")
	n.fillShare(40, "wide/v1/large")
	n.must(filepath.WalkDir(n.mounted("wide"), func(_ string, _ fs.DirEntry, err error) error { return err }))
	stage := func(user harness.User, split string) harness.Result {
		return n.RunAs(user, "stage", n.nas.Path("sets/wide/v1", split), "--lease", split)
	}

	stage(labOwner, "a").Want(t, 0)
	n.stageAs(labOwner, "other@v1", "--lease", "other")
	stage(labOwner, "b").Want(t, 4, "max_leased")
	stage(labMember, "a").Want(t, 0)
	stage(labStranger, "large").Want(t, 4, "max_leased")
	wantSame(t, "leases", n.Info().Leases, 3)
}

func TestSlowSplitBeyondTheLeaseLimitEvictsNothing(t *testing.T) {
	for name, restarts := range map[string]bool{"with its client": false, "resumed": true} {
		t.Run(name, func(t *testing.T) {
			n, residents := startWithSlowVersion(t, "[users]\nmax_leased = \"35%\"\n", 50)
			n.stageAs(labOwner, "slow@v1", "--include", "last", "--no-wait", "--lease", "job")
			n.waitHung()
			if restarts {
				n.Replace(syscall.SIGKILL)
			}
			n.nas.ClearFault()

			awaitLogLine(t, n.Daemon, "a version was taken off a lease", 1)
			n.awaitNothingToResume()
			n.wantStates(api.Ready, residents...)
			wantSame(t, "leases", n.Info().Leases, 0)
		})
	}
}

// awaitLeasesMeasured returns once max_leased has given its verdict on every stored lease.
func (n *node) awaitLeasesMeasured() {
	n.t.Helper()
	harness.Eventually(n.t, "all leases to be measured", func() bool {
		paths, err := filepath.Glob(filepath.Join(n.CacheDir, "notes", "lease-*"))
		n.must(err)
		for _, path := range paths {
			if stored, _ := os.ReadFile(path); strings.Contains(string(stored), "unmeasured_by") { // one that is gone has its verdict
				return false
			}
		}
		return true
	})
}
