package lifecycle

import (
	"iter"
	"testing"
)

func TestDecide(t *testing.T) {
	var (
		reuse, fill, compare = Decision{Action: Reuse}, Decision{Action: Fill}, Decision{Action: Compare}
		atOnce               = Decision{Action: Succeed, Switch: AtOnce}
		onceListed           = Decision{Action: Succeed, Switch: OnceListed}
		onceStaged           = Decision{Action: Succeed, Switch: OnceStaged}
		leased               = Decision{Action: Refuse, Reason: LeaseKeepsPath}
		unexpected           = Decision{Action: Refuse, Reason: UnexpectedContent}
		noSource             = Decision{Action: Refuse, Reason: SourceFailed}
		refresh              = Intent{Freshness: Fresh}
		unversioned          = Intent{Reference: Present}
	)
	for name, c := range map[string]struct {
		in   Intent
		seen Observation
		want Decision
	}{
		"first stage":                      {Intent{}, Observation{}, Decision{Action: Create}},
		"first stage in an outage":         {Intent{}, Observation{Source: Silent}, noSource},
		"ready":                            {Intent{}, Observation{Content: Frozen}, reuse},
		"ready in an outage":               {Intent{}, Observation{Content: Frozen, Source: Silent}, reuse},
		"ready, and gone from the source":  {Intent{}, Observation{Content: Frozen, Source: Missing, Outdated: true}, reuse},
		"ready, and replaced":              {Intent{}, Observation{Content: Frozen, Source: Recreated}, reuse},
		"ready, with changes kept out":     {Intent{}, Observation{Content: Frozen, Outdated: true}, compare},
		"the same, and still leased":       {Intent{}, Observation{Content: Frozen, Outdated: true, Leased: ByOthers}, reuse},
		"unfinished":                       {Intent{}, Observation{Content: Unverified}, fill},
		"unfinished in an outage":          {Intent{}, Observation{Content: Unverified, Source: Silent}, fill},
		"unfinished, and gone":             {Intent{}, Observation{Content: Unverified, Source: Missing}, noSource},
		"unfinished, and replaced":         {Intent{}, Observation{Content: Unverified, Source: Recreated}, atOnce},
		"a leased split, replaced":         {Intent{}, Observation{Content: Unverified, Source: Recreated, Leased: ByOthers}, leased},
		"a split, with a digest expected":  {Intent{Expects: Digest}, Observation{Content: Unverified, Comparison: Changed}, onceStaged},
		"a leased split, staged again":     {Intent{}, Observation{Content: Unverified, Leased: ByOthers}, fill},
		"first lease on an old index":      {Intent{Lease: true}, Observation{Content: Unverified}, compare},
		"the same, found changed":          {Intent{Lease: true}, Observation{Content: Unverified, Comparison: Changed}, atOnce},
		"one more job of an array":         {Intent{Lease: true}, Observation{Content: Verified, Leased: ByOthers}, fill},
		"relinked":                         {Intent{}, Observation{Content: Frozen, Source: Relinked}, atOnce},
		"relinked under its own lease":     {Intent{Lease: true}, Observation{Content: Frozen, Source: Relinked, Leased: ByAsker}, Decision{Action: Reuse, Reason: LeaseKeepsPath}},
		"relinked, for a rule":             {Intent{Purpose: Keep}, Observation{Content: Frozen, Source: Relinked}, onceStaged},
		"relinked, for a diff":             {Intent{Purpose: Inspect, Freshness: Fresh}, Observation{Content: Frozen, Source: Relinked, Leased: ByOthers}, Decision{Action: Succeed, Switch: Never}},
		"relinked, old digest expected":    {Intent{Expects: Digest}, Observation{Content: Frozen, Source: Relinked, Match: Matches}, reuse},
		"relinked, other digest expected":  {Intent{Expects: Digest}, Observation{Content: Frozen, Source: Relinked, Match: Mismatch}, onceStaged},
		"wrong digest":                     {Intent{Expects: Digest}, Observation{Content: Frozen, Match: Mismatch}, unexpected},
		"refresh":                          {refresh, Observation{Content: Frozen}, compare},
		"refresh, unchanged":               {refresh, Observation{Content: Frozen, Comparison: Unchanged}, reuse},
		"refresh, changed":                 {refresh, Observation{Content: Frozen, Comparison: Changed}, onceStaged},
		"refresh in an outage":             {refresh, Observation{Content: Frozen, Source: Silent}, noSource},
		"refresh under another's lease":    {refresh, Observation{Content: Frozen, Source: Silent, Leased: ByAskerAndOthers}, leased},
		"refresh under its own lease":      {Intent{Freshness: Fresh, Lease: true}, Observation{Content: Frozen, Comparison: Changed, Leased: ByAsker}, onceStaged},
		"refresh for a job that starts":    {Intent{Freshness: Fresh, Lease: true, Prompt: true}, Observation{Content: Frozen, Comparison: Changed}, atOnce},
		"refresh by each task of an array": {refresh, Observation{Content: Verified, Comparison: Unchanged, Leased: ByOthers}, fill},
		"the same, after a restart":        {Intent{Freshness: Fresh, Lease: true}, Observation{Content: Unverified, Leased: ByAskerAndOthers}, compare},
		"the same, once it is ready":       {Intent{Freshness: Fresh, Lease: true}, Observation{Content: Frozen, Leased: ByOthers, CutOff: true}, compare},
		"refresh of less than it leases":   {Intent{Freshness: Fresh, Lease: true}, Observation{Content: Frozen, Comparison: Changed, Leased: ByAsker, DropsFiles: true}, leased},
		"a lease during a costly refresh":  {Intent{Lease: true}, Observation{Content: Frozen, RefreshAdmitted: true}, atOnce},
		"unversioned":                      {unversioned, Observation{Content: Frozen}, compare},
		"unversioned, compared lately":     {unversioned, Observation{Content: Frozen, RecentlyCompared: true}, reuse},
		"unversioned, changed and leased":  {unversioned, Observation{Content: Frozen, Comparison: Changed, Leased: ByOthers}, atOnce},
		"unversioned in an outage":         {unversioned, Observation{Content: Frozen, Source: Silent}, Decision{Action: Reuse, Reason: SourceFailed}},
		"unversioned, on an evicted path":  {unversioned, Observation{Content: Verified, ReusedName: true}, atOnce},
		"unversioned, with its old digest": {Intent{Reference: Present, Expects: Digest}, Observation{Content: Frozen, Match: Matches}, compare},
		"a generation by its name":         {Intent{Reference: Exact}, Observation{Content: Frozen, Source: Relinked}, reuse},
		"a fingerprint that is local":      {Intent{Reference: Present, Expects: Fingerprint}, Observation{Content: Frozen, Source: Silent, Match: Matches}, reuse},
		"a newer fingerprint of latest":    {Intent{Reference: Moving, Expects: Fingerprint}, Observation{Content: Frozen, Match: Mismatch, Comparison: Changed}, onceListed},
		"a fingerprint that nothing has":   {Intent{Reference: Present, Expects: Fingerprint}, Observation{Content: Frozen, Match: Mismatch, Comparison: Unchanged}, unexpected},
		"resolve of latest in an outage":   {Intent{Purpose: Inspect, Reference: Moving, Freshness: FreshIfPossible}, Observation{Content: Frozen, Source: Silent}, Decision{Action: Reuse, Reason: SourceFailed}},
	} {
		if got := Decide(c.in, c.seen); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

// digits takes a number apart into one value for each field.
type digits int

func (d *digits) next(values int) int {
	value := int(*d) % values
	*d /= digits(values)
	return value
}

// every yields each value that build can make of its digits.
func every[T Intent | Observation](build func(*digits) T) iter.Seq[T] {
	return func(yield func(T) bool) {
		for n := 0; ; n++ {
			d := digits(n)
			if value := build(&d); d > 0 || !yield(value) {
				return
			}
		}
	}
}

func anyIntent(d *digits) Intent {
	return Intent{
		Purpose: Purpose(d.next(3)), Reference: Reference(d.next(4)), Freshness: Freshness(d.next(3)),
		Expects: Expectation(d.next(3)), Lease: d.next(2) == 1, Prompt: d.next(2) == 1,
	}
}

func anyObservation(d *digits) Observation {
	return Observation{
		Content: Content(d.next(4)), Source: Source(d.next(5)), Comparison: Comparison(d.next(3)), Match: Match(d.next(3)), Leased: Leased(d.next(4)),
		DropsFiles: d.next(2) == 1, CutOff: d.next(2) == 1,
		RecentlyCompared: d.next(2) == 1, Outdated: d.next(2) == 1, ReusedName: d.next(2) == 1, RefreshAdmitted: d.next(2) == 1,
	}
}

// possible leaves out what no caller can observe.
func possible(in Intent, seen Observation) bool {
	if seen.Content == Absent {
		return seen == Observation{Source: seen.Source} && seen.Source != Relinked && seen.Source != Recreated
	}
	ownLease := seen.Leased == ByAsker || seen.Leased == ByAskerAndOthers
	scopesFit := ownLease || !seen.DropsFiles
	return scopesFit && (in.Lease || !ownLease) && (in.Expects != AnyContent || seen.Match == Unknown) && (in.Purpose == Stage || !in.Lease && !in.Prompt)
}

// brokenPromise returns the promise that a decision breaks, or "".
func brokenPromise(in Intent, seen Observation, d Decision) string {
	switches := d.Action == Succeed && d.Switch != Never
	switchesInPlace := switches && in.Reference != Present
	keeps := d.Action == Reuse || d.Action == Fill
	answered := seen.Source != Silent && seen.Source != Missing
	ownRefresh := seen.Leased == ByAsker && in.Purpose == Stage && in.Freshness == Fresh && !seen.DropsFiles
	plainStage := in.Freshness == AsStaged && in.Expects == AnyContent
	switch {
	case switchesInPlace && seen.Leased != Unleased && !ownRefresh:
		return "only its holder's refresh changes a leased path"
	case switches && in.Lease && in.Prompt && in.Expects != Digest && d.Switch == OnceStaged:
		return "no path switches after a job has been given it"
	case switches && in.Purpose == Inspect:
		return "looking changes no path"
	case switches && in.Expects == Digest && d.Switch != OnceStaged, switches && in.Expects == Fingerprint && d.Switch == AtOnce:
		return "an expectation is checked before the switch"
	case keeps && seen.Match == Mismatch:
		return "content that is known to be wrong is not used"
	case keeps && seen.Source == Relinked && NeedsSource(in, seen) && d.Reason != LeaseKeepsPath:
		return "a repointed link is followed, or the user is told why not"
	case keeps && in.Freshness == Fresh && !answered:
		return "a refresh needs the source"
	case d.Action == Reuse && in.Freshness == Fresh && seen.Comparison == NotCompared && d.Reason == NoReason:
		return "a refresh compares before it reuses"
	case plainStage && in.Reference == Named && seen.Content == Frozen && !answered && d != Decision{Action: Reuse}:
		return "a ready version needs no NAS"
	case d.Action == Compare && (seen.Comparison != NotCompared || !answered):
		return "one comparison is enough"
	case (d.Action == Create) != (seen.Content == Absent && answered):
		return "a generation is created exactly when there is none"
	case d.Action == Succeed && !answered:
		return "a successor needs a place"
	case keeps && (d.Action == Reuse) != (seen.Content == Frozen):
		return "what is frozen is reused, and the rest filled"
	case d.Action == Refuse && d.Reason == NoReason, d.Action != Succeed && d.Switch != Never:
		return "a decision is well formed"
	case !NeedsSource(in, seen) && Decide(in, withSource(seen, SamePlace)) != d:
		return "NeedsSource tells the truth"
	}
	return ""
}

func withSource(seen Observation, source Source) Observation {
	seen.Source = source
	return seen
}

func TestDecideKeepsThePromisesForEveryInput(t *testing.T) {
	var observations []Observation
	for seen := range every(anyObservation) {
		observations = append(observations, seen)
	}
	var actions [Refuse + 1]int
	for in := range every(anyIntent) {
		for _, seen := range observations {
			if !possible(in, seen) {
				continue
			}
			d := Decide(in, seen)
			actions[d.Action]++
			if promise := brokenPromise(in, seen, d); promise != "" {
				t.Fatalf("%s, but\n%+v and\n%+v give\n%+v", promise, in, seen, d)
			}
		}
	}
	for action, count := range actions {
		if count == 0 {
			t.Errorf("no input gives action %d", action)
		}
	}
}
