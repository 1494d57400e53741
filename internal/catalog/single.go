package catalog

import (
	"context"
	"slices"
	"sync/atomic"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/access"
	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// singleLayout is the mount of one source, whose one generation lies at the root.
type singleLayout struct {
	c *Catalog
	// stored is that generation's number, in the memory that outlives the process.
	stored  *atomic.Uint32
	mounted atomic.Pointer[generation]
}

// Such a mount has no rules, no heat and no gates, and what earlier mounts left is only a base for its generation.

func (l *singleLayout) start()                                           {}
func (l *singleLayout) gateOf(string) *access.Gate                       { return nil }
func (l *singleLayout) revokeGrants()                                    {}
func (l *singleLayout) missed(*generation, source.Identity, *cache.Node) {}
func (l *singleLayout) stateOf(*record) lifecycle.State                  { return lifecycle.Dormant }
func (l *singleLayout) pathOf(source.Name) string                        { return l.c.cfg().Mount }

func (l *singleLayout) aboutToMiss(context.Context, *generation, source.Identity, *cache.Node) {}

func (l *singleLayout) checkRefresh() error {
	return fault.Usage.Errorf("a mount of one directory is refreshed by mounting it again")
}

// staged waits for the warming, since the user may unmount next, which its open directories would refuse.
func (l *singleLayout) staged(g *generation) { g.view.AwaitWarming() }

// open chooses the generation. A new mount gets a new one, which is right from its first read and
// takes unchanged files from the last. If the source is not there, the last ready one is served as it is.
func (l *singleLayout) open(ctx context.Context) error {
	c := l.c
	if g := c.generation(l.stored.Load()); g != nil {
		return l.mount(g)
	}
	src := c.opt.Sources.All()[0]
	last := l.lastFrozen(source.DerivedName(src.Base()))
	if last != nil {
		last.rememberFileKind()
	}
	place, err := locateSingle(ctx, src, last)
	class := fault.Of(err)
	switch {
	case last != nil && (class == fault.Unavailable || class == fault.NotFound):
		c.log.Warn("the source is not there; serving the copy from its last mount", "source", text.Printable(src.Base()), "error", err)
		return l.mount(last)
	case err != nil:
		return err
	case last != nil && last.fetcher.IsArchive() && last.fetcher.SameArchive(&place.Attr, place.Parts):
		return l.mount(last)
	}
	_, err = l.mountNew(place)
	return err
}

// earlier returns what earlier mounts of a source left, oldest first.
func (l *singleLayout) earlier(dataset string) []*generation {
	return slices.DeleteFunc(l.c.generationsOf(dataset), func(g *generation) bool {
		return g.source.Kind != source.Single || g.state() != lifecycle.Dormant
	})
}

func (l *singleLayout) lastFrozen(dataset string) *generation {
	for _, g := range slices.Backward(l.earlier(dataset)) {
		if g.frozen() && !g.data.Lost() {
			return g
		}
	}
	return nil
}

// rememberFileKind tells the source whether g is its file as it is, or unpacked.
func (g *generation) rememberFileKind() {
	if g.fetcher.IsArchive() {
		g.source.Remember(g.fetcher.Root, false)
	}
	if g.fetcher.File == "" {
		return
	}
	if file, err := g.data.Lookup(cache.Root, g.fetcher.File); err == nil {
		g.source.Remember(file.Attr, true)
	}
}

// locateSingle also tells the empty directory that an unmounted NAS leaves from the one that last was made from.
func locateSingle(ctx context.Context, src *source.Source, last *generation) (source.Place, error) {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	place, err := src.LocatePath(ctx, source.Self(), src.Base())
	if err != nil || last == nil || !place.Attr.IsDir() || place.Real != last.fetcher.Real {
		return place, err
	}
	down := src.Do(ctx, source.Request{Who: source.Self()}, func() error { return last.fetcher.Tree().Replaced(&last.fetcher.Root) })
	if unavailable(down) {
		return place, down
	}
	return place, nil
}

func (l *singleLayout) mountNew(place source.Place) (*generation, error) {
	g, err := l.c.create(place, false)
	if err != nil {
		return nil, err
	}
	defer g.release()
	return g, l.mount(g)
}

func (l *singleLayout) mount(g *generation) error {
	c := l.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.table.Bind(g.id); err != nil {
		return err
	}
	c.table.Mount(g.id)
	g.mirror()
	l.mounted.Store(g)
	l.stored.Store(g.id)
	return nil
}

// generation returns the one at the root, starting it anew if it was lost with the index.
func (l *singleLayout) generation() *generation {
	if g := l.mounted.Load(); g.data.Lost() {
		l.replace(g)
	}
	return l.mounted.Load()
}

func (l *singleLayout) replace(lost *generation) {
	c := l.c
	c.creating.Lock()
	defer c.creating.Unlock()
	if lost == l.mounted.Load() {
		wanted := lost.record().ordered() || lost.frozen()
		g, err := l.mountNew(source.Place{
			Name: source.Name{Dataset: lost.name.Dataset}, Source: lost.source, Path: lost.origin,
			Real: lost.fetcher.Real, File: lost.fetcher.File, Attr: lost.fetcher.Root, Parts: lost.fetcher.Parts,
		})
		if err != nil {
			c.log.Error("cannot start the version anew", "error", err)
			return
		}
		g.edit(func(rec *record) { rec.Wanted, rec.Partial = wanted, true })
		g.flush()
	}
	_ = c.retire(lifecycle.Lost, lost) // which nothing refuses
}

// filled retires what earlier mounts of the source left, once g has taken all it can from them.
func (l *singleLayout) filled(g *generation) {
	for _, old := range l.earlier(g.name.Dataset) {
		_ = l.c.retire(lifecycle.Unused, old) // one that is held goes after the next mount
	}
}

func (l *singleLayout) resolve(ctx context.Context, who source.Identity, r reference) (t target, err error) {
	g := l.generation()
	rest, inMount := source.Below(l.c.cfg().Mount, r.path)
	switch {
	case r.path == "":
		t.Name = r.Name
	case inMount:
		t.Name, t.rest = g.name, rest
	default:
		t, err = l.c.targetAtSource(ctx, who, r.path)
	}
	if err != nil || t.Dataset != g.name.Dataset {
		return target{}, fault.NotFound.Errorf("this mount serves only %s", text.Printable(g.origin))
	}
	mounted := g.target()
	mounted.rest, mounted.atSource, mounted.fingerprint = t.rest, t.atSource, r.fingerprint
	return mounted, nil
}

// Single implements fusefs.Namespace.
func (l *singleLayout) Single() fusefs.Version { return l.generation().served }

// Version implements fusefs.Namespace.
func (l *singleLayout) Version(id uint32) fusefs.Version { return l.c.served(id) }

// The rest of fusefs.Namespace is about directories above the versions, of which there are none.

var errNoDatasets = fault.NotFound.Errorf("a mount of one source has no datasets")

func (l *singleLayout) Gate(string) fusefs.Gate { return l.generation().guard }

func (l *singleLayout) Datasets(context.Context, fusefs.Caller) ([]string, error) {
	return nil, errNoDatasets
}

func (l *singleLayout) Dataset(context.Context, fusefs.Caller, string) (bool, error) {
	return false, errNoDatasets
}

func (l *singleLayout) Names(context.Context, fusefs.Caller, string) ([]fusefs.Name, error) {
	return nil, errNoDatasets
}

func (l *singleLayout) Find(context.Context, fusefs.Caller, string, string) (fusefs.Name, error) {
	return fusefs.Name{}, errNoDatasets
}
