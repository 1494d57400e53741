package catalog

import (
	"context"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// This file finds out, for `run --in-place`, whether a copy may still cover its path at the source.

// checkCovers refuses at the start what `run --in-place --writable` would refuse after staging.
func (q *request) checkCovers(ctx context.Context, it *item) error {
	mustCover := q.InPlace && q.Writable
	if mustCover && (it.relinked || it.gen.isRelinked(ctx, q.wish.who)) {
		return fault.Differs.Errorf("--in-place --writable: %s leads to another directory by now than %s was staged from: "+
			"name the version itself, or leave out --in-place", text.Printable(it.gen.origin), it.gen)
	}
	return nil
}

// isRelinked reports whether the source says that the generation's path there leads to another directory or file by now.
func (g *generation) isRelinked(ctx context.Context, who source.Identity) bool {
	staged, err := g.realPath()
	if err != nil { // a single file that has not been looked up yet
		return false
	}
	now, err := ask(ctx, g.c, func(ctx context.Context) (string, error) { return g.source.Canonical(ctx, who, g.origin) })
	return err == nil && now != staged
}

// realPath returns, without links, the path of the directory or single file that the generation was made from.
func (g *generation) realPath() (string, error) {
	if g.fetcher.File == "" {
		return g.fetcher.Real, nil
	}
	n, err := g.data.Lookup(cache.Root, g.fetcher.File)
	if err != nil {
		return "", err
	}
	where, err := g.fetcher.Where(n.Serial)
	return where.Real, err
}
