package catalog

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"stagefs/internal/account"
	"stagefs/internal/api"
	"stagefs/internal/delay"
	"stagefs/internal/fault"
	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

// longestLease returns the limit on a user's leases, or 0.
func (c *Catalog) longestLease(uid uint32) time.Duration {
	if uid == source.Self().UID {
		return 0
	}
	return c.cfg().Users.MaxLease
}

// leaseTerms returns the lease that a request asks for, without holds, or nil.
func (c *Catalog) leaseTerms(who source.Identity, pid int, req *api.StageRequest) (*lease.Lease, error) {
	l := &lease.Lease{UID: who.UID, ID: req.Lease, Job: req.Job, Components: req.Components, TTL: c.cfg().LeaseTTL}
	if l.ID == "" && req.Job != "" {
		l.ID = lease.OfJob(req.Job)
	}
	c.mu.Lock()
	if have := c.leases.Get(l.Key()); have != nil {
		l.TTL = have.TTL // adding a version must not cut short what the lease holds already
	}
	c.mu.Unlock()
	const century = 100 * 365 * 86400
	longest := c.longestLease(who.UID)
	if req.TTLSeconds > 0 {
		l.TTL = time.Duration(min(req.TTLSeconds, century) * float64(time.Second))
	} else if longest > 0 {
		l.TTL = min(l.TTL, longest)
	}
	badJob := req.Job != "" && slices.ContainsFunc(l.JobIDs(), func(id string) bool { return !lease.ValidJob(id) })
	switch {
	case l.ID == "" && req.TTLSeconds == 0:
		return nil, nil
	case l.ID == "" || req.TTLSeconds < 0:
		return nil, fault.Usage.Errorf("a time to live must be positive, and needs a lease; name one with --lease")
	case len(l.ID) > lease.MaxName || badJob:
		return nil, fault.Usage.Errorf("a lease's name has at most %d bytes, and a job's ID is a short word; check --lease and SLURM_JOB_ID", lease.MaxName)
	case longest > 0 && l.TTL > longest:
		return nil, limitErrorf("a lease may last at most %s on this node; ask for a shorter --ttl", units.Duration(longest))
	case req.WhileAlive:
		l.Process = lease.ProcessOf(pid)
	}
	return l, nil
}

// saveLease stores a lease's present state, which may be that it is gone.
func (c *Catalog) saveLease(key lease.Key) error {
	return c.leaseFiles.Save(key, func() ([]byte, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if l := c.leases.Get(key); l != nil {
			return json.Marshal(l)
		}
		return nil, nil
	})
}

// Leases returns the number of leases.
func (c *Catalog) Leases() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.leases.Len()
}

// trackLeasing notes that a request which takes a lease is in progress, or no longer is.
func (c *Catalog) trackLeasing(l *leasing, inProgress bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if l != nil && inProgress {
		c.leasings[l] = true
	} else {
		delete(c.leasings, l)
	}
}

// endLeasingsLocked keeps the requests in progress from bringing back the leases that ends accepts.
func (c *Catalog) endLeasingsLocked(ends func(*lease.Lease) bool) {
	for l := range c.leasings {
		l.ended = l.ended || ends(l.terms)
	}
}

// awaitedLocked reports whether a client still waits for a stage under a lease, whose time then does not run out.
func (c *Catalog) awaitedLocked(key lease.Key) bool {
	for l := range c.leasings {
		if l.key() == key && !l.detached {
			return true
		}
	}
	return false
}

// restartLease gives a lease its full time from the moment that its client gets the answer.
func (c *Catalog) restartLease(l *leasing) {
	c.mu.Lock()
	moved := l != nil && !l.detached && c.leases.Restart(l.key(), c.now())
	c.mu.Unlock()
	if moved {
		_ = c.saveLease(l.key()) // the lease loop tries again
	}
}

// dropHoldLocked takes a lease off the generation that it holds under a name.
func (c *Catalog) dropHoldLocked(key lease.Key, name lifecycle.Name) {
	if l := c.leases.Get(key); l != nil && len(l.Holds) == 1 && l.Hold(name) != nil {
		c.logLeaseEndLocked(l, "the request for its only version was refused")
	}
	c.releaseHoldLocked(key, name)
}

func (c *Catalog) releaseHoldLocked(key lease.Key, name lifecycle.Name) {
	if l := c.leases.Get(key); l != nil {
		c.unmeterLocked(l, source.Name(name))
	}
	c.leases.Drop(key, name)
	c.table.Release(name, key)
	if g := c.currentLocked(source.Name(name)); g != nil {
		g.mirror()
	}
}

// endLeaseLocked removes a lease. It returns what happened to its versions meanwhile, and the report of which that is part.
func (c *Catalog) endLeaseLocked(l *lease.Lease, why string) (usage []api.Usage, report api.Job) {
	c.logLeaseEndLocked(l, why)
	a := c.accounts.open[accountKeys(l)[0]]
	if a == nil { // its job has been declared ended under it
		a = newOpenAccount(account.NewRecord(accountKeys(l)[0], c.now()))
	}
	for _, h := range slices.Clone(l.Holds) {
		c.releaseHoldLocked(l.Key(), h.Name())
		u := a.usage(source.Name(h.Name()))
		if u == nil { // an earlier start of its job took it
			u = &api.Usage{Dataset: h.Dataset, Version: h.Version, Use: api.UseUnknown}
		}
		usage = append(usage, *u)
	}
	c.leases.End(l.Key())
	return usage, a.rec.Clone().Job
}

// Attach ties one of the caller's leases to the calling process as well.
func (c *Catalog) Attach(ctx context.Context, caller Caller, req api.AttachRequest) (api.Empty, error) {
	who, err := c.actor(ctx, caller, api.Actor{})
	if err != nil {
		return api.Empty{}, err
	}
	key, process := lease.Key{UID: who.UID, ID: string(req.Lease)}, lease.ProcessOf(caller.PID)
	c.mu.Lock()
	attached := c.leases.Attach(key, process)
	c.mu.Unlock()
	if !attached {
		return api.Empty{}, noLease(req.Lease, nil)
	}
	_ = c.saveLease(key) // it holds, and the lease loop stores it later
	c.exposeToCommand(ctx, key, req.Within)
	return api.Empty{}, nil
}

func noLease(name text.Raw, own []string) error {
	if len(own) == 0 {
		return fault.NotFound.Errorf("no lease %s; it may have expired", text.Printable(name))
	}
	slices.Sort(own)
	return fault.NotFound.Errorf("no lease %s; %s", text.Printable(name), text.Hint(string(name), own, "it may have expired, and you hold"))
}

// leaseLoop ends the leases that no longer last, and stores those that could not be stored before.
func (c *Catalog) leaseLoop(ctx context.Context) {
	signs := lease.Signs{Alive: lease.Process.Alive, Running: lease.NewJobs(c.opt.Now).Running}
	for delay.Sleep(ctx, sweepInterval) {
		var leases []lease.Lease
		c.mu.Lock()
		for l := range c.leases.All {
			leases = append(leases, *l)
		}
		c.mu.Unlock()
		for i := range leases {
			c.reviewLease(&leases[i], signs)
		}
		c.measureLeases()
		for _, key := range c.leaseFiles.Unsaved() {
			_ = c.saveLease(key) // the next round tries again
		}
	}
}

// reviewLease judges a copy of a lease, since reading /proc can be slow.
func (c *Catalog) reviewLease(seen *lease.Lease, signs lease.Signs) {
	now := c.now()
	lasts := seen.Lasts(now, c.longestLease(seen.UID), signs)
	if lasts && !now.After(seen.Expires) {
		return
	}
	c.presenter.CatchUp()
	c.mu.Lock()
	l := c.leases.Get(seen.Key())
	unchanged := l != nil && l.Taken.Equal(seen.Taken) && slices.Equal(l.Attached, seen.Attached)
	lasts = lasts || c.awaitedLocked(seen.Key())
	if unchanged && lasts {
		c.leases.Extend(l.Key(), now)
	} else if unchanged {
		c.endLeaseLocked(l, expiryReason(l))
		c.endLeasingsLocked(func(terms *lease.Lease) bool { return terms.Key() == seen.Key() })
	}
	c.mu.Unlock()
	if err := c.saveLease(seen.Key()); err != nil {
		c.log.Warn("cannot store a lease", "lease", string(seen.ID), "error", err)
	}
}

func expiryReason(l *lease.Lease) string {
	switch {
	case l.Tied():
		return "its command has ended without releasing it"
	case l.Job != "":
		return "it has expired, and its job no longer runs here"
	}
	return "it has expired"
}
