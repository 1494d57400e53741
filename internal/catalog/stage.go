package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

const (
	maxRefs = 256
	// maxQueued bounds the operator's own requests, as users.max_queued does the others'.
	maxQueued        = 4096
	progressInterval = 200 * time.Millisecond
)

// request is one call of Stage. It goes on when its client has gone.
type request struct {
	c *Catalog
	api.StageRequest
	who    source.Identity
	filter stager.Filter
	lease  *lease
	// resolving says that the request only finds out what the source has, and switches no path.
	resolving bool

	prepared, done chan struct{}

	mu       sync.Mutex
	items    []*item
	warnings []text.Raw
	err      error
}

// item is one reference of a request.
type item struct {
	target
	v    *capture // held
	next *capture // held: the generation that a refresh is to put in v's place
	// earlier, if not nil, is held: v has taken its place, and may take files from it.
	earlier *capture
}

var digestPattern = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// Stage makes versions local. progress is called once their paths work, and then while they are staged.
func (c *Catalog) Stage(ctx context.Context, caller Caller, req api.StageRequest, progress func([]api.Status)) (api.StatusList, error) {
	q, err := c.newRequest(ctx, caller, req)
	if err == nil {
		err = c.enqueue(q)
	}
	if err != nil {
		return api.StatusList{}, err
	}
	tick := time.NewTicker(progressInterval)
	defer tick.Stop()
	for prepared := q.prepared; ; {
		select {
		case <-ctx.Done():
			return api.StatusList{}, ctx.Err()
		case <-prepared:
			if prepared = nil; req.NoWait {
				return q.result()
			}
		case <-q.done:
			list, err := q.result()
			if err != nil && len(list.Versions) > 0 {
				progress(list.Versions)
			}
			return list, err
		case <-tick.C:
		}
		if list, _ := q.result(); prepared == nil {
			progress(list.Versions)
		}
	}
}

func (c *Catalog) newRequest(ctx context.Context, caller Caller, req api.StageRequest) (q *request, err error) {
	q = &request{c: c, StageRequest: req, prepared: make(chan struct{}), done: make(chan struct{})}
	if q.Expect = strings.ToLower(strings.TrimSpace(q.Expect)); q.Expect != "" && !strings.Contains(q.Expect, ":") {
		q.Expect = "sha256:" + q.Expect
	}
	if q.filter, err = stager.NewFilter(req.Include, req.Exclude); err != nil {
		return nil, err
	}
	switch {
	case len(req.Refs) == 0 || len(req.Refs) > maxRefs:
		return nil, fault.Usage.Errorf("name from 1 to %d references", maxRefs)
	case q.Expect != "" && !digestPattern.MatchString(q.Expect):
		return nil, fault.Usage.Errorf("%q is no digest; `stagefs status REF` shows one, as sha256: and 64 hex digits", req.Expect)
	case q.Expect != "" && (len(req.Refs) > 1 || req.NoWait || req.Partial || !q.filter.All()):
		return nil, fault.Usage.Errorf("--expect needs all of one version: leave out --no-wait, --partial, --include, --exclude and further references")
	case req.Refresh && c.opt.Single != nil:
		return nil, fault.Usage.Errorf("a mount of one directory is refreshed by mounting it again")
	}
	if q.who, err = c.actor(ctx, caller, req.Actor); err != nil {
		return nil, err
	}
	q.lease, err = c.newLease(q.who, caller.PID, &q.StageRequest)
	return q, err
}

func (c *Catalog) enqueue(q *request) error {
	uid, limit := q.who.UID, maxQueued
	if most := c.cfg().Users.MaxQueued; uid != source.Self().UID && most > 0 {
		limit = most
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queued[uid] >= limit {
		return fault.NoSpace.Errorf("user %d has %d stage requests in progress, the limit; wait for one to end", uid, limit)
	}
	c.queued[uid]++
	if !c.spawnLocked(func() {
		err := q.carryOut(c.ctx)
		c.mu.Lock()
		if c.queued[uid]--; c.queued[uid] == 0 {
			delete(c.queued, uid)
		}
		c.mu.Unlock()
		if errors.Is(err, context.Canceled) && c.ctx.Err() == nil {
			err = errors.New("staging was called off, by an eviction or a refresh of the version")
		}
		q.mu.Lock()
		q.err = err
		q.mu.Unlock()
		close(q.done)
	}) {
		return context.Canceled
	}
	return nil
}

func (q *request) warn(format string, args ...any) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.warnings = append(q.warnings, text.Raw(fmt.Sprintf(format, args...)))
}

func (q *request) result() (api.StatusList, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	list := api.StatusList{Warnings: q.warnings}
	for _, it := range q.items {
		s := cmp.Or(it.next, it.v).status(q.who)
		if s.Path = text.Raw(filepath.Join(string(s.Path), it.rest)); s.State != api.Ready && !closed(q.done) {
			s.State, s.Error = api.Staging, nil
		}
		list.Versions = append(list.Versions, s)
	}
	return list, q.err
}

func closed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

func (q *request) carryOut(ctx context.Context) error {
	var items []*item
	defer func() {
		for _, it := range items {
			it.release()
		}
	}()
	var versions []*capture
	for _, ref := range q.Refs {
		t, err := q.c.resolve(ctx, q.who, ref)
		if err != nil {
			return err
		}
		it := &item{target: t}
		if items = append(items, it); t.warning != "" {
			q.warn("%s", t.warning)
		}
		if err := q.prepare(ctx, it); err != nil {
			return err
		}
		if err := q.findRest(ctx, it); err != nil {
			return err
		}
		if it.fingerprint != "" && q.NoWait && it.next == nil { // there is no later answer in which to refuse
			if err := cmp.Or(it.v.index(ctx, q.who, it.fingerprint), q.check(it)); err != nil {
				return err
			}
		}
		it.v.lastUsed.Store(q.c.now().UnixNano())
		versions = append(versions, it.v)
	}
	if err := q.take(versions); err != nil {
		return err
	}
	q.mu.Lock()
	q.items = items
	q.mu.Unlock()
	errs := make([]error, len(items))
	var group, started sync.WaitGroup
	for i, it := range items {
		started.Add(1)
		group.Go(func() { errs[i] = q.complete(ctx, it, sync.OnceFunc(started.Done)) })
	}
	started.Wait()
	close(q.prepared)
	group.Wait()
	return cmp.Or(errs...)
}

// findRest returns nil if a path that leads into a version names something there.
// An archive can say so only once it has been read.
func (q *request) findRest(ctx context.Context, it *item) error {
	v := cmp.Or(it.next, it.v)
	n, err := v.Gen.Node(cache.Root)
	if it.rest == "" || v.IsArchive() && !n.Listed {
		return nil
	}
	for name := range strings.SplitSeq(it.rest, "/") {
		// What lies behind a link, or in a directory that may be closed to the user, is for the mount to say.
		if err != nil || n.Type() == syscall.S_IFLNK || q.c.shared && q.who.UID != 0 && n.Serial != cache.Root &&
			n.IsDir() && (v.Judged(n, fusefs.Search) || !permits(&n.Attr, q.who, fusefs.Search)) {
			break
		} else if !n.IsDir() {
			err = cache.ErrAbsent
		} else if v.Gen.Summary() != nil || v.IsArchive() {
			n, err = v.Gen.Lookup(n.Serial, name)
		} else {
			n, err = v.Version.Lookup(ctx, q.who, n.Serial, name)
		}
	}
	if errors.Is(err, cache.ErrAbsent) {
		return fault.NotFound.Errorf("%s has no %s; check the path", v, text.Printable(filepath.Join(v.origin, it.rest)))
	}
	return nil // any other failure shows as the version is staged
}

func (it *item) release() {
	for _, v := range []*capture{it.v, it.next, it.earlier} {
		if v != nil {
			v.unhold()
		}
	}
}

// take leases the versions, if the request asks for that.
func (q *request) take(versions []*capture) error {
	if q.lease == nil {
		return nil
	}
	warning, err := q.c.takeLease(q.lease, versions)
	if warning != nil {
		q.warn("%v", warning)
	}
	for _, v := range slices.Backward(versions) {
		if err == nil {
			err = q.c.withinLeaseLimit(q.lease.leaseKey, v)
		}
	}
	return err
}

func (q *request) order(it *item) order {
	o := order{
		who: q.who, why: fmt.Sprintf("staged by user %d", q.who.UID), job: true,
		partial: q.Partial, walk: q.Refresh, fingerprint: it.fingerprint, filter: q.filter,
		unmatched: func() { q.warn("no file matches the patterns given to --include and --exclude, in %s", refOf(it.Name)) },
	}
	if v := it.v; q.lease != nil {
		o.within = func() error { return q.c.withinLeaseLimit(q.lease.leaseKey, v) }
	}
	return o
}

// complete stages one item, and checks it. It calls started once a crash would no longer lose the request.
func (q *request) complete(ctx context.Context, it *item, started func()) error {
	defer started()
	v := cmp.Or(it.next, it.v)
	q.c.dismissEarlier(v)
	if v.Gen.Ready() && it.next == nil {
		if err := q.check(it); err != nil {
			return err
		}
		v.serve(false)
	}
	first := q.order(it)
	first.started = started
	err := v.fill(ctx, first)
	// A generation that its source or the index no longer backs is started anew, under the same path.
	for tries := 0; tries < 2 && it.next == nil && (errors.Is(err, source.ErrReplaced) && v.Gen.Summary() == nil || v.Gen.Lost()); tries++ {
		t := it.target
		if t.Name = v.Name; q.c.opt.Single == nil {
			q.c.retire(v)
		} else if t.Name = q.c.theSingle().Name; t.Name == v.Name {
			break
		}
		if v, err = q.c.acquire(ctx, q.who, t); err != nil {
			return err
		}
		q.replace(it, v)
		q.c.dismissEarlier(v)
		err = v.fill(ctx, q.order(it))
	}
	if errors.Is(err, cache.ErrNoRoom) && q.Partial {
		err = nil
	}
	if err == nil && it.next != nil {
		if err = q.swap(it); errors.Is(err, errOvertaken) {
			err = fault.Other.Errorf("cannot refresh %s: %w", v, err)
		}
	}
	if err == nil {
		err = cmp.Or(q.check(it), q.findRest(ctx, it))
	}
	if q.c.opt.Single != nil {
		v.awaitWarming() // its user may unmount next, which open directories would refuse
	}
	if v.saveIfChanged(time.Minute); err == nil && q.Warm && v.Gen.Ready() {
		v.stopWarming()
		if err := v.warm(ctx, fusefs.WarmAll, q.who.UID != v.Root.UID); err != nil {
			q.warn("%v", err)
		}
	}
	return err
}

// replace makes v, which is held, the item's generation.
func (q *request) replace(it *item, v *capture) {
	q.mu.Lock()
	old := it.v
	it.v, it.next = v, nil
	q.mu.Unlock()
	old.unhold()
}

// check returns an error of class Differs unless the item has the digest and the listing that were asked for.
func (q *request) check(it *item) error {
	if sum := it.v.Gen.Summary(); q.Expect != "" && sum != nil && sum.Digest() != q.Expect {
		return fault.Differs.Errorf("%s has the digest %s, not %s; if the source has changed since it was staged, add --refresh", it.v, sum.Digest(), q.Expect)
	}
	if it.fingerprint == "" {
		return nil
	} else if !it.v.Listed() {
		return fault.Usage.Errorf("a fingerprint covers all of %s; leave out --include and --exclude", text.Printable(it.v.origin))
	}
	have, err := it.v.Fingerprint()
	if err == nil && have != it.fingerprint {
		err = fault.Differs.Errorf("%s has changed since it was resolved: its fingerprint is %s, not %s; run `stagefs resolve` again",
			text.Printable(it.v.origin), have, it.fingerprint)
	}
	return err
}
