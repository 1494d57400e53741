package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
)

// stallWrites holds up whatever sends data to the NAS, until ClearFault.
func (tr *trainer) stallWrites() {
	tr.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Write}})
}

func TestCheckpointIsWhatWasCommitted(t *testing.T) {
	t.Parallel()
	tr := startTrainer(t)
	dir, first := tr.begin(), save{1, 1}
	tr.stallWrites()
	tr.commit(dir, first, 1)
	tr.shell(dir, "echo weights >model.pt")
	tr.checkpoint("commit", dir+"/model.pt").Want(t, 0)
	tr.waitHung()

	// torch.save truncates in place, and a trainer rotates its own checkpoints.
	tr.shell(dir, `mkdir -p step1/optim; for file in model.pt latest step1/model-1 step1/optim/state-1; do echo again >$file; done`)
	tr.shell(dir, "rm -r ./*")
	tr.wantVisible()
	tr.nas.ClearFault()
	tr.drain()
	tr.wantPublished(first)
	tr.wantFile(tr.stored("model.pt"), "weights\n")
	tr.wantVisible(markerName, "model.pt", "step1")
	tr.must(filepath.Walk(tr.stored(), func(path string, info os.FileInfo, err error) error {
		if err == nil && info.Sys().(*syscall.Stat_t).Uid != labOwner.UID {
			t.Errorf("%s is not the user's", path)
		}
		return err
	}))
}

func TestCheckpointOutlivesTheDaemon(t *testing.T) {
	t.Parallel()
	tr := startTrainer(t)
	startPoller(t, tr.stored(), 1)
	dir := tr.begin()
	for i, c := range []struct {
		name string
		end  func(tr *trainer)
	}{
		{"crash", func(tr *trainer) { tr.Replace(syscall.SIGKILL) }},
		{"upgrade", func(tr *trainer) { tr.Replace(syscall.SIGUSR2) }},
		{"stop, and the cache is deleted", func(tr *trainer) {
			tr.Stop()
			tr.must(os.RemoveAll(tr.CacheDir))
			tr.Start()
		}},
	} {
		tr.subtest(t, c.name, func(t *testing.T, tr *trainer) {
			sending, queued := save{2*i + 1, 1}, save{2*i + 2, 1}
			tr.stallWrites()
			tr.commit(dir, sending, 1)
			tr.commit(dir, queued, 1)
			tr.waitHung()
			c.end(tr)
			if unsent := tr.unsent(); len(unsent) != 2 {
				t.Errorf("the unsent checkpoints are %+v, want two", unsent)
			}
			tr.nas.ClearFault()
			tr.drain()
			tr.must(sending.check(tr.stored(sending.name())))
			tr.wantPublished(queued)
		})
	}
}

func TestCheckpointIsRetriedAfterAListingBreaksOff(t *testing.T) {
	t.Parallel()
	tr := startTrainer(t)
	dir, s := tr.begin(), save{1, 1}
	tr.nas.SetFault(testnas.Fault{Errno: syscall.EINVAL, Ops: []testnas.Op{testnas.Readdir}})
	tr.commit(dir, s, 1)
	tr.until(func() error { return wantPhrases(tr.Log(), "cannot send a checkpoint") })
	tr.nas.ClearFault()
	tr.checkpoint("wait").Want(t, 0)
	tr.wantPublished(s)
}

func TestCheckpointStaysWhileTheNASWillNotTakeIt(t *testing.T) {
	t.Parallel()
	tr := startTrainer(t)
	dir := tr.begin()
	fail := func(errno syscall.Errno, ops ...testnas.Op) func() {
		return func() { tr.nas.SetFault(testnas.Fault{Errno: errno, Ops: ops}) }
	}
	for i, c := range []struct {
		name       string
		start, end func()
		told       string
	}{
		{"outage", fail(syscall.EIO), tr.nas.ClearFault, "input/output error"},
		{"unmounted", tr.nas.Unmount, tr.nas.Remount, "runs"},
		{"quota", fail(syscall.EDQUOT, testnas.Write), tr.nas.ClearFault, "quota"},
		{"full at the sync", fail(syscall.ENOSPC, testnas.Fsync), tr.nas.ClearFault, "no space"},
		{"refusal", func() { tr.nas.Deny(trainingRun, labOwner.UID) }, func() { tr.nas.Deny(trainingRun) }, "permission denied"},
	} {
		tr.subtest(t, c.name, func(t *testing.T, tr *trainer) {
			s, logged := save{i + 1, 1}, len(tr.Log())
			c.start()
			tr.commit(dir, s, 1)
			tr.waitUnsent(api.CheckpointRetrying, api.CheckpointKept)
			tr.until(func() error { return wantPhrases(tr.checkpoint("status").Stdout, s.name(), c.told) })
			tr.until(func() error { return wantPhrases(tr.Log()[logged:], s.name(), c.told) })
			if r := tr.checkpoint("wait", "--timeout", "50ms"); r.Code == 0 {
				t.Errorf("wait takes it for sent: %v", r)
			}
			if _, err := os.Lstat(tr.stored(s.name())); err == nil {
				t.Error("it is on the NAS")
			}
			c.end()
			tr.drain()
			tr.wantPublished(s)
		})
	}
}

func TestCheckpointReplacesNothing(t *testing.T) {
	t.Parallel()
	tr := startTrainer(t)
	for name, c := range map[string]struct{ saved, inTheWay, unchanged string }{
		"an empty directory": {"mkdir taken; echo new >taken/f", "mkdir taken", `test -z "$(ls -A taken)"`},
		"a directory":        {"mkdir taken; echo new >taken/f", "mkdir taken; echo old >taken/f", "grep -q old taken/f"},
		"a file":             {"echo new >taken", "echo old >taken", "grep -q old taken"},
		"a link":             {"echo new >taken", "ln -s elsewhere taken", "test -L taken; test ! -e elsewhere"},
	} {
		tr.subtest(t, name, func(t *testing.T, tr *trainer) {
			dir := tr.begin()
			tr.shell(dir, c.saved+"; echo taken >latest")
			tr.stallWrites()
			tr.checkpoint("commit", dir+"/taken", "--marker", markerName).Want(t, 0)
			tr.waitHung()
			tr.shell(tr.stored(), c.inTheWay)
			tr.nas.ClearFault()
			tr.waitUnsent(api.CheckpointKept)
			if r := tr.checkpoint("wait"); r.Code == 0 || !strings.Contains(r.Stderr, "taken") {
				t.Errorf("want a failure that names it: %v", r)
			}
			tr.shell(tr.stored(), c.unchanged)
			tr.wantVisible("taken")

			tr.shell(tr.stored(), "rm -r taken")
			tr.checkpoint("retry").Want(t, 0)
			tr.drain()
			tr.shell(tr.stored(), "grep -rq new taken; grep -q taken latest; rm -r taken latest")
		})
	}
}

func TestCheckpointNeedsEveryPart(t *testing.T) {
	t.Parallel()
	nodes := startTrainers(t, 2, testnas.NFSClient)
	early, late, s := nodes[0], nodes[1], save{1, 2}
	startPoller(t, early.stored(), 2)
	early.commit(early.begin(), s, 1)
	early.waitUnsent(api.CheckpointWaiting)
	late.stallWrites()
	late.commit(late.begin(), s, 2)
	late.waitHung()
	late.Kill()
	late.nas.ClearFault()
	if r := early.checkpoint("wait", "--timeout", "100ms"); r.Code == 0 {
		t.Errorf("wait takes one part for the whole: %v", r)
	}
	early.checkpoint("latest", early.destination()).Want(t, 3)
	early.wantVisible()

	late.Start()
	late.drain()
	early.drain()
	early.wantPublished(s)
}

func TestCheckpointOfARequeuedJobOvertakes(t *testing.T) {
	t.Parallel()
	nodes := startTrainers(t, 2, testnas.NFSClient)
	old, requeued := nodes[0], nodes[1]
	startPoller(t, old.stored(), 1)
	old.stallWrites()
	old.commit(old.begin(), save{100, 1}, 1, "--keep", "1")
	old.waitHung()
	old.Kill()
	old.nas.ClearFault()

	newer := save{200, 1}
	requeued.commit(requeued.begin(), newer, 1, "--restart", "1")
	requeued.drain()
	old.Start()
	old.drain()
	old.wantPublished(newer)
	old.wantLatest(newer)
}

func (tr *trainer) wantLatest(s save) {
	tr.t.Helper()
	latest := harness.JSON[api.Latest](tr.t, tr.checkpoint("latest", tr.destination(), "--json").Want(tr.t, 0))
	wantSame(tr.t, "the latest checkpoint", string(latest.Path), tr.destination(s.name()))
}

func TestCheckpointKeepDeletesOnlyItsOwn(t *testing.T) {
	t.Parallel()
	tr := startTrainer(t)
	dir := tr.begin()
	tr.shell(tr.stored(), "mkdir step0 results; echo mine >step0/f; echo mine >results/f")
	for step := 1; step <= 3; step++ {
		tr.commit(dir, save{step, 1}, 1)
	}
	tr.drain()
	// The user has put things of their own under two of the names.
	tr.shell(tr.stored(), "mv step1 best; mkdir step1; echo mine >step1/f; rm -r step2; ln -s results step2")
	tr.commit(dir, save{4, 1}, 1, "--keep", "1")
	tr.drain()
	tr.wantPublished(save{4, 1})
	tr.wantVisible("best", markerName, "results", "step0", "step1", "step2", "step4")
	tr.must(save{1, 1}.check(tr.stored("best")))
	for _, name := range []string{"step0", "step1", "results"} {
		tr.wantFile(tr.stored(name, "f"), "mine\n")
	}
}
