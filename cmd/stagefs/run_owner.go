package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"stagefs/daemon"
	"stagefs/internal/api"
	"stagefs/internal/fault"
)

const (
	// ownerName is the argv[0] of the process that owns one of run's private mounts.
	ownerName       = "stagefs-private-mount"
	unmountPatience = 30 * time.Second
	leasePoll       = 250 * time.Millisecond
)

// privateDir is a temporary directory that holds a private mount and its socket.
type privateDir string

func (d privateDir) mountpoint() string { return filepath.Join(string(d), "data") }
func (d privateDir) socket() string     { return filepath.Join(string(d), "socket") }

// remove can be called twice.
func (d privateDir) remove() {
	if err := os.Remove(d.mountpoint()); err != nil && !os.IsNotExist(err) {
		if err = daemon.ClearMount(d.mountpoint()); err == nil {
			err = os.Remove(d.mountpoint())
		}
		if err != nil {
			say("warning: cannot remove the private mount: %s; run fusermount3 -uz %s", harmless(err.Error()), d.mountpoint())
			return
		}
	}
	_ = os.RemoveAll(string(d)) // nothing is mounted under it now
}

// ownMount is the owner's main. Its arguments are the directory to make, the source, and flags
// for `stagefs mount`. It keeps the mount until run sends SIGTERM. If run is killed instead, which
// closes standard input, it keeps the mount until the lease has ended with the command.
func ownMount(args []string) error {
	if len(args) < 2 {
		return fmt.Errorf("%s is only for `stagefs run` to start", ownerName)
	}
	dir, source, flags := privateDir(args[0]), args[1], args[2:]
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // a closed standard error must not skip the cleaning up
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if err := os.Mkdir(string(dir), 0o700); err != nil {
		return err
	}
	defer dir.remove()

	ctx, unmount := context.WithCancel(ctx)
	defer unmount()
	mount := exec.CommandContext(ctx, self, slices.Concat(
		[]string{"mount", "--quiet", "--no-prefetch", "--socket=" + dir.socket()}, flags, []string{"--", source, dir.mountpoint()})...)
	mount.Stderr = os.Stderr
	// The mount gets a supervisor of its own, whatever manages this process.
	mount.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "NOTIFY_SOCKET=") })
	mount.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	mount.Cancel = func() error { return mount.Process.Signal(syscall.SIGTERM) }
	mount.WaitDelay = unmountPatience
	runtime.LockOSThread() // the parent-death signal follows the thread

	if err := mount.Start(); err != nil {
		return err
	}
	go func() { // it ends with the process
		_, _ = io.Copy(io.Discard, os.Stdin)
		dir.awaitNoLease(ctx)
		unmount()
	}()
	err = mount.Wait()
	if mount.ProcessState == nil {
		return err
	}
	if !mount.ProcessState.Success() { // it has said why
		return exitStatus(max(mount.ProcessState.ExitCode(), int(fault.Other)))
	}
	return nil
}

// awaitNoLease returns once the mount has no lease. No command can start after that, since it could not attach.
func (d privateDir) awaitNoLease(ctx context.Context) {
	client := api.NewClient(d.socket())
	for ctx.Err() == nil {
		if _, err := os.Lstat(d.socket()); errors.Is(err, fs.ErrNotExist) { // the mount has not started yet
			return
		}
		// An error tells nothing: the mount may be restarting under the command.
		if info, err := client.Info(ctx); err == nil && info.Leases == 0 {
			return
		}
		time.Sleep(leasePoll)
	}
}
