package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testtree"
)

// Old kernels and containers lack what it takes to mount an alias root, and get the root itself.
func TestGatesHoldWithAndWithoutAnAliasRoot(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		wrapper []string
		root    string
	}{
		"alias root":    {nil, "/.stagefs"},
		"no fsopen":     {testenv.Refusing(unix.SYS_FSOPEN), "/"},
		"no unshare":    {testenv.Refusing(unix.SYS_UNSHARE), "/"},
		"no move_mount": {testenv.Refusing(unix.SYS_MOVE_MOUNT), "/"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newRootNode(t, harness.Options{Wrapper: c.wrapper})
			n.Start()
			files := testtree.Flat{Files: 4, Size: 100}
			root := n.offer("data", files)
			n.must(os.WriteFile(n.source("data", ".stagefs"), []byte("the user's"), 0o644))
			n.Stage("data@v1")
			n.wantSealed("data", true)
			n.wantReadOnlyMount(n.Mount, c.root)
			n.wantReadOnlyMount(root, c.root)
			n.Replace(syscall.SIGKILL)
			if data, err := os.ReadFile(filepath.Join(root, ".stagefs")); string(data) != "the user's" {
				t.Errorf("a file with the alias root's name has %q (%v)", data, err)
			}
			file := filepath.Join(root, files.Path(0))
			if seen := labTry(labStranger, "stat", file); seen != "100 bytes" {
				t.Errorf("a user whom the NAS admits sees %q", seen)
			}
			n.must(os.Chmod(n.source("data"), 0o700))
			n.Run("recheck").Want(t, 0)
			if seen := labTry(labStranger, "read", file); seen != labRefused {
				t.Errorf("after a revocation the user reads %q", seen)
			}
		})
	}
}

// wantReadOnlyMount requires a mount at point that shows the directory root of its file system.
func (n *node) wantReadOnlyMount(point, root string) {
	n.t.Helper()
	table, err := procfs.GetMounts()
	n.must(err)
	i := slices.IndexFunc(table, func(m *procfs.MountInfo) bool { return m.MountPoint == point && m.Root == root })
	if i < 0 {
		n.t.Fatalf("%s is not mounted at %s", root, point)
	}
	for _, option := range []string{"ro", "nosuid", "nodev", "noatime"} {
		if _, set := table[i].Options[option]; !set {
			n.t.Errorf("%s lacks the option %s: %v", point, option, table[i].Options)
		}
	}
}
