//go:build slow

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

const (
	checkpointsPage = "../docs/checkpoints.md"
	// torchBin is where `rigs/conda-env torch` installs PyTorch.
	torchBin = "/var/cache/stagefs-tests/torch/bin"
	// trainingLimit is there to catch hangs. Loading PyTorch on a busy machine is slow.
	trainingLimit = 5 * time.Minute
)

// recipeNode is a node on which labOwner follows the page on checkpoints. Its home holds the page's files.
type recipeNode struct {
	*node
	home string
}

// startRecipeNodes starts daemons that share a NAS. Each has a link of its own to it, which can fail alone.
func startRecipeNodes(t *testing.T, count int) (nodes []recipeNode) {
	t.Helper()
	testenv.NeedRoot(t)
	testenv.NeedFile(t, torchBin)
	backing := testenv.TempDir(t)
	runs := backing + "/runs"
	succeed(t, os.Mkdir(backing+"/sets", 0o755), os.Mkdir(runs, 0o755), os.Chown(runs, int(labOwner.UID), int(labOwner.GID)))
	for range count {
		nas := testnas.New(t, testnas.Options{Backing: backing, Writable: true})
		nas.SetRootSquash(true)
		home := testenv.TempDir(t)
		n := recipeNode{newNodeOn(t, nas, "sets", harness.Options{Args: []string{"--checkpoint-root", nas.Path("runs")}}), home}
		t.Cleanup(nas.ClearFault)
		n.furnishHome(t)
		n.Start()
		nodes = append(nodes, n)
	}
	return nodes
}

func (n recipeNode) furnishHome(t *testing.T) {
	driver, err := os.ReadFile("testdata/digest_after.py")
	n.must(err, os.WriteFile(n.home+"/digest_after.py", driver, 0o644))
	n.must(os.Mkdir(n.home+"/bin", 0o755), os.Symlink(harness.Binary(t), n.home+"/bin/stagefs"))
	n.must(os.CopyFS(n.home+"/site", os.DirFS("../python/src")), os.Chown(n.home, int(labOwner.UID), int(labOwner.GID)))
	for _, section := range readSections(t, checkpointsPage) {
		for _, block := range section.blocks() {
			if block.language == "python" {
				n.must(os.WriteFile(filepath.Join(n.home, block.fileName()), []byte(n.localize(block.content)), 0o644))
			}
		}
	}
}

func (n recipeNode) localize(text string) string {
	return strings.ReplaceAll(text, "/nas/", n.nas.Dir+"/")
}

func (n recipeNode) userEnv() []string {
	return []string{
		"PATH=" + torchBin + ":" + n.home + "/bin:/usr/bin:/bin", "PYTHONPATH=" + n.home + "/site",
		"HOME=" + n.home, "TMPDIR=" + n.home, "USER=owner", "STAGEFS_SOCKET=" + n.Socket,
		"LC_ALL=C", "HF_HUB_OFFLINE=1", "OMP_NUM_THREADS=1",
		"ACCELERATE_TORCH_DEVICE=cpu", // or several ranks' Trainers resume onto "cpu:0", which torch.load refuses
	}
}

func (n recipeNode) shell(script string) harness.Result {
	n.t.Helper()
	args := []string{"-ec", n.localize(script)}
	return harness.Run(n.t, harness.Command{Program: "sh", Args: args, Env: n.userEnv(), Dir: n.home, User: &labOwner, Timeout: trainingLimit})
}

// wantRun requires what the NAS's own disk shows in a run's directory, and what its marker names.
func (n recipeNode) wantRun(run, marked string, others ...string) {
	n.t.Helper()
	paths, err := filepath.Glob(n.nas.BackingPath("runs", run, "[^.]*"))
	n.must(err)
	var got, want []string
	for _, path := range paths {
		got = append(got, filepath.Base(path))
	}
	if marked != "" {
		want = append(others, marked, "latest")
		wantFileContent(n.t, n.nas.BackingPath("runs", run, "latest"), marked)
	}
	slices.Sort(want)
	if !slices.Equal(got, want) {
		n.t.Fatalf("the NAS has %q, want %q", got, want)
	}
}

// trainingJob is one start of a recipe, with a rank on each of its nodes.
type trainingJob struct {
	recipe   string
	steps    int
	id       int
	restarts int
	// lastRankEnv is added to the environment of the last rank.
	lastRankEnv []string
}

// rank is a process of a trainingJob.
type rank struct {
	t      testing.TB
	log    string
	exited <-chan error
	kill   context.CancelFunc
}

// privateNetwork makes a namespace with only a loopback device, since PyTorch listens on every address.
func privateNetwork(t *testing.T) (nsenterFlag string) {
	t.Helper()
	testenv.NeedProgram(t, "ip")
	holder, err := harness.Command{Program: "sleep", Args: []string{"1200"}}.Cmd(t.Context())
	succeed(t, err)
	holder.SysProcAttr.Cloneflags = syscall.CLONE_NEWNET
	succeed(t, holder.Start())
	t.Cleanup(func() { _ = holder.Wait() }) // the test's context has killed it
	nsenterFlag = fmt.Sprintf("--net=/proc/%d/ns/net", holder.Process.Pid)
	harness.Run(t, harness.Command{Program: "nsenter", Args: []string{nsenterFlag, "ip", "link", "set", "lo", "up"}}).Want(t, 0)
	return nsenterFlag
}

func (j trainingJob) start(t *testing.T, nodes ...recipeNode) (ranks []rank) {
	t.Helper()
	network := privateNetwork(t)
	for i, n := range nodes {
		env := append(n.userEnv(), "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500", "GLOO_SOCKET_IFNAME=lo", "LOCAL_RANK=0",
			fmt.Sprint("RANK=", i), fmt.Sprint("WORLD_SIZE=", len(nodes)),
			fmt.Sprint("SLURM_JOB_ID=", j.id), fmt.Sprint("SLURM_RESTART_COUNT=", j.restarts))
		if i == len(nodes)-1 {
			env = append(env, j.lastRankEnv...)
		}
		args := []string{
			network, fmt.Sprint("--setuid=", labOwner.UID), fmt.Sprint("--setgid=", labOwner.GID),
			"python3", "digest_after.py", j.recipe, fmt.Sprint(j.steps),
		}
		ranks = append(ranks, startRank(t, harness.Command{Program: "nsenter", Args: args, Env: env, Dir: n.home}))
	}
	return ranks
}

func startRank(t *testing.T, command harness.Command) rank {
	t.Helper()
	log, err := os.Create(t.TempDir() + "/log")
	succeed(t, err)
	defer log.Close()
	ctx, kill := context.WithTimeout(t.Context(), trainingLimit)
	t.Cleanup(kill)
	cmd, err := command.Cmd(ctx)
	succeed(t, err)
	cmd.Stdout, cmd.Stderr = log, log
	succeed(t, cmd.Start())
	return rank{t, log.Name(), inBackground(cmd.Wait), kill}
}

func (r rank) output() string {
	r.t.Helper()
	output, err := os.ReadFile(r.log)
	succeed(r.t, err)
	return string(output)
}

// runUntil waits for a condition, before which the rank must not end.
func (r rank) runUntil(what string, holds func() bool) {
	r.t.Helper()
	for !holds() {
		select {
		case err := <-r.exited:
			r.t.Fatalf("a rank ended (%v) before %s:\n%s", err, what, r.output())
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// digest returns the "first" or the "last" one that testdata/digest_after.py printed.
func (r rank) digest(which string) string {
	r.t.Helper()
	match := regexp.MustCompile("digest " + which + " ([0-9a-f]{64})").FindStringSubmatch(r.output())
	if match == nil {
		r.t.Fatalf("the %s digest is missing:\n%s", which, r.output())
	}
	return match[1]
}

// finishTraining requires that all ranks succeed and agree, and returns their last digest.
func finishTraining(t *testing.T, ranks []rank) string {
	t.Helper()
	for i, r := range ranks {
		if err := <-r.exited; err != nil {
			t.Fatalf("rank %d: %v\n%s\nThe last rank printed:\n%s", i, err, r.output(), ranks[len(ranks)-1].output())
		}
		wantSame(t, fmt.Sprint("the last digest of rank ", i), r.digest("last"), ranks[0].digest("last"))
	}
	return ranks[0].digest("last")
}
