package catalog

import (
	"context"
	"errors"
	"log/slog"
	"strings"

	"stagefs/internal/account"
	"stagefs/internal/lease"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// This file enters what requests and leases do in the accounts of their jobs.

// beginWaiting notes that a client waits for a request.
func (q *request) beginWaiting() {
	if q.leasing == nil {
		return
	}
	c := q.c
	var requeued *openAccount
	c.mu.Lock()
	for _, key := range accountKeys(q.leasing.terms) {
		a := c.openAccountLocked(key, q.leasing.terms)
		if key.Slurm && q.Restarts > a.rec.Restarts {
			c.startOverLocked(a, q.Restarts)
			requeued = a
		}
		a.update(c.now())
		a.waiting[q] = true
	}
	c.mu.Unlock()
	if requeued != nil {
		q.meterJobsLease(requeued)
	}
}

// meterJobsLease enters in a new record what the job's own lease holds already.
func (q *request) meterJobsLease(a *openAccount) {
	c, key := q.c, lease.Key{UID: q.wish.who.UID, ID: string(lease.OfJob(q.Job))}
	for _, g := range c.heldBy(key) {
		localBytes := g.data.Totals().LocalBytes
		c.mu.Lock()
		if a.waiting[q] && c.table.HasLease(g.id, key) {
			c.meterGenerationLocked(a, g, localBytes).leases[key] = true
		}
		c.mu.Unlock()
		c.expose(g, key, q.leasing.workDir)
	}
}

// heldBy returns the generations that a lease holds.
func (c *Catalog) heldBy(key lease.Key) (held []*generation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.leases.Get(key)
	if l == nil {
		return nil
	}
	for _, h := range l.Holds {
		if g := c.currentLocked(source.Name(h.Name())); g != nil {
			held = append(held, g)
		}
	}
	return held
}

// startOverLocked gives a job that was requeued a new record, though no epilog has ended the leases of its last start.
func (c *Catalog) startOverLocked(a *openAccount, restarts int) {
	now := c.now()
	a.update(now)
	if len(a.rec.Versions) > 0 {
		last := a.rec
		last.Active, last.Ended, last.Finished = false, now, true
		c.fileLocked(filing{key: last.Key(), closed: &last})
		a.rec = account.NewRecord(last.Key(), now)
		a.rec.Components = last.Components
	}
	a.rec.Restarts = restarts
	for name := range a.meters {
		c.dropMeterLocked(a, name)
	}
	c.changedLocked(a)
}

// meterItems starts the meters of a request that has chosen its generations. It comes before their runs,
// while the lease of a refresh or an --expect comes after.
func (q *request) meterItems(items []*item) {
	if q.leasing == nil {
		return
	}
	c := q.c
	for _, it := range items {
		localBytes := it.gen.data.Totals().LocalBytes
		c.mu.Lock()
		for _, a := range c.openAccountsLocked(q.leasing.terms) {
			if a.waiting[q] {
				c.meterGenerationLocked(a, it.gen, localBytes).requests[q] = it.gen
			}
		}
		c.mu.Unlock()
	}
}

// endWaiting notes that a request is done, or that its client has gone. It may be called for both.
func (q *request) endWaiting(outcome error) {
	if q.leasing == nil {
		return
	}
	c := q.c
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, a := range c.openAccountsLocked(q.leasing.terms) {
		if outcome != nil && !errors.Is(outcome, context.Canceled) {
			a.rec.Error = shortened(outcome.Error())
		}
		a.update(c.now())
		delete(a.waiting, q)
		for _, m := range a.meters {
			delete(m.requests, q)
		}
		c.changedLocked(a)
		c.tidyLocked(a)
	}
}

func shortened(message string) text.Raw {
	const longest = 1000
	if len(message) > longest {
		message = strings.ToValidUTF8(message[:longest], "") + "…"
	}
	return text.Raw(message)
}

// takeHoldLocked puts a generation on a lease, which it makes if need be.
func (c *Catalog) takeHoldLocked(terms *lease.Lease, cm *commitment) {
	g, key := cm.gen, terms.Key()
	before := c.leases.Get(key)
	passesToAnotherJob := before != nil && terms.Job != "" && terms.Job != before.Job
	if passesToAnotherJob {
		c.leaveJobLocked(before)
	}
	hold, _ := g.newHoldLocked(key, cm.scope) // checked under the same lock
	hold.UnmeasuredBy = cm.unmeasuredBy
	isNewHold := before == nil || before.Hold(hold.Name()) == nil
	c.leases.Take(terms, hold, c.now())
	switch {
	case before == nil || passesToAnotherJob:
		c.logLeaseLocked("a lease was taken", c.leases.Get(key), slog.String("version", g.String()))
	case isNewHold:
		c.logLeaseLocked("a version was added to a lease", c.leases.Get(key), slog.String("version", g.String()))
	}
	for _, accountKey := range accountKeys(terms) {
		c.meterGenerationLocked(c.openAccountLocked(accountKey, terms), g, cm.localBytes).leases[key] = true
	}
}

// unmeterLocked takes a lease off a version in its accounts.
func (c *Catalog) unmeterLocked(l *lease.Lease, name source.Name) {
	for _, a := range c.openAccountsLocked(l) {
		if m := a.meters[name]; m != nil {
			c.doubtSingleMountLocked(a)
			delete(m.leases, l.Key())
			c.tidyLocked(a)
		}
	}
}

// leaveJobLocked takes a lease that outlives its job out of the job's account.
func (c *Catalog) leaveJobLocked(l *lease.Lease) {
	if a := c.accounts.open[jobKey(l.UID, l.Job)]; a != nil {
		for _, m := range a.meters {
			delete(m.leases, l.Key())
		}
		c.tidyLocked(a)
	}
}
