package catalog

import (
	"cmp"
	"context"

	"stagefs/internal/lifecycle"
	"stagefs/internal/space"
)

// This file bounds the number of generations that are more than looked at, so that no user's small versions keep others' out.

// maxGenerations is the limit, unless Options lowers it.
const maxGenerations = 8192

const whyCrowded = "the node has too many versions, and their owner has the most"

// generationLimit is the number of places.
type generationLimit int

// crowdedAbove is where eviction begins.
func (l generationLimit) crowdedAbove() int { return int(l - l/8) }

// reservedFrom is where the places begin that are kept for readers, and for users who have few versions.
func (l generationLimit) reservedFrom() int { return int(l - l/16) }

func (c *Catalog) generationLimit() generationLimit {
	return generationLimit(min(cmp.Or(c.opt.MaxGenerations, maxGenerations), maxGenerations))
}

// checkGenerationLimit returns a LimitError if there is no place for one more.
func (c *Catalog) checkGenerationLimit(w *wish) error {
	limit := c.generationLimit()
	if c.store.Count()-int(c.disposable.Load()) >= int(limit) {
		return limitErrorf("this node has %d versions, the limit; remove some with `stagefs evict`", limit)
	}
	return c.checkReserve(w)
}

// checkFirstStage applies the reserve to the first stage of a generation, which a look or a read may have started.
func (c *Catalog) checkFirstStage(g *generation, w *wish) error {
	rec := g.record()
	if neverOrdered := rec.LookedAt || rec.Why == "" && !g.frozen(); !neverOrdered {
		return nil
	}
	return c.checkReserve(w)
}

// checkReserve returns a LimitError if the places that are left are kept for other users.
func (c *Catalog) checkReserve(w *wish) error {
	limit := c.generationLimit()
	if c.store.Count() < limit.reservedFrom() || w.purpose == lifecycle.Inspect {
		return nil
	}
	crowd := c.crowd(nil)
	if owned, large := crowd.Share(w.who.UID); large && len(crowd) >= limit.reservedFrom() {
		return limitErrorf("user %d has %d of this node's versions, and the rest of its limit of %d is kept for others; "+
			"release, unpin or evict some, or stage the directory that holds them as one version", w.who.UID, owned, limit)
	}
	return nil
}

// crowd returns the generations that count and have an owner. Those that spared accepts are taken as held.
func (c *Catalog) crowd(spared func(*generation) bool) (crowd space.Crowd) {
	for _, g := range c.generations() {
		c.mu.Lock()
		owner, known := g.rec.owner()
		counts := known && !g.rec.LookedAt && !g.rec.Retired
		ruled := c.table.Rule(g.id) != "" || c.awaitsRulesLocked(g.name.Dataset)
		held := ruled || c.table.CanRetire(lifecycle.Evicted, g.id) != nil
		c.mu.Unlock()
		if counts {
			crowd = append(crowd, space.Member{ID: g.id, Owner: owner, LastUsed: g.LastUsed(), Held: held || spared != nil && spared(g)})
		}
	}
	return crowd
}

// thin evicts while the node has too many generations.
func (a *ager) thin(ctx context.Context) {
	c := a.c
	wanted := c.generationLimit().crowdedAbove()
	if c.store.Count() <= wanted {
		return
	}
	spared := func(g *generation) bool {
		_, paused := a.notBefore[g]
		return paused || g.view.HasOpen() || !g.source.Up() // without that, the local copy is the only one that can be read
	}
	crowd := c.crowd(spared)
	var victims []*generation
	for _, id := range crowd.Thin(len(crowd) - wanted) {
		if g := c.generation(id); g != nil && ctx.Err() == nil {
			c.evicting.Lock()
			_, err := c.evict([]*generation{g}, evictionCause{why: whyCrowded})
			c.evicting.Unlock()
			a.pauseAfter(g, err)
			victims = append(victims, g)
		}
	}
	c.clearEvicted(victims)
}
