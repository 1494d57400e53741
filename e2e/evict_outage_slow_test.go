//go:build slow

package e2e

import (
	"syscall"
	"testing"

	"stagefs/internal/testkit/testnas"
)

func TestSlowEvictionBesideAStuckLookupStallsNoReadyVersion(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	for _, version := range []string{"evicted", "leased", "stuck"} {
		n.write("sets/set/"+version+"/file", version)
	}
	path := n.Stage("set@leased", "--lease", "job")
	n.Restart() // so that the kernel has yet to look it up
	n.Stage("set@evicted")
	n.nas.SetFault(testnas.Fault{Hang: true, Prefix: "sets/set/stuck"})
	defer n.nas.ClearFault()
	stuck := inBackground(func() error { return syscall.Stat(n.Path("set/stuck"), new(syscall.Stat_t)) })
	n.waitHung()
	n.OK("evict", "set@evicted")
	n.must(n.await("a reader of the leased version", inBackground(func() error { return syscall.Stat(path+"/file", new(syscall.Stat_t)) })))
	n.nas.ClearFault()
	n.must(n.await("the stuck lookup", stuck))
	n.wantFile(n.Stage("set@evicted")+"/file", "evicted")
}
