package catalog

import (
	"slices"

	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
)

// This file says when a request switches its paths and takes its lease, and what happens to that when its client leaves.

// commitEarly switches and leases all that need not wait for its data.
func (q *request) commitEarly(items []*item) error {
	if err := q.checkLeaseLimit(items[len(items)-1], items); err != nil {
		return err
	}
	q.meterItems(items)
	q.handing.Lock()
	defer q.handing.Unlock()
	err := q.commit(items, func(it *item) bool { return !it.deferred }, q.wish.prompt || q.detached)
	if is[*LeasedError](err) {
		return lifecycle.ErrOvertaken // the lease has come since it was observed, and Decide says what that means
	} else if err != nil {
		return err
	}
	q.mu.Lock()
	q.items = items
	q.mu.Unlock()
	if q.detached {
		q.leaseMeanwhileLocked()
	}
	return nil
}

// commit commits the items that pick accepts. The caller holds handing.
func (q *request) commit(items []*item, pick func(*item) bool, shows bool) error {
	picked := slices.DeleteFunc(slices.Clone(items), func(it *item) bool { return it.committed || !pick(it) })
	var list []commitment
	for _, it := range picked {
		it.gen.touch()
		list = append(list, commitment{
			gen: it.gen, scope: q.leasedScope(it), switches: it.timing != lifecycle.Never, shows: shows && q.leasing != nil,
			movesLease: q.movesLeaseLocked(), unmeasuredBy: q.unmeasured(it), check: func() error { return q.checkOneGenerationLocked(it) },
		})
	}
	err := q.c.commit(q.wish.who, q.leasing, list...)
	for _, it := range picked {
		it.committed = err == nil
	}
	return err
}

// movesLeaseLocked is true for a refresh, and only while the lease's holder waits for the answer. The caller holds handing.
func (q *request) movesLeaseLocked() bool { return q.Refresh && !q.detached }

// checkOneGenerationLocked starts the request over if another task of its job has just leased another generation of the same unversioned data.
func (q *request) checkOneGenerationLocked(it *item) error {
	other := q.c.leasedGenerationLocked(q.wish, it.target)
	return overtakenIf(other != nil && other != it.gen, nil)
}

// detach notes that the client has its answer, or has stopped waiting for it. Its job may read from now on.
func (q *request) detach() {
	q.handing.Lock()
	if len(q.leasedItemsLocked()) > 0 {
		q.c.restartLease(q.leasing)
	}
	q.detached = true
	q.c.mu.Lock()
	if q.leasing != nil {
		q.leasing.detached = true
	}
	q.c.mu.Unlock()
	if !closed(q.done) {
		q.leaseMeanwhileLocked()
	}
	for _, it := range q.leasedItemsLocked() {
		it.gen.show()
	}
	q.handing.Unlock()
	q.endWaiting(nil)
	q.c.queue.detach(q)
}

func (q *request) leasedItemsLocked() []*item {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(q.items), func(it *item) bool { return q.leasing == nil || !it.committed })
}

func (q *request) leaseMeanwhile() {
	q.handing.Lock()
	defer q.handing.Unlock()
	q.leaseMeanwhileLocked()
}

// leaseMeanwhileLocked leases what the path of an unfinished refresh shows, since the job may start on that.
// The refresh then cannot switch the path under it. One that has cost others their data switches now instead.
func (q *request) leaseMeanwhileLocked() {
	// A client that a restart cuts off asks again, and `run` starts no command without its answer.
	noJobStarts := q.c.stopping.Load() || q.WhileAlive
	if q.leasing == nil || q.wish.digest != "" || noJobStarts {
		return
	}
	q.mu.Lock()
	items := q.items
	q.mu.Unlock()
	for _, it := range items {
		if old := q.c.current(it.gen.name); !it.committed && old != nil && old.hold() {
			q.leaseOldOrNew(it, old)
			old.release()
		}
	}
}

func (q *request) leaseOldOrNew(it *item, old *generation) {
	q.c.mu.Lock()
	hasEvicted := q.c.refreshAdmittedLocked(old)
	q.c.mu.Unlock()
	if hasEvicted && q.commit([]*item{it}, func(*item) bool { return true }, true) == nil {
		return
	}
	if err := q.c.commit(q.wish.who, q.leasing, commitment{gen: old, scope: q.leasedScope(it), shows: true}); err != nil {
		q.warn("%s is not leased: %v", old, err)
	}
}

func (q *request) mover() lease.Key {
	q.handing.Lock()
	defer q.handing.Unlock()
	if !q.movesLeaseLocked() {
		return lease.Key{}
	}
	return q.wish.lease
}
