package cache

import "slices"

// claim is room that is set aside for one generation. It is guarded by space.mu.
type claim struct {
	left  int64
	drawn int64 // by reservations that have not ended
	// listed is the generation's uncharged index when it claimed. That counts against
	// its own writes, so others must leave it free as well for the claim to be of use.
	listed int64
}

func (c *claim) draw(bytes int64) {
	bytes = min(bytes, c.left)
	c.left -= bytes
	c.drawn += bytes
}

// settle takes back what a reservation drew and did not write.
func (c *claim) settle(reserved, written int64) {
	drawn := min(reserved, c.drawn)
	c.drawn -= drawn
	c.left = max(c.left+drawn-written, 0)
}

// Claim sets room aside for g's writes, in place of any earlier claim. A claim of 0 ends it, and so
// do Evict and Drop. The room need not exist yet: whatever is freed later goes to claims first.
func (g *Generation) Claim(bytes int64) {
	sp := &g.store.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	if bytes <= 0 || g.Evicted() || g.dropped.Load() {
		delete(sp.claims, g)
		return
	}
	sp.claims[g] = &claim{left: bytes, listed: g.account.weight.listed()}
}

// Claimed returns what is left of g's claim.
func (g *Generation) Claimed() int64 {
	sp := &g.store.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	if c := sp.claims[g]; c != nil {
		return c.left
	}
	return 0
}

// Promised returns the part of g's claim that is not written yet, whether or not a write has reserved it.
func (g *Generation) Promised() int64 {
	sp := &g.store.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	if c := sp.claims[g]; c != nil {
		return c.left + c.drawn
	}
	return 0
}

// RoomFor returns the room that the generations could fill together: their own claims are
// theirs, and their own listings count against them. It is negative if others have claimed
// more than there is, so that a need less RoomFor is what must be freed.
func (s *Store) RoomFor(gens ...*Generation) int64 {
	<-s.space.sized
	s.space.mu.Lock()
	defer s.space.mu.Unlock()
	s.refresh(0)
	return s.roomFor(gens...)
}

func (s *Store) roomFor(gens ...*Generation) int64 {
	var claimed, listed int64
	for i, g := range gens {
		if !slices.Contains(gens[:i], g) {
			listed += g.account.weight.listed()
		}
	}
	for g, c := range s.space.claims {
		if c.left > 0 && !slices.Contains(gens, g) {
			claimed += c.left
			listed += min(c.listed, g.account.weight.listed())
		}
	}
	return min(s.rooms(listed)) - claimed
}

// fits reports whether g may write so much. Within its claim it need not leave room for
// other claims, or one that still waits for an eviction would stop a run that has its room.
func (g *Generation) fits(bytes int64) bool {
	s := g.store
	if c := s.space.claims[g]; c != nil && bytes <= c.left {
		return bytes <= min(s.rooms(g.account.weight.listed()))
	}
	return bytes <= s.roomFor(g)
}
