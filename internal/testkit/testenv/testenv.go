// Package testenv says what a test needs from the machine. A missing need skips
// the test with its reason, and fails it when CI=true, so that CI cannot pass by
// skipping.
package testenv

import (
	"os"
	"os/exec"
	"testing"
)

// Missing ends a test that cannot run here.
func Missing(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("required when CI=true: "+format, args...)
	}
	t.Skipf(format, args...)
}

// NeedFUSE requires that this user can mount FUSE file systems.
func NeedFUSE(t testing.TB) {
	t.Helper()
	dev, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	if err != nil {
		Missing(t, "needs FUSE: %v", err)
	}
	_ = dev.Close()
	if os.Geteuid() != 0 {
		NeedProgram(t, "fusermount3")
	}
}

// NeedRoot requires that the test runs as root.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "needs root")
	}
}

// NeedLoop requires that the test can make and mount ext4 loop devices.
func NeedLoop(t testing.TB) {
	t.Helper()
	NeedRoot(t)
	NeedProgram(t, "mkfs.ext4")
	NeedProgram(t, "mount")
	NeedFile(t, "/dev/loop-control")
}

// NeedProgram requires a program and returns its path.
func NeedProgram(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(t, "needs %s: %v", name, err)
	}
	return path
}

// NeedFile requires that a path exists.
func NeedFile(t testing.TB, path string) {
	t.Helper()
	if _, err := os.Stat(path); err != nil {
		Missing(t, "needs %s: %v", path, err)
	}
}
