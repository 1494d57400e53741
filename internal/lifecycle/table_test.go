package lifecycle

import (
	"errors"
	"slices"
	"testing"
)

var (
	v1         = Name{"set", "v1"}
	job, other = LeaseKey{1, "job"}, LeaseKey{2, "job"}
)

// withRefresh returns a table in which v1 means generation 1, and 2 and 3 are candidates for it.
func withRefresh(t *testing.T) *Table {
	table := NewTable()
	for id := ID(1); id <= 3; id++ {
		table.Add(Generation{ID: id, Name: v1, Sequence: uint64(id)})
	}
	must(t, table.Bind(1))
	return table
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestEachChangeChecksEachHold(t *testing.T) {
	lease := func(table *Table) { must(t, table.Lease(1, job)) }
	for name, c := range map[string]struct {
		hold     func(*Table)
		refuses  []Cause
		switches bool
	}{
		"nothing":     {func(*Table) {}, nil, true},
		"rule":        {func(table *Table) { table.SetRules(map[Name]string{v1: "rule"}) }, []Cause{Unused}, true},
		"work":        {func(table *Table) { table.BeginWork(1) }, []Cause{Unused, Evicted}, true},
		"pin":         {func(table *Table) { table.SetPin(v1, true) }, []Cause{Unused, Evicted}, true},
		"lease":       {lease, []Cause{Unused, Evicted}, false},
		"shown lease": {func(table *Table) { lease(table); table.Show(1) }, []Cause{Unused, Evicted, Replaced}, false},
		"mount":       {func(table *Table) { table.Mount(1) }, []Cause{Unused, Evicted, Replaced}, false},
	} {
		for cause := Unused; cause <= Lost; cause++ {
			table := withRefresh(t)
			c.hold(table)
			err := table.Retire(cause, 2, 1)
			refused := slices.Contains(c.refuses, cause)
			if (err != nil) != refused || (table.State(1) != Retired) != refused || (table.State(2) != Retired) != refused {
				t.Errorf("%s, cause %d: %v, and the states are %d and %d", name, cause, err, table.State(1), table.State(2))
			}
		}
		table := withRefresh(t)
		c.hold(table)
		_, err := table.Switch(2, other)
		if now, _ := table.Current(v1); (err == nil) != c.switches || (now == 2) != c.switches {
			t.Errorf("%s: a switch gives %v, and leaves the name with %d", name, err, now)
		}
	}
}

func TestSwitchMovesItsOwnLeaseAndRetiresOlderCandidates(t *testing.T) {
	table := withRefresh(t)
	must(t, table.Lease(1, job))
	table.SetPin(v1, true)
	retired, err := table.Switch(3, job)
	if err != nil || !slices.Equal(retired, []ID{1, 2}) {
		t.Fatalf("retired %v: %v", retired, err)
	}
	if table.IsLeased(1) || table.Leased(3, job) != ByAsker || table.Pinned(1) || !table.Pinned(3) {
		t.Error("the lease and the pin have not moved")
	}
	_, err = table.Switch(2, job)
	for _, err := range []error{err, table.Bind(1), table.Lease(1, other)} {
		if !errors.Is(err, ErrOvertaken) {
			t.Errorf("a retired generation came back: %v", err)
		}
	}
}

func TestProtectionLastsFromShowToTheLastRelease(t *testing.T) {
	table := withRefresh(t)
	var got []bool
	for _, step := range []func(){
		func() { table.Show(1) },
		func() { must(t, table.Lease(1, job)) },
		func() { table.Show(1) },
		func() { must(t, table.Lease(1, other)) },
		func() { table.Release(v1, job) },
		func() { table.Release(v1, other) },
		func() { table.RestoreLease(v1, job) },
	} {
		step()
		got = append(got, table.Protected(1))
	}
	if want := []bool{false, false, true, true, true, false, true}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestLeasesOfALostGenerationGoToTheNext(t *testing.T) {
	table := withRefresh(t)
	must(t, errors.Join(table.Lease(1, job), table.Lease(1, other), table.Retire(Lost, 1)))
	table.Release(v1, other)
	must(t, table.Bind(2))
	if got := table.Leases(2); !slices.Equal(got, []LeaseKey{job}) {
		t.Errorf("the next generation has the leases %v", got)
	}
}

func TestOnlyARetiredGenerationWithoutWorkIsRemoved(t *testing.T) {
	table := withRefresh(t)
	table.BeginWork(1)
	current := table.Remove(1)
	must(t, table.Retire(Lost, 1))
	busy := table.Remove(1)
	table.EndWork(1)
	if current || busy || !table.Remove(1) || table.BeginWork(1) || !slices.Equal(table.Of("set"), []ID{2, 3}) {
		t.Errorf("removed while current: %t, while busy: %t; left: %v", current, busy, table.Of("set"))
	}
}

func TestAPinOfUnversionedDataCoversTheNewestFrozenAndWhatFollows(t *testing.T) {
	table := NewTable()
	for i, version := range []string{"g9", "g10", "g11"} {
		table.Add(Generation{ID: ID(i), Name: Name{"notes", version}, Sequence: uint64(i), Unversioned: true, Frozen: i < 2})
		must(t, table.Bind(ID(i)))
	}
	table.SetPin(Name{Dataset: "notes"}, true)
	before := [3]bool{table.Pinned(0), table.Pinned(1), table.Pinned(2)}
	table.SetFrozen(2)
	if before != [3]bool{false, true, true} || table.Pinned(1) || !table.Pinned(2) {
		t.Errorf("pinned at first: %v; g10 after g11 is frozen: %t", before, table.Pinned(1))
	}
}
