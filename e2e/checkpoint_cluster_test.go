package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

// trainingRun is the directory on the NAS that labOwner's checkpoints go to. It lies under the root "runs".
const trainingRun = "runs/r7"

// newRunsNAS is a writable NAS that squashes root, with a mount for each of so many nodes.
func newRunsNAS(t *testing.T, nodes int, opts testnas.Options) (nas *testnas.NAS, mounts []string) {
	t.Helper()
	testenv.NeedRoot(t)
	opts.Writable = true
	for range nodes - 1 {
		opts.MoreDirs = append(opts.MoreDirs, testenv.TempDir(t)+"/nas")
	}
	nas = testnas.New(t, opts)
	nas.SetRootSquash(true)
	run := nas.BackingPath(trainingRun)
	succeed(t, os.MkdirAll(run, 0o755), os.Chmod(run, 0o700), os.Chown(run, int(labOwner.UID), int(labOwner.GID)))
	succeed(t, os.Mkdir(nas.BackingPath("sets"), 0o755))
	return nas, append([]string{nas.Dir}, opts.MoreDirs...)
}

// trainer is a node on which labOwner saves checkpoints.
type trainer struct {
	*node
	nasMount string
	trigger  faultTrigger
}

func startTrainerOn(t *testing.T, nas *testnas.NAS, mount string, opts harness.Options) *trainer {
	t.Helper()
	trigger := newTrigger(t)
	opts.Env = append(opts.Env, trigger.env()...)
	opts.Config = fmt.Sprintf("%s[checkpoint]\nroots = [%q]\n%s", plainConfig, mount+"/runs", opts.Config)
	tr := &trainer{node: newNodeOn(t, nas, "sets", opts), nasMount: mount, trigger: trigger}
	t.Cleanup(nas.ClearFault)
	tr.Start()
	return tr
}

// startTrainers starts nodes that share a NAS.
func startTrainers(t *testing.T, nodes int, client testnas.Client) (trainers []*trainer) {
	t.Helper()
	nas, mounts := newRunsNAS(t, nodes, testnas.Options{Client: client})
	for _, mount := range mounts {
		trainers = append(trainers, startTrainerOn(t, nas, mount, harness.Options{}))
	}
	return trainers
}

// startTrainer has a NAS on which a change or a fault shows at once.
func startTrainer(t *testing.T) *trainer {
	t.Helper()
	return startTrainers(t, 1, testnas.Uncached)[0]
}

func (tr *trainer) subtest(t *testing.T, name string, test func(t *testing.T, tr *trainer)) {
	t.Run(name, func(t *testing.T) { test(t, &trainer{tr.in(t), tr.nasMount, tr.trigger}) })
}

// destination is a path in the training run, as this node sees it.
func (tr *trainer) destination(elem ...string) string {
	return filepath.Join(tr.nasMount, trainingRun, filepath.Join(elem...))
}

// stored is a path in the training run, on the NAS's own disk.
func (tr *trainer) stored(elem ...string) string {
	return tr.nas.BackingPath(trainingRun, filepath.Join(elem...))
}

func (tr *trainer) checkpointCommand(args ...string) harness.Command {
	command := tr.Command(append([]string{"checkpoint"}, args...)...)
	command.User, command.Timeout = &labOwner, patience
	return command
}

func (tr *trainer) checkpoint(args ...string) harness.Result {
	tr.t.Helper()
	return harness.Run(tr.t, tr.checkpointCommand(args...))
}

// shell runs a script as labOwner, in a directory.
func (tr *trainer) shell(dir, script string, args ...string) {
	tr.t.Helper()
	harness.Run(tr.t, harness.Command{Program: "sh", Args: append([]string{"-ec", script, "sh"}, args...), Dir: dir, User: &labOwner}).Want(tr.t, 0)
}

// begin returns a new work directory for the training run.
func (tr *trainer) begin() string {
	tr.t.Helper()
	return strings.TrimSpace(tr.checkpoint("begin", tr.destination()).Want(tr.t, 0).Stdout)
}

// commit writes a part of a save into a work directory, and commits it with its marker.
func (tr *trainer) commit(dir string, s save, part int, flags ...string) {
	tr.t.Helper()
	tr.must(s.write(dir, part))
	tr.checkpoint(s.commitArgs(dir, part, flags...)...).Want(tr.t, 0)
}

// unsent lists the user's checkpoints whose data the node still has.
func (tr *trainer) unsent() []api.Checkpoint {
	tr.t.Helper()
	status := harness.JSON[api.CheckpointStatus](tr.t, tr.checkpoint("status", "--json"))
	return slices.DeleteFunc(status.Checkpoints, func(c api.Checkpoint) bool { return !c.Unsent() })
}

// waitUnsent waits until the oldest unsent checkpoint is in one of these states.
func (tr *trainer) waitUnsent(states ...api.CheckpointState) (oldest api.Checkpoint) {
	tr.t.Helper()
	tr.until(func() error {
		unsent := tr.unsent()
		if len(unsent) == 0 || !slices.Contains(states, unsent[0].State) {
			return fmt.Errorf("want a checkpoint that is %q, and the unsent ones are %+v", states, unsent)
		}
		oldest = unsent[0]
		return nil
	})
	return oldest
}

// waitSent waits until all is sent, without the pauses that follow failures.
func (tr *trainer) waitSent() {
	tr.t.Helper()
	all, moment := api.CheckpointSelection{AllUsers: true}, 30*time.Millisecond
	tr.until(func() error {
		_, _ = tr.Client.RetryCheckpoints(tr.t.Context(), all) // between two serving processes, nobody answers
		moment += moment / 2
		ctx, cancel := context.WithTimeout(tr.t.Context(), moment)
		defer cancel()
		_, err := tr.Client.WaitForCheckpoints(ctx, all)
		return err
	})
}

// drain waits until all is sent, and requires that `wait` says so.
func (tr *trainer) drain() {
	tr.t.Helper()
	tr.waitSent()
	tr.checkpoint("wait").Want(tr.t, 0)
}

// wantPublished requires that a save is whole on the NAS, and that the marker names it.
func (tr *trainer) wantPublished(s save) {
	tr.t.Helper()
	tr.must(s.check(tr.stored(s.name())))
	tr.wantFile(tr.stored(markerName), s.name())
}

// wantVisible requires that these are the names in the training run, apart from hidden ones.
func (tr *trainer) wantVisible(want ...string) {
	tr.t.Helper()
	names, err := visibleNames(tr.stored())
	tr.must(err)
	slices.Sort(want)
	if !slices.Equal(names, want) {
		tr.t.Fatalf("the NAS has %q, want %q", names, want)
	}
}

func wantPhrases(text string, phrases ...string) error {
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			return fmt.Errorf("want %q in:\n%s", phrase, text)
		}
	}
	return nil
}
