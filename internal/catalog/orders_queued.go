package catalog

import (
	"context"
	"errors"
	"slices"

	"stagefs/internal/lease"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// A generation has one run at a time, and its record has that run's order. This file records
// the other requests that wait for their turn, so that a restart resumes those too.

// maxQueuedOrders is how many of them a generation remembers.
const maxQueuedOrders = lease.MaxSplits

// queuedOrder is what one request wants. Copies of a record are read without a lock, so each change makes a new slice of them.
type queuedOrder struct {
	asker
	StagedBy source.Identity `json:"staged_by"`
	Why      text.Raw        `json:"why,omitempty"`
	Scope    lease.Scope     `json:"scope"`
}

func (c *Catalog) orderOf(queued *queuedOrder) order {
	return order{
		who: queued.StagedBy, why: string(queued.Why), job: true, partial: queued.Partial,
		filter: c.filterOf(queued.Scope), askers: []asker{queued.asker},
	}
}

// queueLocked notes an order that has to wait for another run, and reports whether that must be durable before it is confirmed.
func (g *generation) queueLocked(o *order) bool {
	if len(o.askers) == 0 || !o.resumable(g) || g.frozen() || g.rec.Retired {
		return false
	}
	for _, a := range o.askers {
		g.appendQueuedLocked(queuedOrder{asker: a, StagedBy: o.who, Why: text.Raw(o.why), Scope: scopeOf(o.filter, false)})
	}
	return true
}

// displaceLocked queues the order on record, whose place another is about to take.
func (g *generation) displaceLocked() {
	rec := &g.rec
	for _, a := range rec.Askers {
		g.appendQueuedLocked(queuedOrder{asker: a, StagedBy: rec.StagedBy, Why: rec.Why, Scope: rec.scope()})
	}
	rec.Wanted = false
}

// displaceInterruptedLocked queues the interrupted requests on record that are not behind o.
// They then keep their own user, and outlast o's failure.
func (g *generation) displaceInterruptedLocked(o *order) {
	rec := &g.rec
	var left []asker
	for _, a := range rec.Askers {
		if g.awaitsResumptionLocked(a, o) {
			g.appendQueuedLocked(queuedOrder{asker: a, StagedBy: rec.StagedBy, Why: rec.Why, Scope: rec.scope()})
		} else {
			left = append(left, a)
		}
	}
	rec.Askers = left
}

func (g *generation) awaitsResumptionLocked(a asker, beside *order) bool {
	return g.c.asking[a.Request] == 0 && !beside.askedBy(a.Request)
}

func (g *generation) appendQueuedLocked(queued queuedOrder) {
	all := g.rec.Queued
	if !slices.ContainsFunc(all, func(have queuedOrder) bool { return have.asker == queued.asker }) {
		newest := all[max(len(all)+1-maxQueuedOrders, 0):]
		g.rec.Queued = append(slices.Clone(newest), queued)
		g.unsaved.Store(true)
	}
}

// unqueueLocked removes the queued orders that pick accepts, and reports whether there were any.
func (g *generation) unqueueLocked(pick func(queuedOrder) bool) bool {
	if !slices.ContainsFunc(g.rec.Queued, pick) {
		return false
	}
	g.rec.Queued = slices.DeleteFunc(slices.Clone(g.rec.Queued), pick)
	g.unsaved.Store(true)
	return true
}

func (g *generation) unqueueOrderLocked(o *order) {
	g.unqueueLocked(func(queued queuedOrder) bool { return o.askedBy(queued.Request) })
}

// advanceQueueLocked puts the oldest queued order on record, once nothing else is to be done for the generation.
func (g *generation) advanceQueueLocked() {
	if g.frozen() || g.rec.Retired {
		g.unqueueLocked(func(queuedOrder) bool { return true })
	}
	if g.rec.Wanted || g.run != nil || len(g.tasks) > 0 {
		return
	}
	for _, queued := range g.rec.Queued {
		if g.c.asking[queued.Request] == 0 {
			g.recordLocked(new(g.c.orderOf(&queued)), true)
			g.failure, g.retry = failure{}, backoff{}
			return
		}
	}
}

// endOrder takes the order of a run that has ended off the record. Another may have displaced it while it waited for room.
// Its failure ends an interrupted request for the same files only if that is the same user's, and would fail alike.
func (g *generation) endOrder(o *order, failure error) {
	files := scopeOf(o.filter, false)
	calledOff := errors.Is(failure, context.Canceled)
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	isOnRecord := g.rec.scope().SameFiles(files)
	if isOnRecord && g.rec.Wanted && failure != nil {
		g.displaceInterruptedLocked(o)
	}
	if isOnRecord || g.frozen() {
		g.rec.Wanted = false
	}
	g.unqueueLocked(func(queued queuedOrder) bool {
		endsAlike := failure == nil || !calledOff && queued.StagedBy.Equal(o.who)
		return !o.looking && queued.Scope.SameFiles(files) && (endsAlike || !g.awaitsResumptionLocked(queued.asker, o))
	})
	g.unsaved.Store(true)
}
