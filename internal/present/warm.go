package present

import (
	"context"
	"errors"

	"stagefs/fusefs"
	"stagefs/internal/buffer"
	"stagefs/internal/manifest"
	"stagefs/internal/memory"
)

// warming is the background work that follows a stage.
type warming struct {
	cancel context.CancelFunc
	done   chan struct{}
}

func (v *View) startWarming() {
	stopped, stop := context.WithCancel(context.Background())
	w := &warming{cancel: stop, done: make(chan struct{})}
	if !v.warming.CompareAndSwap(nil, w) {
		stop()
		return
	}
	spawned := v.p.opt.Spawn(func(ctx context.Context) {
		defer close(w.done)
		defer context.AfterFunc(ctx, stop)()
		if err := v.warm(stopped, fusefs.WarmSmallFiles, true); err != nil && stopped.Err() == nil {
			v.p.opt.Log.Debug("cannot warm a version", "path", v.path, "error", err)
		}
	})
	if !spawned {
		close(w.done)
	}
}

// StopWarming ends that work, whose open directories would look like a reader's.
func (v *View) StopWarming() {
	if w := v.warming.Load(); w != nil {
		w.cancel()
		<-w.done
		v.warming.CompareAndSwap(w, nil)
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
	v.StopWarming()
	return v.warm(ctx, fusefs.WarmAll, acls)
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
	if warmth >= fusefs.WarmEntries {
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
