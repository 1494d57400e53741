package lifecycle

import (
	"cmp"
	"errors"
	"maps"
	"slices"
)

// ID is a generation's number.
type ID = uint32

// Name is a path in the mount. Each generation of unversioned data has a Version
// of its own, such as g12. In a pin or a rule, an empty Version stands for the newest of those.
type Name struct{ Dataset, Version string }

// State says whether a generation's name leads to it.
type State int

// The states of a generation.
const (
	// Candidate may get its name later, as a refresh does once it is staged.
	Candidate State = iota
	// Current is what its name means.
	Current
	// Dormant was left in the cache directory by another mount. It is kept, and not served.
	Dormant
	// Retired has lost its name for good, and lives on only for the files that are open in it.
	Retired
)

// Generation is what the table is told of a generation.
type Generation struct {
	ID          ID
	Name        Name
	Sequence    uint64 // orders generations by age, which IDs do only until they wrap
	Unversioned bool
	Frozen      bool
	State       State
}

type entry struct {
	Generation
	work    int
	mounted bool
	leases  map[LeaseKey]bool
	// shown says that a job may have seen the content under one of the leases.
	shown bool
}

// Table is a node's generations.
type Table struct {
	entries  map[ID]*entry
	datasets map[string][]*entry // oldest first
	current  map[Name]*entry
	// orphans are the leases on names whose generation was lost. The next one takes them over.
	orphans map[Name]map[LeaseKey]bool
	pins    map[Name]bool
	rules   map[Name]string
}

// NewTable returns an empty table.
func NewTable() *Table {
	return &Table{
		entries: map[ID]*entry{}, datasets: map[string][]*entry{}, current: map[Name]*entry{},
		orphans: map[Name]map[LeaseKey]bool{}, pins: map[Name]bool{}, rules: map[Name]string{},
	}
}

// ErrOvertaken means that another request changed what a name means since it was observed. Observe again.
var ErrOvertaken = errors.New("another request has changed the version meanwhile")

// Add enters a generation. One that claims to be Current enters as a Candidate, and needs Bind.
func (t *Table) Add(g Generation) {
	if g.State == Current {
		g.State = Candidate
	}
	e := &entry{Generation: g, leases: map[LeaseKey]bool{}}
	t.entries[g.ID] = e
	siblings := append(t.datasets[g.Name.Dataset], e)
	slices.SortFunc(siblings, func(a, b *entry) int { return cmp.Compare(a.Sequence, b.Sequence) })
	t.datasets[g.Name.Dataset] = siblings
}

// Remove forgets a retired generation, and reports false while it is in another state or work holds it.
func (t *Table) Remove(id ID) bool {
	e := t.entries[id]
	if e == nil || e.State != Retired || e.work > 0 {
		return false
	}
	delete(t.entries, id)
	dataset := e.Name.Dataset
	t.datasets[dataset] = slices.DeleteFunc(t.datasets[dataset], func(other *entry) bool { return other == e })
	if len(t.datasets[dataset]) == 0 {
		delete(t.datasets, dataset)
	}
	return true
}

// SetFrozen notes that a generation is complete.
func (t *Table) SetFrozen(id ID) {
	if e := t.entries[id]; e != nil {
		e.Frozen = true
	}
}

// State returns a generation's state. One that has been removed is Retired.
func (t *Table) State(id ID) State {
	if e := t.entries[id]; e != nil {
		return e.State
	}
	return Retired
}

// Current returns the generation that a name means.
func (t *Table) Current(name Name) (ID, bool) {
	if e := t.current[name]; e != nil {
		return e.ID, true
	}
	return 0, false
}

// Of returns a dataset's generations in every state, oldest first.
func (t *Table) Of(dataset string) []ID {
	ids := make([]ID, len(t.datasets[dataset]))
	for i, e := range t.datasets[dataset] {
		ids[i] = e.ID
	}
	return ids
}

// Bind gives a generation its name, which must be free.
func (t *Table) Bind(id ID) error {
	e := t.entries[id]
	switch {
	case e == nil || e.State == Retired:
		return ErrOvertaken
	case e.State == Current:
		return nil
	case t.current[e.Name] != nil:
		return ErrOvertaken
	}
	e.State = Current
	t.current[e.Name] = e
	maps.Copy(e.leases, t.orphans[e.Name])
	delete(t.orphans, e.Name)
	return nil
}

// CanSwitch returns the error that Switch would.
func (t *Table) CanSwitch(id ID, mover LeaseKey) error {
	next := t.entries[id]
	if next == nil || next.State == Retired {
		return ErrOvertaken
	}
	old := t.current[next.Name]
	switch {
	case old == nil || old == next:
		return nil
	case old.Sequence > next.Sequence:
		return ErrOvertaken
	case old.mounted:
		return &HeldError{ID: old.ID, By: ByMount}
	}
	for _, key := range sorted(old.leases) {
		if key != mover {
			return &HeldError{ID: old.ID, By: ByLease, Lease: key}
		}
	}
	return nil
}

// Switch gives a generation its name, and returns those that it retired: the one
// that had the name, and older candidates for it. Any lease refuses that except
// mover, whose own holder asked for the change, and which moves to the new generation.
func (t *Table) Switch(id ID, mover LeaseKey) (retired []ID, err error) {
	if err := t.CanSwitch(id, mover); err != nil {
		return nil, err
	}
	next := t.entries[id]
	for _, e := range t.datasets[next.Name.Dataset] {
		superseded := e.Name == next.Name && e.Sequence < next.Sequence
		if superseded && (e.State == Current || e.State == Candidate) {
			t.retire(e)
			retired = append(retired, e.ID)
		}
	}
	return retired, t.Bind(id)
}

// Cause is why a generation is to be retired. It decides which holds refuse that.
type Cause int

// The causes, from the weakest to the strongest.
const (
	// Unused gives way to every hold, and to a rule.
	Unused Cause = iota
	// Evicted gives way to every hold.
	Evicted
	// Replaced is for an unfinished generation whose source is another directory by now.
	// It gives way only where a job may have seen the content.
	Replaced
	// Lost is for a generation that can no longer be read. Nothing refuses it.
	Lost
)

// CanRetire returns the error that Retire would: nil or a HeldError.
func (t *Table) CanRetire(cause Cause, ids ...ID) error {
	for _, id := range ids {
		e := t.entries[id]
		if e == nil || cause == Lost {
			continue
		}
		if held := t.obstacle(e, cause); held != nil {
			return held
		}
	}
	return nil
}

func (t *Table) obstacle(e *entry, cause Cause) *HeldError {
	leased := len(e.leases) > 0
	switch {
	case e.mounted:
		return &HeldError{ID: e.ID, By: ByMount}
	case cause != Replaced && t.Pinned(e.ID):
		return &HeldError{ID: e.ID, By: ByPin}
	case leased && (cause != Replaced || e.shown):
		return &HeldError{ID: e.ID, By: ByLease, Lease: sorted(e.leases)[0]}
	case cause != Replaced && e.work > 0:
		return &HeldError{ID: e.ID, By: ByWork}
	case cause == Unused && t.Rule(e.ID) != "":
		return &HeldError{ID: e.ID, By: ByRule}
	}
	return nil
}

// Retire takes their names from all of the generations, or from none.
func (t *Table) Retire(cause Cause, ids ...ID) error {
	if err := t.CanRetire(cause, ids...); err != nil {
		return err
	}
	for _, id := range ids {
		if e := t.entries[id]; e != nil {
			t.retire(e)
		}
	}
	return nil
}

func (t *Table) retire(e *entry) {
	if e.State == Current {
		delete(t.current, e.Name)
	}
	for key := range e.leases {
		t.orphan(e.Name, key)
	}
	clear(e.leases)
	e.State, e.shown, e.mounted = Retired, false, false
}
