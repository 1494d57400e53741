package lease

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"testing"
	"time"

	"stagefs/internal/spread"
	"stagefs/internal/text"
)

var taken = time.Unix(1_000_000, 0)

func TestLasts(t *testing.T) {
	dead, living := Process{1, "a"}, Process{2, "b"}
	signs := Signs{
		Alive:   func(p Process) bool { return p == living },
		Running: func(job string) (step, claimed bool) { return job == "step", job != "ended" },
	}
	const early, lapsed, overdue = time.Minute, 2 * time.Hour, 48 * time.Hour
	for name, c := range map[string]struct {
		lease Lease
		age   time.Duration
		want  bool
	}{
		"within its time":             {Lease{}, early, true},
		"after it":                    {Lease{}, lapsed, false},
		"its process lives":           {Lease{Process: living}, lapsed, true},
		"also beyond the limit":       {Lease{Process: living}, overdue, true},
		"its process has gone":        {Lease{Process: dead, Job: "step"}, early, false},
		"its command outlives run":    {Lease{Process: dead, Attached: []Process{living}}, lapsed, true},
		"its job has ended":           {Lease{Job: "ended"}, lapsed, false},
		"a process claims the job":    {Lease{Job: "claimed"}, lapsed, true},
		"a component has a step":      {Lease{Job: "ended", Components: []string{"ended", "step"}}, overdue, true},
		"all components have ended":   {Lease{Job: "ended", Components: []string{"ended"}}, lapsed, false},
		"a claim is no step":          {Lease{Job: "claimed"}, overdue, false},
		"a step outlasts the limit":   {Lease{Job: "step"}, overdue, true},
		"and so does a command in it": {Lease{Process: living, Job: "step"}, overdue, true},
	} {
		c.lease.Taken, c.lease.Expires = taken, taken.Add(time.Hour)
		if got := c.lease.Lasts(taken.Add(c.age), 24*time.Hour, signs); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestARefusalCoversOnlyTheFilesThatDidNotFit(t *testing.T) {
	book, terms := NewBook(nil), &Lease{UID: 1, ID: "job"}
	hold, split := Hold{Dataset: "set", Version: "v1", Generation: 1}, Scope{Include: []text.Raw{"val"}}
	refusedAfter := func(s Scope) (refused []bool) {
		hold.Scopes = []Scope{s}
		book.Take(terms, hold, taken)
		book.SetRefused(terms.Key(), hold.Name(), Scope{}, true)
		for _, s := range book.Scopes(terms.Key(), hold.Name()) {
			refused = append(refused, s.Refused)
		}
		return refused
	}
	got := slices.Concat(refusedAfter(split), refusedAfter(Scope{}), refusedAfter(Scope{Partial: true}))
	if want := []bool{false, false, true, false, false}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestTheLimitIsForEachUser(t *testing.T) {
	book := NewBook(nil)
	for i := range MaxPerUser {
		book.Take(&Lease{UID: 1, ID: text.Raw(fmt.Sprint(i))}, Hold{}, taken)
	}
	if book.CanTake(Key{UID: 1, ID: "new"}) == nil || errors.Join(book.CanTake(Key{UID: 1, ID: "0"}), book.CanTake(Key{UID: 2, ID: "new"})) != nil {
		t.Error("want only the first user's new lease refused")
	}
	book.End(Key{UID: 1, ID: "0"})
	if err := book.CanTake(Key{UID: 1, ID: "new"}); err != nil {
		t.Error(err)
	}
}

type memoryNotes map[string][]byte

func (m memoryNotes) Notes(string) ([]string, error)   { return slices.Sorted(maps.Keys(m)), nil }
func (m memoryNotes) Note(name string) ([]byte, error) { return m[name], nil }

func (m memoryNotes) SaveNote(name string, data []byte) error {
	m[name] = data
	return nil
}

func (m memoryNotes) DeleteNote(name string) error {
	delete(m, name)
	return nil
}

func TestLoad(t *testing.T) {
	notes := memoryNotes{
		"lease-old":  []byte(`{"format":1,"uid":7,"id":"job","holds":[{"dataset":"set","version":"v1"}]}`),
		"lease-torn": []byte(`{"format":1,"ui`),
	}
	files, log := Files{Notes: notes}, slog.New(slog.DiscardHandler)
	leases, err := files.Load(log)
	if err != nil || len(leases) != 1 || leases[0].Key() != (Key{UID: 7, ID: "job"}) || !leases[0].Holds[0].Scopes[0].All() {
		t.Fatalf("got %+v, %v", leases, err)
	}
	notes["lease-new"] = []byte(`{"format":2}`)
	if _, err := files.Load(log); !errors.As(err, new(*NewerError)) {
		t.Errorf("a newer format gives %v", err)
	}
}

func holdOf(generation uint32, files Scope) Hold {
	return Hold{Dataset: "set", Version: "v1", Generation: generation, Scopes: []Scope{files}}
}

func shard(i int) Scope { return Scope{Include: []text.Raw{text.Raw(fmt.Sprint(i))}} }

func TestALeaseKeepsEachSplitUpToTheLimit(t *testing.T) {
	book, terms := NewBook(nil), &Lease{ID: "job"}
	for i := range MaxSplits {
		if !book.HasPlaceFor(terms.Key(), holdOf(1, shard(i))) {
			t.Fatalf("split %d is refused", i)
		}
		book.Take(terms, holdOf(1, shard(i)), taken)
	}
	if got := len(book.Get(terms.Key()).Holds[0].Scopes); got != MaxSplits {
		t.Errorf("it has %d scopes", got)
	}
	for name, c := range map[string]struct {
		hold Hold
		want bool
	}{
		"one more":                {holdOf(1, shard(MaxSplits)), false},
		"one more, and a move":    {holdOf(2, shard(MaxSplits)), false},
		"one that it has":         {holdOf(1, shard(0)), true},
		"the whole version":       {holdOf(1, Scope{}), true},
		"a move that covers some": {holdOf(2, Scope{Include: []text.Raw{"0", "1"}}), true},
	} {
		if got := book.HasPlaceFor(terms.Key(), c.hold); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestAMovedHoldForgetsNoFilesAndNoNodes(t *testing.T) {
	nodes := []string{"a", "b"}
	book, terms := NewBook(nil), &Lease{ID: "job"}
	book.Take(terms, holdOf(1, OfShare(spread.Share{Nodes: nodes, Node: "a"})), taken)
	l := book.Get(terms.Key())
	for _, c := range []struct {
		to     Hold
		scopes int
	}{{holdOf(2, shard(0)), 2}, {holdOf(3, Scope{}), 1}} {
		book.Take(terms, c.to, taken)
		if h := l.Holds[0]; h.Generation != c.to.Generation || len(h.Scopes) != c.scopes || !slices.Equal(l.SpreadOver(), nodes) {
			t.Errorf("after a move to %d it is %+v", c.to.Generation, l)
		}
	}
}
