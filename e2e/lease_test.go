package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

func TestLeaseSurvivesRestartsAndExpires(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, "")
	for _, version := range []string{"leased", "pinned", "brief"} {
		n.write("sets/set/"+version+"/file", version)
	}
	n.Stage("set@leased", "--lease", "my job/1", "--ttl", "7d")
	n.Stage("set@pinned")
	n.OK("pin", "set@pinned")
	expires := n.Status("set@leased").Leases[0].Expires
	for how, restart := range map[string]func(){
		"a stop":  n.Restart,
		"a crash": func() { n.Replace(syscall.SIGKILL) },
		"a kill":  func() { n.Kill(); n.Start() },
	} {
		restart()
		if leases := n.Status("set@leased").Leases; len(leases) != 1 || leases[0].ID != "my job/1" || !leases[0].Expires.Equal(expires) {
			t.Fatalf("after %s the leases are %+v", how, leases)
		}
		n.Run("evict", "set@leased").Want(t, 4, "lease")
		n.Run("evict", "set@pinned").Want(t, 4, "pinned")
	}
	n.wantWhy("set@leased", "leased")
	n.wantWhy("set@pinned", "pinned")
	n.Run("release", "my job/2").Want(t, 3, "did you mean", "my job/1")
	n.Run("stage", "set@brief", "--ttl", "90s").Want(t, 2, "--lease")
	n.Stage("set@brief", "--lease", "my job/1")
	if renewed := n.Status("set@leased").Leases[0].Expires; renewed.Before(expires) {
		t.Errorf("adding a version moved the lease's end from %v to %v", expires, renewed)
	}
	if lines := strings.Split(n.OK("release", "my job/1"), "\n"); len(lines) != 3 ||
		!strings.Contains(lines[0], "set@leased: cannot tell") || !strings.Contains(lines[1], "set@brief: NOT USED") || !strings.Contains(lines[2], "crashed") {
		t.Errorf("want the use of the first version alone in doubt, after the crashes: %q", lines)
	}

	n.Stage("set@brief", "--lease", "forgotten", "--ttl", "1s")
	n.Restart()
	harness.Eventually(t, "the lease to expire", func() bool { return len(n.Status("set@brief").Leases) == 0 })
	n.wantStates(api.Ready, "set@brief", "set@leased")
	n.evict("set@brief")
	n.evict("set@leased")
}

func TestLeasesOfAJob(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t)
	n := startMixedNode(t, "")
	inJob := func(args ...string) harness.Result {
		c := n.Command(args...)
		c.Env = append(c.Env, "SLURM_JOB_ID=17", "SLURM_JOB_UID=0", "SLURM_JOB_COMMENT=stagefs:notes")
		return harness.Run(t, c).Want(t, 0)
	}
	hook := func(name string) harness.Result { return inJob("slurm", name, "--no-syslog", "--config", os.DevNull) }
	n.write("sets/set/v1/file", "data")
	inJob("stage", "set@v1")
	inJob("stage", "set@v1", "--lease", "sweep", "--ttl", "7d")

	// Comparing unversioned data with its source takes far longer than a prolog may.
	n.fill("flat/notes", 500, 10)
	n.Stage("notes")
	n.OK("limit", "--request-limit", "50")
	hook("prolog")
	if r := hook("task-prolog"); !strings.HasPrefix(r.Stdout, "export STAGEFS_PATH="+n.Path("notes")) {
		t.Errorf("want the path: %v", r)
	}
	hook("epilog")
	if leases := n.Status("set@v1").Leases; len(leases) != 1 || leases[0].ID != "sweep" || len(n.Status("notes").Leases) > 0 {
		t.Errorf("want only the lease that the user named to outlive the job: %+v", leases)
	}
}

func TestLeaseTimeRunsFromWhenItsClientLeaves(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.write("sets/set/v1/file", "data")
	reached, _ := n.holdReads(func(string, int64) bool { return true })
	pid, _ := n.spawn(n.Command("stage", "set@v1", "--lease", "job", "--ttl", "1h"))
	harness.Eventually(t, "staging to begin", reached)
	expires := func() time.Time { return n.Status("set@v1").Leases[0].Expires }
	first := expires()
	time.Sleep(1100 * time.Millisecond) // a lease is not stored again for less
	n.must(syscall.Kill(pid, syscall.SIGTERM))
	harness.Eventually(t, "the lease's time to start anew", func() bool { return expires().After(first) })
}
