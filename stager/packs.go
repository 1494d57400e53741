package stager

import (
	"context"
	"errors"
	"fmt"
	"os"

	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/publish"
	"stagefs/internal/source"
)

// readPackRange reads from a published pack, and reports false if the source's own files must be used instead.
func (v *Version) readPackRange(ctx context.Context, r source.Request, pack uint32, off int64, size int) (*[]byte, bool) {
	v.pub.mu.Lock()
	p, f := v.pub.found, v.pub.packs[pack]
	v.pub.mu.Unlock()
	unchecked := v.checksFully() && !v.pub.verified.Load()
	if p == nil || unchecked {
		return nil, false
	}
	var err error
	if f == nil {
		f, err = v.openPack(ctx, r, p, pack)
	}
	var buf *[]byte
	if err == nil {
		buf, err = fileReader{ctx, v, r, f}.readRange(off, size)
	}
	if class := fault.Of(err); class == fault.Unavailable {
		v.Release()
	} else if err != nil && class != fault.Permission && ctx.Err() == nil && !errors.Is(err, os.ErrClosed) {
		v.distrust(err)
	}
	return buf, err == nil
}

func (v *Version) openPack(ctx context.Context, r source.Request, p *publish.Publication, pack uint32) (*source.File, error) {
	r.Op, r.Count = source.OpOpen, 2
	_, err := v.share(ctx, r, flightKey{uint64(pack), openingPack}, func(ctx context.Context, _ *flight) error {
		f, err := call(ctx, v, r, func() (*source.File, error) { return p.Pack(pack) })
		if err != nil {
			return err
		}
		v.pub.mu.Lock()
		defer v.pub.mu.Unlock()
		if v.pub.packs == nil {
			v.pub.packs = map[uint32]*source.File{}
		}
		for number, old := range v.pub.packs {
			if number == pack || len(v.pub.packs) >= maxOpenPacks {
				delete(v.pub.packs, number)
				go old.Close()
			}
		}
		v.pub.packs[pack] = f
		return nil
	})
	v.pub.mu.Lock()
	defer v.pub.mu.Unlock()
	if f := v.pub.packs[pack]; f != nil || err != nil {
		return f, err
	}
	return nil, os.ErrClosed
}

const maxOpenPacks = 256

// readPack gets blocks of one piece with one ranged read.
func (v *Version) readPack(ctx context.Context, r source.Request, w *want, from, to int) (fetched, bool) {
	buf, ok := v.readPackRange(ctx, r, w.piece.Pack, w.piece.PackOffset+int64(from), to-from)
	if !ok {
		return fetched{}, false
	}
	data := (*buf)[:to-from]
	p, ok := w.matches(data, from)
	if !ok {
		v.distrust(fmt.Errorf("pack %d is %w near byte %d", w.piece.Pack, manifest.ErrDamaged, w.piece.PackOffset))
	}
	return fetched{data, p}, ok
}
