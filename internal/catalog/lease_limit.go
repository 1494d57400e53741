package catalog

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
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
	return q.wish.request
}

// checkLeaseLimit returns a LimitError if the user would lease too much with all the request's
// items, as far as they are listed. The one that is blamed is then taken off the lease.
func (q *request) checkLeaseLimit(blamed *item, items []*item) error {
	if !q.leaseIsLimited() || blamed.staysAccepted() {
		return nil
	}
	c, key := q.c, q.wish.lease
	c.mu.Lock()
	counted := slices.DeleteFunc(slices.Clone(items), func(it *item) bool { return it.overLimit && it != blamed })
	for _, it := range counted {
		leasedBeforeInterruption := c.leases.UnmeasuredBy(key, lifecycle.Name(it.gen.name)) == q.wish.request
		it.newlyLeased = it.newlyLeased || !c.table.HasLease(it.gen.id, key) || leasedBeforeInterruption
	}
	c.mu.Unlock()
	refusal := c.checkLeasedBytes(key.UID, blamed.gen, counted)
	if refusal != nil {
		q.unlease(blamed, refusal)
	}
	return refusal
}

// settleLeaseLimit is checkLeaseLimit for an item whose listing is complete. Once that has passed, no version that grows later can displace it.
func (q *request) settleLeaseLimit(it *item, items []*item) error {
	if !q.leaseIsLimited() {
		return nil
	}
	if unmeasured := it.isSplit() && it.coverage.Load() == nil; unmeasured {
		return q.checkLeaseLimit(it, items) // checkListing measures it, and nothing is evicted before the next call
	}
	c, key := q.c, q.wish.lease
	c.measuring.Lock()
	defer c.measuring.Unlock()
	bytes := it.leasedBytes()
	if err := q.checkLeaseLimit(it, items); err != nil {
		return err
	}
	it.acceptedBytes.Store(&bytes)
	c.mu.Lock()
	if it.deferred {
		c.promised[it] = q
	}
	isNews := c.table.HasLease(it.gen.id, key) && c.leases.SetMeasured(key, lifecycle.Name(it.gen.name), q.wish.request)
	c.mu.Unlock()
	if isNews {
		_ = c.saveLease(key) // the lease loop tries again
	}
	return nil
}

// staysAccepted reports whether the item has passed the limit and not grown since. Others' data may have gone for it.
// A split is measured once, so what it seems to gain after that is others' doing.
func (it *item) staysAccepted() bool {
	accepted := it.acceptedBytes.Load()
	return accepted != nil && (it.isSplit() || it.leasedBytes() <= *accepted)
}

func (q *request) dropPromises() {
	q.c.mu.Lock()
	defer q.c.mu.Unlock()
	maps.DeleteFunc(q.c.promised, func(_ *item, other *request) bool { return other == q })
}

// promisedLocked returns the items that a user's requests in progress will lease.
func (c *Catalog) promisedLocked(uid uint32) (items []*item) {
	for it, q := range c.promised {
		if q.wish.lease.UID == uid {
			items = append(items, it)
		}
	}
	return items
}

// leasedVersion is a generation that counts towards a user's limit.
type leasedVersion struct {
	g *generation
	// measured says that it has been found to be within the limit. The others stand in line, by taken and then by position.
	measured bool
	taken    time.Time
	position int // in its lease
	scopes   []lease.Scope
}

func (v leasedVersion) compare(other leasedVersion) int {
	switch {
	case v.measured == other.measured:
		return cmp.Or(v.taken.Compare(other.taken), cmp.Compare(v.position, other.position), cmp.Compare(v.g.id, other.g.id))
	case v.measured:
		return -1
	}
	return 1
}

// leasedVersionsLocked returns what a user's leases hold, each generation once, and first what has the best claim to stay.
func (c *Catalog) leasedVersionsLocked(uid uint32) []leasedVersion {
	best := map[*generation]leasedVersion{}
	for l := range c.leases.All {
		for i, h := range l.Holds {
			g := c.currentLocked(source.Name(h.Name()))
			if g == nil || l.UID != uid {
				continue
			}
			v := leasedVersion{g: g, measured: h.UnmeasuredBy == "", taken: l.Taken, position: i}
			if have, ok := best[g]; !ok || v.compare(have) < 0 {
				best[g] = v
			}
		}
	}
	return slices.SortedFunc(maps.Values(best), leasedVersion.compare)
}

// checkLeasedBytes returns a LimitError if a user's leases, with blamed and the items, hold too much. Of the versions
// that are still being measured, it counts only those that came before blamed and fit: the others are to be refused themselves.
func (c *Catalog) checkLeasedBytes(uid uint32, blamed *generation, items []*item) error {
	c.mu.Lock()
	items = slices.Concat(c.promisedLocked(uid), items)
	own := map[source.Name]*generation{}
	for _, it := range items {
		own[it.gen.name] = it.gen
	}
	own[blamed.name] = blamed
	var counted []leasedVersion
	afterBlamed := false
	for _, v := range c.leasedVersionsLocked(uid) {
		afterBlamed = afterBlamed || v.g == blamed
		if own[v.g.name] == nil && (v.measured || !afterBlamed) {
			counted = append(counted, v)
		}
	}
	for _, g := range own {
		counted = append(counted, leasedVersion{g: g, measured: true})
	}
	for i, v := range counted {
		counted[i].scopes = v.g.leasedScopesLocked(uid, items)
	}
	c.mu.Unlock()
	var bytes int64
	most := c.cfg().Users.MaxLeased.Of(c.store.Usage().Capacity)
	for _, v := range counted {
		if size := v.g.leasedBytes(v.scopes); v.measured || bytes+size <= most {
			bytes += size
		}
	}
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
	checked, settled := int64(-1), false
	return func() error {
		if !settled && it.gen.fetcher.Listed() {
			settled = true
			return q.settleLeaseLimit(it, all)
		}
		bytes := it.leasedBytes()
		if bytes == checked {
			return nil
		}
		checked = bytes
		return q.checkLeaseLimit(it, all)
	}
}
