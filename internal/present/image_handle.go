package present

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/prometheus/procfs"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/imagemount"
)

// handle is the daemon's own mount of an image that is, or was, attached. It keeps the image held.
type handle struct {
	mount     *os.File
	watch     *imagemount.Watch
	sightings int64       // of damage, before the kernel could read anything
	image     cache.Image // empty if an earlier process attached it

	closing context.Context // ends the work of users
	cancel  context.CancelFunc
	users   sync.RWMutex
}

// openHandle makes the handle of the attached image. It needs v.mu.
func (v *View) openHandle(image cache.Image, sightings int64) error {
	readers, err := v.p.imageReaders()
	if err != nil {
		return err
	}
	h := &handle{image: image, sightings: sightings}
	if h.mount, err = v.p.server().CloneImage(v.data, v.path); err != nil {
		return fmt.Errorf("cannot open the image's mount: %w", err)
	}
	if h.watch, err = readers.Watch(h.mount, v.seeReader); err != nil {
		return errors.Join(err, h.mount.Close())
	}
	h.closing, h.cancel = context.WithCancel(context.Background())
	v.p.images.count.Add(1)
	v.handle.Store(h)
	return nil
}

// heldByDaemon reports whether there is anything for releaseImage to do.
func (v *View) heldByDaemon() bool {
	return v.draft.Load() != nil || v.handle.Load() != nil || v.tainted.Load() != nil
}

// leaveImage is releaseImage for a caller who does not hold v.mu.
func (v *View) leaveImage() {
	if v.heldByDaemon() {
		v.mu.Lock()
		defer v.mu.Unlock()
		v.releaseImage()
	}
}

// releaseImage lets go of all that the daemon itself has of the generation's images, and detaches nothing. It needs v.mu.
func (v *View) releaseImage() {
	v.dropDraft()
	v.closeHandle(v.handle.Swap(nil))
	v.closeHandle(v.tainted.Swap(nil))
}

func (v *View) closeHandle(h *handle) {
	if h == nil {
		return
	}
	h.watch.Close()
	h.cancel()
	h.users.Lock()
	defer h.users.Unlock()
	_ = h.mount.Close()
	v.p.images.count.Add(-1)
}

// use runs work with a path to the image's root, unless the handle is closed. Closing cuts it short, without an error.
func (h *handle) use(ctx context.Context, work func(ctx context.Context, root string) error) error {
	h.users.RLock()
	defer h.users.RUnlock()
	if h.closing.Err() != nil {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(h.closing, cancel)()
	if err := work(ctx, fmt.Sprintf("/proc/self/fd/%d", h.mount.Fd())); h.closing.Err() == nil {
		return err
	}
	return nil
}

// ExpectReader makes sure that the next reader of a sealed mount or an image is seen.
func (v *View) ExpectReader() {
	if h := v.handle.Load(); h != nil {
		h.watch.Resume()
	} else {
		v.ExpireGate()
	}
}

// seeReader tells the subject of a process that has used the image.
func (v *View) seeReader(pid int) (own bool) {
	v.readUnchecked.Store(true)
	caller, known := callerOf(pid)
	if !known {
		v.subject.SeeUnknownReader()
		return false
	}
	return v.subject.SeeReader(caller)
}

// callerOf reports false for a process that has ended.
func callerOf(pid int) (caller fusefs.Caller, known bool) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return caller, false
	}
	status, err := process.NewStatus()
	const forFiles = 3 // after the real, effective and saved IDs
	caller.UID, caller.GID, caller.PID = uint32(status.UIDs[forFiles]), uint32(status.GIDs[forFiles]), uint32(pid)
	return caller, err == nil
}

// warmImage is warm for a generation that an image shows.
func (v *View) warmImage(ctx context.Context, warmth fusefs.Warmth) error {
	h := v.handle.Load()
	if h == nil {
		return nil
	}
	return h.use(ctx, func(ctx context.Context, root string) (err error) {
		image := h.image
		if image.Path == "" {
			if image, err = v.data.StoredImage(ctx); err != nil {
				return err
			}
		}
		sum := v.data.Summary()
		return imagemount.Warm(ctx, root, imagemount.Warming{
			Image: image.Path, Segments: image.Segments, Files: sum.Files - sum.Large,
			SmallFiles: warmth >= fusefs.WarmSmallFiles, LargeFiles: warmth >= fusefs.WarmAll,
		})
	})
}
