//go:build slow

package e2e

import (
	"testing"

	"stagefs/internal/testkit/testenv"
)

func TestSlowLoadersImageFolder(t *testing.T) {
	t.Parallel()
	testenv.NeedFile(t, "/usr/share/datasets/fashion-mnist")
	checkLoader(t, "images", "torchvision", "PIL")
}

func TestSlowLoadersH5py(t *testing.T) {
	t.Parallel()
	checkLoader(t, "h5py", "h5py")
}
