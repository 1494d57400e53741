package stager

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/uring"
)

// once runs one request in a ring of its own, on a thread that ends with it.
func once(request uring.Request) (c uring.Completion, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		var r *uring.Ring
		if r, err = uring.New(2, 2); err != nil {
			return
		}
		defer r.Close()
		var reaped bool
		for err = r.Queue(request.Async()); err == nil && !reaped; c, reaped = r.Reap() {
			err = r.Submit(1, 0)
		}
	}()
	<-done
	return c, err
}

// ProbeUring returns nil if io_uring can do here all that the engine asks of it.
func ProbeUring() error {
	var pin runtime.Pinner
	defer pin.Unpin()
	path, how := []byte("/\x00"), &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC}
	pin.Pin(&path[0])
	pin.Pin(how)
	c, err := once(uring.Open(0, path, how))
	if err != nil {
		return err
	} else if c.Err() != nil {
		return fmt.Errorf("opening a file through io_uring: %w", c.Err())
	}
	return unix.Close(int(c.Result))
}

// fitness knows which of a source's file systems can be read through a ring.
//
// On a FUSE file that is open for direct I/O, Linux repeats a short read within
// one request without moving the offset, and reports the wrong bytes as a full
// read. Until a device is known not to do that, threads read its files.
type fitness struct {
	devices sync.Map // to whether it is fit; false also while it is examined
	unfit   atomic.Bool
	probing atomic.Int32
}

// settle waits a while for the probes, so that none asks the source anything once a version is ready.
func (f *fitness) settle(ctx context.Context) {
	for limit := time.Now().Add(2 * time.Second); f.probing.Load() > 0 && time.Now().Before(limit) && ctx.Err() == nil; {
		time.Sleep(time.Millisecond)
	}
}

// deviceOf asks no server.
func deviceOf(fd int) (device, size uint64, ok bool) {
	var st unix.Statx_t
	err := unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE|unix.STATX_SIZE, &st)
	return unix.Mkdev(st.Dev_major, st.Dev_minor), st.Size, err == nil && st.Mode&unix.S_IFMT == unix.S_IFREG && st.Size > 0
}

func (f *fitness) fit(fd int) bool {
	device, _, ok := deviceOf(fd)
	fit, _ := f.devices.Load(device)
	return ok && fit == true
}

// examine starts finding out about a file's device, if that is new. No piece waits for the answer.
func (f *fitness) examine(fd int) {
	device, size, ok := deviceOf(fd)
	if !ok {
		return
	} else if _, known := f.devices.LoadOrStore(device, false); known {
		return
	}
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		f.devices.Delete(device)
		return
	}
	f.probing.Add(1)
	go f.probe(own, device, size)
}

// probe reads past the end of a file on a FUSE device, and closes it. It may block.
func (f *fitness) probe(fd int, device, size uint64) {
	defer f.probing.Add(-1)
	defer unix.Close(fd)
	var fs unix.Statfs_t
	if unix.Fstatfs(fd, &fs) == nil && fs.Type != unix.FUSE_SUPER_MAGIC {
		f.devices.Store(device, true)
		return
	}
	var pin runtime.Pinner
	defer pin.Unpin()
	buf := make([]byte, 2)
	pin.Pin(&buf[0])
	switch c, _ := once(uring.Read(0, fd, buf, int64(size-1))); c.Result {
	case 1:
		f.devices.Store(device, true)
	case 2:
		f.unfit.Store(true)
	default:
		f.devices.Delete(device)
	}
}
