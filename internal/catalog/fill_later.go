package catalog

import (
	"cmp"
	"context"
	"errors"

	"stagefs/cache"
	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
)

// laterOrder is an order for which no request waits.
type laterOrder struct {
	order
	chosen *choice
}

// fillLater carries out an order for which no request waits. A candidate then gets its name, unless a lease is in the way.
func (c *Catalog) fillLater(g *generation, o order) { c.fillAfter(&choice{gen: g}, o) }

// fillAfter is fillLater for a choice, whose base it keeps for as long as that can give data.
func (c *Catalog) fillAfter(chosen *choice, o order) {
	c.fillTogether([]laterOrder{{o, chosen}}, func(error) {})
}

// fillTogether is fillAfter for orders that get their room together or not at all. It calls done with the outcome, while it still holds them.
func (c *Catalog) fillTogether(orders []laterOrder, done func(error)) {
	var tasks []*task
	var held []*choice
	for _, o := range orders {
		g := o.chosen.gen
		if !g.hold() {
			continue
		}
		ch := &choice{gen: g, base: o.chosen.base}
		o.chosen.base = nil
		o.verified = o.chosen.verified || g.empty()
		g.countLater(1)
		held = append(held, ch)
		tasks = append(tasks, &task{order: o.order, g: g, unattended: true, beforeEvicting: func() error {
			ch.releaseSpentBase()
			c.measureLeases()
			c.acceptOrphan(g, &o.order)
			return cmp.Or(g.checkSwitch(o.who, lease.Key{}), g.checkFingerprintLater(&o.order))
		}})
	}
	end := func() {
		for _, ch := range held {
			ch.gen.countLater(-1)
			ch.release()
		}
	}
	spawned := c.spawn(func(ctx context.Context) {
		defer end()
		err := c.fillUnattended(ctx, tasks)
		for _, t := range tasks {
			t.finishUnattended(ctx, err)
		}
		done(err)
	})
	if !spawned {
		done(context.Canceled)
		end()
	}
}

// fillUnattended is fill for tasks that no request waits for, and checks their splits as a request would.
func (c *Catalog) fillUnattended(ctx context.Context, tasks []*task) error {
	var checks []func() error
	for _, t := range tasks {
		if t.filter.All() || t.g.frozen() {
			continue
		}
		defer t.g.beginSplit(t.who, t.filter)()
		check := func() error {
			found, err := t.g.cover(ctx, &t.order)
			t.g.noteCoverage(t.who, t.filter, found, err)
			return err
		}
		checks = append(checks, check)
		mayEvict := t.beforeEvicting
		t.beforeEvicting = func() error { return cmp.Or(check(), mayEvict()) }
	}
	if err := c.fill(ctx, nil, tasks...); err != nil {
		return err
	}
	var failure error
	for _, check := range checks {
		failure = cmp.Or(failure, check())
	}
	return failure
}

// checkFingerprintLater returns a MismatchError if an order for which no request waits would refuse what has been listed.
func (g *generation) checkFingerprintLater(o *order) error {
	if !g.fetcher.Listed() {
		return nil
	}
	refusal := g.checkContent(o.fingerprint, "")
	if refusal != nil {
		g.noteFailure(refusal, o.who, false) // a job that has its path already finds it in status
	}
	return refusal
}

// finishUnattended acts on the outcome of the task's filling.
func (t *task) finishUnattended(ctx context.Context, err error) {
	g, c := t.g, t.g.c
	if unavailable(err) && errors.Is(t.err, cache.ErrNoRoom) {
		g.noteFailure(err, t.who, false) // no run of its own has met the outage, and the next sweep would walk it again
	}
	g.retireIfReplaced(t.err)
	if g.state() != lifecycle.Candidate {
		return
	}
	if err == nil {
		err = c.commit(t.who, nil, commitment{gen: g, switches: true})
	}
	if err != nil && ctx.Err() == nil && !errors.Is(err, context.Canceled) {
		c.log.Warn("a refresh is not finished", "version", g.String(), "error", err)
	}
}

func (g *generation) countLater(change int) {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	g.fillsLater += change
}
