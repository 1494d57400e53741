package catalog

import (
	"errors"
	"fmt"
	"time"

	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// commitment is what a request changes about one generation, which it holds.
type commitment struct {
	gen *generation
	// scope is the files of gen that a lease is taken for.
	scope lease.Scope
	// switches gives gen its name. Otherwise it must have that.
	switches bool
	// movesLease says that the request's own lease is no obstacle to the switch, and moves with it.
	movesLease bool
	// shows says that the path is being handed out, so that what is staged must stay from now on.
	shows bool
	// unmeasuredBy names the request, if that has yet to find out whether its user may lease so much.
	unmeasuredBy string
	// check, if set, is called with Catalog.mu held, and can refuse the commit.
	check func() error
	// localBytes is what the node has of gen. commit sets it.
	localBytes int64
}

// leasing is the lease that a request takes.
type leasing struct {
	terms *lease.Lease
	// warn is told if the lease could not be stored.
	warn func(error)
	// workDir is the client's working directory, if that is known.
	workDir text.Raw

	// These are guarded by Catalog.mu.
	detached bool // no client waits for the request
	ended    bool // the lease was released, or expired, since the request last took it
}

func (l *leasing) key() lease.Key {
	if l == nil {
		return lease.Key{}
	}
	return l.terms.Key()
}

// commit switches paths and takes a lease, which may be nil, in one step: no job can get between the two.
// It does so for all the commitments or, with a LeasedError or ErrOvertaken, for none.
func (c *Catalog) commit(who source.Identity, l *leasing, list ...commitment) error {
	for i := range list {
		list[i].localBytes = list[i].gen.data.Totals().LocalBytes
	}
	c.mu.Lock()
	if l != nil && l.ended && l.detached {
		l = nil // nobody would be left to release it again
	}
	err := c.checkCommitLocked(l, list)
	var retired []*generation
	if err == nil {
		retired = c.applyLocked(l, list)
	}
	c.mu.Unlock()
	if err != nil {
		return c.asLeased(err, who, l.key())
	}
	// In this order a crash leaves each name with the generation that its leases hold; see bindStored.
	for _, cm := range list {
		if cm.switches || l != nil {
			cm.gen.flush()
		}
		if l != nil {
			c.expose(cm.gen, l.key(), l.workDir)
		}
	}
	if l != nil && len(list) > 0 {
		if err := c.saveLease(l.key()); err != nil {
			l.warn(fmt.Errorf("the lease holds, but would not survive a restart yet: %w", err))
		}
	}
	for _, g := range retired {
		g.saveIfChanged(time.Hour)
	}
	for _, cm := range list {
		if cm.switches {
			err = errors.Join(err, cm.gen.view.TakePath())
			cm.gen.view.Changed(false)
		}
	}
	return err
}

func (cm *commitment) mover(l *leasing) lease.Key {
	if !cm.movesLease {
		return lease.Key{}
	}
	return l.key()
}

func (c *Catalog) checkCommitLocked(l *leasing, list []commitment) error {
	for i, cm := range list {
		// Two references may name one version, and it may have changed between them.
		for _, earlier := range list[:i] {
			if earlier.gen.name == cm.gen.name && earlier.gen != cm.gen {
				return lifecycle.ErrOvertaken
			}
		}
		if cm.check != nil {
			if err := cm.check(); err != nil {
				return err
			}
		}
		if cm.switches {
			if err := c.table.CanSwitch(cm.gen.id, cm.mover(l)); err != nil {
				return err
			}
		} else if !cm.gen.Current() {
			return lifecycle.ErrOvertaken
		}
	}
	if l == nil || len(list) == 0 {
		return nil
	}
	for _, cm := range list {
		if _, err := cm.gen.newHoldLocked(l.key(), cm.scope); err != nil {
			return err
		}
	}
	return c.leases.CanTake(l.key())
}

// newHoldLocked returns what a lease takes for some files of g. With too many
// splits of g that is the whole version, or a LimitError for a share, which nothing can stand for.
func (g *generation) newHoldLocked(key lease.Key, files lease.Scope) (lease.Hold, error) {
	hold := lease.Hold{
		Dataset: text.Raw(g.name.Dataset), Version: text.Raw(g.name.Version),
		Generation: g.id, Sheds: g.rec.Sheds, Scopes: []lease.Scope{files},
	}
	switch {
	case g.c.leases.HasPlaceFor(key, hold):
	case files.Share.IsZero():
		hold.Scopes = []lease.Scope{{Partial: files.Partial}}
	default:
		return hold, limitErrorf("the lease %s has %d splits of %s, the limit; use another --lease, or stage all of the version",
			text.Printable(key.ID), lease.MaxSplits, g)
	}
	return hold, nil
}

// refuseBeyondSplitLimit is for an order that did not fit. If its lease took the split as the whole version, that is refused.
func (g *generation) refuseBeyondSplitLimit(o *order) {
	own, files := lease.Key{UID: o.who.UID, ID: o.leaseID}, scopeOf(o.filter, false)
	g.editLeases(func(key lease.Key) bool {
		hold, _ := g.newHoldLocked(key, files) // a share's scope comes back as it is
		tookWhole := key == own && !hold.Scopes[0].SameFiles(files)
		return tookWhole && g.c.leases.SetRefused(key, hold.Name(), lease.Scope{}, true)
	})
}

func (c *Catalog) applyLocked(l *leasing, list []commitment) (retired []*generation) {
	for _, cm := range list {
		g := cm.gen
		if cm.switches {
			ids, _ := c.table.Switch(g.id, cm.mover(l)) // checked under the same lock
			for _, id := range ids {
				old := c.generation(id)
				old.mirror()
				retired = append(retired, old)
			}
		}
		if l != nil {
			_ = c.table.Lease(g.id, l.key()) // likewise
			c.takeHoldLocked(l.terms, &cm)
			delete(g.unleased, l.terms.UID)
			l.ended = false
		}
		if cm.shows {
			c.table.Show(g.id)
		}
		g.mirror()
	}
	return retired
}

// show fixes what has been staged of a generation, if it is leased.
func (g *generation) show() {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	g.c.table.Show(g.id)
	g.mirror()
}

// checkSwitch returns the error that giving g its name would meet now.
func (g *generation) checkSwitch(who source.Identity, mover lease.Key) error {
	g.c.mu.Lock()
	err := g.c.table.CanSwitch(g.id, mover)
	g.c.mu.Unlock()
	return g.c.asLeased(err, who, mover)
}

func (c *Catalog) asLeased(err error, who source.Identity, own lease.Key) error {
	held, ok := errors.AsType[*lifecycle.HeldError](err)
	if !ok {
		return err
	}
	if g := c.generation(held.ID); g != nil {
		return g.leasedError(who, own)
	}
	return lifecycle.ErrOvertaken
}
