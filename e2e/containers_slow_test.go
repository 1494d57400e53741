//go:build slow

package e2e

import (
	"os"
	"testing"

	"stagefs/internal/testkit/testnas"
)

// A lookup that waits for the NAS holds the lock of the dataset's directory, which the kernel needs to forget a version.
func TestSlowRecheckNamesWhatItCannotReach(t *testing.T) {
	n := startRootNode(t, sealedConfig)
	root := n.stageForContainers()
	n.wantSealed("data", true)
	c := n.startContainer(root)
	n.wantRead(labStranger, c.path(0, "public"), "public")
	n.own("data/v1/public", 0o600)

	n.write("data/v2/file", "content")
	n.nas.SetFault(testnas.Fault{Hang: true, Prefix: "data/v2"})
	defer n.nas.ClearFault()
	lookedUp := make(chan error, 1)
	go func() {
		_, err := os.Stat(root + "/../v2")
		lookedUp <- err
	}()
	n.waitHung()
	n.Run("recheck", "data@v1").Want(t, 1, "data@v1 may still apply")

	n.nas.ClearFault()
	_ = n.await("the lookup", lookedUp) // which may have given up
	n.Run("recheck", "data@v1").Want(t, 0)
	n.wantRead(labStranger, c.path(0, "public"), labRefused)
}
