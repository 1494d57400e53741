package pool

import (
	"context"
	"fmt"
	"log/slog"
	"testing"

	"github.com/hashicorp/memberlist"
)

func TestASeedMayBeAName(t *testing.T) {
	keys := []Key{newKey()}
	seed := startPool(t, Settings{Keys: keys}, &fakeLocal{})
	named := fmt.Sprint("localhost:", seed.opt.Address.Port())
	other := startPool(t, Settings{Keys: keys, Seeds: []string{named}}, &fakeLocal{})
	waitUntil(t, "they have met", func() bool { return len(seed.Members()) == 2 && len(other.Members()) == 2 })
}

// A newcomer that becomes a version's keeper, and stages it, would otherwise hear of no holder in time.
func TestAChangeOfMembersWakesTheAnnouncer(t *testing.T) {
	const other = "127.0.0.1:1"
	for name, change := range map[string]func(*members){
		"added":   func(m *members) { m.update(&memberlist.Node{Name: other}, true) },
		"lost":    func(m *members) { m.update(&memberlist.Node{Name: other}, false) },
		"avoided": func(m *members) { m.avoid(other, avoidFor, errSilent) },
	} {
		p, err := New(Options{Log: slog.New(slog.DiscardHandler), Settings: Settings{Keys: []Key{newKey()}}})
		if err != nil {
			t.Fatal(err)
		}
		change(p.members)
		if len(p.wake) == 0 {
			t.Errorf("the announcer sleeps on after a member was %s", name)
		}
		p.Close()
	}
}

func TestSendingYieldsToLocalReadersUnlessAReaderWaits(t *testing.T) {
	yielding, readersAreDone := make(chan struct{}), make(chan struct{})
	holder, asker := startPair(t, &fakeLocal{}, func(p *Pool) {
		p.opt.Yield = func(ctx context.Context) error {
			close(yielding)
			select {
			case <-readersAreDone:
			case <-ctx.Done():
			}
			return ctx.Err()
		}
	})
	prefetched := make(chan int, 1)
	go func() { prefetched <- fetchCount(t.Context(), asker, holder, spanOf(1, 100)) }()
	select {
	case <-yielding:
	case <-prefetched:
		t.Fatal("a prefetch was answered while local readers needed the CPUs")
	}
	miss := spanOf(1, 100)
	miss.Urgent = true
	if fetchCount(t.Context(), asker, holder, miss) != 1 || len(prefetched) > 0 {
		t.Error("a reader's miss did not overtake the prefetch")
	}
	close(readersAreDone)
	if <-prefetched != 1 {
		t.Error("the prefetch was not answered afterwards")
	}
}
