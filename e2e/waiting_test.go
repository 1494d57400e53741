package e2e

import (
	"strings"
	"testing"
	"time"

	"stagefs/internal/testkit/harness"
)

// patience only catches hangs.
const patience = 30 * time.Second

// until waits for check to pass, and else fails with its last error.
func (n *node) until(check func() error) {
	n.t.Helper()
	err := check()
	for start := time.Now(); err != nil && time.Since(start) < patience; err = check() {
		time.Sleep(20 * time.Millisecond)
	}
	n.must(err)
}

func inBackground(work func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	return done
}

func (n *node) await(what string, done <-chan error) error {
	n.t.Helper()
	select {
	case err := <-done:
		return err
	case <-time.After(patience):
		n.t.Fatalf("%s still hangs after %v", what, patience)
		return nil
	}
}

// spawn starts a command that ends with the test at the latest.
func (n *node) spawn(c harness.Command) (pid int, exited <-chan error) {
	n.t.Helper()
	cmd, err := c.Cmd(n.t.Context())
	n.must(err)
	n.must(cmd.Start())
	return cmd.Process.Pid, inBackground(cmd.Wait)
}

func awaitLogLine(t testing.TB, d *harness.Daemon, phrase string, times int) {
	t.Helper()
	harness.Eventually(t, "the log to say "+phrase, func() bool { return strings.Count(d.Log(), phrase) >= times })
}

// reloadAndWait returns once a good configuration is in force.
func reloadAndWait(t testing.TB, d *harness.Daemon, config string) {
	t.Helper()
	const reloaded = "reloaded the configuration"
	before := strings.Count(d.Log(), reloaded)
	d.For(t).Reload(config)
	awaitLogLine(t, d, reloaded, before+1)
}
