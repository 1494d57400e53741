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

// maxAttempts is how often a request starts over because others changed the version meanwhile.
const maxAttempts = 16

// wish is what a command or a rule wants of a target.
type wish struct {
	who       source.Identity
	purpose   lifecycle.Purpose
	freshness lifecycle.Freshness
	files     lease.Scope // that are to be staged
	digest    string
	lease     lease.Key // the zero value if it takes none
	prompt    bool
	request   string // the ID of a stage request
}

func (w *wish) intent(t *target) lifecycle.Intent {
	in := lifecycle.Intent{Purpose: w.purpose, Reference: t.kind(), Freshness: w.freshness, Lease: w.lease != lease.Key{}, Prompt: w.prompt}
	switch {
	case w.digest != "":
		in.Expects = lifecycle.Digest
	case t.fingerprint != "":
		in.Expects = lifecycle.Fingerprint
	}
	return in
}

// choice is the generation that a request works with. It must be released.
type choice struct {
	target
	gen *generation // held
	// base, if not nil, is held too: gen is to follow it, and takes unchanged files from it.
	base *generation
	// timing says when gen gets its name. It is Never also if it has that already.
	timing lifecycle.Timing
	// verified says that gen's index is known to be up to date.
	verified bool
	// matches says that gen is known to have the expected content.
	matches bool
	// listed says that this request has just had all of gen listed.
	listed bool
	// keptForLease, if set, says that the source has something else by now.
	keptForLease error
	// relinked says that gen is used although its path at the source leads to another directory by now.
	relinked bool
	warnings []string
}

func (ch *choice) releaseBase() {
	if ch.base != nil {
		ch.base.release()
		ch.base = nil
	}
}

// releaseSpentBase lets the base be evicted, once gen has taken all that it can from it, unless it still serves gen's path.
func (ch *choice) releaseSpentBase() {
	if ch.base != nil && (ch.base.name != ch.gen.name || !ch.base.Current()) {
		ch.releaseBase()
	}
}

func (ch *choice) release() {
	ch.releaseBase()
	ch.gen.release()
}

// untilSettled repeats an attempt for as long as others overtake it, or the source is replaced under it.
func untilSettled(ctx context.Context, attempt func() error) (err error) {
	for range maxAttempts {
		err = attempt()
		// The next attempt finds what is there now, or says that nothing is.
		justReplaced := errors.Is(err, source.ErrReplaced) && fault.Of(err) == fault.NotFound
		if !errors.Is(err, lifecycle.ErrOvertaken) && !justReplaced || ctx.Err() != nil {
			return err
		}
	}
	return fmt.Errorf("%w; try again", err)
}

// choose finds the generation for a wish, and changes what no path means.
func (c *Catalog) choose(ctx context.Context, w wish, t target) (ch *choice, err error) {
	err = untilSettled(ctx, func() (err error) {
		ch, err = c.chooseOnce(ctx, w, t)
		return err
	})
	return ch, err
}

func (c *Catalog) chooseOnce(ctx context.Context, w wish, t target) (*choice, error) {
	if g := c.leasedGeneration(w, t); g != nil {
		t.Name = g.name
	}
	o := &observer{c: c, wish: w, target: t, intent: w.intent(&t), gen: c.holdLocal(t)}
	if o.gen != nil {
		defer o.gen.release()
	}
	decision, err := o.decide(ctx)
	if err != nil {
		return nil, err
	}
	ch := &choice{target: t, verified: o.verified(), matches: o.seen.Match == lifecycle.Matches}
	switch decision.Action {
	case lifecycle.Refuse:
		return nil, o.refusal(ctx, decision.Reason)
	case lifecycle.Create:
		ch.gen, err = c.createFor(o)
		ch.verified = true
	case lifecycle.Succeed:
		ch.gen, err = c.successor(ctx, o)
		ch.timing, ch.verified, ch.matches = decision.Switch, true, false
	default:
		ch.gen, err = holdAgain(o.gen)
		ch.relinked = o.seen.Source == lifecycle.Relinked
		o.explain(ctx, decision.Reason, ch)
	}
	if err != nil {
		return nil, err
	}
	if ch.rest == ch.gen.fetcher.File { // a single file's path stands for its version
		ch.rest = ""
	}
	if decision.Action == lifecycle.Succeed && o.gen.hold() {
		ch.base = o.gen
	}
	if err := ch.gen.guard.Admit(ctx, w.who); err != nil {
		ch.release()
		return nil, overtakenIf(ch.gen.retireIfReplaced(err), err)
	}
	return ch, nil
}

func overtakenIf(overtaken bool, otherwise error) error {
	if overtaken {
		return lifecycle.ErrOvertaken
	}
	return otherwise
}

func holdAgain(g *generation) (*generation, error) {
	if !g.hold() {
		return nil, lifecycle.ErrOvertaken
	}
	return g, nil
}

// leasedGeneration returns the generation of unversioned data that a wish's lease holds already: one lease sees one.
func (c *Catalog) leasedGeneration(w wish, t target) *generation {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.leasedGenerationLocked(w, t)
}

func (c *Catalog) leasedGenerationLocked(w wish, t target) *generation {
	l := c.leases.Get(w.lease)
	if l == nil || t.kind() != lifecycle.Present || t.fingerprint != "" || w.freshness != lifecycle.AsStaged {
		return nil
	}
	for _, g := range slices.Backward(named(c.generationsOfLocked(t.Dataset))) {
		if l.Hold(lifecycle.Name(g.name)) != nil {
			return g
		}
	}
	return nil
}

// createFor starts the first generation of an observed target.
func (c *Catalog) createFor(o *observer) (*generation, error) {
	if err := c.checkGenerationLimit(&o.wish); err != nil {
		return nil, err
	}
	place := o.place
	if o.target.Version == "" && o.purpose == lifecycle.Inspect {
		place.Version = c.nameForLooking(place.Dataset)
	}
	c.creating.Lock()
	defer c.creating.Unlock()
	if c.local(o.target) != nil {
		return nil, lifecycle.ErrOvertaken
	}
	return c.create(place, false)
}

// successor returns, held, the candidate that is to follow the observed generation. Those who find it changed at the same time share one.
func (c *Catalog) successor(ctx context.Context, o *observer) (*generation, error) {
	g, shared, err := c.shareOrCreate(o, o.gen)
	if err != nil || !shared || o.freshness == lifecycle.AsStaged || g.empty() {
		return g, err
	}
	// Its run may have passed a directory before the change for which the refresh was asked.
	if behind, err := o.survey(ctx, g); err == nil && !behind {
		return g, nil
	}
	defer g.release()
	next, _, err := c.shareOrCreate(o, g)
	return next, err
}

// shareOrCreate returns, held, a candidate that is newer than after.
func (c *Catalog) shareOrCreate(o *observer, after *generation) (g *generation, shared bool, err error) {
	c.creating.Lock()
	defer c.creating.Unlock()
	c.mu.Lock()
	overtaken := c.localLocked(o.target) != o.gen
	if !overtaken {
		g = c.holdCandidateLocked(o, after)
	}
	c.mu.Unlock()
	switch {
	case overtaken:
		return nil, false, lifecycle.ErrOvertaken
	case g != nil:
		return g, true, nil
	}
	if err := c.checkGenerationLimit(&o.wish); err != nil {
		return nil, false, err
	}
	g, err = c.create(o.place, true)
	return g, false, err
}

func (c *Catalog) holdCandidateLocked(o *observer, after *generation) *generation {
	// A lease would fix the listing of an idle candidate, however old. A fingerprint has it listed again first.
	idleWillDo := !o.intent.Lease || o.intent.Expects != lifecycle.AnyContent
	for _, g := range slices.Backward(c.generationsOfLocked(o.target.Dataset)) {
		follows := g.sequence > after.sequence && (g.name == o.target.Name || o.target.Version == "" && g.ownsItsName())
		usable := c.table.State(g.id) == lifecycle.Candidate && !g.frozen() && !g.data.Lost() && g.isAt(o.place)
		if follows && usable && (idleWillDo || c.table.Busy(g.id)) && g.holdLocked() {
			return g
		}
	}
	return nil
}

// leasedError describes the leases on g, other than own, to who.
func (g *generation) leasedError(who source.Identity, own lease.Key) error {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	leases := g.c.table.Leases(g.id)
	if len(leases) > 1 {
		leases = slices.DeleteFunc(leases, func(key lease.Key) bool { return key == own })
	}
	return &LeasedError{Ref: g.String(), Holder: g.c.describeLeases(leases, who)}
}

// describeLeases names the first lease that who may know of, and counts the rest.
func (c *Catalog) describeLeases(leases []lease.Key, who source.Identity) string {
	if len(leases) == 0 {
		return "a lease"
	}
	first := "another user's lease"
	if own := slices.IndexFunc(leases, func(key lease.Key) bool { return key.UID == who.UID }); own >= 0 {
		first = "the lease " + text.Printable(leases[own].ID)
	} else if isOperator(who) {
		first = fmt.Sprintf("the lease %s of user %s", text.Printable(leases[0].ID), text.Printable(c.userNames.Label(leases[0].UID)))
	}
	if len(leases) > 1 {
		return fmt.Sprintf("%s (one of %d)", first, len(leases))
	}
	return first
}
