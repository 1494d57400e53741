package catalog

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"stagefs/internal/lifecycle"
	"stagefs/stager"
)

// item is one reference of a request.
type item struct {
	*choice
	filter stager.Filter
	// coverage is what the filter has found, once that is known.
	coverage atomic.Pointer[stager.Coverage]
	// deferred says that its switch and its lease wait until it is staged and checked.
	deferred bool
	// pathWorked says that its path was found to lead to it. Another request may have taken that since.
	pathWorked atomic.Bool
	// relinkedSince says that its path at the source led to another directory when its own was handed out.
	relinkedSince atomic.Bool
	// committed is guarded by request.handing.
	committed bool
	// newlyLeased says that the request's lease did not hold the generation before.
	// overLimit says that users.max_leased has refused it. Both are guarded by Catalog.mu.
	newlyLeased, overLimit bool
	// acceptedBytes is the size at which its complete listing has passed that limit, or nil.
	acceptedBytes atomic.Pointer[int64]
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
	filters := make([]stager.Filter, len(targets))
	for i, t := range targets {
		filters[i] = q.filterFor(t, targets)
	}
	ctx, callOff := q.prepare(ctx, targets)
	defer callOff(nil)
	defer q.endPreparation()
	return cause(ctx, untilSettled(ctx, func() error { return q.attempt(ctx, targets, filters) }))
}

// attempt takes the request through its steps. With ErrOvertaken it can be made again.
func (q *request) attempt(ctx context.Context, targets []target, filters []stager.Filter) (outcome error) {
	defer q.agreement.withdrawVote()
	defer q.dropPromises()
	var items []*item
	defer func() {
		if outcome == nil {
			q.fixAnswer()
		}
		for _, it := range items {
			it.release()
		}
	}()
	for i, t := range targets {
		w := q.wish
		w.files = scopeOf(filters[i], q.Partial)
		ch, err := q.c.choose(ctx, w, t)
		if err != nil {
			return err
		}
		unchecked := q.wish.digest != "" && !ch.matches
		it := &item{choice: ch, filter: filters[i], deferred: unchecked || ch.timing == lifecycle.OnceStaged}
		if ch.gen.fetcher.File != "" { // a path into a single file's version names all of it
			it.filter = q.filter
		}
		items = append(items, it)
		if err := q.checkCovers(ctx, it); err != nil {
			return err
		}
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
		defer it.gen.beginSplit(q.wish.who, it.filter)()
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

// present takes any earlier generation out of the kernel's hands and, with check, makes sure that the path leads to the item's.
func (q *request) present(ctx context.Context, it *item, check bool) error {
	g := it.gen
	if !g.Current() {
		return overtakenIf(check, nil)
	}
	err := g.view.TakePath()
	if err == nil && check {
		err = g.view.Show(ctx)
		it.pathWorked.Store(err == nil)
	}
	if err == nil && check && q.InPlace {
		it.relinkedSince.Store(g.isRelinked(ctx, q.wish.who))
	}
	return overtakenIf(err != nil && !g.Current(), err)
}

// finish checks what has been staged, and only then switches and leases what waited for that.
func (q *request) finish(ctx context.Context, items []*item) error {
	for _, it := range items {
		if err := cmp.Or(q.checkListing(ctx, it), it.gen.checkContent("", q.wish.digest), q.settleLeaseLimit(it, items)); err != nil {
			return err
		}
	}
	if err := q.awaitAgreement(ctx, items); err != nil {
		return err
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
		if leasedAfterRun := it.deferred && q.leasing != nil; leasedAfterRun && !q.Partial {
			g.setFitted(it.filter)
		}
		g.markWanted()
		if g.frozen() {
			g.view.SetMayEvict(true)
		}
		if err := q.present(ctx, it, true); err != nil {
			return err
		}
		q.c.layout.staged(g)
		q.c.uncoverLatest(it.target)
		if q.Warm && !it.filter.All() && !g.data.Ready() {
			q.warn("%s is not warm: --warm needs all of a version, and only a split of it is staged", g)
		}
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
