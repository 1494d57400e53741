package catalog

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"stagefs/cache"
	"stagefs/internal/delay"
	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
)

// task is one order on one generation, which its owner holds.
type task struct {
	order
	g *generation
	// watch, if set, is called while the task waits. An error withdraws the task.
	watch func() error
	// beforeEvicting, if set, is called when the listing is complete and room is missing. An error ends the task.
	beforeEvicting func() error
	// forReader says that a reader waits in the kernel, whom no eviction may fail.
	forReader bool
	// unattended says that no request waits.
	unattended bool
	// leasing is the lease that its request takes, or nil.
	leasing *leasing

	filling  *filling
	waitsFor int64 // the room that it lacks, while its filling waits; guarded by Catalog.mu
	run      *run  // the last that served it
	err      error
}

// filling is the tasks of one request, which get their room together or not at all.
type filling struct {
	number  uint64 // grows with each, so that the older of two goes first
	began   time.Time
	callOff context.CancelCauseFunc

	// These are guarded by Catalog.mu.
	waiting bool // for others to let go of room
	evicted bool // its room has cost others their data
	failed  bool // one of its tasks has, so none will get room
}

// maxRounds bounds how often one filling gets room. More than once is for a source that grew, or an estimate that was too tight.
const maxRounds = 4

// fill carries out tasks and waits for them. Each first takes the room that is free, and finishes its
// listing. Only if that leaves nothing but room in the way is anything evicted, and the rest copied.
// started, if not nil, is called once a restart would not lose the orders. Runs go on if ctx ends.
func (c *Catalog) fill(ctx context.Context, started func(), tasks ...*task) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	c.enrol(tasks, cancel)
	defer c.dismiss(tasks)
	all, lastMissing := tasks, int64(-1)
	for round := 1; ; round++ {
		attendAll(ctx, tasks, started)
		started = nil
		short, missing, failure := outcomeOf(tasks)
		if len(short) == 0 {
			return failure
		}
		// The first promise can fall just short, as when the index grows meanwhile. The second has slack.
		stuck := round > maxRounds || round > 2 && missing == lastMissing
		switch {
		case failure != nil:
		case stuck || short[0].looking:
			failure = c.roomError(short, nil)
		default:
			failure = cause(ctx, c.makeRoom(ctx, all, short, round))
		}
		if failure != nil {
			return c.giveUp(short, failure)
		}
		for _, t := range short {
			t.listed = true
		}
		tasks, lastMissing = short, missing
	}
}

// outcomeOf returns the tasks that lack only room, the bytes that they miss, and the first failure of any other.
func outcomeOf(tasks []*task) (short []*task, missing int64, failure error) {
	for _, t := range tasks {
		if errors.Is(t.err, cache.ErrNoRoom) {
			short = append(short, t)
			missing += t.run.shortfall.Bytes
		} else {
			failure = cmp.Or(failure, t.err)
		}
	}
	return short, missing, failure
}

func (c *Catalog) enrol(tasks []*task, callOff context.CancelCauseFunc) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastFill++
	f := &filling{number: c.lastFill, began: c.now(), callOff: callOff}
	for _, t := range tasks {
		t.filling = f
		t.g.tasks = append(t.g.tasks, t)
		if t.g.rec.Retired && !t.forReader {
			callOff(lifecycle.ErrOvertaken)
		} else if t.supersededLocked() {
			callOff(context.Canceled)
		}
	}
}

func (c *Catalog) dismiss(tasks []*task) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range tasks {
		g := t.g
		g.tasks = slices.DeleteFunc(g.tasks, func(other *task) bool { return other == t })
		// Staging goes on without anyone waiting, until its order is withdrawn. A listing does not, nor a share of a failed spread.
		unwanted := g.run != nil && (g.run.listOnly || g.run.agreement.awaited())
		if unwanted && len(g.tasks) == 0 {
			g.run.cancel()
		}
		g.endClaimIfIdleLocked()
	}
}

func (g *generation) endClaimIfIdleLocked() {
	if g.claimed && g.run == nil && len(g.tasks) == 0 {
		g.claimed = false
		g.data.Claim(0)
	}
}

// callOff ends the generation's run and its tasks, except for readers', which start another. The caller holds Catalog.mu.
func (g *generation) callOff(why error) {
	for _, t := range g.tasks {
		if !t.forReader {
			t.filling.callOff(why)
		}
	}
	if g.run != nil {
		g.run.cancel()
	}
}

func attendAll(ctx context.Context, tasks []*task, started func()) {
	var group, joined sync.WaitGroup
	for _, t := range tasks {
		joined.Add(1)
		group.Go(func() {
			hasJoined := sync.OnceFunc(func() {
				t.endTurn()
				joined.Done()
			})
			defer hasJoined()
			losses := t.g.data.Losses()
			t.err = cause(ctx, t.attend(ctx, hasJoined))
			t.noteOutcome(losses)
			if len(tasks) > 1 && ctx.Err() == nil && t.hasFailed() {
				t.g.c.abandonOrders(tasks)
			}
		})
	}
	joined.Wait()
	if started != nil {
		started()
	}
	group.Wait()
}

// hasFailed is false for a generation that is lost, whose successor takes its orders over.
func (t *task) hasFailed() bool {
	return t.err != nil && !errors.Is(t.err, cache.ErrNoRoom) && !interrupted(t.err) && !t.g.data.Lost()
}

// attend waits for a run that serves the task, and returns its outcome.
func (t *task) attend(ctx context.Context, joined func()) error {
	for ctx.Err() == nil && (!t.g.data.Ready() || t.g.staging()) {
		if err := t.checkAttempts(); err != nil {
			return err
		}
		r, mine := t.join(ctx)
		joined()
		if r == nil {
			delay.Sleep(ctx, turnPause)
			continue
		}
		if err := t.await(ctx, r); err != nil || !closed(r.done) {
			return err
		}
		// Another's run may have done less than this order asks, or failed for what that user may not read.
		refusedToAnother := fault.Of(r.err) == fault.Permission && !r.who.Equal(t.who)
		calledOff := errors.Is(r.err, context.Canceled) && t.g.c.ctx.Err() == nil
		if !calledOff && (mine || r.serves(&t.order) && !refusedToAnother) {
			t.run = r
			return r.err
		}
	}
	return ctx.Err()
}

// await returns nil once the run is done or, for a task that only looks, has listed all.
func (t *task) await(ctx context.Context, r *run) error {
	tick := time.NewTicker(100 * time.Millisecond)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-r.done:
			return t.check()
		case <-tick.C:
		}
		if err := cmp.Or(t.check(), t.g.checkAnswering()); err != nil {
			return err
		}
		if t.looking && !r.looking && r.serves(&t.order) && t.g.fetcher.Listed() {
			return nil
		}
	}
}

func (t *task) check() error {
	if t.watch == nil {
		return nil
	}
	return t.watch()
}

// giveUp ends tasks that are short of room, and returns the error for their owner. Data that was fetched
// for an order which got no room stays as long as nobody needs that room, unless the order was partial.
func (c *Catalog) giveUp(short []*task, err error) error {
	if interrupted(err) {
		return err
	}
	noRoom := is[*RoomError](err)
	accepted := noRoom
	for _, t := range short {
		accepted = accepted && (t.partial || t.looking)
		t.run.markIfOversize(&t.order, noRoom)
		switch {
		case t.looking && !t.run.looking: // the run's own tasks conclude it
		case t.looking:
			t.run.conclude(nil, true)
		case is[*calledOffError](err) || errors.Is(err, lifecycle.ErrOvertaken): // that has ended the order of the one version that it is about
		case noRoom || fault.Of(err) == fault.Permission:
			t.run.conclude(err, true)
		default: // the request's own fault, which says nothing about the version
			t.run.conclude(context.Canceled, true)
		}
		if noRoom {
			c.layout.filled(t.g)
		}
	}
	if accepted {
		return nil
	}
	return err
}
