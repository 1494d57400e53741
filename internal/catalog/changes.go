package catalog

import (
	"encoding/json"
	"errors"
	"slices"
	"time"

	"stagefs/internal/lifecycle"
	"stagefs/internal/present"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

// This file applies the table's changes to the cache, the records and the kernel.

// mirror brings all that follows from the table's entry for g up to date. The caller holds Catalog.mu.
func (g *generation) mirror() {
	table := g.c.table
	state, protected := table.State(g.id), table.Protected(g.id)
	g.current.Store(state == lifecycle.Current)
	g.awaitsReader.Store(!protected && table.IsLeased(g.id))
	// An archive cannot change, and until it has been read a later member must be able to replace an earlier.
	g.data.Protect(protected && !g.fetcher.IsArchive())
	g.data.SetSpread(protected && g.holdsLeasedShareLocked())
	g.data.SetSheds(g.rec.Sheds, g.shedsBeforeLeaseLocked())
	switch {
	case state == lifecycle.Current && g.rec.Pending:
		g.rec.Pending = false
		g.unsaved.Store(true)
	case state == lifecycle.Retired && !g.rec.Retired:
		g.rec.Retired = true
		g.rec.Wanted, g.rec.Requests = false, nil
		g.unsaved.Store(true)
		g.callOff(lifecycle.ErrOvertaken)
	}
}

// hold keeps a generation from eviction and removal until release, and reports false if it is too late.
func (g *generation) hold() bool {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	return g.holdLocked()
}

func (g *generation) holdLocked() bool {
	return g.c.table.State(g.id) != lifecycle.Retired && g.c.table.BeginWork(g.id)
}

func (g *generation) release() {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	g.c.table.EndWork(g.id)
}

func (g *generation) state() lifecycle.State {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	return g.c.table.State(g.id)
}

// create starts a generation of a place, and returns it held. Unless it is to be a candidate, it gets its
// name at once. Unversioned data without a name is called after its generation. The caller holds creating.
func (c *Catalog) create(p source.Place, candidate bool) (*generation, error) {
	now := c.now()
	rec := record{
		Format: recordFormat, Dataset: text.Raw(p.Dataset), Version: text.Raw(p.Version), Pending: candidate,
		Source: text.Raw(p.Source.Settings().Path), Kind: p.Source.Kind, Path: text.Raw(p.Path), Real: text.Raw(p.Real), File: text.Raw(p.File),
		Root: p.Attr.Append(nil), Shared: c.shared, Nested: p.Source.Settings().ExpandNested,
		LastUsed: now, Scrubbed: now, StagedBy: source.Self(),
	}
	rec.setParts(p.Parts)
	root := p.Attr
	if root.IsFile() {
		rec.AllNested, rec.ZipEncoding = rec.Nested, p.Source.Settings().ZipEncodingOf(p.Path, p.Real)
		root = stager.ArchiveRoot(root)
	}
	data, err := c.store.CreateLight(root, func(_ uint32, sequence uint64) ([]byte, error) {
		rec.Sequence = sequence
		if p.Version == "" {
			rec.Version = text.Raw(generationName(sequence))
		}
		return json.Marshal(&rec)
	})
	if err != nil {
		return nil, err
	}
	c.disposable.Add(1)
	g := c.register(data, rec, p.Attr, p.Parts, lifecycle.Candidate)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !candidate {
		err = c.table.Bind(g.id)
	}
	if err == nil && !g.holdLocked() {
		err = lifecycle.ErrOvertaken
	}
	if err != nil {
		_ = c.table.Retire(lifecycle.Unused, g.id) // nothing can hold it yet
	}
	g.mirror()
	return g, err
}

// ensure returns, held, the generation that a target means, and starts one at p if there is none.
func (c *Catalog) ensure(t target, p source.Place) (*generation, error) {
	c.creating.Lock()
	defer c.creating.Unlock()
	if g := c.holdLocal(t); g != nil {
		return g, nil
	}
	return c.create(p, false)
}

// holdLocal returns, held, the generation that a target means, or nil. It first clears away one that is lost.
func (c *Catalog) holdLocal(t target) *generation {
	c.mu.Lock()
	defer c.mu.Unlock()
	if g := c.currentLocked(t.Name); g != nil && g.data.Lost() {
		_ = c.retireLocked(lifecycle.Lost, g) // which nothing refuses
	}
	if g := c.localLocked(t); g != nil && g.holdLocked() {
		return g
	}
	return nil
}

// local returns the generation that a target means now, or nil.
func (c *Catalog) local(t target) *generation {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.localLocked(t)
}

// localLocked takes, for the present state of unversioned data, the generation with the fingerprint or else the newest.
func (c *Catalog) localLocked(t target) *generation {
	if t.Version != "" {
		if g := c.currentLocked(t.Name); g != nil && !g.data.Lost() {
			return g
		}
		return nil
	}
	versions := named(c.generationsOfLocked(t.Dataset))
	for _, g := range slices.Backward(versions) {
		if t.fingerprint != "" && g.frozen() && g.data.Summary().Fingerprint() == t.fingerprint {
			return g
		}
	}
	if len(versions) == 0 {
		return nil
	}
	return versions[len(versions)-1]
}

// retire takes their names from all of the generations, or from none. The next sweep
// tells the kernel, and removes each once that has let go of it.
func (c *Catalog) retire(cause lifecycle.Cause, list ...*generation) error {
	c.mu.Lock()
	err := c.retireLocked(cause, list...)
	c.mu.Unlock()
	for _, g := range list {
		g.saveIfChanged(time.Hour)
	}
	return err
}

func (c *Catalog) retireLocked(cause lifecycle.Cause, list ...*generation) error {
	if err := c.table.Retire(cause, idsOf(list)...); err != nil {
		return err
	}
	for _, g := range list {
		g.mirror()
	}
	return nil
}

func idsOf(list []*generation) []uint32 {
	ids := make([]uint32, len(list))
	for i, g := range list {
		ids[i] = g.id
	}
	return ids
}

// retireIfReplaced takes the path from an unfinished generation whose source is gone, so that the
// next lookup finds what is there now. It reports whether it did: a lease on staged data forbids it.
func (g *generation) retireIfReplaced(err error) bool {
	if !errors.Is(err, source.ErrReplaced) || g.frozen() {
		return false
	}
	cause := lifecycle.Replaced
	showedNothing := g.empty() || g.fetcher.IsArchive() && !g.rootListed()
	if showedNothing && g.source.Kind != source.Single {
		cause = lifecycle.Lost // its leases go to the next generation
	}
	return g.c.retire(cause, g) == nil
}

// remove drops a retired generation, unless the kernel or some work still needs it.
func (c *Catalog) remove(g *generation) {
	// A lost one answers nothing more, but its image would stay at the path until it is withdrawn.
	stillServes := !g.data.Lost() || g.view.Mode() == present.Image
	if g.view.Known() && stillServes {
		return
	}
	c.rememberNames(g)
	sharedFiles := !g.onlyListed()
	// Until its files are gone and the others counted again, a plan would see room that is taken and has no holder.
	if sharedFiles && !g.data.Evicted() {
		c.evicting.Lock()
		defer c.evicting.Unlock()
	}
	c.mu.Lock()
	removed := c.table.Remove(g.id)
	if removed {
		c.byID.Delete(g.id)
		sameName := func(other *generation) bool { return other.name == g.name }
		if !slices.ContainsFunc(c.generationsOfLocked(g.name.Dataset), sameName) {
			delete(c.tallies, g.name)
			c.departed[g.source] = c.departed[g.source].Plus(g.tally.counters())
		}
	}
	c.mu.Unlock()
	if !removed {
		return
	}
	if g.hasData() {
		c.logEviction("removed", g, g.data.Freeable(), evictionCause{why: g.whyRemoved()})
	}
	g.view.NoteUnrepaired()
	g.view.Remove()
	g.fetcher.Release()
	c.drop(g.data)
	if sharedFiles {
		c.recount(g.name.Dataset)
	}
}
