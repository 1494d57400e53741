package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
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

func (q *request) task(ctx context.Context, it *item, all []*item) *task {
	return &task{
		g: it.gen,
		order: order{
			who: q.wish.who, why: fmt.Sprintf("staged by user %d", q.wish.who.UID), job: true, partial: q.Partial, filter: it.filter,
			walk: q.Refresh, verified: it.verified, listed: it.listed && it.filter.All(), fingerprint: it.fingerprint, digest: q.wish.digest,
			agreement: q.agreement, request: q.wish.request, leaseID: q.wish.lease.ID,
		},
		leasing: q.leasing,
		watch:   q.leaseWatch(it, all),
		beforeEvicting: func() error {
			it.releaseSpentBase()
			return cmp.Or(it.gen.checkSwitch(q.wish.who, q.mover()), q.checkLeaseCount(), q.settleLeaseLimit(it, all), q.checkListing(ctx, it))
		},
	}
}

// fill makes the items local, and tells the client as soon as their paths work.
func (q *request) fill(ctx context.Context, items []*item) error {
	tasks := make([]*task, len(items))
	for i, it := range items {
		tasks[i] = q.task(ctx, it, items)
		if err := q.present(ctx, it, q.wish.prompt && !it.deferred); err != nil {
			return err
		}
	}
	started := func() {
		q.endPreparation()
		if !closed(q.pathsWork) {
			close(q.pathsWork)
		}
	}
	err := q.c.fill(ctx, started, tasks...)
	// Data that went missing from a split, or from an unfinished version, shows only now. A second run repairs it.
	if err == nil && slices.ContainsFunc(tasks, func(t *task) bool { return t.run != nil && !t.g.present(ctx) }) {
		err = q.c.fillAgain(ctx, tasks)
	}
	if err == nil {
		err = q.c.restoreSplits(ctx, tasks)
	}
	for _, t := range tasks {
		if t.run != nil && t.g.data.Withheld() {
			q.warn("%s", t.g.outdatedWarning())
		}
		if t.g.data.Lost() || t.g.retireIfReplaced(t.err) {
			return lifecycle.ErrOvertaken // it starts anew under the same path
		}
		if errors.Is(t.err, source.ErrReplaced) && !errors.Is(t.err, stager.ErrProtected) && t.g.data.Protected() {
			return fault.Differs.Errorf("%w, and %w", t.err, stager.ErrProtected)
		}
	}
	return err
}

func (c *Catalog) fillAgain(ctx context.Context, tasks []*task) error {
	for _, t := range tasks {
		t.listed = false
	}
	return c.fill(ctx, nil, tasks...)
}

// restoreSplits fetches the files of finished splits that have followed the source while the request waited for its other versions.
func (c *Catalog) restoreSplits(ctx context.Context, tasks []*task) error {
	for round := 1; round < maxRounds && slices.ContainsFunc(tasks, (*task).mayHaveLostFiles); round++ {
		if err := c.fillAgain(ctx, tasks); err != nil {
			return err
		}
	}
	for _, t := range tasks {
		if !t.mayHaveLostFiles() {
			continue
		}
		_, lacking, err := t.g.fetcher.CountLocal(ctx, t.filter)
		if err != nil {
			return err
		}
		if lacking > 0 {
			return fault.Differs.Errorf("%s keeps changing while it is staged; try again once it is written", text.Printable(t.g.origin))
		}
	}
	return nil
}

// mayHaveLostFiles reports whether any local file of the task's generation has followed the source since its run succeeded.
func (t *task) mayHaveLostFiles() bool {
	return t.err == nil && t.run != nil && t.g.data.Losses() > t.run.losses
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
		it.pathWorked.Store(err == nil)
	}
	if err == nil && check && q.InPlace {
		it.relinkedSince.Store(g.isRelinked(ctx, q.wish.who))
	}
	return overtakenIf(err != nil && !g.Current(), err)
}

// checkCovers refuses at the start what `run --in-place --writable` would refuse after staging.
func (q *request) checkCovers(ctx context.Context, it *item) error {
	mustCover := q.InPlace && q.Writable
	if mustCover && (it.relinked || it.gen.isRelinked(ctx, q.wish.who)) {
		return fault.Differs.Errorf("--in-place --writable: %s leads to another directory by now than %s was staged from: "+
			"name the version itself, or leave out --in-place", text.Printable(it.gen.origin), it.gen)
	}
	return nil
}

// isRelinked reports whether the source says that the generation's path there leads to another directory or file by now.
func (g *generation) isRelinked(ctx context.Context, who source.Identity) bool {
	staged, err := g.realPath()
	if err != nil { // a single file that has not been looked up yet
		return false
	}
	now, err := ask(ctx, g.c, func(ctx context.Context) (string, error) { return g.source.Canonical(ctx, who, g.origin) })
	return err == nil && now != staged
}

// realPath returns, without links, the path of the directory or single file that the generation was made from.
func (g *generation) realPath() (string, error) {
	if g.fetcher.File == "" {
		return g.fetcher.Real, nil
	}
	n, err := g.data.Lookup(cache.Root, g.fetcher.File)
	if err != nil {
		return "", err
	}
	where, err := g.fetcher.Where(n.Serial)
	return where.Real, err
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
