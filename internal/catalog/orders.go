package catalog

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"stagefs/internal/delay"
	"stagefs/internal/lifecycle"
	"stagefs/internal/text"
)

// This file says who carries out the order that a generation has on record. While a request is in progress, the order is that
// request's, which checks its own conditions before it evicts. One that is interrupted leaves it to the sweeps. Any other withdraws it.

const (
	// maxAskers is how many of the requests for one order are remembered.
	maxAskers = 64
	// askAgainWithin is the time after a start in which the clients that were waiting repeat their requests.
	askAgainWithin = 4 * time.Second
)

// asker is a request that stands behind an order.
type asker struct {
	Request string `json:"request"`
	Partial bool   `json:"partial,omitempty"`
	// Fingerprint is the listing that it insists on, if any.
	Fingerprint string `json:"fingerprint,omitempty"`
}

// identify returns a name for what the request asks, which is the same when its client repeats it after a restart.
func (q *request) identify() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %q %s %v", q.wish.who.UID, q.wish.lease.ID, q.staging(), q.filter.Share()))
	return fmt.Sprintf("%x", sum[:12])
}

func (o *order) askedBy(request string) bool {
	return slices.ContainsFunc(o.askers, func(a asker) bool { return a.Request == request })
}

// recordLocked notes an order in the record, and reports whether that must be durable before the order is confirmed.
// first says that the order starts a run.
func (g *generation) recordLocked(o *order, first bool) bool {
	rec := &g.rec
	switch {
	case g.frozen():
		return false
	case o.looking && g.fetcher.IsArchive() && rec.Why == "":
		rec.StagedBy, rec.Why, rec.LookedAt = o.who, whyRead, true
		g.readsAtLook = g.tally.reads()
		g.unsaved.Store(true)
		return false
	case o.looking:
		return false
	}
	wanted, files := o.resumable(g) && !rec.Retired, scopeOf(o.filter, false)
	continuesOrder := rec.scope().SameFiles(files) && (!first || wanted && o.job)
	if rec.Wanted && !continuesOrder {
		g.displaceLocked()
	} else if rec.Wanted && first {
		g.displaceInterruptedLocked(o)
	}
	if !rec.Wanted {
		rec.Askers = nil
	}
	g.unqueueOrderLocked(o)
	if first || !rec.Wanted {
		rec.StagedBy, rec.Why, rec.LookedAt = o.who, text.Raw(o.why), false
		rec.Cancelled = false
		rec.Include, rec.Exclude = files.Include, files.Exclude
		rec.Under, rec.List, rec.Share = files.Under, files.List, files.Share
		rec.Wanted, rec.Insists, rec.Partial = wanted, o.job, o.partial
		g.unsaved.Store(true)
	} else if asksMore := o.job && !rec.Insists || o.partial && !rec.Partial; wanted && asksMore {
		rec.Insists, rec.Partial = rec.Insists || o.job, rec.Partial || o.partial
		g.unsaved.Store(true)
	}
	for _, a := range o.askers {
		if wanted && !slices.Contains(rec.Askers, a) {
			newest := rec.Askers[max(len(rec.Askers)+1-maxAskers, 0):]
			rec.Askers = append(slices.Clone(newest), a) // copies of the record are read without a lock
			g.unsaved.Store(true)
		}
	}
	return true
}

// lastOrder returns the one that was last carried out.
func (c *Catalog) lastOrder(rec *record) order {
	o := order{who: rec.StagedBy, why: string(rec.Why), partial: rec.Partial, filter: c.filterOf(rec.scope())}
	if rec.Wanted {
		o.job, o.askers = rec.Insists, rec.Askers
	}
	return o
}

// inProgressLocked reports whether any of the requests is being carried out.
func (c *Catalog) inProgressLocked(askers []asker) bool {
	return slices.ContainsFunc(askers, func(a asker) bool { return c.asking[a.Request] > 0 })
}

// resumeLater carries out the order of a record, unless that has been withdrawn or taken up since the record was read.
// The other versions of its requests are resumed with it.
func (c *Catalog) resumeLater(g *generation, rec *record) {
	orders := []laterOrder{c.resumedOrder(g, rec)}
	for _, other := range c.orderedWith(g, rec) {
		if otherRec := other.record(); otherRec.Wanted && other.source.Up() && !other.data.Lost() {
			orders = append(orders, c.resumedOrder(other, &otherRec))
		}
	}
	c.fillTogether(orders...)
}

func (c *Catalog) resumedOrder(g *generation, rec *record) laterOrder {
	o := c.lastOrder(rec)
	o.resumed = rec.Wanted
	return laterOrder{o, &choice{gen: g}}
}

// orderedWith returns the other generations that wait to be resumed for just the same requests.
func (c *Catalog) orderedWith(g *generation, rec *record) []*generation {
	if !rec.Wanted || len(rec.Askers) == 0 {
		return nil
	}
	own := order{askers: rec.Askers}
	isForeign := func(a asker) bool { return !own.askedBy(a.Request) }
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(c.generations(), func(other *generation) bool {
		waits := other != g && other.rec.Wanted && other.fillsLater == 0 && c.table.State(other.id) != lifecycle.Dormant
		return !waits || len(other.rec.Askers) != len(rec.Askers) || slices.ContainsFunc(other.rec.Askers, isForeign)
	})
}

// checkAskers returns a MismatchError if each request behind an order would refuse what has been listed.
func (g *generation) checkAskers(o *order) (refusal error) {
	if !g.fetcher.Listed() {
		return nil
	}
	for _, a := range o.askers {
		refusal = g.checkContent(a.Fingerprint, "")
		if refusal == nil {
			return nil
		}
	}
	if refusal != nil {
		g.noteFailure(refusal, o.who, false) // a job that has its path already finds it in status
	}
	return refusal
}

// supersededLocked reports whether a task resumes an order that is no longer left to the sweeps.
func (t *task) supersededLocked() bool {
	rec := &t.g.rec
	return t.resumed && (!rec.Wanted || !slices.Equal(rec.Askers, t.askers) || t.g.c.inProgressLocked(t.askers))
}

// awaitAskers gives the clients that a restart has cut off the time to take up their orders, and perhaps to be refused.
func (t *task) awaitAskers(ctx context.Context) {
	c := t.g.c
	if left := askAgainWithin - c.since(c.opened); t.resumed && len(t.askers) > 0 && left > 0 {
		delay.Sleep(ctx, left)
	}
}

// takeUpOrders makes a request the one that carries out what an earlier request of its kind has left.
func (q *request) takeUpOrders() {
	c := q.c
	c.mu.Lock()
	defer c.mu.Unlock()
	c.asking[q.id]++
	for _, g := range c.generations() {
		g.callOffResumedLocked(q.id)
	}
}

func (g *generation) callOffResumedLocked(request string) {
	for _, t := range g.tasks {
		if t.unattended && t.askedBy(request) {
			t.filling.callOff(context.Canceled)
		}
	}
}

// handOverOrders ends a request's care of its orders. Once it returns, no sweep or restart resumes those of a request that has failed.
func (q *request) handOverOrders(outcome error) {
	c, unfinished := q.c, q.leavesWork(outcome)
	var withdrawn []*generation
	var measured bool
	c.mu.Lock()
	c.asking[q.id]--
	if c.asking[q.id] == 0 {
		delete(c.asking, q.id)
		measured = !unfinished && c.leases.SetMeasured(q.wish.lease, q.id)
		if !unfinished && outcome != nil {
			withdrawn = c.withdrawLocked(q.id)
		}
	}
	c.mu.Unlock()
	for _, g := range withdrawn {
		g.flush()
	}
	if measured {
		_ = c.saveLease(q.wish.lease) // the lease loop tries again
	}
}

// leavesWork reports whether a request has ended without a verdict on its versions.
// So has one whose client has gone, if only some of them were cancelled or evicted.
func (q *request) leavesWork(outcome error) bool {
	q.handing.Lock()
	defer q.handing.Unlock()
	stopping := q.c.ctx.Err() != nil
	return outcome != nil && (stopping || interrupted(outcome) || q.detached && is[*calledOffError](outcome))
}

// abandonOrders takes the orders of a filling off the records as soon as one of its tasks has failed.
// The others go on into the room that is free, which can take long, and a restart must not evict for them.
func (c *Catalog) abandonOrders(tasks []*task) {
	c.mu.Lock()
	tasks[0].filling.failed = true
	for _, t := range tasks {
		for _, a := range t.askers {
			t.g.forgetRequestLocked(a.Request)
		}
	}
	c.mu.Unlock()
	for _, t := range tasks {
		t.g.flush()
	}
}

// withdrawOrders is for a request that has ended without a verdict, and is now known to have failed.
func (c *Catalog) withdrawOrders(request string) {
	var withdrawn []*generation
	c.mu.Lock()
	if c.asking[request] == 0 {
		withdrawn = c.withdrawLocked(request)
	}
	c.mu.Unlock()
	for _, g := range withdrawn {
		g.flush()
	}
}

// withdrawLocked ends what is being done, or would be, for one request alone. It returns the generations whose records have changed.
func (c *Catalog) withdrawLocked(request string) (changed []*generation) {
	for _, g := range c.generations() {
		g.callOffResumedLocked(request)
		wasOnRecord, wasQueued := g.forgetRequestLocked(request)
		if wasOnRecord || wasQueued {
			changed = append(changed, g)
		}
		servedIt := g.run != nil && (wasOnRecord || g.run.askedBy(request))
		if servedIt && !g.rec.Wanted && len(g.otherTasksLocked(request)) == 0 {
			g.run.cancel()
		}
	}
	return changed
}

func (g *generation) otherTasksLocked(request string) []*task {
	return slices.DeleteFunc(slices.Clone(g.tasks), func(t *task) bool { return t.askedBy(request) })
}

func (g *generation) forgetRequestLocked(request string) (wasOnRecord, wasQueued bool) {
	wasOnRecord = g.forgetAskerLocked(request)
	wasQueued = g.unqueueLocked(func(queued queuedOrder) bool { return queued.Request == request })
	return wasOnRecord, wasQueued
}

// forgetAskerLocked takes a request off the record, and reports whether it was there. The order stays for any other who wants it.
func (g *generation) forgetAskerLocked(request string) bool {
	rec := &g.rec
	left := slices.DeleteFunc(slices.Clone(rec.Askers), func(a asker) bool { return a.Request == request })
	if len(left) == len(rec.Askers) {
		return false
	}
	rec.Askers, rec.Wanted = left, rec.Wanted && len(left) > 0
	rec.Partial = slices.ContainsFunc(left, func(a asker) bool { return a.Partial })
	g.unsaved.Store(true)
	for _, t := range g.otherTasksLocked(request) {
		if !t.resumed && !t.filling.failed && g.run != nil && g.run.serves(&t.order) {
			g.recordLocked(&t.order, false)
		}
	}
	return true
}
