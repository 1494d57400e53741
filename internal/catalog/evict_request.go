package catalog

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/delay"
	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// This file says who may evict what.

const whyRequested = "on request"

// evictionRequest is how a command evicts.
type evictionRequest struct {
	who    source.Identity
	cause  evictionCause
	dryRun bool
	// unusedFor, if set, passes over what has been used more recently.
	unusedFor time.Duration
	// forDrain says that no rule will stage the victims again.
	forDrain bool
}

// Evict drops a version's data, or that of all generations of unversioned data.
func (c *Catalog) Evict(ctx context.Context, caller Caller, req api.EvictRequest) (api.Evicted, error) {
	who, t, err := c.begin(ctx, caller, req.RefRequest)
	if err != nil {
		return api.Evicted{}, err
	}
	result := api.Evicted{Dataset: text.Raw(t.Dataset), Version: text.Raw(t.Version), DryRun: req.DryRun}
	victims, err := c.victimsOf(ctx, who, t)
	if err != nil || len(victims) == 0 {
		return result, err
	}
	result.Version = text.Raw(victims[len(victims)-1].name.Version)
	e := evictionRequest{who: who, dryRun: req.DryRun, cause: evictionCause{why: whyRequested, asker: &caller.UID}}
	result.FreedBytes, err = c.evictOnRequest(ctx, e, victims)
	return result, err
}

// evictOnRequest evicts all of the victims or none, and calls off the staging that stands in the way if the asker may.
func (c *Catalog) evictOnRequest(ctx context.Context, e evictionRequest, victims []*generation) (freed int64, err error) {
	for _, g := range victims {
		g.awaitBriefWork(ctx)
		if err := g.mayEvict(e.who); err != nil {
			return 0, err
		}
	}
	for _, g := range victims {
		if err := g.checkUnused(ctx, e.who); err != nil {
			return 0, err
		}
		freed += g.data.Freeable()
	}
	if e.dryRun {
		return freed, nil
	}
	for _, g := range victims {
		g.stopStaging(ctx, e.who)
	}
	return c.evictNow(victims, e.cause)
}

// awaitBriefWork waits a little for those who hold g and stage nothing, as a status or a rule's poll does for a moment.
func (g *generation) awaitBriefWork(ctx context.Context) {
	c := g.c
	for deadline := time.Now().Add(2 * briefLimit); time.Now().Before(deadline); {
		c.mu.Lock()
		held, isHeld := errors.AsType[*lifecycle.HeldError](c.table.CanRetire(lifecycle.Evicted, g.id))
		brief := isHeld && held.By == lifecycle.ByWork && g.run == nil && len(g.tasks) == 0
		c.mu.Unlock()
		if !brief || !delay.Sleep(ctx, 5*time.Millisecond) {
			return
		}
	}
}

// checkUnused returns an InUseError if something in g is open. Users take turns: each check may
// search all of /proc, and keeps a stage or an eviction of the same path waiting meanwhile.
func (g *generation) checkUnused(ctx context.Context, who source.Identity) error {
	if !isOperator(who) {
		if err := g.c.useSearches.Acquire(ctx, 1); err != nil {
			return err
		}
		defer g.c.useSearches.Release(1)
	}
	return g.inUse(g.view.CanDetach())
}

// victimsOf returns the generations that evicting a target takes, if who may read them. For none, it checks that the target exists.
func (c *Catalog) victimsOf(ctx context.Context, who source.Identity, t target) ([]*generation, error) {
	if t.fingerprint != "" {
		g, _, err := c.find(ctx, who, t)
		if g == nil {
			return nil, err
		}
		g.release()
		return []*generation{g}, nil
	}
	victims := c.versionsMeant(c.asMounted(t))
	if len(victims) == 0 {
		_, err := c.describeAbsent(ctx, who, t)
		return nil, err
	}
	for _, g := range victims {
		if err := g.guard.Admit(ctx, who); err != nil {
			return nil, err
		}
	}
	return victims, nil
}

// versionsMeant returns a target's generation, or all those of unversioned data, oldest first.
func (c *Catalog) versionsMeant(t target) []*generation {
	return slices.DeleteFunc(c.versionsOf(t.Dataset), t.passesOver)
}

// passesOver reports whether a target names another version of g's dataset.
func (t target) passesOver(g *generation) bool { return t.Version != "" && g.name != t.Name }

// mayEvict returns nil if nothing holds g but, perhaps, staging that who may call off.
func (g *generation) mayEvict(who source.Identity) error {
	c := g.c
	c.mu.Lock()
	rule, stoppable := c.table.Rule(g.id), g.stoppableLocked(who)
	held, isHeld := errors.AsType[*lifecycle.HeldError](c.table.CanRetire(lifecycle.Evicted, g.id))
	readerWaits := slices.ContainsFunc(g.tasks, func(t *task) bool { return t.forReader })
	c.mu.Unlock()
	switch {
	case rule != "" && !isOperator(who):
		return fault.Permission.Errorf("%w", &ruleKeepsError{ref: g.String(), rule: rule})
	case readerWaits:
		return &InUseError{Ref: g.String(), ID: g.id, Reason: "a reader waits for it"}
	case isHeld && (held.By != lifecycle.ByWork || !stoppable):
		return &InUseError{Ref: g.String(), ID: g.id, Reason: g.whyHeld(who)}
	}
	return nil
}

// stoppableLocked reports whether g is being staged, for no reader and for nobody but who, unless who is an operator.
func (g *generation) stoppableLocked(who source.Identity) bool {
	mayStop := func(o *order) bool { return isOperator(who) || o.who.UID == who.UID }
	if slices.ContainsFunc(g.tasks, func(t *task) bool { return t.forReader || !mayStop(&t.order) }) {
		return false
	}
	return len(g.tasks) > 0 || g.run != nil && mayStop(&g.run.order)
}

// stopStaging calls off the staging that who may, and waits a little for those at work on g to let go.
func (g *generation) stopStaging(ctx context.Context, who source.Identity) {
	c := g.c
	for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); {
		c.mu.Lock()
		held, isHeld := errors.AsType[*lifecycle.HeldError](c.table.CanRetire(lifecycle.Evicted, g.id))
		onlyWork := isHeld && held.By == lifecycle.ByWork
		if onlyWork && g.stoppableLocked(who) {
			g.withdrawTasksLocked(g.tasks, g.run, errCalledOff)
		}
		c.mu.Unlock()
		if !onlyWork || !delay.Sleep(ctx, 5*time.Millisecond) {
			return
		}
	}
}

// ruleKeepsError refuses an eviction to a user who is no operator.
type ruleKeepsError struct{ ref, rule string }

func (e *ruleKeepsError) reason() string { return fmt.Sprintf("the operator's %s keeps it", e.rule) }
func (e *ruleKeepsError) Error() string  { return fmt.Sprintf("cannot evict %s: %s", e.ref, e.reason()) }
