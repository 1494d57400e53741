package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/text"
)

// sweptKeep makes each save of a sweep delete an older one.
var sweptKeep = []string{"--keep", "1"}

// readingSteps change nothing, so to stop at one is the same as to stop at the next step that does.
var readingSteps = []string{"deliver-open", "deliver-stat", "deliver-list", "deliver-read"}

// sweepSaves has disturb make one save after another, with a fault at the steps 1, 1+stride, … until
// there is no such step. Each save must end on the NAS with its marker, and nothing may be left behind.
func (tr *trainer) sweepSaves(parts, stride int, disturb func(s save, step int) (struck bool)) {
	tr.t.Helper()
	const noStep = 1 << 30
	const fewestSteps = 15 // a sweep that ends sooner has not reached the drain
	disturb(save{2, parts}, noStep)
	tr.begin() // a step with no fault armed starts the count anew
	s, step := save{2, parts}, 1
	defer func() {
		if tr.t.Failed() {
			tr.t.Logf("that was at step %d, saving %s", step, s.name())
		}
	}()
	for struck := true; struck; step += stride {
		s.step += 2 // which leaves one free for disturb
		struck = disturb(s, step)
		tr.wantPublished(s)
		tr.forgetRetired()
	}
	step -= stride
	if step < fewestSteps {
		tr.t.Fatalf("no fault struck at step %d", step)
	}
	tr.t.Logf("disturbed %d steps", step/stride)
	if strings.Contains(tr.Log(), "until it is retried or discarded") {
		tr.t.Error("a passing fault left a checkpoint waiting for its user")
	}
	tr.checkpoint("wait").Want(tr.t, 0)
	tr.wantVisible(markerName, s.name())
	tr.waitCopies(tr.stored(), 1)
	tr.waitCopies(tr.CacheDir+"-checkpoints/spool", 0)
}

// forgetRetired removes the receipts of deleted checkpoints, each of which would add steps to every later save.
func (tr *trainer) forgetRetired() {
	tr.t.Helper()
	retired, err := filepath.Glob(tr.stored(".stagefs-checkpoints", "*.retired"))
	tr.must(err)
	for _, path := range retired {
		tr.must(os.Remove(path))
	}
}

// waitCopies waits until a directory holds the first part's model so many times, hidden or not.
func (tr *trainer) waitCopies(dir string, want int) {
	tr.t.Helper()
	tr.until(func() error {
		found := harness.Run(tr.t, harness.Command{Program: "find", Args: []string{dir, "-name", "model-1"}}).Stdout
		if strings.Count(found, "\n") != want {
			return errors.New("too many or too few copies:\n" + found)
		}
		return nil
	})
}

// saveDespiteFault saves a part as a job does that repeats a command which fails.
func (tr *trainer) saveDespiteFault(s save, part int) {
	tr.t.Helper()
	begun := tr.checkpoint("begin", tr.destination())
	if begun.Code != 0 {
		begun = tr.checkpoint("begin", tr.destination()).Want(tr.t, 0)
	}
	dir := strings.TrimSpace(begun.Stdout)
	tr.must(s.write(dir, part))
	// The repeat finds the data only if the failure has left it in place.
	if commit := s.commitArgs(dir, part, sweptKeep...); tr.checkpoint(commit...).Code != 0 {
		tr.checkpoint(commit...).Want(tr.t, 0)
	}
}

// sweepDaemonFaults strikes the node that commits the last of so many parts.
func sweepDaemonFaults(t *testing.T, action string, parts, stride int, uncounted ...string) {
	nodes := startTrainers(t, parts, testnas.NFSClient)
	tr := nodes[parts-1]
	startPoller(t, tr.stored(), parts)
	tr.sweepSaves(parts, stride, func(s save, step int) bool {
		for i, other := range nodes[:parts-1] {
			other.saveDespiteFault(s, i+1)
			other.waitUnsent(api.CheckpointWaiting)
		}
		pid := tr.ServingPID()
		tr.must(tr.trigger.arm(action, step, uncounted...))
		tr.saveDespiteFault(s, parts)
		tr.waitSent()
		struck := tr.trigger.disarm()
		if struck && action == "kill" {
			tr.waitSuccessor(pid)
		} else if tr.ServingPID() != pid {
			t.Fatal("a failed step ended the serving process")
		}
		for _, other := range nodes[:parts-1] {
			other.waitSent()
		}
		return struck
	})
}

// sweepNASFaults fails each request of the kinds that the fault names.
func sweepNASFaults(t *testing.T, fault testnas.Fault, stride int) {
	tr := startTrainers(t, 1, testnas.NFSClient)[0]
	startPoller(t, tr.stored(), 1)
	tr.sweepSaves(1, stride, func(s save, step int) bool {
		tr.nas.Reset()
		fault.Nth = int64(step)
		tr.nas.SetFault(fault)
		tr.saveDespiteFault(s, 1)
		tr.waitSent()
		tr.nas.ClearFault()
		return tr.nas.Counts().Faulted > 0
	})
}

// progress is how far a job had come with a save, by the exit codes that it saw.
type progress struct{ committed, waited bool }

// runSave is a job that saves and waits, until ctx kills it.
func (tr *trainer) runSave(ctx context.Context, commit []string) (p progress) {
	succeeds := func(args ...string) bool {
		cmd, err := tr.checkpointCommand(args...).Cmd(ctx)
		return err == nil && cmd.Run() == nil
	}
	p.committed = succeeds(commit...)
	p.waited = p.committed && succeeds("wait")
	return p
}

// freezeAt runs a save until the daemon stops at a step, or until the save is on the NAS.
func (tr *trainer) freezeAt(step int, s save, flags ...string) (p progress, struck bool) {
	tr.t.Helper()
	dir := tr.begin()
	tr.must(s.write(dir, 1), tr.trigger.arm("stop", step, readingSteps...))
	ctx, killJob := context.WithCancel(tr.t.Context())
	defer killJob()
	done := make(chan progress, 1)
	go func() { done <- tr.runSave(ctx, s.commitArgs(dir, 1, slices.Concat(sweptKeep, flags)...)) }()
	harness.Eventually(tr.t, "the step or the end", func() bool { return tr.trigger.hit() || len(done) > 0 })
	struck = tr.trigger.disarm()
	killJob()
	p = <-done
	if !struck && !p.waited {
		tr.t.Fatalf("with no fault, the save came only so far: %+v", p)
	}
	return p, struck
}

// knows reports whether the node has a record of a save.
func (tr *trainer) knows(s save) bool {
	tr.t.Helper()
	status, err := tr.Client.CheckpointStatus(tr.t.Context(), api.CheckpointSelection{AllUsers: true})
	tr.must(err)
	for _, c := range status.Checkpoints {
		if c.Path == text.Raw(tr.destination(s.name())) {
			return true
		}
	}
	return false
}

// sweepCheckpointPowerCuts cuts the power of the node, and with nasToo that of the NAS in the same instant.
func sweepCheckpointPowerCuts(t *testing.T, nasToo bool, stride int) {
	local, remote := harness.NewDisk(t, 256<<20), harness.NewDisk(t, 64<<20)
	nas, mounts := newRunsNAS(t, 1, testnas.Options{Backing: remote.Dir})
	harness.Run(t, harness.Command{Program: "sync", Args: []string{"-f", remote.Dir}}).Want(t, 0)
	tr := startTrainerOn(t, nas, mounts[0], harness.Options{CacheDir: local.Dir + "/cache"})
	poller, synced := startPoller(t, tr.stored(), 1), 0
	tr.sweepSaves(1, stride, func(s save, step int) bool {
		p, struck := tr.freezeAt(step, s)
		tr.cutPower(local)
		if p.waited {
			synced = s.step
		}
		if nasToo {
			poller.acrossPowerCut(synced, func() {
				remote.PowerCut()
				nas.Unmount()
				remote.Remount()
				nas.Remount()
			})
		}
		tr.must(poller.load())
		if p.waited {
			tr.wantPublished(s)
		}
		tr.Start()
		if !p.committed && !tr.knows(s) {
			tr.commit(tr.begin(), s, 1, sweptKeep...)
		}
		tr.waitSent()
		synced = s.step
		return struck
	})
}

// sweepOvertaking freezes a node at each step, while its job is requeued on another and saves there.
func sweepOvertaking(t *testing.T, stride int) {
	nodes := startTrainers(t, 2, testnas.NFSClient)
	old, requeued := nodes[0], nodes[1]
	poller, dir := startPoller(t, old.stored(), 1), requeued.begin()
	old.sweepSaves(1, stride, func(s save, step int) bool {
		pid := old.ServingPID()
		_, struck := old.freezeAt(step, save{s.step - 1, 1}, "--restart", fmt.Sprint(s.step-1))
		if struck {
			old.waitStopped(pid)
		}
		requeued.commit(dir, s, 1, "--restart", fmt.Sprint(s.step), "--keep", "1")
		requeued.waitSent()
		old.must(syscall.Kill(pid, syscall.SIGCONT))
		old.waitSent()
		old.must(poller.load())
		old.wantLatest(s)
		return struck
	})
}

func TestCheckpointFaultAtSeveralSteps(t *testing.T) {
	t.Parallel()
	sweepDaemonFaults(t, "kill", 1, 19, readingSteps...)
}
