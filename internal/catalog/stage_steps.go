package catalog

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"stagefs/internal/fault"
	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/text"
)

// item is one reference of a request.
type item struct {
	*choice
	// deferred says that its switch and its lease wait until it is staged and checked.
	deferred bool
	// committed is guarded by request.handing.
	committed bool
	// newlyLeased says that the request's lease did not hold the generation before.
	newlyLeased bool
}

func (q *request) carryOut(ctx context.Context) error {
	targets := make([]target, len(q.Refs))
	for i, ref := range q.Refs {
		t, err := q.c.resolve(ctx, q.wish.who, ref)
		if err != nil {
			return err
		}
		if t.warning != "" {
			q.warn("%s", t.warning)
		}
		targets[i] = t
	}
	return untilSettled(ctx, func() error { return q.attempt(ctx, targets) })
}

// attempt takes the request through its steps. With ErrOvertaken it can be made again.
func (q *request) attempt(ctx context.Context, targets []target) error {
	var items []*item
	defer func() {
		for _, it := range items {
			it.release()
		}
	}()
	for _, t := range targets {
		ch, err := q.c.choose(ctx, q.wish, t)
		if err != nil {
			return err
		}
		unchecked := q.wish.digest != "" && !ch.matches
		it := &item{choice: ch, deferred: unchecked || ch.timing == lifecycle.OnceStaged}
		items = append(items, it)
		if err := q.checkEarly(ctx, it); err != nil {
			return err
		}
	}
	if err := q.commitEarly(items); err != nil {
		return err
	}
	for i, it := range items {
		if !it.deferred && it.kind() == lifecycle.Present {
			targets[i].Name = it.gen.name // its path may be in use from now on, so another attempt keeps it
		}
	}
	err := q.fill(ctx, items)
	if is[*RoomError](err) {
		q.leaseMeanwhile() // the paths are printed all the same
	}
	if err != nil {
		return err
	}
	return q.finish(ctx, items)
}

// promptListing is how long a prolog waits for a fingerprint to be checked. It may give up on its path after two seconds.
const promptListing = time.Second

// checkEarly checks all that can be known of an item before anything is changed for it.
func (q *request) checkEarly(ctx context.Context, it *item) error {
	for _, warning := range it.warnings {
		q.warn("%s", warning)
	}
	if it.gen.data.Ready() {
		if _, err := it.gen.data.CheckPresence(ctx); err != nil {
			return err
		}
	}
	if it.fingerprint != "" {
		if err := q.checkFingerprint(ctx, it); err != nil {
			return err
		}
	}
	return q.checkRest(ctx, it)
}

func (q *request) checkFingerprint(ctx context.Context, it *item) error {
	changesNoPath := it.timing == lifecycle.Never || it.kind() == lifecycle.Present
	if !q.Prompt || q.NoWait || !changesNoPath {
		return it.list(ctx, q.wish.who, false)
	}
	brief, cancel := context.WithTimeout(ctx, promptListing)
	defer cancel()
	err := it.list(brief, q.wish.who, false)
	if err != nil && brief.Err() != nil && ctx.Err() == nil {
		return nil // the task prolog tells the job, and checkListing ends the check
	}
	return err
}

// checkRest returns nil if a path that leads into a version names something there.
func (q *request) checkRest(ctx context.Context, it *item) error {
	_, _, err := it.findRest(ctx, q.wish.who)
	return err
}

// commitEarly switches and leases all that need not wait for its data.
func (q *request) commitEarly(items []*item) error {
	if err := q.checkLeaseLimit(items); err != nil {
		return err
	}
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
			gen: it.gen, switches: it.timing != lifecycle.Never, shows: shows && q.leasing != nil,
			movesLease: q.movesLeaseLocked(), check: func() error { return q.checkOneGenerationLocked(it) },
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
	if err := q.c.commit(q.wish.who, q.leasing, commitment{gen: old, shows: true}); err != nil {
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

func (q *request) task(ctx context.Context, it *item) *task {
	return &task{
		g: it.gen,
		order: order{
			who: q.wish.who, why: fmt.Sprintf("staged by user %d", q.wish.who.UID), job: true, partial: q.Partial, filter: q.filter,
			walk: q.Refresh, verified: it.verified, listed: it.listed && q.filter.All(), fingerprint: it.fingerprint, digest: q.wish.digest,
		},
		watch: q.leaseWatch(it),
		beforeEvicting: func() error {
			it.releaseSpentBase()
			return cmp.Or(it.gen.checkSwitch(q.wish.who, q.mover()), q.checkListing(ctx, it))
		},
	}
}

// checkListing is for an item whose run has ended, with room or without.
func (q *request) checkListing(ctx context.Context, it *item) error {
	if it.fingerprint != "" && !it.gen.fetcher.Listed() && !it.listed && !it.matches { // a split, for a prolog that could not wait
		return fault.Usage.Errorf("the fingerprint of %s could not be checked in time; leave out --include and --exclude", text.Printable(it.gen.origin))
	}
	if err := it.gen.checkContent(it.fingerprint, ""); err != nil {
		q.c.mu.Lock()
		defer q.c.mu.Unlock()
		it.gen.failure = failure{err: err, uid: q.wish.who.UID} // a job that has its path already finds it in status
		return err
	}
	return q.checkRest(ctx, it)
}

// fill makes the items local, and tells the client as soon as their paths work.
func (q *request) fill(ctx context.Context, items []*item) error {
	tasks := make([]*task, len(items))
	for i, it := range items {
		tasks[i] = q.task(ctx, it)
		if err := q.present(ctx, it, q.wish.prompt && !it.deferred); err != nil {
			return err
		}
	}
	started := func() {
		if !closed(q.pathsWork) {
			close(q.pathsWork)
		}
	}
	err := q.c.fill(ctx, started, tasks...)
	// Data that went missing from a split, or from an unfinished version, shows only now. A second run repairs it.
	if err == nil && slices.ContainsFunc(tasks, func(t *task) bool { return t.run != nil && !t.g.present(ctx) }) {
		for _, t := range tasks {
			t.listed = false
		}
		err = q.c.fill(ctx, nil, tasks...)
	}
	for i, t := range tasks {
		if t.unmatched && t.g.data.Withheld() { // the source may have them by now
			return t.g.leasedError(q.wish.who, q.wish.lease)
		} else if t.unmatched {
			q.warn("no file matches the patterns given to --include and --exclude, in %s", refOf(items[i].Name))
		}
		if t.run != nil && t.g.data.Withheld() {
			q.warn("%s", t.g.outdatedWarning())
		}
		if t.g.data.Lost() || t.g.retireIfReplaced(t.err) {
			return lifecycle.ErrOvertaken // it starts anew under the same path
		}
	}
	return err
}

func (g *generation) present(ctx context.Context) bool {
	present, err := g.data.CheckPresence(ctx)
	return present && err == nil
}

// present takes any earlier generation out of the kernel's hands and, with check, makes sure that the path leads to the item's.
func (q *request) present(ctx context.Context, it *item, check bool) error {
	g := it.gen
	if !g.Current() {
		return overtakenIf(check, nil)
	}
	err := g.view.TakePath()
	if err == nil && check {
		err = g.view.Show(ctx)
	}
	return overtakenIf(err != nil && !g.Current(), err)
}

// finish checks what has been staged, and only then switches and leases what waited for that.
func (q *request) finish(ctx context.Context, items []*item) error {
	for _, it := range items {
		if err := cmp.Or(q.checkListing(ctx, it), it.gen.checkContent("", q.wish.digest), q.checkLeaseLimit([]*item{it})); err != nil {
			return err
		}
	}
	q.handing.Lock()
	err := q.commit(items, func(it *item) bool { return it.deferred }, true)
	for _, it := range q.leasedItemsLocked() {
		it.gen.show()
	}
	q.handing.Unlock()
	if err != nil {
		return err
	}
	q.c.restartLease(q.leasing)
	for _, it := range items {
		g := it.gen
		if err := q.present(ctx, it, true); err != nil {
			return err
		}
		q.c.layout.staged(g)
		g.markWanted()
		if q.Warm && g.data.Ready() {
			if err := g.view.Warm(ctx, q.wish.who.UID != g.fetcher.Root.UID); err != nil {
				q.warn("%s is not wholly warm: %v", g, err)
			}
		}
	}
	return nil
}

// markWanted notes that a generation is more than looked at.
func (g *generation) markWanted() {
	if g.record().LookedAt {
		g.edit(func(rec *record) { rec.LookedAt = false })
	}
	g.saveIfChanged(time.Minute)
}
