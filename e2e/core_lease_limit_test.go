package e2e

import (
	"fmt"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

func TestLeaseLimitCountsAllVersionsOfARefresh(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	for name, staged := range map[string][]string{"both are refreshed": {"a@v1", "b@v1"}, "one is new": {"a@v1"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startCrampedNode(t, "[users]\nmax_leased = \"35%\"\n")
			n.write("sets/a/v1/file", "old")
			n.write("sets/b/v1/file", "old")
			n.OK(append([]string{"stage"}, staged...)...)
			n.replace("sets/a/v1/file", noise(1, crampedCapacity/4))
			n.write("sets/b/v1/1/2/3/4/5/6/7/8/file", noise(2, crampedCapacity/4))
			residents := n.settleResidents(20)
			n.nas.SetLatency(5 * time.Millisecond) // so that b is listed after a
			n.RunAs(labOwner, "stage", "a@v1", "b@v1", "--refresh", "--lease", "job").Want(t, 4, "limit")
			n.wantStates(api.Ready, residents...)
		})
	}
}

func TestLeaseLimitAdmitsOneOfManyRequestsAtOnce(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	const requests = 6
	n := startNode(t, "[users]\nmax_leased = \"150kB\"\n")
	var commands []harness.Command
	for i := range requests {
		dataset := fmt.Sprint("set", i)
		n.write("sets/"+dataset+"/v1/file", noise(1, 100_000))
		command := n.Command("stage", dataset+"@v1", "--expect", n.stage(dataset).Digest, "--lease", dataset)
		command.User = &labOwner
		commands = append(commands, command)
	}
	var exits []<-chan error
	for _, command := range commands {
		_, exited := n.spawn(command)
		exits = append(exits, exited)
	}
	var admitted, leases int
	for _, exited := range exits {
		if n.await("a stage", exited) == nil {
			admitted++
		}
	}
	for i := range requests {
		leases += len(n.status(fmt.Sprint("set", i)).Leases)
	}
	wantSame(t, "requests that succeeded", admitted, 1)
	wantSame(t, "leases", leases, 1)
}
