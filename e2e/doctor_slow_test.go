//go:build slow

package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

// inPrivateNamespace runs a script whose mounts nobody else sees. $DIR is an empty directory.
func inPrivateNamespace(t *testing.T, script string, env ...string) harness.Result {
	t.Helper()
	testenv.NeedRoot(t)
	testenv.NeedFUSE(t)
	return harness.Run(t, harness.Command{
		Program: testenv.NeedProgram(t, "unshare"),
		Args:    []string{"--mount", "--propagation", "private", "sh", "-ec", script},
		Env:     append(env, "STAGEFS="+harness.Binary(t), "DIR="+testenv.TempDir(t)),
	})
}

// The test's directory may be in the stock PRUNEPATHS or on a pruned file system, so only the mount's type is left to decide.
const crawlBeforeAndAfter = `cd "$DIR"
mkdir source tree tree/mnt
echo data >source/needle
sed -E '/^PRUNE(PATHS|_BIND)/d; s/ tmpfs / /; s/fuse\.stagefs //' /etc/updatedb.conf >conf
"$STAGEFS" mount source tree/mnt --cache-dir cache --socket "$DIR/sock" 2>log &
pid=$!
trap 'kill $pid; wait' EXIT
until grep -q 'all is local' log; do kill -0 $pid; sleep 0.05; done
crawl() {
	mount --bind conf /etc/updatedb.conf
	updatedb.plocate --require-visibility no -U "$DIR/tree" -o "$1.db"
	echo "$1: found $(plocate -d "$1.db" -c needle), $("$STAGEFS" doctor --socket "$DIR/sock" | awk '$2 == "updatedb" { print $1 }')"
	umount /etc/updatedb.conf
}
crawl before
"$PRUNE" add conf
crawl after`

func TestSlowUpdatedbSkipsTheMountOncePruned(t *testing.T) {
	testenv.NeedProgram(t, "updatedb.plocate")
	prune, err := filepath.Abs("../deploy/package/prune-updatedb")
	succeed(t, err)
	result := inPrivateNamespace(t, crawlBeforeAndAfter, "PRUNE="+prune).Want(t, 0)
	wantSame(t, "the crawls", result.Stdout, "before: found 1, warn\nafter: found 0, ok\n")
}

const withPrivateDevice = `mount -t tmpfs -o mode=0777 dev "$DIR"
cd "$DIR"
mknod -m 0600 fuse c 10 229
mount --bind fuse /dev/fuse
mkdir source
export HOME="$DIR" XDG_RUNTIME_DIR="$DIR" TMPDIR="$DIR"
exec setpriv --reuid 65534 --regid 65534 --clear-groups "$STAGEFS" $ARGS 2>&1`

func TestSlowAPrivateFUSEDeviceIsNamedAsTheCause(t *testing.T) {
	for _, args := range []string{"doctor", "mount source mnt --cache-dir cache"} {
		result := inPrivateNamespace(t, withPrivateDevice, "ARGS="+args)
		namesTheMode := strings.Contains(result.Stdout, "/dev/fuse") && strings.Contains(result.Stdout, "0666")
		if result.Code == 0 || !namesTheMode || strings.Contains(result.Stdout, "fuse3") {
			t.Errorf("%s: %v", args, result)
		}
	}
}
