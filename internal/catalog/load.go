package catalog

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/lease"
	"stagefs/internal/lifecycle"
	"stagefs/internal/manifest"
)

func newerFormat(what string, format, newest int) error {
	return fault.Usage.Errorf("a newer stagefs wrote %s in the cache directory (format %d, and this release reads up to %d); "+
		"upgrade, or choose an empty directory", what, format, newest)
}

// load reads the generations, leases and pins that an earlier process stored.
func (c *Catalog) load() error {
	leases, err := c.leaseFiles.Load(c.log)
	if newer, ok := errors.AsType[*lease.NewerError](err); ok {
		return newerFormat(newer.File, newer.Format, recordFormat)
	} else if err != nil {
		return err
	}
	leased := map[uint32]bool{}
	for _, l := range leases {
		for _, h := range l.Holds {
			leased[h.Generation] = true
		}
	}
	var claimants []*generation
	for _, data := range c.store.Generations() {
		g, claimsName, err := c.loadGeneration(data, leased[data.ID()])
		if err != nil {
			return err
		}
		if claimsName {
			claimants = append(claimants, g)
		}
	}
	c.mu.Lock()
	c.leases = lease.NewBook(leases)
	c.bindStored(claimants, leased)
	c.mu.Unlock()
	c.loadAccounts()
	return c.loadPins()
}

func (c *Catalog) loadGeneration(data *cache.Generation, leased bool) (g *generation, claimsName bool, err error) {
	var rec record
	err = json.Unmarshal(data.Record(), &rec)
	if rec.Format > partsFormat {
		return nil, false, newerFormat(fmt.Sprintf("generation %d", data.ID()), rec.Format, partsFormat)
	}
	decoder := manifest.NewDecoder(rec.Root)
	root := decoder.Attr()
	parts, partsErr := rec.parts()
	if err = errors.Join(err, decoder.Err(), partsErr); err != nil {
		c.log.Error("dropping a generation whose record is damaged", "generation", data.ID(), "error", errors.Join(err, data.Drop()))
		return nil, false, nil
	}
	rec.Sequence = cmp.Or(rec.Sequence, uint64(data.ID()))
	lostItsManifest := data.Summary() == nil && !rec.Validated.IsZero() && !rec.Retired
	rec.Wanted = rec.Wanted || lostItsManifest
	rec.adoptJobOrder(data.ID())
	for _, e := range rec.Requests {
		c.cutOff[e.Request] = true
	}

	state := c.layout.stateOf(&rec)
	switch {
	case rec.Retired || data.Evicted():
		state = lifecycle.Retired
	case rec.Shared != c.shared:
		state = lifecycle.Dormant
	case rec.Pending && !leased && state == lifecycle.Current:
		state = lifecycle.Candidate
	}
	return c.register(data, rec, root, parts, state), state == lifecycle.Current, nil
}

// bindStored gives each name to one of the generations that claim it. Two do so if a crash fell
// between the writes of a switch. Then the one that a lease holds wins, and otherwise the newer.
func (c *Catalog) bindStored(claimants []*generation, leased map[uint32]bool) {
	precedence := func(g *generation) uint64 {
		if leased[g.id] {
			return g.sequence | 1<<63
		}
		return g.sequence
	}
	slices.SortFunc(claimants, func(a, b *generation) int { return cmp.Compare(precedence(b), precedence(a)) })
	for _, g := range claimants {
		if c.table.Bind(g.id) != nil {
			_ = c.table.Retire(lifecycle.Unused, g.id) // nothing holds it yet
		}
	}
	for l := range c.leases.All {
		for _, h := range l.Holds {
			c.table.RestoreLease(h.Name(), l.Key())
			if g := c.generation(h.Generation); g != nil {
				g.rec.Sheds = max(g.rec.Sheds, h.Sheds) // an earlier release may have dropped the count
			}
		}
	}
	for _, g := range claimants {
		g.mirror()
	}
}
