package catalog

import (
	"context"
	"slices"

	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// openSingle chooses the generation for a mount of one source. A new mount gets
// a new one, which is right from its first read and takes unchanged files from
// the last. If the source is not there, the last ready one is served as it is.
func (c *Catalog) openSingle(ctx context.Context) error {
	if v := c.capture(c.opt.Single.Load()); v != nil {
		c.single.Store(v)
		return nil
	}
	src, who := c.opt.Sources.All()[0], source.Self()
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	p, err := src.LocatePath(ctx, who, src.Base())
	var last *capture
	for _, v := range slices.Backward(c.versionsOf(source.DerivedName(src.Base()))) {
		if last == nil && v.Gen.Summary() != nil {
			last = v
		}
	}
	if last != nil && err == nil && p.Attr.IsDir() && p.Real == last.Real {
		down := src.Do(ctx, source.Request{Who: who}, func() error { return last.Tree().Replaced(&last.Root) })
		if fault.Of(down) == fault.Unavailable {
			err = down
		}
	}
	switch class := fault.Of(err); {
	case last != nil && (class == fault.Unavailable || class == fault.NotFound):
		c.log.Warn("the source is not there; serving the copy from its last mount", "source", text.Printable(src.Base()), "error", err)
	case err != nil:
		return err
	case last == nil || !last.IsArchive() || !last.Root.Same(&p.Attr) || last.ExpandNested != src.Settings().ExpandNested:
		if last, err = c.create(p, false); err != nil {
			return err
		}
	}
	c.setSingle(last)
	return nil
}

func (c *Catalog) setSingle(v *capture) {
	c.single.Store(v)
	c.opt.Single.Store(v.Gen.ID())
}

// theSingle returns the one version, starting it anew if it was lost with the index.
func (c *Catalog) theSingle() *capture {
	if v := c.single.Load(); !v.Gen.Lost() {
		return v
	}
	c.creating.Lock()
	defer c.creating.Unlock()
	old := c.single.Load()
	if old.Gen.Lost() {
		p := source.Place{Name: source.Name{Dataset: old.Dataset}, Source: old.Source, Path: old.origin, Real: old.Real, Attr: old.Root}
		v, err := c.create(p, false)
		if err != nil {
			c.log.Error("cannot start the version anew", "error", err)
			return old
		}
		wanted := old.record().Wanted || old.Gen.Summary() != nil
		_ = v.update(func(r *record) { r.Wanted, r.Partial = wanted, true }) // a sweep saves it if this cannot
		c.setSingle(v)
	}
	return c.single.Load()
}

// dropEarlierSingles retires what earlier mounts of the source left, once v has taken all it can from them.
func (c *Catalog) dropEarlierSingles(v *capture) {
	for _, old := range c.versionsOf(v.Dataset) {
		if old != v {
			c.retire(old)
		}
	}
}
