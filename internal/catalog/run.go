package catalog

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stagefs/cache"
	"stagefs/internal/source"
	"stagefs/stager"
)

// order is someone's wish that a generation be filled.
type order struct {
	who source.Identity
	why string
	// job says that someone waits for it, or soon will. Other orders evict only what nobody reads or keeps.
	job bool
	// looking says that only the index is needed. An archive is unpacked all the same, into room that is free.
	looking bool
	// partial accepts a version that does not fit.
	partial bool
	filter  stager.Filter
	// walk looks at every file of the source, even if a publication lists them.
	walk bool
	// verified says that the index is up to date, and listed that it is also complete, so that no walk is needed.
	verified, listed bool
	// The content that is expected, if any.
	fingerprint, digest string
	// agreement, if set, must be reached before anything is evicted for the order.
	agreement *agreement
	// request is the ID of the request that is behind it, if any, and leaseID names the lease which that takes.
	request, leaseID string
	// resumed says that it was interrupted, and comes from the record.
	resumed bool
}

// resumable reports whether a restart carries on with the order. Nobody would be there to check what it expects,
// or to wait for the other nodes of a spread.
func (o *order) resumable(g *generation) bool {
	return !o.looking && !o.agreement.awaited() && o.digest == "" && (o.fingerprint == "" || g.Current())
}

// run is one attempt of the stager on a generation. All who order the same share one. It never evicts.
type run struct {
	order
	g        *generation
	number   uint64 // among the generation's runs
	listOnly bool
	admitted bool        // it was started in its filling's turn, so the generation's claim is for its files
	urgent   atomic.Bool // a job has joined it
	ctx      context.Context
	cancel   context.CancelFunc
	done     chan struct{}
	began    time.Time

	// These are set before done is closed. shortfall is what was missing of totals, if it failed.
	err       error
	totals    cache.Totals
	shortfall stager.Shortfall
	losses    uint64 // the generation's count of them

	concluded sync.Once
	rehearsal rehearsal
}

func (r *run) serves(o *order) bool {
	return r.filter.Equal(o.filter) && (o.looking || !r.listOnly) && (r.walk || !o.walk)
}

func (g *generation) staging() bool {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	return g.run != nil
}

// beingVerifiedLocked reports whether g is being filled from a listing that is up to date.
func (g *generation) beingVerifiedLocked() bool {
	for _, t := range g.tasks {
		if t.verified {
			return true
		}
	}
	return g.run != nil && (g.run.verified || g.fetcher.Listed() && !g.data.Protected())
}

// join returns the generation's run, starting one for the task if there is none.
// By the time that it returns, a restart would resume the task's order.
// It returns nil if the next run is another filling's to start, or the task was called off.
func (t *task) join(ctx context.Context) (r *run, mine bool) {
	g, c := t.g, t.g.c
	g.shedding.Lock()
	c.mu.Lock()
	if ctx.Err() != nil {
		c.mu.Unlock()
		g.shedding.Unlock()
		return nil, false
	}
	othersTurn := g.turn != nil && g.turn != t.filling
	r = g.run
	if r == nil && !othersTurn {
		r, mine = g.newRunLocked(t), true
	}
	if r != nil && t.job {
		r.urgent.Store(true)
	}
	recorded := g.recordLocked(t, mine)
	c.mu.Unlock()
	g.shedding.Unlock()
	if recorded {
		g.flush()
	}
	if mine && !c.spawn(func(context.Context) { r.carryOut() }) {
		r.end(context.Canceled)
	}
	return r, mine
}

func (g *generation) newRunLocked(t *task) *run {
	g.runs++
	r := &run{order: t.order, g: g, number: g.runs, listOnly: t.looking && !g.fetcher.IsArchive(), done: make(chan struct{}), began: t.filling.began}
	r.admitted = g.turn == t.filling
	r.ctx, r.cancel = context.WithCancel(g.c.ctx)
	g.run, g.failure, g.exceedsCapacity = r, failure{}, false
	g.c.table.BeginWork(g.id)
	return r
}

func (r *run) priority() source.Priority {
	if r.urgent.Load() {
		return source.Job
	}
	return source.Background
}

// attempt is fetch, on record. A listing of a tree is not worth the sync, and no restart resumes it.
func (r *run) attempt() error {
	if r.listOnly {
		return r.fetch()
	}
	r.g.beginAttempt()
	err := r.fetch()
	r.g.endAttempt() // not deferred: a panic is a death
	return err
}

func (r *run) fetch() error {
	g := r.g
	if g.fetcher.IsArchive() && g.rootListed() && !r.listed && !g.data.Damaged() {
		// Its listing is complete and cannot change, so a pass over it that would only run out of room is spared.
		if missing, err := g.fetcher.Shortfall(r.ctx, r.filter); err == nil && missing.Least > g.c.store.RoomFor(g.data) {
			return cache.ErrNoRoom
		}
	}
	return g.fetcher.Run(r.ctx, stager.Plan{
		Who: r.who, Priority: r.priority, Filter: r.filter,
		ListOnly: r.listOnly, Walk: r.walk, Fingerprint: r.fingerprint, Listed: r.listed, MayFreeze: g.mayFreeze,
	})
}

// mayFreeze reports whether a freeze would cost nobody their data. It charges the whole index, which
// listing got for free, and writes a manifest of about half that size. The cache keeps a small margin for this.
func (g *generation) mayFreeze() bool {
	c := g.c
	c.mu.Lock()
	admitted := g.claimed
	c.mu.Unlock()
	margin := c.store.Usage().Capacity / 128
	return admitted || c.store.RoomFor(g.data)+margin >= g.data.IndexBytes()/2
}

func (r *run) carryOut() {
	g, c := r.g, r.g.c
	wasFrozen, localBefore := g.frozen(), g.data.Totals().LocalBytes
	if !r.listOnly && !wasFrozen && !r.listed {
		c.log.Info("staging", "version", g.String(), "uid", r.who.UID, "why", r.why)
	}
	err := r.attempt()
	if r.listOnly || c.ctx.Err() != nil {
		r.end(err)
		return
	}
	c.recount(g.name.Dataset)
	if err != nil && !interrupted(err) && !g.frozen() {
		r.totals = g.data.Totals()
		var failed error
		if r.shortfall, failed = g.fetcher.Shortfall(r.ctx, r.filter); failed != nil && errors.Is(err, cache.ErrNoRoom) {
			err = failed
		}
	}
	switch {
	case errors.Is(err, cache.ErrNoRoom): // its tasks go on to make room, or conclude it
	case err != nil:
		r.markIfOversize(&r.order, false)
		r.conclude(err, g.data.Totals().LocalBytes > localBefore)
	default:
		r.succeed(wasFrozen)
	}
	r.end(err)
}

func (r *run) end(err error) {
	g := r.g
	r.cancel()
	r.losses = g.data.Losses()
	g.c.mu.Lock()
	r.err, g.run = err, nil
	g.c.table.EndWork(g.id)
	g.endClaimIfIdleLocked()
	g.c.mu.Unlock()
	close(r.done)
}

// markIfOversize records that an order which has failed holds no room, if it was refused that or would have been.
func (r *run) markIfOversize(o *order, refused bool) {
	g := r.g
	if o.looking || !refused && r.shortfall.Least <= g.c.Room() {
		return
	}
	g.edit(func(rec *record) { rec.Oversize = !o.partial })
	if !o.partial {
		g.setRefused(o.filter, true)
		g.refuseBeyondSplitLimit(o)
	}
}

// interrupted reports whether an error is one after which a sweep resumes the order.
func interrupted(err error) bool { return errors.Is(err, context.Canceled) || unavailable(err) }

// succeed records that all which the run picked is local.
func (r *run) succeed(wasFrozen bool) {
	g, c := r.g, r.g.c
	g.guard.CheckModes(r.ctx, r.who)
	g.guard.JudgeAhead(r.ctx, r.who)
	justFrozen := g.frozen() && !wasFrozen
	if justFrozen {
		tags, outdated := g.localTags(), g.data.Withheld()
		c.mu.Lock()
		c.table.SetFrozen(g.id)
		g.rec.Tags, g.rec.Validated, g.rec.Scrubbed = tags, r.began, r.began
		g.rec.Outdated, g.rec.Oversize = outdated, false
		c.mu.Unlock()
		g.view.SetMayEvict(r.mayEvictForImage())
	}
	g.endOutagePause()
	g.fetcher.Release()
	g.setFitted(r.filter)
	r.conclude(nil, true)
	c.layout.filled(g)
	c.announceToPool()
	// The first read of an archive that was only looked at must reach the daemon, to be told from a look.
	g.view.Changed(justFrozen && !g.record().LookedAt)
}

// mayEvictForImage is false while the run's request may yet be refused. One that has evicted has passed its checks.
func (r *run) mayEvictForImage() bool {
	g := r.g
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	hasEvicted := slices.ContainsFunc(g.tasks, func(t *task) bool { return t.filling.evicted })
	return !g.rec.LookedAt && (r.request == "" || hasEvicted)
}

// conclude records how an attempt to fill the generation ended, once for all who shared the run.
func (r *run) conclude(err error, progressed bool) {
	r.concluded.Do(func() {
		g, c := r.g, r.g.c
		g.touch()
		if !unavailable(err) {
			g.endLastOrder(&r.order)
		}
		calledOff := errors.Is(err, context.Canceled)
		if err != nil && !calledOff {
			g.noteFailure(err, r.who, progressed)
		}
		g.flush()
		result, totals, took := "failed", g.data.Totals(), c.since(r.began)
		if err == nil && g.data.Ready() {
			result = "ready"
		} else if err == nil || is[*RoomError](err) {
			result = "partial"
		}
		c.opt.Staged(result, took)
		if err == nil {
			c.log.Info("staged", "version", g.String(), "state", result, "files", totals.Files, "bytes", totals.Bytes, "took", took)
		} else if !calledOff {
			c.opt.Failed(Classify(err))
			r.logFailure(err, totals.LocalBytes)
		}
	})
}

// logFailure keeps the advice to add --partial from a request that has it.
func (r *run) logFailure(err error, localBytes int64) {
	if r.partial && is[*RoomError](err) {
		r.g.c.log.Info("staged what fits; the rest is read from the source", "version", r.g.String(), "local_bytes", localBytes)
		return
	}
	r.g.c.log.Warn("a version is not ready", "version", r.g.String(), "error", err)
}

// noteFailure keeps an error for status. Each run walks the whole tree, so one that gets no further is repeated less and less often.
func (g *generation) noteFailure(err error, who source.Identity, progressed bool) {
	room := g.c.Room()
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	now := g.c.now()
	pause := g.retry.next(now)
	switch {
	case !unavailable(err):
		pause = max(pause, 10*time.Minute)
	case progressed:
		pause = time.Second
		g.outage.wait(now, pause)
	default:
		g.outage.wait(now, g.outage.next(now))
	}
	g.failure = failure{err: err, uid: who.UID, room: room}
	g.retry.wait(now, pause)
}

// due reports whether a run that nobody asked for may start.
func (g *generation) due() bool {
	c := g.c
	c.mu.Lock()
	idle := !c.table.Busy(g.id) && !g.rec.Retired && c.now().After(g.retry.notBefore)
	last := g.failure
	c.mu.Unlock()
	if !idle || !is[*RoomError](last.err) {
		return idle
	}
	// A version that did not fit is walked again only if a good part of its rest would fit now.
	totals := g.data.Totals()
	return c.Room()-last.room > (totals.Bytes-totals.LocalBytes)/4
}
