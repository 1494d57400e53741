package stager

import (
	"context"

	"stagefs/internal/buffer"
	"stagefs/internal/source"
)

// spanSize is the most that one read takes from a published pack.
const spanSize = 8 << 20

// span is pieces that lie one after another in a pack, and are read together.
type span struct {
	parts []part
	pack  uint32
	from  int64
	size  int
}

func (c *copier) addToSpan(ctx context.Context, p part) error {
	if p.piece.Zero {
		return p.slot.Commit(p.node, p.index, p.piece)
	}
	s := &c.span
	if p.piece.Pack != s.pack || p.piece.PackOffset != s.from+int64(s.size) || s.size+p.length() > spanSize || len(s.parts) == 4096 {
		c.flushSpan(ctx)
		s.pack, s.from = p.piece.Pack, p.piece.PackOffset
	}
	s.parts, s.size = append(s.parts, p), s.size+p.length()
	return nil
}

func (c *copier) flushSpan(ctx context.Context) {
	s := c.span
	if c.span = (span{}); len(s.parts) == 0 {
		return
	}
	abort := func() {
		for i := range s.parts {
			s.parts[i].slot.Abort()
		}
	}
	if c.pending.Acquire(ctx, 1) != nil {
		abort()
		return
	}
	if c.lane.buffers.Acquire(ctx, spanSize) != nil {
		c.pending.Release(1)
		abort()
		return
	}
	r := c.request()
	go func() {
		defer c.pending.Release(1)
		missed := c.storeSpan(ctx, r, &s)
		abort()
		c.lane.buffers.Release(spanSize)
		for _, p := range missed {
			c.retry(ctx, p)
		}
	}()
}

// storeSpan reads a span and keeps its pieces. It returns those that it did not keep.
func (c *copier) storeSpan(ctx context.Context, r source.Request, s *span) (missed []*part) {
	buf, ok := c.readPackRange(ctx, r, s.pack, s.from, s.size)
	if ok {
		defer buffer.Give(buf)
	}
	at := 0
	for i := range s.parts {
		p := &s.parts[i]
		if !ok || !c.storePart(p, (*buf)[at:at+p.length()]) {
			missed = append(missed, p)
		}
		at += p.length()
	}
	return missed
}

func (c *copier) storePart(p *part, data []byte) bool {
	f, mine := c.flights.join(flightKey{p.node.Serial, p.index})
	if !mine {
		return false
	}
	if now, _, err := c.Gen.Piece(p.node, p.index); err != nil || now.Local {
		c.flights.land(f, err)
		return err == nil
	}
	piece, good := p.matches(data, 0)
	if !good {
		c.flights.land(f, errNotFetched)
		return false
	}
	p.piece = piece
	return c.finish(f, p, p.slot.Write(data))
}
