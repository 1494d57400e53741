package e2e

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
)

// fillBlocks takes every free block of dir's disk, with a new file.
func fillBlocks(dir string) error {
	f, err := os.CreateTemp(dir, "")
	if err != nil {
		return err
	}
	defer f.Close()
	for end, chunk := int64(0), int64(64<<20); chunk >= 4096; {
		if err := unix.Fallocate(int(f.Fd()), 0, end, chunk); errors.Is(err, unix.ENOSPC) {
			chunk /= 2
		} else if err != nil {
			return err
		} else {
			end += chunk
		}
	}
	return nil
}

func fillInodes(dir string) error {
	for i := 0; ; i++ {
		if err := unix.Mknod(filepath.Join(dir, strconv.Itoa(i)), unix.S_IFREG|0o600, 0); err != nil && !errors.Is(err, unix.EEXIST) {
			return err
		}
	}
}

// wantHealthy waits out a check whose sync is slow, and accepts no other complaint.
func (n *node) wantHealthy() {
	n.t.Helper()
	harness.Eventually(n.t, "the cache disk to answer", func() bool {
		status, body, err := n.Get("/healthz")
		if err != nil || status != http.StatusOK && !strings.Contains(body, "does not answer") {
			n.t.Fatalf("/healthz answered %d %q (%v)", status, body, err)
		}
		return status == http.StatusOK
	})
}

func TestDiskFilledBySomeoneElse(t *testing.T) {
	t.Parallel()
	for name, filler := range map[string]func(string) error{"blocks": fillBlocks, "inodes": fillInodes} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			disk := harness.NewDisk(t, 128<<20, "-N", "512")
			n := newRootNode(t, harness.Options{Config: "warm = false\n", CacheDir: disk.Dir + "/cache"})
			n.Start()
			junk := filepath.Join(disk.Dir, "junk")
			n.must(os.Mkdir(junk, 0o755))
			fill := func() {
				if err := filler(junk); !errors.Is(err, unix.ENOSPC) {
					n.must(err)
				}
			}
			pinned, spare := n.ready("pinned", smallFiles), n.ready("spare", largeFiles)
			n.OK("pin", "pinned@v1")
			small, large := n.offer("small", smallFiles), n.offer("large", largeFiles)
			readAll := func() {
				t.Helper()
				n.must(n.await("a reader", inBackground(func() error {
					return errors.Join(checkColdTree(pinned, smallFiles), checkColdTree(spare, largeFiles),
						checkColdTree(small, smallFiles), checkColdTree(large, largeFiles))
				})))
			}

			fill()
			harness.Eventually(t, "what may go to be evicted", func() bool { return n.Metric("stagefs_evictions_total") > 0 })
			harness.Eventually(t, "the full disk to be reported", func() bool {
				fill()
				return n.Metric("stagefs_cache_disk_full") == 1 && len(n.Info().Problems) > 0
			})
			readAll()
			fill()
			n.Run("stage", "large@v1").Want(t, 4, map[string]string{"blocks": " free, ", "inodes": "too few free inodes"}[name])
			n.wantState(api.Ready, "pinned@v1")
			n.wantHealthy()
			n.waitMetric(0, "stagefs_takeovers")

			n.waitSuccessor(n.whileUnserved(fill))
			readAll()
			n.Stop()
			fill()
			n.Start()
			readAll()
			if !n.wantState(api.Ready, "pinned@v1").Pinned {
				t.Error("the pin is lost")
			}

			n.must(os.RemoveAll(junk))
			n.waitMetric(0, "stagefs_cache_disk_full")
			n.Stage("large@v1")
			n.Stage("small@v1")
			n.waitMetric(0, "stagefs_takeovers")
			n.Restart()
			n.nas.Unmount()
			n.must(errors.Join(checkColdTree(pinned, smallFiles), checkColdTree(small, smallFiles), checkColdTree(large, largeFiles)))
			if strings.Contains(n.Log(), "SIGBUS") {
				t.Error("a process died of SIGBUS")
			}
		})
	}
}

func TestDiskThatFailsOutright(t *testing.T) {
	t.Parallel()
	disk := harness.NewDisk(t, 128<<20)
	n := newRootNode(t, harness.Options{Config: "warm = false\n", CacheDir: disk.Dir + "/cache"})
	n.Start()
	small, large := n.ready("small", smallFiles), n.ready("large", largeFiles)
	n.offer("next", smallFiles)
	reloadAndWait(t, n.Daemon, n.Config+"miss_timeout = \"1s\"\n") // only now, since it also bounds a stage's wait for the NAS
	n.wantHealthy()

	disk.PowerCut()
	n.wantHTTP("/healthz", http.StatusServiceUnavailable)
	n.waitMetric(1, "stagefs_cache_disk_failed")
	if len(n.Info().Problems) == 0 {
		t.Error("the daemon reports no problem")
	}
	read := func() []error {
		return []error{
			n.await("a reader", inBackground(func() error { return checkColdPath(small, smallFiles, 0) })),
			n.await("a reader", inBackground(func() error { return checkColdPath(large, largeFiles, 0) })),
		}
	}
	for _, err := range read() {
		if err != nil && !errors.Is(err, syscall.EIO) {
			t.Errorf("a reader got %v, want the right bytes or EIO", err)
		}
	}
	if r := n.Run("stage", "next@v1", "--timeout", "20s"); r.Code == 0 || r.Code == 5 || r.Code == 7 {
		t.Errorf("want staging onto a failed disk to be refused: %v", r)
	}
	n.nas.Unmount()
	if err := n.await("a reader", inBackground(func() error { return checkColdPath(small, smallFiles, 9) })); !errors.Is(err, syscall.EIO) {
		t.Errorf("with neither disk nor NAS a reader got %v, want EIO", err)
	}
	n.OK("status")
	n.waitMetric(0, "stagefs_takeovers")
	n.Stop()
}
