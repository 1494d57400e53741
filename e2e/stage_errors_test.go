package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
	"stagefs/internal/text"
)

func TestStageNamesWhatFailedAndKeepsTheRest(t *testing.T) {
	t.Parallel()
	eachStagingEngine(t, func(t *testing.T, engine string) {
		r := newEngineRig(t, unsealedConfig, engine)
		flat := testtree.Flat{Files: 20, Size: 1000}
		succeed(t, flat.Write(r.source("d")))
		layFiles(t, r.source("d"), map[string]string{"secret": "12345"})
		r.run("stage", "nothing@v1").Want(t, 3, "nothing")
		r.run("stage", "d@v9").Want(t, 3, "v9")

		r.nas.SetFault(testnas.Fault{Errno: syscall.EACCES, Prefix: "data/d/v1/secret", Ops: []testnas.Op{testnas.Open}})
		result := r.run("stage", "d@v1").Want(t, 6, r.nas.Path("data/d/v1/secret"))
		wantSame(t, "stdout", result.Stdout, "")
		status := r.status("d")
		wantSame(t, "state", status.State, api.Failed)
		wantSame(t, "local bytes", status.LocalBytes, flat.Bytes())
		succeed(t, flat.CheckAll(r.mounted("d")))

		r.nas.ClearFault()
		r.nas.Reset()
		wantSame(t, "state", r.stage("d").State, api.Ready)
		wantSame(t, "bytes read by the second attempt", r.nas.Counts().BytesRead, 5)
	})
}

// When io_uring retries a short read of a FUSE file, it reads from the same offset again.
func TestStageCompletesShortReads(t *testing.T) {
	t.Parallel()
	eachStagingEngine(t, func(t *testing.T, engine string) {
		for _, nth := range []int64{0, 1} { // every read, and only the first
			r := newStageRig(t, unsealedConfig, "--engine", engine)
			succeed(t, testtree.Flat{Files: 1, Size: 4 << 20}.Write(r.source("d")))
			r.nas.SetFault(testnas.Fault{Short: true, Ops: []testnas.Op{testnas.Read}, Nth: nth})
			r.stage("d")
			r.compare("d")
		}
	})
}

func TestStageByAPathIntoAVersion(t *testing.T) {
	t.Parallel()
	r := newStageRig(t, "")
	layFiles(t, r.source("d"), map[string]string{"train/a": "1"})
	r.run("stage", r.nas.Path("data/d/v1/trian")).Want(t, 3, "trian")
	wantSame(t, "path", r.Stage(r.nas.Path("data/d/v1/train")), r.mounted("d", "train"))
	r.run("stage", r.mounted("d", "trian")).Want(t, 3, "trian")
}

func TestStageRefusesPlacesThatCannotWork(t *testing.T) {
	t.Parallel()
	r := newStageRig(t, "")
	layFiles(t, r.source("d"), map[string]string{"a": "1"})
	r.stage("d")
	dir, source := testenv.TempDir(t), r.source("d")
	newer, foreign := filepath.Join(dir, "newer"), filepath.Join(dir, "foreign")
	layFiles(t, newer, map[string]string{"format": "stagefs cache format 999\n"})
	layFiles(t, foreign, map[string]string{"notes": "mine"})
	mount, cache := filepath.Join(dir, "mnt"), filepath.Join(dir, "cache")
	for _, c := range []struct {
		source, mount, cache string
		code                 int
		phrases              []string
	}{
		{dir + "/absent", mount, cache, 3, []string{dir + "/absent"}},
		{source, source + "/mnt", cache, 2, []string{source + "/mnt", "inside"}},
		{source, mount, source + "/cache", 2, []string{source + "/cache", "inside"}},
		{source, mount, r.CacheDir, 4, []string{r.CacheDir, "in use"}},
		{source, r.Mount, cache, 4, []string{r.Mount, "another stagefs"}},
		{source, mount, newer, 2, []string{newer, "newer", "999"}},
		{source, mount, foreign, 2, []string{foreign, "notes"}},
	} {
		args := []string{"mount", c.source, c.mount, "--cache-dir", c.cache, "--socket", dir + "/sock"}
		harness.Run(t, harness.Command{Args: args, Timeout: 30 * time.Second}).Want(t, c.code, c.phrases...)
	}
	wantOnlyFiles(t, source, map[string]string{"a": "1"})
	wantFileContent(t, foreign+"/notes", "mine")
	wantFileContent(t, newer+"/format", "stagefs cache format 999\n")
	mounts, err := testenv.Mounts(dir)
	succeed(t, err)
	wantSame(t, "mounts left", len(mounts), 0)
	r.compare("d")
}

func TestStageCarriesAnyByteInAName(t *testing.T) {
	t.Parallel()
	r := newStageRig(t, "")
	const dataset = "caf\xe9 \"x\"\n\x1b[31m\\%s"
	files := map[string]string{strings.Repeat("\xff", 255): "longest"}
	for b := 1; b < 256; b++ {
		if b != '/' {
			files[string([]byte{'n', byte(b)})] = string([]byte{byte(b)})
		}
	}
	layFiles(t, r.source(dataset), files)
	status := r.stage(dataset)
	wantSame(t, "dataset", status.Dataset, dataset)
	wantSame(t, "path", string(status.Path), r.mounted(dataset))
	wantSame(t, "printed path", r.Stage(dataset+"@v1"), r.mounted(dataset))
	wantOnlyFiles(t, r.mounted(dataset), files)

	listed := harness.JSON[api.StatusList](t, r.run("ls", "--json").Want(t, 0))
	if !slices.ContainsFunc(listed.Versions, func(s api.Status) bool { return s.Dataset == text.Raw(dataset) }) {
		t.Errorf("ls lacks the dataset: %+v", listed)
	}
	for _, command := range []string{"ls", "status"} {
		if out := r.OK(command) + r.Log(); strings.Contains(out, "\x1b") {
			t.Errorf("%s or the log passes an escape sequence on: %q", command, out)
		}
	}
	wantSame(t, "files in the metrics", r.Metric("stagefs_version_files"), float64(len(files)))
}

func TestStageExpectsADigest(t *testing.T) {
	t.Parallel()
	r := newStageRig(t, unsealedConfig)
	layFiles(t, r.source("d"), map[string]string{"a": "one", "b/c": "two"})
	layFiles(t, r.source("copy"), map[string]string{"a": "one", "b/c": "two"})
	layFiles(t, r.source("content"), map[string]string{"a": "one", "b/c": "twO"})
	layFiles(t, r.source("name"), map[string]string{"a": "one", "b/d": "two"})
	digest := r.stage("d").Digest
	r.stage("copy", "--expect", digest)
	r.stage("d", "--expect", digest)
	for _, other := range []string{"content", "name", "name"} { // the last is ready already
		wantSame(t, "stdout", r.run("stage", other+"@v1", "--expect", digest).Want(t, 9, digest).Stdout, "")
	}
	r.run("stage", "d@v1", "--expect", "sha256:12").Want(t, 2, "digest")
}

func TestStageOnlyASplit(t *testing.T) {
	t.Parallel()
	r := newStageRig(t, unsealedConfig)
	files := map[string]string{"train/a.jpg": noise(1, 10), "train/x/b.jpg": noise(2, 20), "val/c.jpg": noise(3, 40), "val/d.txt": noise(4, 80)}
	for _, c := range []struct {
		dataset string
		flags   []string
		bytes   int64
	}{
		{"a", []string{"--include", "val/**"}, 120},
		{"b", []string{"--exclude", "val"}, 30},
		{"c", []string{"--include", "*.jpg", "--exclude", "train/x"}, 50},
	} {
		layFiles(t, r.source(c.dataset), files)
		r.nas.Reset()
		status := r.stage(c.dataset, c.flags...)
		wantSame(t, "state", status.State, api.Partial)
		wantSame(t, "local bytes", status.LocalBytes, c.bytes)
		wantBytesRead(t, r.nas, c.bytes)
		wantOnlyFiles(t, r.mounted(c.dataset), files)
		wantSame(t, "state after a whole stage", r.stage(c.dataset).State, api.Ready)
		wantBytesRead(t, r.nas, 150)
	}
	layFiles(t, r.source("e"), files)
	r.run("stage", "e@v1", "--include", "tset/**").Want(t, 0, "no file matches")
	if result := r.run("stage", "e@v1", "--include", "val").Want(t, 0); strings.Contains(result.Stderr, "no file matches") {
		t.Errorf("want no word of the earlier request's mistake: %v", result)
	}
	r.run("stage", "e@v1", "--include", "[").Want(t, 2, "pattern")
}

func TestStageASplitThatIsMadeOfLinks(t *testing.T) {
	t.Parallel()
	r := newStageRig(t, unsealedConfig)
	wanted := map[string]string{"soft": noise(1, 10), "chain": noise(2, 20), "dir/c": noise(3, 40), "hard": noise(4, 80)}
	layFiles(t, r.source("d", "all"), map[string]string{"a": wanted["soft"], "b": wanted["chain"], "sub/c": wanted["dir/c"], "d": wanted["hard"], "unused": noise(5, 160)})
	val := r.source("d", "val")
	succeed(t, os.Mkdir(val, 0o755), os.Link(r.source("d", "all/d"), val+"/hard"), os.Symlink("b", r.source("d", "all/link")),
		os.Symlink("all", r.source("d", "alias")), os.Symlink("../alias/a", val+"/soft"), os.Symlink("../all/link", val+"/chain"), os.Symlink("../all/sub", val+"/dir"))
	_, err := os.Stat(r.mounted("d", "all/d")) // so that the node knows the file by its other name first
	succeed(t, err)
	wantSame(t, "local bytes", r.stage("d", "--include", "val").LocalBytes, 150)
	r.nas.Reset()
	for name, content := range wanted {
		wantFileContent(t, r.mounted("d", "val", name), content)
	}
	wantBytesRead(t, r.nas, 0)
}
