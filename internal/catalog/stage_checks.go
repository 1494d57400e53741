package catalog

import (
	"cmp"
	"context"
	"errors"
	"time"

	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/text"
	"stagefs/stager"
)

// promptListing is how long a prolog waits for a fingerprint to be checked. It may give up on its path after two seconds.
const promptListing = time.Second

// checkEarly checks all that can be known of an item before anything is changed for it.
func (q *request) checkEarly(ctx context.Context, it *item) error {
	for _, warning := range it.warnings {
		q.warn("%s", warning)
	}
	if q.leasing == nil && q.c.Draining() != nil {
		q.warn("this node is draining, so what is staged without a lease goes as soon as it is idle; use --lease, or `stagefs run`")
	}
	if err := cmp.Or(q.checkSplitCount(it), q.c.checkFirstStage(it.gen, &q.wish)); err != nil {
		return err
	}
	if !it.filter.Share().IsZero() {
		if err := it.gen.fetcher.CheckSpread(); err != nil {
			return err
		}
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
	if it.gen.frozen() {
		return q.checkFiles(ctx, it)
	}
	return q.checkRest(ctx, it)
}

// checkSplitCount returns the error that putting an item on the request's lease would meet now.
func (q *request) checkSplitCount(it *item) error {
	q.c.mu.Lock()
	defer q.c.mu.Unlock()
	_, err := it.gen.newHoldLocked(q.wish.lease, q.leasedScope(it))
	return err
}

// checkFiles returns nil if a listed generation has what the item names.
func (q *request) checkFiles(ctx context.Context, it *item) error {
	if err := q.checkSplit(ctx, it); err != nil {
		return err
	}
	if err := q.checkRest(ctx, it); err != nil {
		q.giveBack(it) // an archive's names are known only after it was leased
		return err
	}
	return q.checkNamed(ctx, it)
}

// checkSplit refuses a split of which a listed generation has no file, if a lease has kept changes out: the source may have them.
func (q *request) checkSplit(ctx context.Context, it *item) error {
	g := it.gen
	behindSource := g.record().Outdated || g.data.Withheld()
	if it.filter.All() || !behindSource || !g.data.Protected() {
		return nil
	}
	if picks, err := g.fetcher.Picks(ctx, it.filter); picks || err != nil {
		return err
	}
	refusal := g.leasedError(q.wish.who, q.wish.lease)
	q.giveBack(it)
	return refusal
}

// giveBack takes a refused item off the request's lease, which would refuse its next try, unless a job may rely on that.
func (q *request) giveBack(it *item) {
	c, key, name := q.c, q.wish.lease, lifecycle.Name(it.gen.name)
	q.handing.Lock()
	defer q.handing.Unlock()
	pathUntold := !q.detached && !q.wish.prompt
	c.mu.Lock()
	onlyForThis := it.committed && pathUntold && c.leases.TakenOnce(key, name)
	if onlyForThis {
		c.dropHoldLocked(key, name)
	}
	c.mu.Unlock()
	if onlyForThis {
		_ = c.saveLease(key) // the lease loop tries again
	}
}

// giveBackIfProtected is for a request that has ended. If leases kept it from the source's content, its own must not become one of them.
func (q *request) giveBackIfProtected(err error) {
	if !errors.Is(err, stager.ErrProtected) {
		return
	}
	q.mu.Lock()
	items := q.items
	q.mu.Unlock()
	for _, it := range items {
		q.giveBack(it)
	}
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
	n, _, err := it.findRest(ctx, q.wish.who)
	leadsOut := n.Leaves && !n.Refused // staging says that a target is closed
	if err != nil || !leadsOut {
		return err
	}
	return fault.NotFound.Errorf("%s is not in %s, since the link %s -> %s leaves the version; stage its target by that path, or ask for a --root that covers it",
		text.Printable(it.rest), it.gen, text.Printable(n.Name), text.Printable(n.Target))
}

// checkListing is for an item whose run has ended, with room or without.
func (q *request) checkListing(ctx context.Context, it *item) error {
	if it.fingerprint != "" && !it.gen.fetcher.Listed() && !it.listed && !it.matches { // a split, for a prolog that could not wait
		return fault.Usage.Errorf("the fingerprint of %s could not be checked in time; leave out --include, --exclude and --files-from", text.Printable(it.gen.origin))
	}
	if err := it.gen.checkContent(it.fingerprint, ""); err != nil {
		q.c.mu.Lock()
		defer q.c.mu.Unlock()
		it.gen.failure = failure{err: err, uid: q.wish.who.UID} // a job that has its path already finds it in status
		return err
	}
	return q.checkFiles(ctx, it)
}
