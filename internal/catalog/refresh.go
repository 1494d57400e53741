package catalog

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// prepare finds the generation that an item's path is to mean, looking at the source again where that is due.
func (q *request) prepare(ctx context.Context, it *item) (err error) {
	c := q.c
	if leased := q.leased(it); leased != nil {
		it.Name = leased.Name // one lease sees one generation
	}
	if it.v, err = c.acquire(ctx, q.who, it.target); errors.Is(err, source.ErrReplaced) {
		return q.supersede(ctx, it, err)
	} else if err != nil {
		return err
	}
	v, unversioned := it.v, it.Version == ""
	if place, moved := q.moved(ctx, it); moved {
		return q.renew(ctx, it, place)
	}
	switch sum := v.Gen.Summary(); {
	case c.opt.Single != nil || sum == nil && !q.disturbs(v):
		return nil // a run looks at all of an open generation anyway
	case q.Refresh && !unversioned:
		if err := q.alone(v); err != nil && !q.resolving {
			return err
		}
	case sum == nil:
		if !unversioned {
			return nil
		}
	case !q.Refresh && it.fingerprint == sum.Fingerprint() || !unversioned && (it.Version != source.Latest || it.fingerprint == ""):
		return nil
	case !q.Refresh && it.fingerprint == "" && time.Since(v.record().Validated) < c.cfg().RevalidateAfter:
		return nil
	}
	place, changed, err := q.look(ctx, it)
	if fault.Of(err) == fault.Unavailable && q.localWillDo(it) {
		q.warn("cannot look for changes (%v); using %s as it was staged", err, v)
		return nil
	} else if err != nil || !changed {
		return err
	}
	return q.renew(ctx, it, place)
}

// disturbs reports whether a run of an open generation could replace files that another's job has staged and leased.
func (q *request) disturbs(v *capture) bool {
	return !v.staging() && v.Gen.Totals().LocalBytes > 0 && q.alone(v) != nil
}

// localWillDo reports whether an item may stay as it was staged while its source does not answer.
func (q *request) localWillDo(it *item) bool {
	return it.fingerprint == "" && (!q.Refresh || q.resolving && it.Version != "")
}

// supersede gets a user past a generation whose source is gone, if its version is a link that leads elsewhere now.
func (q *request) supersede(ctx context.Context, it *item, refusal error) error {
	old := q.c.local(it.target)
	if old == nil || !old.hold() {
		return refusal
	}
	it.v = old
	if place, moved := q.moved(ctx, it); moved {
		if err := q.renew(ctx, it, place); err != nil || cmp.Or(it.next, it.v) != old {
			return err
		}
	}
	return refusal
}

// moved reports whether an item needs a new generation whatever its content, and of which place. That is so if its
// version is a link that now leads elsewhere, or if unversioned data would get the path of an evicted generation.
func (q *request) moved(ctx context.Context, it *item) (place source.Place, moved bool) {
	v, sum := it.v, it.v.Gen.Summary()
	revived := it.Version == "" && it.fingerprint == "" && q.c.opt.Single == nil && v.Name.Version != generationName(v.Gen.ID())
	named := sum != nil && !q.Refresh && (it.fingerprint == sum.Fingerprint() || q.Expect == sum.Digest())
	if !revived && (named || !v.Source.ByLink(v.origin, v.Real)) || !v.Source.Up() {
		return place, false
	}
	ctx, cancel := context.WithTimeout(ctx, 2*glanceLimit) // what is local will do
	defer cancel()
	place, err := it.locate(ctx, q.who)
	return place, err == nil && (revived || place.Real != v.Real)
}

// renew starts the generation that is to follow an item's. A refresh switches a named version's path once
// that is staged. Any other request must do so before it gives the path to a job, and leaves a leased one alone.
func (q *request) renew(ctx context.Context, it *item, place source.Place) error {
	old, unversioned := it.v, it.Version == ""
	atOnce, judge := !unversioned && !q.Refresh && !q.resolving, q
	if atOnce {
		judge = &request{c: q.c, who: q.who} // for which this one's lease counts too
		old.switching.Lock()
		defer old.switching.Unlock()
		if q.c.lookup(old.Name) != old { // another request has just switched it
			now, err := q.c.acquire(ctx, q.who, it.target)
			if err == nil {
				q.replace(it, now)
			}
			return err
		}
	}
	keep := func(err error) error {
		if !atOnce {
			return err
		}
		q.warn("%s has changed, and is used as it was staged: %v", text.Printable(old.origin), err)
		return nil
	}
	if err := judge.alone(old); err != nil && !unversioned && !q.resolving {
		return keep(err)
	}
	next, err := q.c.successor(old, place, !unversioned)
	if err != nil {
		return err
	}
	if err := next.admit(ctx, q.who); err != nil {
		next.unhold()
		return err
	}
	if it.next = next; unversioned {
		q.replace(it, next)
	} else if atOnce {
		if old.hold() {
			it.earlier = old
		}
		if err := judge.swap(it); it.next != nil {
			it.next = nil
			next.unhold()
			return keep(cmp.Or(err, errOvertaken))
		}
	}
	return nil
}

var errOvertaken = errors.New("another request has refreshed it meanwhile; try again")

// leased returns the generation of unversioned data that the request's lease holds already, or nil.
func (q *request) leased(it *item) *capture {
	if q.lease == nil || it.Version != "" || it.fingerprint != "" || q.Refresh {
		return nil
	}
	versions := q.c.versionsOf(it.Dataset)
	q.c.mu.Lock()
	defer q.c.mu.Unlock()
	for _, v := range slices.Backward(versions) {
		for _, l := range q.c.leasesOn(v.Name) {
			if l.leaseKey == q.lease.leaseKey {
				return v
			}
		}
	}
	return nil
}

// alone returns nil if no lease but the request's own holds a version.
func (q *request) alone(v *capture) error {
	q.c.mu.Lock()
	defer q.c.mu.Unlock()
	return q.aloneLocked(v)
}

func (q *request) aloneLocked(v *capture) error {
	for _, l := range q.c.leasesOn(v.Name) {
		if q.lease == nil || l.leaseKey != q.lease.leaseKey {
			holder := "another user's lease"
			if l.UID == q.who.UID || q.who.UID == source.Self().UID {
				holder = "the lease " + text.Printable(l.ID)
			}
			return fault.NoSpace.Errorf("cannot refresh %s: %s holds it, and its path must not change under a job; try again once that is released", v, holder)
		}
	}
	return nil
}

// look compares a frozen generation with its source.
func (q *request) look(ctx context.Context, it *item) (place source.Place, changed bool, err error) {
	v, began, limit := it.v, time.Now(), q.c.cfg().MissTimeout
	if q.localWillDo(it) {
		limit = 2 * glanceLimit
	}
	ctx, cancel := v.whileAnswering(ctx, limit)
	defer cancel()
	place, err = ask(ctx, q.c, func(ctx context.Context) (source.Place, error) { return it.locate(ctx, q.who) })
	if err != nil || place.Real != v.Real || v.perUser.Load() || v.Gen.Damaged() && q.Refresh {
		return place, true, cause(ctx, err)
	}
	// The path of unversioned data depends on the answer. For one who will not wait, a new generation is always right.
	survey := ctx
	if (q.NoWait || q.Prompt) && it.Version == "" {
		survey, cancel = context.WithTimeout(ctx, glanceLimit)
		defer cancel()
	}
	changed, err = v.Changed(survey, q.who, source.Job)
	if err != nil && ctx.Err() == nil && survey.Err() != nil && v.Source.Up() {
		return place, true, nil
	} else if err == nil && !changed && v.Gen.Summary() != nil {
		v.c.mu.Lock()
		v.rec.Validated = began
		v.c.mu.Unlock()
		v.unsaved.Store(true)
	}
	return place, changed, cause(ctx, err)
}

// successor returns, held, the generation that is to follow v. Those who find v changed at the same time share one.
func (c *Catalog) successor(v *capture, p source.Place, inPlace bool) (*capture, error) {
	c.creating.Lock()
	defer c.creating.Unlock()
	for _, o := range slices.Backward(c.captures(func(o *capture) bool { return o.Dataset == v.Dataset && o.Gen.ID() > v.Gen.ID() })) {
		rec := o.record()
		follows := inPlace && rec.Pending && o.Name == v.Name || !inPlace && source.CompareVersions(o.Name.Version, v.Name.Version) > 0
		if follows && o.Real == p.Real && o.Root.Ino == p.Attr.Ino && o.Gen.Summary() == nil && (!o.IsArchive() || o.Root.Same(&p.Attr)) && o.hold() {
			return o, nil
		}
	}
	next, err := c.create(p, inPlace)
	if err == nil && !next.hold() {
		err = errors.New("the new generation was lost at once; see the daemon's log")
	}
	return next, err
}

// swap puts a refreshed generation in its version's place. Files that are open keep the old one.
func (q *request) swap(it *item) error {
	c, next := q.c, it.next
	c.creating.Lock()
	c.mu.Lock()
	old, err := c.current[next.Name], q.aloneLocked(next)
	if old == next {
		err = nil // another request has shared the refresh, and finished it
	} else if next.rec.Retired || old != nil && old.Gen.ID() > next.Gen.ID() {
		err = errOvertaken
	} else if err == nil {
		c.current[next.Name] = next
	}
	c.mu.Unlock()
	if err == nil {
		err = next.update(func(rec *record) { rec.Pending = false })
	}
	c.creating.Unlock()
	if c.lookup(next.Name) != next {
		return err
	}
	q.replace(it, next)
	if old != nil && old != next {
		old.stopWarming()
		for _, o := range c.captures(func(o *capture) bool { return o.Name == next.Name && o.Gen.ID() < next.Gen.ID() }) {
			c.retire(o)
		}
		c.dismissEarlier(next)
		if next.Gen.Ready() {
			next.serve(true)
		}
	}
	return err
}

// finishRefresh carries out a refresh for which no request waits, so that no lease is the refresher's own.
func (c *Catalog) finishRefresh(next *capture, o order) {
	old := c.lookup(next.Name)
	if old == nil || old.Gen.ID() > next.Gen.ID() {
		c.retire(next)
		return
	} else if !next.hold() {
		return
	}
	it := &item{next: next}
	if old.hold() {
		it.v = old
	}
	if it.v == nil || !c.spawn(func() {
		defer it.release()
		err := next.fill(c.ctx, o)
		if err == nil {
			_ = next.update(func(rec *record) { rec.Wanted = false }) // a sweep saves it if this cannot
		}
		if err == nil || o.partial && errors.Is(err, cache.ErrNoRoom) {
			err = (&request{c: c, who: o.who}).swap(it)
		}
		if err != nil && c.ctx.Err() == nil {
			c.log.Warn("a refresh is not finished", "version", next.String(), "error", err)
		}
	}) {
		it.release()
	}
}
