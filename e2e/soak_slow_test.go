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
	d := newDrill(t, harness.Options{Config: drillPlain, Sources: []string{plain + "/{dataset}/{version}"}})
	d.must(os.MkdirAll(plain+"/shards/v1", 0o755))
	// Only the few bytes after each file's hole are ever fetched.
	for i := range count {
		f, err := os.Create(filepath.Join(plain, "shards", "v1", strconv.Itoa(i)))
		d.must(err)
		_, err = f.WriteAt(fmt.Appendf(nil, "%4d", i), tail)
		d.must(errors.Join(err, f.Close()))
	}
	d.Start()
	base := d.load()
	var files []*os.File
	for i := range count {
		f, got := d.open(d.Path("shards", "v1", strconv.Itoa(i))), make([]byte, 4)
		if _, err := f.ReadAt(got, tail); err != nil || string(got) != fmt.Sprintf("%4d", i) {
			t.Fatalf("file %d ends in %q (%v)", i, got, err)
		}
		files = append(files, f)
	}
	d.waitMetric(count, "stagefs_open_handles")
	t.Logf("idle %+v, with %d large files open %+v", base, count, d.load())
	d.must(d.load().within(base, drillLoad{64, mostOpen + 64, 64}))
	for _, f := range files {
		d.must(f.Close())
	}
	d.evict("shards")
	d.until(func() error { return d.load().within(base, drillLoad{16, 8, 64}) })
}
