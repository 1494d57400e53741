package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/config"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

const (
	// listingTrust is a little longer than an incomplete version's listings are trusted.
	listingTrust = 3200 * time.Millisecond
	// severalSweeps gives the daemon's background work the time to do what it must not.
	severalSweeps = 750 * time.Millisecond
)

// prologOf is Slurm's prolog for a user's job that asks for a reference.
func (n *node) prologOf(job int, user harness.User, ref string) harness.Command {
	c := n.Command("slurm", "prolog", "--no-syslog", "--config", n.ConfigPath())
	c.Env = append(c.Env, "SLURM_JOB_ID="+strconv.Itoa(job), "SLURM_JOB_COMMENT=stagefs:"+ref,
		fmt.Sprint("SLURM_JOB_UID=", user.UID), fmt.Sprint("SLURM_JOB_GID=", user.GID))
	return c
}

// stageAs stages a reference as a user, and returns the path that was printed.
func (n *node) stageAs(user harness.User, ref string, flags ...string) string {
	n.t.Helper()
	return strings.TrimSpace(n.RunAs(user, slices.Concat([]string{"stage", ref}, flags)...).Want(n.t, 0).Stdout)
}

// leasedCopy is what a job was given.
type leasedCopy struct {
	ref, path string
	local     map[string]string // the files that were staged, and their content
}

// check compares the staged files, and the listings of their directories, with what they were.
func (l leasedCopy) check(t *testing.T, when string, names map[string]string) {
	t.Helper()
	for name, want := range l.local {
		if got, err := os.ReadFile(filepath.Join(l.path, name)); err != nil || string(got) != want {
			t.Errorf("%s, %s of %s holds %.20q (%v), want %.20q", when, name, l.ref, got, err, want)
			return
		}
	}
	for dir, want := range names {
		if got, err := namesIn(filepath.Join(l.path, dir)); err != nil || got != want {
			t.Errorf("%s, %s of %s lists %.80q (%v), want %.80q", when, dir, l.ref, got, err, want)
		}
	}
}

// provoke makes the requests that have an incomplete version compared with its source.
func (l leasedCopy) provoke() {
	for name := range l.local {
		for _, dir := range []string{l.path, filepath.Join(l.path, filepath.Dir(name))} {
			_, _ = os.Stat(dir + "/absent")
			_, _ = os.ReadDir(dir)
		}
	}
}

func namesIn(dir string) (string, error) {
	entries, err := os.ReadDir(dir)
	var names []string
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return strings.Join(names, " "), err
}

// wantLeasesHold takes leased copies, whose sources have just changed, through all that might make them follow.
func (n *node) wantLeasesHold(t *testing.T, copies []leasedCopy, check func(l leasedCopy, when string)) {
	t.Helper()
	checkAll := func(when string) {
		for _, l := range copies {
			l.provoke()
		}
		time.Sleep(severalSweeps)
		for _, l := range copies {
			check(l, when)
		}
	}
	time.Sleep(listingTrust)
	checkAll("after the source changed")
	for _, l := range copies {
		// These may be refused, or be given another path.
		n.RunAs(labStranger, "stage", l.ref)
		n.RunAs(labStranger, "stage", l.ref, "--refresh")
		n.Run("evict", l.ref)
	}
	checkAll("after others' requests")
	n.Restart()
	checkAll("after a restart")
}

func TestLeasedSplitStaysAsStaged(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startMixedNode(t, unsealedConfig+"recheck_after = \"1s\"\n")
	at := n.nas.BackingPath
	moveAway := func(path string) { n.must(os.Rename(at(path), at(strings.ReplaceAll(path, "/", "-")))) }
	changes := map[string]func(dir string){
		"rewritten":  func(dir string) { n.write(dir+"/train/a", "rewritten") },
		"overlaid":   func(dir string) { n.replace(dir+"/train/a", "another file") },
		"renamed":    func(dir string) { n.must(os.Rename(at(dir, "train/a"), at(dir, "train/c"))) },
		"added":      func(dir string) { n.write(dir+"/train/c", "added") },
		"removed":    func(dir string) { n.must(os.Remove(at(dir, "train/a"))) },
		"split-gone": func(dir string) { moveAway(dir + "/train") },
		"root-gone":  moveAway,
		"split-replaced": func(dir string) {
			moveAway(dir + "/train")
			n.write(dir+"/train/a", "replaced")
		},
		"root-replaced": func(dir string) {
			moveAway(dir)
			n.write(dir+"/train/a", "replaced")
		},
	}
	staged := map[string]string{"train/a": "first", "train/b": "second"}
	var copies []leasedCopy
	for name, change := range changes {
		n.write("sets/"+name+"/v0/file", "an empty directory counts as not mounted")
		dirs := map[string]string{name + "@v1": "sets/" + name + "/v1"}
		if name == "rewritten" || name == "root-replaced" {
			dirs["flat-"+name] = "flat/flat-" + name
		}
		for ref, dir := range dirs {
			layFiles(t, at(dir), staged)
			n.write(dir+"/val/a", "never staged")
			path := n.stageAs(labOwner, ref, "--include", "train", "--lease", "job")
			copies = append(copies, leasedCopy{ref: ref, path: path, local: staged})
			change(dir)
		}
	}
	n.wantLeasesHold(t, copies, func(l leasedCopy, when string) {
		l.check(t, when, map[string]string{"train": "a b"})
		if r := harness.Run(t, harness.Command{Program: "cat", Args: []string{l.path + "/train/b"}, User: &labOwner}); r.Stdout != "second" {
			t.Errorf("%s, the holder of the lease cannot read %s: %v", when, l.ref, r)
		}
	})
}

func TestEveryJobOfAnArrayLeasesAStagingVersion(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	const jobs, atOnce = 110, 22
	// A prolog that waits briefly for the data also gives up early on a busy daemon, so these wait long and are ended.
	n := startNode(t, unsealedConfig+fmt.Sprintf("[slurm]\nprolog_wait = %q\n", config.MaxPrologWait))
	path := n.offer("set", smallFiles)
	_, release := n.holdReads(func(string, int64) bool { return true })
	for started := 0; started < jobs; started += atOnce {
		ctx, endPrologs := context.WithCancel(t.Context())
		var prologs sync.WaitGroup
		for job := started; job < started+atOnce; job++ {
			prolog, err := n.prologOf(1000+job, labOwner, "set@v1").Cmd(ctx)
			n.must(err)
			n.must(prolog.Start())
			prologs.Go(func() { _ = prolog.Wait() }) // it reports the kill
		}
		n.waitMetric(float64(started+atOnce), "stagefs_leases")
		endPrologs()
		prologs.Wait()
	}
	wantSame(t, "leases", len(n.wantState(api.Staging, "set@v1").Leases), jobs)
	n.RunAs(labOwner, "run", "set@v1", "--no-wait", "--", "true").Want(t, 0)
	release()
	n.WaitState("set@v1", api.Ready)
	n.must(smallFiles.CheckAll(path))
}

func TestLeaseNamesArePerUser(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/set/v1/file", "data")
	wantHolders := func(want ...uint32) {
		t.Helper()
		var got []uint32
		for _, lease := range n.Status("set@v1").Leases {
			got = append(got, lease.UID)
		}
		slices.Sort(got)
		if !slices.Equal(got, want) {
			t.Fatalf("the users %v hold leases, want %v", got, want)
		}
	}
	wantRefused := func(r harness.Result) {
		t.Helper()
		if r.Code != 3 && r.Code != 6 {
			t.Errorf("want no such lease, or another user's: %v", r)
		}
	}
	n.Stage("set@v1", "--lease", "eval")
	n.stageAs(labOwner, "set@v1", "--lease", "eval")
	n.stageAs(labMember, "set@v1", "--lease", "eval")
	wantRefused(n.RunAs(labStranger, "release", "eval"))
	wantHolders(0, labOwner.UID, labMember.UID)
	n.OK("release", "eval")
	wantHolders(labOwner.UID, labMember.UID)
	wantRefused(n.Run("release", "eval"))
	n.RunAs(labOwner, "release", "eval").Want(t, 0)
	wantHolders(labMember.UID)
	n.OK("release", "eval", "--user", fmt.Sprint(labMember.UID))
	wantHolders()
}
