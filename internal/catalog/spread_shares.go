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

// leasedSharesLocked returns what a user's leases and a request's items hold of g, or nil unless that is only shares.
func (g *generation) leasedSharesLocked(uid uint32, items []*item) (shares []spread.Share) {
	var scopes []lease.Scope
	for _, key := range g.c.table.Leases(g.id) {
		if key.UID != uid {
			continue
		}
		held := g.c.leases.Scopes(key, lifecycle.Name(g.name))
		if onAll := len(held) == 0; onAll {
			return nil
		}
		scopes = append(scopes, held...)
	}
	for _, it := range items {
		if it.gen == g {
			scopes = append(scopes, scopeOf(it.filter, false))
		}
	}
	for _, scope := range scopes {
		if scope.Share.IsZero() {
			return nil
		}
		if !slices.ContainsFunc(shares, scope.Share.Equal) {
			shares = append(shares, scope.Share)
		}
	}
	return shares
}

// leasedBytes is what leases on some shares of g count against users.max_leased. Until a share is measured it counts as an even one.
func (g *generation) leasedBytes(shares []spread.Share) (bytes int64) {
	whole := g.data.Totals().Bytes
	if len(shares) == 0 || g.frozen() { // a lease keeps all of a ready version
		return whole
	}
	splits := g.record().Splits
	for _, share := range shares {
		measured := slices.IndexFunc(splits, func(s splitRecord) bool { return s.Bytes > 0 && s.Scope.Share.Equal(share) })
		switch {
		case measured >= 0:
			bytes += splits[measured].Bytes
		case slices.Contains(share.Nodes, share.Node):
			bytes += whole / int64(len(share.Nodes))
		}
	}
	return min(bytes, whole)
}
