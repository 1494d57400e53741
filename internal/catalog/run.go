package catalog

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/internal/units"
	"stagefs/stager"
)

// order is someone's wish that a version be staged.
type order struct {
	who source.Identity
	why string
	// job says that someone waits for it, or soon will.
	job bool
	// polite evicts only what a rule would, even for a job.
	polite bool
	// partial allows evicting for a version that will not fit.
	partial bool
	// listing says that only the index is needed. An archive is unpacked all the same.
	listing     bool
	walk        bool
	fingerprint string
	filter      stager.Filter
	// within, if set, is asked as the version grows, and ends the wait with its error.
	within func() error
	// unmatched, if set, is called when the filter has picked no file.
	unmatched func()
	// started, if set, is called once a restart would not lose the order.
	started func()
}

// run is staging in progress. All who order the same share one.
type run struct {
	order
	isJob, isPartial, insists atomic.Bool
	pickedNothing             atomic.Bool
	wanted                    atomic.Int32 // by orders that have not been called off
	cancel                    context.CancelFunc
	recorded                  chan struct{} // closed once a restart would resume it
	done                      chan struct{}
	err                       error // set before done is closed
}

func (r *run) serves(o order) bool {
	return r.filter.Equal(o.filter) && (o.listing || !r.listing) && (r.walk || !o.walk)
}

func (v *capture) staging() bool {
	v.c.mu.Lock()
	defer v.c.mu.Unlock()
	return v.run != nil
}

// start returns the version's run, starting one for the order if there is none.
func (v *capture) start(o order) (r *run, mine bool) {
	c := v.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if r = v.run; r == nil {
		o.listing = o.listing && !v.IsArchive()
		r, mine = &run{order: o, recorded: make(chan struct{}), done: make(chan struct{})}, true
		var ctx context.Context
		ctx, r.cancel = context.WithCancel(c.ctx)
		if v.run, v.failure = r, nil; !c.spawnLocked(func() { v.carryOut(ctx, r) }) {
			v.run, r.err = nil, context.Canceled
			close(r.done)
		}
	}
	r.isJob.CompareAndSwap(false, o.job)
	r.isPartial.CompareAndSwap(false, o.partial)
	r.insists.CompareAndSwap(false, o.job && !o.polite)
	r.wanted.Add(1)
	return r, mine
}

// fill carries out an order and waits for it. The run goes on if ctx ends.
func (v *capture) fill(ctx context.Context, o order) error {
	for !v.Gen.Ready() || v.staging() {
		r, mine := v.start(o)
		if o.started != nil {
			select {
			case <-r.recorded:
			case <-r.done:
			}
			o.started()
		}
		if err := v.await(ctx, r, o); err != nil {
			return err
		}
		// Another's run may have done less than this order asks, or failed for what that user may not read.
		theirs := fault.Of(r.err) == fault.Permission && !r.who.Equal(o.who) || errors.Is(r.err, context.Canceled) && v.c.ctx.Err() == nil
		if mine || r.serves(o) && !theirs {
			if r.pickedNothing.Load() && o.unmatched != nil {
				o.unmatched()
			}
			return r.err
		}
	}
	return nil
}

func (v *capture) await(ctx context.Context, r *run, o order) error {
	tick := time.NewTicker(100 * time.Millisecond)
	defer tick.Stop()
	for done := false; !done; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-r.done:
			done = true
		case <-tick.C:
		}
		if o.within != nil {
			if err := o.within(); err != nil {
				if r.wanted.Add(-1) == 0 {
					r.cancel()
				}
				return err
			}
		}
		if !done && v.Source.Silence() > v.c.cfg().MissTimeout {
			return v.silent()
		}
	}
	return nil
}

func (v *capture) silent() error {
	return fault.Unavailable.Errorf("%s has not answered for %s; check that the NAS is up",
		text.Printable(v.origin), units.Duration(v.Source.Silence().Round(time.Second)))
}

// whileAnswering returns a context that ends once the source has been down for limit.
func (v *capture) whileAnswering(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for up := time.Now(); sleep(ctx, 50*time.Millisecond); {
			if v.Source.Up() {
				up = time.Now()
			}
			if time.Since(up) > limit || v.Source.Silence() > max(limit, 2*glanceLimit) {
				cancel(fault.Unavailable.Errorf("%s does not answer; check that the NAS is up", text.Printable(v.origin)))
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

// cause returns why ctx ended in place of an error that only says that it did.
func cause(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (v *capture) carryOut(ctx context.Context, r *run) {
	c, began, frozen := v.c, time.Now(), v.Gen.Summary() != nil
	defer r.cancel()
	localBefore := v.Gen.Totals().LocalBytes
	if !r.listing && !frozen {
		_ = v.update(func(rec *record) { // a sweep saves it if this cannot
			rec.StagedBy, rec.Why, rec.Partial = r.who, text.Raw(r.why), r.isPartial.Load()
			rec.Include, rec.Exclude = r.filter.Patterns()
			rec.Wanted, rec.Insists = !rec.Retired, r.insists.Load()
		})
		c.log.Info("staging", "version", v.String(), "uid", r.who.UID, "why", r.why)
	}
	close(r.recorded)
	room := &roomMaker{v: v, run: r}
	err := v.Run(ctx, stager.Plan{
		Who: r.who, Filter: r.filter, ListOnly: r.listing, Walk: r.walk, Fingerprint: r.fingerprint, MakeRoom: room.make,
		Unmatched: func() { r.pickedNothing.Store(true) },
		Priority: func() source.Priority {
			if r.isJob.Load() {
				return source.Job
			}
			return source.Background
		},
	})
	if !r.listing && c.ctx.Err() == nil {
		err = v.conclude(ctx, r, err, began, frozen)
	}
	local, spare := v.Gen.Totals().LocalBytes, c.Room()
	c.mu.Lock()
	v.run, r.err = nil, err
	if err != nil && !errors.Is(err, context.Canceled) {
		// Each run walks the whole tree, so one that gets no further is repeated less and less often.
		v.failure, v.roomThen, v.pause = err, spare, min(max(2*v.pause, time.Second), time.Hour)
		if fault.Of(err) != fault.Unavailable {
			v.pause = max(v.pause, 10*time.Minute)
		} else if local > localBefore {
			v.pause = time.Second
		}
		v.notBefore = time.Now().Add(v.pause)
	}
	c.mu.Unlock()
	close(r.done)
}

// conclude records how a run ended, and serves a ready version in the best way.
func (v *capture) conclude(ctx context.Context, r *run, err error, began time.Time, wasFrozen bool) error {
	c, result := v.c, "failed"
	c.recount(v.Dataset)
	full := errors.Is(err, cache.ErrNoRoom)
	if full {
		err = v.doesNotFit()
	}
	var tags map[string]string
	if err == nil && v.Gen.Ready() {
		result, tags = "ready", v.localTags()
		v.judgeAhead(ctx, r.who)
		v.Release()
	} else if err == nil || full {
		result = "partial"
	}
	v.lastUsed.Store(c.now().UnixNano())
	_ = v.update(func(rec *record) { // a sweep saves it if this cannot
		rec.Wanted = rec.Wanted && fault.Of(err) == fault.Unavailable
		if result == "ready" && !wasFrozen {
			rec.Tags, rec.Validated, rec.Scrubbed = tags, began, began
		}
	})
	totals := v.Gen.Totals()
	c.opt.Staged(result, time.Since(began))
	if err != nil && !errors.Is(err, context.Canceled) {
		c.opt.Failed(err)
		c.log.Warn("a version is not ready", "version", v.String(), "error", err)
	} else if err == nil {
		c.log.Info("staged", "version", v.String(), "state", result, "files", totals.Files, "bytes", totals.Bytes, "took", time.Since(began))
	}
	if v == c.single.Load() && (err == nil || full) {
		c.dropEarlierSingles(v)
	}
	if result == "ready" && !v.record().Pending {
		v.serve(!wasFrozen)
	}
	return err
}

func (v *capture) doesNotFit() error {
	totals, usage := v.Gen.Totals(), v.c.store.Usage()
	limit := "the cache's capacity is " + units.Size(usage.Capacity) + " with its index"
	if usage.DiskFull && usage.NoInodes {
		limit = "the cache disk has too few free inodes"
	} else if usage.DiskFull {
		limit = "the cache disk has " + units.Size(usage.DiskFree) + " free, which min_free and the index need"
	}
	return fault.NoSpace.Errorf("%s does not fit: it has %s, of which %s is local; %s, and other versions hold %s. "+
		"Its path works, and reads the rest from the source; accept that with --partial, or make room: %w",
		v, units.Size(totals.Bytes), units.Size(totals.LocalBytes), limit, units.Size(v.c.chargeOfOthers(v)), cache.ErrNoRoom)
}

func (c *Catalog) chargeOfOthers(v *capture) (bytes int64) {
	for _, other := range c.captures(func(o *capture) bool { return o != v }) {
		bytes += other.Gen.Charge()
	}
	return bytes
}
