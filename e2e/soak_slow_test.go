//go:build slow

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

func TestSlowSoakOfThousandsOfLargeFiles(t *testing.T) {
	t.Parallel()
	const count, tail, mostOpen = 3000, 2 << 20, 2048
	plain := testenv.TempDir(t)
	n := newRootNode(t, harness.Options{Config: plainConfig, Sources: []string{plain + "/{dataset}/{version}"}})
	n.must(os.MkdirAll(plain+"/shards/v1", 0o755))
	// Only the few bytes after each file's hole are ever fetched.
	for i := range count {
		f, err := os.Create(filepath.Join(plain, "shards", "v1", strconv.Itoa(i)))
		n.must(err)
		_, err = f.WriteAt(fmt.Appendf(nil, "%4d", i), tail)
		n.must(errors.Join(err, f.Close()))
	}
	n.Start()
	base := n.load()
	var files []*os.File
	for i := range count {
		f, got := n.open(n.Path("shards", "v1", strconv.Itoa(i))), make([]byte, 4)
		if _, err := f.ReadAt(got, tail); err != nil || string(got) != fmt.Sprintf("%4d", i) {
			t.Fatalf("file %d ends in %q (%v)", i, got, err)
		}
		files = append(files, f)
	}
	n.waitMetric(count, "stagefs_open_handles")
	t.Logf("idle %+v, with %d large files open %+v", base, count, n.load())
	n.must(n.load().within(base, daemonLoad{64, mostOpen + 64, 64}))
	for _, f := range files {
		n.must(f.Close())
	}
	n.evict("shards@v1")
	n.until(func() error { return n.load().within(base, daemonLoad{16, 8, 64}) })
}
