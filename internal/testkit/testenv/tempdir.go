package testenv

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// TempDir returns a directory that other users can traverse, with a path short
// enough to hold a socket. When the test ends, it goes with every mount under it.
func TempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "stagefs-")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := RemoveAll(dir); err != nil {
			t.Error(err)
		}
	})
	if err := os.Chmod(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	resolved, err := filepath.EvalSymlinks(dir)
	if err != nil {
		t.Fatal(err)
	}
	return resolved
}

// RemoveAll detaches the mounts under dir and removes it, whatever its modes.
func RemoveAll(dir string) error {
	if err := Detach(dir); err != nil {
		return err
	}
	if os.RemoveAll(dir) == nil {
		return nil
	}
	_ = filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() {
			_ = os.Chmod(path, 0o700)
		}
		return nil
	})
	return os.RemoveAll(dir)
}

// unescapeMount undoes the kernel's escapes, which procfs leaves in.
var unescapeMount = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// Mounts lists the mount points at or under dir, parents first. It sends no request to any of them.
func Mounts(dir string) ([]string, error) {
	table, err := procfs.GetMounts()
	if err != nil {
		return nil, err
	}
	var points []string
	for _, mount := range table {
		if point := unescapeMount.Replace(mount.MountPoint); point == dir || strings.HasPrefix(point, dir+"/") {
			points = append(points, point)
		}
	}
	slices.Sort(points)
	return points, nil
}

// Detach lazily unmounts everything at or under dir. It starts from the top,
// since a path through a dead mount cannot be walked.
func Detach(dir string) error {
	var last error
	for range 1000 {
		points, err := Mounts(dir)
		if err != nil || len(points) == 0 {
			return err
		}
		last = unix.Unmount(points[0], unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		if errors.Is(last, unix.EPERM) {
			if out, err := exec.Command("fusermount3", "-uz", points[0]).CombinedOutput(); err != nil {
				return fmt.Errorf("unmount %s: %w: %s", points[0], err, out)
			}
		}
	}
	return errors.Join(fmt.Errorf("mounts remain under %s", dir), last)
}
