package catalog

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"stagefs/internal/delay"
	"stagefs/internal/lifecycle"
)

// This file says who carries a request out. While it is in progress, it does so itself. If it is interrupted,
// a sweep resumes it from its entries, with all its versions together. Its verdict, either way, withdraws the entries.

// askAgainWithin is the time after a start in which the clients that were waiting repeat their requests.
const askAgainWithin = 4 * time.Second

// identify returns a name for what the request asks, which is the same when its client repeats it after a restart.
func (q *request) identify() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %q %s %v", q.wish.who.UID, q.wish.lease.ID, q.staging(), q.filter.Share()))
	return fmt.Sprintf("%x", sum[:12])
}

// wasCutOff reports whether a recent restart interrupted a request.
func (c *Catalog) wasCutOff(request string) bool {
	const recent = time.Minute // a client waits half of that for the daemon to come back
	return c.cutOff[request] && c.since(c.opened) < recent
}

// takeUpOrders makes a request the one that carries out what an earlier request of its kind has left.
func (q *request) takeUpOrders() {
	c := q.c
	c.mu.Lock()
	defer c.mu.Unlock()
	c.carriers.edit(q.wish.request, func(by *carrier) { by.clients++ })
	c.callOffResumedLocked(q.wish.request)
}

func (c *Catalog) callOffResumedLocked(request string) {
	if !c.carriers[request].resumed {
		return
	}
	for _, g := range c.atWorkLocked() {
		for _, t := range g.tasks {
			if t.resumed && t.request == request {
				t.filling.callOff(context.Canceled)
			}
		}
	}
}

// handOverOrders ends a request's care of its orders. Once it returns, no sweep or restart resumes one that has its verdict.
func (q *request) handOverOrders(outcome error) {
	c, hasVerdict := q.c, !q.leavesWork(outcome)
	var changed []*generation
	var measured bool
	c.mu.Lock()
	c.carriers.edit(q.wish.request, func(by *carrier) { by.clients-- })
	wasLast := !c.carriers.hasClient(q.wish.request)
	if wasLast && hasVerdict {
		measured = c.leases.SetAllMeasured(q.wish.lease, q.wish.request)
		changed = c.withdrawLocked(q.wish.request, outcome != nil)
	}
	c.mu.Unlock()
	if is[*calledOffError](outcome) { // whoever called it off has removed an entry, and may not have saved that yet
		changed = append(changed, q.generations()...)
	}
	flushAll(changed)
	if measured {
		_ = c.saveLease(q.wish.lease) // the lease loop tries again
	}
}

func (q *request) generations() (list []*generation) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, it := range q.items {
		list = append(list, it.gen)
	}
	return list
}

// leavesWork reports whether a request has ended without a verdict on its versions.
// So has one whose client has gone, if only some of them were cancelled or evicted.
func (q *request) leavesWork(outcome error) bool {
	q.handing.Lock()
	defer q.handing.Unlock()
	stopping := q.c.ctx.Err() != nil
	return outcome != nil && (stopping || interrupted(outcome) || q.detached && is[*calledOffError](outcome))
}

// abandonOrders removes the entries of a filling as soon as one of its tasks has failed.
// The others go on into the room that is free, which can take long, and a restart must not evict for them.
func (c *Catalog) abandonOrders(tasks []*task) {
	var changed []*generation
	c.mu.Lock()
	tasks[0].filling.failed = true
	for _, t := range tasks {
		if t.g.removeRequestLocked(t.request) {
			changed = append(changed, t.g)
		}
	}
	c.mu.Unlock()
	flushAll(changed)
}

// withdrawOrders is for the verdict on a request that was interrupted. It leaves the entries to a client that has asked again.
func (c *Catalog) withdrawOrders(request string, failed bool) {
	var changed []*generation
	c.mu.Lock()
	if !c.carriers.hasClient(request) {
		changed = c.withdrawLocked(request, failed)
	}
	c.mu.Unlock()
	flushAll(changed)
}

// withdrawLocked removes a request's entries and, if it has failed, ends the runs that nobody else wants.
// It returns the generations whose records have changed.
func (c *Catalog) withdrawLocked(request string, failed bool) (changed []*generation) {
	c.callOffResumedLocked(request)
	for _, g := range c.atWorkLocked() {
		hadEntry := g.removeRequestLocked(request)
		if hadEntry {
			changed = append(changed, g)
		}
		if failed && g.run != nil && (hadEntry || g.run.request == request) && !g.runIsWantedLocked(request) {
			g.run.cancel()
		}
	}
	return changed
}

// atWorkLocked returns the generations that are being filled, or are to be for a request.
func (c *Catalog) atWorkLocked() []*generation {
	return c.generationsWhere(func(g *generation) bool { return g.run != nil || len(g.tasks)+len(g.rec.Requests) > 0 })
}

func (g *generation) runIsWantedLocked(butFor string) bool {
	files := scopeOf(g.run.filter, false)
	waits := func(t *task) bool { return t.request != butFor }
	wantsItsFiles := func(e requestEntry) bool { return e.Scope.SameFiles(files) }
	return g.rec.Wanted || slices.ContainsFunc(g.tasks, waits) || slices.ContainsFunc(g.rec.Requests, wantsItsFiles)
}

func flushAll(generations []*generation) {
	for _, g := range generations {
		g.flush()
	}
}

// resumeRequests starts the interrupted requests whose versions can all be worked on.
func (c *Catalog) resumeRequests() {
	requests, orders := c.interruptedRequests()
	for _, request := range requests {
		if slices.ContainsFunc(orders[request], func(o laterOrder) bool { return !o.chosen.gen.canResume() }) {
			continue
		}
		c.setResuming(request, true)
		c.fillTogether(orders[request], func(err error) {
			if c.isVerdict(err, orders[request]) {
				c.withdrawOrders(request, err != nil)
			}
			c.setResuming(request, false)
		})
	}
}

// isVerdict reports whether the outcome of a resumed request is final. A generation that is lost passes its entries on.
func (c *Catalog) isVerdict(err error, orders []laterOrder) bool {
	lost := slices.ContainsFunc(orders, func(o laterOrder) bool { return o.chosen.gen.data.Lost() })
	calledOff := is[*calledOffError](err) || errors.Is(err, lifecycle.ErrOvertaken)
	return c.ctx.Err() == nil && !interrupted(err) && !calledOff && !lost
}

// interruptedRequests returns those that have entries and that nobody carries out, each generation's oldest first.
func (c *Catalog) interruptedRequests() (requests []string, orders map[string][]laterOrder) {
	orders = map[string][]laterOrder{}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, g := range c.atWorkLocked() {
		for _, e := range g.rec.Requests {
			if c.carriers.inHand(e.Request) || c.table.State(g.id) == lifecycle.Dormant {
				continue
			}
			if orders[e.Request] == nil {
				requests = append(requests, e.Request)
			}
			o := c.orderOf(e)
			o.resumed = true
			orders[e.Request] = append(orders[e.Request], laterOrder{o, &choice{gen: g}})
		}
	}
	return requests, orders
}

func (c *Catalog) setResuming(request string, resuming bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.carriers.edit(request, func(by *carrier) { by.resumed = resuming })
}

// canResume is false while the source is down, and for a pause after a run that has met an outage.
func (g *generation) canResume() bool {
	g.c.mu.Lock()
	paused := g.c.now().Before(g.outage.notBefore)
	g.c.mu.Unlock()
	return g.data.Ready() || g.source.Up() && !g.data.Lost() && !paused
}

func (g *generation) endOutagePause() {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	g.outage = backoff{}
}

// countInTransit notes that entries have left a lost generation, or have reached its successor.
// A request that was resumed in between would lack that version, and its verdict would end the entry.
func (c *Catalog) countInTransit(entries []requestEntry, change int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range entries {
		c.carriers.edit(e.Request, func(by *carrier) { by.inTransit += change })
	}
}

// resumeLastOrder carries out the last order of a record, unless that has ended since the record was read.
func (c *Catalog) resumeLastOrder(g *generation, rec *record) {
	o := c.lastOrder(rec)
	o.resumed = rec.Wanted
	c.fillLater(g, o)
}

// supersededLocked reports whether a task resumes an order that is no longer left to the sweeps.
func (t *task) supersededLocked() bool {
	rec := &t.g.rec
	if t.request == "" {
		return t.resumed && !rec.Wanted
	}
	return t.resumed && (!rec.hasRequest(t.request) || t.g.c.carriers.hasClient(t.request))
}

// awaitClient gives a client that a restart has cut off the time to take up its request, and perhaps to be refused.
func (t *task) awaitClient(ctx context.Context) {
	c := t.g.c
	if left := askAgainWithin - c.since(c.opened); t.resumed && t.request != "" && left > 0 {
		delay.Sleep(ctx, left)
	}
}
