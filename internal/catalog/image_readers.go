package catalog

import (
	"stagefs/fusefs"
	"stagefs/internal/api"
)

// LookedAt reports whether the generation is an archive that was unpacked to be listed, and has not been read.
// The record hears of the first read only at the next sweep.
func (g *generation) LookedAt() bool {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	return g.rec.LookedAt && g.tally.reads() <= g.readsAtLook
}

// SeeReader notes a process that has used the generation's image, and reports whether it is stagefs's own.
func (g *generation) SeeReader(caller fusefs.Caller) (own bool) {
	if g.tally.Sight(caller) {
		return true
	}
	g.served.Touch()
	return false
}

// SeeUnknownReader is SeeReader for a process that had ended before it could be asked about.
func (g *generation) SeeUnknownReader() {
	g.served.Touch()
	c := g.c
	c.mu.Lock()
	defer c.mu.Unlock()
	for a := range c.accounts.meters[g.name] {
		c.doubtLocked(a, g.name, api.DoubtBrief)
	}
}
