package present

import (
	"context"
	"errors"
	"sync/atomic"

	"stagefs/fusefs"
	"stagefs/internal/buffer"
	"stagefs/internal/manifest"
	"stagefs/internal/memory"
)

// warming is a view's background work on the kernel's caches. There is one at a time.
type warming struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// startWarming follows a stage. During a search for users it leaves the view due instead.
func (v *View) startWarming() {
	if !v.searching.TryLock() {
		v.due.Store(true)
		return
	}
	defer v.searching.Unlock()
	if v.warmNext.Swap(false) && v.p.opt.Warm() {
		v.inBackground(func(ctx context.Context) error { return v.warm(ctx, fusefs.WarmSmallFiles, true) })
	}
}

// Rewarm brings back what the kernel has forgotten of a version that is being read. It does not wait.
// It leaves the ACLs to the readers, for whom each costs the same one request.
func (v *View) Rewarm(warmth fusefs.Warmth) {
	if !v.p.opt.Warm() {
		return
	}
	v.inBackground(func(ctx context.Context) error {
		if v.subject.LookedAt() { // its first read must reach the daemon
			warmth = fusefs.WarmEntries
		}
		return v.warm(ctx, warmth, false)
	})
}

// inBackground starts work, unless other work is under way.
func (v *View) inBackground(work func(context.Context) error) {
	stopped, stop := context.WithCancel(context.Background())
	w := &warming{cancel: stop, done: make(chan struct{})}
	if !v.warming.CompareAndSwap(nil, w) {
		stop()
		return
	}
	finish := func() {
		stop()
		v.warming.CompareAndSwap(w, nil)
		close(w.done)
	}
	spawned := v.p.opt.Spawn(func(ctx context.Context) {
		defer finish()
		defer context.AfterFunc(ctx, stop)()
		if err := work(stopped); err != nil && stopped.Err() == nil {
			v.p.opt.Log.Debug("cannot warm a version", "path", v.path, "error", err)
		}
	})
	if !spawned {
		finish()
	}
}

// StopWarming ends that work, whose open directories would look like a reader's.
func (v *View) StopWarming() {
	if w := v.warming.Load(); w != nil {
		w.cancel()
		<-w.done
	}
}

// AwaitWarming waits for that work to end by itself.
func (v *View) AwaitWarming() {
	if w := v.warming.Load(); w != nil {
		<-w.done
	}
}

// Warm loads all of a ready version into the kernel's caches, and with acls what readers who do not own its files need.
func (v *View) Warm(ctx context.Context, acls bool) error {
	return v.fullWarms.do(ctx, acls, func() error {
		v.StopWarming()
		return v.warm(ctx, fusefs.WarmAll, acls)
	})
}

// sharedWarms has the requests to warm one version take turns, so that all the tasks of a job cost one pass over it.
type sharedWarms struct {
	turn chan struct{}
	last atomic.Pointer[warmOutcome]
}

type warmOutcome struct {
	acls bool
	err  error
}

func newSharedWarms() *sharedWarms { return &sharedWarms{turn: make(chan struct{}, 1)} }

// do calls warm, unless a call that did as much has run to its end meanwhile.
func (s *sharedWarms) do(ctx context.Context, acls bool, warm func() error) error {
	before := s.last.Load()
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if last := s.last.Load(); last != before && (last.acls || !acls) {
		return last.err
	}
	err := warm()
	if ctx.Err() == nil {
		s.last.Store(&warmOutcome{acls: acls, err: err})
	}
	return err
}

// ErrTooLarge says that warming all of a version would push out more than it brings in.
var ErrTooLarge = errors.New("it does not fit in half of the memory that is available")

func (v *View) warm(ctx context.Context, wanted fusefs.Warmth, acls bool) error {
	sum := v.data.Summary()
	if sum == nil || v.subject.PerUser() || !v.subject.Current() {
		return nil
	}
	warmth := affordable(sum, wanted, memory.Available()/2, buffer.Page)
	var err error
	switch {
	case warmth < fusefs.WarmEntries:
	case v.Mode() == Image:
		err = v.warmImage(ctx, warmth)
	default:
		err = v.p.server().Warm(ctx, v.data, v.path, warmth, acls)
	}
	if warmth < wanted {
		err = errors.Join(err, ErrTooLarge)
	}
	return err
}

// affordable returns the greatest warmth, up to wanted, that fits in room. It is below WarmEntries if none does.
func affordable(sum *manifest.Summary, wanted fusefs.Warmth, room int64, page buffer.PageSize) fusefs.Warmth {
	const perEntry = 1400 // an inode with its entry
	// A file wastes half a page on average, but none takes less than a page: 2 kB can cost 64 KiB.
	smallBytes, smallFiles := sum.Bytes-sum.LargeBytes, sum.Files-sum.Large
	smallPages := max(smallBytes+smallFiles*int64(page)/2, smallFiles*int64(page))
	costs := [...]int64{
		fusefs.WarmEntries:    sum.Serials * perEntry,
		fusefs.WarmSmallFiles: smallPages,
		fusefs.WarmAll:        sum.LargeBytes,
	}
	for level := fusefs.WarmEntries; level <= wanted; level++ {
		room -= costs[level]
		if room < 0 {
			return level - 1
		}
	}
	return wanted
}
