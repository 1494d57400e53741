package catalog

import (
	"slices"

	"stagefs/internal/api"
	"stagefs/internal/lease"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

// This file remembers the splits of a generation that is not ready, so that status need not go through its index.

// maxSplits is how many of a generation's splits are remembered, beside its leased shares.
const maxSplits = 64

// splitRecord is one user's split, as its last stage left it.
type splitRecord struct {
	UID      uint32      `json:"uid"`
	Scope    lease.Scope `json:"scope"`
	Complete bool        `json:"complete,omitempty"`
	// Losses is the generation's count of them when Complete was last known to be true.
	Losses uint64 `json:"losses,omitempty"`

	Files        int64      `json:"files,omitempty"`
	Bytes        int64      `json:"bytes,omitempty"`
	Missing      int64      `json:"missing,omitempty"`
	FirstMissing []text.Raw `json:"first_missing,omitempty"`
	Unmatched    text.Raw   `json:"unmatched,omitempty"` // the error, if a pattern or the list found nothing

	inProgress int // orders that are at work on it
}

func (s *splitRecord) setCoverage(found stager.Coverage) {
	s.Files, s.Bytes, s.Missing, s.FirstMissing = found.Files, found.Bytes, found.Missing, found.FirstMissing
}

// editSplit changes a split's record, and makes it the newest. Copies of g's record are read without a lock, so it makes a new slice.
func (g *generation) editSplit(who source.Identity, filter stager.Filter, change func(*splitRecord)) {
	if filter.All() || g.frozen() {
		return
	}
	g.edit(func(rec *record) {
		split, splits := splitRecord{UID: who.UID, Scope: scopeOf(filter, false)}, slices.Clone(rec.Splits)
		if i := slices.IndexFunc(splits, func(s splitRecord) bool { return s.UID == split.UID && s.Scope.SameFiles(split.Scope) }); i >= 0 {
			split = splits[i]
			splits = slices.Delete(splits, i, i+1)
		}
		change(&split)
		rec.Splits = g.trimSplitsLocked(append(splits, split))
		g.mirror() // a share may have become complete
	})
}

// trimSplitsLocked forgets the oldest splits. A share's record decides how the version is read
// and what a lease keeps, so other splits do not push it out, and nothing does while it is leased.
func (g *generation) trimSplitsLocked(splits []splitRecord) (left []splitRecord) {
	var shares, others int
	for _, s := range slices.Backward(splits) {
		count := &others
		if !s.Scope.Share.IsZero() {
			count = &shares
		}
		*count++
		if *count <= maxSplits || g.isLeasedShareLocked(s.Scope) {
			left = append(left, s)
		}
	}
	slices.Reverse(left)
	return left
}

// beginSplit shows a split as staging until end is called.
func (g *generation) beginSplit(who source.Identity, filter stager.Filter) (end func()) {
	g.editSplit(who, filter, func(s *splitRecord) { s.inProgress++ })
	return func() {
		g.editSplit(who, filter, func(s *splitRecord) { s.inProgress = max(s.inProgress-1, 0) })
	}
}

// noteOutcome records whether a task has made all of its split local. losses is the generation's count from before the task.
func (t *task) noteOutcome(losses uint64) {
	if interrupted(t.err) { // which takes nothing from what is local
		return
	}
	t.g.editSplit(t.who, t.filter, func(s *splitRecord) {
		// The other nodes go on reading a leased share, whatever a later request meets at the source.
		staysComplete := s.Complete && t.g.data.Protected() && t.g.isLeasedShareLocked(s.Scope)
		if t.err == nil || !staysComplete {
			s.Complete, s.Losses = t.err == nil, losses
		}
	})
}

// recheckSplits finds the complete splits that have lost a file to a change at the source.
// It goes through the index only if some local file has been lost since a split was last checked.
func (g *generation) recheckSplits() {
	g.rechecking.Lock()
	defer g.rechecking.Unlock()
	for _, was := range g.record().Splits {
		losses := g.data.Losses()
		if g.frozen() || !was.Complete || was.inProgress > 0 || was.Losses == losses {
			continue
		}
		local, lacking, err := g.fetcher.CountLocal(g.c.ctx, g.c.filterOf(was.Scope))
		if interrupted(err) {
			return
		}
		complete := err == nil && lacking == 0 && local >= was.Files
		g.edit(func(rec *record) {
			rec.Splits = slices.Clone(rec.Splits)
			for i := range rec.Splits {
				s := &rec.Splits[i]
				stagedSince := s.inProgress > 0 || s.Losses != was.Losses
				if s.UID == was.UID && s.Scope.SameFiles(was.Scope) && !stagedSince {
					s.Complete, s.Losses = s.Complete && complete, losses
				}
			}
		})
	}
}

func (g *generation) noteCoverage(who source.Identity, filter stager.Filter, found stager.Coverage, err error) {
	if err != nil && !is[*UnmatchedError](err) {
		return
	}
	g.editSplit(who, filter, func(s *splitRecord) {
		s.setCoverage(found)
		s.Unmatched = ""
		if err != nil {
			s.Unmatched = text.Raw(err.Error())
		}
	})
}

// forgetShedSplits durably marks the splits that are about to lose files: all but those that are kept.
func (g *generation) forgetShedSplits(keep []stager.Filter) {
	g.edit(func(rec *record) {
		rec.Splits = slices.Clone(rec.Splits)
		for i := range rec.Splits {
			s := &rec.Splits[i]
			kept := slices.ContainsFunc(keep, func(f stager.Filter) bool { return scopeOf(f, false).Covers(s.Scope) })
			s.Complete = s.Complete && kept
		}
	})
	g.flush()
}

func (s *splitRecord) describe(damaged bool) api.Split {
	split := api.Split{
		State: api.SplitIncomplete, Paths: s.Scope.Under, Include: s.Scope.Include, Exclude: s.Scope.Exclude,
		Files: s.Files, Bytes: s.Bytes, Missing: s.Missing, FirstMissing: s.FirstMissing, Error: s.Unmatched,
	}
	if share := s.Scope.Share; !share.IsZero() {
		split.Exclude, split.SpreadOver = nil, len(share.Nodes)
	}
	if _, list, ok := s.Scope.List.Parse(); ok {
		split.ListedPaths = list.Paths
	}
	switch {
	case s.inProgress > 0:
		split.State = api.SplitStaging
	case s.Complete && s.Unmatched == "" && !damaged:
		split.State = api.SplitComplete
	}
	return split
}

// splitsLocked describes the splits that who may know of.
func (g *generation) splitsLocked(who source.Identity) (splits []api.Split) {
	for _, s := range g.rec.Splits {
		if !g.frozen() && (s.UID == who.UID || isOperator(who)) {
			splits = append(splits, s.describe(g.data.Damaged()))
		}
	}
	return splits
}

// describeSplit describes some files of g, by who's record of them or else by that of a split which has them all.
func (g *generation) describeSplit(who source.Identity, files lease.Scope, found *stager.Coverage) *api.Split {
	answer := splitRecord{Scope: files, Complete: g.frozen()}
	if found != nil {
		answer.setCoverage(*found)
	}
	covered := false
	for _, s := range g.record().Splits {
		switch {
		case g.frozen():
		case s.UID == who.UID && s.Scope.SameFiles(files):
			answer = s
		case s.Complete && s.Scope.Covers(files):
			covered = true
		}
	}
	answer.Complete = answer.Complete || covered
	return new(answer.describe(g.data.Damaged()))
}
