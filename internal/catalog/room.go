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
	"stagefs/internal/space"
)

// rehearsal finds out, once for all who share a run, whether the rest of it would fail.
type rehearsal struct {
	opened, examined sync.Once
	openErr          error

	digest     string
	need       int64
	examineErr error
}

// retrySlack is taken on top, as far as it can be had, when the room that was promised has not been enough.
const retrySlack = 1 << 20

// errUnrehearsed means that the plan would evict, which is done only for tasks that are known to succeed.
var errUnrehearsed = errors.New("not rehearsed")

// errWait means that the room is held by requests that may yet let go of it.
var errWait = errors.New("waiting for room")

// errDoesNotFit means that no plan gives the room. The error for the user is made without a lock, since that asks the NAS.
var errDoesNotFit = errors.New("does not fit")

// makeRoom gets those tasks of a filling their room that are short of it, or evicts nothing.
func (c *Catalog) makeRoom(ctx context.Context, all, tasks []*task, round int) error {
	var needs []*need
	for _, t := range tasks {
		if !slices.ContainsFunc(needs, func(n *need) bool { return n.g == t.g }) {
			needs = append(needs, newNeed(t, round))
		}
	}
	a := &admission{c: c, filling: tasks[0].filling, tasks: tasks, needs: needs, inUse: map[uint32]string{}, began: c.now()}
	a.isRetry = round > 1
	defer a.setWaiting(false)
	tasks[0].awaitClient(ctx)
	for ctx.Err() == nil {
		for _, t := range all {
			if err := cmp.Or(t.checkBeforeEvicting(), ctx.Err()); err != nil {
				return err
			}
		}
		err := a.try()
		if !errors.Is(err, errUnagreed) {
			a.agreement().withdrawVote()
		}
		switch {
		case errors.Is(err, errUnagreed):
			a.setWaiting(true) // so that later requests leave it the room
			if err := a.voteAndPause(ctx, all); err != nil {
				return err
			}
		case errors.Is(err, errUnrehearsed):
			a.setWaiting(false)
			if err := a.rehearse(); err != nil {
				return err
			}
		case errors.Is(err, errNoTurn):
			if err := a.awaitTurn(ctx); err != nil {
				return err
			}
		case errors.Is(err, errWait):
			a.setWaiting(true)
			delay.Sleep(ctx, a.pause())
		case errors.Is(err, errDoesNotFit):
			a.setWaiting(false)
			return c.roomError(tasks, a.refusedBy)
		default:
			return err
		}
	}
	return ctx.Err()
}

// pause returns the time until the next try. It grows, since each try measures the cache.
func (a *admission) pause() time.Duration {
	return min(50*time.Millisecond+a.c.since(a.began)/10, 2*time.Second)
}

func (t *task) checkBeforeEvicting() error {
	if err := t.check(); err != nil || t.beforeEvicting == nil {
		return err
	}
	return t.beforeEvicting()
}

// admission is one filling's attempt to get room.
type admission struct {
	c       *Catalog
	filling *filling
	tasks   []*task
	needs   []*need
	began   time.Time
	// inUse has the generations that turned out to be open, with the reason.
	inUse     map[uint32]string
	rehearsed bool
	// isRetry says that the room which the filling got before was not enough.
	isRetry bool
	// spare is the room that would be left if all that may go went, and each need were at its least.
	spare int64
	// tried is the last plan whose victims were found not to be open, while an agreement is awaited.
	tried   []space.Step
	triedAt time.Time
	// refusedBy is the cache in which the filling was found not to fit.
	refusedBy *holdings
}

func (a *admission) setWaiting(waiting bool) {
	a.c.mu.Lock()
	defer a.c.mu.Unlock()
	a.filling.waiting = waiting
	for _, n := range a.needs {
		n.waitsFor = n.least
	}
}

// rehearse asks the NAS about all that can be known before the copy: whether the user may open the files,
// whether the content has the digest, and how much room sparse files take.
//
// No need but a partial one stays in doubt. A file that the NAS has compressed looks sparse and is
// not, and by the time that the copy found that out, a new lease could hold the room for its rest.
func (a *admission) rehearse() error {
	countsHoles := a.holesMatter()
	for _, n := range a.needs {
		g, r, once := n.g, n.run, &n.run.rehearsal
		ctx, cancel := g.whileAnswering(a.c.ctx, a.c.cfg().MissTimeout)
		defer cancel()
		once.opened.Do(func() { once.openErr = cause(ctx, g.fetcher.Rehearse(ctx, r.who, r.filter)) })
		err := once.openErr
		if !r.who.Equal(n.who) {
			err = cause(ctx, g.fetcher.Rehearse(ctx, n.who, n.filter))
		}
		if err != nil {
			return err
		}
		inDoubt := n.most > n.least && !n.partial
		if inDoubt && !countsHoles {
			n.least = n.most
		}
		if examines := n.digest != "" || inDoubt && countsHoles; !examines {
			continue
		}
		once.examined.Do(func() { once.digest, once.need, once.examineErr = g.fetcher.Examine(ctx, n.who, r.filter) })
		if once.examineErr != nil {
			return cause(ctx, once.examineErr)
		}
		n.least = once.need + r.overhead()
		n.most = n.least
		if n.digest != "" {
			if err := g.checkDigest(once.digest, n.digest); err != nil {
				return err
			}
		}
	}
	a.rehearsed = true
	return nil
}

// holesMatter reports whether room for all that may be holes would not fit, or would more than double the need.
func (a *admission) holesMatter() bool {
	var certain, uncertain int64
	for _, n := range a.needs {
		certain += n.least
		uncertain += n.most - n.least
	}
	return uncertain > min(a.spare, certain)
}

// try gets the room, and keeps the turn if it does. The tasks end that as they start their runs.
func (a *admission) try() error {
	a.c.evicting.Lock()
	defer a.c.evicting.Unlock()
	if a.overtaken() {
		return nil
	}
	if !a.takeTurn() {
		return errNoTurn
	}
	err := a.plan()
	if err != nil {
		a.endTurn()
	}
	return err
}

// plan plans, and carries the plan out. A victim that proves to be open makes it plan again, with nothing lost.
func (a *admission) plan() error {
	c := a.c
	for c.ctx.Err() == nil {
		for _, n := range a.needs {
			if err := n.update(); err != nil {
				return err
			}
		}
		if !slices.ContainsFunc(a.needs, (*need).remains) {
			return nil
		}
		holdings := c.survey(a)
		request := a.requestWithSlack(holdings)
		plan := holdings.Choose(request)
		switch {
		case !a.rehearsed && (plan.Outcome == space.Wait || len(plan.Steps) > 0):
			return errUnrehearsed
		case plan.Outcome == space.Wait:
			return errWait
		case plan.Outcome == space.DoesNotFit && request.Partial && a.room() >= worthFilling:
		case plan.Outcome == space.DoesNotFit:
			a.refusedBy = holdings
			return errDoesNotFit
		}
		err := a.carryOut(holdings, plan.Steps)
		busy, ok := errors.AsType[*InUseError](err)
		if !ok {
			return err
		}
		a.inUse[busy.ID] = busy.Reason
	}
	return c.ctx.Err()
}

// carryOut has evicted nothing if it returns an InUseError or errUnagreed.
func (a *admission) carryOut(hs *holdings, steps []space.Step) error {
	if len(steps) > 0 && a.agreement().awaited() {
		return a.trySteps(hs, steps)
	}
	// The claims come first, or others' writes would take the room as it comes free.
	a.claim(a.needed())
	cause := evictionCause{why: "to make room for " + a.tasks[0].g.String(), asker: &a.tasks[0].who.UID}
	if err := a.c.takeSteps(hs, steps, cause); err != nil {
		a.claim(0)
		return err
	}
	a.admit(len(steps) > 0)
	return nil
}

// worthFilling is the free room for which a partial version is run again.
const worthFilling = 4 << 20

// overtaken reports whether others who wait for the same files have got the room for all of them meanwhile.
func (a *admission) overtaken() bool {
	a.c.mu.Lock()
	defer a.c.mu.Unlock()
	return !slices.ContainsFunc(a.needs, func(n *need) bool {
		underWay := n.g.run != nil && n.g.run.admitted && n.g.run.serves(&n.order)
		return !underWay && !n.g.data.Ready()
	})
}

// requestWithSlack notes what is spare, and on a retry asks for some of that too.
func (a *admission) requestWithSlack(hs *holdings) space.Request {
	for _, n := range a.needs {
		n.slack = 0
	}
	r := a.request()
	a.spare = hs.Spare(r)
	if !a.isRetry {
		return r
	}
	each := min(max(a.spare, 0)/int64(len(a.needs)), retrySlack)
	for _, n := range a.needs {
		n.slack = each
		r.Short += each
	}
	return r
}

func (a *admission) request() space.Request {
	c, first := a.c, a.tasks[0]
	r := space.Request{Short: a.needed() - a.room(), Partial: first.partial, Polite: !first.job}
	all := c.generations()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, g := range all {
		if len(g.tasks) == 0 || a.owns(g) {
			continue
		}
		r.Patient = r.Patient || a.standingLocked(g) == undecided && c.since(a.began) < patience
		r.Ahead += g.aheadOfLocked(a.filling)
	}
	return r
}

// aheadOfLocked returns the room for g that requests wait for which are older than f.
func (g *generation) aheadOfLocked(f *filling) (bytes int64) {
	for _, t := range g.tasks {
		if t.filling.waiting && t.filling.number < f.number {
			bytes = max(bytes, t.waitsFor)
		}
	}
	return bytes
}

func (a *admission) needed() (bytes int64) {
	for _, n := range a.needs {
		bytes += n.bytes()
	}
	return bytes
}

func (a *admission) room() int64 {
	own := make([]*cache.Generation, len(a.needs))
	for i, n := range a.needs {
		own[i] = n.g.data
	}
	return a.c.store.RoomFor(own...)
}

// claim sets aside up to so many bytes for the needs, in their order.
func (a *admission) claim(bytes int64) {
	a.c.mu.Lock()
	for _, n := range a.needs {
		n.g.claimed = true
	}
	a.c.mu.Unlock()
	for _, n := range a.needs {
		share := max(min(n.bytes(), bytes), 0)
		n.g.data.Claim(share)
		bytes -= share
	}
}

func (a *admission) admit(evicted bool) {
	if a.tasks[0].partial {
		a.claim(a.room()) // a claim on room that does not exist would refuse everyone else
	}
	a.c.mu.Lock()
	defer a.c.mu.Unlock()
	a.filling.evicted = a.filling.evicted || evicted
}

func (a *admission) owns(g *generation) bool { return g.filledByLocked(a.filling) }

func (g *generation) filledByLocked(f *filling) bool {
	return slices.ContainsFunc(g.tasks, func(t *task) bool { return t.filling == f })
}

func (a *admission) needsSplitOf(g *generation) bool {
	return slices.ContainsFunc(a.needs, func(n *need) bool { return n.g == g && !n.filter.All() })
}
