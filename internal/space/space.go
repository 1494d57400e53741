// Package space decides whether a request fits in the cache, and whose data goes for it.
//
// The whole answer is worked out before anything is evicted, so a request that
// cannot be met costs nobody anything. The package does no I/O: its caller
// measures, and carries out the plan.
package space

import (
	"cmp"
	"slices"
	"time"
)

// Worth orders the data that may go, from the first to the last.
type Worth int

// The classes of data.
const (
	// Unnamed is a generation that no path means.
	Unnamed Worth = iota
	// Unwanted was refused for its size, or only looked at.
	Unwanted
	Ordinary
	// Kept is kept by a rule.
	Kept
)

// Holder is a generation that takes room.
type Holder struct {
	ID       uint32
	Worth    Worth
	LastUsed time.Time
	// Frees is the room that evicting it alone would give.
	Frees int64
	// Group is the same for generations that may share files.
	Group string
	// Held says that it cannot be evicted: it is pinned, leased, open or being worked on.
	Held bool
	// Surplus is the room that it gives up although it is held: data that was refused for its size.
	Surplus int64
	// SharesSurplus says that it gives up files too which others of its group have, and which Surplus leaves out.
	SharesSurplus bool
	// Undecided says that it is held by a request that may yet be refused, or is about to end.
	Undecided bool
	// BeingRead says that it was read in the last minute.
	BeingRead bool
}

func (h Holder) givesUpLinks() bool { return !h.Held || h.SharesSurplus }

// Cache is who holds the room.
type Cache struct {
	Holders []Holder
	// Shared is, for a group, the further room that comes free once all of it that is not held has gone.
	Shared map[string]int64
	// SharedSurplus is the room that comes free beyond that, once those that share their surplus have given it up as well.
	SharedSurplus map[string]int64
}

// Request is a need for room.
type Request struct {
	// Short is how much must be freed.
	Short int64
	// Ahead is the room that older requests wait for. A request that would leave them none does not fit.
	Ahead int64
	// Patient waits before it evicts wanted data, which might not have to go once another request has been refused.
	Patient bool
	// Partial takes whatever can be had, if that is not enough.
	Partial bool
	// Polite is for a run that nobody waits for. It takes nothing that is being read or that a rule keeps.
	Polite bool
}

// Outcome is the verdict on a request.
type Outcome int

// The outcomes.
const (
	// Fits means that there is room once the plan's steps, if any, are taken.
	Fits Outcome = iota
	// FitsInPart means that the steps give a partial request some more room, and not enough.
	FitsInPart
	// Wait means that it would fit, or at less cost, if undecided holders let go. Ask again later.
	Wait
	DoesNotFit
)

// Step frees one holder's room.
type Step struct {
	ID uint32
	// Shed says that the generation stays and only gives up its surplus. Otherwise it is evicted.
	Shed bool
}

// Plan is the answer of Choose. Only Fits and FitsInPart have steps.
type Plan struct {
	Outcome Outcome
	Steps   []Step
}

// Choose returns the least valuable holders that together give a request its room.
func (c Cache) Choose(r Request) Plan {
	if r.Short <= 0 {
		return Plan{Outcome: Fits}
	}
	victims := c.victims(r.Polite)
	available := c.freedBy(victims) - r.Ahead
	switch {
	case available >= r.Short:
		chosen := c.fewest(victims, r.Short)
		evictsWanted := chosen[len(chosen)-1].Worth > Unwanted
		if r.Patient && evictsWanted {
			return Plan{Outcome: Wait}
		}
		return Plan{Outcome: Fits, Steps: steps(chosen)}
	case r.Partial && available > 0:
		return Plan{Outcome: FitsInPart, Steps: steps(c.fewest(victims, available))}
	case !r.Partial && available+c.undecided() >= r.Short:
		return Plan{Outcome: Wait}
	}
	return Plan{Outcome: DoesNotFit}
}

// Spare returns how much more the request could ask for and still fit. It is negative if it does not fit.
func (c Cache) Spare(r Request) int64 { return c.freedBy(c.victims(r.Polite)) - r.Ahead - r.Short }

// victims returns the holders that may give up room, in the order in which they do.
func (c Cache) victims(polite bool) []Holder {
	victims := slices.DeleteFunc(slices.Clone(c.Holders), func(h Holder) bool {
		immovable := h.Held && h.Surplus == 0 && !h.SharesSurplus
		spared := polite && (h.Worth == Kept || h.BeingRead)
		return immovable || spared
	})
	slices.SortStableFunc(victims, func(a, b Holder) int {
		return cmp.Or(cmp.Compare(a.Worth, b.Worth), a.LastUsed.Compare(b.LastUsed))
	})
	return victims
}

func (c Cache) freedBy(victims []Holder) (bytes int64) {
	staying, linked := map[string]int{}, map[string]int{}
	for _, h := range c.Holders {
		if !h.Held {
			staying[h.Group]++
		}
		if h.givesUpLinks() {
			linked[h.Group]++
		}
	}
	for _, h := range victims {
		if h.givesUpLinks() {
			linked[h.Group]--
			if linked[h.Group] == 0 {
				bytes += c.SharedSurplus[h.Group]
			}
		}
		if h.Held {
			bytes += h.Surplus
			continue
		}
		bytes += h.Frees
		staying[h.Group]--
		if staying[h.Group] == 0 {
			bytes += c.Shared[h.Group]
		}
	}
	return bytes
}

// fewest returns the first victims that free enough, less those that the later ones make
// unnecessary: if a large version must go anyway, a small colder one may stay.
func (c Cache) fewest(victims []Holder, short int64) []Holder {
	count := 1
	for c.freedBy(victims[:count]) < short {
		count++
	}
	chosen := victims[:count]
	for i := count - 2; i >= 0; i-- {
		without := slices.Delete(slices.Clone(chosen), i, i+1)
		if c.freedBy(without) >= short {
			chosen = without
		}
	}
	return chosen
}

func (c Cache) undecided() (bytes int64) {
	for _, h := range c.Holders {
		if h.Held && h.Undecided {
			bytes += max(h.Frees-h.Surplus, 0)
		}
	}
	return bytes
}

func steps(victims []Holder) []Step {
	list := make([]Step, len(victims))
	for i, h := range victims {
		list[i] = Step{ID: h.ID, Shed: h.Held}
	}
	return list
}
