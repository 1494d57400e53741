package catalog

import (
	"slices"

	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/spread"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

// This file applies users.max_leased, and the limit on the number of a user's leases.

// checkLeaseCount returns the error that taking the request's lease would meet now. A refresh or an --expect takes it last.
func (q *request) checkLeaseCount() error {
	if q.leasing == nil {
		return nil
	}
	q.c.mu.Lock()
	defer q.c.mu.Unlock()
	return q.c.leases.CanTake(q.leasing.key())
}

func (q *request) leaseIsLimited() bool {
	return q.leasing != nil && !isOperator(q.wish.who) && q.c.limitsLeases()
}

func (c *Catalog) limitsLeases() bool {
	limit := c.cfg().Users.MaxLeased
	return limit.Bytes != 0 || limit.Share != 0
}

// unmeasured returns the request's ID if it leases an item before the limit can be applied to all of that.
func (q *request) unmeasured(it *item) string {
	if !q.leaseIsLimited() || it.gen.frozen() {
		return ""
	}
	return q.id
}

// checkLeaseLimit returns a LimitError if the user would lease too much with all the request's
// items, as far as they are listed. The one that is blamed is then taken off the lease.
func (q *request) checkLeaseLimit(blamed *item, items []*item) error {
	if !q.leaseIsLimited() {
		return nil
	}
	c, key := q.c, q.wish.lease
	c.mu.Lock()
	counted := slices.DeleteFunc(slices.Clone(items), func(it *item) bool { return it.overLimit && it != blamed })
	for _, it := range counted {
		leasedBeforeInterruption := c.leases.UnmeasuredBy(key, lifecycle.Name(it.gen.name)) == q.id
		it.newlyLeased = it.newlyLeased || !c.table.HasLease(it.gen.id, key) || leasedBeforeInterruption
	}
	c.mu.Unlock()
	refusal := c.checkLeasedBytes(key.UID, blamed.gen, counted)
	if refusal != nil {
		q.unlease(blamed, refusal)
	}
	return refusal
}

// checkLeasedBytes returns a LimitError if a user's leases, with the items, hold too much.
func (c *Catalog) checkLeasedBytes(uid uint32, blamed *generation, items []*item) error {
	leased := map[source.Name]*generation{}
	c.mu.Lock()
	for l := range c.leases.All {
		for _, h := range l.Holds {
			if g := c.currentLocked(source.Name(h.Name())); g != nil && l.UID == uid {
				leased[g.name] = g
			}
		}
	}
	for _, it := range items {
		leased[it.gen.name] = it.gen
	}
	shares := map[*generation][]spread.Share{}
	for _, g := range leased {
		shares[g] = g.leasedSharesLocked(uid, items)
	}
	c.mu.Unlock()
	var bytes int64
	for g, shares := range shares {
		bytes += g.leasedBytes(shares)
	}
	most := c.cfg().Users.MaxLeased.Of(c.store.Usage().Capacity)
	if bytes <= most {
		return nil
	}
	return limitErrorf("with %s, user %d would lease %s or more, and the limit is %s (max_leased); release a lease, or read it without one",
		blamed, uid, units.Size(bytes), units.Size(most))
}

// unlease takes an item off the request's lease, unless an earlier request put it there for a job that may be running.
func (q *request) unlease(it *item, refusal error) {
	c, key := q.c, q.wish.lease
	c.mu.Lock()
	it.overLimit = true
	newlyLeased := it.newlyLeased
	c.mu.Unlock()
	if !newlyLeased {
		return
	}
	c.mu.Lock()
	it.gen.unleaseLocked(key, refusal)
	c.mu.Unlock()
	c.storeUnleased(key, refusal)
}

func (g *generation) unleaseLocked(key lease.Key, refusal error) {
	g.unleased[key.UID] = text.Raw("it is not leased: " + refusal.Error())
	if g.c.table.HasLease(g.id, key) {
		g.c.dropHoldLocked(key, lifecycle.Name(g.name))
	}
}

func (c *Catalog) storeUnleased(key lease.Key, refusal error) {
	c.log.Warn("a version was taken off a lease", "lease", key.ID, "error", refusal)
	_ = c.saveLease(key) // the lease loop tries again
}

// leaseWatch returns the check of the limit for an item whose size becomes known as it is listed, or nil.
func (q *request) leaseWatch(it *item, all []*item) func() error {
	if !q.leaseIsLimited() {
		return nil
	}
	checked := int64(-1)
	return func() error {
		bytes := it.gen.data.Totals().Bytes
		if bytes == checked {
			return nil
		}
		checked = bytes
		return q.checkLeaseLimit(it, all)
	}
}
