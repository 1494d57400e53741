package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/units"
	"stagefs/stager"
)

// roomError explains to the owner of some tasks why they do not fit. hs may be nil.
// It may ask the NAS, so the caller holds no lock.
func (c *Catalog) roomError(tasks []*task, hs *holdings) error {
	usage := c.store.Usage()
	e := &RoomError{Limit: "the cache's capacity is " + units.Size(usage.Capacity) + " (for data and its index)", Split: !tasks[0].filter.All()}
	e.Share = !tasks[0].filter.Share().IsZero()
	if usage.SetAside > 0 {
		e.Limit += ", lowered from " + units.Size(usage.Capacity+usage.SetAside) + " to leave the disk room for checkpoints"
	}
	if usage.DiskFull && usage.NoInodes {
		e.Limit = "the cache disk has too few free inodes"
	} else if usage.DiskFull {
		e.Limit = "the cache disk has only " + units.Size(usage.DiskFree) + " free, which is kept for min_free and the index"
	}
	var names []string
	for _, t := range tasks {
		names = append(names, t.g.String())
		e.Missing += t.run.shortfall.Bytes
		if e.Split {
			e.Holders = append(e.Holders, t.describeOtherFiles()...)
		} else {
			e.Bytes += t.run.shortfall.Bytes + t.g.data.Totals().LocalBytes
		}
	}
	e.What = strings.Join(names, " with ")
	if hs == nil {
		hs = &holdings{all: c.holders(&admission{c: c, filling: tasks[0].filling, began: c.now()})}
	}
	holders, evictable := c.describeHolders(hs.all, tasks[0])
	e.Holders, e.Evictable = append(e.Holders, holders...), evictable
	return e
}

// describeOtherFiles names what the version of a split has beside that split, if anything.
func (t *task) describeOtherFiles() []string {
	bytes, _ := t.g.fetcher.Surplus([]stager.Filter{t.filter}) // what cannot be measured is not named
	if bytes == 0 {
		return nil
	}
	return []string{fmt.Sprintf("other files of %s (%s; %s)", t.g, units.Size(bytes), t.whyOtherFilesStay())}
}

func (t *task) whyOtherFilesStay() string {
	g, c := t.g, t.g.c
	ownFiles := scopeOf(t.filter, false)
	holdsOthers := func(s lease.Scope) bool { return s.HoldsRoom() && !ownFiles.Covers(s) }
	c.mu.Lock()
	defer c.mu.Unlock()
	leases := slices.DeleteFunc(c.table.Leases(g.id), func(key lease.Key) bool {
		return !slices.ContainsFunc(c.leases.Scopes(key, lifecycle.Name(g.name)), holdsOthers)
	})
	switch {
	case len(leases) > 0:
		return c.describeLeases(leases, t.who) + " holds some or all of them"
	case c.table.Pinned(g.id):
		return "it is pinned"
	case slices.ContainsFunc(g.tasks, func(other *task) bool { return !other.filter.Equal(t.filter) }):
		return "they are being staged"
	}
	return "dropping them would not be enough"
}

// obstacle is a generation whose room a request cannot have.
type obstacle struct {
	g     *generation
	bytes int64
	inUse string // why it is open, if it is
}

// obstacles returns those of a filling, the largest first, and the size of the data that may go.
// Room that is promised to a generation counts as taken.
func (c *Catalog) obstacles(all []holding, f *filling) (list []obstacle, evictable int64) {
	taken, inUse := map[*generation]int64{}, map[*generation]string{}
	for _, h := range all {
		bytes := h.g.data.Charge()
		switch {
		case h.own:
		case !h.Held || h.mayShed() && len(h.keep) == 0:
			evictable += bytes
		default:
			evictable += h.Surplus
			taken[h.g], inUse[h.g] = max(bytes-h.Surplus, 0), h.inUse
		}
	}
	for _, g := range c.generations() {
		c.mu.Lock()
		own, awaited := g.filledByLocked(f), g.aheadOfLocked(f)
		c.mu.Unlock()
		if bytes := taken[g] + max(g.data.Promised(), awaited); bytes > 0 && !own {
			list = append(list, obstacle{g: g, bytes: bytes, inUse: inUse[g]})
		}
	}
	slices.SortStableFunc(list, func(a, b obstacle) int { return cmp.Compare(b.bytes, a.bytes) })
	return list, evictable
}

// describeHolders names the largest holders that the asker may know of, and sums up the others.
// evictable is the size of the data that nothing holds.
func (c *Catalog) describeHolders(all []holding, asker *task) (lines []string, evictable int64) {
	const maxNamed = 5
	list, evictable := c.obstacles(all, asker.filling)
	known := asker.mayKnow(list)
	var unnamed, unnamedCount int64
	for i, o := range list {
		switch {
		case o.g.name == asker.g.name && o.g.Current():
			lines = append(lines, fmt.Sprintf("its present copy (%s), which serves until the refresh ends unless you evict it first", units.Size(o.bytes)))
		case len(lines) < maxNamed && known[i]:
			lines = append(lines, fmt.Sprintf("%s (%s; %s)", o.g, units.Size(o.bytes), cmp.Or(o.inUse, o.g.whyHeld(asker.who))))
		default:
			unnamed += o.bytes
			unnamedCount++
		}
	}
	if unnamedCount > 0 {
		lines = append(lines, fmt.Sprintf("other versions that are leased, pinned or in use (%d, with %s)", unnamedCount, units.Size(unnamed)))
	}
	return lines, evictable
}

// mayKnow reports for each obstacle whether the task's user may hear its name. If someone waits
// for the error, the source is asked about the largest of those that the user has never entered.
func (t *task) mayKnow(list []obstacle) []bool {
	const maxAsked = 16
	known := make([]bool, len(list))
	var questions sync.WaitGroup
	for i, o := range list {
		known[i] = o.g.guard.KnownTo(t.who)
		if !known[i] && i < maxAsked && t.job && !t.looking {
			questions.Go(func() { known[i] = o.g.offeredTo(t.who) })
		}
	}
	questions.Wait()
	return known
}

// offeredTo reports whether the source shows g's name to who and lets them read it, as status requires.
func (g *generation) offeredTo(who source.Identity) bool {
	ctx, cancel := context.WithTimeout(g.c.ctx, fallbackAfter(g.source))
	defer cancel()
	offers, _ := g.c.offers(ctx, who, g.name.Dataset) // without an answer it is not named
	offered := slices.ContainsFunc(offers, func(t target) bool { return t.Name == g.name || t.Version == "" })
	return offered && g.guard.Admit(ctx, who) == nil
}

// whyHeld says what keeps g from eviction, in words that who may hear.
func (g *generation) whyHeld(who source.Identity) string {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	held, ok := errors.AsType[*lifecycle.HeldError](g.c.table.CanRetire(lifecycle.Evicted, g.id))
	switch {
	case !ok:
		return "it is in use"
	case held.By == lifecycle.ByLease:
		return g.c.describeLeases(g.c.table.Leases(g.id), who) + " holds it"
	}
	return held.Error()
}
