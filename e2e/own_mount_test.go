package e2e

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"stagefs/internal/testkit/testenv"
)

func TestBindMountOfTheMountIsLeftOut(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t)
	n := startMixedNode(t, "")
	n.write("sets/inner/v1/file", "inner")
	n.write("sets/outer/v1/file", "outer")
	for name, from := range map[string]string{"version": n.Stage("inner@v1"), "all": n.Path()} {
		n.write("sets/outer/v1/"+name+"/covered", "")
		bound := n.nas.Path("sets/outer/v1/" + name)
		n.must(unix.Mount(from, bound, "", unix.MS_BIND, ""))
		t.Cleanup(func() { n.must(unix.Unmount(bound, unix.MNT_DETACH)) })
	}
	entries, err := os.ReadDir(n.Stage("outer@v1"))
	if len(entries) != 1 || entries[0].Name() != "file" {
		t.Errorf("the version has %v (%v), want only its file", entries, err)
	}
}
