package source

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// busyShare is the part of a busy node's CPUs that the daemon may use before prefetch pauses.
	busyShare = 16
	yieldTick = 25 * time.Millisecond
	// longestPause lets prefetch go on even while serving alone takes more than that share.
	longestPause = 8 * yieldTick
	// vainPause is how long prefetch runs after a pause that nobody used.
	vainPause = 4 * yieldTick
)

// yielder pauses prefetch while readers want the CPUs that it takes. A lower
// priority for its threads would not do: they share locks with those that serve.
type yielder struct {
	readers atomic.Bool
	measure func() cpuTimes
	waits   waits

	mu          sync.Mutex
	began, last cpuTimes // of this round of work and pause, and of this tick
	next        time.Time
	pausedAt    time.Time // zero while prefetch runs
}

// SetReaders says whether a ready version is in use, so that prefetch should leave it the CPUs.
func (s *Set) SetReaders(some bool) { s.yielder.readers.Store(some) }

// Stall says that a reader waits for the source until end is called. Its
// prefetch does not pause meanwhile, since that may be what the reader waits for.
func (s *Source) Stall() (end func()) {
	s.stalled.Add(1)
	return func() { s.stalled.Add(-1) }
}

// Stalled returns the number of readers who wait for the source.
func (s *Source) Stalled() int64 { return s.stalled.Load() }

// Yield waits while prefetch would, for other work that can wait.
func (s *Set) Yield(ctx context.Context) error { return s.yielder.wait(ctx, new(atomic.Int64)) }

func (s *Source) yield(ctx context.Context) error { return s.set.yielder.wait(ctx, &s.stalled) }

func (y *yielder) wait(ctx context.Context, stalled *atomic.Int64) error {
	for y.readers.Load() && stalled.Load() == 0 && y.paused() {
		y.waits.begin(time.Now())
		select {
		case <-time.After(yieldTick):
		case <-ctx.Done():
		}
		y.waits.end(time.Now())
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return nil
}

func (y *yielder) paused() bool {
	y.mu.Lock()
	defer y.mu.Unlock()
	if time.Now().Before(y.next) {
		return !y.pausedAt.IsZero()
	}
	now := y.measure()
	share := func(since cpuTimes) time.Duration { return now.at.Sub(since.at) * time.Duration(now.cpus) / busyShare }
	busy := now.cpus > 0 && now.at.Sub(y.last.at) <= longestPause && now.idle-y.last.idle < share(y.last)
	wasPaused := !y.pausedAt.IsZero()
	y.last, y.next = now, now.at.Add(yieldTick)
	if busy && now.own-y.began.own > share(y.began) && (!wasPaused || now.at.Sub(y.pausedAt) < longestPause) {
		if !wasPaused {
			y.pausedAt = now.at
		}
		return true
	}
	y.began, y.pausedAt = now, (time.Time{})
	if wasPaused && !busy {
		y.next = now.at.Add(vainPause)
	}
	return false
}
