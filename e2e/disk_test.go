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
		} else if end += chunk; err != nil {
			return err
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

func TestDiskFilledBySomeoneElse(t *testing.T) {
	t.Parallel()
	for name, filler := range map[string]func(string) error{"blocks": fillBlocks, "inodes": fillInodes} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			disk := harness.NewDisk(t, 128<<20, "-N", "512")
			d := newDrill(t, harness.Options{Config: "warm = false\n", CacheDir: disk.Dir + "/cache"})
			d.Start()
			junk := filepath.Join(disk.Dir, "junk")
			d.must(os.Mkdir(junk, 0o755))
			fill := func() {
				if err := filler(junk); !errors.Is(err, unix.ENOSPC) {
					d.must(err)
				}
			}
			pinned, spare := d.ready("pinned", drillSmall), d.ready("spare", drillLarge)
			d.OK("pin", "pinned@v1")
			small, large := d.offer("small", drillSmall), d.offer("large", drillLarge)
			readAll := func() {
				t.Helper()
				d.must(d.await("a reader", drillGo(func() error {
					return errors.Join(checkColdTree(pinned, drillSmall), checkColdTree(spare, drillLarge),
						checkColdTree(small, drillSmall), checkColdTree(large, drillLarge))
				})))
			}

			fill()
			harness.Eventually(t, "what may go to be evicted", func() bool { return d.Metric("stagefs_evictions_total") > 0 })
			harness.Eventually(t, "the full disk to be reported", func() bool {
				fill()
				return d.Metric("stagefs_cache_disk_full") == 1 && len(d.Info().Problems) > 0
			})
			readAll()
			fill()
			d.Run("stage", "large@v1").Want(t, 4, map[string]string{"blocks": " free, ", "inodes": "too few free inodes"}[name])
			d.wantState("pinned", api.Ready)
			d.wantHTTP("/healthz", http.StatusOK)
			d.waitMetric(0, "stagefs_takeovers")

			d.waitSuccessor(d.whileUnserved(fill))
			readAll()
			d.Stop()
			fill()
			d.Start()
			readAll()
			if !d.wantState("pinned", api.Ready).Pinned {
				t.Error("the pin is lost")
			}

			d.must(os.RemoveAll(junk))
			d.waitMetric(0, "stagefs_cache_disk_full")
			d.Stage("large@v1")
			d.Stage("small@v1")
			d.waitMetric(0, "stagefs_takeovers")
			d.Restart()
			d.nas.Unmount()
			d.must(errors.Join(checkColdTree(pinned, drillSmall), checkColdTree(small, drillSmall), checkColdTree(large, drillLarge)))
			if strings.Contains(d.Log(), "SIGBUS") {
				t.Error("a process died of SIGBUS")
			}
		})
	}
}

func TestDiskThatFailsOutright(t *testing.T) {
	t.Parallel()
	disk := harness.NewDisk(t, 128<<20)
	d := newDrill(t, harness.Options{Config: "warm = false\nmiss_timeout = \"1s\"\n", CacheDir: disk.Dir + "/cache"})
	d.Start()
	small, large := d.ready("small", drillSmall), d.ready("large", drillLarge)
	d.offer("next", drillSmall)
	d.wantHTTP("/healthz", http.StatusOK)

	disk.PowerCut()
	d.wantHTTP("/healthz", http.StatusServiceUnavailable)
	d.waitMetric(1, "stagefs_cache_disk_failed")
	if len(d.Info().Problems) == 0 {
		t.Error("the daemon reports no problem")
	}
	read := func() []error {
		return []error{
			d.await("a reader", drillGo(func() error { return checkColdPath(small, drillSmall, 0) })),
			d.await("a reader", drillGo(func() error { return checkColdPath(large, drillLarge, 0) })),
		}
	}
	for _, err := range read() {
		if err != nil && !errors.Is(err, syscall.EIO) {
			t.Errorf("a reader got %v, want the right bytes or EIO", err)
		}
	}
	if r := d.Run("stage", "next@v1", "--timeout", "20s"); r.Code == 0 || r.Code == 5 || r.Code == 7 {
		t.Errorf("want staging onto a failed disk to be refused: %v", r)
	}
	d.nas.Unmount()
	if err := d.await("a reader", drillGo(func() error { return checkColdPath(small, drillSmall, 9) })); !errors.Is(err, syscall.EIO) {
		t.Errorf("with neither disk nor NAS a reader got %v, want EIO", err)
	}
	d.OK("status")
	d.waitMetric(0, "stagefs_takeovers")
	d.Stop()
}
