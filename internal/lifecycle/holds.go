package lifecycle

import (
	"cmp"
	"maps"
	"slices"
)

// LeaseKey names a lease. Each user has names of their own. The zero value is no lease.
type LeaseKey struct {
	UID uint32
	ID  string
}

// Hold is a kind of claim on a generation.
type Hold int

// The kinds of hold.
const (
	ByMount Hold = iota // it is the root of a mount of one source
	ByPin
	ByLease
	ByWork // a request, a run or a reader is at work on it
	ByRule
)

// HeldError refuses a change because something holds the generation.
type HeldError struct {
	ID    ID
	By    Hold
	Lease LeaseKey // with ByLease, the first of the leases
}

func (e *HeldError) Error() string {
	return [...]string{
		ByMount: "it is mounted",
		ByPin:   "it is pinned; unpin it first",
		ByLease: "a lease holds it",
		ByWork:  "it is being staged or checked",
		ByRule:  "a rule keeps it",
	}[e.By]
}

func sorted(leases map[LeaseKey]bool) []LeaseKey {
	return slices.SortedFunc(maps.Keys(leases), func(a, b LeaseKey) int {
		return cmp.Or(cmp.Compare(a.ID, b.ID), cmp.Compare(a.UID, b.UID))
	})
}

// BeginWork keeps a generation from eviction and removal until EndWork. It reports false if it has been removed.
func (t *Table) BeginWork(id ID) bool {
	e := t.entries[id]
	if e != nil {
		e.work++
	}
	return e != nil
}

// EndWork undoes one BeginWork.
func (t *Table) EndWork(id ID) { t.entries[id].work-- }

// Busy reports whether work holds a generation.
func (t *Table) Busy(id ID) bool { return t.entries[id] != nil && t.entries[id].work > 0 }

// Mount holds a generation for as long as it can be read.
func (t *Table) Mount(id ID) { t.entries[id].mounted = true }

// Lease puts a lease on a generation, which must be Current.
func (t *Table) Lease(id ID, key LeaseKey) error {
	if t.State(id) != Current {
		return ErrOvertaken
	}
	t.entries[id].leases[key] = true
	return nil
}

// RestoreLease puts a stored lease on the generation that a name means, or on the next that it will.
func (t *Table) RestoreLease(name Name, key LeaseKey) {
	e := t.current[name]
	if e == nil {
		t.orphan(name, key)
		return
	}
	e.leases[key] = true
	e.shown = true
}

func (t *Table) orphan(name Name, key LeaseKey) {
	if t.orphans[name] == nil {
		t.orphans[name] = map[LeaseKey]bool{}
	}
	t.orphans[name][key] = true
}

// Release takes a lease off the generation that it holds under a name.
func (t *Table) Release(name Name, key LeaseKey) {
	delete(t.orphans[name], key)
	if len(t.orphans[name]) == 0 {
		delete(t.orphans, name)
	}
	if e := t.current[name]; e != nil {
		delete(e.leases, key)
		e.shown = e.shown && len(e.leases) > 0
	}
}

// Leases returns the leases on a generation, in the order of their names.
func (t *Table) Leases(id ID) []LeaseKey {
	if e := t.entries[id]; e != nil {
		return sorted(e.leases)
	}
	return nil
}

// HasLease reports whether a lease holds a generation.
func (t *Table) HasLease(id ID, key LeaseKey) bool {
	return t.entries[id] != nil && t.entries[id].leases[key]
}

// IsLeased reports whether any lease holds a generation.
func (t *Table) IsLeased(id ID) bool { return t.Leased(id, LeaseKey{}) != Unleased }

// Leased says who leases a generation, as the holder of one lease sees it.
func (t *Table) Leased(id ID, own LeaseKey) Leased {
	e := t.entries[id]
	switch {
	case e == nil || len(e.leases) == 0:
		return Unleased
	case !e.leases[own]:
		return ByOthers
	case len(e.leases) == 1:
		return ByAsker
	}
	return ByAskerAndOthers
}

// Show notes that a job may have seen a leased generation: its path was handed out, or
// someone has read it. Until then it can still follow a source that is being written.
func (t *Table) Show(id ID) {
	if e := t.entries[id]; e != nil {
		e.shown = len(e.leases) > 0
	}
}

// Protected reports whether what has been staged of a generation must stay as it is.
func (t *Table) Protected(id ID) bool { return t.entries[id] != nil && t.entries[id].shown }

// SetPin pins a name, or unpins it. A pin stays with the name through a Switch.
func (t *Table) SetPin(name Name, pinned bool) {
	if pinned {
		t.pins[name] = true
	} else {
		delete(t.pins, name)
	}
}

// Pinned reports whether a pin holds a generation.
func (t *Table) Pinned(id ID) bool {
	e := t.entries[id]
	if e == nil || e.State != Current {
		return false
	}
	return t.pins[e.Name] || t.pins[Name{Dataset: e.Name.Dataset}] && t.StandsForDataset(id)
}

// Rules returns which rule keeps each name. The caller may not change the map.
func (t *Table) Rules() map[Name]string { return t.rules }

// SetRules replaces that map.
func (t *Table) SetRules(rules map[Name]string) { t.rules = rules }

// Rule returns the rule that keeps a generation, or "".
func (t *Table) Rule(id ID) string {
	e := t.entries[id]
	if e == nil || e.State != Current {
		return ""
	}
	if rule := t.rules[Name{Dataset: e.Name.Dataset}]; rule != "" && t.StandsForDataset(id) {
		return rule
	}
	return t.rules[e.Name]
}

// StandsForDataset reports whether a pin or rule without a version covers a generation of
// unversioned data: it is the newest that is frozen, or a newer one that is not yet.
func (t *Table) StandsForDataset(id ID) bool {
	e := t.entries[id]
	if e == nil || !e.Unversioned {
		return false
	}
	return !slices.ContainsFunc(t.datasets[e.Name.Dataset], func(other *entry) bool {
		return other.State == Current && other.Frozen && compareGenerationNames(other.Name.Version, e.Name.Version) > 0
	})
}

// compareGenerationNames puts g9 before g10. It goes by names, since an evicted generation's can be given again.
func compareGenerationNames(a, b string) int {
	return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b))
}
