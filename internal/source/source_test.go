package source

import (
	"context"
	"encoding/binary"
	"slices"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/manifest"
)

func TestNaturalOrder(t *testing.T) {
	want := []string{"2024-01-09", "2024-01-10", "v1", "v1.2", "v1.10", "v02", "v2", "v9", "v10", "v10a", "v99999999999999999999999"}
	got := slices.Clone(want)
	slices.Reverse(got)
	slices.SortFunc(got, CompareVersions)
	if !slices.Equal(got, want) {
		t.Fatalf("got %v", got)
	}
}

func TestTemplateMatch(t *testing.T) {
	for _, c := range []struct {
		template, rel string
		want          Name
		rest          string
		ok            bool
	}{
		{"/n/{dataset}/{version}", "a/v1/x/y", Name{"a", "v1"}, "x/y", true},
		{"/n/{dataset}/{version}", "a/v1.tar.gz", Name{"a", "v1"}, "", true},
		{"/n/{dataset}/{version}", "a\xff\n/v\xfe", Name{"a\xff\n", "v\xfe"}, "", true},
		{"/n/{dataset}/{version}", "a", Name{Dataset: "a"}, "", true},
		{"/n/.snapshot/daily.{version}/{dataset}", "daily.5/a", Name{"a", "5"}, "", true},
		{"/n/.snapshot/daily.{version}/{dataset}", "dailyx5/a", Name{}, "", false},
		{"/n/{dataset}/data/{version}", "a/other/v1", Name{}, "", false},
	} {
		got, rest, ok := parseTemplate(c.template, Template).match(c.rel)
		if ok != c.ok || ok && (got != c.want || rest != c.rest) {
			t.Errorf("%q in %s is %q, %q, %v", c.rel, c.template, got, rest, ok)
		}
	}
}

func TestNFS4ACLsThatModesExpress(t *testing.T) {
	type ace struct {
		deny, mask uint32
		who        string
	}
	for name, c := range map[string]struct {
		mode uint32
		aces []ace
		want bool
	}{
		"as the mode":         {0o640, []ace{{0, 1, "OWNER@"}, {0, 1, "GROUP@"}, {0, 0, "EVERYONE@"}}, true},
		"by everyone":         {0o644, []ace{{0, 1, "EVERYONE@"}}, true},
		"a named user":        {0o644, []ace{{1, 1, "1001"}, {0, 1, "EVERYONE@"}}, false},
		"a denial":            {0o644, []ace{{1, 1, "GROUP@"}, {0, 1, "EVERYONE@"}}, false},
		"wider than the mode": {0o600, []ace{{0, 1, "EVERYONE@"}}, false},
	} {
		acl := binary.BigEndian.AppendUint32(nil, uint32(len(c.aces)))
		for _, e := range c.aces {
			for _, field := range []uint32{e.deny, 0, e.mask, uint32(len(e.who))} {
				acl = binary.BigEndian.AppendUint32(acl, field)
			}
			acl = append(append(acl, e.who...), make([]byte, -len(e.who)&3)...)
		}
		attr := &manifest.Attr{Mode: syscall.S_IFREG | c.mode}
		if modeSaysAll(acl, attr) != c.want || modeSaysAll(acl[:len(acl)-1], attr) {
			t.Errorf("%s: want %v, and false when cut short", name, c.want)
		}
	}
}

func TestSlotsServeByPriorityThenInTurn(t *testing.T) {
	s, order := newSlots(1), make(chan int)
	if err := s.acquire(t.Context(), Job, nil); err != nil {
		t.Fatal(err)
	}
	quitter, quit := context.WithCancel(t.Context())
	for i, p := range []Priority{Background, Job, Job, Demand, Job} {
		ctx := t.Context()
		if i == 2 {
			ctx = quitter
		}
		go func() {
			if err := s.acquire(ctx, p, nil); err == nil {
				defer s.release(nil)
			}
			order <- i
		}()
		for queued := 0; queued <= i; time.Sleep(time.Millisecond) {
			s.mu.Lock()
			queued = len(slices.Concat(s.waiting[:]...))
			s.mu.Unlock()
		}
	}
	quit()
	got := []int{<-order}
	for s.release(nil); len(got) < 5; {
		got = append(got, <-order)
	}
	if want := []int{2, 3, 1, 4, 0}; !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestAShareThatHoldsEverySlotStopsNoOther(t *testing.T) {
	s, stuck, healthy := newSlots(minDepth), new(Share), new(Share)
	brief, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	held := func(share *Share) int {
		for s.acquire(brief, Job, share) == nil {
		}
		return share.held
	}
	for range minDepth {
		if err := s.acquire(t.Context(), Job, stuck); err != nil {
			t.Fatal(err)
		}
	}
	if err := s.acquire(t.Context(), Job, healthy); err != nil || held(healthy) != 1 || held(stuck) != minDepth {
		t.Fatalf("the shares hold %d and %d: %v", stuck.held, healthy.held, err)
	}
}
