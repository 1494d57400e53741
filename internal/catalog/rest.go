package catalog

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"
	"syscall"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// findRest returns the node that a path into a version names, or an error if there is none. known is false where only the
// mount can say: behind a link that leaves the version, in a directory that may be closed to who, or in an archive not yet read.
func (ch *choice) findRest(ctx context.Context, who source.Identity) (n cache.Node, known bool, err error) {
	const maxLinks = 40
	g, rest := ch.gen, ch.rest
	if g.fetcher.IsArchive() && !g.rootListed() {
		return n, false, nil
	}
	for range maxLinks + 1 {
		var dir string
		n, dir, rest, err = g.descend(ctx, who, rest)
		switch {
		case errors.Is(err, cache.ErrAbsent):
			return n, false, missingPath(path.Join(g.origin, ch.rest), g.String())
		case err != nil: // it shows as the version is staged
			return n, false, nil
		case n.Type() != syscall.S_IFLNK || n.Leaves:
			return n, rest == "", nil
		}
		rest = manifest.ThroughLink(dir, n.Target, rest)
	}
	return n, false, fault.NotFound.Errorf("%s is a loop of links; check the path", text.Printable(path.Join(g.origin, ch.rest)))
}

// descend follows a path from the root until it ends, or comes to a link or to a directory
// that may be closed to who. It returns that node, the path of its directory, and what is left.
func (g *generation) descend(ctx context.Context, who source.Identity, rest string) (n cache.Node, dir, left string, err error) {
	n, err = g.data.Node(cache.Root)
	at := ""
	for err == nil && rest != "" && rest != "." && n.Type() != syscall.S_IFLNK && g.guard.MayEnter(who, &n) {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		dir, at = at, path.Join(at, name)
		switch {
		case !n.IsDir() || name == ".." && n.Serial == cache.Root:
			err = cache.ErrAbsent
		case name == "..":
			n, err = g.data.Node(n.Parent)
		case g.frozen() || g.fetcher.IsArchive():
			n, err = g.data.Lookup(n.Serial, name)
		default:
			n, err = g.fetcher.Lookup(ctx, who, n.Serial, name)
		}
	}
	if rest == "." {
		rest = ""
	}
	return n, dir, rest, err
}

func missingPath(path, version string) error {
	return fault.NotFound.Errorf("%s is not in %s; check the path", text.Printable(path), version)
}

// resolveChecked is resolve for a command that acts on all of a version. It refuses a path into
// one that neither the node nor the source has, so that a mistyped v3/vla does not evict v3.
func (c *Catalog) resolveChecked(ctx context.Context, who source.Identity, ref text.Raw) (target, error) {
	t, err := c.resolve(ctx, who, ref)
	if err != nil || t.rest == "" {
		return t, err
	}
	local := c.versionsMeant(c.asMounted(t))
	if slices.ContainsFunc(local, func(g *generation) bool { return g.hasIndexed(t.rest) }) {
		return t, nil
	}
	brief, cancel := context.WithTimeout(ctx, fallbackAfter(t.src))
	defer cancel()
	found, missing := t.findRestAtSource(brief, who)
	if found {
		return t, nil
	}
	for _, g := range slices.Backward(local) {
		hasAllNames := g.frozen() || g.fetcher.IsArchive()
		if hasAllNames && g.guard.Admit(ctx, who) == nil && g.hold() {
			ch := &choice{target: t, gen: g}
			_, _, err := ch.findRest(ctx, who)
			ch.release()
			return t, err
		}
	}
	return t, missing
}

// hasIndexed reports whether a path is in the index. It follows no link, and does not ask the source.
func (g *generation) hasIndexed(rest string) bool {
	if !g.hold() {
		return false
	}
	defer g.release()
	n, err := g.data.Node(cache.Root)
	for name := range strings.SplitSeq(rest, "/") {
		if err != nil || !n.IsDir() {
			return false
		}
		n, err = g.data.Lookup(n.Serial, name)
	}
	return err == nil
}

// findRestAtSource returns an error only if the source says that it lacks the path. An outage or an archive says neither.
func (t *target) findRestAtSource(ctx context.Context, who source.Identity) (found bool, missing error) {
	p, err := t.locate(ctx, who)
	switch {
	case err != nil || !p.Attr.IsDir():
		return false, nil
	case p.File == t.rest:
		return true, nil
	case p.File == "":
		_, err := t.src.Canonical(ctx, who, path.Join(p.Real, t.rest))
		if fault.Of(err) != fault.NotFound {
			return err == nil, nil
		}
	}
	return false, missingPath(path.Join(p.Path, t.rest), refOf(t.Name))
}
