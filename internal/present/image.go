package present

import (
	"context"
	"errors"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/imagemount"
)

// This file attaches and detaches a view's image. Its unexported methods need View.mu, unless they say otherwise.

const (
	// busyPause spaces out the attempts to replace a mount that is in use, each of which searches all of /proc.
	busyPause = 5 * time.Second
	// releaseLimit is how long the kernel gets to let go of an image after its last unmount.
	releaseLimit = time.Second
)

// failure is why an attempt at an image failed. It stands until the first stage after retry, a repair, or images are turned off.
type failure struct {
	reason string
	retry  time.Time
}

// imageState is what may call for a change to a view's image, with nobody to say so.
type imageState struct {
	enabled, wanted, permitted, attached, watched, current, damaged bool
	sightings                                                       int64
}

// imageState needs no lock.
func (v *View) imageState() (state imageState) {
	if v.data.Summary() == nil {
		return state
	}
	state.enabled, state.attached, state.watched = v.p.opt.Image(), v.Mode() == Image, v.handle.Load() != nil
	if state.enabled || state.attached || v.heldByDaemon() {
		state.wanted, state.permitted, state.current = v.wanted() == Image, v.imagePermitted(), v.subject.Current()
		state.damaged, state.sightings = v.data.Damaged(), v.data.Sightings()
	}
	return state
}

// imageStateChanged needs no lock.
func (v *View) imageStateChanged() bool { return v.imageState() != *v.reconciledFor.Load() }

// imagePermitted reports whether an image keeps the promises about access and damage. It needs no lock.
func (v *View) imagePermitted() bool {
	return !v.data.Damaged() && !v.subject.PerUser() && v.subject.WhyNoImage() == ""
}

// WhyNoImage says why no image shows a ready generation while images are on, or else is empty.
func (v *View) WhyNoImage() string {
	mode, why := Choose(v.facts())
	switch d := v.draft.Load(); {
	case v.Mode() == Image:
		return ""
	case mode != Image:
		return why
	case d != nil && d.finished() && d.err == nil:
		return "it gets its image once no file in it is open"
	}
	return "its image is being prepared"
}

// reconcileImage reports whether an image shows the generation or is about to, so that it is not to be sealed.
func (v *View) reconcileImage() (hasImage bool) {
	if !v.p.opt.Image() || v.data.Damaged() {
		v.failure.Store(nil)
	}
	if v.Mode() == Image && v.keepImage() {
		return true
	}
	v.closeHandle(v.handle.Swap(nil)) // the kernel or an operator may have detached it
	if d := v.draft.Load(); d != nil && (v.wanted() != Image || d.sightings != v.data.Sightings()) {
		v.dropDraft()
	}
	if v.wanted() != Image {
		v.removeUnusedImage()
		return false
	}
	d := v.draft.Load()
	switch {
	case d == nil:
		v.startDraft(v.fillDraft)
		return true
	case !d.finished():
		return true
	}
	err := d.err
	if err == nil {
		err = v.attach(d)
	}
	if errors.Is(err, fusefs.ErrBusy) {
		v.due.Store(true)
		return true
	}
	v.dropDraft()
	if err != nil && !errors.Is(err, errNotAdmitted) {
		// A failure that took long is not repeated for each of many jobs.
		pause := 10 * d.took
		if d.wouldEvict {
			pause = 0
		}
		v.fail(err, pause)
	}
	return v.Mode() == Image
}

// retryImage ends the pauses, for someone who has asked for the version. It takes v.mu.
func (v *View) retryImage() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.busyUntil = time.Time{}
	if failure := v.failure.Load(); failure != nil && time.Now().After(failure.retry) {
		v.failure.Store(nil)
	}
}

func (v *View) fail(err error, pause time.Duration) {
	earlier := v.failure.Swap(&failure{reason: err.Error(), retry: time.Now().Add(pause)})
	if repeated := earlier != nil && earlier.reason == err.Error(); !repeated && !errors.Is(err, context.Canceled) {
		v.p.opt.Log.Warn("cannot serve a version as an image; a FUSE mount serves it", "path", v.path, "error", err)
	}
}

// attach gives ErrBusy while something is open in the mount that the image is to replace or hide.
func (v *View) attach(d *draft) error {
	server := v.p.server()
	v.StopWarming()
	sealed := server.Sealed(v.data.ID())
	if v.HasOpen() || sealed && time.Now().Before(v.busyUntil) {
		return fusefs.ErrBusy
	}
	if sealed {
		if _, err := server.Unseal(v.data, v.path); err != nil {
			v.busyUntil = time.Now().Add(busyPause)
			return err
		}
	}
	err := server.AttachImage(v.data, v.path, d.mount)
	if v.Mode() != Image { // a helper that was cut short may have attached it all the same
		return err
	}
	if err := v.openHandle(d.image, d.sightings); err != nil {
		return errors.Join(err, v.forgetImage())
	}
	return nil
}

// keepImage looks after an attached image, and reports whether that stays.
//
// One that would break a promise goes at once, although a process that stands in it then has no path
// for its working directory. One that is merely not wanted any more goes once nobody uses it.
func (v *View) keepImage() bool {
	var err error
	if v.handle.Load() == nil { // an earlier process attached it
		if err := v.openHandle(cache.Image{}, 0); err != nil {
			v.fail(err, 0)
		}
	}
	h := v.handle.Load()
	tainted := v.data.Damaged() || h != nil && h.sightings != v.data.Sightings()
	if h != nil && tainted {
		h.watch.Close()
		v.closeHandle(v.tainted.Swap(v.handle.Swap(nil)))
	}
	switch {
	case tainted || !v.imagePermitted():
		if err = v.forgetImage(); err == nil {
			v.p.opt.Log.Warn("detached a version's image", "path", v.path, "why", v.whyDetached(tainted))
		}
	case v.wanted() == Image:
		return true
	case time.Now().Before(v.busyUntil):
		err = fusefs.ErrBusy
	default:
		if err = v.detachImage(); err != nil {
			v.busyUntil = time.Now().Add(busyPause)
		}
	}
	if err != nil {
		v.due.Store(true)
	}
	return v.Mode() == Image
}

func (v *View) whyDetached(tainted bool) string {
	if tainted {
		return "damage was found in its local data"
	}
	return "it would admit other users than the NAS does"
}

// forgetImage detaches the image in every mount namespace, whoever uses it. Bind mounts and open files stay.
func (v *View) forgetImage() error {
	v.closeHandle(v.handle.Swap(nil))
	return v.forgetName()
}

// detachImage returns nil once nothing has the generation's image any more, and ErrInUse if something will keep it.
func (v *View) detachImage() error {
	attached := v.Mode() == Image
	if attached && time.Now().Before(v.heldUntil) {
		return fusefs.ErrMountedElsewhere
	}
	if attached {
		if err := v.p.server().DetachImage(v.data, v.path); err != nil {
			return err
		}
	}
	mayEndSoon := attached || v.heldByDaemon()
	v.releaseImage()
	if !v.imageHeld() {
		return nil
	}
	if attached && v.subject.Current() { // for the copies in namespaces that hear of no unmount
		err := v.p.server().ForgetUnlessStuck([]fusefs.Entry{v.entry})
		if err != nil && !errors.Is(err, fusefs.ErrLookupWaits) { // with that, such a copy keeps the version
			return err
		}
	}
	if mayEndSoon && v.awaitRelease() {
		return nil
	}
	if attached {
		v.heldUntil = time.Now().Add(busyPause)
	}
	return fusefs.ErrMountedElsewhere
}

// canDetachImage returns the error that detachImage would, as far as that can be told without trying. It needs no lock.
func (v *View) canDetachImage() error {
	if v.Mode() == Image {
		return v.p.server().CanDetachImage(v.data, v.path)
	}
	if !v.heldByDaemon() && v.imageHeld() {
		return fusefs.ErrMountedElsewhere
	}
	return nil
}

// imageHeld reports whether anything may still read the generation's data through an image. It needs no lock.
func (v *View) imageHeld() bool {
	if v.data.Summary() == nil || v.data.Evicted() {
		return false
	}
	v.probing.Lock()
	defer v.probing.Unlock()
	held, _ := imagemount.Held(v.data.ImagePath()) // which is true with an error
	return held
}

// awaitRelease needs no lock.
func (v *View) awaitRelease() bool {
	for deadline := time.Now().Add(releaseLimit); v.imageHeld(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// removeUnusedImage gives the cache an image's room back once images are off.
func (v *View) removeUnusedImage() {
	if !v.p.opt.Image() && v.data.Summary() != nil && !v.imageHeld() {
		_ = v.data.RemoveImage() // or else it goes with the version
	}
}

// ErrImageHeld says that an image could not be taken from all its readers.
var ErrImageHeld = fusefs.ErrMountedElsewhere

// DropImage detaches the generation's image in every mount namespace, whoever uses it.
// Bind mounts and open files stay. The image comes back unless the subject rules that out.
func (v *View) DropImage() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.dropImage()
}

func (v *View) dropImage() error {
	defer v.Changed(false)
	v.releaseImage()
	atPath := v.Mode() == Image || v.imageHeld() && (v.subject.Current() || v.occupiesPath())
	if !atPath {
		return nil
	}
	return v.forgetImage()
}

// WithdrawImage is DropImage, and returns ErrImageHeld if a bind mount, a working directory or an open file still has the image.
func (v *View) WithdrawImage() error {
	v.mu.Lock() // also while it waits, or the next draft would hold the image
	defer v.mu.Unlock()
	if err := v.dropImage(); err != nil {
		return err
	}
	if !v.awaitRelease() {
		return ErrImageHeld
	}
	return nil
}
