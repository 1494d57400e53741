package fusefs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

var errKilled = errors.New("the reader was killed")

// wait runs fn, which may wait for the source, with a context that ends if the caller is killed.
//
// The kernel sends one INTERRUPT, for any signal. Answering EINTR would fail a
// read that should go on, and ignoring it would leave a reader who is killed
// later unkillable. So from then on the caller is watched. It is also watched,
// more slowly, without one: direct reads and requests that were sent again get none.
func (fs *fileSystem) wait(interrupted <-chan struct{}, h *fuse.InHeader, fn func(context.Context, Caller) error) error {
	ctx, cancel := context.WithCancelCause(fs.server.ctx)
	defer cancel(nil)
	fs.conn.keepReading()
	if holdsLock := h.Opcode == opLookup || h.Opcode == opReaddir || h.Opcode == opReaddirplus; holdsLock && !fs.sealed {
		defer fs.server.dirLocks.hold(h.NodeId)()
	}
	caller := Caller{UID: h.Uid, GID: h.Gid, PID: h.Pid}
	go func() {
		for pause := time.Second; ctx.Err() == nil; {
			select {
			case <-interrupted:
				interrupted, pause = nil, 50*time.Millisecond
			case <-time.After(pause):
			case <-ctx.Done():
				return
			}
			if dying(caller.PID) {
				cancel(errKilled)
			}
		}
	}()
	err := fn(ctx, caller)
	if err != nil && errors.Is(context.Cause(ctx), errKilled) {
		return errKilled
	}
	return err
}

// miss is wait, counted as time that a version's reader lost.
func (fs *fileSystem) miss(interrupted <-chan struct{}, h *fuse.InHeader, v Version, fn func(context.Context, Caller) error) error {
	defer v.Stall()()
	began := time.Now()
	err := fs.wait(interrupted, h, fn)
	v.Traffic().WaitNanos.Add(int64(time.Since(began)))
	return err
}

// dying reports whether a thread has SIGKILL pending, as the kernel arranges for any fatal signal.
// Package procfs does not parse the pending signals.
func dying(tid uint32) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", tid))
	for line := range strings.Lines(string(status)) {
		if key, value, _ := strings.Cut(line, ":"); key == "SigPnd" || key == "ShdPnd" {
			if mask, _ := strconv.ParseUint(strings.TrimSpace(value), 16, 64); mask&(1<<(unix.SIGKILL-1)) != 0 {
				return true
			}
		}
	}
	return false
}
