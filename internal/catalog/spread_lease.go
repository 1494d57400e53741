package catalog

import (
	"stagefs/internal/lease"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// This file keeps or gives back the lease that a spread has taken on this node.

// leaseKey has an empty ID if the call takes no lease.
func (call *spreadCall) leaseKey() lease.Key {
	if call.Lease == "" && call.Job != "" {
		return lease.Key{UID: call.Who.UID, ID: string(lease.OfJob(call.Job))}
	}
	return lease.Key{UID: call.Who.UID, ID: string(call.Lease)}
}

// leasedScope returns what the request's lease holds of an item.
func (q *request) leasedScope(it *item) lease.Scope {
	scope := scopeOf(it.filter, q.Partial)
	if q.spreadID != "" {
		scope.Spreads = []string{q.spreadID}
	}
	return scope
}

// extendLease keeps a lease from running out on a node that has finished, while the client waits for the others.
func (p *part) extendLease() {
	if p.call.NoWait || !closed(p.finished) {
		return
	}
	c := p.q.c
	c.mu.Lock()
	defer c.mu.Unlock()
	c.leases.Restart(p.call.leaseKey(), c.now())
}

// keepLease also gives the lease its full time from now.
func (c *Catalog) keepLease(call spreadCall) error {
	key, id := call.leaseKey(), call.id()
	if key.ID == "" {
		return nil
	}
	c.mu.Lock()
	lasts := c.leases.KeepSpread(key, id)
	if lasts && call.Lead != "" {
		c.leases.Get(key).AddOtherNodes(call.Lead)
	}
	c.leases.Restart(key, c.now())
	c.mu.Unlock()
	if !lasts {
		return errLeaseEnded
	}
	_ = c.saveLease(key) // the lease loop tries again
	return nil
}

func (c *Catalog) giveBackLease(call spreadCall, reason text.Raw) {
	key, id := call.leaseKey(), call.id()
	if key.ID == "" {
		return
	}
	c.mu.Lock()
	for _, name := range c.leases.GiveBackSpread(key, id) {
		c.dropHoldLocked(key, name)
		if g := c.currentLocked(source.Name(name)); g != nil {
			g.unleased[key.UID] = "it is not leased, since its spread failed: " + reason
		}
	}
	c.mu.Unlock()
	_ = c.saveLease(key) // the lease loop tries again
}
