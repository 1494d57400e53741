package stager

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/pool"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const (
	// maxRounds is how often a run goes over a source that keeps changing, and a file too.
	maxRounds = 4
	// maxFailures is how many files may fail before a run gives up on the rest.
	maxFailures = 1000
)

// Plan says what a run does.
type Plan struct {
	Who      source.Identity
	Priority func() source.Priority
	Filter   Filter
	// ListOnly indexes the version and fetches nothing.
	ListOnly bool
	// Walk looks at every file of the source, even if a publication lists them.
	Walk bool
	// Fingerprint, if set, is the listing that is wanted, so a publication that has it needs no walk.
	Fingerprint string
	// MakeRoom, if set, is called when the cache is full, and reports whether it is worth trying again.
	MakeRoom func(ctx context.Context) bool
	// MayFreeze, if set, reports whether there is room for the manifest and the index. If not, the run ends with ErrNoRoom.
	MayFreeze func() bool
	// Listed says that the run just before, with the same filter, left the index complete.
	// This one then copies what is missing, with no walk and no look for a publication.
	Listed bool
}

// run is one attempt to make a version local.
type run struct {
	*Version
	Plan
	lister lister
	asker  asker
	reads  source.Share
	full   atomic.Bool
	// followingLinks says that what the filter names has been fetched, and that the targets of its links are left.
	followingLinks bool
	// swarm is the nodes with which it shares content, or nil.
	swarm *pool.Swarm
	// walkEnded is when its last walk did.
	walkEnded time.Time

	abort    context.CancelCauseFunc
	failures struct {
		sync.Mutex
		first   error
		count   int
		changes map[string]int // by path
	}
}

// Run stages the version. Without a filter, it is frozen and ready if Run returns
// nil. ErrNoRoom means that all that fits is local, that the index is complete, and that
// nothing else failed. Whatever the outcome, what was fetched is kept, and a later run goes
// on from there. One run at a time.
func (v *Version) Run(ctx context.Context, plan Plan) error {
	v.running.Add(1)
	defer v.running.Add(-1)
	r := &run{Version: v, Plan: plan, asker: walkAsker(plan.Who, plan.Priority)}
	ctx, r.abort = context.WithCancelCause(ctx)
	defer r.abort(nil)
	var err error
	if v.Gen.Summary() == nil {
		if !plan.Listed {
			v.listed.Store(false)
			v.pub.walkedWithPeers.Store(false)
		}
		v.tree.Forget()
		r.asker.uncached = len(v.Bases()) > 0 || v.Gen.Totals().LocalBytes > 0
		r.asker.comparedLater = plan.Filter.All() && !plan.ListOnly
		err = r.capture(ctx)
		r.endSharing(err)
		if errors.Is(err, source.ErrReplaced) && !errors.Is(err, ErrProtected) && v.Gen.Protected() {
			v.Gen.Withhold(cache.Root)
			err = protectedRootError(v.Real, err)
		}
		if synced := v.Gen.Checkpoint(); synced != nil && onlyFull(err) {
			err = synced
		}
	}
	if onlyFull(err) && v.Gen.Damaged() && !plan.ListOnly {
		return cmp.Or(r.repair(ctx), err)
	}
	return err
}

// onlyFull reports whether nothing failed, unless for lack of room.
func onlyFull(err error) bool { return err == nil || errors.Is(err, cache.ErrNoRoom) }

// repair fetches again what is local and damaged.
func (r *run) repair(ctx context.Context) error {
	report, err := r.Verify(ctx, Checks{Who: r.Who, Priority: r.Priority(), Repair: true})
	if err != nil || report.Bad <= report.Repaired {
		return err
	}
	first := report.Problems[0]
	for _, p := range report.Problems {
		if !p.Repaired {
			first = p
		}
	}
	return fault.Differs.Errorf("%s cannot be repaired (%s); stage it again with --refresh", text.Printable(first.Path), first.What)
}

// request is for content.
func (r *run) request() source.Request {
	return source.Request{Who: r.Who, Priority: r.Priority(), Share: &r.reads}
}

func (r *run) capture(ctx context.Context) error {
	if err := r.Filter.load(); err != nil {
		return err
	}
	r.joinPool(ctx)
	dirs, err := r.chooseLister(ctx)
	if err != nil {
		return err
	}
	r.joinPoolForPublished(ctx)
	if r.Filter.All() {
		return r.captureAll(ctx, dirs)
	}
	return r.captureSplit(ctx, dirs)
}

// goesOn reports whether a pass got to its end, though perhaps without room for all.
func (r *run) goesOn(ctx context.Context, outcome error) bool {
	return onlyFull(outcome) && ctx.Err() == nil && !r.ListOnly
}

// captureAll goes over the source until the index matches it, and freezes the generation.
func (r *run) captureAll(ctx context.Context, dirs []uint64) error {
	var lacked *cache.IncompleteError // what the last round could not freeze
	for round, deep := 1, true; ; round++ {
		err := r.lister.pass(ctx, dirs, deep)
		if !r.goesOn(ctx, err) {
			return err
		}
		deep = false
		switch {
		case r.replaceWrongLister():
			dirs, deep, err = []uint64{cache.Root}, true, nil
		case err != nil:
			return err
		default:
			dirs, err = r.lister.changedDirs(ctx)
		}
		r.asker.peers.since = time.Now() // for the next round
		if err == nil && len(dirs) == 0 && r.MayFreeze != nil && !r.MayFreeze() {
			return cache.ErrNoRoom
		}
		if err == nil && len(dirs) == 0 {
			err = r.Gen.Freeze(ctx)
			if incomplete, ok := errors.AsType[*cache.IncompleteError](err); ok {
				if lacked != nil && lacked.Path == incomplete.Path && r.Gen.Protected() && r.Gen.Behind(incomplete.Dirs[0]) {
					return protectedError(r.Real + "/" + incomplete.Path)
				}
				lacked, dirs, err = incomplete, incomplete.Dirs, nil
			}
		}
		if err != nil || len(dirs) == 0 {
			return err
		} else if round == maxRounds {
			w, _ := r.Where(dirs[0])
			return fault.Differs.Errorf("%s keeps changing while it is staged; try again once it is written", text.Printable(w.Real))
		}
	}
}

// captureSplit fetches what the filter picks, and then what the links among that lead to.
func (r *run) captureSplit(ctx context.Context, dirs []uint64) error {
	for round := 1; ; round++ {
		outcome := r.lister.pass(ctx, dirs, true)
		if !r.goesOn(ctx, outcome) {
			return outcome
		}
		if r.replaceWrongLister() {
			dirs, r.followingLinks = []uint64{cache.Root}, false
			continue
		}
		_, grew, err := r.followLinks(ctx, &r.Filter)
		if err != nil || !grew || round > maxHops {
			return cmp.Or(err, outcome)
		}
		r.followingLinks = true
		if !r.lister.indexedAll() {
			dirs = []uint64{cache.Root}
		}
	}
}

// fail notes that one file or directory could not be staged. The run goes on with the others if that makes sense.
func (r *run) fail(err error) {
	f := &r.failures
	f.Lock()
	defer f.Unlock()
	if errors.Is(err, context.Canceled) {
		return
	}
	f.count++
	if f.first == nil {
		f.first = err
	}
	class := fault.Of(err)
	if f.count >= maxFailures || class != fault.Permission && class != fault.Differs && class != fault.Unavailable ||
		class == fault.Unavailable && f.count >= 8 {
		r.abort(err)
	}
}

// changed counts a change of a file during its copy, and reports whether to try it again.
func (r *run) changed(path string) bool {
	f := &r.failures
	f.Lock()
	defer f.Unlock()
	if f.changes == nil || len(f.changes) > 1<<16 {
		f.changes = map[string]int{}
	}
	f.changes[path]++
	return f.changes[path] < maxRounds
}

func (r *run) outcome(ctx context.Context) error {
	f := &r.failures
	f.Lock()
	defer f.Unlock()
	switch cause := context.Cause(ctx); {
	case errors.Is(cause, source.ErrReplaced) || f.first == nil && cause != nil:
		return cause
	case f.count > 1 && cause == nil:
		return fmt.Errorf("%w (and %d more)", f.first, f.count-1)
	case f.first != nil:
		return f.first
	case r.full.Load():
		return cache.ErrNoRoom
	}
	return nil
}

func (r *run) makeRoom(ctx context.Context) bool { return r.MakeRoom != nil && r.MakeRoom(ctx) }

// reserve makes room for a piece, evicting if the plan allows. ErrNoRoom means that the run is full.
func (r *run) reserve(ctx context.Context, try func() (*cache.Slot, error), drain func()) (*cache.Slot, error) {
	for drained := false; !r.full.Load(); {
		slot, err := try()
		if !errors.Is(err, cache.ErrNoRoom) {
			return slot, err
		}
		// Pieces in flight may turn out to be holes, which give their room back.
		if !r.makeRoom(ctx) {
			r.full.Store(drained)
			drain()
			drained = true
		}
	}
	return nil, cache.ErrNoRoom
}

// Fingerprint returns the fingerprint of the listing that the index has.
func (v *Version) Fingerprint() (string, error) {
	if sum := v.Gen.Summary(); sum != nil {
		return sum.Fingerprint(), nil
	}
	summer := manifest.NewSummer()
	err := v.Gen.Walk(func(path string, _ uint64, e *cache.Entry) error {
		summer.Add(path, &manifest.Entry{Attr: e.Node.Attr})
		return nil
	})
	sum := summer.Summary()
	return sum.Fingerprint(), err
}
