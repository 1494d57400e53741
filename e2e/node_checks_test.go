package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"stagefs/internal/api"
	"stagefs/internal/testkit/testtree"
)

func (n *node) wantState(want api.State, ref string) api.Status {
	n.t.Helper()
	status := n.Status(ref)
	if status.State != want {
		n.t.Fatalf("%s is %s, want %s: %+v", ref, status.State, want, status)
	}
	return status
}

func (n *node) wantStates(want api.State, refs ...string) {
	n.t.Helper()
	for _, ref := range refs {
		n.wantState(want, ref)
	}
}

// wantWhy requires a phrase among the reasons that a version is there.
func (n *node) wantWhy(ref, phrase string) {
	n.t.Helper()
	if why := n.Status(ref).Why; !strings.Contains(fmt.Sprint(why), phrase) {
		n.t.Fatalf("%s is there because %q, want %q", ref, why, phrase)
	}
}

func (n *node) wantServed(dataset, want string) {
	n.t.Helper()
	if got := n.Status(dataset + "@v1").Served; got != want {
		n.t.Fatalf("%s is served as %q, want %q", dataset, got, want)
	}
}

func (n *node) wantSameAsSource(dataset string) {
	n.t.Helper()
	succeed(n.t, testtree.Compare(n.source(dataset), n.mounted(dataset), testtree.SkipRoot))
}

func (n *node) wantFile(path, want string) {
	n.t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		n.t.Fatalf("%s holds %.60q (%d bytes, %v), want %.60q (%d bytes)", path, got, len(got), err, want, len(want))
	}
}

func (n *node) wantHTTP(path string, want int) {
	n.t.Helper()
	if got, body, err := n.Get(path); err != nil || got != want {
		n.t.Fatalf("%s answered %d %q (%v), want %d", path, got, body, err, want)
	}
}

func (n *node) waitMetric(want float64, name string, labels ...string) {
	n.t.Helper()
	n.until(func() error {
		if got := n.Metric(name, labels...); got != want {
			return fmt.Errorf("%s%q is %v, want %v", name, labels, got, want)
		}
		return nil
	})
}

// onDisk measures the cache directory as du does.
func (n *node) onDisk() (bytes int64) {
	seen := map[uint64]bool{}
	_ = filepath.Walk(n.CacheDir, func(_ string, info fs.FileInfo, err error) error {
		if err != nil {
			return nil //nolint:nilerr // files come and go under a live daemon
		}
		if st, ok := info.Sys().(*syscall.Stat_t); ok && !seen[st.Ino] {
			seen[st.Ino] = true
			bytes += st.Blocks * 512
		}
		return nil
	})
	return bytes
}

// dataFiles lists the cache's segments and large files.
func (n *node) dataFiles() []string {
	segments, _ := filepath.Glob(filepath.Join(n.CacheDir, "gen", "*", "seg-*"))
	large, _ := filepath.Glob(filepath.Join(n.CacheDir, "gen", "*", "file-*"))
	return append(segments, large...)
}

// waitOnlyData waits until the cache holds no data but these files.
func (n *node) waitOnlyData(want []string) {
	n.t.Helper()
	n.until(func() error {
		if got := n.dataFiles(); !slices.Equal(got, want) {
			return fmt.Errorf("the cache holds %q, want %q", got, want)
		}
		return nil
	})
}
