//go:build slow

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

func TestSlowTakeoverFromAStuckProcess(t *testing.T) {
	t.Parallel()
	t.Run("threads", func(t *testing.T) { takeOverFromStuck(t, "threads", syscall.SIGKILL) })
	t.Run("aborted", func(t *testing.T) { takeOverFromStuck(t, "auto", syscall.SIGABRT) })
	t.Run("planned", func(t *testing.T) { takeOverFromStuck(t, "auto", syscall.SIGUSR2) })
}

func TestSlowTakeoverFromTheStuckLastRelease(t *testing.T) {
	t.Parallel()
	installed := filepath.Join(testenv.TempDir(t), "stagefs")
	installBinary(t, harness.ReleasedBinary(t), installed)
	n, metrics := newStuckNode(t, harness.Options{Binary: installed})
	n.Start()
	ready := n.ready("ready", smallFiles)
	held := n.hold(ready, smallFiles)
	release := n.stick()
	old := n.ServingPID()
	installBinary(t, harness.Binary(t), installed)

	// So does another daemon of that release wait for the lock, which it would get when the stuck one ends.
	waiter, err := os.Open(filepath.Join(n.CacheDir, "lock"))
	n.must(err)
	defer waiter.Close()
	n.must(n.Signal(syscall.SIGUSR2))
	time.Sleep(3 * time.Second)
	wantSame(t, "takeovers beside a waiter", strings.Count(n.Log(), "took the cache over"), 0)
	n.must(waiter.Close())

	n.waitSuccessor(old)
	n.wantStuck(old)
	n.must(checkColdPath(ready, smallFiles, 0))
	n.wantLateCallsHarmless(old, release)
	harness.Eventually(t, "the metrics port to answer", func() bool { return answers(metrics) })
	n.must(held.letGo())

	other := testenv.TempDir(t)
	harness.Run(t, harness.Command{Program: harness.ReleasedBinary(t), Args: []string{"daemon", "--source", n.Sources[0],
		"--cache-dir", n.CacheDir, "--mount", filepath.Join(other, "mnt"), "--socket", filepath.Join(other, "sock")}}).Want(t, 4)
}
