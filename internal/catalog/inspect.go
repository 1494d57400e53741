package catalog

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"stagefs/cache"
	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

// Verify checks a version's local data against its checksums, and perhaps against its source.
func (c *Catalog) Verify(ctx context.Context, caller Caller, req api.VerifyRequest) (api.Verified, error) {
	who, t, err := c.begin(ctx, caller, req.RefRequest)
	if err != nil {
		return api.Verified{}, err
	}
	v := c.local(t)
	if v == nil || !v.hold() {
		if _, err := c.describeAbsent(ctx, who, t); err != nil {
			return api.Verified{}, err
		}
		return api.Verified{}, fault.NotFound.Errorf("nothing of %s is on this node; stage it first", refOf(t.Name))
	}
	defer v.unhold()
	if err = v.admit(ctx, who); err == nil {
		err = v.requireAll(ctx, who, false)
	}
	if err != nil {
		return api.Verified{}, err
	}
	if req.Source || req.Repair {
		var cancel context.CancelFunc
		ctx, cancel = v.whileAnswering(ctx, c.cfg().MissTimeout)
		defer cancel()
	}
	report, err := v.Verify(ctx, stager.Checks{Who: who, Priority: source.Job, Source: req.Source, Repair: req.Repair})
	result := api.Verified{
		Dataset: text.Raw(v.Dataset), Version: text.Raw(v.Name.Version), Problems: []api.Problem{},
		Files: report.Files, Bytes: report.Bytes, Bad: report.Bad, Repaired: report.Repaired,
	}
	for _, p := range report.Problems {
		result.Problems = append(result.Problems, api.Problem{Path: text.Raw(p.Path), Problem: text.Raw(p.What), Repaired: p.Repaired})
	}
	// Whoever only asked to check gets to see the damage, and to repair it, before a sweep does.
	c.mu.Lock()
	if v.notBefore = (time.Time{}); v.Gen.Damaged() {
		v.notBefore = time.Now().Add(time.Minute)
	}
	c.mu.Unlock()
	return result, cause(ctx, err)
}

// maxDifferences bounds the answer to Diff.
const maxDifferences = 2_000_000

// differ compares two generations.
type differ struct {
	ctx   context.Context
	who   source.Identity
	a, b  *capture
	group *errgroup.Group

	mu sync.Mutex
	api.Diff
}

// Diff lists the files that two versions do not have in common. It goes by
// content, and reads those files from the source that nothing else can tell apart.
func (c *Catalog) Diff(ctx context.Context, caller Caller, req api.DiffRequest) (api.Diff, error) {
	var sides [2]*capture
	var who source.Identity
	for i, ref := range []text.Raw{req.A, req.B} {
		var t target
		var err error
		if who, t, err = c.begin(ctx, caller, api.RefRequest{Actor: req.Actor, Ref: ref}); err == nil {
			sides[i], err = c.acquire(ctx, who, t)
		}
		if err != nil {
			return api.Diff{}, err
		}
		defer sides[i].unhold()
		if err = sides[i].index(ctx, who, ""); err == nil {
			err = sides[i].requireAll(ctx, who, true)
		}
		if err != nil {
			return api.Diff{}, err
		}
	}
	d := &differ{who: who, a: sides[0], b: sides[1], Diff: api.Diff{Added: []text.Raw{}, Removed: []text.Raw{}, Changed: []text.Raw{}}}
	d.group, d.ctx = errgroup.WithContext(ctx)
	d.group.SetLimit(32)
	err := d.dirs("", cache.Root, cache.Root)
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
	if *list = append(*list, text.Raw(path)); len(d.Added)+len(d.Removed)+len(d.Changed) > maxDifferences {
		return fault.NoSpace.Errorf("%s and %s differ in more than %d files, the most that diff lists", d.a, d.b, maxDifferences)
	}
	return d.ctx.Err()
}

// all notes a file, or every file below a directory.
func (d *differ) all(list *[]text.Raw, v *capture, path string, n *cache.Node) error {
	if !n.IsDir() {
		return d.note(list, path)
	}
	return v.Gen.Each(n.Serial, func(e *cache.Entry) error { return d.all(list, v, manifest.Join(path, e.Name), &e.Node) })
}

func (d *differ) dirs(dir string, inA, inB uint64) error {
	err := d.a.Gen.Each(inA, func(e *cache.Entry) error {
		path, a := manifest.Join(dir, e.Name), e.Node
		b, err := d.b.Gen.Lookup(inB, e.Name)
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
	return d.b.Gen.Each(inB, func(e *cache.Entry) error {
		if _, err := d.a.Gen.Lookup(inA, e.Name); !errors.Is(err, cache.ErrAbsent) {
			return err
		}
		return d.all(&d.Added, d.b, manifest.Join(dir, e.Name), &e.Node)
	})
}

func (d *differ) sameContent(a, b *cache.Node) (bool, error) {
	if a.Same(&b.Attr) && !d.a.IsArchive() && !d.b.IsArchive() {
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

func (d *differ) sum(v *capture, n *cache.Node, i int64) ([]byte, error) {
	p, known, err := v.Gen.Piece(n, i)
	if err == nil && !known {
		data := make([]byte, manifest.PieceLen(n.Size, i))
		err = v.Version.Read(d.ctx, d.who, n, i, data, 0)
		p = manifest.Describe(data)
	}
	return p.Sum[:], err
}
