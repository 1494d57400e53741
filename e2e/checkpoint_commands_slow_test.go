//go:build slow

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

func TestSlowCheckpointBufferTakesItsRoomFromTheCache(t *testing.T) {
	t.Parallel()
	const disk, buffer, file = 256 << 20, 160 << 20, 50 << 20
	small, nas, root := harness.NewDisk(t, disk), testenv.TempDir(t), testenv.TempDir(t)
	refused := harness.Command{Args: []string{
		"daemon", "--cache-dir", small.Dir, "--mount", testenv.TempDir(t), "--socket", testenv.TempDir(t) + "/s", "--checkpoint-root", root,
	}}
	harness.Run(t, refused).Want(t, 2, "would not be on the cache's disk")

	d := harness.Start(t, harness.Options{CacheDir: small.Dir + "/cache", Sources: []string{nas + "/{dataset}/{version}"}, Config: "warm = false\n"})
	for _, dataset := range []string{"a", "b"} {
		succeed(t, os.MkdirAll(filepath.Join(nas, dataset, "v1"), 0o755))
		succeed(t, os.WriteFile(filepath.Join(nas, dataset, "v1", "f"), []byte(strings.Repeat(dataset, file)), 0o644))
		d.Stage(dataset + "@v1")
	}
	whole := d.Info().CapacityBytes
	d.Reload(rootsConfig(root) + fmt.Sprintf("capacity = %d\n", buffer))
	harness.Eventually(t, "the cache to make room", func() bool { return d.Metric("stagefs_cache_disk_free_bytes") >= buffer })
	wantSame(t, "the disk is called full", d.Metric("stagefs_cache_disk_full"), 0)
	d.Run("stage", "a@v1", "b@v1").Want(t, 4, "room for checkpoints")
	d.Reload("warm = false\n")
	harness.Eventually(t, "the cache to have its capacity back", func() bool { return d.Info().CapacityBytes == whole })
}
