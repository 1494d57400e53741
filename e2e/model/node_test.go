package model

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"stagefs/internal/imagemount"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

const (
	roomyCapacity = 1 << 30
	maxQueued     = 12
)

// tightCapacity holds the index and three or four of a history's five datasets.
func tightCapacity(largeBytes uint32) int64 { return 2<<20 + int64(largeBytes)*9/2 }

// node is a daemon, with its cache and its source on a tmpfs.
type node struct {
	*harness.Process
	dir        string
	capacity   int64
	largeBytes uint32 // the size of each version's large file
	config     string
	oversize   *version // shared by its histories, and never changed
	images     bool
	resends    bool // the kernel repeats the requests that a killed process had taken

	imagesSeen atomic.Int64 // the times that `stage` said that an image serves a version

	lifecycle sync.Mutex // keeps starting, stopping and killing apart
	// epoch goes up before and after each restart, so it is odd during one.
	epoch atomic.Int64
}

// newNode makes the nth node. Every fourth has room for everything.
func newNode(t *testing.T, nth uint64) *node {
	n := &node{dir: filepath.Join(testenv.TempDir(t), "node"), largeBytes: 512 << 10}
	must(t, os.Mkdir(n.dir, 0o755))
	must(t, syscall.Mount("model", n.dir, "tmpfs", 0, "mode=755"))
	if nth%8 == 0 {
		n.largeBytes = maxFileSize // which costs too much time for all
	}
	n.capacity = tightCapacity(n.largeBytes)
	if nth%4 == 3 {
		n.capacity = roomyCapacity
	}
	engine := []string{"auto", "threads"}[(nth+nth/4)%2]
	seal := nth%3 != 2
	if nth%5 == 1 || os.Getenv("STAGEFS_MODEL_IMAGES") != "" {
		_, err := imagemount.Probe(n.dir)
		n.images = err == nil
		if !n.images {
			t.Logf("going without images: %v", err)
		}
	}
	passthrough := !n.images // or else a version with a large file would get no image
	// A version that turned hot would be staged, and evict others, at a time of the daemon's choosing.
	n.config = fmt.Sprintf("capacity = \"%d\"\nengine = %q\nseal = %v\npassthrough = %v\nhot_files = 0\n[users]\nmax_queued = %d\n",
		n.capacity, engine, seal, passthrough, maxQueued)
	if n.images { // a binary from before images refuses the key
		n.config = "image = true\n" + n.config
	}
	n.oversize = newOversize(t, n)
	return n
}

func (n *node) start(t *testing.T) {
	process, err := harness.Launch(harness.Options{
		Dir: n.dir, Config: n.config,
		Sources: []string{n.dir + "/sets/{dataset}/{version}", n.dir + "/flat/{dataset}"},
	})
	must(t, err)
	n.Process = process
	t.Cleanup(func() { must(t, n.Close()) })
	info, err := n.Client.Info(t.Context())
	must(t, err)
	n.resends = info.Resend
}

func (n *node) roomy() bool { return n.capacity == roomyCapacity }

// restartedSince reports whether a restart was under way at any time since the epoch was read.
func (n *node) restartedSince(epoch int64) bool { return epoch%2 == 1 || n.epoch.Load() != epoch }

// A restart is a way to get a new serving process. The first two keep the mount.
type restart string

const (
	takeover restart = "hand over to a new serving process"
	crash    restart = "kill the serving process"
	stopAll  restart = "stop and start the daemon"
	killAll  restart = "kill all of the daemon and start it"
)

func (n *node) restart(how restart) error {
	n.lifecycle.Lock()
	defer n.lifecycle.Unlock()
	n.epoch.Add(1)
	defer n.epoch.Add(1)
	switch how {
	case takeover:
		return n.replaceServer(syscall.SIGUSR2)
	case crash:
		return n.replaceServer(syscall.SIGKILL)
	case stopAll:
		return n.startAfter(n.Stop)
	default:
		return n.startAfter(n.Kill)
	}
}

func (n *node) replaceServer(sig syscall.Signal) error {
	old, err := n.WaitServing(0)
	if err != nil {
		return err
	}
	if err := syscall.Kill(old, sig); err != nil {
		return err
	}
	_, err = n.WaitServing(old)
	return err
}

func (n *node) startAfter(end func() error) error {
	if err := end(); err != nil {
		return err
	}
	return n.Start()
}

// abort kills the daemon, which frees every reader that waits for it.
func (n *node) abort() error {
	n.lifecycle.Lock()
	defer n.lifecycle.Unlock()
	return n.Kill()
}

// bytesOnDisk measures what counts against the capacity, with shared files once. Files come and go meanwhile, which is no error.
func (n *node) bytesOnDisk() (bytes int64) {
	seen := map[uint64]bool{}
	_ = filepath.WalkDir(n.CacheDir, func(path string, _ fs.DirEntry, _ error) error {
		if path == filepath.Join(n.CacheDir, "jobs") || path == filepath.Join(n.CacheDir, "notes") {
			return fs.SkipDir
		}
		var st syscall.Stat_t
		if syscall.Lstat(path, &st) == nil && !seen[st.Ino] {
			seen[st.Ino] = true
			bytes += st.Blocks * 512
		}
		return nil
	})
	return bytes
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
