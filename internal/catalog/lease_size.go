package catalog

import (
	"slices"

	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
)

// This file says how much of a version counts against users.max_leased.

// isSplit reports whether some files are a part of a version that a user has chosen, unlike a share.
func isSplit(files lease.Scope) bool { return !files.All() && files.Share.IsZero() }

// leasedScopesLocked returns the splits and shares of g that a user's leases and a request's items hold.
// It returns nil if they hold all of g, or more splits than g remembers the sizes of.
func (g *generation) leasedScopesLocked(uid uint32, items []*item) (distinct []lease.Scope) {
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
		if !slices.ContainsFunc(distinct, scope.SameFiles) {
			distinct = append(distinct, scope)
		}
		if scope.All() || isSplit(scope) && len(distinct) > maxSplits {
			return nil
		}
	}
	return distinct
}

// leasedBytes is what leases on some splits and shares of g count, or with none, on all of it. Until it is measured, a
// share counts as an even one, and a split as all that is local of g. What others have only listed counts for no split.
func (g *generation) leasedBytes(scopes []lease.Scope) int64 {
	totals := g.data.Totals()
	if len(scopes) == 0 || g.frozen() { // a lease keeps all of a ready version
		return totals.Bytes
	}
	var bytes, atLeast int64
	splits := g.record().Splits
	for _, scope := range scopes {
		switch measured, share := measuredBytes(splits, scope), scope.Share; {
		case measured > 0:
			bytes += measured
		case share.IsZero():
			atLeast = totals.LocalBytes
		case slices.Contains(share.Nodes, share.Node):
			bytes += totals.Bytes / int64(len(share.Nodes))
		}
	}
	return min(max(bytes, atLeast), totals.Bytes)
}

// measuredBytes returns the largest size that any user's stage has found for some files, or 0.
func measuredBytes(splits []splitRecord, files lease.Scope) (bytes int64) {
	for _, s := range splits {
		if s.Scope.SameFiles(files) {
			bytes = max(bytes, s.Bytes)
		}
	}
	return bytes
}

func (it *item) isSplit() bool { return isSplit(scopeOf(it.filter, false)) }

func (it *item) leasedBytes() int64 {
	if it.filter.All() {
		return it.gen.leasedBytes(nil)
	}
	return it.gen.leasedBytes([]lease.Scope{scopeOf(it.filter, false)})
}
