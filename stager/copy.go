package stager

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"stagefs/cache"
	"stagefs/internal/buffer"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// maxPending bounds the pieces that are in flight or being retried.
const maxPending = 2 * source.MaxDepth

// directFrom is the size from which a piece is written past the page cache. A smaller one leaves it at the next sync.
const directFrom = 32 << 10

// copier goes through a generation's nodes in the order of their serials, and fetches what is not local.
type copier struct {
	*run
	lane    *lane
	reuser  *reuser
	pending *semaphore.Weighted
	span    span
	seen    sync.Map // serials of the nodes that were found changed

	submitted int // pieces given to the engine

	parent uint64
	dir    source.Where
}

func (r *run) newCopier() *copier {
	return &copier{run: r, lane: r.stager.lane(r.Source), reuser: r.newReuser(), pending: semaphore.NewWeighted(maxPending)}
}

func (c *copier) request() source.Request { return source.Request{Who: c.Who, Priority: c.Priority()} }

// drain waits for all pieces in flight.
func (c *copier) drain(ctx context.Context) error {
	c.flushSpan(ctx)
	if err := c.pending.Acquire(ctx, maxPending); err != nil {
		// Those that hang on the NAS are left to end by themselves.
		brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), 200*time.Millisecond)
		defer cancel()
		if c.pending.Acquire(brief, maxPending) == nil {
			c.pending.Release(maxPending)
		}
		return err
	}
	c.pending.Release(maxPending)
	return nil
}

func (c *copier) copyAll(ctx context.Context, walked <-chan struct{}) (err error) {
	defer c.lane.engine.settle(ctx)
	defer func() { err = errors.Join(err, c.drain(ctx)) }()
	for next, last := uint64(cache.Root), false; ctx.Err() == nil; {
		nodes, after, err := c.Gen.Scan(next)
		for i := 0; i < len(nodes) && err == nil; i++ {
			err = c.copyFile(ctx, &nodes[i])
		}
		switch {
		case err != nil:
			return err
		case after > next:
			next, last = after, false
		case last:
			return nil
		default:
			c.flushSpan(ctx)
			select {
			case <-c.grew:
			case <-walked:
				// A file that changed in flight has a new node, further on.
				last = c.drain(ctx) == nil
			}
		}
	}
	return nil
}

func (c *copier) copyFile(ctx context.Context, n *cache.Node) (err error) {
	if !n.IsFile() {
		return nil
	}
	if c.parent != n.Parent {
		if c.dir, err = c.Where(n.Parent); err != nil {
			return err
		}
		c.parent = n.Parent
	}
	if !c.Filter.All() && !c.Filter.picks(manifest.Join(c.dir.Rel, n.Name)) {
		return nil
	}
	path := n.Via
	if path == "" {
		path = c.dir.Real + "/" + n.Name
	}
	if c.pub.imported.Load() && !c.pub.packed.Load() {
		defer func(before int) {
			if err == nil && c.submitted == before && !c.full.Load() {
				err = c.confirm(ctx, n.Attr, path)
			}
		}(c.submitted)
	}
	if local, err := c.Gen.Local(n); err != nil || local || c.keepsChanging(path) {
		return err
	}
	for i := int64(0); i < manifest.Pieces(n.Size) && err == nil; i++ {
		if c.full.Load() && len(c.reuser.bases) == 0 {
			return nil
		}
		if err = c.copyPiece(ctx, n, i, path); errors.Is(err, cache.ErrNoRoom) {
			err = nil
		}
	}
	if err == nil && n.Large() {
		err = c.Gen.Complete(n)
	}
	return err
}

// confirm compares the source with a manifest's word on a file that is not read: an empty one, say, or one from another version.
func (c *copier) confirm(ctx context.Context, published manifest.Attr, path string) error {
	if err := c.pending.Acquire(ctx, 1); err != nil {
		return err
	}
	r := c.request()
	r.Op, r.Count = source.OpStat, 1
	go func() {
		defer c.pending.Release(1)
		same, err := call(ctx, c.Version, r, func() (bool, error) { return c.stillHas(path, &published) })
		if moved(err) || err == nil && !same {
			c.outdated()
		} else if err != nil {
			c.fail(err)
		}
	}()
	return nil
}

func (c *copier) keepsChanging(path string) bool {
	c.failures.Lock()
	defer c.failures.Unlock()
	return c.failures.changes[path] >= maxRounds
}

// copyPiece starts one piece on its way. It waits for the source's leave before it
// takes the piece's flight, so a reader who wants the piece never waits in this queue.
func (c *copier) copyPiece(ctx context.Context, n *cache.Node, i int64, path string) error {
	w, err := c.want(n, i)
	if err != nil || w.piece.Local {
		return err
	}
	if done, err := c.adoptPiece(ctx, &w); done || err != nil && !errors.Is(err, cache.ErrNoRoom) {
		return err
	}
	slot, err := c.reserve(ctx, func() (*cache.Slot, error) { return c.Gen.Reserve(n, i) }, func() { _ = c.drain(ctx) })
	if err != nil {
		return err
	}
	if w.known && (w.piece.Zero || w.piece.Pack != 0 && c.readsPacks()) {
		return c.addToSpan(ctx, part{w, slot, path})
	}
	last, size := i == manifest.Pieces(n.Size)-1, w.length()
	if last {
		size++
	}
	r, memory := readRequest(c.request(), w.length()), int64(buffer.Size(size))
	var ticket source.Ticket
	if err = errors.Join(ripen(ctx, &n.Attr), c.pending.Acquire(ctx, 1)); err == nil {
		if err = c.lane.buffers.Acquire(ctx, memory); err == nil {
			if ticket, err = c.Source.Admit(ctx, r); err != nil {
				c.lane.buffers.Release(memory)
			}
		}
		if err != nil {
			c.pending.Release(1)
		}
	}
	if err != nil {
		slot.Abort()
		return err
	}
	p := part{w, slot, path}
	f := c.claim(ctx, &p, func() {
		ticket.Done(context.Canceled)
		c.lane.buffers.Release(memory)
	})
	if f == nil {
		return nil
	}
	buf := buffer.Take(size)
	var failed error
	j := &job{who: c.Who, last: last, slot: slot, Range: source.Range{
		Source: c.Source,
		Path:   path, Off: i * manifest.PieceSize, Buf: (*buf)[:w.length()], Direct: !c.lane.buffered.Load(),
	}}
	j.inspect = func(now *manifest.Attr, err error) bool {
		c.Counters.Ops[source.OpOpen].Add(1)
		if ticket.Done(err); err == nil {
			c.countRead(r, len(j.Buf))
			p.piece, err = p.accept(path, now, j.Buf, 0)
		} else if j.Direct && refusesDirect(err) {
			c.lane.buffered.Store(true)
		}
		failed = err
		return err == nil && !p.piece.Zero
	}
	j.done = func(err error) {
		buffer.Give(buf)
		c.lane.buffers.Release(memory)
		if c.finish(f, &p, errors.Join(failed, err)) {
			c.pending.Release(1)
		} else {
			c.retryLater(ctx, &p)
		}
	}
	c.submitted++
	c.lane.engine.submit(j)
	return nil
}

// part is a piece that has its room.
type part struct {
	want
	slot *cache.Slot
	path string
}

// claim takes the flight of a piece for which the copier holds a pending token.
// If a reader is fetching it, or has done so, it gives up what it holds and returns nil.
func (c *copier) claim(ctx context.Context, p *part, release func()) *flight {
	f, mine := c.flights.join(flightKey{p.node.Serial, p.index})
	if mine {
		if now, _, err := c.Gen.Piece(p.node, p.index); err == nil && !now.Local {
			return f
		}
		c.flights.land(f, nil)
	}
	release()
	p.slot.Abort()
	c.retryLater(ctx, p)
	return nil
}

// finish lands a piece's flight, and reports whether the piece is local.
func (c *copier) finish(f *flight, p *part, err error) bool {
	if err == nil {
		err = p.slot.Commit(p.node, p.index, p.piece)
		c.Counters.StagedBytes.Add(int64(p.length()))
	}
	p.slot.Abort()
	c.flights.land(f, err)
	return err == nil
}

func (c *copier) adoptPiece(ctx context.Context, w *want) (adopted bool, err error) {
	if len(c.reuser.bases) == 0 {
		return false, nil
	}
	if f, mine := c.flights.join(flightKey{w.node.Serial, w.index}); mine {
		adopted, err = c.reuser.adopt(ctx, c.request(), w.node, w.index)
		c.flights.land(f, errNotFetched)
	}
	return adopted && err == nil, err
}

// errNotFetched lands a flight whose waiters must look for themselves.
var errNotFetched = errors.New("not fetched")

// retryLater takes a piece through the slow path, and then frees its pending token.
func (c *copier) retryLater(ctx context.Context, p *part) {
	go func() {
		defer c.pending.Release(1)
		c.retry(ctx, p)
	}()
}

// retry fetches a piece as a miss would, which waits out an outage and follows up a change.
func (c *copier) retry(ctx context.Context, p *part) {
	if ctx.Err() != nil {
		return
	}
	r := c.request()
	n, err := c.Gen.Node(p.node.Serial)
	for again := err == nil; again; again = errors.Is(err, cache.ErrNoRoom) && !c.full.Load() && c.makeRoom(ctx) {
		_, err = c.share(ctx, r, flightKey{n.Serial, p.index}, func(ctx context.Context, f *flight) error {
			return c.fetch(ctx, r, f, &n, false)
		})
	}
	switch stuck := c.stuck(p.node, p.path, err); {
	case stuck != nil:
		c.Gen.Withhold(p.node.Parent)
		if c.firstToSee(n.Serial) {
			c.fail(stuck)
		}
	case err == nil || errors.Is(err, cache.ErrStale) && !c.Gen.Lost():
	case errors.Is(err, cache.ErrNoRoom):
		c.full.Store(true)
	case !errors.Is(err, source.ErrChanged):
		c.fail(err)
	case !c.firstToSee(n.Serial):
	case !c.changed(p.path):
		c.fail(fault.Differs.Errorf("%s keeps changing while it is copied; try again once it is written", text.Printable(p.path)))
	}
}

// firstToSee reports whether no other piece of this node has yet found it changed.
func (c *copier) firstToSee(serial uint64) bool {
	_, seen := c.seen.LoadOrStore(serial, true)
	return !seen
}
