package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
)

// unsealedConfig lets every open, and each first read, reach the daemon.
const unsealedConfig = "seal = false\nwarm = false\nhot_files = 0\n"

// sealedConfig seals a version whatever the sizes of its files.
const sealedConfig = "passthrough = false\n"

// stageRig is a daemon whose source is data/{dataset}/{version} on a test NAS.
type stageRig struct {
	*harness.Daemon
	nas *testnas.NAS
	t   *testing.T
}

func newStageRig(t *testing.T, config string, args ...string) stageRig {
	t.Helper()
	nas := testnas.New(t, testnas.Options{})
	succeed(t, os.Mkdir(nas.BackingPath("data"), 0o755))
	return stageRigOn(t, nas, config, args...)
}

// newEngineRig has a NAS with a page cache, since a FUSE source without one is read by threads whatever the engine.
func newEngineRig(t *testing.T, config, engine string) stageRig {
	t.Helper()
	return stageRigOn(t, testnas.New(t, testnas.Options{PageCache: true}), config, "--engine", engine)
}

// stageRigOn starts one more node on a NAS.
func stageRigOn(t *testing.T, nas *testnas.NAS, config string, args ...string) stageRig {
	t.Helper()
	sources := []string{nas.Path("data", "{dataset}", "{version}")}
	return stageRig{harness.Start(t, harness.Options{Sources: sources, Config: config, Args: args}), nas, t}
}

// in is the same rig for a subtest's own assertions.
func (r stageRig) in(t *testing.T) stageRig {
	r.t = t
	return r
}

// source is where a test writes version v1 of a dataset.
func (r stageRig) source(dataset string, elem ...string) string {
	return r.nas.BackingPath("data", dataset, "v1", filepath.Join(elem...))
}

// mounted is where version v1 of a dataset appears.
func (r stageRig) mounted(dataset string, elem ...string) string {
	return r.Path(dataset, "v1", filepath.Join(elem...))
}

func (r stageRig) run(args ...string) harness.Result {
	r.t.Helper()
	return harness.Run(r.t, r.Command(args...))
}

// stage stages version v1 of a dataset, and returns its status.
func (r stageRig) stage(dataset string, flags ...string) api.Status {
	r.t.Helper()
	result := r.run(slices.Concat([]string{"stage", dataset + "@v1", "--json"}, flags)...).Want(r.t, 0)
	return harness.JSON[api.StatusList](r.t, result).Versions[0]
}

func (r stageRig) status(dataset string) api.Status {
	r.t.Helper()
	return harness.JSON[api.Status](r.t, r.run("status", dataset+"@v1", "--json").Want(r.t, 0))
}

func (r stageRig) compare(dataset string) {
	r.t.Helper()
	succeed(r.t, testtree.Compare(r.source(dataset), r.mounted(dataset), testtree.SkipRoot))
}

// holdReads makes the NAS's reads of the paths that pick chooses wait until release.
func (r stageRig) holdReads(pick func(path string, offset int64) bool) (reached func() bool, release func()) {
	first, gate := make(chan struct{}), make(chan struct{})
	arrive, release := sync.OnceFunc(func() { close(first) }), sync.OnceFunc(func() { close(gate) })
	r.nas.BeforeRead(func(path string, offset int64) {
		if pick(path, offset) {
			arrive()
			<-gate
		}
	})
	r.t.Cleanup(release)
	return func() bool {
		select {
		case <-first:
			return true
		default:
			return false
		}
	}, release
}

func succeed(t testing.TB, errs ...error) {
	t.Helper()
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

func wantSame[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// wantBytesRead allows for the two bytes with which the ring probes a FUSE source.
func wantBytesRead(t testing.TB, nas *testnas.NAS, want int64) {
	t.Helper()
	if got := nas.Counts().BytesRead; got < want || got > want+2 {
		t.Errorf("%d bytes were read from the NAS, want %d", got, want)
	}
}

// shortOr chooses a size for a run with or without -short.
func shortOr(short, full int) int {
	if testing.Short() {
		return short
	}
	return full
}

// noise is n bytes that do not compress.
func noise(seed uint64, n int) string {
	data := make([]byte, n)
	testtree.Flat{Seed: seed}.Fill(data, 0, 0)
	return string(data)
}

func layFiles(t testing.TB, root string, files map[string]string) {
	t.Helper()
	for name, content := range files {
		path := filepath.Join(root, name)
		succeed(t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644))
	}
}

func wantFileContent(t testing.TB, path, want string) {
	t.Helper()
	data, err := os.ReadFile(path)
	if succeed(t, err); string(data) != want {
		t.Errorf("%q holds %d bytes, %.40q; want %d bytes, %.40q", path, len(data), data, len(want), want)
	}
}

// wantOnlyFiles requires that root holds these files, and nothing else but directories.
func wantOnlyFiles(t testing.TB, root string, files map[string]string) {
	t.Helper()
	found := 0
	succeed(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		if want, ok := files[strings.TrimPrefix(path, root+"/")]; ok {
			found++
			wantFileContent(t, path, want)
		} else {
			t.Errorf("%q should not exist", path)
		}
		return nil
	}))
	wantSame(t, "files found", found, len(files))
}

func awaitLogLine(t testing.TB, d *harness.Daemon, phrase string, times int) {
	t.Helper()
	harness.Eventually(t, "the log to say "+phrase, func() bool { return strings.Count(d.Log(), phrase) >= times })
}
