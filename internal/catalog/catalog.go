// Package catalog decides what a node holds, and for whom: which generation a
// path means, what is staged, leased, pinned and evicted, and who gets through
// which gate.
//
// All that it must remember lies in small files beside the data, never in the
// index. One mutex guards its tables, and is never held across I/O.
package catalog

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/config"
	"stagefs/internal/source"
	"stagefs/stager"
)

// Options says what a catalog works with.
type Options struct {
	Config  config.Config
	Store   *cache.Store
	Sources *source.Set
	Stager  *stager.Stager
	Log     *slog.Logger

	// Single, if not nil, holds the generation at the root of a mount of one source.
	Single *atomic.Uint32

	Staged  func(result string, took time.Duration)
	Evicted func(bytes int64)
	Failed  func(error)
}

// Catalog is a node's versions.
type Catalog struct {
	opt    Options
	log    *slog.Logger
	store  *cache.Store
	shared bool
	config atomic.Pointer[config.Config]

	attached chan struct{}
	server   *fusefs.Server // set before attached is closed

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
	reload  chan struct{}

	byID     sync.Map     // uint32 to *capture, for the mount's hot path
	clock    atomic.Int64 // the time in nanoseconds, as of the last sweep or request
	single   atomic.Pointer[capture]
	creating sync.Mutex // one new generation at a time
	evicting sync.Mutex
	evicts   atomic.Int64
	saving   sync.Mutex // writes of leases and pins

	mu      sync.Mutex
	current map[source.Name]*capture // what each path means
	tallies map[source.Name]*Tally
	leases  map[leaseKey]*lease
	pins    map[source.Name]source.Identity
	kept    map[source.Name]string // by which rule
	gates   map[string]*gate
	latest  map[string]latestVersion
	queued  map[uint32]int
}

// Open reads what an earlier process left. It asks no source, except for that of a single mount.
func Open(ctx context.Context, opt Options) (*Catalog, error) {
	c := &Catalog{
		opt: opt, log: opt.Log, store: opt.Store, shared: opt.Sources.Shared,
		attached: make(chan struct{}), reload: make(chan struct{}, 1),
		current: map[source.Name]*capture{}, tallies: map[source.Name]*Tally{}, leases: map[leaseKey]*lease{},
		pins: map[source.Name]source.Identity{}, kept: map[source.Name]string{}, gates: map[string]*gate{},
		latest: map[string]latestVersion{}, queued: map[uint32]int{},
	}
	c.ctx, c.cancel = context.WithCancel(context.WithoutCancel(ctx))
	c.config.Store(&opt.Config)
	c.now()
	err := c.loadCaptures()
	if err == nil {
		err = c.loadHolds()
	}
	if err == nil && opt.Single != nil {
		err = c.openSingle(ctx)
	}
	if err != nil {
		c.cancel()
		return nil, err
	}
	return c, nil
}

// Start gives the catalog its mount, and starts its own work.
func (c *Catalog) Start(server *fusefs.Server, takenOver bool) {
	c.server = server
	close(c.attached)
	if takenOver {
		c.expireGates()
	}
	c.sealRecent(takenOver)
	for _, loop := range []func(){c.sweepLoop, c.leaseLoop, c.ruleLoop, c.scrubLoop} {
		c.spawn(loop)
	}
}

// mounts returns the server. A request can arrive from it a moment before Start.
func (c *Catalog) mounts() *fusefs.Server {
	<-c.attached
	return c.server
}

// Configure applies new settings.
func (c *Catalog) Configure(cfg config.Config) {
	c.config.Store(&cfg)
	select {
	case c.reload <- struct{}{}:
	default:
	}
}

func (c *Catalog) cfg() *config.Config { return c.config.Load() }

// now returns the time, and sets the coarse clock that readers use.
func (c *Catalog) now() time.Time {
	now := time.Now()
	c.clock.Store(now.UnixNano())
	return now
}

// spawn runs fn on a goroutine that Close waits for, and reports false after Close.
func (c *Catalog) spawn(fn func()) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.spawnLocked(fn)
}

func (c *Catalog) spawnLocked(fn func()) bool {
	if c.ctx.Err() != nil {
		return false
	}
	c.workers.Go(fn)
	return true
}

// sleep reports whether the catalog is still open after d.
func (c *Catalog) sleep(d time.Duration) bool { return sleep(c.ctx, d) }

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

// Close ends all runs, which the next process resumes, and saves what is unsaved.
func (c *Catalog) Close() {
	c.mu.Lock()
	c.cancel()
	c.mu.Unlock()
	c.workers.Wait()
	for _, v := range c.captures(nil) {
		v.saveIfChanged(0)
		v.Release()
	}
}

// captures returns the generations that pick accepts, or all, oldest first.
func (c *Catalog) captures(pick func(*capture) bool) (list []*capture) {
	for _, value := range c.byID.Range {
		if v, ok := value.(*capture); ok && (pick == nil || pick(v)) {
			list = append(list, v)
		}
	}
	slices.SortFunc(list, func(a, b *capture) int { return int(a.Gen.ID()) - int(b.Gen.ID()) })
	return list
}

// versionsOf returns the generations that the paths of a dataset mean, or with "" of all, in their natural order.
func (c *Catalog) versionsOf(dataset string) (list []*capture) {
	c.mu.Lock()
	for name, v := range c.current {
		if (dataset == "" || name.Dataset == dataset) && !v.Gen.Lost() {
			list = append(list, v)
		}
	}
	c.mu.Unlock()
	slices.SortFunc(list, func(a, b *capture) int { return source.CompareNames(a.Name, b.Name) })
	return list
}

// recount measures a dataset's generations, which are those that can share files.
func (c *Catalog) recount(dataset string) {
	var gens []*cache.Generation
	for _, v := range c.captures(func(v *capture) bool { return v.Dataset == dataset }) {
		gens = append(gens, v.Gen)
	}
	c.store.Recount(gens...)
}
