package catalog

import (
	"context"
	"slices"
	"time"

	"stagefs/internal/config"
	"stagefs/internal/delay"
	"stagefs/internal/lifecycle"
	"stagefs/internal/present"
	"stagefs/internal/units"
)

// This file evicts what nobody holds: after max_age, or at once while the node drains.

const (
	// sealedBlindSpot is how long a sealed mount can be read without a request, which is the life of its root in the kernel.
	// That of an image is shorter.
	sealedBlindSpot = 5 * time.Second
	// drainIdle spares a reader who has no lease, and has nothing open between two files.
	drainIdle = 10 * time.Second
	// evictionRetry is the pause after an eviction that failed, and was not refused.
	evictionRetry = time.Minute
)

// ageFacts is what is known of a generation's use.
type ageFacts struct {
	lastUsed time.Time
	// lastHeld is when a lease, a pin, a rule or an open file was last seen to hold it.
	lastHeld time.Time
	sealed   bool // or shown by an image
}

// unusedFor returns for how long it has certainly not been used.
func (f ageFacts) unusedFor(now time.Time) time.Duration {
	if f.sealed {
		return now.Sub(f.lastUsed) - sealedBlindSpot
	}
	return now.Sub(f.lastUsed)
}

// expired reports whether it has been neither used nor held for maxAge, even if a crash has lost the latest of those times.
func (f ageFacts) expired(now time.Time, maxAge time.Duration) bool {
	return maxAge > 0 && min(f.unusedFor(now), now.Sub(f.lastHeld))-recordSlack(maxAge) >= maxAge
}

// recordSlack is how far the times in a stored record may be behind.
func recordSlack(maxAge time.Duration) time.Duration {
	if maxAge == 0 {
		return time.Minute
	}
	return min(maxAge/10, time.Minute)
}

func (g *generation) ageFacts() ageFacts {
	return ageFacts{lastUsed: g.LastUsed(), lastHeld: g.record().LastHeld, sealed: g.view.Mode() != present.Main}
}

// usedWithin reports whether g is being staged, or may have been used in the last period.
func (g *generation) usedWithin(period time.Duration) bool {
	g.c.mu.Lock()
	inProgress := g.run != nil || len(g.tasks) > 0
	g.c.mu.Unlock()
	return inProgress || g.ageFacts().unusedFor(g.c.now()) < period
}

// ager is the state of ageLoop.
type ager struct {
	c *Catalog
	// notBefore spaces out the attempts on a generation, each of which may search all of /proc.
	notBefore map[*generation]time.Time
}

func (c *Catalog) ageLoop(ctx context.Context) {
	a := ager{c: c, notBefore: map[*generation]time.Time{}}
	for delay.Sleep(ctx, 2*sweepInterval) {
		for g, notBefore := range a.notBefore {
			if c.now().After(notBefore) {
				delete(a.notBefore, g)
			}
		}
		a.thin(ctx)
		if c.cfg().MaxAge == 0 && c.Draining() == nil {
			continue
		}
		for _, g := range c.generations() {
			if ctx.Err() == nil && g.hasData() {
				a.review(g)
			}
		}
	}
}

func (a *ager) review(g *generation) {
	c := a.c
	held := g.noteHolds(c.cfg().MaxAge)
	if _, paused := a.notBefore[g]; held || paused {
		return
	}
	if _, due := g.evictionDue(); !due || !g.sourceAnswers() { // without it, the local copy is the only one that can be read
		return
	}
	cause, due := g.evictionDue() // a reader may have come meanwhile
	if !due {
		return
	}
	_, err := c.evictNow([]*generation{g}, cause)
	a.pauseAfter(g, err)
}

// pauseAfter puts off the next attempt on g, if an eviction has failed.
func (a *ager) pauseAfter(g *generation, err error) {
	c := a.c
	switch {
	case is[*InUseError](err): // only this shows what is open in a sealed mount
		g.edit(func(rec *record) { rec.LastHeld = c.now() })
		a.notBefore[g] = c.now().Add(drainIdle)
	case err != nil && c.ctx.Err() == nil:
		c.log.Error("cannot evict", "version", g.String(), "error", err)
		a.notBefore[g] = c.now().Add(evictionRetry)
	}
}

// evictionDue reports whether g has been left alone for long enough.
func (g *generation) evictionDue() (cause evictionCause, due bool) {
	c := g.c
	draining := c.Draining()
	leftToCommand := c.drainCommands.Load() > 0 // which reports what it frees
	if draining != nil && !leftToCommand && !g.usedWithin(drainIdle) {
		return evictionCause{why: whyDraining, asker: &draining.UID}, true
	}
	if g.ageFacts().expired(c.now(), c.cfg().MaxAge) {
		return evictionCause{why: "max_age: unused for " + units.Duration(c.since(g.LastUsed()))}, true
	}
	return evictionCause{}, false
}

// sourceAnswers asks, since nobody may have yet: after a power cut, the node can be back before the NAS is mounted.
func (g *generation) sourceAnswers() bool {
	if configured := slices.Contains(g.c.opt.Sources.All(), g.source); !configured {
		return true // no probe would ever find it back
	}
	ctx, cancel := context.WithTimeout(g.c.ctx, askLimit)
	defer cancel()
	return g.source.Trouble() == nil && g.source.Confirm(ctx)
}

// noteHolds reports whether anything is known to hold g, and records until when something did.
// A lease, a pin and a rule cost a write at each end, so a restart in between does not lose them.
func (g *generation) noteHolds(maxAge time.Duration) (held bool) {
	c, open, now := g.c, g.view.HasOpen(), g.c.now()
	c.mu.Lock()
	defer c.mu.Unlock()
	kept := c.table.IsLeased(g.id) || c.table.Pinned(g.id) || c.table.Rule(g.id) != ""
	if !kept && c.awaitsRulesLocked(g.name.Dataset) {
		return true
	}
	if kept != g.rec.Held || open && now.Sub(g.rec.LastHeld) > recordSlack(maxAge) {
		g.rec.Held, g.rec.LastHeld = kept, now
		g.unsaved.Store(true)
	}
	return open || c.table.CanRetire(lifecycle.Unused, g.id) != nil
}

// awaitsRulesLocked reports whether a dataset has a rule of which it is not yet known what it keeps, as just after a start or a reload.
func (c *Catalog) awaitsRulesLocked(dataset string) bool {
	cfg := c.cfg()
	hasRule := slices.ContainsFunc(cfg.Rules, func(r config.Rule) bool { return r.Dataset == dataset })
	return hasRule && c.rulesApplied[dataset] != cfg && c.Draining() == nil
}
