package e2e

import (
	"os"
	"testing"

	"stagefs/internal/api"
)

// refuseGrownVersion leaves grown@v1 ready, and grown@v2, which shares its files, leased and refused for its size.
func (n *node) refuseGrownVersion() {
	n.t.Helper()
	n.Stage("grown@v1")
	n.linkCopy("sets/grown/v1", "sets/grown/v2")
	n.must(os.Rename(n.source("added"), n.nas.BackingPath("sets/grown/v2/more")))
	n.fill("sets/grown/v2/val", 2, 128<<10)
	n.Run("stage", "grown@v2", "--lease", "job").Want(n.t, 4)
}

func TestRefusedVersionYieldsTheFilesThatItShares(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		prepare func(*node)
		code    int
	}{
		"with a version that may go": {prepare: func(*node) {}},
		"beside a leased split":      {prepare: func(n *node) { n.Stage("grown@v2", "--include", "val", "--lease", "eval") }},
		"with another refused one": {prepare: func(n *node) {
			n.linkCopy("sets/grown/v2", "sets/grown/v3")
			n.Run("stage", "grown@v3", "--lease", "job").Want(n.t, 4)
			n.evict("grown@v1")
		}},
		"but not with a leased one": {prepare: func(n *node) { n.Stage("grown@v1", "--lease", "earlier") }, code: 4},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startCrampedNode(t, "")
			data := n.fillShare(60, "grown", "added", "small")
			n.refuseGrownVersion()
			c.prepare(n)

			n.Run("stage", "small@v1").Want(t, c.code)
			if c.code != 0 {
				n.wantState(api.Ready, "grown@v1")
			}
			n.must(data["grown"].CheckAll(n.Path("grown", "v2")), data["small"].CheckAll(n.mounted("small")))
			n.wantWithin(crampedCapacity)
		})
	}
}
