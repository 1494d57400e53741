package catalog

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"stagefs/internal/fault"
	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// observer gathers what lifecycle.Decide needs to know of one target. It holds no lock while it asks the NAS.
type observer struct {
	c *Catalog
	wish
	target target
	intent lifecycle.Intent
	gen    *generation // what the target means now, or nil

	seen      lifecycle.Observation
	place     source.Place
	sourceErr error
}

// decide observes as much as the decision takes.
func (o *observer) decide(ctx context.Context) (lifecycle.Decision, error) {
	o.observeLocal()
	if lifecycle.NeedsSource(o.intent, o.seen) {
		o.observeSource(ctx)
	}
	decision := lifecycle.Decide(o.intent, o.seen)
	if o.gen == nil {
		return decision, ctx.Err()
	}
	// Whoever may not read the old content can still have what the reference leads to now.
	leadsElsewhere := o.seen.Source == lifecycle.Relinked || o.seen.Source == lifecycle.Recreated
	if decision.Action == lifecycle.Succeed && leadsElsewhere {
		return decision, nil
	}
	if err := o.gen.guard.Admit(ctx, o.who); err != nil {
		return o.decideUnadmitted(err)
	}
	if decision.Action == lifecycle.Compare {
		if err := o.compare(ctx); err != nil {
			return decision, err
		}
		decision = lifecycle.Decide(o.intent, o.seen)
	}
	return decision, ctx.Err()
}

// decideUnadmitted is for a user who may not have the observed generation. If that is because its directory was
// replaced, a refresh still gets them the new one, or tells them of the lease that is in the way.
func (o *observer) decideUnadmitted(refusal error) (lifecycle.Decision, error) {
	if o.gen.retireIfReplaced(refusal) {
		return lifecycle.Decision{}, lifecycle.ErrOvertaken
	}
	if !errors.Is(refusal, source.ErrReplaced) {
		return lifecycle.Decision{}, refusal
	}
	if located := o.place.Real != ""; located && o.seen.Source == lifecycle.SamePlace {
		o.seen.Source = lifecycle.Recreated // under its old inode number
	}
	decision := lifecycle.Decide(o.intent, o.seen)
	keptByLease := decision.Action == lifecycle.Refuse && decision.Reason == lifecycle.LeaseKeepsPath
	if decision.Action == lifecycle.Succeed || keptByLease {
		return decision, nil
	}
	return lifecycle.Decision{}, refusal
}

func (o *observer) verified() bool {
	return o.seen.Content == lifecycle.Verified || o.seen.Comparison == lifecycle.Unchanged
}

func (o *observer) observeLocal() {
	g, c := o.gen, o.c
	if g == nil {
		return
	}
	c.mu.Lock()
	o.seen = lifecycle.Observation{
		Content:          lifecycle.Unverified,
		Leased:           c.table.Leased(g.id, o.lease),
		RecentlyCompared: c.since(g.rec.Validated) < c.cfg().RevalidateAfter,
		Outdated:         g.rec.Outdated,
		Sampled:          g.fetcher.AwaitsFullCheck(),
		ReusedName:       !g.source.Versioned() && !g.ownsItsName() && o.target.fingerprint == "",
		DropsFiles:       o.dropsFilesLocked(),
		CutOff:           c.wasCutOff(o.request),
		RefreshAdmitted:  c.refreshAdmittedLocked(g),
	}
	beingVerified := g.beingVerifiedLocked()
	c.mu.Unlock()
	// The publication of a named version stands for the source, so that a thousand nodes need not each walk it.
	published := g.source.Versioned() && g.fetcher.Publication() != "" && !g.source.Settings().FullCheck && o.freshness == lifecycle.AsStaged
	switch {
	case g.frozen():
		o.seen.Content = lifecycle.Frozen
	case beingVerified || published || g.empty():
		o.seen.Content = lifecycle.Verified
	}
	o.seen.Match = o.match()
}

func (o *observer) dropsFilesLocked() bool {
	held := o.c.leases.Scopes(o.lease, lifecycle.Name(o.gen.name))
	files := o.files
	if o.gen.fetcher.File != "" { // a path into a single file's version names all of it
		files.Under = nil
	}
	return slices.ContainsFunc(held, func(s lease.Scope) bool { return s.HoldsRoom() && !files.Covers(s) })
}

func (c *Catalog) refreshAdmittedLocked(g *generation) bool {
	return slices.ContainsFunc(c.generationsOfLocked(g.name.Dataset), func(other *generation) bool {
		isRefresh := other.name == g.name && c.table.State(other.id) == lifecycle.Candidate && !other.frozen()
		return isRefresh && slices.ContainsFunc(other.tasks, func(t *task) bool { return t.filling.evicted })
	})
}

func (o *observer) match() lifecycle.Match {
	g, fingerprint := o.gen, o.target.fingerprint
	switch {
	case o.intent.Expects == lifecycle.AnyContent:
		return lifecycle.Unknown
	case g.frozen() && g.checkContent(fingerprint, o.digest) != nil:
		return lifecycle.Mismatch
	case g.frozen():
		return lifecycle.Matches
	}
	// The listing of an open generation lasts only while a lease protects it.
	if o.digest == "" && g.data.Protected() && g.fetcher.Listed() && g.checkContent(fingerprint, "") == nil {
		return lifecycle.Matches
	}
	return lifecycle.Unknown
}

// localWillDo reports whether the request is met by what is here while the source does not answer.
func (o *observer) localWillDo() bool {
	silent := o.seen
	silent.Source = lifecycle.Silent
	return lifecycle.Decide(o.intent, silent) != lifecycle.Decision{Action: lifecycle.Refuse, Reason: lifecycle.SourceFailed}
}

// observeSource resolves the target's path anew.
func (o *observer) observeSource(ctx context.Context) {
	locate := func(ctx context.Context) (source.Place, error) { return o.target.locate(ctx, o.who) }
	if o.localWillDo() {
		o.place, o.sourceErr = retrying(ctx, min(2*briefLimit, fallbackAfter(o.target.src)), briefLimit/10, locate)
	} else {
		o.place, o.sourceErr = ask(ctx, o.c, locate)
	}
	switch {
	case unavailable(o.sourceErr):
		o.seen.Source = lifecycle.Silent
	case o.sourceErr != nil:
		o.seen.Source = lifecycle.Missing
	case o.gen == nil || o.gen.isAt(o.place):
		o.seen.Source = lifecycle.SamePlace
	case o.place.Real != o.gen.fetcher.Real:
		o.seen.Source = lifecycle.Relinked
	default:
		o.seen.Source = lifecycle.Recreated
	}
}

// compare looks for any difference between the generation's listing and the source.
func (o *observer) compare(ctx context.Context) error {
	g, began := o.gen, o.c.now()
	requested := o.freshness != lifecycle.AsStaged
	if g.guard.PerUser() || requested && g.data.Damaged() {
		o.seen.Comparison = lifecycle.Changed
		return nil
	}
	changed, err := o.survey(ctx, g)
	// A user who cannot read all of a version learns nothing from a comparison that they did not ask for.
	incidental := fault.Of(err) == fault.Permission && !requested && o.intent.Reference != lifecycle.Present
	switch {
	case unavailable(err):
		o.seen.Source, o.sourceErr = lifecycle.Silent, err
	case changed || incidental && !g.frozen():
		o.seen.Comparison = lifecycle.Changed
	case incidental:
		o.seen.Comparison = lifecycle.Unchanged
	case err != nil:
		return err
	default:
		o.seen.Comparison = lifecycle.Unchanged
		if g.frozen() {
			g.fetcher.PassedFullCheck()
			g.edit(func(rec *record) { rec.Validated, rec.Outdated = began, false })
		}
	}
	return nil
}

func (o *observer) survey(ctx context.Context, g *generation) (changed bool, err error) {
	outage := o.c.cfg().MissTimeout
	if o.localWillDo() {
		outage = 2 * briefLimit
	}
	ctx, cancel := g.whileAnswering(ctx, outage)
	defer cancel()
	// For one who will not wait a new generation is always right, and takes the data of the old.
	// A refresh of a named version is the exception, since that is then known to change a path.
	limited := ctx
	inPlaceRefresh := o.freshness == lifecycle.Fresh && o.intent.Reference != lifecycle.Present
	if o.prompt && !inPlaceRefresh {
		limited, cancel = context.WithTimeout(ctx, briefLimit)
		defer cancel()
	}
	changed, err = g.surveys.do(limited, o.who, func() (bool, error) {
		if g.frozen() {
			return g.fetcher.Changed(limited, o.who, source.Job)
		}
		return g.fetcher.Differs(limited, o.who, source.Job)
	})
	outOfTime := err != nil && ctx.Err() == nil && limited.Err() != nil && g.source.Up()
	if outOfTime {
		// A leased path can get no new generation. The run then finds any change, and the user is warned of it.
		pathIsLeased := o.seen.Leased != lifecycle.Unleased && o.intent.Reference != lifecycle.Present
		return !pathIsLeased, nil
	}
	return changed, cause(ctx, err)
}

func (o *observer) refusal(ctx context.Context, reason lifecycle.Reason) error {
	switch reason {
	case lifecycle.LeaseKeepsPath:
		err := o.gen.leasedError(o.who, o.lease)
		if o.seen.DropsFiles && o.seen.Leased == lifecycle.ByAsker && o.freshness == lifecycle.Fresh {
			return fmt.Errorf("%w, or widen --include and --exclude to all that the lease holds", err)
		}
		return err
	case lifecycle.UnexpectedContent:
		return o.gen.checkContent(o.target.fingerprint, o.digest)
	}
	return o.c.suggest(ctx, o.who, o.target, o.sourceErr)
}

func (g *generation) outdatedWarning() string {
	return text.Printable(g.origin) + " changed while a lease kept what had been staged of it, so parts of this copy are older; " +
		"the first stage after its leases have ended brings it up to date"
}

// explain warns the user of a generation that may not be what the source has.
func (o *observer) explain(ctx context.Context, reason lifecycle.Reason, ch *choice) {
	g := o.gen
	unansweredLink := o.seen.Source == lifecycle.Silent && g.byLink()
	switch {
	case reason == lifecycle.LeaseKeepsPath:
		ch.keptForLease = o.refusal(ctx, reason)
		ch.warnings = append(ch.warnings, fmt.Sprintf("%s has changed, and is used as it was staged: %v", text.Printable(g.origin), ch.keptForLease))
	case o.seen.Outdated && o.seen.Comparison != lifecycle.Unchanged:
		ch.warnings = append(ch.warnings, g.outdatedWarning())
	case reason == lifecycle.SourceFailed || unansweredLink:
		ch.warnings = append(ch.warnings, fmt.Sprintf("cannot look for changes (%v); using %s as it was staged", o.sourceErr, g))
	}
}
