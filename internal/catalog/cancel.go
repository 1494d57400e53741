package catalog

import (
	"context"
	"fmt"
	"slices"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// cancelWait bounds the wait for a cancelled run to end, which a hung source can put off.
const cancelWait = 5 * time.Second

const forAnotherUser = "it is being staged for another user"

// Cancel stops the staging of versions, unless others need it. What is local stays, and so do leases.
// After an error it has stopped nothing.
func (c *Catalog) Cancel(ctx context.Context, caller Caller, req api.CancelRequest) (api.Cancellations, error) {
	result := api.Cancellations{Versions: []api.Cancellation{}}
	if len(req.Refs) == 0 {
		return result, fault.Usage.Errorf("name the versions whose staging is to stop")
	}
	who, err := c.actor(ctx, caller, req.Actor)
	if err != nil {
		return result, err
	}
	groups, err := c.namedGroups(ctx, who, req.Refs)
	if err != nil {
		return result, err
	}
	for _, group := range groups {
		outcome := api.Cancellation{Dataset: text.Raw(group.name.Dataset), Version: text.Raw(group.name.Version)}
		// These come first, since a request that ends its preparation meanwhile has tasks by then.
		stoppedEarly, goesOn := c.cancelPreparations(group, who, caller.UID)
		outcome.Cancelled = stoppedEarly
		for _, g := range c.withRefreshes(group) {
			cancelled, err := g.cancelStaging(ctx, who, caller.UID)
			if err != nil {
				outcome.Error = api.ErrorOf(Classify(err))
			}
			outcome.Cancelled = outcome.Cancelled || cancelled
			outcome.LocalBytes = max(outcome.LocalBytes, g.data.Totals().LocalBytes)
		}
		if goesOn != nil && outcome.Error == nil {
			outcome.Error = api.ErrorOf(goesOn)
		}
		result.Versions = append(result.Versions, outcome)
	}
	return result, nil
}

// withRefreshes returns a group's generations, and those that are being staged to follow them.
func (c *Catalog) withRefreshes(group victimGroup) []*generation {
	return slices.DeleteFunc(c.generationsOf(group.name.Dataset), func(g *generation) bool {
		follows := g.state() == lifecycle.Candidate && (g.name == group.name || group.wholeDataset)
		return !follows && !slices.Contains(group.victims, g)
	})
}

// cancelStaging reports whether it has stopped anything. With an error, staging goes on.
func (g *generation) cancelStaging(ctx context.Context, who source.Identity, asker uint32) (cancelled bool, err error) {
	c := g.c
	c.mu.Lock()
	plan := g.planCancelLocked(who)
	if plan.obstacle == "" && plan.stopsSomething() {
		g.applyCancelLocked(plan, c.cancelledBy(asker, g.name))
	}
	c.mu.Unlock()
	if plan.obstacle != "" {
		return false, fault.NoSpace.Errorf("%s", plan.obstacle)
	}
	if !plan.stopsSomething() {
		return false, nil
	}
	if plan.run != nil {
		select {
		case <-plan.run.done:
		case <-ctx.Done():
		case <-time.After(cancelWait):
		}
	}
	c.log.Info("staging was cancelled", "version", g.String(), "local_bytes", g.data.Totals().LocalBytes, c.userAttr(asker))
	if err := g.save(); err != nil {
		return true, fmt.Errorf("it has stopped, but a restart may resume it: %w", err)
	}
	return true, nil
}

// cancelPlan is what a cancellation stops.
type cancelPlan struct {
	tasks []*task
	run   *run // or nil
	// recorded says that the order which a sweep or a restart would resume is among them.
	recorded bool
	// interrupted are the requests on record that have no task at present.
	interrupted []string
	// obstacle, if set, says why staging must go on, in words that the asker may hear.
	obstacle string
}

func (p cancelPlan) stopsSomething() bool {
	return len(p.tasks)+len(p.interrupted) > 0 || p.run != nil || p.recorded
}

// planCancelLocked takes who's own orders, and for an operator also those of anyone who takes no lease.
// Another's order for other files is no obstacle: it has waited for its turn, and gets that now.
func (g *generation) planCancelLocked(who source.Identity) (plan cancelPlan) {
	mayStop := func(o *order) bool { return o.who.UID == who.UID || isOperator(who) }
	var stopped, others []*order
	sort := func(o *order, stops bool) bool {
		if stops {
			stopped = append(stopped, o)
		} else {
			others = append(others, o)
		}
		return stops
	}
	for _, t := range g.tasks {
		leasesLater := t.who.UID != who.UID && t.awaitsLeaseLocked()
		if !t.looking && sort(&t.order, mayStop(&t.order) && !leasesLater) {
			plan.tasks = append(plan.tasks, t)
		}
	}
	if r := g.run; r != nil && !r.looking && sort(&r.order, mayStop(&r.order)) {
		plan.run = r
	}
	if g.rec.Wanted {
		recorded := g.c.lastOrder(&g.rec)
		plan.recorded = sort(&recorded, mayStop(&recorded))
	}
	for _, e := range g.rec.Requests {
		hasTask := slices.ContainsFunc(g.tasks, func(t *task) bool { return t.request == e.Request })
		if o := new(g.c.orderOf(e)); !hasTask && sort(o, mayStop(o)) {
			plan.interrupted = append(plan.interrupted, e.Request)
		}
	}
	if len(stopped)+len(others) > 0 {
		plan.obstacle = g.cancelObstacleLocked(who, stopped, others)
	}
	return plan
}

func (g *generation) cancelObstacleLocked(who source.Identity, stopped, others []*order) string {
	table := g.c.table
	needsSameFiles := func(other *order) bool {
		return other.filter.All() || slices.ContainsFunc(stopped, func(o *order) bool { return o.filter.Equal(other.filter) })
	}
	waiting := slices.DeleteFunc(table.Leases(g.id), func(key lease.Key) bool {
		hasOwnTurn := slices.ContainsFunc(others, func(o *order) bool { return o.who.UID == key.UID })
		return key.UID == who.UID || hasOwnTurn || g.leaseIsServedLocked(key)
	})
	switch {
	case table.Pinned(g.id):
		return "it is pinned, and would be staged again; unpin it first"
	case table.Rule(g.id) != "":
		return "a rule keeps it, and would stage it again; an operator can take the rule out, or drain the node"
	case slices.ContainsFunc(g.tasks, func(t *task) bool { return t.forReader }):
		return "a reader waits for it"
	case len(waiting) > 0 && isOperator(who):
		return fmt.Sprintf("%s needs it; release that first, or add --user %d", g.c.describeLeases(waiting, who), waiting[0].UID)
	case len(waiting) > 0:
		return g.c.describeLeases(waiting, who) + " needs it"
	case len(stopped) == 0 || slices.ContainsFunc(others, needsSameFiles):
		return forAnotherUser
	}
	return ""
}

// leaseIsServedLocked reports whether all that a lease holds of g is local already.
func (g *generation) leaseIsServedLocked(key lease.Key) bool {
	isComplete := func(scope lease.Scope) bool {
		return slices.ContainsFunc(g.rec.Splits, func(s splitRecord) bool { return s.Complete && s.Scope.Covers(scope) })
	}
	scopes := g.c.leases.Scopes(key, lifecycle.Name(g.name))
	return len(scopes) > 0 && !slices.ContainsFunc(scopes, func(scope lease.Scope) bool { return !isComplete(scope) })
}

// withdrawTasksLocked ends tasks and a run, which may be nil, so that no sweep resumes the tasks' requests on g.
func (g *generation) withdrawTasksLocked(tasks []*task, r *run, why error) {
	for _, t := range tasks {
		t.filling.callOff(why)
		g.removeRequestLocked(t.request)
	}
	if r != nil {
		r.cancel()
	}
}

func (g *generation) applyCancelLocked(plan cancelPlan, why error) {
	g.withdrawTasksLocked(plan.tasks, plan.run, why)
	for _, request := range plan.interrupted {
		g.removeRequestLocked(request)
	}
	if plan.recorded || plan.run != nil {
		g.rec.Wanted = false
	}
	g.rec.Cancelled = true
	g.unsaved.Store(true)
}
