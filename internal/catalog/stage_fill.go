package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

// This file is the step of a request that makes its items local.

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
