package daemon

import (
	"slices"
	"sync/atomic"
	"time"

	"stagefs/internal/api"
)

// progressGap is the mean time between two progress events, of all streams together.
const progressGap = 5 * time.Millisecond

// progressStream thins out one request's progress, so that a thousand waiting jobs cost about as much as forty.
type progressStream struct {
	streams *atomic.Int64 // how many there are
	send    func([]api.Status)

	sentAt time.Time
	latest []api.Status
}

// report sends the first event at once, since it says that the paths work. It leaves out
// the leases: each waiting job has one, so the events would grow with the square of the jobs.
func (p *progressStream) report(versions []api.Status) {
	p.latest = versions
	others := p.streams.Load() - 1
	if time.Since(p.sentAt) < time.Duration(others)*progressGap {
		return
	}
	p.sentAt = time.Now()
	brief := slices.Clone(versions)
	for i := range brief {
		brief[i].Leases = nil
	}
	p.send(brief)
}

// flush sends the latest progress in full. With an error, that is all the client learns about its versions.
func (p *progressStream) flush() {
	if len(p.latest) > 0 {
		p.send(p.latest)
	}
}
