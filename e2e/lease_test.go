package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

func TestLeaseSurvivesRestartsAndExpires(t *testing.T) {
	t.Parallel()
	s := startShelf(t, "")
	for _, version := range []string{"leased", "pinned", "brief"} {
		s.write("sets/set/"+version+"/file", version)
	}
	s.Stage("set@leased", "--lease", "my job/1", "--ttl", "7d")
	s.Stage("set@pinned")
	s.OK("pin", "set@pinned")
	expires := s.Status("set@leased").Leases[0].Expires
	for how, restart := range map[string]func(){
		"a stop":  s.Restart,
		"a crash": func() { s.Replace(syscall.SIGKILL) },
		"a kill":  func() { s.Kill(); s.Start() },
	} {
		restart()
		if leases := s.Status("set@leased").Leases; len(leases) != 1 || leases[0].ID != "my job/1" || !leases[0].Expires.Equal(expires) {
			t.Fatalf("after %s the leases are %+v", how, leases)
		}
		s.Run("evict", "set@leased").Want(t, 4, "lease")
		s.Run("evict", "set@pinned").Want(t, 4, "pinned")
	}
	s.wantWhy("set@leased", "leased")
	s.wantWhy("set@pinned", "pinned")
	s.Run("release", "my job/2").Want(t, 3, "did you mean", "my job/1")
	s.Run("stage", "set@brief", "--ttl", "90s").Want(t, 2, "--lease")
	s.Stage("set@brief", "--lease", "my job/1")
	if renewed := s.Status("set@leased").Leases[0].Expires; renewed.Before(expires) {
		t.Errorf("adding a version moved the lease's end from %v to %v", expires, renewed)
	}
	if lines := strings.Split(s.OK("release", "my job/1"), "\n"); len(lines) != 2 ||
		!strings.Contains(lines[0], "set@leased: since the daemon restarted") || strings.Contains(lines[1], "restarted") {
		t.Errorf("want the traffic of the first version alone marked as partial: %q", lines)
	}

	s.Stage("set@brief", "--lease", "forgotten", "--ttl", "1s")
	s.Restart()
	harness.Eventually(t, "the lease to expire", func() bool { return len(s.Status("set@brief").Leases) == 0 })
	s.wantState(api.Ready, "set@brief", "set@leased")
	s.evict("set@brief")
	s.evict("set@leased")
}

func TestLeasesOfAJob(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t)
	s := startShelf(t, "")
	inJob := func(args ...string) harness.Result {
		c := s.Command(args...)
		c.Env = append(c.Env, "SLURM_JOB_ID=17", "SLURM_JOB_UID=0", "SLURM_JOB_COMMENT=stagefs:notes")
		return harness.Run(t, c).Want(t, 0)
	}
	hook := func(name string) harness.Result { return inJob("slurm", name, "--no-syslog", "--config", os.DevNull) }
	s.write("sets/set/v1/file", "data")
	inJob("stage", "set@v1")
	inJob("stage", "set@v1", "--lease", "sweep", "--ttl", "7d")

	// Comparing unversioned data with its source takes far longer than a prolog may.
	s.fill("flat/notes", 500, 10)
	s.Stage("notes")
	s.OK("limit", "--request-limit", "50")
	hook("prolog")
	if r := hook("task-prolog"); !strings.HasPrefix(r.Stdout, "export STAGEFS_PATH="+s.Path("notes")) {
		t.Errorf("want the path: %v", r)
	}
	hook("epilog")
	if leases := s.Status("set@v1").Leases; len(leases) != 1 || leases[0].ID != "sweep" || len(s.Status("notes").Leases) > 0 {
		t.Errorf("want only the lease that the user named to outlive the job: %+v", leases)
	}
}
