package present

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
)

// Subject is what a view asks about its generation. Only the methods with a context may wait for the source or a mount.
type Subject interface {
	// Current reports whether the generation is what its path means.
	Current() bool
	// Successor returns the view of the generation that the path means now, or nil.
	Successor() *View
	// Predecessors returns the views of the retired generations that the path has meant.
	Predecessors() []*View
	PerUser() bool
	LastUsed() time.Time
	// LookedAt reports whether it was fetched only to be listed, and has not been read.
	LookedAt() bool
	// WhyNoImage says why an image would admit other users than the generation's gate, or is empty.
	WhyNoImage() string
	// AdmitImage returns "" if the image may be attached at any time until DropImage. WhyNoImage repeats a refusal.
	AdmitImage(ctx context.Context) string
	// MakeRoomForImage evicts others for an image of that size, as far as it may.
	MakeRoomForImage(ctx context.Context, bytes int64) error
	// CheckData reads all local data back, and marks the generation if that is damaged.
	CheckData(ctx context.Context)
	// SeeReader notes a process that has used the image, and reports whether it is stagefs's own.
	SeeReader(caller fusefs.Caller) (own bool)
	// SeeUnknownReader notes one that has ended already.
	SeeUnknownReader()
}

// View is how one generation is shown.
type View struct {
	p       *Presenter
	data    *cache.Generation
	entry   fusefs.Entry
	path    string
	subject Subject

	due       atomic.Bool // for the reconciler
	wasSealed atomic.Bool
	withdrawn atomic.Bool
	warmNext  atomic.Bool
	warming   atomic.Pointer[warming]
	fullWarms *sharedWarms

	// These change under mu.
	draft   atomic.Pointer[draft]
	handle  atomic.Pointer[handle] // of the attached image
	tainted atomic.Pointer[handle] // of an image that was detached for damage, until that is repaired
	failure atomic.Pointer[failure]

	reconciledFor atomic.Pointer[imageState]
	readUnchecked atomic.Bool // through the image, since its data files were last looked for
	mayEvict      atomic.Bool // others, for its image
	tending       atomic.Bool
	unrepaired    atomic.Bool  // other images have been checked for its present damage
	mended        atomic.Int64 // the sightings of damage that the kernel has been rid of
	mending       sync.Mutex   // held by ForgetDamage, before mu
	probing       sync.Mutex   // two questions whether the image is held would see each other
	searching     sync.RWMutex // read-held while users are searched for, since a warming helper would be found as one

	mu         sync.Mutex  // held while its mount is attached or detached
	forgetting atomic.Bool // its holder is in forgetName
	// busyUntil and heldUntil put off the next try at replacing a mount that was in use, and at detaching an image that stayed held.
	busyUntil, heldUntil time.Time
	detached             bool // for an eviction that has not been called off
}

// Add returns the view of a generation that is, or will be, at path. The main mount shows it until Changed is called.
func (p *Presenter) Add(data *cache.Generation, entry fusefs.Entry, path string, subject Subject) *View {
	v := &View{p: p, data: data, entry: entry, path: path, subject: subject, fullWarms: newSharedWarms()}
	v.reconciledFor.Store(&imageState{})
	p.mu.Lock()
	defer p.mu.Unlock()
	p.views[v] = true
	return v
}

// Remove forgets the view of a generation that has been dropped.
func (v *View) Remove() {
	v.leaveImage()
	v.p.mu.Lock()
	defer v.p.mu.Unlock()
	delete(v.p.views, v)
}

// Mode returns how the generation is shown now.
func (v *View) Mode() Mode {
	switch server := v.p.server(); {
	case server.ShowsImage(v.data.ID()):
		return Image
	case server.Sealed(v.data.ID()):
		return Sealed
	}
	return Main
}

func (v *View) facts() Facts {
	facts := Facts{
		PerUser: v.subject.PerUser(), SealEnabled: v.p.opt.Seal(), Passthrough: v.p.server().Passthrough(),
		ImageEnabled: v.p.opt.Image(), Damaged: v.data.Damaged(),
	}
	if v.subject.Current() && !v.data.Evicted() {
		facts.Summary = v.data.Summary()
	}
	if facts.Summary != nil && facts.ImageEnabled {
		facts.AccessObstacle, facts.LookedAt = v.subject.WhyNoImage(), v.subject.LookedAt()
	}
	if failure := v.failure.Load(); failure != nil {
		facts.ImageFailure = failure.reason
	}
	return facts
}

func (v *View) wanted() Mode {
	mode, _ := Choose(v.facts())
	return mode
}

// lostItsMount is true after the kernel was told late to forget an earlier generation at the same path.
func (v *View) lostItsMount() bool { return v.wasSealed.Load() && v.Mode() != Sealed }

// Changed has the reconciler look at the view, and with warm fill the kernel's caches once the
// generation has its name. It does not wait: attaching a mount takes the lock of the version's
// directory, which a reader who waits for the caller may hold.
func (v *View) Changed(warm bool) {
	if warm {
		v.warmNext.Store(true)
	}
	v.due.Store(true)
	select {
	case v.p.wake <- struct{}{}:
	default:
	}
}

// SetMayEvict says whether others may be evicted for the next image that lacks room.
func (v *View) SetMayEvict(may bool) { v.mayEvict.Store(may && v.p.opt.Image()) }

// Show reconciles the view now, waits for its image if it is to have one, and returns nil if its path then leads to the generation.
func (v *View) Show(ctx context.Context) error {
	err := v.awaitImage(ctx)
	if failedTooEarly := v.failure.Load() != nil && v.mayEvict.Load(); failedTooEarly && err == nil {
		err = v.awaitImage(ctx) // a draft that was under way may not have been allowed to evict yet
	}
	if err != nil {
		return err
	}
	return v.p.server().Reaches(ctx, v.data, v.path)
}

func (v *View) awaitImage(ctx context.Context) error {
	v.retryImage()
	err := v.reconcile()
	if d := v.draft.Load(); d != nil && err == nil {
		err = d.await(ctx)
	}
	if err == nil && v.p.opt.Image() {
		err = v.reconcile()
	}
	return err
}

// TakePath makes sure that the kernel no longer has an earlier generation under the view's path.
func (v *View) TakePath() error { return v.p.Withdraw(v.subject.Predecessors()...) }

// reconcile fails only if the path cannot be taken yet, and is then due again.
// It takes the path before the lock, since the kernel may have to wait for a lookup.
func (v *View) reconcile() error {
	v.due.Store(false)
	wasCurrent := v.subject.Current()
	if wasCurrent {
		if err := v.p.withdraw((*fusefs.Server).ForgetUnlessStuck, v.subject.Predecessors()); err != nil {
			v.due.Store(true)
			return err
		}
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.reconciledFor.Store(new(v.imageState()))
	if v.detached || !v.subject.Current() {
		v.wasSealed.Store(false)
		v.releaseImage()
		return nil
	}
	if !wasCurrent { // it has got its name just now
		v.Changed(false)
		return nil
	}
	if hasImage := v.reconcileImage(); !hasImage && v.wanted() == Sealed {
		v.seal()
	}
	v.wasSealed.Store(v.Mode() == Sealed)
	if v.data.Ready() && v.draft.Load() == nil && v.warmNext.Load() {
		v.startWarming()
	}
	return nil
}

func (v *View) seal() {
	err := v.p.server().Seal(v.data, v.path)
	switch {
	case errors.Is(err, fusefs.ErrBusy):
		v.due.Store(true) // until nothing in it is open
	case err != nil && !errors.Is(err, context.Canceled):
		v.p.opt.Log.Warn("cannot give a version its own, faster mount; the main mount serves it", "path", v.path, "error", err)
	}
}

// ApplyVerdicts makes the kernel drop the permissions that it has of the generation, in every mount namespace,
// and leaves its path to the main mount. Files that are open stay as they are.
func (v *View) ApplyVerdicts(ctx context.Context) error {
	v.mu.Lock()
	var err error
	v.releaseImage()
	if v.subject.Current() { // or else the path is a successor's
		err = v.forgetName()
	}
	v.mu.Unlock()
	return errors.Join(err, v.p.server().ExpireNodes(ctx, v.data))
}

// forgetName takes whatever is mounted from the view's path, and cannot be put off. It needs v.mu.
func (v *View) forgetName() error {
	v.forgetting.Store(true)
	defer v.forgetting.Store(false)
	return v.p.server().Forget(v.entry.Dataset, v.entry.Name)
}

// lockUnlessStuck takes v.mu, or reports false if its holder waits for the kernel, and that for a lookup that hangs.
func (v *View) lockUnlessStuck(lookupHangs func(dataset string) bool) bool {
	for !v.mu.TryLock() {
		if v.forgetting.Load() && lookupHangs(v.entry.Dataset) {
			return false
		}
		time.Sleep(time.Millisecond)
	}
	return true
}

// ExpireGate makes the kernel read the generation's grants again.
func (v *View) ExpireGate() { v.p.server().ExpireVersion(v.data) }

// ExpireTop makes the kernel ask about the next reader of a single mount, or returns why it cannot.
func (v *View) ExpireTop(ctx context.Context) error { return v.p.server().ExpireTop(ctx, v.data) }

// Known reports whether the kernel may still send requests about the generation, or read its data through an image.
func (v *View) Known() bool { return v.knownToFUSE() || v.imageHeld() }

func (v *View) knownToFUSE() bool { return v.p.server().Knows(v.data.ID()) }

// occupiesPath reports whether the kernel may still have a generation that has lost its name under
// that name. Once the successor is in the kernel's hands, telling it again would only unseal that.
func (v *View) occupiesPath() bool {
	if v.p.opt.Single || v.withdrawn.Load() || !v.knownToFUSE() {
		return false
	}
	next := v.subject.Successor()
	return next == nil || !next.knownToFUSE()
}

// HasOpen reports whether the main mount has a file or directory of the generation open, if only for warming.
func (v *View) HasOpen() bool {
	server := v.p.server()
	// A crash on a kernel that cannot resend may have lost a close, so there an idle version is let go in the end.
	closeWasLost := server.MayHaveLostRequests() && v.p.opt.Now().Sub(v.subject.LastUsed()) > time.Hour
	return server.HasOpen(v.data.ID()) && !closeWasLost
}

// ErrInUse refuses to detach a view.
var ErrInUse = fusefs.ErrBusy

// pathStuckError is an ErrInUse with words of its own.
type pathStuckError struct{}

func (pathStuckError) Error() string { return fusefs.ErrLookupWaits.Error() }
func (pathStuckError) Unwrap() error { return ErrInUse }

// openOnMain reports whether something stays open on the main mount, which counts the opens of every namespace.
func (v *View) openOnMain() bool {
	v.StopWarming()
	// The kernel tells of a close a moment after it.
	for range 10 {
		if !v.HasOpen() {
			return false
		}
		time.Sleep(5 * time.Millisecond)
	}
	return true
}

// goesInUse reports whether the generation may be evicted under those who use it. One who has read
// nothing only stands in it or lists it, and goes on as after a refresh. No image could read through.
func (v *View) goesInUse() bool { return v.subject.LookedAt() && !v.imageHeld() }

// CanDetach returns the error that Detach would, and detaches nothing.
func (v *View) CanDetach() error {
	if v.goesInUse() {
		return nil
	}
	v.searching.RLock()
	defer v.searching.RUnlock()
	if v.openOnMain() {
		return ErrInUse
	}
	if err := v.canDetachImage(); err != nil {
		return err
	}
	if v.subject.Current() {
		return v.p.server().CanUnseal(v.data, v.path)
	}
	return v.p.server().CheckIdle(v.data)
}

// Detach removes the sealed mount or the image before an eviction, or returns ErrInUse and leaves the view as it was.
// The view then stays with the main mount, until Reattach.
func (v *View) Detach() error {
	if !v.lockUnlessStuck(v.p.server().LookupHangs) { // or every other eviction would wait too
		return pathStuckError{}
	}
	defer v.mu.Unlock()
	if v.goesInUse() { // a sealed mount leaves its path when the name is withdrawn
		v.detached = true
		return nil
	}
	if v.openOnMain() {
		return ErrInUse
	}
	err := v.detachImage()
	switch {
	case err != nil:
	case v.subject.Current():
		_, err = v.p.server().Unseal(v.data, v.path)
	default:
		err = v.p.server().CheckIdle(v.data)
	}
	if err == nil {
		v.detached = true
	} else if v.wanted() == Image {
		v.Changed(false)
	}
	return err
}

// Reattach undoes Detach.
func (v *View) Reattach() {
	v.mu.Lock()
	v.detached = false
	v.mu.Unlock()
	v.Changed(false)
}
