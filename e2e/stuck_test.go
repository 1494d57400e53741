package e2e

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/text"
)

// newStuckNode has a NAS whose reads wait in the caller's own thread, and a fixed port for metrics.
func newStuckNode(t *testing.T, opts harness.Options) (n *node, metricsURL string) {
	t.Helper()
	address := ownLoopbackHost() + ":7948"
	opts.Config = "warm = false\n"
	opts.Args = append(opts.Args, "--metrics-addr", address)
	return newRootNodeOn(t, testnas.Options{Client: testnas.DataOnly}, opts), "http://" + address + "/readyz"
}

// stick leaves the serving process with a thread that no signal ends: the NAS has taken its read and does not answer.
func (n *node) stick() (release func()) {
	n.t.Helper()
	n.offer("stuck", largeFiles)
	reached, release := n.holdReads(func(path string, _ int64) bool { return strings.Contains(path, "stuck") })
	n.OK("stage", "stuck@v1", "--no-wait")
	harness.Eventually(n.t, "a read to reach the NAS", reached)
	return release
}

func (n *node) wantStuck(pid int) {
	n.t.Helper()
	if harness.Gone(pid) {
		n.t.Fatalf("process %d has ended, so none of its threads was stuck", pid)
	}
}

func answers(url string) bool {
	reply, err := (&http.Client{Timeout: time.Second}).Get(url)
	return err == nil && reply.Body.Close() == nil && reply.StatusCode == http.StatusOK
}

// wantLateCallsHarmless lets the stuck process end, and requires that the cache is whole and still the successor's alone.
func (n *node) wantLateCallsHarmless(stuck int, release func()) {
	n.t.Helper()
	release()
	harness.Eventually(n.t, "the stuck process to end", func() bool { return harness.Gone(stuck) })
	n.Stage("stuck@v1")
	n.OK("verify", "stuck@v1")
	for i := range largeFiles.Files {
		n.must(checkColdPath(n.mounted("stuck"), largeFiles, i))
	}
	lock, err := os.Open(filepath.Join(n.CacheDir, "lock"))
	n.must(err)
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); !errors.Is(err, syscall.EWOULDBLOCK) {
		n.t.Fatalf("a second lock on the cache gave %v, want EWOULDBLOCK", err)
	}
}

func TestTakeoverFromAStuckProcess(t *testing.T) {
	t.Parallel()
	takeOverFromStuck(t, "auto", syscall.SIGKILL)
}

func takeOverFromStuck(t *testing.T, engine string, signal syscall.Signal) {
	n, metrics := newStuckNode(t, harness.Options{Args: []string{"--engine", engine}})
	n.Start()
	ready := n.ready("ready", smallFiles)
	held := n.hold(ready, smallFiles)
	release := n.stick()
	old := n.ServingPID()
	var events atomic.Int64
	staged := make(chan error, 1)
	go func() {
		_, err := n.Client.Stage(t.Context(), api.StageRequest{Refs: []text.Raw{"stuck@v1"}}, func([]api.Status) { events.Add(1) })
		staged <- err
	}()
	harness.Eventually(t, "a client to wait", func() bool { return events.Load() > 0 })

	n.Replace(signal)
	before := events.Load()
	harness.Eventually(t, "the client to reach the successor", func() bool { return events.Load() > before })
	n.wantStuck(old)
	for i := range smallFiles.Files {
		n.must(checkColdPath(ready, smallFiles, i))
	}
	harness.Eventually(t, "the metrics port to answer", func() bool { return answers(metrics) })
	n.wantLateCallsHarmless(old, release)
	n.must(n.await("the client", staged), held.letGo())
}

func TestStartBesideAStuckProcess(t *testing.T) {
	t.Parallel()
	n, metrics := newStuckNode(t, harness.Options{})
	n.Start()
	ready := n.ready("ready", smallFiles)
	release := n.stick()
	old := n.ServingPID()
	n.must(n.Signal(syscall.SIGKILL))
	_, err := n.Wait()
	n.must(err)

	n.Start()
	n.wantStuck(old)
	n.must(checkColdPath(ready, smallFiles, 0))
	n.wantLateCallsHarmless(old, release)
	harness.Eventually(t, "the metrics port to answer", func() bool { return answers(metrics) })
}
