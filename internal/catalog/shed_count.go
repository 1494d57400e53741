package catalog

import (
	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
)

// This file numbers a generation's sheds, so that a file which was shed waits only for the leases under which it was local.

// countShed follows each shed. A lease that was taken during one thus counts as older than it.
func (g *generation) countShed() {
	g.edit(func(rec *record) {
		rec.Sheds++
		g.mirror()
	})
	g.flush()
	g.editLeases(func(key lease.Key) bool {
		hold := g.holdOfLocked(key)
		if seen := g.c.table.Protected(g.id); seen || hold == nil {
			return false
		}
		hold.Sheds = g.rec.Sheds
		g.mirror()
		return true
	})
}

// shedsBeforeLeaseLocked returns how many sheds were over when the oldest lease on g began.
func (g *generation) shedsBeforeLeaseLocked() int64 {
	least := g.rec.Sheds
	for _, key := range g.c.table.Leases(g.id) {
		hold := g.holdOfLocked(key)
		if hold == nil {
			return 0
		}
		least = min(least, hold.Sheds)
	}
	return least
}

// holdOfLocked returns a lease's hold on g. It is nil for one that g has inherited from a generation that was lost.
func (g *generation) holdOfLocked(key lease.Key) *lease.Hold {
	l := g.c.leases.Get(key)
	if l == nil {
		return nil
	}
	if hold := l.Hold(lifecycle.Name(g.name)); hold != nil && hold.Generation == g.id {
		return hold
	}
	return nil
}
