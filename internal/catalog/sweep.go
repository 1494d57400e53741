package catalog

import (
	"context"
	"slices"
	"sync"
	"time"

	"stagefs/cache"
	"stagefs/internal/delay"
	"stagefs/internal/lifecycle"
	"stagefs/internal/present"
)

const (
	sweepInterval = 250 * time.Millisecond
	// idleLimit is how long a generation that was only listed, or a candidate that nobody wants, is kept.
	idleLimit = 10 * time.Minute
	// maxLookedAt is how many generations that were only looked at are kept.
	maxLookedAt = 1024
)

// clockLoop moves the readers' clock and has grants run out. Nothing can hold it up.
func (c *Catalog) clockLoop(ctx context.Context) {
	for delay.Sleep(ctx, sweepInterval) {
		now, inUse := c.now(), false
		for _, g := range c.generations() {
			g.guard.Sweep(now)
			inUse = inUse || g.data.Ready() && g.mayBeRead()
		}
		c.opt.Sources.SetReaders(inUse)
	}
}

// sweepLoop does all else that is due to time passing.
func (c *Catalog) sweepLoop(ctx context.Context) {
	for ok := true; ok; ok = delay.Sleep(ctx, sweepInterval) {
		var lookedAt []*generation
		for _, g := range c.generations() {
			if c.tend(g) {
				lookedAt = append(lookedAt, g)
			}
		}
		c.resumeRequests()
		kept := c.reclaim(lookedAt)
		c.disposable.Store(int64(kept + c.clearRetired()))
		c.relieve()
		c.forgetLatest()
		c.lists.Sweep(c.neededLists)
	}
}

// tend does what is due for one generation, and reports whether it has only been looked at.
func (c *Catalog) tend(g *generation) (lookedAt bool) {
	c.mu.Lock()
	if g.rec.LookedAt && g.tally.reads() > g.readsAtLook {
		g.rec.LookedAt = false
		g.unsaved.Store(true)
	}
	rec, state, fillFailed := g.rec, c.table.State(g.id), g.failure.err != nil
	c.mu.Unlock()
	if fillFailed || state == lifecycle.Retired || !g.source.Up() {
		g.view.NoteUnrepaired()
	}
	if state == lifecycle.Retired {
		return false
	}
	if g.data.Lost() {
		c.layout.replace(g)
		return false
	}
	defer g.saveIfChanged(recordSlack(c.cfg().MaxAge))
	onlyListed := g.onlyListed() && !rec.ordered()
	abandoned := onlyListed || state == lifecycle.Candidate && !rec.ordered()
	unfinished := rec.Wanted && (state == lifecycle.Candidate || !g.data.Ready())
	switch {
	case abandoned && c.since(g.LastUsed()) > idleLimit && c.retire(lifecycle.Unused, g) == nil:
		return false
	case state == lifecycle.Dormant || !g.source.Up():
	case len(rec.Requests) > 0: // they come first, and mend it too
	case unfinished && !rec.Insists && c.Draining() != nil: // a rule's order, or a hot version's
	case g.data.Damaged() && !g.frozen() && !rec.Wanted:
		g.mendLater()
	case (unfinished || g.data.Damaged() && g.Current()) && g.due():
		c.resumeLastOrder(g, &rec)
	}
	return onlyListed || rec.LookedAt
}

// reclaim retires the oldest of the generations that were only looked at, while they are too
// many or their indexes take room that the cache does not have. It returns how many are left.
func (c *Catalog) reclaim(lookedAt []*generation) (left int) {
	const (
		largeIndex = 64 << 10
		// A walk by paths, such as Python's, has nothing open between two directories.
		walkPause = 2 * time.Second
	)
	left = len(lookedAt)
	if left == 0 {
		return 0
	}
	overdraft := c.store.Usage().Overdraft
	slices.SortFunc(lookedAt, func(a, b *generation) int { return a.LastUsed().Compare(b.LastUsed()) })
	for _, g := range lookedAt {
		if left <= maxLookedAt && overdraft <= 0 {
			break
		}
		index := g.data.IndexBytes()
		inTheWay := left > maxLookedAt || index >= largeIndex && g.onlyListed() && c.since(g.LastUsed()) > walkPause
		if inTheWay && !g.view.HasOpen() && c.retire(lifecycle.Unused, g) == nil {
			left--
			overdraft -= index
		}
	}
	return left
}

// clearRetired tells the kernel of the generations that have lost their names,
// removes those that it has let go of, and returns how many are left.
func (c *Catalog) clearRetired() (left int) {
	retired := slices.DeleteFunc(c.generations(), func(g *generation) bool { return g.state() != lifecycle.Retired })
	var views []*present.View
	for _, g := range retired {
		g.saveIfChanged(time.Hour)
		// Telling the kernel takes the lock of the dataset's directory, which a lookup that waits for the source holds.
		if g.source.Up() {
			views = append(views, g.view)
		}
	}
	if err := c.presenter.Withdraw(views...); err != nil && c.ctx.Err() == nil {
		c.log.Warn("cannot tell the kernel that a version has changed; trying again", "error", err)
	}
	for _, g := range retired {
		c.remove(g)
		if c.generation(g.id) != nil {
			left++
		}
	}
	c.undropped.retry(c.drop)
	return left
}

// drop deletes a generation that has left the table, or leaves that to a later sweep.
func (c *Catalog) drop(data *cache.Generation) {
	if err := data.Drop(); err != nil {
		c.log.Warn("cannot remove a generation; trying again", "generation", data.ID(), "error", err)
		c.undropped.add(data)
	}
}

// leftovers are generations that could not be deleted.
type leftovers struct {
	mu   sync.Mutex
	list []*cache.Generation
}

func (l *leftovers) add(data *cache.Generation) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.list = append(l.list, data)
}

func (l *leftovers) retry(drop func(*cache.Generation)) {
	l.mu.Lock()
	list := l.list
	l.list = nil
	l.mu.Unlock()
	for _, data := range list {
		drop(data)
	}
}
