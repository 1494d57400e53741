package catalog

import (
	"slices"

	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
)

// orphan is a hold whose request was interrupted before it knew the version's size.
type orphan struct {
	key     lease.Key
	g       *generation
	request string
	// settled says that the version is listed or no longer being staged, so that its size is as well known as it will be.
	settled bool
}

// measureLeases applies the limit in the place of requests that a restart or an outage has interrupted.
func (c *Catalog) measureLeases() {
	type userVersion struct {
		uid uint32
		g   *generation
	}
	verdicts := map[userVersion]error{} // the jobs of an array share one
	for _, o := range c.orphans() {
		subject := userVersion{o.key.UID, o.g}
		refusal, known := verdicts[subject]
		if !known && c.limitsLeases() {
			refusal = c.checkLeasedBytes(o.key.UID, o.g, nil)
			verdicts[subject] = refusal
		}
		if refusal != nil || o.settled {
			c.settleOrphan(o, refusal)
		}
	}
}

func (c *Catalog) orphans() (list []orphan) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for l := range c.leases.All {
		for _, h := range l.Holds {
			if h.UnmeasuredBy == "" || c.carriers.hasClient(h.UnmeasuredBy) {
				continue
			}
			if g := c.currentLocked(source.Name(h.Name())); g != nil {
				listingTellsSize := g.fetcher.Listed() && !slices.ContainsFunc(h.Scopes, isSplit)
				settled := listingTellsSize || !g.rec.ordered() && g.run == nil
				list = append(list, orphan{key: l.Key(), g: g, request: h.UnmeasuredBy, settled: settled})
			}
		}
	}
	return list
}

// acceptOrphan is for a resumed order whose own listing is complete, and which measureLeases has not refused.
// Others' data may go for it next, so nothing that happens to the version later may refuse it.
func (c *Catalog) acceptOrphan(g *generation, o *order) {
	if o.leaseID != "" {
		c.settleOrphan(orphan{key: lease.Key{UID: o.who.UID, ID: o.leaseID}, g: g, request: o.request}, nil)
	}
}

// settleOrphan accepts a hold or, with a refusal, ends it and its request's orders.
func (c *Catalog) settleOrphan(o orphan, refusal error) {
	name := lifecycle.Name(o.g.name)
	var withdrawn []*generation
	c.mu.Lock()
	isOrphan := c.leases.UnmeasuredBy(o.key, name) == o.request && !c.carriers.hasClient(o.request)
	if isOrphan && refusal != nil {
		o.g.unleaseLocked(o.key, refusal)
		withdrawn = c.withdrawLocked(o.request, true)
	} else if isOrphan {
		c.leases.SetMeasured(o.key, name, o.request)
	}
	c.mu.Unlock()
	flushAll(withdrawn)
	if isOrphan && refusal != nil {
		c.storeUnleased(o.key, refusal)
	} else if isOrphan {
		_ = c.saveLease(o.key) // the lease loop tries again
	}
}
