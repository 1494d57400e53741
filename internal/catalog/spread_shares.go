package catalog

import (
	"slices"

	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/spread"
)

// This file says which shares of a generation this node has. They are on record as splits.

// sharesLocked returns this node's shares of g, the newest first.
func (g *generation) sharesLocked() (shares []spread.Share) {
	for _, split := range slices.Backward(g.rec.Splits) {
		if share := split.Scope.Share; !share.IsZero() && !slices.ContainsFunc(shares, share.Equal) {
			shares = append(shares, share)
		}
	}
	return shares
}

func (g *generation) shares() []spread.Share {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	return g.sharesLocked()
}

// holdsShareLocked reports whether all of a share of g is local.
func (g *generation) holdsShareLocked() bool {
	held := func(s splitRecord) bool { return s.Complete && !s.Scope.Share.IsZero() }
	return !g.data.Damaged() && slices.ContainsFunc(g.rec.Splits, held)
}

// holdsLeasedShareLocked reports whether a lease holds a share of g that has been completed. Until then its files may follow the source.
func (g *generation) holdsLeasedShareLocked() bool {
	return slices.ContainsFunc(g.rec.Splits, func(s splitRecord) bool { return s.Complete && g.isLeasedShareLocked(s.Scope) })
}

func (g *generation) isLeasedShareLocked(files lease.Scope) bool {
	leases := func(key lease.Key) bool {
		return slices.ContainsFunc(g.c.leases.Scopes(key, lifecycle.Name(g.name)), files.SameFiles)
	}
	return !files.Share.IsZero() && slices.ContainsFunc(g.c.table.Leases(g.id), leases)
}
