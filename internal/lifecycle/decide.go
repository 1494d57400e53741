package lifecycle

// Purpose is what a request does with the generation that it gets.
type Purpose int

// The purposes.
const (
	// Stage makes the version local and hands out its path.
	Stage Purpose = iota
	// Keep is a rule's. Nobody waits, so complete data stays until what follows it is staged.
	Keep
	// Inspect only reads the listing, and changes what no path means.
	Inspect
)

// Reference is the way in which a request names its version.
type Reference int

// The kinds of reference.
const (
	// Named is a version that the source names, such as v3 or stable.
	Named Reference = iota
	// Moving is a named version that is expected to change: a latest that leads to no other version.
	Moving
	// Present is unversioned data as it is now. Each new state of it gets a new path.
	Present
	// Exact is one generation of unversioned data, such as g12.
	Exact
)

// Freshness says whether the source must be compared with a generation that is complete.
type Freshness int

// The degrees of freshness.
const (
	AsStaged Freshness = iota
	// FreshIfPossible falls back to what is local while the source does not answer.
	FreshIfPossible
	Fresh
)

// Expectation is what a request says of the content beforehand.
type Expectation int

// The kinds of expectation.
const (
	AnyContent  Expectation = iota
	Fingerprint             // can be checked once the version is listed
	Digest                  // can be checked once it has been read
)

// Intent is what a request asks for.
type Intent struct {
	Purpose   Purpose
	Reference Reference
	Freshness Freshness
	Expects   Expectation
	// Lease says that the request takes a lease.
	Lease bool
	// Prompt says that the path is handed out before the data is local.
	Prompt bool
}

// Content is the state of the generation that the reference means now.
type Content int

// The states of content.
const (
	Absent Content = iota
	// Unverified is open, and its index may be out of date: readers or an earlier run filled it.
	Unverified
	// Verified is open, and either empty or being staged from a listing that is up to date.
	Verified
	Frozen
)

// Source is where the reference leads at the source, as just resolved.
type Source int

// The outcomes of resolving it.
const (
	// SamePlace is the directory that the generation was made from, or any place if there is no generation.
	SamePlace Source = iota
	// Relinked is another place, because a link on the way has a new target.
	Relinked
	// Recreated is the same path, but another directory or archive.
	Recreated
	// Silent means that the source does not answer.
	Silent
	// Missing means that the source does not have it, or refuses the user.
	Missing
)

// Comparison is the outcome of comparing the generation's listing with the source.
type Comparison int

// The outcomes of a comparison.
const (
	NotCompared Comparison = iota
	Unchanged
	// Changed is also the outcome when there was no time to finish, since a new generation is always right.
	Changed
)

// Match says whether the generation has the content that is expected.
type Match int

// The outcomes of a match.
const (
	// Unknown is also for a request without an expectation.
	Unknown Match = iota
	Matches
	Mismatch
)

// Leased says who leases the generation.
type Leased int

// The holders of leases.
const (
	Unleased Leased = iota
	ByAsker
	ByOthers
	ByAskerAndOthers
)

// Observation is what the caller has found out about a reference.
type Observation struct {
	Content    Content
	Source     Source
	Comparison Comparison
	Match      Match
	Leased     Leased
	// DropsFiles says that the asker's lease holds files that the request leaves out.
	DropsFiles bool
	// RecentlyCompared says that the last comparison is younger than revalidate_after.
	RecentlyCompared bool
	// Outdated says that it was frozen under a lease which kept changes at the source out of it.
	Outdated bool
	// Sampled content came from a publication that was checked by a sample, and its source now asks for a full check.
	Sampled bool
	// ReusedName says that it only keeps the path of an evicted generation working.
	ReusedName bool
	// RefreshAdmitted says that versions have been evicted for a refresh of it, which a new lease would make fail.
	RefreshAdmitted bool
	// CutOff says that a restart has interrupted this same request, whose work others may have finished and leased since.
	CutOff bool
}

// Action is what the caller does next.
type Action int

// The actions.
const (
	// Compare asks for a comparison, and then for another decision.
	Compare Action = iota
	// Create starts the name's first generation.
	Create
	// Reuse takes the frozen generation as it is.
	Reuse
	// Fill takes the open generation, and fetches what it lacks.
	Fill
	// Succeed starts a generation to follow the present one.
	Succeed
	Refuse
)

// Timing says when a successor gets its name.
type Timing int

// The timings.
const (
	Never Timing = iota
	AtOnce
	// OnceListed waits until the fingerprint has been checked.
	OnceListed
	// OnceStaged waits until the data is local, and any digest has been checked.
	OnceStaged
)

// Reason explains a refusal, or why the user is warned.
type Reason int

// The reasons.
const (
	NoReason Reason = iota
	// SourceFailed refers to the error from resolving or comparing.
	SourceFailed
	// LeaseKeepsPath means that the source has changed, or was to be looked at, and a lease keeps the path as it is.
	LeaseKeepsPath
	UnexpectedContent
)

// Decision is the answer of Decide. With an action other than Refuse, a reason is a warning.
type Decision struct {
	Action Action
	Switch Timing // of Succeed
	Reason Reason
}

// NeedsSource reports whether Decide looks at the observation's Source. Otherwise the NAS need not be asked.
func NeedsSource(in Intent, seen Observation) bool {
	// A fingerprint names a state of unversioned data. A digest only says what its present state must be.
	namedByContent := seen.Match == Matches && (in.Expects == Fingerprint || in.Reference != Present)
	identified := in.Freshness == AsStaged && (in.Reference == Exact || namedByContent)
	return seen.Content == Absent || !identified && !refreshesOthersData(in, seen)
}

// Decide says how a request gets its generation.
func Decide(in Intent, seen Observation) Decision {
	switch {
	case refreshesOthersData(in, seen):
		return Decision{Action: Refuse, Reason: LeaseKeepsPath}
	case !NeedsSource(in, seen):
		return keep(seen, NoReason)
	case seen.Source == Silent || seen.Source == Missing:
		return withoutSource(in, seen)
	case seen.Content == Absent:
		return Decision{Action: Create}
	case isSuperseded(in, seen):
		return succeed(in, seen)
	case seen.Comparison == NotCompared && needsComparison(in, seen):
		return Decision{Action: Compare}
	}
	return keep(seen, NoReason)
}

// keep takes the generation that is there, unless it is known not to be the one expected.
func keep(seen Observation, warning Reason) Decision {
	switch {
	case seen.Match == Mismatch:
		return Decision{Action: Refuse, Reason: UnexpectedContent}
	case seen.Content == Frozen:
		return Decision{Action: Reuse, Reason: warning}
	}
	return Decision{Action: Fill, Reason: warning}
}

func withoutSource(in Intent, seen Observation) Decision {
	refusal := Decision{Action: Refuse, Reason: SourceFailed}
	unconfirmed := in.Expects == Fingerprint && seen.Match != Matches
	seen.Outdated, seen.Sampled = false, false // a ready version is served without the NAS, and can be healed later
	dependsOnSource := seen.Content != Frozen || needsComparison(in, seen)
	switch {
	case seen.Content == Absent || in.Freshness == Fresh || unconfirmed:
		return refusal
	case !dependsOnSource:
		return keep(seen, NoReason)
	case seen.Source == Missing:
		return refusal
	case seen.Content != Frozen:
		return keep(seen, NoReason) // the run waits out the outage
	}
	return keep(seen, SourceFailed)
}

func leasedByOthers(seen Observation) bool {
	return seen.Leased == ByOthers || seen.Leased == ByAskerAndOthers
}

// refreshesOthersData reports whether a refresh is refused before the source is even asked. One that
// finds the version being staged joins that if nothing has changed, as the tasks of a job array do.
func refreshesOthersData(in Intent, seen Observation) bool {
	inPlace := in.Purpose == Stage && in.Reference != Present
	// After a restart the run is no longer known to be up to date, and the tasks that shared it ask again.
	sharesStaging := seen.Content == Verified || seen.Content == Unverified && seen.Leased == ByAskerAndOthers
	return inPlace && in.Freshness == Fresh && leasedByOthers(seen) && !sharesStaging && !seen.CutOff
}

// isSuperseded reports whether the reference no longer means the generation's content.
func isSuperseded(in Intent, seen Observation) bool {
	// A named version that is complete stays as it was staged, whatever lies at its path by now.
	followsSource := seen.Content != Frozen || in.Reference == Present || needsComparison(in, seen)
	// The path of evicted data no longer says which data it is, so no new job gets it.
	needsOwnName := seen.ReusedName && in.Reference == Present && in.Purpose != Inspect
	joinsRefresh := seen.RefreshAdmitted && in.Lease && seen.Leased == Unleased && in.Expects == AnyContent
	return seen.Source == Relinked ||
		seen.Source == Recreated && followsSource ||
		seen.Comparison == Changed ||
		needsOwnName ||
		joinsRefresh
}

func needsComparison(in Intent, seen Observation) bool {
	leased := seen.Leased != Unleased
	mayChange := in.Reference == Present || in.Reference == Moving
	seeksListing := in.Expects == Fingerprint && seen.Match != Matches && mayChange
	due := in.Reference == Present && !seen.RecentlyCompared
	switch {
	case seen.Content == Frozen:
		canHeal := (seen.Outdated || seen.Sampled) && (!leased || in.Reference == Present)
		return in.Freshness != AsStaged || seeksListing || due || canHeal
	case seen.Content == Verified:
		// The run in progress may have passed a directory long ago.
		return in.Freshness != AsStaged
	case leased:
		// A run would keep changes out, for the lease's sake.
		return in.Freshness != AsStaged || seeksListing || due
	}
	// A run brings the index up to date. That is too late for a lease, which
	// would fix what is there now, and too early for an expectation that may fail.
	// One who only looks at the source must not cost the generation its copy of a changed file.
	looksAtSource := in.Purpose == Inspect && in.Freshness == Fresh
	return in.Lease || in.Expects != AnyContent || looksAtSource
}

func succeed(in Intent, seen Observation) Decision {
	asksForChange := in.Purpose == Stage && in.Freshness == Fresh
	movesLease := asksForChange && !seen.DropsFiles
	pathIsLeased := leasedByOthers(seen) || seen.Leased == ByAsker && !movesLease
	cannotBeFinished := seen.Content != Frozen && seen.Source == Recreated
	getsNewContent := in.Reference == Present || !pathIsLeased
	switch {
	case in.Purpose == Inspect && (getsNewContent || in.Freshness != AsStaged):
		return Decision{Action: Succeed, Switch: Never}
	case getsNewContent:
		return Decision{Action: Succeed, Switch: timing(in, seen)}
	case asksForChange || cannotBeFinished:
		return Decision{Action: Refuse, Reason: LeaseKeepsPath}
	}
	return keep(seen, LeaseKeepsPath)
}

func timing(in Intent, seen Observation) Timing {
	newPath := in.Reference == Present
	// A job that starts now must not read the old data first and the new data later.
	jobStartsNow := in.Lease && in.Prompt
	oldIsWanted := seen.Content == Frozen || seen.Leased == ByAsker
	oldServesMeanwhile := !newPath && oldIsWanted && (in.Freshness == Fresh || in.Purpose == Keep)
	switch {
	case in.Expects == Digest:
		return OnceStaged
	case oldServesMeanwhile && !jobStartsNow:
		return OnceStaged
	case in.Expects == Fingerprint:
		return OnceListed
	}
	return AtOnce
}
