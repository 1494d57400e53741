package catalog

import (
	"slices"
	"time"

	"stagefs/stager"
)

// patience is how long a request waits for others when it has a way to go on without them.
const patience = 3 * time.Second

// standing is how a request for room treats a generation that others are at work on.
type standing int

const (
	// settled is not waited for: its room is promised, or will not come free soon.
	settled standing = iota
	// undecided may yet be refused, or is about to be let go.
	undecided
	// futile is being filled by a look, or is larger than the cache. Its data goes before anyone's version.
	futile
)

func (a *admission) standingLocked(g *generation) standing {
	impatient := a.c.since(a.began) > patience
	beingFilled := len(g.tasks) > 0 || g.run != nil
	switch {
	case !beingFilled && a.c.table.Busy(g.id) && !impatient:
		return undecided
	case !beingFilled || g.claimed:
		return settled
	case (g.rec.LookedAt || g.exceedsCapacity) && g.filledWholeLocked():
		return futile
	case !g.source.Up() || a.onlyOlderWaitLocked(g):
		return settled
	case impatient && g.run != nil && g.fetcher.Listed():
		return settled // a listed run that had lacked room would have ended by now, so this one is only slow
	}
	return undecided
}

// onlyOlderWaitLocked makes sure that of two requests which both wait, only the older waits for the other.
func (a *admission) onlyOlderWaitLocked(g *generation) bool {
	return g.run == nil && !slices.ContainsFunc(g.tasks, func(t *task) bool {
		return !t.filling.waiting || t.filling.number > a.filling.number
	})
}

// filledWholeLocked reports whether every order in progress is for all of g or nothing. The run of
// a split would not notice that files have been shed under it. One of everything does, at the freeze.
func (g *generation) filledWholeLocked() bool {
	forPart := func(o *order) bool { return o.partial || !o.filter.All() }
	return (g.run == nil || !forPart(&g.run.order)) && !slices.ContainsFunc(g.tasks, func(t *task) bool { return forPart(&t.order) })
}

// checkSize finds out whether what has been listed of an open generation is more than the whole cache could hold.
func (g *generation) checkSize(capacity int64) {
	c := g.c
	c.mu.Lock()
	worthAsking := g.run != nil && !g.exceedsCapacity
	c.mu.Unlock()
	if !worthAsking || g.frozen() || g.data.Totals().Bytes <= capacity {
		return
	}
	missing, err := g.fetcher.Shortfall(c.ctx, stager.Filter{}) // which leaves out the holes of sparse files
	exceeds := err == nil && missing.Least+g.data.Charge() > capacity
	c.mu.Lock()
	defer c.mu.Unlock()
	g.exceedsCapacity = exceeds
}
