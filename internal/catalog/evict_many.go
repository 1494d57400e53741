package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"stagefs/cache"
	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

// victimGroup is generations that go together or not at all. It has none for a named version that is not local.
type victimGroup struct {
	name    source.Name
	victims []*generation
	// selected says that the request did not name it.
	selected bool
	// wholeDataset says that it stands for all generations of unversioned data.
	wholeDataset bool
}

// EvictMany drops the data of the versions that a request names or selects. After an error it has evicted nothing.
func (c *Catalog) EvictMany(ctx context.Context, caller Caller, req api.EvictManyRequest) (api.Evictions, error) {
	const century = 100 * 365 * 86400
	if err := checkEvictMany(&req); err != nil {
		return api.Evictions{}, err
	}
	who, err := c.actor(ctx, caller, req.Actor)
	if err != nil {
		return api.Evictions{}, err
	}
	var groups []victimGroup
	var warnings []text.Raw
	if len(req.Refs) > 0 {
		groups, err = c.namedGroups(ctx, who, req.Refs)
	} else {
		groups, warnings, err = c.ownedGroups(ctx, caller, who, req.Owner)
	}
	if err != nil {
		return api.Evictions{}, err
	}
	e := evictionRequest{who: who, dryRun: req.DryRun, cause: evictionCause{why: whyRequested, asker: &caller.UID}}
	if req.UnusedForSeconds > 0 {
		e.unusedFor = time.Duration(min(req.UnusedForSeconds, century) * float64(time.Second))
		e.cause.why += ": unused for " + units.Duration(e.unusedFor)
	}
	result, err := c.evictEach(ctx, e, groups)
	result.Warnings = append(warnings, result.Warnings...)
	return result, err
}

func checkEvictMany(req *api.EvictManyRequest) error {
	selects := req.All || req.Owner != ""
	switch {
	case req.UnusedForSeconds < 0:
		return fault.Usage.Errorf("--unused-for cannot be negative")
	case len(req.Refs) > 0 && selects:
		return fault.Usage.Errorf("give either references or --all, not both")
	case len(req.Refs) == 0 && !selects && req.UnusedForSeconds == 0:
		return fault.Usage.Errorf("say what to evict: references, --all, --user or --unused-for")
	}
	return nil
}

// namedGroups resolves all the references, so that a mistake in one shows before anything is done for another.
func (c *Catalog) namedGroups(ctx context.Context, who source.Identity, refs []text.Raw) (groups []victimGroup, err error) {
	taken := map[*generation]bool{}
	for _, ref := range refs {
		t, err := c.resolveChecked(ctx, who, ref)
		if err != nil {
			return nil, err
		}
		victims, err := c.victimsOf(ctx, who, t)
		if err != nil {
			return nil, err
		}
		isLocal := len(victims) > 0
		victims = slices.DeleteFunc(victims, func(g *generation) bool { return taken[g] })
		for _, g := range victims {
			taken[g] = true
		}
		switch {
		case len(victims) > 0:
			groups = append(groups, victimGroup{name: victims[len(victims)-1].name, victims: victims, wholeDataset: t.Version == ""})
		case !isLocal:
			groups = append(groups, victimGroup{name: t.Name, wholeDataset: t.Version == ""})
		}
	}
	return groups, nil
}

// ownedGroups selects an owner's versions. Without one, an operator gets all, and anyone else their own.
func (c *Catalog) ownedGroups(ctx context.Context, caller Caller, who source.Identity, owner string) ([]victimGroup, []text.Raw, error) {
	if owner == "" && isOperator(who) {
		return c.allGroups(), nil, nil
	}
	uid := who.UID
	if owner != "" {
		named, err := c.lookUpUser(ctx, caller, owner)
		if err != nil {
			return nil, nil, err
		}
		uid = named.UID
	}
	if uid != who.UID && !isOperator(who) {
		return nil, nil, fault.Permission.Errorf("only an operator may evict all of another user's versions; name the versions, or ask one")
	}
	var groups []victimGroup
	var warnings []text.Raw
	for _, group := range c.allGroups() {
		g := group.victims[0]
		if have, known := g.owner(); known && have == uid {
			groups = append(groups, group)
		} else if owner == "" && g.guard.KnownTo(who) {
			warnings = []text.Raw{"this selects only the versions that were fetched for you; name any other to evict it"}
		}
	}
	return groups, warnings, nil
}

// allGroups selects each generation that has data or is getting some. The newest come first, since staging holds what it copies from.
func (c *Catalog) allGroups() (groups []victimGroup) {
	for _, g := range slices.Backward(c.generations()) {
		if g.hasData() || g.record().ordered() {
			groups = append(groups, victimGroup{name: g.name, victims: []*generation{g}, selected: true})
		}
	}
	return groups
}

func (g *generation) hasData() bool { return !g.data.Evicted() && !g.onlyListed() }

// evictEach evicts the groups that it may, and reports on the others.
func (c *Catalog) evictEach(ctx context.Context, e evictionRequest, groups []victimGroup) (api.Evictions, error) {
	result := api.Evictions{Evicted: []api.Evicted{}, Kept: []api.Kept{}, DryRun: e.dryRun}
	gone := map[string][]*cache.Generation{}
	for _, group := range groups {
		if e.unusedFor > 0 && slices.ContainsFunc(group.victims, func(g *generation) bool { return g.usedWithin(e.unusedFor) }) {
			if !group.selected {
				result.Warnings = append(result.Warnings, text.Raw(fmt.Sprintf(
					"%s stays, since it was used in the last %s", refOf(group.name), units.Duration(e.unusedFor))))
			}
			continue
		}
		ruled := slices.ContainsFunc(group.victims, func(g *generation) bool { return g.rule() != "" })
		freed, err := c.evictGroup(ctx, e, group)
		if ctx.Err() != nil {
			return result, ctx.Err()
		}
		if err != nil {
			result.Kept = append(result.Kept, group.kept(err))
			continue
		}
		if e.dryRun {
			freed += c.sharedYield(gone, group.victims)
		}
		result.FreedBytes += freed
		result.Evicted = addEvicted(result.Evicted, api.Evicted{
			Dataset: text.Raw(group.name.Dataset), Version: text.Raw(group.name.Version), FreedBytes: freed, DryRun: e.dryRun,
		})
		if ruled && !e.forDrain {
			result.Warnings = append(result.Warnings, text.Raw(fmt.Sprintf(
				"a rule keeps %s, and will stage it again; take the rule out, or use `stagefs drain`", refOf(group.name))))
		}
	}
	slices.SortStableFunc(result.Evicted, func(a, b api.Evicted) int { return compareRefs(a.Dataset, a.Version, b.Dataset, b.Version) })
	slices.SortStableFunc(result.Kept, func(a, b api.Kept) int { return compareRefs(a.Dataset, a.Version, b.Dataset, b.Version) })
	return result, nil
}

func (c *Catalog) evictGroup(ctx context.Context, e evictionRequest, group victimGroup) (freed int64, err error) {
	if !group.selected {
		return c.evictOnRequest(ctx, e, group.victims)
	}
	g := group.victims[0]
	if err := g.guard.Admit(ctx, e.who); err != nil {
		return 0, err
	}
	if reason := g.whyStagingGoesOn(e); reason != "" {
		return 0, &InUseError{Ref: g.String(), ID: g.id, Reason: reason}
	}
	return c.evictOnRequest(ctx, e, group.victims)
}

// whyStagingGoesOn is empty unless g is being staged for someone whom an eviction that does not name g must not fail.
func (g *generation) whyStagingGoesOn(e evictionRequest) string {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	forCommand := func(t *task) bool { return !t.unattended && !t.looking }
	switch {
	case g.c.table.IsLeased(g.id): // mayEvict names the lease
	case slices.ContainsFunc(g.tasks, (*task).awaitsLeaseLocked):
		return "it is being staged for a lease"
	case e.forDrain && slices.ContainsFunc(g.tasks, forCommand):
		return "a command is staging it; `stagefs cancel` stops that"
	}
	return ""
}

// awaitsLeaseLocked reports whether the task is for a lease that comes only with the data, as with --refresh or --expect.
func (t *task) awaitsLeaseLocked() bool {
	return t.leasing != nil && !t.leasing.ended && !t.g.c.table.HasLease(t.g.id, t.leasing.key())
}

func (g *generation) rule() string {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	return g.c.table.Rule(g.id)
}

// sharedYield adds victims to those of their datasets that a dry run has taken, and returns the size of the files which only these share.
func (c *Catalog) sharedYield(gone map[string][]*cache.Generation, victims []*generation) (bytes int64) {
	for _, g := range victims {
		earlier := gone[g.name.Dataset]
		together := append(slices.Clip(earlier), g.data)
		gone[g.name.Dataset] = together
		if len(earlier) > 0 {
			bytes += max(c.store.Yield(together...)-c.store.Yield(earlier...)-c.store.Yield(g.data), 0)
		}
	}
	return bytes
}

func (group victimGroup) kept(err error) api.Kept {
	kept := api.Kept{Dataset: text.Raw(group.name.Dataset), Version: text.Raw(group.name.Version), Error: api.ErrorOf(Classify(err))}
	if inUse, ok := errors.AsType[*InUseError](err); ok {
		kept.Error.Message = text.Raw(inUse.Reason)
	} else if ruled, ok := errors.AsType[*ruleKeepsError](err); ok {
		kept.Error.Message = text.Raw(ruled.reason())
	}
	for _, g := range group.victims {
		kept.LocalBytes += g.data.Totals().LocalBytes
	}
	return kept
}

// addEvicted gives a name one entry, although it may have had several generations.
func addEvicted(list []api.Evicted, next api.Evicted) []api.Evicted {
	i := slices.IndexFunc(list, func(e api.Evicted) bool { return e.Dataset == next.Dataset && e.Version == next.Version })
	if i < 0 {
		return append(list, next)
	}
	list[i].FreedBytes += next.FreedBytes
	return list
}

func compareRefs(datasetA, versionA, datasetB, versionB text.Raw) int {
	return cmp.Or(cmp.Compare(datasetA, datasetB), source.CompareVersions(string(versionA), string(versionB)))
}
