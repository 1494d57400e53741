package catalog

import (
	"slices"

	"stagefs/cache"
	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/space"
	"stagefs/stager"
)

// This file describes to package space who holds the cache's room.

// holding is a generation that has data.
type holding struct {
	space.Holder
	g *generation
	// sheds says that it gives up its data, but for what keep picks, although it is held.
	sheds bool
	keep  []stager.Filter
	// filling says that it does so although it is being filled.
	filling bool
	// own says that it does so for a split of itself.
	own   bool
	inUse string // why it is open, if it is
}

// holdings is the cache as one request sees it.
type holdings struct {
	space.Cache
	all []holding
}

// holders lists the generations with data. Of the admission's own, it lists those that can shed some for it. a may be nil.
func (c *Catalog) holders(a *admission) (all []holding) {
	withData := slices.DeleteFunc(c.generations(), func(g *generation) bool { return !g.takesRoom() })
	if a != nil {
		capacity := c.store.Usage().Capacity
		for _, g := range withData {
			g.checkSize(capacity)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, g := range withData {
		h := holding{g: g, Holder: space.Holder{ID: g.id, Group: g.name.Dataset, LastUsed: g.LastUsed()}}
		h.own = a != nil && a.owns(g)
		h.filling = a != nil && !h.own && a.standingLocked(g) == futile
		h.keep, h.sheds = h.sheddableLocked()
		if h.own && (!h.sheds || !a.needsSplitOf(g)) {
			continue
		}
		h.Held = c.table.CanRetire(lifecycle.Evicted, g.id) != nil
		shedsRefused := h.sheds && g.leasedPartLocked(h.filling).refused
		switch {
		case !g.Current():
			h.Worth = space.Unnamed
		case shedsRefused || g.rec.LookedAt:
			h.Worth = space.Unwanted
		case c.table.Rule(g.id) != "":
			h.Worth, h.BeingRead = space.Kept, g.BeingRead()
		default:
			h.Worth, h.BeingRead = space.Ordinary, g.BeingRead()
		}
		if a != nil {
			h.inUse = a.inUse[g.id]
			h.Held = h.Held || h.inUse != ""
			h.Undecided = !h.own && a.standingLocked(g) == undecided
		}
		all = append(all, h)
	}
	return all
}

// takesRoom is also true of an archive that is being unpacked, which stores thousands of members before it indexes them.
func (g *generation) takesRoom() bool {
	return !g.data.Evicted() && (!g.onlyListed() || g.fetcher.IsArchive() && g.staging())
}

// sheddableLocked reports whether the holder has data that holds no room against the request, and returns the splits
// in it that stay. The orders in progress keep all of it, unless they are futile or the room is for one of them.
func (h *holding) sheddableLocked() (keep []stager.Filter, sheds bool) {
	g := h.g
	inProgress := g.run != nil || len(g.tasks) > 0
	switch {
	case g.frozen():
		return nil, false
	case h.own:
		return g.sheddableForSplitLocked()
	case g.claimed || inProgress && !h.filling:
		return nil, false
	}
	leased := g.leasedPartLocked(h.filling)
	return leased.splits, leased.refused
}

// sheddableForSplitLocked reports whether g gives a split of itself the room of its other files, and returns the
// splits that stay: those that are leased or ordered. The caller has g's turn, so none is being fetched.
func (g *generation) sheddableForSplitLocked() (keep []stager.Filter, sheds bool) {
	leased := g.leasedPartLocked(false)
	if leased.whole || g.c.table.Pinned(g.id) && !leased.refused {
		return nil, false
	}
	keep = leased.splits
	for _, t := range g.tasks {
		switch {
		case t.filter.All() && (t.partial || !leased.refused):
			return nil, false
		case !t.filter.All() && !slices.ContainsFunc(keep, t.filter.Equal):
			keep = append(keep, t.filter)
		}
	}
	return keep, true
}

// leasedPart is what the leases on a generation hold room for: the whole of it, or some splits.
type leasedPart struct {
	whole  bool
	splits []stager.Filter
	// refused says that it has other data too, which was refused for its size or only looked at.
	refused bool
}

// leasedPartLocked leaves out what did not fit. With filling, the orders in progress count as refused.
func (g *generation) leasedPartLocked(filling bool) leasedPart {
	part := leasedPart{refused: g.rec.Oversize || g.rec.LookedAt || filling}
	for _, key := range g.c.table.Leases(g.id) {
		for _, scope := range g.c.leases.Scopes(key, lifecycle.Name(g.name)) {
			filter := g.c.filterOf(scope)
			if scope.Refused {
				part.refused = true
				filter = filter.IndexedBelow(scope.FittedBelow)
			}
			switch {
			case !scope.HoldsRoom() || filling && scope.All() && !scope.Partial:
				part.refused = true
			case scope.All():
				return leasedPart{whole: true}
			case !slices.ContainsFunc(part.splits, filter.Equal):
				part.splits = append(part.splits, filter)
			}
		}
	}
	return part
}

// setRefused records, in each lease that asked for some files of g, whether they fitted.
func (g *generation) setRefused(files stager.Filter, refused bool) {
	g.editLeases(func(key lease.Key) bool {
		return g.c.leases.SetRefused(key, lifecycle.Name(g.name), scopeOf(files, false), refused)
	})
}

// setFitted records, in each lease that asked for some files of g, that all of them are local.
func (g *generation) setFitted(files stager.Filter) {
	g.setRefused(files, false)
	// Any other split has had its directories listed, so it gains no file under a lease.
	mayGrow := files.List() != nil && !g.frozen()
	if !mayGrow {
		return
	}
	next, err := g.data.NextSerial()
	if err != nil { // the index is gone, and its data with it
		return
	}
	g.editLeases(func(key lease.Key) bool {
		return g.c.leases.SetFitted(key, lifecycle.Name(g.name), scopeOf(files, false), next)
	})
}

// editLeases calls edit for each lease on g, with Catalog.mu held, and stores those that it has changed.
func (g *generation) editLeases(edit func(lease.Key) (changed bool)) {
	c := g.c
	c.mu.Lock()
	changed := slices.DeleteFunc(c.table.Leases(g.id), func(key lease.Key) bool { return !edit(key) })
	c.mu.Unlock()
	for _, key := range changed {
		_ = c.saveLease(key) // the lease loop tries again
	}
}

// survey measures on the disk what each holder would free. a may be nil.
func (c *Catalog) survey(a *admission) *holdings {
	hs := &holdings{all: c.holders(a), Cache: space.Cache{Shared: map[string]int64{}, SharedSurplus: map[string]int64{}}}
	free, shedders := map[string][]*cache.Generation{}, map[string][]*holding{}
	for i := range hs.all {
		h := &hs.all[i]
		if !h.Held || h.Undecided {
			h.Frees = c.store.Yield(h.g.data)
		}
		if !h.Held {
			free[h.Group] = append(free[h.Group], h.g.data)
			hs.Shared[h.Group] -= h.Frees
		} else if h.mayShed() {
			h.Surplus, _ = h.g.fetcher.Surplus(h.keep) // one that cannot be measured is left alone
			shedders[h.Group] = append(shedders[h.Group], h)
		}
	}
	for group, members := range shedders {
		hs.SharedSurplus[group] = sharedSurplus(members, free[group])
	}
	for _, h := range hs.all {
		hs.Holders = append(hs.Holders, h.Holder)
	}
	for group, members := range free {
		if len(members) == 1 {
			delete(hs.Shared, group)
		} else {
			hs.Shared[group] = max(hs.Shared[group]+c.store.Yield(members...), 0)
		}
	}
	return hs
}

func (h *holding) mayShed() bool { return h.sheds && h.inUse != reasonChanged }

// sharedSurplus measures the files that go only if a dataset's shedders shed
// and its free generations are evicted, and marks the shedders that have any.
func sharedSurplus(shedders []*holding, free []*cache.Generation) int64 {
	if len(shedders)+len(free) == 1 {
		return 0
	}
	links := cache.Links{}
	for _, data := range free {
		_, _ = data.CountLinks(links, nil) // only a picker can fail
	}
	byEviction := links.Freed()
	for _, h := range shedders {
		h.SharesSurplus, _ = h.g.fetcher.CountLinks(links, h.keep) // one that cannot be measured is left alone
	}
	return links.Freed() - byEviction
}

// Room estimates what one more version could take, after evictions. It does not look at the disk.
func (c *Catalog) Room() int64 {
	room := c.store.Usage().Room
	for _, h := range c.holders(nil) {
		if !h.Held || h.sheds && len(h.keep) == 0 {
			room += h.g.data.Charge()
		}
	}
	return room
}
