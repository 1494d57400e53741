package catalog

import (
	"cmp"
	"context"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"stagefs/fusefs"
	"stagefs/internal/delay"
	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
)

// datasetLayout is the daemon's mount: MOUNT/DATASET/VERSION.
type datasetLayout struct {
	c *Catalog

	mu    sync.Mutex // held across nothing else
	gates map[string]*datasetGate
}

func (l *datasetLayout) open(context.Context) error { return nil }
func (l *datasetLayout) checkRefresh() error        { return nil }
func (l *datasetLayout) filled(*generation)         {}

func (l *datasetLayout) start() {
	l.c.spawn(l.c.ruleLoop)
	l.c.spawn(l.gateLoop)
}

// staged has the kernel read the link "current" again if it may still have the answer of a moment ago.
func (l *datasetLayout) staged(g *generation) {
	last := l.c.lastLatest(path.Join(g.name.Dataset, currentLink))
	if last.version != g.name.Version && l.c.since(last.at) < latestFor {
		_ = l.c.presenter.ForgetLink(g.name.Dataset, currentLink) // or else it lapses within a second
	}
}

func (l *datasetLayout) stateOf(rec *record) lifecycle.State {
	if rec.Kind == source.Single {
		return lifecycle.Dormant
	}
	return lifecycle.Current
}

func (l *datasetLayout) pathOf(n source.Name) string {
	return filepath.Join(l.c.cfg().Mount, n.Dataset, cmp.Or(n.Version, currentLink))
}

// replace stages a lost generation's version again, if that was done or under way.
func (l *datasetLayout) replace(lost *generation) {
	c := l.c
	c.mu.Lock()
	rec := lost.rec
	// A request in progress starts over by itself.
	inherited := slices.DeleteFunc(slices.Clone(rec.Requests), func(e requestEntry) bool { return c.carriers.hasClient(e.Request) })
	c.mu.Unlock()
	wasStaged := rec.Wanted || lost.frozen()
	if c.retire(lifecycle.Lost, lost) != nil || rec.Pending || !wasStaged && len(inherited) == 0 {
		return
	}
	c.countInTransit(inherited, 1)
	c.spawn(func(ctx context.Context) {
		defer c.countInTransit(inherited, -1)
		ch, err := c.chooseOnceUp(ctx, wish{who: rec.StagedBy, purpose: lifecycle.Inspect}, lost.target())
		if err != nil {
			return
		}
		defer ch.release()
		for _, e := range inherited {
			ch.gen.edit(func(rec *record) { rec.addRequest(e) })
		}
		ch.gen.flush()
		if wasStaged {
			c.fillLater(ch.gen, c.lastOrder(&rec))
		}
	})
}

// chooseOnceUp is choose, repeated for as long as the source is down.
func (c *Catalog) chooseOnceUp(ctx context.Context, w wish, t target) (*choice, error) {
	for {
		ch, err := c.choose(ctx, w, t)
		if !unavailable(err) || !delay.Sleep(ctx, time.Second) {
			return ch, err
		}
	}
}

// Version implements fusefs.Namespace.
func (l *datasetLayout) Version(id uint32) fusefs.Version { return l.c.served(id) }

func (c *Catalog) served(id uint32) fusefs.Version {
	if g := c.generation(id); g != nil {
		return g.served
	}
	return nil
}

// Single implements fusefs.Namespace.
func (l *datasetLayout) Single() fusefs.Version { return nil }

// Datasets implements fusefs.Namespace.
func (l *datasetLayout) Datasets(ctx context.Context, caller fusefs.Caller) ([]string, error) {
	return l.c.datasets(ctx, l.c.authority.Identity(caller))
}

// errHidden spares the source, and a reader while it is down, the names that tools look for in every parent directory.
var errHidden = fault.NotFound.Errorf("a name that starts with a dot")

// Dataset implements fusefs.Namespace.
func (l *datasetLayout) Dataset(ctx context.Context, caller fusefs.Caller, name string) (held bool, err error) {
	c := l.c
	if len(c.versionsOf(name)) > 0 {
		return true, nil
	}
	if strings.HasPrefix(name, ".") {
		return false, errHidden
	}
	who := c.authority.Identity(caller)
	return askForReader(ctx, c, func(ctx context.Context) (bool, error) {
		_, _, err := c.sourceOf(ctx, who, name)
		return false, err
	})
}

// Names implements fusefs.Namespace.
func (l *datasetLayout) Names(ctx context.Context, caller fusefs.Caller, dataset string) (names []fusefs.Name, err error) {
	c, who := l.c, l.c.authority.Identity(caller)
	offers, failures := c.offers(ctx, who, dataset)
	local, err := c.visible(ctx, who, dataset, offers)
	if err := cmp.Or(incomplete(failures), err, ctx.Err()); err != nil {
		return nil, err
	}
	for _, g := range local {
		offers = append(offers, g.target())
	}
	for _, t := range offers {
		link := source.Latest
		if !t.src.Versioned() {
			link = currentLink
		}
		names = append(names, fusefs.Name{Name: link, Link: link})
		if t.Version == "" {
			continue
		}
		name := fusefs.Name{Name: t.Version}
		if g := c.current(t.Name); g != nil {
			name.Version = g.served
		}
		names = append(names, name)
	}
	// A directory that is called latest comes before the link of that name, and so is the one that stays.
	slices.SortFunc(names, func(a, b fusefs.Name) int {
		return cmp.Or(source.CompareVersions(a.Name, b.Name), strings.Compare(a.Link, b.Link))
	})
	return slices.CompactFunc(names, func(a, b fusefs.Name) bool { return a.Name == b.Name }), nil
}

// Find implements fusefs.Namespace. It starts a generation for a version that has none.
func (l *datasetLayout) Find(ctx context.Context, caller fusefs.Caller, dataset, name string) (fusefs.Name, error) {
	c, wanted := l.c, source.Name{Dataset: dataset, Version: name}
	if g := c.current(wanted); g != nil {
		return fusefs.Name{Version: g.served}, nil
	}
	if strings.HasPrefix(name, ".") {
		return fusefs.Name{}, errHidden
	}
	latest := c.lastLatest(dataset)
	if name == source.Latest && c.since(latest.at) < latestFor && latest.version != source.Latest {
		return fusefs.Name{Link: latest.version}, nil
	}
	who := c.authority.Identity(caller)
	return askForReader(ctx, c, func(ctx context.Context) (fusefs.Name, error) {
		t, err := l.resolve(ctx, who, reference{Name: wanted})
		if err != nil || t.Version != name && t.Version != "" {
			return fusefs.Name{Link: t.Version}, err
		}
		g, err := c.lookAt(ctx, who, t)
		switch {
		case err != nil:
			return fusefs.Name{}, err
		case t.Version != "":
			return fusefs.Name{Version: g.served}, nil
		}
		link := c.newestStaged(g).name.Version
		c.setLatest(path.Join(dataset, currentLink), link)
		return fusefs.Name{Link: link}, nil
	})
}

// lookAt returns the generation that a target means, starting one if there is none. That costs no sync, and the sweeps take it back.
func (c *Catalog) lookAt(ctx context.Context, who source.Identity, t target) (*generation, error) {
	if g := c.local(t); g != nil {
		return g, nil
	}
	place, err := t.locate(ctx, who)
	if err != nil {
		return nil, err
	}
	if t.Version == "" {
		place.Version = c.nameForLooking(t.Dataset)
	}
	// A lookup holds a lock that the sweep needs, so it cannot wait for that. It can give it time.
	if c.disposable.Load() > 2*maxLookedAt {
		delay.Sleep(ctx, 20*time.Millisecond)
	}
	g, err := c.ensure(t, place)
	if err == nil {
		g.release()
	}
	return g, err
}

// newestStaged returns the generation that the link "current" leads to: a newer one takes it once it has been staged.
func (c *Catalog) newestStaged(newest *generation) *generation {
	for _, g := range slices.Backward(c.versionsOf(newest.name.Dataset)) {
		if g.frozen() || g.fetcher.Listed() && !g.staging() {
			return g
		}
	}
	return newest
}
