package catalog

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"stagefs/internal/api"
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
	if it.v, err = c.acquire(ctx, q.who, it.target); err != nil {
		return err
	}
	v, unversioned := it.v, it.Version == ""
	if place, moved := q.moved(ctx, it); moved {
		return q.renew(ctx, it, place)
	}
	switch sum := v.Gen.Summary(); {
	case sum == nil || c.opt.Single != nil:
		return nil // a run looks at all of an open generation anyway
	case q.Refresh && !unversioned:
		if err := q.alone(v); err != nil {
			return err
		}
	case !unversioned || !q.Refresh && it.fingerprint == sum.Fingerprint():
		return nil
	case !q.Refresh && it.fingerprint == "" && time.Since(v.record().Validated) < c.cfg().RevalidateAfter:
		return nil
	}
	place, changed, err := q.look(ctx, it)
	if class := fault.Of(err); class == fault.Unavailable && !q.Refresh && it.fingerprint == "" {
		q.warn("cannot look for changes (%v); using %s as it was staged", err, v)
		return nil
	} else if err != nil || !changed {
		return err
	}
	return q.renew(ctx, it, place)
}

// moved reports whether an item needs a new generation whatever its content, and of which place. That is so if its
// version is a link that now leads elsewhere, or if unversioned data would get the path of an evicted generation.
func (q *request) moved(ctx context.Context, it *item) (place source.Place, moved bool) {
	v := it.v
	revived := it.Version == "" && it.fingerprint == "" && q.c.opt.Single == nil && v.Name.Version != generationName(v.Gen.ID())
	if !revived && !v.Source.ByLink(v.origin, v.Real) || !v.Source.Up() {
		return place, false
	}
	ctx, cancel := context.WithTimeout(ctx, 2*glanceLimit) // what is local will do
	defer cancel()
	place, err := it.locate(ctx, q.who)
	if err != nil || revived || place.Real == v.Real {
		return place, err == nil && revived
	}
	if err := q.alone(v); err != nil {
		q.warn("%s leads elsewhere by now, and is used as it was staged: %v", text.Printable(v.origin), err)
		return place, false
	}
	return place, true
}

// renew starts the generation that is to follow an item's.
func (q *request) renew(ctx context.Context, it *item, place source.Place) error {
	unversioned := it.Version == ""
	next, err := q.c.successor(it.v, place, !unversioned)
	if err != nil {
		return err
	}
	if err := next.admit(ctx, q.who); err != nil {
		next.unhold()
		return err
	}
	if unversioned {
		q.replace(it, next)
	} else {
		it.next = next
	}
	return nil
}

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
	if !q.Refresh && it.fingerprint == "" {
		limit = 2 * glanceLimit // what is local will do
	}
	ctx, cancel := v.whileAnswering(ctx, limit)
	defer cancel()
	place, err = ask(ctx, q.c, func(ctx context.Context) (source.Place, error) { return it.locate(ctx, q.who) })
	if err != nil || place.Real != v.Real || v.perUser.Load() || v.Gen.Damaged() && q.Refresh {
		return place, true, cause(ctx, err)
	}
	// The path of unversioned data depends on the answer. For one who will not wait, a new generation is always right.
	survey := ctx
	if q.NoWait && it.Version == "" {
		survey, cancel = context.WithTimeout(ctx, glanceLimit)
		defer cancel()
	}
	changed, err = v.Changed(survey, q.who, source.Job)
	if err != nil && ctx.Err() == nil && survey.Err() != nil && v.Source.Up() {
		return place, true, nil
	} else if err == nil && !changed {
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
		next.serve(true)
	}
	return err
}

// Resolve returns a reference that means the same data on every node.
func (c *Catalog) Resolve(ctx context.Context, caller Caller, req api.RefRequest) (api.Resolved, error) {
	who, t, err := c.begin(ctx, caller, req)
	if err != nil {
		return api.Resolved{}, err
	}
	q, it := &request{c: c, who: who}, &item{target: t}
	if t.warning != "" {
		q.warn("%s", t.warning)
	}
	name := t.Dataset
	if t.src.Versioned() {
		if it.Version, err = c.fixedVersion(ctx, who, t); err != nil {
			return api.Resolved{}, err
		}
		name += "@" + it.Version
	} else if t.src.Kind != source.Template {
		name = t.path
	}
	result := api.Resolved{Dataset: text.Raw(t.Dataset), Version: text.Raw(it.Version), Ref: text.Raw(name)}
	if !t.src.Versioned() || it.Version == source.Latest {
		defer it.release()
		if result.Fingerprint, err = q.fingerprint(ctx, it); err != nil {
			return api.Resolved{}, err
		}
		result.Version, result.Ref = text.Raw(it.v.Name.Version), text.Raw(name+"@fp-"+result.Fingerprint)
	}
	result.Warnings = q.warnings
	return result, nil
}

// fixedVersion returns a target's version, if who may read it, or the one that it is a link to.
func (c *Catalog) fixedVersion(ctx context.Context, who source.Identity, t target) (string, error) {
	_, err := c.describe(ctx, who, t)
	if v := c.lookup(t.Name); err != nil || v != nil && !v.Source.ByLink(v.origin, v.Real) {
		return t.Version, err
	}
	other, err := ask(ctx, c, func(ctx context.Context) (string, error) { return t.src.AliasOf(ctx, who, t.Name) })
	return cmp.Or(other, t.Version), err
}

// fingerprint returns that of the listing which other nodes will find, rather than of the one that this node has.
func (q *request) fingerprint(ctx context.Context, it *item) (string, error) {
	q.Refresh = it.Version == "" && it.fingerprint == ""
	if err := q.prepare(ctx, it); err != nil {
		return "", err
	}
	if it.next != nil {
		q.replace(it, it.next) // the path switches at the next stage
	}
	if err := cmp.Or(it.v.index(ctx, q.who), q.check(it)); err != nil {
		return "", err
	}
	return it.v.Fingerprint()
}

// index lists all of an open generation, as its source has it now.
func (v *capture) index(ctx context.Context, who source.Identity) error {
	if v.Gen.Summary() != nil {
		return nil
	}
	err := v.fill(ctx, order{who: who, job: true, listing: true, walk: !v.Source.Versioned()})
	if fault.Of(err) == fault.NoSpace && v.Listed() {
		return nil
	}
	return v.missed(err)
}
