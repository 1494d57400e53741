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
	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// maxDifferences bounds the answer to Diff.
const maxDifferences = 2_000_000

// differ compares two generations.
type differ struct {
	ctx   context.Context
	who   source.Identity
	a, b  *generation
	group *errgroup.Group

	mu sync.Mutex
	api.Diff
}

// Diff lists the files that two versions do not have in common. It goes by
// content, and reads those files from the source that nothing else can tell apart.
func (c *Catalog) Diff(ctx context.Context, caller Caller, req api.DiffRequest) (api.Diff, error) {
	who, err := c.actor(ctx, caller, req.Actor)
	if err != nil {
		return api.Diff{}, err
	}
	var sides [2]*generation
	var tops [2]uint64
	for i, ref := range []text.Raw{req.A, req.B} {
		ch, err := c.sideOfDiff(ctx, who, ref)
		if err != nil {
			return api.Diff{}, err
		}
		defer ch.release()
		if err := ch.gen.guard.RequireAll(ctx, who, true); err != nil {
			return api.Diff{}, err
		}
		top, known, err := ch.findRest(ctx, who)
		if err == nil && (!known || !top.IsDir()) {
			err = fault.Usage.Errorf("%s is no directory of %s; diff compares versions, or directories in them", text.Printable(ch.rest), ch.gen)
		}
		if err != nil {
			return api.Diff{}, err
		}
		sides[i], tops[i] = ch.gen, top.Serial
	}
	d := &differ{who: who, a: sides[0], b: sides[1], Diff: api.Diff{Added: []text.Raw{}, Removed: []text.Raw{}, Changed: []text.Raw{}}}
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

// sideOfDiff takes a path on the NAS for the source as it is now, a path in the mount for
// what that serves, and any other reference for what a stage would give.
func (c *Catalog) sideOfDiff(ctx context.Context, who source.Identity, ref text.Raw) (*choice, error) {
	t, err := c.resolve(ctx, who, ref)
	if err != nil {
		return nil, err
	}
	if g := c.local(t); g != nil && t.inMount && t.fingerprint == "" {
		if t.kind() == lifecycle.Present {
			g = c.newestStaged(g)
		}
		t.Name, t.asServed = g.name, true
	}
	if t.atSource && t.fingerprint == "" {
		return c.inspect(ctx, who, t, lifecycle.Fresh)
	}
	return c.inspect(ctx, who, t, lifecycle.AsStaged)
}

func (d *differ) note(list *[]text.Raw, path string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	*list = append(*list, text.Raw(path))
	if len(d.Added)+len(d.Removed)+len(d.Changed) > maxDifferences {
		return limitErrorf("%s and %s differ in more than %d files, the most that diff lists", d.a, d.b, maxDifferences)
	}
	return d.ctx.Err()
}

// all notes a file, or every file below a directory.
func (d *differ) all(list *[]text.Raw, g *generation, path string, n *cache.Node) error {
	if !n.IsDir() {
		return d.note(list, path)
	}
	return g.data.Each(n.Serial, func(e *cache.Entry) error { return d.all(list, g, manifest.Join(path, e.Name), &e.Node) })
}

func (d *differ) dirs(dir string, inA, inB uint64) error {
	err := d.a.data.Each(inA, func(e *cache.Entry) error {
		path, a := manifest.Join(dir, e.Name), e.Node
		b, err := d.b.data.Lookup(inB, e.Name)
		switch {
		case errors.Is(err, cache.ErrAbsent):
			return d.all(&d.Removed, d.a, path, &a)
		case err != nil:
			return err
		case a.IsDir() && b.IsDir():
			return d.dirs(path, a.Serial, b.Serial)
		case a.IsDir() || b.IsDir():
			return errors.Join(d.all(&d.Removed, d.a, path, &a), d.all(&d.Added, d.b, path, &b))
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
	return d.b.data.Each(inB, func(e *cache.Entry) error {
		if _, err := d.a.data.Lookup(inA, e.Name); !errors.Is(err, cache.ErrAbsent) {
			return err
		}
		return d.all(&d.Added, d.b, manifest.Join(dir, e.Name), &e.Node)
	})
}

func (d *differ) sameContent(a, b *cache.Node) (bool, error) {
	if a.Same(&b.Attr) && !d.a.fetcher.IsArchive() && !d.b.fetcher.IsArchive() {
		return true, nil
	}
	for i := range manifest.Pieces(a.Size) {
		p, err := d.sum(d.a, a, i)
		if err != nil {
			return false, err
		}
		if q, err := d.sum(d.b, b, i); err != nil || !bytes.Equal(p, q) {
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
