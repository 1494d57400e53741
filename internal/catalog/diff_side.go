package catalog

import (
	"context"
	"errors"
	"strings"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

// diffSide is one of the two versions of a diff. It must be released.
type diffSide struct {
	listed *choice
	// staged, if not nil, is an open generation that is behind its source, which listed then shows.
	// Listing it would drop its copy of each changed file, so it is read as it is.
	staged *choice
}

func (s diffSide) release() {
	s.listed.release()
	if s.staged != nil {
		s.staged.release()
	}
}

// sideOfDiff takes a path on the NAS for the source as it is now, a path in the mount for
// what that serves, and any other reference for what is staged under it.
func (c *Catalog) sideOfDiff(ctx context.Context, who source.Identity, ref text.Raw) (side diffSide, err error) {
	t, err := c.resolve(ctx, who, ref)
	if err != nil {
		return side, err
	}
	t = c.asMounted(t)
	if g := c.local(t); g != nil && t.inMount && t.fingerprint == "" {
		if t.kind() == lifecycle.Present {
			g = c.newestStaged(g)
		}
		t.Name, t.asServed = g.name, true
	}
	if t.atSource && t.fingerprint == "" {
		side.listed, err = c.inspect(ctx, who, t, lifecycle.Fresh)
		return side, err
	}
	if g := c.local(t); g != nil && t.fingerprint == "" && g.listingMayDropData() {
		return c.sideAsStaged(ctx, who, t)
	}
	side.listed, err = c.inspect(ctx, who, t, lifecycle.AsStaged)
	outlivesItsSource := is[*LeasedError](err) || errors.Is(err, stager.ErrProtected)
	if outlivesItsSource && t.fingerprint == "" {
		return c.sideKeptByLease(ctx, who, t, err)
	}
	return side, err
}

// sideKeptByLease is for a leased generation that cannot be listed, since its directory has been replaced. It returns refusal for any other.
func (c *Catalog) sideKeptByLease(ctx context.Context, who source.Identity, t target, refusal error) (diffSide, error) {
	g := c.holdLocal(t)
	if g == nil {
		return diffSide{}, refusal
	}
	staged := &choice{target: t, gen: g}
	now, err := c.inspect(ctx, who, t, lifecycle.Fresh)
	if err != nil {
		staged.release()
		return diffSide{}, err
	}
	side := diffSide{listed: now, staged: staged}
	if g.fetcher.IsArchive() || now.gen.fetcher.Real != g.fetcher.Real {
		side.release()
		return diffSide{}, refusal
	}
	return side, nil
}

func (g *generation) listingMayDropData() bool {
	return !g.frozen() && !g.fetcher.IsArchive() && !g.data.Protected() && !g.empty()
}

func (c *Catalog) sideAsStaged(ctx context.Context, who source.Identity, t target) (diffSide, error) {
	staged, err := c.choose(ctx, wish{who: who, purpose: lifecycle.Inspect}, t)
	if err != nil {
		return diffSide{}, err
	}
	// A directory that was replaced at its path still means what was staged of it. A link means its new target.
	if old := staged.base; old != nil && old.fetcher.Real == staged.gen.fetcher.Real {
		staged.gen.release()
		staged = &choice{target: staged.target, gen: old}
	}
	now, err := c.inspect(ctx, who, t, lifecycle.Fresh)
	if err != nil {
		staged.release()
		return diffSide{}, err
	}
	if now.gen == staged.gen {
		staged.release()
		return diffSide{listed: now}, nil
	}
	if now.gen.fetcher.Real != staged.gen.fetcher.Real { // a link has a new target, which says nothing of the old one
		now.release()
		if err := staged.list(ctx, who, false); err != nil {
			staged.release()
			return diffSide{}, err
		}
		return diffSide{listed: staged}, nil
	}
	return diffSide{listed: now, staged: staged}, nil
}

// top returns the directory that the side's reference names, if who may read all of the version.
func (s diffSide) top(ctx context.Context, who source.Identity) (diffNode, error) {
	g := s.listed.gen
	if err := g.guard.RequireAll(ctx, who, true); err != nil {
		return diffNode{}, err
	}
	top, known, err := s.listed.findRest(ctx, who)
	if err == nil && (!known || !top.IsDir()) {
		err = fault.Usage.Errorf("%s is no directory of %s; diff compares versions, or directories in them", text.Printable(s.listed.rest), g)
	}
	if err != nil || s.staged == nil {
		return diffNode{Node: top, gen: g}, err
	}
	if err := s.staged.gen.guard.RequireAll(ctx, who, true); err != nil {
		return diffNode{}, err
	}
	where, err := g.fetcher.Where(top.Serial)
	if err != nil {
		return diffNode{}, err
	}
	return s.stagedAt(where.Rel)
}

func (s diffSide) stagedAt(path string) (diffNode, error) {
	stagedRoot, stagedErr := s.staged.gen.data.Node(cache.Root)
	root, err := s.listed.gen.data.Node(cache.Root)
	n := diffNode{Node: stagedRoot, gen: s.staged.gen, behind: true, now: &diffNode{Node: root, gen: s.listed.gen}}
	err = errors.Join(stagedErr, err)
	for name := range strings.SplitSeq(path, "/") {
		if err == nil && name != "" {
			n, err = n.lookup(name)
		}
	}
	if errors.Is(err, cache.ErrAbsent) || err == nil && !n.IsDir() {
		err = fault.NotFound.Errorf("%s was staged without the directory %s; diff the whole version", s.staged.gen, text.Printable(path))
	}
	return n, err
}

// diffNode is a file or a directory of one side. In a generation that is behind
// its source, what was never local is taken from the source, as a reader would get it.
type diffNode struct {
	cache.Node
	gen    *generation
	behind bool
	now    *diffNode // for a directory that is behind, the same one at the source, or nil
	torn   bool      // only part of the file is local, and the source no longer has the rest
}

func (dir diffNode) takesNamesFromSource() bool { return dir.now != nil && !dir.Listed }

func (dir diffNode) lookup(name string) (diffNode, error) {
	n, err := dir.gen.data.Lookup(dir.Serial, name)
	if errors.Is(err, cache.ErrAbsent) && dir.takesNamesFromSource() {
		return dir.now.lookup(name)
	}
	if err != nil {
		return diffNode{}, err
	}
	return dir.child(name, n)
}

func (dir diffNode) each(visit func(name string, n diffNode) error) error {
	err := dir.gen.data.Each(dir.Serial, func(e *cache.Entry) error {
		n, err := dir.child(e.Name, e.Node)
		if err != nil {
			return err
		}
		return visit(e.Name, n)
	})
	if err != nil || !dir.takesNamesFromSource() {
		return err
	}
	return dir.now.each(func(name string, n diffNode) error {
		if _, err := dir.gen.data.Lookup(dir.Serial, name); !errors.Is(err, cache.ErrAbsent) {
			return err
		}
		return visit(name, n)
	})
}

func (dir diffNode) child(name string, indexed cache.Node) (diffNode, error) {
	n := diffNode{Node: indexed, gen: dir.gen, behind: dir.behind}
	if !dir.behind {
		return n, nil
	}
	now, err := diffNode{}, cache.ErrAbsent
	if dir.now != nil {
		now, err = dir.now.lookup(name)
	}
	atSource := err == nil
	switch {
	case !atSource && !errors.Is(err, cache.ErrAbsent):
		return n, err
	case atSource && n.Stale:
		return now, nil
	case atSource && n.IsDir() && now.IsDir():
		n.now = &now
	}
	if !n.IsFile() || n.Size == 0 {
		return n, nil
	}
	local, err := n.gen.data.LocalBytesOf(&n.Node)
	if atSource && (local == 0 || local < n.Size && n.Same(&now.Attr)) {
		return now, err
	}
	n.torn = local < n.Size
	return n, err
}
