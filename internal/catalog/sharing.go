package catalog

import (
	"stagefs/internal/lifecycle"
	"stagefs/internal/pool"
	"stagefs/stager"
)

// sharing is a generation's side of stager.Sharing.
type sharing struct{ g *generation }

func (s sharing) MayShare() bool { return !s.g.guard.JudgesAll() }

func (s sharing) Filling() bool {
	g := s.g
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	return g.run != nil || len(g.tasks) > 0
}

func (s sharing) CompleteSplits() (splits []stager.Filter) {
	for _, split := range s.g.record().Splits {
		if split.Complete {
			splits = append(splits, s.g.c.filterOf(split.Scope))
		}
	}
	return splits
}

// Supplied counts a peer's read as use of a share, whose readers are on other nodes.
func (s sharing) Supplied() {
	if len(s.g.shares()) > 0 {
		s.g.touch()
	}
}

// Locals returns the generations that peers may use, the oldest first.
func (c *Catalog) Locals() (locals []pool.Local) {
	for _, g := range c.generations() {
		if g.state() != lifecycle.Dormant {
			locals = append(locals, g.fetcher.Local())
		}
	}
	return locals
}

// announceToPool has the pool offer new data at once. A peer that starts to stage settles its roster sooner than the pool would look.
func (c *Catalog) announceToPool() {
	if c.opt.Pool != nil {
		c.opt.Pool.Changed()
	}
}
