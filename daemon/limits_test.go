package daemon

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stagefs/cache"
	"stagefs/internal/api"
	"stagefs/internal/catalog"
	"stagefs/internal/fault"
)

func TestCrowdsLeaveRoomForOthers(t *testing.T) {
	a := &admission{shared: maxSharedConnections, accounts: map[uint32]*account{}}
	var open []ticket
	// fill connects until a connection is dropped.
	fill := func(uid uint32, operator bool) (mayWait, served int) {
		for {
			ticket, keep := a.admit(uid, operator)
			if !keep {
				return mayWait, served
			}
			open = append(open, ticket)
			if ticket.waitRefusal == nil {
				mayWait++
			}
			if ticket.refusal == nil {
				served++
			} else if !errors.Is(ticket.refusal, api.ErrBusy) {
				t.Fatalf("the refusal %v does not invite another try", ticket.refusal)
			}
		}
	}
	if mayWait, served := fill(1, false); mayWait != 896 || served != 1024 {
		t.Errorf("the first user had %d waiting and %d served", mayWait, served)
	}
	for uid := uint32(2); uid < 150; uid++ {
		if _, served := fill(uid, false); served < assuredConnections {
			t.Fatalf("user %d had %d served", uid, served)
		}
	}
	for uid := uint32(150); uid < 1000; uid++ {
		fill(uid, false)
	}
	if len(open) > 2*maxSharedConnections {
		t.Errorf("users have %d connections", len(open))
	}
	if _, served := fill(0, true); served != maxConnectionsPerUser {
		t.Errorf("root had %d served", served)
	}
	for _, ticket := range open {
		ticket.release()
	}
	if a.ofUsers != 0 || len(a.accounts) != 0 {
		t.Errorf("%d connections and %d accounts are left", a.ofUsers, len(a.accounts))
	}
}

func TestLargeRequestsTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ticket, _ := newAdmission().admit(1, false)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		held := 0
		for ; held < 100; held++ {
			if _, err := ticket.reserve(ctx, -1); err != nil {
				break
			}
		}
		if _, err := ticket.reserve(t.Context(), 100); held != 16 || err != nil {
			t.Errorf("%d requests of unknown length were held, and then a small one got %v", held, err)
		}
	})
}

func TestProgressIsThinnedForACrowd(t *testing.T) {
	for streams, want := range map[int64]int{1: 50, 40: 50, 1001: 2} {
		synctest.Test(t, func(t *testing.T) {
			var sent []api.Status
			p := progressStream{streams: new(atomic.Int64), send: func(v []api.Status) { sent = append(sent, v...) }}
			p.streams.Store(streams)
			for i := range int64(50) {
				p.report([]api.Status{{LocalFiles: i, Leases: make([]api.Lease, 3)}})
				time.Sleep(200 * time.Millisecond)
			}
			if len(sent) != want || sent[0].LocalFiles != 0 || sent[0].Leases != nil {
				t.Errorf("one of %d streams had %d events, want %d; the first is %+v", streams, len(sent), want, sent[0])
			}
			p.flush()
			if last := sent[len(sent)-1]; last.LocalFiles != 49 || len(last.Leases) != 3 {
				t.Errorf("the event before an error is %+v", last)
			}
		})
	}
}

func TestSamplesAreReusedAndRationed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		measured := 0
		s := newSampler(func(_ context.Context, readers int, _ int64) (cache.Speed, error) {
			measured++
			return cache.Speed{ReadsPerSecond: float64(readers)}, nil
		})
		ask := func(readers int) error {
			got, err := s.sample(t.Context(), catalog.Caller{}, api.SampleRequest{Concurrency: readers})
			if err == nil && got.OpensPerSecond != float64(readers) {
				t.Errorf("%d readers got the measurement of %v", readers, got.OpensPerSecond)
			}
			return err
		}
		for i := range 100 {
			if err := ask(i % sampleBurst); err != nil {
				t.Fatal(err)
			}
		}
		if err := ask(99); fault.Of(err) != fault.NoSpace || measured != sampleBurst {
			t.Errorf("after %d measurements, another kind got %v", measured, err)
		}
		time.Sleep(sampleReuse)
		if err := errors.Join(ask(99), ask(0)); err != nil || measured != sampleBurst+2 {
			t.Errorf("later there were %d measurements, and %v", measured, err)
		}
	})
}

func TestHealthChecksAreSpacedAndFresh(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var health diskHealth
		var failure error
		probes := 0
		probe := func() error { probes++; return failure }
		began := time.Now()
		for range 9 {
			if err := health.check(probe, 0); err != nil {
				t.Fatal(err)
			}
		}
		if took := time.Since(began); probes != 9 || took != 8*healthGap {
			t.Errorf("%d probes in %v", probes, took)
		}
		failure = errors.New("broken")
		if err := health.check(probe, 0); !errors.Is(err, failure) {
			t.Errorf("right after a failure: %v", err)
		}
	})
}
