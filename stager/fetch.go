package stager

import (
	"context"
	"errors"

	"stagefs/cache"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

// piecesAhead is how many pieces are fetched ahead of a reader who goes through a large file in order.
const piecesAhead = 4

// obtain gets the blocks from..to of a piece, and keeps nothing.
func (v *Version) obtain(ctx context.Context, r source.Request, w want, from, to int) (*sink, error) {
	s := v.checkingSink(w, from, to)
	return s, v.pipeline().fetch(ctx, r, s)
}

// fetch makes a piece local. With repair it replaces one that is local but damaged.
// If the piece cannot be written, f still has its data.
func (v *Version) fetch(ctx context.Context, r source.Request, f *flight, n *cache.Node, repair bool) error {
	w, err := v.want(n, f.key.piece)
	if err != nil || w.piece.Local && !repair {
		return err
	} else if n.Stale {
		return cache.ErrStale
	}
	s := v.keepingSink(w)
	err = v.pipeline().fetch(ctx, r, s)
	f.data = s.data
	return err
}

// Read answers a reader who missed: it fills dst from off in piece i of a file.
// The piece is kept if there is room, and otherwise only the range is read.
func (v *Version) Read(ctx context.Context, who source.Identity, n *cache.Node, i int64, dst []byte, off int) error {
	if !v.IsArchive() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, v.stager.Patience())
		defer cancel()
	}
	r := demand(who)
	for range 3 {
		err := v.Gen.ReadPiece(n, i, dst, off)
		repair := errors.Is(err, cache.ErrDamaged)
		if !repair && !errors.Is(err, cache.ErrNotLocal) {
			return err
		}
		if !repair && len(v.homesOf(n, i)) > 0 {
			return v.readSpread(ctx, r, n, i, dst, off)
		}
		v.readAhead(r, n, i)
		f, err := v.share(ctx, r, flightKey{n.Serial, i}, func(ctx context.Context, f *flight) error { return v.fetch(ctx, r, f, n, repair) })
		if f != nil && f.data != nil {
			copy(dst, f.data[off:])
			return nil
		} else if _, unkept := errors.AsType[*keepError](err); unkept || err == errInSpan {
			break
		} else if err != nil {
			return err
		}
	}
	return v.readUnkept(ctx, r, n, i, dst, off)
}

// readUnkept gets only the blocks that a reader wants.
func (v *Version) readUnkept(ctx context.Context, r source.Request, n *cache.Node, i int64, dst []byte, off int) error {
	w, err := v.want(n, i)
	if err != nil {
		return err
	}
	from, to := manifest.Blocks(off, off+len(dst), w.length())
	got, err := v.obtain(ctx, r, w, from, to)
	if err == nil {
		copy(dst, got.data[off-from:])
	}
	return err
}

func (v *Version) readAhead(r source.Request, n *cache.Node, i int64) {
	if i < 2 || v.IsArchive() || v.Gen.Summary() != nil {
		return
	}
	for _, behind := range []int64{i - 1, i - 2} {
		if p, _, _ := v.Gen.Piece(n, behind); !p.Local {
			return
		}
	}
	for next := i + 1; next < min(i+1+piecesAhead, manifest.Pieces(n.Size)); next++ {
		if f, mine := v.flights.join(flightKey{n.Serial, next}); mine {
			v.launch(f, func(ctx context.Context, f *flight) error { return v.fetch(ctx, r, f, n, false) })
		}
	}
}

// Check answers a reader who opens a file that is not local. It finds out now,
// while the kernel can still look the name up again, if the file has changed.
// Under protection, one of which some is local opens whatever the source has.
func (v *Version) Check(ctx context.Context, who source.Identity, n *cache.Node) error {
	kept, err := v.Gen.Keeps(n.Serial)
	if kept && n.Size > 0 {
		kept, err = v.Gen.AnyLocal(n)
	}
	if err != nil || kept && v.Gen.Summary() == nil {
		return err
	}
	w, err := v.want(n, 0)
	if err != nil || v.IsArchive() || w.piece.Pack != 0 && v.trustsSample() {
		return err
	}
	if v.openInPool(ctx, demand(who), &w) {
		return nil
	}
	where, err := v.Where(n.Serial)
	if err != nil {
		return err
	}
	return v.openSource(ctx, demand(who), &w, where.Real)
}
