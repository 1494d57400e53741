package space

import (
	"cmp"
	"slices"
	"time"
)

// This file shares out the limited number of generations, which small versions use up long before the room.

// Member is a generation that has an owner.
type Member struct {
	ID       uint32
	Owner    uint32
	LastUsed time.Time
	// Held says that it cannot be evicted.
	Held bool
}

// Crowd is the generations on a node.
type Crowd []Member

func (c Crowd) byOwner() map[uint32]int {
	counts := map[uint32]int{}
	for _, m := range c {
		counts[m.Owner]++
	}
	return counts
}

// Share returns how many generations a user owns, and whether that is at least the average of those who own any.
func (c Crowd) Share(owner uint32) (owned int, large bool) {
	counts := c.byOwner()
	owned = counts[owner]
	return owned, owned > 0 && owned*len(counts) >= len(c)
}

// Thin returns up to most generations to evict, in order. Each is the least recently used of whoever has the most
// by then. Those who have less than the average lose none, even if all that the others have is held.
func (c Crowd) Thin(most int) (victims []uint32) {
	type ranked struct {
		Member
		owned int // by its owner, when its turn comes
	}
	counts := c.byOwner()
	owners := len(counts)
	var line []ranked
	for _, m := range slices.SortedStableFunc(slices.Values(c), func(a, b Member) int { return a.LastUsed.Compare(b.LastUsed) }) {
		if !m.Held {
			line = append(line, ranked{m, counts[m.Owner]})
			counts[m.Owner]--
		}
	}
	slices.SortStableFunc(line, func(a, b ranked) int { return cmp.Compare(b.owned, a.owned) })
	for _, next := range line {
		left := len(c) - len(victims)
		if belowAverage := next.owned*owners < left; belowAverage || len(victims) >= most {
			break
		}
		victims = append(victims, next.ID)
	}
	return victims
}
