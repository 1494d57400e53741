//go:build rigs

package inguest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

const (
	export     = "/srv/export" // the NAS's own disk, and the oracle for every byte
	mount      = "/mnt/stagefs"
	configFile = "/etc/stagefs/stagefs.toml"
	patience   = 2 * time.Minute // only catches hangs
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == readerCommand {
		runReader(os.Args[2:])
		return
	}
	if len(os.Args) > 1 && os.Args[1] == proberCommand {
		runProber(os.Args[2:])
		return
	}
	if cmdline, _ := os.ReadFile("/proc/cmdline"); !bytes.Contains(cmdline, []byte("stagefs.rig")) {
		fmt.Println("not in the guest: use rigs/run guest")
		return
	}
	os.Exit(m.Run())
}

type outcome struct {
	stdout, stderr string
	code           int
}

// try runs a command as a user, with that user's groups.
func try(t *testing.T, user string, argv ...string) outcome {
	t.Helper()
	if user != "root" {
		argv = append([]string{"setpriv", "--reuid", user, "--regid", user, "--init-groups"}, argv...)
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, time.Second
	err := cmd.Run()
	if _, exited := errors.AsType[*exec.ExitError](err); ctx.Err() != nil || err != nil && !exited {
		t.Fatalf("%q: %v (%v)\n%s", argv, err, ctx.Err(), &stderr)
	}
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// must returns the output of a command that has to succeed.
func must(t *testing.T, user string, argv ...string) string {
	t.Helper()
	o := try(t, user, argv...)
	if o.code != 0 {
		t.Fatalf("%s: %q exited %d\n%s%s", user, argv, o.code, o.stdout, o.stderr)
	}
	return strings.TrimSpace(o.stdout)
}

// kill requires that a process is still running, and that SIGKILL ends it.
func kill(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	_ = cmd.Process.Kill()
	ended := make(chan *os.ProcessState, 1)
	go func() {
		_ = cmd.Wait()
		ended <- cmd.ProcessState
	}()
	select {
	case state := <-ended:
		if state.Exited() {
			t.Errorf("%q had already ended: %s", cmd.Args, state)
		}
	case <-time.After(patience):
		t.Errorf("%q cannot be killed", cmd.Args)
	}
}

func shell(t *testing.T, script string) string {
	t.Helper()
	return must(t, "root", "sh", "-ec", script)
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func writeFile(t *testing.T, path string, data []byte) {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o644)); err != nil {
		t.Fatal(err)
	}
}

// fill writes files of random bytes into a directory of the export.
func fill(t *testing.T, dir string, size int, names ...string) {
	t.Helper()
	for _, name := range names {
		path := filepath.Join(export, dir, name)
		data := make([]byte, size)
		_, _ = rand.NewChaCha8(sha256.Sum256([]byte(path))).Read(data)
		writeFile(t, path, data)
	}
}

func numbered(n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = fmt.Sprintf("class%d/%d.bin", i%3, i)
	}
	return names
}

// startNAS exports a directory with root_squash, and mounts it as /nfs3 and /nfs4.
func startNAS(t *testing.T) {
	t.Helper()
	fill(t, "small/v1", 20_000, numbered(30)...)
	fill(t, "shards/v1", 3<<20, "0.tar")
	fill(t, "through/v1", 200_000, numbered(6)...)
	fill(t, "boot-set/v1", 20_000, numbered(3)...)
	fill(t, "unstaged/v1", 20_000, numbered(3)...)
	fill(t, "private/v1", 20_000, numbered(12)...)
	fill(t, "private/v1", 3<<20, "large")
	fill(t, "group/v1", 20_000, numbered(3)...)
	fill(t, "acl/v1", 20_000, "plain", "granted", "denied")
	shell(t, `
		groupadd lab
		useradd -U -G lab -m owner
		useradd -U -G lab member
		useradd -U stranger
		cd `+export+`
		chown -R owner:owner private acl
		chmod -R go= private/v1
		chown -R owner:lab group
		chmod -R o= group/v1
		chmod 600 acl/v1/granted
		setfacl -m u:member:r acl/v1/granted
		setfacl -m u:stranger:- acl/v1/denied
		cd /
		echo '`+export+` 127.0.0.1(rw,root_squash,no_subtree_check,fsid=1)' >/etc/exports
		systemctl start nfs-server
		exportfs -ra
		mkdir /nfs3 /nfs4
		mount -t nfs -o vers=3,nolock,timeo=20 127.0.0.1:`+export+` /nfs3
		mount -t nfs -o vers=4.2,timeo=20 127.0.0.1:`+export+` /nfs4`)
}

// configure writes the packaged settings with more lines after them.
func configure(t *testing.T, lines string) {
	t.Helper()
	packaged, err := os.ReadFile(configFile + ".packaged")
	if err != nil {
		t.Fatal(err)
	}
	writeFile(t, configFile, append(packaged, lines...))
}

func source(nfs string) string {
	return "[[source]]\npath = \"" + nfs + "/{dataset}/{version}\"\n"
}

// startAfresh starts the service on an empty cache, with the start limit unspent.
func startAfresh(t *testing.T, settings string) {
	t.Helper()
	configure(t, settings)
	shell(t, `
		systemctl stop stagefs
		rm -rf /var/cache/stagefs
		systemctl reset-failed stagefs
		systemctl start stagefs`)
}

func property(t *testing.T, unit, name string) string {
	t.Helper()
	return must(t, "root", "systemctl", "show", "--value", "--property", name, unit)
}

// sameTree requires that a user reads a version through the mount as it is on the NAS's disk.
func sameTree(t *testing.T, user, version string) {
	t.Helper()
	must(t, user, "diff", "-r", filepath.Join(export, version), filepath.Join(mount, version))
}

// mounts returns the lines of /proc/mounts that are the daemon's.
func mounts(t *testing.T) []string {
	t.Helper()
	table, err := os.ReadFile("/proc/mounts")
	if err != nil {
		t.Fatal(err)
	}
	var lines []string
	for line := range strings.Lines(string(table)) {
		if strings.Contains(line, " "+mount) {
			lines = append(lines, line)
		}
	}
	return lines
}
