//go:build slow

package e2e

import (
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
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
	n, _ := startWithSlowVersion(t, "", 50)
	n.write("sets/small/v1/file", "small")
	reached, release := n.holdReads(func(path string, _ int64) bool { return strings.Contains(path, "small") })
	n.stageAs(labOwner, "slow@v1", "small@v1", "--no-wait")
	harness.Eventually(t, "a read", reached)
	cancelled := inBackground(func() error {
		_, err := n.Command("cancel", "small@v1").Run()
		return err
	})
	harness.Eventually(t, "the cancel to take effect", func() bool { return strings.Contains(n.Log(), "staging was cancelled") })
	release()
	n.nas.ClearFault()
	n.must(n.await("the cancel", cancelled))
	n.WaitState("slow@v1", api.Ready)
}
