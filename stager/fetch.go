package stager

import (
	"context"
	"errors"
	"syscall"
	"time"

	"stagefs/cache"
	"stagefs/internal/buffer"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

// piecesAhead is how many pieces are fetched ahead of a reader who goes through a large file in order.
const piecesAhead = 4

// want is a piece to be fetched, with what the index knows of it.
type want struct {
	node  *cache.Node
	index int64
	piece manifest.Piece
	known bool // piece has the checksums that the content must have
	// hearsay says that only a publication has described the file, whose ACL may have changed since.
	hearsay bool
}

func (v *Version) want(n *cache.Node, i int64) (w want, err error) {
	w = want{node: n, index: i}
	w.piece, w.known, err = v.Gen.Piece(n, i)
	w.hearsay = !w.piece.Local && v.Gen.Summary() == nil && v.Publication() != ""
	return w, err
}

func (w *want) length() int { return manifest.PieceLen(w.node.Size, w.index) }

// matches reports whether data, from off in the piece, is what is expected. It returns the checksums of a whole piece.
func (w *want) matches(data []byte, off int) (manifest.Piece, bool) {
	if len(data) < w.length() {
		return w.piece, !w.known || w.piece.Check(data, off)
	}
	p := manifest.Describe(data)
	p.Pack, p.PackOffset = w.piece.Pack, w.piece.PackOffset
	return p, !w.known || p.Sum == w.piece.Sum
}

// plausible reports whether a file with these attributes can have the wanted
// content. Where checksums will tell, a new hard link to it is no change.
func (w *want) plausible(now *manifest.Attr) bool {
	n := w.node
	return now.Same(&n.Attr) || w.known && !w.hearsay && now.Size == n.Size && now.Mtime == n.Mtime && now.Mode == n.Mode && now.UID == n.UID && now.GID == n.GID
}

// accept checks what was read from the file at path, whose attributes afterwards are now.
func (w *want) accept(path string, now *manifest.Attr, data []byte, off int) (manifest.Piece, error) {
	if w.plausible(now) {
		if p, ok := w.matches(data, off); ok {
			return p, nil
		}
	}
	return manifest.Piece{}, changedError(path)
}

// ripen waits until a file is older than the tick of its source's clock. Before
// that it could change again and keep its times.
func ripen(ctx context.Context, a *manifest.Attr) error {
	tick := 20 * time.Millisecond
	if a.Ctime.Nsec == 0 {
		tick = 2 * time.Second
	}
	if age := time.Since(time.Unix(a.Ctime.Sec, int64(a.Ctime.Nsec))); age >= 0 && age < tick {
		return sleep(ctx, tick-age)
	}
	return nil
}

// readRequest is the cost of opening a file, reading from it and checking it.
func readRequest(r source.Request, bytes int) source.Request {
	r.Op, r.Count, r.Bytes = source.OpRead, 2+(bytes+1<<20-1)>>20, bytes
	return r
}

func refusesDirect(err error) bool {
	return errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.EOPNOTSUPP)
}

// readSource leaves no copy in the page cache, unless the offset or the source rules out direct I/O. buf is from the package buffer.
func (v *Version) readSource(path string, buf []byte, off int64) (manifest.Attr, error) {
	buffered := &v.stager.lane(v.Source).buffered
	r := source.Range{Source: v.Source, Path: path, Off: off, Buf: buf, Direct: buffer.Page.Divides(off) && !buffered.Load()}
	now, err := r.Read()
	if r.Direct && refusesDirect(err) {
		buffered.Store(true)
		r.Direct = false
		return r.Read()
	}
	return now, err
}

// fetched is checked content, with its checksums if it is a whole piece.
type fetched struct {
	data  []byte
	piece manifest.Piece
}

// obtain gets the blocks from..to of a piece from the best place that has them.
func (v *Version) obtain(ctx context.Context, r source.Request, w *want, from, to int) (got fetched, err error) {
	switch {
	case w.known && w.piece.Zero:
		return fetched{make([]byte, to-from), w.piece}, nil
	case v.IsArchive():
		return v.extract(ctx, r, w, from, to)
	case w.piece.Pack != 0:
		if got, ok := v.readPack(ctx, r, w, from, to); ok {
			return got, nil
		}
	}
	where, err := v.Where(w.node.Serial)
	if err = errors.Join(err, ripen(ctx, &w.node.Attr)); err != nil {
		return got, err
	}
	r = readRequest(r, to-from)
	err = v.steadily(ctx, r, w.node, func() (err error) {
		got, err = call(ctx, v, r, func() (fetched, error) {
			data := buffer.Make(to - from)
			v.Counters.Ops[source.OpOpen].Add(1)
			now, err := v.readSource(where.Real, data, w.index*manifest.PieceSize+int64(from))
			if err != nil {
				return fetched{}, err
			}
			v.countRead(r, len(data))
			p, err := w.accept(where.Real, &now, data, from)
			return fetched{data, p}, err
		})
		return err
	})
	if errors.Is(err, source.ErrChanged) && w.known && !w.piece.Local {
		v.distrust(err)
	}
	return got, err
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
	if !w.piece.Local {
		if adopted, err := v.newReuser().adopt(ctx, r, n, w.index); adopted && err == nil {
			return nil
		}
	}
	slot, err := v.Gen.Reserve(n, w.index)
	if err != nil {
		return &keepError{err}
	}
	got, err := v.obtain(ctx, r, &w, 0, w.length())
	if err != nil {
		slot.Abort()
		return err
	}
	f.data = got.data
	if err := v.store(slot, &w, got); err != nil {
		return &keepError{err}
	}
	v.Counters.StagedBytes.Add(int64(len(got.data)))
	return nil
}

// store keeps a fetched piece. A freeze that found the generation incomplete has made its slot void if
// it came meanwhile. The piece then gets another, or a run that waits for it would take the cache for full.
func (v *Version) store(slot *cache.Slot, w *want, got fetched) error {
	err := slot.Store(w.node, w.index, got.piece, got.data)
	if !errors.Is(err, cache.ErrNoRoom) {
		return err
	}
	slot, err = v.Gen.Reserve(w.node, w.index)
	if err != nil {
		return err
	}
	return slot.Store(w.node, w.index, got.piece, got.data)
}

// keepError is a failure of the cache, which need not be the reader's.
type keepError struct{ error }

func (e *keepError) Unwrap() error { return e.error }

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
		v.readAhead(r, n, i)
		f, err := v.share(ctx, r, flightKey{n.Serial, i}, func(ctx context.Context, f *flight) error { return v.fetch(ctx, r, f, n, repair) })
		if f != nil && f.data != nil {
			copy(dst, f.data[off:])
			return nil
		} else if _, unkept := errors.AsType[*keepError](err); unkept {
			break
		} else if err != nil {
			return err
		}
	}
	w, err := v.want(n, i)
	if err != nil {
		return err
	}
	from, to := manifest.Blocks(off, off+len(dst), w.length())
	got, err := v.obtain(ctx, r, &w, from, to)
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
// One that protection keeps opens whatever the source has, since some of it is local.
func (v *Version) Check(ctx context.Context, who source.Identity, n *cache.Node) error {
	if kept, err := v.Gen.Keeps(n.Serial); err != nil || kept && v.Gen.Summary() == nil {
		return err
	}
	w, err := v.want(n, 0)
	if err != nil || v.IsArchive() || w.piece.Pack != 0 && v.trustsSample() {
		return err
	}
	where, err := v.Where(n.Serial)
	if err != nil {
		return err
	}
	return v.openSource(ctx, demand(who), &w, where.Real)
}

// openSource opens the file at path whose first piece is w, and follows up a change.
func (v *Version) openSource(ctx context.Context, r source.Request, w *want, path string) error {
	r = readRequest(r, 0)
	r.Op, w.known = source.OpOpen, w.known && (!w.piece.Local || v.Gen.Summary() != nil)
	return v.steadily(ctx, r, w.node, func() error {
		return v.do(ctx, r, func() error {
			v.Counters.Ops[source.OpOpen].Add(1)
			now, err := source.Range{Source: v.Source, Path: path}.Read()
			if err == nil && !w.plausible(&now) {
				return changedError(path)
			}
			return err
		})
	})
}
