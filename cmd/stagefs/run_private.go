package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"stagefs/daemon"
	"stagefs/internal/api"
	"stagefs/internal/config"
	"stagefs/internal/fault"
	"stagefs/internal/text"
)

const unmountPatience = 30 * time.Second

// privateMount is a `stagefs mount` child, in a temporary directory that also holds its socket.
type privateMount struct {
	dir    string
	child  *exec.Cmd
	exited chan struct{}
}

func (m *privateMount) mountpoint() string { return filepath.Join(m.dir, "data") }
func (m *privateMount) socket() string     { return filepath.Join(m.dir, "socket") }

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
	for i, word := range words {
		if !filepath.IsAbs(string(s.Refs[i])) && !exists(word) {
			return nil, nil, noDaemon
		}
	}
	for _, word := range words {
		source, err := absolute(word)
		if err != nil {
			return mounts, held, err
		}
		m, err := startMount(source, flags)
		if err != nil {
			return mounts, held, err
		}
		mounts = append(mounts, m)
		h := holding{api.NewClient(m.socket()), s}
		h.Refs, h.Partial, h.Job = []text.Raw{text.Raw(source)}, s.Expect == "", ""
		if err := m.await(ctx, h.client); err != nil {
			return mounts, held, err
		}
		held = append(held, h)
	}
	return mounts, held, nil
}

func startMount(source string, flags []string) (*privateMount, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	// TMPDIR may be on a network file system, inside the source, or too long for a socket.
	base := config.RuntimeDirs()
	if err := config.MakePrivate(base[len(base)-1]); err != nil {
		return nil, fault.Permission.Errorf("no place for a private mount: %w", err)
	}
	dir, err := os.MkdirTemp(base[len(base)-1], "run-")
	if err != nil {
		return nil, err
	}
	m := &privateMount{dir: dir, exited: make(chan struct{})}
	m.child = exec.Command(self, slices.Concat(
		[]string{"mount", "--quiet", "--no-prefetch", "--socket=" + m.socket()}, flags, []string{"--", source, m.mountpoint()})...)
	m.child.Stderr = os.Stderr
	// The mount gets a supervisor of its own, whatever manages this process.
	m.child.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "NOTIFY_SOCKET=") })
	// In its own session Ctrl-C does not take the data from a command that is still saving its state.
	m.child.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGTERM}
	if err := m.child.Start(); err != nil {
		_ = os.Remove(dir)
		return nil, err
	}
	go func() {
		_ = m.child.Wait() // await reads the exit code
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
			return exitStatus(max(m.child.ProcessState.ExitCode(), int(fault.Other)))
		case <-time.After(10 * time.Millisecond):
		}
	}
}

func (m *privateMount) stop() {
	_ = m.child.Process.Signal(syscall.SIGTERM) // it may have ended already
	select {
	case <-m.exited:
	case <-time.After(unmountPatience):
		_ = m.child.Process.Kill()
	}
	if err := os.Remove(m.mountpoint()); err != nil && !os.IsNotExist(err) {
		if err = daemon.ClearMount(m.mountpoint()); err == nil {
			err = os.Remove(m.mountpoint())
		}
		if err != nil {
			say("warning: cannot remove the private mount: %s; run fusermount3 -uz %s", harmless(err.Error()), m.mountpoint())
			return
		}
	}
	_ = os.RemoveAll(m.dir) // nothing is mounted under it now
}
