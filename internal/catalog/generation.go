package catalog

import (
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/access"
	"stagefs/internal/account"
	"stagefs/internal/config"
	"stagefs/internal/lifecycle"
	"stagefs/internal/manifest"
	"stagefs/internal/present"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

// Tally counts for one version, through all its generations.
type Tally struct {
	fusefs.Traffic
	stager.Counters
	// Waiting is the number of readers' requests that wait for the source or a peer at present.
	Waiting atomic.Int64

	pacer account.Pacer // guarded by Catalog.mu
}

// generation is one capture of a version, with the parts that each package keeps of it.
type generation struct {
	c        *Catalog
	id       uint32
	sequence uint64
	name     source.Name
	source   *source.Source
	origin   string // the path at the source, as the template gives it

	data    *cache.Generation
	fetcher *stager.Version
	guard   *access.Guard
	surveys surveys
	view    *present.View
	served  *servedGeneration
	tally   *Tally
	heat    heat

	inherited   bool         // frozen by an earlier process, which may have mounted its image
	imagesBegun atomic.Int64 // no fewer than the images that this process has attached

	// current and awaitsReader mirror the table for the mount's hot path. mirror sets them.
	current, awaitsReader atomic.Bool
	lastUsed, lastRead    atomic.Int64
	unsaved, durable      atomic.Bool
	readerNoted           atomic.Bool // rec.ReadBy is set
	saving, shedding      sync.Mutex
	rechecking            sync.Mutex // one pass over the index for its splits at a time

	// The rest is guarded by Catalog.mu.
	rec             record
	run             *run
	runs            uint64   // how many it has had
	turn            *filling // that may start the next run, or nil for any
	tasks           []*task  // those who wait for it to be filled
	fillsLater      int      // orders in progress for which no request waits
	exceedsCapacity bool     // as far as its present run has listed it
	claimed         bool     // room is set aside for it
	failure         failure
	retry, mend     backoff
	outage          backoff             // of its interrupted requests, which one another's runs do not end
	readsAtLook     int64               // the version's count of reads when rec.LookedAt was set
	unleased        map[uint32]text.Raw // why a user's lease was refused, perhaps after the user stopped waiting
}

// failure is how the last attempt to fill a generation ended.
type failure struct {
	err  error
	uid  uint32 // of the user for whom its words were chosen
	room int64  // that could be had then
}

// backoff spaces out work that nobody waits for.
type backoff struct {
	pause     time.Duration
	notBefore time.Time
}

// next returns the pause after a failure. One within the last pause does not double that, or each job of an array would.
func (b *backoff) next(now time.Time) time.Duration {
	pause := 2 * b.pause
	if now.Before(b.notBefore) {
		pause = b.pause
	}
	return min(max(pause, time.Second), time.Hour)
}

func (b *backoff) wait(now time.Time, pause time.Duration) {
	b.pause, b.notBefore = pause, now.Add(pause)
}

// register builds a generation's parts, and enters it in the table.
func (c *Catalog) register(data *cache.Generation, rec record, root manifest.Attr, parts []source.Part, state lifecycle.State) *generation {
	g := &generation{
		c: c, id: data.ID(), sequence: rec.Sequence, name: rec.name(), origin: string(rec.Path), data: data, rec: rec,
		source: c.opt.Sources.Get(rec.Kind, string(rec.Source)), unleased: map[uint32]text.Raw{},
	}
	g.source.Seen()
	g.inherited = g.frozen()
	g.lastUsed.Store(rec.LastUsed.UnixNano())
	g.durable.Store(rec.Why != "")
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tallies[g.name] == nil {
		c.tallies[g.name] = &Tally{}
	}
	g.tally = c.tallies[g.name]
	g.fetcher = c.opt.Stager.Version(data, stager.Origin{
		Name: g.name, Source: g.source, Real: string(rec.Real), File: string(rec.File), Root: root, ExpandNested: rec.Nested,
		Path: g.origin, Parts: parts, UsualNestedOnly: !rec.AllNested, ZipEncoding: rec.ZipEncoding,
		Counters: &g.tally.Counters, Bases: g.bases, Staleness: staleness{g}, Sharing: sharing{g}, Shares: g.shares,
	})
	g.fetcher.SetPublicationUse(rec.publicationUse())
	g.guard = c.authority.Guard(g.fetcher, g.origin,
		access.Stored{PerUser: rec.PerUser, ModesMislead: rec.ModesMislead, Grants: rec.Grants, Verdicts: rec.Verdicts},
		access.Hooks{Expire: func() { g.view.ExpireGate() }, Changed: func() { g.unsaved.Store(true) }, Unseal: g.leaveToSource, Image: g.imageHooks()})
	g.served = &servedGeneration{Guard: g.guard, g: g}
	g.view = c.presenter.Add(data, fusefs.Entry{Dataset: g.name.Dataset, Name: g.name.Version}, c.layout.pathOf(g.name), g)
	if g.inherited {
		g.guard.InheritImage(g.view.ImageMounted)
	}
	c.table.Add(lifecycle.Generation{
		ID: g.id, Name: lifecycle.Name(g.name), Sequence: g.sequence, State: state,
		Unversioned: !g.source.Versioned(), Frozen: g.frozen(),
	})
	c.byID.Store(g.id, g)
	return g
}

func refOf(n source.Name) string {
	if n.Version == "" {
		return text.Printable(n.Dataset)
	}
	return text.Printable(n.Dataset + "@" + n.Version)
}

func (g *generation) String() string { return refOf(g.name) }

// Current reports whether the generation is what its path means.
func (g *generation) Current() bool { return g.current.Load() }

// Successor returns the view of the generation that g's path means now, or nil.
func (g *generation) Successor() *present.View {
	if next := g.c.current(g.name); next != nil {
		return next.view
	}
	return nil
}

// Predecessors returns the views of the retired generations that g's path has meant.
func (g *generation) Predecessors() (views []*present.View) {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	for _, other := range g.c.generationsOfLocked(g.name.Dataset) {
		if other.name == g.name && other.rec.Retired {
			views = append(views, other.view)
		}
	}
	return views
}

// PerUser reports whether the source judges each access.
func (g *generation) PerUser() bool { return g.guard.JudgesAll() }

// misleadingModesWarning is for a generation whose guard has found that out.
const misleadingModesWarning = "the NAS allows more than the owners and modes of this version say, as an all_squash export does, " +
	`so it judges each user's first open of each file, and the version is not sealed; set access = "server" for its source`

// leaveToSource takes a generation whose modes mislead out of the kernel's caches. Those of an open one last a second.
func (g *generation) leaveToSource() {
	g.c.log.Warn(misleadingModesWarning, "version", g.String())
	if !g.frozen() || !g.view.Known() && g.view.Mode() != present.Sealed {
		return
	}
	if err := g.view.ApplyVerdicts(g.c.ctx); err != nil {
		g.c.log.Warn("the kernel may still apply a version's recorded modes; run stagefs recheck", "version", g.String(), "error", err)
	}
}

// LastUsed returns when it was last staged or read.
func (g *generation) LastUsed() time.Time { return time.Unix(0, g.lastUsed.Load()) }

// BeingRead reports whether a reader has reached the daemon in the last minute.
func (g *generation) BeingRead() bool {
	return g.c.since(time.Unix(0, g.lastRead.Load())) < time.Minute
}

func (g *generation) touch() { g.lastUsed.Store(g.c.now().UnixNano()) }

func (g *generation) frozen() bool { return g.data.Summary() != nil }

// onlyListed reports whether the generation has an index and nothing else.
func (g *generation) onlyListed() bool { return !g.frozen() && g.data.Totals().LocalBytes == 0 }

// rootListed reports whether the top directory is known in full. That of an archive is listed last.
func (g *generation) rootListed() bool {
	root, _ := g.data.Node(cache.Root)
	return root.Listed
}

// empty reports whether the index has nothing but the root.
func (g *generation) empty() bool {
	first, err := g.data.Entries(cache.Root, "", 1)
	return err == nil && len(first) == 0 && !g.rootListed()
}

// ownsItsName reports whether a generation of unversioned data is called after its own number.
func (g *generation) ownsItsName() bool {
	return !g.source.Versioned() && g.name.Version == generationName(g.sequence)
}

// target returns a reference to the generation's path.
func (g *generation) target() target {
	t := target{Name: g.name, src: g.source}
	if g.source.Kind != source.Template {
		t.path = g.origin
	}
	return t
}

// isAt reports whether the generation was made from the directory, or the archive, that is at a place now.
func (g *generation) isAt(p source.Place) bool {
	root := &g.fetcher.Root
	if p.Real != g.fetcher.Real || p.File != g.fetcher.File || p.Attr.Ino != root.Ino || p.Attr.Type() != root.Type() {
		return false
	}
	return !g.fetcher.IsArchive() || g.frozen() || g.sameArchiveAt(p)
}

// byLink reports whether the version's own path is a link, which may be given another target.
func (g *generation) byLink() bool {
	return g.source.ByLink(g.origin, filepath.Join(g.fetcher.Real, g.fetcher.File))
}

// sameArchiveAt reports whether an unfinished generation can go on with the archive at a place. One
// that has shown nothing does not if a setting has changed, which may be the cure for its failure.
func (g *generation) sameArchiveAt(p source.Place) bool {
	if !g.rootListed() {
		return g.fetcher.SameArchive(&p.Attr, p.Parts)
	}
	return g.fetcher.Root.Same(&p.Attr) && source.SameParts(g.fetcher.Parts, p.Parts)
}

const maxBases = 4

// bases returns the dataset's other generations that have data: the same version's, then the newest.
func (g *generation) bases() []*stager.Version {
	var sameVersion, others []*stager.Version
	for _, other := range slices.Backward(g.c.generationsOf(g.name.Dataset)) {
		usable := other != g && other.source == g.source && !other.data.Lost() && other.data.Totals().LocalBytes > 0
		switch {
		case !usable:
		case other.name == g.name:
			sameVersion = append(sameVersion, other.fetcher)
		default:
			others = append(others, other.fetcher)
		}
	}
	bases := append(sameVersion, others...)
	return bases[:min(len(bases), maxBases)]
}

// hasVersionUnder reports whether a generation came from a path at or below dir.
func (c *Catalog) hasVersionUnder(dir string) bool {
	for _, entry := range c.byID.Range {
		g := entry.(*generation)
		if config.Within(g.origin, dir) || config.Within(g.fetcher.Real, dir) {
			return true
		}
	}
	return false
}
