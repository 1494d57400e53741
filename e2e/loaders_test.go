package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/loader"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

// debianPython is the interpreter that Debian's Python packages belong to.
const debianPython = "/usr/bin/python3"

// checkLoader makes a dataset in a format of testdata/loaders.py, and requires that its library
// reads the same from the mount as from the original, both before and after staging.
func checkLoader(t *testing.T, format string, modules ...string) {
	testenv.NeedFile(t, debianPython)
	probe := "import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
	if harness.Run(t, harness.Command{Program: debianPython, Args: append([]string{"-c", probe}, modules...)}).Code != 0 {
		testenv.Missing(t, "%s lacks one of the modules %q", debianPython, modules)
	}
	n := startRootNode(t, "")
	script, err := filepath.Abs("testdata/loaders.py")
	n.must(err)
	run := func(action, dir string) string {
		t.Helper()
		return harness.Run(t, harness.Command{Program: debianPython, Args: []string{"-B", script, action, format, dir}}).Want(t, 0).Stdout
	}
	n.must(os.MkdirAll(n.source(format), 0o755))
	run("make", n.source(format))
	want := run("read", n.source(format))
	if got := run("read", n.Path(format, "v1")); got != want {
		t.Errorf("before staging it read %q, want %q", got, want)
	}
	n.Stage(format + "@v1")
	n.nas.Unmount()
	n.Restart() // so that nothing comes from the first run's pages
	if got := run("read", n.Path(format, "v1")); got != want {
		t.Errorf("after staging it read %q, want %q", got, want)
	}
}

func TestLoadersMemmap(t *testing.T) {
	t.Parallel()
	checkLoader(t, "memmap", "numpy")
}

func TestLoadersBenchReadsBothSides(t *testing.T) {
	t.Parallel()
	const latency = 2 * time.Millisecond
	n := startRootNode(t, "")
	n.ready("data", smallFiles)
	n.nas.SetLatency(latency)
	n.nas.Reset()
	type side struct {
		loader.Reads
		StatsPerSecond float64 `json:"stats_per_second"`
	}
	got := harness.JSON[struct {
		State         api.State
		Source, Mount side
	}](t, n.Run("bench", "data@v1", "--workers", "4", "--batch-size", "4", "--compute", "1ms", "--epochs", "2", "--duration", "1m", "--json").Want(t, 0))
	for name, s := range map[string]side{"source": got.Source, "mount": got.Mount} {
		if s.Files != 2*int64(smallFiles.Files) || s.Bytes != 2*smallFiles.Bytes() || s.Errors != 0 {
			t.Errorf("two epochs on the %s: %+v", name, s)
		}
		if s.FilesPerSecond <= 0 || s.StatsPerSecond <= 0 || s.P50Seconds > s.P95Seconds || s.P95Seconds > s.P99Seconds || s.StalledShare <= 0 || s.StalledShare >= 1 {
			t.Errorf("the figures of the %s make no sense: %+v", name, s)
		}
	}
	if read := n.nas.Counts().BytesRead; read != 2*smallFiles.Bytes() || got.Source.P50Seconds < latency.Seconds() || got.State != api.Ready {
		t.Errorf("the NAS served %d bytes, want those of the source's side alone: %+v", read, got)
	}
	table := n.OK("bench", "data@v1")
	for _, word := range []string{"source", "mount", "files/s", "stats/s", "p50", "p95", "p99", "stalled"} {
		if !strings.Contains(strings.ToLower(table), word) {
			t.Errorf("the table lacks %q:\n%s", word, table)
		}
	}
	n.must(os.Mkdir(n.nas.BackingPath("packed"), 0o755))
	packWith(t, `tar -cf "$0" .`, n.source("data"), n.source("packed")+".tar")
	n.Run("bench", "packed@v1").Want(t, 0, "measuring the mount alone")
}
