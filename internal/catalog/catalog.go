package catalog

import (
	"cmp"
	"context"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/access"
	"stagefs/internal/api"
	"stagefs/internal/config"
	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/pathlist"
	"stagefs/internal/pool"
	"stagefs/internal/present"
	"stagefs/internal/source"
	"stagefs/internal/usernames"
	"stagefs/stager"
)

// Options says what a catalog works with.
type Options struct {
	Config  config.Config
	Store   *cache.Store
	Sources *source.Set
	Stager  *stager.Stager
	Log     *slog.Logger
	Now     func() time.Time

	// Pool is nil unless the node takes part in one.
	Pool *pool.Pool

	// Single, if not nil, holds the generation at the root of a mount of one source.
	Single *atomic.Uint32

	// MaxGenerations, if not 0, lowers the limit on their number.
	MaxGenerations uint16

	Staged  func(result string, took time.Duration)
	Evicted func(bytes int64)
	Failed  func(error)
}

// layout is how generations are arranged in the mount: by dataset and version, or one at its root.
type layout interface {
	fusefs.Namespace
	// open runs before the mount exists, and start after.
	open(ctx context.Context) error
	start()
	// stateOf returns the state of a stored generation that had its name.
	stateOf(rec *record) lifecycle.State
	pathOf(name source.Name) string
	resolve(ctx context.Context, who source.Identity, r reference) (target, error)
	// checkRefresh returns an error if no path can be given a new generation.
	checkRefresh() error
	// aboutToMiss and missed are told of each piece that a reader must wait for, before and after it is read.
	aboutToMiss(ctx context.Context, g *generation, who source.Identity, n *cache.Node)
	missed(g *generation, who source.Identity, n *cache.Node)
	// filled is told that a generation has taken all the data that it can.
	filled(g *generation)
	// staged runs before a request for a generation is answered.
	staged(g *generation)
	// gateOf returns the gate above a dataset's versions, or nil if the mount has none.
	gateOf(dataset string) *access.Gate
	// revokeGrants empties the gates above the versions.
	revokeGrants()
	// replace starts the generation that follows one which is lost.
	replace(lost *generation)
}

// Catalog is a node's versions.
type Catalog struct {
	opt         Options
	log         *slog.Logger
	store       *cache.Store
	shared      bool
	opened      time.Time
	cutOff      map[string]bool // the IDs of the requests that an earlier process left; fixed once loaded
	config      atomic.Pointer[config.Config]
	layout      layout
	authority   *access.Authority
	presenter   *present.Presenter
	queue       queue
	spreading   sharedCalls
	parts       parts
	publishing  publishWriters
	lists       *pathlist.Store
	undropped   leftovers
	userLookups *semaphore.Weighted
	userNames   *usernames.Cache
	// useSearches and jobs bound the readings of /proc that users can ask for.
	useSearches *semaphore.Weighted
	jobs        *lease.Jobs

	ctx      context.Context
	cancel   context.CancelFunc
	stopping atomic.Bool
	spawning sync.Mutex
	workers  sync.WaitGroup
	reload   chan struct{}

	byID  sync.Map     // uint32 to *generation, for the mount's hot path
	clock atomic.Int64 // the time in nanoseconds, as of the last sweep or request
	// disposable counts the generations that were only looked at, or wait to be removed.
	disposable atomic.Int64
	// waitingForNames counts the readers who wait to hear whether a dataset or a version exists.
	waitingForNames atomic.Int64

	draining atomic.Pointer[api.Draining] // nil unless the node is being emptied; changed under noting
	// drainCommands counts the calls of Drain that are under way.
	drainCommands atomic.Int32

	evicting, creating, noting sync.Mutex
	measuring                  sync.Mutex // from a check of max_leased to the record of its verdict
	leaseFiles                 lease.Files

	mu       sync.Mutex
	table    *lifecycle.Table
	leases   *lease.Book
	leaseLog leaseLog
	accounts accounts
	pins     map[source.Name]source.Identity
	tallies  map[source.Name]*Tally
	latest   map[string]latestVersion
	leasings map[*leasing]bool // of the requests in progress
	// promised has the items that have passed max_leased and will be leased once they are staged, with their requests.
	promised map[*item]*request
	carriers carriers
	lastFill uint64
	// preparations has the stage requests that have no tasks yet.
	preparations map[*request]*preparation
	// departed sums the counters of the versions that are gone, so that those of a source never fall.
	departed map[*source.Source]api.Counters
	// rulesApplied has, by dataset, the settings whose rules were last applied in full.
	rulesApplied map[string]*config.Config
}

// Open reads what an earlier process left. It asks no source, except for that of a single mount.
func Open(ctx context.Context, opt Options) (*Catalog, error) {
	c := &Catalog{
		opt: opt, log: opt.Log, store: opt.Store, shared: opt.Sources.Shared, reload: make(chan struct{}, 1), userLookups: semaphore.NewWeighted(2),
		leaseFiles: lease.Files{Notes: opt.Store}, queue: queue{users: map[uint32]*userQueue{}}, table: lifecycle.NewTable(),
		pins: map[source.Name]source.Identity{}, tallies: map[source.Name]*Tally{}, latest: map[string]latestVersion{},
		promised: map[*item]*request{},
		leasings: map[*leasing]bool{}, departed: map[*source.Source]api.Counters{}, useSearches: semaphore.NewWeighted(1), jobs: lease.NewJobs(opt.Now),
	}
	c.ctx, c.cancel = context.WithCancel(context.WithoutCancel(ctx))
	c.config.Store(&opt.Config)
	c.preparations = map[*request]*preparation{}
	c.carriers = carriers{}
	c.cutOff = map[string]bool{}
	c.rulesApplied = map[string]*config.Config{}
	opt.Sources.HasVersionUnder = c.hasVersionUnder
	c.opened = c.now()
	c.userNames = usernames.New(usernames.Options{LookUp: usernames.LookUp, Now: opt.Now, Spawn: c.spawn})
	c.authority = access.New(access.Options{
		Shared: c.shared, RecheckAfter: func() time.Duration { return c.cfg().RecheckAfter }, Now: opt.Now, Spawn: c.spawn,
	})
	c.presenter = present.New(present.Options{
		Single: opt.Single != nil, Seal: func() bool { return c.cfg().Seal }, Warm: func() bool { return c.cfg().Warm },
		Shared: c.shared, CacheDir: opt.Config.CacheDir, Image: func() bool { return c.cfg().Image && opt.Single == nil },
		ImageLoops: func() bool { return c.cfg().ImageLoops }, Now: opt.Now, Spawn: c.spawn, Log: opt.Log,
	})
	if opt.Single != nil {
		c.layout = &singleLayout{c: c, stored: opt.Single}
	} else {
		c.layout = &datasetLayout{c: c, gates: map[string]*datasetGate{}}
	}
	c.leaseLog.wake = make(chan struct{}, 1)
	var err error
	c.lists, err = pathlist.Open(filepath.Join(opt.Config.CacheDir, "lists"), opt.Now)
	if err == nil {
		err = c.load()
	}
	if err == nil {
		err = c.loadDrain()
	}
	if err == nil {
		err = c.layout.open(ctx)
	}
	if err != nil {
		c.cancel()
		return nil, err
	}
	return c, nil
}

// Namespace returns the catalog as the mount sees it.
func (c *Catalog) Namespace() fusefs.Namespace { return c.layout }

// Start gives the catalog its mount, and starts its own work.
func (c *Catalog) Start(server *fusefs.Server, takenOver bool) {
	c.presenter.Start(server, takenOver)
	if takenOver && c.shared { // the kernel still has the grants of the last process
		server.ExpireDatasets()
		for _, g := range c.generations() {
			g.guard.Expire()
		}
	}
	for _, loop := range []func(context.Context){c.clockLoop, c.sweepLoop, c.ageLoop, c.probeLoop, c.outageLoop, c.leaseLoop, c.scrubLoop} {
		c.spawn(loop)
	}
	c.startAccounts()
	c.layout.start()
	if c.opt.Pool != nil {
		c.opt.Pool.Handle(c.serveSpread)
	}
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
	now := c.opt.Now()
	c.clock.Store(now.UnixNano())
	return now
}

func (c *Catalog) since(t time.Time) time.Duration { return c.opt.Now().Sub(t) }

// spawn runs work on a goroutine that Close waits for, and reports false after Close.
func (c *Catalog) spawn(work func(context.Context)) bool {
	c.spawning.Lock()
	defer c.spawning.Unlock()
	if c.ctx.Err() != nil {
		return false
	}
	c.workers.Go(func() { work(c.ctx) })
	return true
}

// Stopping says that the clients who are cut off from now on have not given up, and will ask the next process.
func (c *Catalog) Stopping() { c.stopping.Store(true) }

// Close ends all runs, which the next process resumes, and saves what is unsaved.
func (c *Catalog) Close() {
	c.spawning.Lock()
	c.cancel()
	c.spawning.Unlock()
	c.workers.Wait()
	c.closeAccounts()
	c.writeLeaseLog(c.ctx)
	for _, g := range c.generations() {
		g.saveIfChanged(0)
		g.fetcher.Release()
	}
}

// generation returns the generation with a number, or nil.
func (c *Catalog) generation(id uint32) *generation {
	value, _ := c.byID.Load(id)
	g, _ := value.(*generation)
	return g
}

// generations returns all generations, oldest first.
func (c *Catalog) generations() []*generation {
	return c.generationsWhere(func(*generation) bool { return true })
}

// generationsWhere returns those that pick accepts, oldest first.
func (c *Catalog) generationsWhere(pick func(*generation) bool) (list []*generation) {
	for _, value := range c.byID.Range {
		if g, ok := value.(*generation); ok && pick(g) {
			list = append(list, g)
		}
	}
	slices.SortFunc(list, func(a, b *generation) int { return cmp.Compare(a.sequence, b.sequence) })
	return list
}

// generationsOf returns a dataset's generations in every state, oldest first.
func (c *Catalog) generationsOf(dataset string) []*generation {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.generationsOfLocked(dataset)
}

func (c *Catalog) generationsOfLocked(dataset string) (list []*generation) {
	for _, id := range c.table.Of(dataset) {
		list = append(list, c.generation(id))
	}
	return list
}

// versionsOf returns the generations that the paths of a dataset mean, or with "" of all, in their natural order.
func (c *Catalog) versionsOf(dataset string) []*generation {
	if dataset == "" {
		return named(c.generations())
	}
	return named(c.generationsOf(dataset))
}

func named(list []*generation) []*generation {
	list = slices.DeleteFunc(list, func(g *generation) bool { return !g.Current() || g.data.Lost() })
	slices.SortFunc(list, func(a, b *generation) int { return source.CompareNames(a.name, b.name) })
	return list
}

// current returns the generation that a name means now, or nil.
func (c *Catalog) current(name source.Name) *generation {
	c.mu.Lock()
	defer c.mu.Unlock()
	if g := c.currentLocked(name); g != nil && !g.data.Lost() {
		return g
	}
	return nil
}

// currentLocked also returns one that is lost.
func (c *Catalog) currentLocked(name source.Name) *generation {
	id, bound := c.table.Current(lifecycle.Name(name))
	if !bound {
		return nil
	}
	return c.generation(id)
}

// recount measures a dataset's generations, which are those that can share files.
func (c *Catalog) recount(dataset string) {
	var withData []*cache.Generation
	for _, g := range c.generationsOf(dataset) {
		if !g.onlyListed() {
			withData = append(withData, g.data)
		}
	}
	c.store.Recount(withData...)
}
