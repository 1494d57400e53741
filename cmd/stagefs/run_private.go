package main

import (
	"context"
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"stagefs/internal/api"
	"stagefs/internal/config"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// privateMount is run's side of a mount. A child owns it (see ownMount), so that it can outlast run.
type privateMount struct {
	privateDir
	owner  *exec.Cmd
	exited chan struct{}
}

// mountPrivately gives each word a mount of its own. The caller stops the mounts, also after an error.
// noDaemon is the answer for a word that is not a path.
func mountPrivately(ctx context.Context, c *cli.Context, words []string, s staging, noDaemon error) (mounts []*privateMount, held []holding, err error) {
	var flags []string
	if dir := parsed(c, "cache-dir", absolute, &err); dir != "" {
		flags = []string{"--cache-dir=" + dir}
	}
	if err != nil {
		return nil, nil, err
	}
	if len(flags) > 0 && len(words) > 1 {
		return nil, nil, fault.Usage.Errorf("--cache-dir holds one directory's data: for several, set TMPDIR to the local disk")
	}
	if c.IsSet("zip-encoding") {
		flags = append(flags, "--zip-encoding="+c.String("zip-encoding"))
	}
	for i, word := range words {
		if path, _ := source.CutFingerprint(word); !filepath.IsAbs(string(s.Refs[i])) && !exists(path) {
			return nil, nil, noDaemon
		}
	}
	for _, word := range words {
		ref, err := absolute(word)
		if err != nil {
			return mounts, held, err
		}
		path, _ := source.CutFingerprint(ref)
		m, err := startMount(path, flags)
		if err != nil {
			return mounts, held, err
		}
		mounts = append(mounts, m)
		h := holding{api.NewClient(m.socket()), s}
		h.Refs, h.Partial, h.Job = []text.Raw{text.Raw(ref)}, s.Expect == "", ""
		if err := m.await(ctx, h.client); err != nil {
			return mounts, held, err
		}
		held = append(held, h)
	}
	return mounts, held, nil
}

func startMount(path string, flags []string) (*privateMount, error) {
	// TMPDIR may be on a network file system, inside the source, or too long for a socket.
	base := config.RuntimeDirs()
	if err := config.MakePrivate(base[len(base)-1]); err != nil {
		return nil, fault.Permission.Errorf("no place for a private mount: %w", err)
	}
	dir := filepath.Join(base[len(base)-1], "run-"+strings.ToLower(rand.Text()[:12]))
	m := &privateMount{privateDir: privateDir(dir), exited: make(chan struct{})}
	m.owner = selfAs(ownerName, append([]string{dir, path}, flags...)...)
	m.owner.Stderr = os.Stderr
	// In its own session Ctrl-C does not take the data from a command that is still saving its state.
	m.owner.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// Nothing is written to the pipe. It closes when this process ends.
	if _, err := m.owner.StdinPipe(); err != nil {
		return nil, err
	}
	if err := m.owner.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = m.owner.Wait() // await reads the exit code
		close(m.exited)
	}()
	return m, nil
}

// await returns once the mount answers.
func (m *privateMount) await(ctx context.Context, client *api.Client) error {
	for {
		if _, err := client.Info(ctx); err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-m.exited: // it has said why
			return exitStatus(max(m.owner.ProcessState.ExitCode(), int(fault.Other)))
		case <-time.After(10 * time.Millisecond):
		}
	}
}

func (m *privateMount) stop() {
	_ = m.owner.Process.Signal(syscall.SIGTERM) // it may have ended already
	select {
	case <-m.exited:
	case <-time.After(unmountPatience + releasePatience):
		_ = m.owner.Process.Kill()
	}
	m.remove() // in case the owner was killed
}
