package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

// stageList stages a reference with a list on standard input.
func (n *node) stageList(ref, list string, flags ...string) harness.Result {
	n.t.Helper()
	c := n.Command(append([]string{"stage", ref, "--json", "--files-from", "-"}, flags...)...)
	c.Stdin = list
	return harness.Run(n.t, c)
}

func splitOf(t testing.TB, r harness.Result) api.Split {
	t.Helper()
	return *harness.JSON[api.StatusList](t, r).Versions[0].Split
}

// wantLocal reads files through the mount, and requires that the NAS sends nothing.
func (n *node) wantLocal(dir string, files map[string]string, names ...string) {
	n.t.Helper()
	n.nas.Reset()
	for _, name := range names {
		n.wantFile(dir+"/"+name, files[name])
	}
	wantBytesRead(n.t, n.nas, 0)
}

var splitFiles = map[string]string{"train/a": "1", "train/b": "22", "val/c": "4444", "val/x/d.jpg": "88888888", "v[a]l/e": "sixteen bytes..."}

func TestPathIntoAVersionStagesOnlyThat(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	for name, c := range map[string]struct {
		paths, flags []string
		bytes        int64
	}{
		"dir":      {paths: []string{"val"}, bytes: 12},
		"file":     {paths: []string{"train/b"}, bytes: 2},
		"two":      {paths: []string{"val/x", "train"}, bytes: 11},
		"no-glob":  {paths: []string{"v[a]l"}, bytes: 16},
		"link":     {paths: []string{"alias/x"}, bytes: 8},
		"patterns": {paths: []string{"val"}, flags: []string{"--include", "x/*.jpg"}, bytes: 8},
		"both":     {paths: []string{"alias"}, flags: []string{"--exclude", "x/*.jpg"}, bytes: 4},
	} {
		n.subtest(t, name, func(t *testing.T, n *node) {
			layFiles(t, n.source(name), splitFiles)
			n.symlink("val", "sets/"+name+"/v1/alias")
			args := append([]string{"stage", "--json"}, c.flags...)
			for _, path := range c.paths {
				args = append(args, n.nas.Path("sets", name, "v1", path))
			}
			n.nas.Reset()
			for i, v := range harness.JSON[api.StatusList](t, n.Run(args...).Want(t, 0)).Versions {
				wantSame(t, "path", string(v.Path), n.mounted(name, c.paths[i]))
				wantSame(t, "source", string(v.Source), n.nas.Path("sets", name, "v1", c.paths[i]))
				wantSame(t, "the split", fmt.Sprint(v.Split.State, " ", v.Split.Bytes), fmt.Sprint("complete ", c.bytes))
			}
			wantBytesRead(t, n.nas, c.bytes)
		})
	}
	wantSame(t, "listings of another directory", n.nas.Listings("sets/dir/v1/train"), 0)
	n.Restart()
	for path, want := range map[string]api.SplitState{"val": api.SplitComplete, "val/x": api.SplitComplete, "train": api.SplitIncomplete} {
		wantSame(t, path, n.Status(n.mounted("dir", path)).Split.State, want)
	}
	if out := n.OK("status", "dir@v1"); !strings.Contains(out, "val: complete, 2 files") {
		t.Error(out)
	}
	layFiles(t, n.source("job"), splitFiles)
	n.nas.Reset()
	hook := func(name string, flags ...string) string {
		c := n.Command(append([]string{"slurm", name, "--no-syslog"}, flags...)...)
		c.Env = append(c.Env, "SLURM_JOB_ID=17", fmt.Sprint("SLURM_JOB_UID=", os.Getuid()),
			"SLURM_JOB_COMMENT=stagefs:"+n.nas.Path("sets/job/v1/val")+","+n.nas.Path("sets/job/v1/train/a"))
		return harness.Run(t, c).Want(t, 0).Stdout
	}
	hook("prolog", "--wait", "8s")
	if out := hook("task-prolog"); !strings.Contains(out, "_1="+n.mounted("job", "val")+"\n") || !strings.Contains(out, "_2="+n.mounted("job", "train/a")+"\n") {
		t.Error(out)
	}
	// The prolog may end first, and the version is also partial between the runs of its two splits.
	for _, path := range []string{"val", "train/a"} {
		harness.Eventually(t, path+" to be staged", func() bool { return n.Status(n.mounted("job", path)).Split.State == api.SplitComplete })
	}
	n.WaitState("job@v1", api.Partial)
	wantBytesRead(t, n.nas, 13)
	n.nas.Reset()
	wantSame(t, "run's path", n.OK("run", n.nas.Path("sets/dir/v1/train"), "--", "sh", "-c", `cat "$STAGEFS_PATH"/*`), "122")
	wantBytesRead(t, n.nas, 3)
}

func TestPatternListsOnlyTheDirectoriesThatItCanReach(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	for name, c := range map[string]struct {
		pattern string
		bytes   int64
		lists   bool // train
	}{
		"name":   {"/val", 12, false},
		"glob":   {"v*/x/*.jpg", 8, false},
		"either": {"/{val,test}", 12, false},
		"braces": {"{val/x,train}/*", 11, true},
		"depth":  {"*.jpg", 8, true},
	} {
		layFiles(t, n.source(name), splitFiles)
		n.nas.Reset()
		n.Run("stage", name+"@v1", "--include", c.pattern).Want(t, 0)
		wantBytesRead(t, n.nas, c.bytes)
		wantSame(t, c.pattern+" lists train", n.nas.Listings("sets/"+name+"/v1/train") > 0, c.lists)
	}
}

func TestListIsTakenAsResearchersWriteIt(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	elsewhere := testenv.TempDir(t) + "/nas"
	n.must(os.Symlink(n.nas.Path("sets"), elsewhere))
	for name, c := range map[string]struct {
		path, list string
		bytes      int64
	}{
		"relative": {"", "./train/b\r\n\r\n\"val/c\"\rtrain//b", 6},
		"absolute": {"", n.nas.Path("sets/absolute/v1/train/b") + "\n" + n.mounted("absolute", "val/c") + "\n" + elsewhere + "/absolute/v1/train/a\n", 7},
		"dirs":     {"", "val/\ntrain/a\n", 13},
		"links":    {"", "alias/c\ntrain/link\n", 12},
		"inside":   {"val", "c\n" + elsewhere + "/inside/v1/val/x/d.jpg\n", 12},
	} {
		n.subtest(t, name, func(t *testing.T, n *node) {
			layFiles(t, n.source(name), splitFiles)
			n.symlink("val", "sets/"+name+"/v1/alias")
			n.symlink("../val/x/d.jpg", "sets/"+name+"/v1/train/link")
			n.nas.Reset()
			split := splitOf(t, n.stageList(n.nas.Path("sets", name, "v1", c.path), c.list).Want(t, 0))
			wantSame(t, "state, bytes and missing", fmt.Sprint(split.State, " ", split.Bytes, split.Missing), fmt.Sprint("complete ", c.bytes, 0))
			wantBytesRead(t, n.nas, c.bytes)
		})
	}
	n.wantLocal(n.mounted("relative"), splitFiles, "train/b", "val/c")
	wantOnlyFiles(t, n.Stage("relative@v1")+"/val", map[string]string{"c": "4444", "x/d.jpg": "88888888"})
}

func TestWhatMatchesNothingIsAnErrorAndWhatIsMissingIsNamed(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	layFiles(t, n.source("open"), splitFiles)
	layFiles(t, n.source("ready"), splitFiles)
	n.stage("ready")
	n.write("sets/packed/v1.tar", tarText(t, tarMember{name: "train/a", text: "1"}, tarMember{name: "val/c", text: "4444"}))
	n.Run("stage", n.nas.Path("sets/packed/v1/tset"), "--lease", "job").Want(t, 3, "check the path")
	wantSame(t, "leases after a wrong path into an archive", len(n.Status("packed@v1").Leases), 0)
	for _, ref := range []string{"open@v1", "ready@v1", "packed@v1"} {
		n.subtest(t, ref, func(t *testing.T, n *node) {
			n.Run("stage", ref, "--include", "train", "--include", "tset", "--lease", "job").Want(t, 3, "no file matches --include tset")
			n.stageList(ref, "a\n../v1/train/a\n", "--lease", "job").Want(t, 3, "no path of the list", "a, ../v1/train/a")
			wantSame(t, "leases", len(n.Status(ref).Leases), 0)
			r := n.stageList(ref, "path\nval/c\nval/c/below\n/etc/passwd\n").Want(t, 0, "missing 3 of the list's 4 paths: path, val/c/below, /etc/passwd")
			wantSame(t, "missing", splitOf(t, r).Missing, 3)
			wantSame(t, "their names", fmt.Sprint(splitOf(t, r).FirstMissing), "[path val/c/below /etc/passwd]")
		})
	}
	n.stageList("open@v1", "\n").Want(t, 3, "empty")
	n.stageList("open@v1", "val/c", "ready@v1").Want(t, 2, "one reference")
	n.Run("stage", "open@v1", "--files-from", n.nas.Path("none")).Want(t, 2, "no such file")
}

func TestSplitThatStagesNothingSaysSo(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	outside := testenv.TempDir(t)
	layFiles(t, outside, splitFiles)
	for _, dataset := range []string{"open", "ready"} {
		layFiles(t, n.source(dataset), splitFiles)
		n.symlink(outside, "sets/"+dataset+"/v1/elsewhere")
	}
	n.stage("ready")
	for _, path := range []string{"open/v1/elsewhere", "open/v1/elsewhere/val", "ready/v1/elsewhere/val"} {
		n.Run("stage", n.nas.Path("sets", path)).Want(t, 3, "leaves the version", outside, "--root")
	}
	n.Run("stage", "open@v1", "--exclude", "*").Want(t, 0, "--exclude leaves no file")
	n.stageList("open@v1", "val/c", "--exclude", "val").Want(t, 0, "--exclude leaves no file")
	wantSame(t, "warnings", len(harness.JSON[api.StatusList](t, n.stageList("open@v1", "val/c", "--exclude", "train")).Warnings), 0)
}

func TestListTellsNothingOfAClosedDirectory(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t)
	n := startNode(t, unsealedConfig)
	user := harness.User{UID: 61001, GID: 61001}
	stage := func(ref, list string) harness.Result {
		c := n.Command("stage", ref, "--json", "--files-from", "-")
		c.Stdin, c.User = list, &user
		return harness.Run(t, c)
	}
	for _, dataset := range []string{"open", "ready"} {
		layFiles(t, n.source(dataset), splitFiles)
		n.must(os.Chmod(n.source(dataset, "val"), 0o700))
	}
	n.stage("ready")
	n.stageList("open@v1", "val/c").Want(t, 0)
	stage("open@v1", "train/a\nval/c").Want(t, 6)
	wantSame(t, "missing", fmt.Sprint(splitOf(t, stage("ready@v1", "train/none\nval/c\nval/none").Want(t, 0)).FirstMissing), "[train/none]")
	n.RunAs(user, "stage", "ready@v1", "--include", "val/none").Want(t, 0)
	wantSame(t, "the user's splits", len(harness.JSON[api.Status](t, n.RunAs(user, "status", "open@v1", "--json")).Splits), 1)
}

func TestListIsFetchedInItsOrderAndResumedAfterACrash(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t)
	n := startNode(t, unsealedConfig)
	const files, inFlight = 1500, 512
	flat := n.fill("sets/data/v1", files+100, 10)
	var list []string
	for i := files - 1; i >= 0; i-- {
		list = append(list, flat.Path(i))
	}
	var mu sync.Mutex
	var order []string
	reached, release := n.holdReads(func(path string, _ int64) bool {
		mu.Lock()
		defer mu.Unlock()
		order = append(order, strings.TrimPrefix(path, "sets/data/v1/"))
		return len(order) > 100
	})
	n.stageList("data@v1", strings.Join(list, "\n"), "--no-wait").Want(t, 0)
	harness.Eventually(t, "the hundredth read", reached)
	wantSame(t, "the split", n.status("data").Splits[0].State, api.SplitStaging)
	mu.Lock()
	for _, path := range order[:100] {
		if at := slices.Index(list, path); at < 0 || at > 100+inFlight {
			t.Errorf("%s was among the first reads, and is number %d in the list", path, at)
		}
	}
	mu.Unlock()
	n.Replace(syscall.SIGKILL)
	release()
	harness.Eventually(t, "the split to be complete", func() bool {
		splits := n.status("data").Splits
		return len(splits) == 1 && splits[0].State == api.SplitComplete
	})
	wantSame(t, "local files", n.status("data").LocalFiles, files)
}

func TestLeasedListAndPathHoldTheirRoomAndAMistakeEvictsNothing(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	room := int(n.Info().RoomBytes)
	files := map[string]string{"listed": noise(1, room*15/100), "val/a": noise(2, room*15/100), "unleased": noise(3, room*15/100), "huge": noise(4, room*110/100)}
	layFiles(t, n.source("data"), files)
	residents := n.settleResidents(22)
	n.Run("stage", "data@v1", "--include", "listed", "--include", "tset").Want(t, 3)
	n.write("sets/other/v1/file", "data")
	n.Run("stage", "data@v1", "other@v1", "--include", "listed").Want(t, 3, "other/v1")
	n.stageList("data@v1", "listed", "--include", "listed", "--include", "tset").Want(t, 3)
	wantSame(t, "residents after a mistake", len(n.stillReady(residents)), len(residents))

	n.stageList("data@v1", "listed", "--lease", "job").Want(t, 0)
	n.Stage(n.mounted("data", "val"), "--lease", "job")
	n.Stage(n.mounted("data", "unleased"))
	n.Restart()
	n.Run("stage", "data@v1").Want(t, 4)
	n.write("sets/next/v1/file", noise(5, room*60/100))
	n.Stage("next@v1")
	n.wantLocal(n.mounted("data"), files, "listed", "val/a")
	wantSame(t, "the leased split", n.Status(n.mounted("data", "val")).Split.State, api.SplitComplete)
	wantSame(t, "the split that was shed", n.Status(n.mounted("data", "unleased")).Split.State, api.SplitIncomplete)
}

func TestResolveKeepsAPathIntoAVersion(t *testing.T) {
	t.Parallel()
	n := startMixedNode(t, unsealedConfig)
	for _, dir := range []string{"sets/tree/v1", "vision/.snapshot/monday/faces", "flat/notes", "scratch/me"} {
		layFiles(t, n.nas.BackingPath(dir), splitFiles)
	}
	n.symlink("v1", "sets/tree/stable")
	n.write("sets/packed/v1.tar", tarText(t, tarMember{name: "val/c", text: "4444"}))
	for given, want := range map[string]string{
		n.nas.Path("sets/tree/latest/val"):              n.nas.Path("sets/tree/v1/val"),
		n.Path("tree/stable/val"):                       n.nas.Path("sets/tree/v1/val"),
		n.nas.Path("sets/packed/v1.tar/val"):            n.nas.Path("sets/packed/v1/val"),
		n.nas.Path("vision/.snapshot/monday/faces/val"): n.nas.Path("vision/.snapshot/monday/faces/val"),
		n.nas.Path("flat/notes/val"):                    n.nas.Path("flat/notes/val"),
	} {
		ref := n.OK("resolve", given)
		path, _, _ := strings.Cut(ref, "@fp-")
		wantSame(t, "resolve "+given, path, want)
		n.wantFile(n.Stage(ref)+"/c", "4444")
	}
	fixed := n.OK("resolve", n.nas.Path("flat/notes/val"))
	n.write("flat/notes/val/new", "1")
	n.evict("notes")
	n.Run("stage", fixed).Want(t, 9)

	n.Run("resolve", n.Stage(n.nas.Path("scratch/me"))+"/val").Want(t, 0, "means all of")
	n.write("sets/model/best.pt", "weights")
	wantSame(t, "a single file", n.OK("resolve", n.Stage("model@best.pt")), "model@best.pt")
}

func TestSplitFollowsALinkThatGoesUpFromAnotherLink(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	for name, stage := range map[string]func() harness.Result{
		"path":    func() harness.Result { return n.Run("stage", n.nas.Path("sets/path/v1/picked/link")) },
		"pattern": func() harness.Result { return n.Run("stage", "pattern@v1", "--include", "/picked") },
		"list":    func() harness.Result { return n.stageList("list@v1", "picked/link") },
	} {
		n.subtest(t, name, func(t *testing.T, n *node) {
			layFiles(t, n.source(name), splitFiles)
			n.symlink("../val/x", "sets/"+name+"/v1/train/deep")
			n.symlink("../train/deep/../c", "sets/"+name+"/v1/picked/link")
			stage().Want(t, 0)
			n.wantLocal(n.mounted(name, "picked"), map[string]string{"link": "4444"}, "link")
		})
	}
}
