package catalog

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"stagefs/cache"
	"stagefs/internal/api"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

// These bound the answer to Diff.
const (
	maxDifferences = 2_000_000
	maxDiffBytes   = 256 << 20
)

// differ compares two generations.
type differ struct {
	ctx   context.Context
	who   source.Identity
	a, b  *generation
	group *errgroup.Group

	mu        sync.Mutex
	pathBytes int
	api.Diff
}

// Diff lists the files that two versions do not have in common. It goes by
// content, and reads those files from the source that nothing else can tell apart.
func (c *Catalog) Diff(ctx context.Context, caller Caller, req api.DiffRequest) (api.Diff, error) {
	who, err := c.actor(ctx, caller, req.Actor)
	if err != nil {
		return api.Diff{}, err
	}
	var tops [2]diffNode
	for i, ref := range []text.Raw{req.A, req.B} {
		side, err := c.sideOfDiff(ctx, who, ref)
		if err != nil {
			return api.Diff{}, err
		}
		defer side.release()
		if tops[i], err = side.top(ctx, who); err != nil {
			return api.Diff{}, err
		}
	}
	d := &differ{who: who, a: tops[0].gen, b: tops[1].gen, Diff: api.Diff{Added: []text.Raw{}, Removed: []text.Raw{}, Changed: []text.Raw{}}}
	d.group, d.ctx = errgroup.WithContext(ctx)
	d.group.SetLimit(32)
	err = d.dirs("", tops[0], tops[1])
	if failed := d.group.Wait(); failed != nil {
		err = failed
	}
	for _, list := range [][]text.Raw{d.Added, d.Removed, d.Changed} {
		slices.Sort(list)
	}
	return d.Diff, err
}

func (d *differ) note(list *[]text.Raw, path string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	*list = append(*list, text.Raw(path))
	if len(d.Added)+len(d.Removed)+len(d.Changed) > maxDifferences {
		return limitErrorf("%s and %s differ in more than %d files, the most that diff lists", d.a, d.b, maxDifferences)
	}
	d.pathBytes += len(path)
	if d.pathBytes > maxDiffBytes {
		return limitErrorf("the paths in which %s and %s differ take more than %s, the most that diff lists; compare a directory at a time", d.a, d.b, units.Size(maxDiffBytes))
	}
	return d.ctx.Err()
}

// all notes a file, or every file below a directory.
func (d *differ) all(list *[]text.Raw, path string, n diffNode) error {
	if !n.IsDir() {
		return d.note(list, path)
	}
	return n.each(func(name string, child diffNode) error { return d.all(list, manifest.Join(path, name), child) })
}

func (d *differ) dirs(dir string, inA, inB diffNode) error {
	err := inA.each(func(name string, a diffNode) error {
		path := manifest.Join(dir, name)
		b, err := inB.lookup(name)
		switch {
		case errors.Is(err, cache.ErrAbsent):
			return d.all(&d.Removed, path, a)
		case err != nil:
			return err
		case a.IsDir() && b.IsDir():
			return d.dirs(path, a, b)
		case a.IsDir() || b.IsDir():
			return errors.Join(d.all(&d.Removed, path, a), d.all(&d.Added, path, b))
		case a.Type() != b.Type() || a.Target != b.Target || a.IsFile() && a.Size != b.Size:
			return d.note(&d.Changed, path)
		case a.IsFile():
			d.group.Go(func() error {
				same, err := d.sameContent(&a, &b)
				if err == nil && !same {
					return d.note(&d.Changed, path)
				}
				return err
			})
		}
		return d.ctx.Err()
	})
	if err != nil {
		return err
	}
	return inB.each(func(name string, b diffNode) error {
		if _, err := inA.lookup(name); !errors.Is(err, cache.ErrAbsent) {
			return err
		}
		return d.all(&d.Added, manifest.Join(dir, name), b)
	})
}

func (d *differ) sameContent(a, b *diffNode) (bool, error) {
	if a.Same(&b.Attr) && !d.a.fetcher.IsArchive() && !d.b.fetcher.IsArchive() {
		return true, nil
	}
	if a.torn || b.torn {
		return false, nil
	}
	for i := range manifest.Pieces(a.Size) {
		p, err := d.sum(a.gen, &a.Node, i)
		if err != nil {
			return false, err
		}
		if q, err := d.sum(b.gen, &b.Node, i); err != nil || !bytes.Equal(p, q) {
			return false, err
		}
	}
	return true, nil
}

func (d *differ) sum(g *generation, n *cache.Node, i int64) ([]byte, error) {
	p, known, err := g.data.Piece(n, i)
	if err == nil && !known {
		data := make([]byte, manifest.PieceLen(n.Size, i))
		err = g.fetcher.Read(d.ctx, d.who, n, i, data, 0)
		p = manifest.Describe(data)
	}
	return p.Sum[:], err
}
