//go:build slow

package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/source"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testpool"
)

const receivedMetric = "stagefs_pool_received_bytes_total"

// startHeld returns a pool whose first node holds data@v1, as root has staged it, and whose second has nothing.
func startHeld(t *testing.T, opts testpool.Options, prepare func(source string)) (pool *testpool.Pool, holder, other *testpool.Node) {
	t.Helper()
	opts.Nodes = 2
	pool = testpool.Start(t, opts)
	succeed(t, pooledFiles.Write(pool.Source("data")))
	prepare(pool.Source("data"))
	pool.Nodes[0].Stage("data@v1")
	pool.ResetNAS()
	return pool, pool.Nodes[0], pool.Nodes[1]
}

func TestSlowPoolGivesNobodyWhatTheNASWouldRefuse(t *testing.T) {
	t.Parallel()
	file, dir := pooledFiles.Path(30), pooledFiles.DirName(1)
	closeTo := func(path string, mode os.FileMode) func(string) {
		return func(source string) { succeed(t, os.Chmod(filepath.Join(source, path), mode)) }
	}
	open := func(string) {}
	for name, c := range map[string]struct{ before, after func(source string) }{
		"a private file":            {closeTo(file, 0o600), open},
		"a private directory":       {closeTo(dir, 0o700), open},
		"a directory only to list":  {closeTo(dir, 0o744), open},
		"a file closed since":       {open, closeTo(file, 0o600)},
		"a directory closed since":  {open, closeTo(dir, 0o700)},
		"a dataset that was closed": {open, closeTo("..", 0o700)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pool, _, other := startHeld(t, testpool.Options{NAS: testnas.Options{Client: testnas.Uncached}}, c.before)
			c.after(pool.Source("data"))
			other.RunAs(testpool.User(), "stage", "data@v1").Want(t, 6)
			if received := int64(other.Metric(receivedMetric)); received > pooledFiles.Bytes()-pooledFiles.Size {
				t.Errorf("it received %d bytes, which is the closed file too", received)
			}
		})
	}
}

func TestSlowPoolDoesNotLiftRootSquash(t *testing.T) {
	t.Parallel()
	pool, _, other := startHeld(t, testpool.Options{}, func(source string) {
		private := filepath.Join(source, pooledFiles.Path(30))
		succeed(t, os.Chown(private, 4001, 4001), os.Chmod(private, 0o600))
	})
	for _, n := range pool.Nodes {
		n.NAS.SetRootSquash(true)
	}
	other.Run("stage", "data@v1").Want(t, 6)
	wantPooledFiles(t, stageTogether(t, pool.Nodes[1:], "data@v1")...)
	wantReadOnce(t, pool, 0)
}

func TestSlowPoolTakesFromAHolderOnlyWhatIsUnchanged(t *testing.T) {
	t.Parallel()
	for _, published := range []bool{false, true} {
		pool, holder, other := startHeld(t, testpool.Options{}, func(string) {})
		if published { // without data, so that every change must show
			publishFrom(t, pool, holder, "data@v1")
		}
		source := pool.Source("data")
		rewritten := noise(1, int(pooledFiles.Size))
		before, err := os.Stat(filepath.Join(source, pooledFiles.Path(30)))
		succeed(t, err, os.WriteFile(filepath.Join(source, pooledFiles.Path(30)), []byte(rewritten), 0o644))
		succeed(t, os.Chtimes(filepath.Join(source, pooledFiles.Path(30)), before.ModTime(), before.ModTime()))

		path := stageTogether(t, pool.Nodes[1:], "data@v1")[0]
		wantFileContent(t, filepath.Join(path, pooledFiles.Path(30)), rewritten)
		// The file's old bytes may arrive too, before the change is seen. They are then thrown away.
		unchanged := pooledFiles.Bytes() - pooledFiles.Size
		if received := int64(other.Metric(receivedMetric)); received != unchanged && received != pooledFiles.Bytes() {
			t.Errorf("published %v: %d bytes came from the holder, want %d", published, received, unchanged)
		}
	}
}

func TestSlowPoolThatTrustsOnlyPublications(t *testing.T) {
	t.Parallel()
	pool, holder, other := startHeld(t, testpool.Options{Config: unsealedConfig, Args: []string{"--pool-trust", "published"}}, func(string) {})
	wantPooledFiles(t, stageTogether(t, pool.Nodes[1:], "data@v1")...)
	wantSame(t, "bytes of a tree from a peer", other.Metric(receivedMetric), 0)

	(&node{Daemon: other.For(t), t: t}).evict("data@v1")
	publishFrom(t, pool, holder, "data@v1", "--data")
	wantPooledFiles(t, stageTogether(t, pool.Nodes[1:], "data@v1")...)
	wantSame(t, "bytes of a publication from a peer", int64(other.Metric(receivedMetric)), pooledFiles.Bytes())
}

func TestSlowPoolSharesNothingThatOnlyTheServerCanJudge(t *testing.T) {
	t.Parallel()
	pool, holder, other := startHeld(t, testpool.Options{}, func(string) {})
	succeed(t, os.Chmod(filepath.Join(pool.Source("data"), pooledFiles.Path(30)), 0o666))
	holder.OK("recheck", "data@v1")
	wantPooledFiles(t, stageTogether(t, pool.Nodes[1:], "data@v1")...)
	wantSame(t, "bytes from a peer", other.Metric(receivedMetric), 0)
}

func TestSlowPoolRefreshBelievesNoCachedAttributes(t *testing.T) {
	t.Parallel()
	pool, _, other := startHeld(t, testpool.Options{NAS: testnas.Options{Timeout: time.Minute}}, func(string) {})
	wantPooledFiles(t, other.NAS.Path("sets", "data", "v1")) // which fills its client's cache
	_, err := os.ReadDir(other.NAS.Path("sets", "data", "v1", pooledFiles.DirName(1)))
	succeed(t, err)
	rewritten := noise(1, int(pooledFiles.Size))
	succeed(t, os.WriteFile(filepath.Join(pool.Source("data"), pooledFiles.Path(30)), []byte(rewritten), 0o644))
	path := stageTogether(t, pool.Nodes[1:], "data@v1", "--refresh")[0]
	wantFileContent(t, filepath.Join(path, pooledFiles.Path(30)), rewritten)
}

func TestSlowPoolGivesAReaderNoFileThatWasRewrittenSinceItWasPublished(t *testing.T) {
	t.Parallel()
	pool, holder, other := startHeld(t, testpool.Options{Config: "hot_files = 0\n"}, func(string) {})
	publishFrom(t, pool, holder, "data@v1")
	rewritten := noise(1, int(pooledFiles.Size))
	succeed(t, os.WriteFile(filepath.Join(pool.Source("data"), pooledFiles.Path(30)), []byte(rewritten), 0o644))
	for _, i := range []int{1, 2, 31} {
		content, err := os.ReadFile(other.Path("data", "v1", pooledFiles.Path(i)))
		succeed(t, err, pooledFiles.Check(content, i, 0))
	}
	wantSame(t, "bytes from the holder", int64(other.Metric(receivedMetric)), 3*pooledFiles.Size)
	wantFileContent(t, other.Path("data", "v1", pooledFiles.Path(30)), rewritten)

	succeed(t, os.WriteFile(filepath.Join(pool.Source("data"), pooledFiles.Path(60)), []byte(rewritten), 0o644))
	wantFileContent(t, other.Path("data", "v1", pooledFiles.Path(60)), rewritten) // the first of its directory
}

func TestSlowPoolShowsANewNameThoughAPeerHangs(t *testing.T) {
	t.Parallel()
	pool, holder, other := startHeld(t, testpool.Options{Config: "hot_files = 0\n"}, func(string) {})
	_, err := os.ReadDir(other.Path("data", "v1", pooledFiles.DirName(1)))
	added := filepath.Join(pooledFiles.DirName(1), "added")
	succeed(t, err, os.WriteFile(filepath.Join(pool.Source("data"), added), nil, 0o644))
	time.Sleep(3500 * time.Millisecond) // for which a name is believed to be absent
	pid := holder.ServingPID()
	succeed(t, syscall.Kill(pid, syscall.SIGSTOP))
	t.Cleanup(func() { _ = syscall.Kill(pid, syscall.SIGCONT) })
	_, err = os.Stat(other.Path("data", "v1", added))
	succeed(t, err)
}

func TestSlowPoolStopsGivingFilesThatHaveBeenClosed(t *testing.T) {
	t.Parallel()
	pool, _, other := startHeld(t, testpool.Options{Config: "hot_files = 0\n"}, func(string) {})
	user := source.Identity{UID: 4001, GID: 4001}
	read := func(i int) error {
		return user.Do(func() error {
			_, err := os.ReadFile(other.Path("data", "v1", pooledFiles.Path(i)))
			return err
		})
	}
	succeed(t, read(1))
	for i := range pooledFiles.Files {
		succeed(t, os.Chmod(filepath.Join(pool.Source("data"), pooledFiles.Path(i)), 0o600))
	}
	time.Sleep(31 * time.Second) // for which a permit lasts
	if err := read(2); !errors.Is(err, os.ErrPermission) {
		t.Errorf("reading a file that the NAS refuses: %v", err)
	}
}
