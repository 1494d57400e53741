//go:build rigs

package rigs

import (
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"stagefs/internal/testkit/testenv"
)

// privateEnv marks the copy of the test that runs in its own namespaces, and names the packages' directory.
const privateEnv = "STAGEFS_RIG_PACKAGES"

// inPrivateNode runs the calling test again in new network, mount, host name and
// process namespaces, which end with it. It returns true in that copy, where the
// package's files are installed and /etc, /usr and /run can be changed freely.
func inPrivateNode(t *testing.T) bool {
	t.Helper()
	packages := os.Getenv(privateEnv)
	if packages != "" {
		output(t, "sh", "-ec", `
			hostname n1
			ip link set lo up
			ip address add 127.0.0.2/8 dev lo # without it getaddrinfo sees no configured address
			mount -t tmpfs -o mode=755 run /run
			for dir in etc usr; do
				mkdir -p /run/layers/$dir /run/layers/$dir.work
				mount -t overlay -o lowerdir=/$dir,upperdir=/run/layers/$dir,workdir=/run/layers/$dir.work $dir /$dir
			done
			rm -f /usr/local/bin/stagefs
			dpkg-deb --fsys-tarfile "$0"/*.deb | tar -x -C / ./usr ./etc`, packages)
		return true
	}

	testenv.NeedRoot(t)
	testenv.NeedFUSE(t)
	testenv.NeedProgram(t, "ip")
	packages = testenv.TempDir(t)
	output(t, "../deploy/build-packages", packages)
	run := "^" + t.Name() + "$"
	if _, subtests, ok := strings.Cut(flag.Lookup("test.run").Value.String(), "/"); ok {
		run += "/" + subtests
	}
	// The shell stays as process 1, to reap orphans.
	cmd := exec.Command("unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child",
		"bash", "-c", `"$@"; exit`, "bash", os.Args[0], "-test.v", "-test.timeout=8m", "-test.run="+run)
	cmd.Env = append(os.Environ(), privateEnv+"="+packages, "TMPDIR="+packages)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	out, err := cmd.CombinedOutput()
	t.Logf("on the private node:\n%s", out)
	if err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()+" ") {
		t.Errorf("the test failed on the private node: %v", err)
	}
	return false
}

const (
	researcher = "researcher"
	work       = "/run/work" // the researcher's directory
)

const slurmConf = `ClusterName=rig
SlurmctldHost=n1(127.0.0.1)
SlurmUser=root
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool-%n
SlurmdPidFile=/run/slurm/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
NodeName=n1 NodeHostname=n1 NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=n2 NodeHostname=n1 NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=all Nodes=n1,n2 Default=YES

PrologFlags=Alloc
Prolog=/usr/lib/stagefs/slurm/prolog
Epilog=/usr/lib/stagefs/slurm/epilog
TaskProlog=/usr/lib/stagefs/slurm/task-prolog
`

// startSlurm starts a cluster that is set up as docs/slurm.md says. Slurm gives each component of a
// heterogeneous job a node of its own, so this machine runs two slurmd, which share one stagefs.
func startSlurm(t *testing.T) {
	t.Helper()
	writeFile(t, "/etc/slurm/slurm.conf", slurmConf, 0o644)
	output(t, "sh", "-ec", `
		echo '127.0.0.1 localhost n1' >/run/hosts
		mount --bind /run/hosts /etc/hosts
		useradd -U -d `+work+` `+researcher+`
		install -d -o `+researcher+` `+work+`
		mkdir -p /run/slurm/state /run/slurm/spool-n1 /run/slurm/spool-n2 /run/munge
		mungekey --create --keyfile /run/munge/key`)
	server(t, "munged", "--foreground", "--force", "--key-file=/run/munge/key", "--seed-file=/run/munge/seed")
	eventually(t, "munge answers", func() bool { return exec.Command("munge", "-n").Run() == nil })
	server(t, "slurmctld", "-D")
	server(t, "slurmd", "-D", "-N", "n1")
	server(t, "slurmd", "-D", "-N", "n2")
	eventually(t, "the node is idle", func() bool { return nodeState() == "idle" })
}

// listenToSyslog returns a function that gives the messages so far.
func listenToSyslog(t *testing.T) func() []string {
	t.Helper()
	// The package log/syslog tries this path after /dev/log, which leads into the hidden /run or nowhere.
	conn, err := net.ListenPacket("unixgram", "/var/run/syslog")
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	var mu sync.Mutex
	var messages []string
	go func() {
		for buf := make([]byte, 8192); ; {
			n, _, err := conn.ReadFrom(buf)
			if err != nil {
				return
			}
			mu.Lock()
			messages = append(messages, string(buf[:n]))
			mu.Unlock()
		}
	}()
	return func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(messages)
	}
}

// nodeState has a line for each state that a node is in.
func nodeState() string {
	out, _ := exec.Command("sinfo", "--noheader", "--format=%T").Output()
	return strings.TrimSpace(string(out))
}

type job struct{ id string }

// submit runs a script as the researcher. The script can call "pause" to wait for job.resume.
// more is further options of sbatch.
func submit(t *testing.T, comment, script string, more ...string) job {
	t.Helper()
	file := filepath.Join(work, "job.sh")
	writeFile(t, file, `#!/bin/sh -e
pause() { touch "$SLURM_JOB_ID.paused"; while [ -e "$SLURM_JOB_ID.paused" ]; do sleep 0.1; done; }
`+script, 0o644)
	j := job{output(t, "setpriv", slices.Concat([]string{"--reuid", researcher, "--regid", researcher, "--init-groups", "--reset-env",
		"sbatch", "--parsable", "--no-requeue", "--chdir", work, "--output", "%j.out", "--comment", comment}, more, []string{file})...)}
	t.Cleanup(func() { _ = exec.Command("scancel", j.id).Run() })
	return j
}

func (j job) file(suffix string) string { return fmt.Sprintf("%s/%s.%s", work, j.id, suffix) }

func (j job) output() string {
	out, _ := os.ReadFile(j.file("out"))
	return string(out)
}

var jobState = regexp.MustCompile(`JobState=(\w+)`)

func (j job) state(t *testing.T) string {
	t.Helper()
	return jobState.FindStringSubmatch(output(t, "scontrol", "show", "job", j.id))[1]
}

func (j job) ended(t *testing.T) bool {
	t.Helper()
	state := j.state(t)
	return state != "PENDING" && state != "RUNNING" && state != "COMPLETING"
}

func (j job) waitForPause(t *testing.T) {
	t.Helper()
	eventually(t, "the job pauses", func() bool {
		if j.ended(t) {
			t.Fatalf("the job ended early, %s:\n%s", j.state(t), j.output())
		}
		_, err := os.Stat(j.file("paused"))
		return err == nil
	})
}

func (j job) resume(t *testing.T) {
	t.Helper()
	check(t, os.Remove(j.file("paused")))
}

// succeeds waits for the job and its epilog, requires that the node is left in service, and returns the job's output.
func (j job) succeeds(t *testing.T) string {
	t.Helper()
	eventually(t, "the job ends", func() bool { return j.ended(t) })
	if job, node := j.state(t), nodeState(); job != "COMPLETED" || node != "idle" {
		t.Fatalf("the job is %s and the node is %s:\n%s", job, node, j.output())
	}
	return j.output()
}
