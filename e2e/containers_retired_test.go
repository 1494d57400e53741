package e2e

import (
	"os"
	"testing"
)

// An idle container keeps its copy of the mount, and its page cache, when the version has gone from the host.
func TestRecheckReachesAContainerWhoseVersionHasGone(t *testing.T) {
	for name, c := range map[string]struct {
		config string
		remove func(n *node) (source string)
	}{
		"sealed, evicted": {sealedConfig, evictData},
		"main, evicted":   {plainConfig, evictData},
		"sealed, replaced": {sealedConfig, func(n *node) string {
			n.must(os.Rename(n.source("data"), n.source("data")+".old"))
			n.write("data/v1/other", "other")
			n.Stage("data@v1", "--refresh")
			return "data/v1.old"
		}},
	} {
		t.Run(name, func(t *testing.T) {
			n := startRootNode(t, c.config)
			root := n.stageForContainers()
			n.wantSealed("data", c.config == sealedConfig)
			box := n.startContainer(root, root+"/dir")
			paths := []string{box.path(0, "dir/secret"), box.path(1, "secret")}
			for _, path := range paths {
				n.wantRead(labStranger, path, "dir/secret")
			}
			n.own(c.remove(n)+"/dir/secret", 0o640)
			n.Run("recheck").Want(t, 0)
			for _, path := range paths {
				n.wantRead(labStranger, path, labRefused)
			}
		})
	}
}

func evictData(n *node) (source string) {
	n.evict("data@v1")
	return "data/v1"
}
