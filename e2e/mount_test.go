package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
)

func TestMountStopsOnSignalsAndClearsADeadMount(t *testing.T) {
	t.Parallel()
	n := startNode(t, "")
	files := map[string]string{"a": "1"}
	layFiles(t, n.source("d"), files)
	n.stage("d")
	single := harness.Start(t, harness.Options{Single: n.source("d")})
	for d, root := range map[*harness.Daemon]string{n.Daemon: n.mounted("d"), single: single.Mount} {
		for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
			held, err := os.Open(root + "/a") // an open file must not keep the mount
			succeed(t, err, d.Signal(signal))
			code, err := d.Wait()
			_ = held.Close()
			mounts, listErr := testenv.Mounts(d.Mount)
			succeed(t, err, listErr)
			if code != 0 || len(mounts) > 0 {
				t.Fatalf("after %v it exited %d and left %q", signal, code, mounts)
			}
			d.Start()
		}
		d.Kill()
		_ = syscall.Statfs(d.Mount, new(syscall.Statfs_t)) // this waits for the kernel to end the connection, and may be aborted by that
		if err := syscall.Statfs(d.Mount, new(syscall.Statfs_t)); !errors.Is(err, syscall.ENOTCONN) {
			t.Fatalf("a kill left no dead mount: %v", err)
		}
		d.Start()
		wantOnlyFiles(t, root, files)
	}
}

func TestMountFetchesOnlyWhatChangedOnASecondStart(t *testing.T) {
	t.Parallel()
	nas := testnas.New(t, testnas.Options{Client: testnas.Uncached})
	source, flat := nas.BackingPath("d"), testtree.Flat{Files: 50, Size: 30_000}
	succeed(t, flat.Write(source))
	layFiles(t, source, map[string]string{"big": noise(1, 5<<20), "changed": "old", "removed": "gone"})
	d := harness.Start(t, harness.Options{Single: nas.Path("d"), Mount: filepath.Join(testenv.TempDir(t), "not/yet/there")})
	awaitLogLine(t, d, "is mounted at "+d.Mount, 1)
	awaitLogLine(t, d, "all is local", 1)
	nas.Reset()
	succeed(t, testtree.Compare(source, d.Mount))
	wantSame(t, "requests once all is local", nas.Counts().Total(), 0)

	d.Stop()
	layFiles(t, source, map[string]string{"changed": "new", "sub/added": "1234"})
	succeed(t, os.Remove(source+"/removed"))
	d.Start()
	succeed(t, testtree.Compare(source, d.Mount))
	awaitLogLine(t, d, "all is local", 2)
	wantBytesRead(t, nas, 7)

	d.Stop()
	nas.Unmount()
	d.Start()
	succeed(t, testtree.Compare(source, d.Mount))
}

// asNobodyWithFUSE runs its arguments as nobody. It belongs in a private mount namespace, which
// gets a /dev/fuse that all may open, and drops its copies of other tests' mounts.
const asNobodyWithFUSE = `set -e
awk -v tmp="$TESTS/" 'index($5, tmp) == 1 { print $5 }' /proc/self/mountinfo | sort -r | xargs -r umount -cil || true
mount -t tmpfs dev "$DEV"
mknod -m 0666 "$DEV/fuse" c 10 229
mount --bind "$DEV/fuse" /dev/fuse
exec setpriv --reuid 65534 --regid 65534 --clear-groups "$@"`

const mountAsAUser = `set -e
cd "$HOME"
: >log
"$STAGEFS" mount "$SOURCE" data 2>log &
pid=$!
trap 'cat log >&2' EXIT
until grep -q 'all is local' log; do kill -0 $pid; sleep 0.05; done
diff -r --no-dereference "$SOURCE" data
grep " $HOME/data " /proc/self/mountinfo
if [ "$1" = signal ]; then kill $pid; else fusermount3 -u data; fi
wait $pid
if grep " $HOME/data " /proc/self/mountinfo; then exit 1; fi`

func TestMountWithoutRoot(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedFUSE(t)
	for _, program := range []string{"fusermount3", "unshare", "setpriv"} {
		testenv.NeedProgram(t, program)
	}
	dir := testenv.TempDir(t)
	home, job, dev := dir+"/home", dir+"/job", dir+"/dev"
	for _, own := range []string{home, job, dev} {
		succeed(t, os.Mkdir(own, 0o700), os.Chown(own, 65534, 65534))
	}
	succeed(t, testtree.Random{Seed: 3, Entries: 30, Public: true, NoSpecial: true}.Write(dir+"/source"))
	for _, end := range []string{"signal", "unmount"} {
		result := harness.Run(t, harness.Command{
			Program: "unshare",
			Args:    []string{"--mount", "--propagation", "private", "sh", "-c", asNobodyWithFUSE, "sh", "sh", "-c", mountAsAUser, "sh", end},
			Env: []string{
				"STAGEFS=" + harness.Binary(t), "SOURCE=" + dir + "/source", "TESTS=" + filepath.Dir(dir), "DEV=" + dev,
				"HOME=" + home, "XDG_RUNTIME_DIR=" + home, "XDG_CACHE_HOME=", "SLURM_TMPDIR=" + job,
			},
		}).Want(t, 0, "(cache "+job)
		if !strings.Contains(result.Stdout, "user_id=65534") || strings.Contains(result.Stdout, "allow_other") {
			t.Errorf("the mount is not the user's alone: %s", result.Stdout)
		}
	}
}
