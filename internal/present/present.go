// Package present owns how each generation is shown to the kernel: by the main
// mount alone, or by a sealed mount or an image over it. It attaches and detaches mounts,
// warms the kernel's caches, tells whether a generation is in use, and makes the
// kernel forget one that has lost its name.
//
// Callers say what has changed, and one reconciler brings the mounts in line with Choose.
package present

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"stagefs/fusefs"
)

// Options says what a presenter works with.
type Options struct {
	// Single says that the mount has one generation at its root.
	Single bool
	// Shared says that the daemon runs as root, for all users.
	Shared   bool
	CacheDir string
	// Seal, Image, ImageLoops and Warm return the settings of those names.
	Seal, Image, ImageLoops, Warm func() bool
	Now                           func() time.Time
	// Spawn runs work on a goroutine, with a context that ends at shutdown. It reports false after shutdown.
	Spawn func(work func(context.Context)) bool
	Log   *slog.Logger
}

// Presenter has a view of each generation.
type Presenter struct {
	opt     Options
	started chan struct{}
	mounts  *fusefs.Server // set before started is closed
	wake    chan struct{}
	images  images

	mu    sync.Mutex // held across nothing else
	views map[*View]bool
}

// New returns a presenter, which can be given views before it is started.
func New(opt Options) *Presenter {
	p := &Presenter{opt: opt, started: make(chan struct{}), wake: make(chan struct{}, 1), views: map[*View]bool{}}
	p.images.writers = make(chan struct{}, imageWriters)
	return p
}

// server returns the mount's server. A request can arrive from it a moment before Start.
func (p *Presenter) server() *fusefs.Server {
	<-p.started
	return p.mounts
}

const (
	// sealedAtStart bounds the start-up time. The reconciler seals the others.
	sealedAtStart = 16
	retryInterval = 250 * time.Millisecond
)

// Start seals the ready versions that were used last, and starts the reconciler.
// After a takeover readers are waiting, so that does all of the sealing.
func (p *Presenter) Start(server *fusefs.Server, takenOver bool) {
	p.mounts = server
	close(p.started)
	if takenOver {
		p.removeStrayImages()
		p.removeStraySeals()
		p.removeDeadMounts()
	}
	ready := slices.DeleteFunc(p.all(), func(v *View) bool { return v.wanted() == Main })
	slices.SortFunc(ready, func(a, b *View) int { return b.subject.LastUsed().Compare(a.subject.LastUsed()) })
	for i, v := range ready[:min(len(ready), fusefs.MaxSealed)] {
		if i < sealedAtStart && !takenOver {
			_ = v.reconcile() // it stays due
		} else {
			v.due.Store(true)
		}
	}
	p.opt.Spawn(p.reconcileLoop)
}

func (p *Presenter) all() []*View {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.views))
}

func (p *Presenter) reconcileLoop(ctx context.Context) {
	tick := time.NewTicker(retryInterval)
	defer tick.Stop()
	for {
		for _, v := range p.all() {
			if ctx.Err() == nil && (v.imageStateChanged() || v.due.Load() || v.lostItsMount()) {
				_ = v.reconcile() // it stays due
			}
			v.tendImage()
		}
		select {
		case <-ctx.Done():
			for _, v := range p.all() {
				v.leaveImage()
			}
			return
		case <-p.wake:
		case <-tick.C:
		}
	}
}

// ExpireDataset makes the kernel read a dataset's gate again, or with "" the root's.
func (p *Presenter) ExpireDataset(dataset string) { p.server().ExpireDataset(dataset) }

// ForgetLink makes the kernel look a link in a dataset's directory up again.
func (p *Presenter) ForgetLink(dataset, name string) error { return p.server().Forget(dataset, name) }

// Withdraw makes the kernel forget the paths of generations that have lost their names,
// so that the next lookup finds what they mean now. Open files stay as they are.
func (p *Presenter) Withdraw(views ...*View) error {
	return p.withdraw((*fusefs.Server).ForgetPatiently, views)
}

func (p *Presenter) withdraw(forget func(*fusefs.Server, []fusefs.Entry) error, views []*View) error {
	var entries []fusefs.Entry
	var told []*View
	for _, v := range views {
		v.StopWarming()
		if v.occupiesPath() {
			entries = append(entries, v.entry)
			told = append(told, v)
		}
	}
	if len(entries) == 0 {
		return nil
	}
	if err := forget(p.server(), entries); err != nil {
		return err
	}
	for _, v := range told {
		v.withdrawn.Store(true)
	}
	return nil
}
