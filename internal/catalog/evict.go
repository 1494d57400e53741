package catalog

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"stagefs/cache"
	"stagefs/internal/lifecycle"
	"stagefs/internal/present"
	"stagefs/internal/space"
	"stagefs/internal/text"
)

// reasonChanged is why a plan's step is no longer allowed: a request has come for the generation since.
const reasonChanged = "it is being staged"

// takeSteps carries out a plan. With an InUseError, it has evicted nothing. The caller holds evicting.
func (c *Catalog) takeSteps(hs *holdings, steps []space.Step, cause evictionCause) error {
	victims, shedders := hs.affectedBy(steps)
	// A shed cannot be undone, so a victim that is open must show before it.
	if len(shedders) > 0 {
		if err := c.checkEvictable(victims, true); err != nil {
			return err
		}
	}
	for _, h := range shedders {
		if err := c.shed(h, cause); err != nil {
			return err
		}
	}
	_, err := c.evict(victims, cause)
	c.spawn(func(context.Context) { c.clearEvicted(victims) })
	return err
}

func (hs *holdings) affectedBy(steps []space.Step) (victims []*generation, shedders []holding) {
	for _, step := range steps {
		h := hs.all[slices.IndexFunc(hs.all, func(h holding) bool { return h.ID == step.ID })]
		if step.Shed {
			shedders = append(shedders, h)
		} else {
			victims = append(victims, h.g)
		}
	}
	return victims, shedders
}

// shed drops the data that a holder has no claim to, and leaves it its path.
func (c *Catalog) shed(h holding, cause evictionCause) error {
	g := h.g
	g.shedding.Lock()
	defer g.shedding.Unlock()
	c.mu.Lock()
	keep, sheds := h.sheddableLocked()
	c.mu.Unlock()
	changed := &InUseError{Ref: g.String(), ID: g.id, Reason: reasonChanged}
	if !sheds {
		return changed
	}
	g.forgetShedSplits(keep)
	freed, err := g.fetcher.Shed(keep)
	g.countShed()
	if errors.Is(err, cache.ErrFrozen) {
		return changed
	} else if err != nil {
		return err
	}
	c.opt.Evicted(freed)
	c.logEviction("dropped the local part of a version that was given no room", g, freed, cause)
	return nil
}

// evict drops the data of all the generations, or with an InUseError of none. The caller holds evicting.
func (c *Catalog) evict(victims []*generation, cause evictionCause) (freed int64, err error) {
	if err := c.detach(victims); err != nil {
		return 0, err
	}
	for _, g := range victims {
		bytes, byAnother := g.data.Freeable(), g.data.Evicted()
		if failed := g.data.Evict(); failed != nil {
			err = errors.Join(err, failed)
			g.flush() // so that it stays retired after a restart
		} else if !byAnother {
			freed += bytes
			c.opt.Evicted(bytes)
			c.logEviction("evicted", g, bytes, cause)
		}
	}
	return freed, err
}

// evictNow is evict and clearEvicted, for a caller who holds no lock.
func (c *Catalog) evictNow(victims []*generation, cause evictionCause) (freed int64, err error) {
	c.evicting.Lock()
	freed, err = c.evict(victims, cause)
	c.evicting.Unlock()
	c.clearEvicted(victims)
	return freed, err
}

// clearEvicted drops the manifests and indexes of evicted generations sooner than the sweeps would.
// Telling the kernel can wait for a lookup that waits for the NAS, so the caller holds no lock.
func (c *Catalog) clearEvicted(victims []*generation) {
	victims = slices.DeleteFunc(slices.Clone(victims), func(g *generation) bool { return g.state() != lifecycle.Retired })
	views := make([]*present.View, len(victims))
	for i, g := range victims {
		views[i] = g.view
	}
	_ = c.presenter.Withdraw(views...) // the sweeps try again, and say so if it fails
	// The kernel lets go a moment later.
	deadline := time.Now().Add(50 * time.Millisecond)
	for _, g := range victims {
		for g.view.Known() && time.Now().Before(deadline) {
			time.Sleep(time.Millisecond)
		}
		c.remove(g)
	}
}

// detach takes the mounts and the names from all the victims, or leaves all as they were.
func (c *Catalog) detach(victims []*generation) (err error) {
	if err := c.checkEvictable(victims, len(victims) > 1); err != nil {
		return err
	}
	for i, g := range victims {
		if err = g.view.Detach(); err != nil {
			victims, err = victims[:i], g.inUse(err)
			break
		}
	}
	if err == nil {
		c.mu.Lock()
		err = c.retireLocked(lifecycle.Evicted, victims...)
		c.mu.Unlock()
	}
	if err != nil {
		for _, g := range victims {
			g.view.Reattach()
		}
	}
	return c.asInUse(err)
}

// checkEvictable returns an InUseError if a victim is held or, with mounts, open.
// Asking first spares the others an unmount, which would cost them their page cache.
func (c *Catalog) checkEvictable(victims []*generation, mounts bool) error {
	c.mu.Lock()
	err := c.table.CanRetire(lifecycle.Evicted, idsOf(victims)...)
	c.mu.Unlock()
	for _, g := range victims {
		if err == nil && mounts {
			err = g.inUse(g.view.CanDetach())
		}
	}
	return c.asInUse(err)
}

func (g *generation) inUse(err error) error {
	if errors.Is(err, present.ErrInUse) {
		return &InUseError{Ref: g.String(), ID: g.id, Reason: err.Error()}
	}
	return err
}

func (c *Catalog) asInUse(err error) error {
	held, ok := errors.AsType[*lifecycle.HeldError](err)
	if !ok {
		return err
	}
	e := &InUseError{ID: held.ID, Reason: held.Error()}
	if g := c.generation(held.ID); g != nil {
		e.Ref = g.String()
	}
	return e
}

// relieve evicts while use is above the capacity, or someone else has filled the disk.
func (c *Catalog) relieve() {
	if c.store.Usage().Excess == 0 {
		return
	}
	c.evicting.Lock()
	defer c.evicting.Unlock()
	a := &admission{c: c, filling: &filling{}, began: c.now(), inUse: map[uint32]string{}}
	for c.ctx.Err() == nil {
		holdings := c.survey(a)
		plan := holdings.Choose(space.Request{Short: c.store.Usage().Excess, Partial: true})
		if len(plan.Steps) == 0 {
			return
		}
		// One at a time: when it is inodes that are short, bytes do not tell how many must go.
		err := c.takeSteps(holdings, plan.Steps[:1], evictionCause{why: "the cache or its disk is full"})
		if busy, ok := errors.AsType[*InUseError](err); ok {
			a.inUse[busy.ID] = busy.Reason
		} else if err != nil {
			c.log.Error("cannot evict", "error", err)
			return
		} else {
			a.inUse[plan.Steps[0].ID] = reasonChanged // it has given what it can
		}
	}
}

// evictionCause is what the log says of an eviction.
type evictionCause struct {
	why   string
	asker *uint32 // nil if the daemon acts by itself
}

func (c *Catalog) logEviction(message string, g *generation, freed int64, cause evictionCause) {
	var asker slog.Attr // which is left out while empty
	if cause.asker != nil {
		asker = c.userAttr(*cause.asker)
	}
	c.log.Info(message, "version", g.String(), "freed", freed, "why", cause.why, asker)
}

// userAttr names a user in the log, by number and, if that is known, by name. The caller does not hold Catalog.mu.
func (c *Catalog) userAttr(uid uint32) slog.Attr {
	attrs := []slog.Attr{slog.Uint64("uid", uint64(uid))}
	if name := c.userNames.Names(c.ctx, uid)[uid]; name != "" {
		attrs = append(attrs, slog.String("user", text.Printable(name)))
	}
	return slog.GroupAttrs("", attrs...)
}

// whyRemoved says why a generation that still has data has lost its name.
func (g *generation) whyRemoved() string {
	switch rec := g.record(); {
	case g.data.Lost():
		return "its index was lost"
	case rec.LookedAt:
		return "it was only looked at"
	case rec.Pending:
		return "a refresh was not finished"
	}
	return "its path means other data by now"
}
