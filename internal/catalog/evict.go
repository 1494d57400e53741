package catalog

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"stagefs/fusefs"
	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const (
	// recently is how long after its last read a version counts as being read.
	recently = time.Minute
	// sizeWait is how long a run that is out of room waits to learn its size before it evicts.
	sizeWait = 2 * time.Second
)

func byLastUse(a, b *capture) int { return cmp.Compare(a.lastUsed.Load(), b.lastUsed.Load()) }

func (v *capture) readRecently() bool { return time.Since(time.Unix(0, v.lastRead.Load())) < recently }

// heldBy returns why a version cannot be evicted, or "". The caller holds Catalog.mu.
func (v *capture) heldBy() string {
	c := v.c
	switch current := c.current[v.Name] == v; {
	case v == c.single.Load():
		return "it is mounted"
	case current && c.pinnedLocked(v):
		return "it is pinned; unpin it first"
	case current && len(c.leasesOn(v.Name)) > 0:
		return "a lease holds it; `stagefs status` shows which"
	case v.holds > 0 || v.run != nil:
		return "it is being staged or checked"
	}
	return ""
}

// open reports whether something is open in the version, as far as that can be seen without unmounting.
func (v *capture) open() bool {
	m := v.c.mounts()
	// A crash on a kernel that cannot resend may have lost a close, so there an idle version is let go in the end.
	return m.HasOpen(v.Gen.ID()) && (!m.MayHaveLostRequests() || time.Since(time.Unix(0, v.lastUsed.Load())) < time.Hour) || v.c.opt.Single == nil && v.c.lookup(v.Name) != v && m.Sealed(v.Gen.ID())
}

// victims returns what could be evicted: what no path means any more, then the coldest, and last what a rule keeps.
func (c *Catalog) victims(spare func(v *capture, kept bool) bool) []*capture {
	all := c.captures(func(v *capture) bool {
		return !v.Gen.Evicted() && (v.Gen.Summary() != nil || v.Gen.Totals().LocalBytes > 0)
	})
	rank := map[*capture]int{}
	c.mu.Lock()
	all = slices.DeleteFunc(all, func(v *capture) bool {
		kept := c.keptLocked(v) != ""
		if rank[v] = 1; c.current[v.Name] != v {
			rank[v], kept = 0, false
		} else if kept {
			rank[v] = 2
		}
		return v.heldBy() != "" || spare != nil && spare(v, kept)
	})
	c.mu.Unlock()
	slices.SortFunc(all, func(a, b *capture) int { return cmp.Or(rank[a]-rank[b], byLastUse(a, b)) })
	return all
}

// evict drops a version's data unless it is held or open, and returns the bytes freed. The caller holds evicting.
func (c *Catalog) evict(v *capture, why string) (int64, error) {
	inUse := func(reason string) (int64, error) { return 0, fault.NoSpace.Errorf("cannot evict %s: %s", v, reason) }
	c.mu.Lock()
	reason := v.heldBy()
	c.mu.Unlock()
	if reason != "" {
		return inUse(reason)
	}
	v.stopWarming()
	// The kernel tells of a close a moment after it.
	for tries := 0; v.open(); tries++ {
		if tries == 10 || !c.sleep(5*time.Millisecond) {
			return inUse(fusefs.ErrBusy.Error())
		}
	}
	if c.lookup(v.Name) == v {
		if lingers, err := c.mounts().Unseal(v.Gen, c.pathOf(v.Name)); errors.Is(err, fusefs.ErrBusy) {
			return inUse(err.Error())
		} else if err != nil {
			return 0, err
		} else if lingers && v.readRecently() {
			return inUse("it is being read in another mount namespace")
		}
	}
	c.mu.Lock()
	wasRetired := v.rec.Retired
	if reason = v.heldBy(); reason == "" {
		v.rec.Retired = true // from here on nobody can hold it
		if c.current[v.Name] == v {
			delete(c.current, v.Name)
		}
	}
	c.mu.Unlock()
	if reason != "" {
		v.seal()
		return inUse(reason)
	}
	freed := v.Gen.Freeable()
	err := v.Gen.Evict()
	if !v.Gen.Evicted() && !wasRetired {
		c.retire(v)
	}
	v.Release()
	c.dismiss(v, 50*time.Millisecond)
	c.recount(v.Dataset)
	if err != nil {
		return 0, err
	}
	c.evicts.Add(1)
	c.opt.Evicted(freed)
	c.log.Info("evicted", "version", v.String(), "freed", freed, "why", why)
	return freed, nil
}

// dismiss tells the kernel that a retired generation's path means something else,
// and drops the generation if the kernel lets go of it within wait.
func (c *Catalog) dismiss(v *capture, wait time.Duration) {
	m, id := c.mounts(), v.Gen.ID()
	v.telling.Lock()
	defer v.telling.Unlock()
	c.mu.Lock()
	tell, busy := !v.forgotten, v.run != nil || v.holds > 0
	v.forgotten = true
	c.mu.Unlock()
	// Once a successor is in the kernel's hands, telling it again would only unseal that.
	next := c.lookup(v.Name)
	if tell && c.opt.Single == nil && m.Knows(id) && (next == nil || !m.Knows(next.Gen.ID())) {
		if err := m.Forget(v.Dataset, v.Name.Version); err != nil && c.ctx.Err() == nil {
			c.log.Warn("cannot tell the kernel that a version has changed; trying again", "version", v.String(), "error", err)
			c.mu.Lock()
			v.forgotten = false
			c.mu.Unlock()
		}
	}
	for deadline := time.Now().Add(wait); m.Knows(id) && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	if busy || v == c.single.Load() || m.Knows(id) && !v.Gen.Lost() {
		return
	}
	if err := v.Gen.Drop(); err != nil {
		c.log.Warn("cannot remove a generation; trying again", "version", v.String(), "error", err)
		return
	}
	v.Release()
	c.mu.Lock()
	c.byID.Delete(id)
	if len(c.captures(func(o *capture) bool { return o.Name == v.Name })) == 0 {
		delete(c.tallies, v.Name)
	}
	c.mu.Unlock()
	c.recount(v.Dataset)
}

// dismissEarlier makes sure that the kernel no longer has an earlier generation under v's path.
func (c *Catalog) dismissEarlier(v *capture) {
	for _, o := range c.captures(func(o *capture) bool { return o != v && o.Name == v.Name && o.record().Retired }) {
		c.dismiss(o, 0)
	}
}

// evictOne evicts the first of the victims that turns out to be free.
func (c *Catalog) evictOne(victims []*capture, why string) bool {
	for _, v := range victims {
		if _, err := c.evict(v, why); err == nil {
			return true
		} else if fault.Of(err) != fault.NoSpace {
			c.log.Error("cannot evict", "version", v.String(), "error", err)
		}
	}
	return false
}

// roomMaker evicts for one run.
type roomMaker struct {
	v      *capture
	run    *run
	waited atomic.Bool
}

// make evicts the coldest version, unless that would be in vain: all that may
// go would still not make room for the version, and part of it is not wanted.
// A run that nobody waits for takes nothing that is being read, or kept by a rule.
func (m *roomMaker) make(ctx context.Context) bool {
	v, c, evicts := m.v, m.v.c, m.v.c.evicts.Load()
	candidates := func() []*capture {
		return c.victims(func(o *capture, kept bool) bool { return !m.run.insists.Load() && (kept || o.readRecently()) })
	}
	if !v.IsArchive() && len(candidates()) > 0 && !m.waited.Swap(true) {
		for deadline := time.Now().Add(sizeWait); !v.Listed() && time.Now().Before(deadline) && sleep(ctx, 5*time.Millisecond); {
		}
	}
	c.evicting.Lock()
	defer c.evicting.Unlock()
	if ctx.Err() != nil || c.evicts.Load() != evicts {
		return ctx.Err() == nil
	}
	victims, totals := candidates(), v.Gen.Totals()
	if v.IsArchive() && !v.Listed() {
		totals.Bytes = max(totals.Bytes, v.Root.Size-v.Root.Size/16) // less a tar's headers
	}
	short := totals.Bytes - totals.LocalBytes - c.store.Usage().Room
	for _, o := range victims {
		short -= o.Gen.Charge()
	}
	if bases := v.bases(); len(bases) > 0 {
		// What it shares with a version that stays will cost nothing.
		if base := c.capture(bases[0].Gen.ID()); !slices.Contains(victims, base) {
			short -= bases[0].Gen.Totals().LocalBytes
		}
	}
	if short > 0 && !m.run.isPartial.Load() && m.run.filter.All() {
		return false
	}
	return c.evictOne(victims, "to make room for "+v.String())
}

// Evict drops a version's data, or all generations of unversioned data.
func (c *Catalog) Evict(ctx context.Context, caller Caller, req api.EvictRequest) (api.Evicted, error) {
	who, t, err := c.begin(ctx, caller, req.RefRequest)
	if err != nil {
		return api.Evicted{}, err
	}
	result := api.Evicted{Dataset: text.Raw(t.Dataset), Version: text.Raw(t.Version), DryRun: req.DryRun}
	versions := slices.DeleteFunc(c.versionsOf(t.Dataset), func(v *capture) bool { return t.Version != "" && v.Name != t.Name })
	if len(versions) == 0 {
		_, err := c.describeAbsent(ctx, who, t)
		return result, err
	}
	for _, v := range versions {
		if err := v.admit(ctx, who); err != nil {
			return result, err
		} else if err := v.yield(ctx, who, req.DryRun); err != nil {
			return result, err
		}
	}
	c.evicting.Lock()
	defer c.evicting.Unlock()
	for _, v := range versions {
		freed := v.Gen.Freeable()
		if !req.DryRun {
			if freed, err = c.evict(v, "on request"); err != nil {
				return result, err
			}
		}
		result.FreedBytes, result.Version = result.FreedBytes+freed, text.Raw(v.Name.Version)
	}
	return result, nil
}

// yield returns nil if who may evict the version now. Unless dry, it calls off a run that is theirs to call off.
func (v *capture) yield(ctx context.Context, who source.Identity, dry bool) error {
	c, operator := v.c, who.UID == source.Self().UID
	c.mu.Lock()
	r, reason, rule := v.run, v.heldBy(), c.keptLocked(v)
	stoppable := r != nil && (operator || r.who.UID == who.UID && r.wanted.Load() == 1) &&
		!c.pinnedLocked(v) && len(c.leasesOn(v.Name)) == 0 && v != c.single.Load()
	c.mu.Unlock()
	switch {
	case rule != "" && !operator:
		return fault.Permission.Errorf("cannot evict %s: the operator's %s keeps it", v, rule)
	case reason != "" && !stoppable:
		return fault.NoSpace.Errorf("cannot evict %s: %s", v, reason)
	case dry:
		if v.stopWarming(); v.open() || c.mounts().Busy(v.Gen, c.pathOf(v.Name)) {
			return fault.NoSpace.Errorf("cannot evict %s: %w", v, fusefs.ErrBusy)
		}
		return nil
	}
	for deadline := time.Now().Add(5 * time.Second); stoppable && reason != "" && time.Now().Before(deadline); {
		r.cancel()
		if !sleep(ctx, 5*time.Millisecond) {
			return ctx.Err()
		}
		c.mu.Lock()
		reason = v.heldBy()
		c.mu.Unlock()
	}
	return nil
}
