package e2e

import (
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/prometheus/procfs"

	"stagefs/internal/testkit/harness"
)

// searches counts the helpers of a daemon that are looking through /proc. Listing comes first, so that
// helpers which follow one another are not counted together.
func searches(daemon int) (running int) {
	all, _ := procfs.AllProcs()
	helpers := slices.DeleteFunc(all, func(p procfs.Proc) bool {
		stat, err := p.Stat()
		return err != nil || stat.PPID != daemon
	})
	for _, p := range helpers {
		if args, _ := p.CmdLine(); len(args) > 1 && args[1] == "users" {
			running++
		}
	}
	return running
}

func TestUsersEvictionsSearchOneAtATime(t *testing.T) {
	n := startRootNode(t, sealedConfig)
	var datasets []string
	for i := range 3 {
		dataset := fmt.Sprint("data", i)
		n.write(dataset+"/v1/file", "content")
		n.Stage(dataset + "@v1")
		n.wantSealed(dataset, true)
		datasets = append(datasets, dataset)
	}
	daemon := n.ServingPID()
	results := make([]harness.Result, 4*len(datasets))
	var askers sync.WaitGroup
	for i := range results {
		askers.Go(func() { results[i] = n.RunAs(labGuest, "evict", datasets[i%len(datasets)]+"@v1", "--dry-run") })
	}
	answered := make(chan struct{})
	go func() {
		askers.Wait()
		close(answered)
	}()
	peak := 0
	for asking := true; asking; {
		select {
		case <-answered:
			asking = false
		default:
			peak = max(peak, searches(daemon))
		}
	}
	if peak > 1 {
		t.Errorf("%d searches ran at once", peak)
	}
	for _, result := range results {
		result.Want(t, 0)
	}
}
