package e2e

import (
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/harness"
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
