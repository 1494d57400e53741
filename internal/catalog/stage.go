package catalog

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/spread"
	"stagefs/internal/text"
	"stagefs/stager"
)

const (
	maxRefs          = 256
	progressInterval = 200 * time.Millisecond
)

// request is one call of Stage. It goes on when its client has gone.
type request struct {
	c *Catalog
	api.StageRequest
	wish        wish
	filter      stager.Filter // its patterns and its list; each item adds its path
	releaseList func()
	leasing     *leasing   // nil if it takes no lease
	agreement   *agreement // nil unless it is a part of a spread
	spreadID    string
	cancel      context.CancelFunc
	queued      bool // guarded by queue.mu

	pathsWork, done chan struct{}

	// handing orders the steps that change the lease against the client's leaving. It is held across a commit.
	handing  sync.Mutex
	detached bool // the client has its paths or has gone, so its job may be reading

	mu       sync.Mutex
	items    []*item
	answer   []api.Status // nil until it has succeeded
	warnings []text.Raw
	err      error
}

var digestPattern = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// stageHere is Stage on this node alone.
func (c *Catalog) stageHere(ctx context.Context, caller Caller, req api.StageRequest, progress func([]api.Status)) (api.StatusList, error) {
	q, err := c.newRequest(ctx, caller, req, spread.Share{})
	if err == nil {
		err = q.holdList(caller)
	}
	if err == nil {
		err = c.start(q)
	}
	if err != nil {
		return api.StatusList{}, err
	}
	defer q.detach()
	select {
	case <-ctx.Done():
		return api.StatusList{}, ctx.Err()
	case <-q.pathsWork:
	case <-q.done:
	}
	tick := time.NewTicker(progressInterval)
	defer tick.Stop()
	for !closed(q.done) && !req.NoWait {
		progress(q.statuses(withoutLeases))
		select {
		case <-ctx.Done():
			return api.StatusList{}, ctx.Err()
		case <-q.done:
		case <-tick.C:
		}
	}
	list, err := q.result()
	if req.NoWait && closed(q.pathsWork) {
		return list, nil // staging has started, however it has gone since
	}
	if err != nil && len(list.Versions) > 0 {
		first := &list.Versions[0] // an error has no room for the request's warnings
		first.Warnings = slices.Concat(list.Warnings, first.Warnings)
		progress(list.Versions)
	}
	return list, err
}

func (c *Catalog) newRequest(ctx context.Context, caller Caller, req api.StageRequest, share spread.Share) (q *request, err error) {
	q = &request{c: c, StageRequest: req, pathsWork: make(chan struct{}), done: make(chan struct{})}
	q.wish = wish{purpose: lifecycle.Stage, digest: normalDigest(req.Expect), prompt: req.NoWait || req.Prompt}
	if q.filter, err = stager.NewFilter(req.Include, req.Exclude); err != nil {
		return nil, err
	}
	if !share.IsZero() {
		q.filter = stager.ShareFilter(share)
	}
	if err := q.validate(); err != nil {
		return nil, err
	}
	if req.Refresh {
		q.wish.freshness = lifecycle.Fresh
	}
	if q.wish.who, err = c.actor(ctx, caller, req.Actor); err != nil {
		return nil, err
	}
	terms, err := c.leaseTerms(q.wish.who, caller.PID, &req)
	if terms != nil {
		q.leasing = &leasing{terms: terms, warn: func(err error) { q.warn("%v", err) }, workDir: workDirOf(caller.PID)}
		q.wish.lease = terms.Key()
	}
	q.wish.request = q.identify()
	return q, err
}

func normalDigest(digest string) string {
	digest = strings.ToLower(strings.TrimSpace(digest))
	if digest != "" && !strings.Contains(digest, ":") {
		return "sha256:" + digest
	}
	return digest
}

func (q *request) validate() error {
	expects := q.wish.digest != ""
	wantsAllOfOne := len(q.Refs) == 1 && !q.NoWait && !q.Partial && q.filter.All() && q.List == ""
	switch {
	case len(q.Refs) == 0 || len(q.Refs) > maxRefs:
		return fault.Usage.Errorf("name from 1 to %d references", maxRefs)
	case q.List != "" && len(q.Refs) > 1:
		return fault.Usage.Errorf("--files-from lists the files of one reference: give only that one")
	case expects && !digestPattern.MatchString(q.wish.digest):
		return fault.Usage.Errorf("%q is no digest; `stagefs status REF` shows one, as sha256: and 64 hex digits", q.Expect)
	case expects && !wantsAllOfOne:
		return fault.Usage.Errorf("--expect needs all of one version: leave out --no-wait, --partial, --include, --exclude, --files-from and further references")
	case q.Refresh:
		return q.c.layout.checkRefresh()
	}
	return nil
}

// start carries the request out on a goroutine of its own.
func (c *Catalog) start(q *request) error {
	var ctx context.Context
	ctx, q.cancel = context.WithCancel(c.ctx)
	if err := c.queue.add(q, c.cfg().Users.MaxQueued); err != nil {
		q.cancel()
		q.releaseList()
		return err
	}
	q.takeUpOrders()
	c.trackLeasing(q.leasing, true)
	q.beginWaiting()
	finish := func(err error) {
		q.giveBackIfProtected(err)
		q.handOverOrders(err)
		q.endWaiting(err)
		c.trackLeasing(q.leasing, false)
		c.queue.remove(q)
		q.releaseList()
		q.cancel()
		q.mu.Lock()
		q.err = err
		q.mu.Unlock()
		close(q.done)
	}
	if !c.spawn(func(context.Context) { finish(q.carryOut(ctx)) }) {
		finish(context.Canceled)
	}
	return nil
}

func (q *request) warn(format string, args ...any) {
	warning := text.Raw(fmt.Sprintf(format, args...))
	q.mu.Lock()
	defer q.mu.Unlock()
	if !slices.Contains(q.warnings, warning) {
		q.warnings = append(q.warnings, warning)
	}
}

// fixAnswer describes the versions of a request that has succeeded, while it still holds them and no eviction can empty them.
func (q *request) fixAnswer() {
	answer := q.describe(withLeases, true)
	q.mu.Lock()
	defer q.mu.Unlock()
	q.answer = answer
}

func (q *request) statuses(detail detail) []api.Status { return q.describe(detail, closed(q.done)) }

func (q *request) describe(detail detail, ended bool) (list []api.Status) {
	q.mu.Lock()
	items := q.items
	q.mu.Unlock()
	for _, it := range items {
		s := it.gen.status(q.wish.who, detail)
		s.Relinked = it.relinked || it.relinkedSince.Load()
		if it.gen.fetcher.File == "" {
			s.Path = text.Raw(filepath.Join(string(s.Path), it.rest))
			s.Source = text.Raw(filepath.Join(string(s.Source), it.rest))
		}
		if !it.filter.All() {
			s.Split = it.gen.describeSplit(q.wish.who, scopeOf(it.filter, false), it.coverage.Load())
		}
		if !it.gen.Current() && it.gen.ownsItsName() && !it.pathWorked.Load() {
			s.Path = "" // it has none yet, and may get none
		}
		if s.State != api.Ready && !ended {
			s.State, s.Error = api.Staging, nil
		}
		list = append(list, s)
	}
	return list
}

func (q *request) result() (api.StatusList, error) {
	q.mu.Lock()
	versions := slices.Clone(q.answer)
	q.mu.Unlock()
	if versions == nil {
		versions = q.statuses(withLeases)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return api.StatusList{Versions: versions, Warnings: q.warnings}, q.err
}
