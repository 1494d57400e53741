package catalog

import (
	"context"
	"time"

	"stagefs/internal/fault"
)

const (
	sweepInterval = 250 * time.Millisecond
	// idleLimit is how long a generation that was only looked at is kept.
	idleLimit = 10 * time.Minute
)

// sweepLoop does all that is due to time passing. Gates have a loop of their own, which nothing can hold up.
func (c *Catalog) sweepLoop() {
	c.spawn(func() {
		for c.sleep(sweepInterval) {
			now := c.now()
			for _, g := range c.gatesAbove() {
				g.sweep(now)
			}
			inUse := false
			for _, v := range c.captures(nil) {
				v.gate.sweep(now)
				inUse = inUse || v.Gen.Ready() && v.mayBeRead()
			}
			c.opt.Sources.SetReaders(inUse)
		}
	})
	for round := 0; ; round++ {
		for _, v := range c.captures(nil) {
			c.sweep(v, time.Now())
		}
		c.relieve()
		if round%8 == 0 {
			for _, src := range c.opt.Sources.All() {
				ctx, cancel := context.WithTimeout(c.ctx, sweepInterval)
				src.Probe(ctx)
				cancel()
			}
		}
		if !c.sleep(sweepInterval) {
			return
		}
	}
}

// mayBeRead allows for the seconds in which reads of a version that was just staged do not reach the daemon.
func (v *capture) mayBeRead() bool {
	const unseen = 10 * time.Second
	return v.readRecently() || time.Since(time.Unix(0, v.lastUsed.Load())) < unseen || v.c.mounts().HasOpen(v.Gen.ID())
}

// due reports whether a run that nobody asked for may start.
func (v *capture) due(now time.Time) bool {
	v.c.mu.Lock()
	due, full, before := v.run == nil && v.holds == 0 && !v.rec.Retired && now.After(v.notBefore), fault.Of(v.failure) == fault.NoSpace, v.roomThen
	v.c.mu.Unlock()
	// A version that did not fit is walked again only if a good part of its rest would fit now.
	totals := v.Gen.Totals()
	return due && (!full || v.c.Room()-before > (totals.Bytes-totals.LocalBytes)/4)
}

func (c *Catalog) sweep(v *capture, now time.Time) {
	c.mu.Lock()
	rec, wantSeal, free := v.rec, v.wantSeal, v.heldBy() == "" && c.keptLocked(v) == ""
	current := c.current[v.Name] == v
	c.mu.Unlock()
	idle := free && now.Sub(time.Unix(0, v.lastUsed.Load())) > idleLimit && !rec.Wanted
	switch {
	case rec.Retired || v.Gen.Evicted():
		v.saveIfChanged(time.Hour)
		c.dismiss(v, 0)
		return
	case v.Gen.Lost():
		c.replaceLost(v, rec)
		return
	case idle && (rec.Pending || v.Gen.Summary() == nil && v.Gen.Totals().LocalBytes == 0):
		c.retire(v)
	case !current && !rec.Pending || c.opt.Single != nil && v != c.single.Load():
	case v.Gen.Damaged() && v.Gen.Summary() == nil && !rec.Wanted:
		v.mend(now)
	case (rec.Wanted || v.Gen.Damaged() && current) && (rec.Pending || !v.Gen.Ready()) && v.Source.Up() && v.due(now):
		o := rec.order()
		if o.job = rec.Wanted && rec.Insists; rec.Pending {
			c.finishRefresh(v, o)
		} else {
			v.start(o)
		}
	case wantSeal:
		v.seal()
	}
	v.saveIfChanged(time.Minute)
}

// replaceLost retires a generation that the index no longer has, and stages its version again if that was under way.
func (c *Catalog) replaceLost(v *capture, rec record) {
	if c.retire(v); c.opt.Single != nil {
		c.theSingle()
	} else if !rec.Pending && (rec.Wanted || v.Gen.Summary() != nil) {
		c.spawn(func() {
			t := target{Name: v.Name, src: v.Source, path: v.rootPath()}
			if next, err := c.acquire(c.ctx, rec.StagedBy, t); err == nil {
				next.start(rec.order())
				next.unhold()
			}
		})
	}
}

// relieve evicts while use is above the capacity, or someone else has filled the disk.
func (c *Catalog) relieve() {
	for c.store.Usage().Excess > 0 && c.ctx.Err() == nil {
		c.evicting.Lock()
		evicted := c.store.Usage().Excess > 0 && c.evictOne(c.victims(nil), "the cache or its disk is full")
		if c.evicting.Unlock(); !evicted {
			return
		}
	}
}
