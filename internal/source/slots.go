package source

import (
	"context"
	"slices"
	"sync"
	"time"
)

// Priority orders the requests that wait for a source.
type Priority int

// The priorities, highest first.
const (
	Demand     Priority = iota // a reader or a command waits for this very request
	Job                        // a job waits for the version
	Background                 // a rule, or a version that turned hot
	numPriorities
)

// slots is a semaphore that can be resized, and serves each priority in order of
// arrival. Each run has the same number of waiters, so runs take turns.
type slots struct {
	mu          sync.Mutex
	limit, used int
	waiting     [numPriorities][]chan struct{}
	crowded     bool // someone had to wait since the last resize
}

func newSlots(limit int) *slots { return &slots{limit: limit} }

func (s *slots) acquire(ctx context.Context, p Priority) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	s.mu.Lock()
	if s.used < s.limit {
		s.used++
		s.mu.Unlock()
		return nil
	}
	turn := make(chan struct{})
	s.waiting[p], s.crowded = append(s.waiting[p], turn), true
	s.mu.Unlock()
	select {
	case <-turn:
		return nil
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.Index(s.waiting[p], turn); i >= 0 {
		s.waiting[p] = slices.Delete(s.waiting[p], i, i+1)
	} else {
		s.used--
		s.wake()
	}
	return ctx.Err()
}

func (s *slots) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used--
	s.wake()
}

func (s *slots) wake() {
	for p := range s.waiting {
		for s.used < s.limit && len(s.waiting[p]) > 0 {
			close(s.waiting[p][0])
			s.waiting[p] = s.waiting[p][1:]
			s.used++
		}
	}
}

func (s *slots) size() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.limit
}

// scale multiplies the limit. It grows only if it held someone up.
func (s *slots) scale(factor float64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if factor < 1 || s.crowded {
		s.limit = min(max(int(float64(s.limit)*factor), minDepth), MaxDepth)
	}
	s.crowded = false
	s.wake()
}

const (
	minDepth   = 16
	startDepth = 64
	// MaxDepth is the most prefetch requests that one source has in flight.
	MaxDepth = 512

	depthWindow = 50 * time.Millisecond
	// queueing is how many times its best latency a source may take before depth is cut.
	queueing = 3
)

// depth steers a source's prefetch slots by latency. A distant NAS is as quick
// under many requests as under few, and gets more; one that queues them gets fewer.
type depth struct {
	mu     sync.Mutex
	since  time.Duration
	total  time.Duration
	count  int
	failed bool
	best   float64 // the least mean latency of a window, which is slowly forgotten
}

func (d *depth) record(s *slots, now, latency time.Duration, failed bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.total, d.count, d.failed = d.total+latency, d.count+1, d.failed || failed
	mean := d.total / time.Duration(d.count)
	if now-d.since < max(depthWindow, 4*mean) || d.count < minDepth && !d.failed {
		return
	}
	// The best latency may double in ten seconds, so a NAS that has become distant for good is filled again.
	if d.best *= 1 + min((now-d.since).Seconds(), 10)/14; !d.failed && (d.best == 0 || float64(mean) < d.best) {
		d.best = float64(mean)
	}
	if d.failed {
		s.scale(0.5)
	} else {
		s.scale(min(max(queueing*d.best/float64(mean+1), 0.8), 2))
	}
	d.since, d.total, d.count, d.failed = now, 0, 0, false
}
