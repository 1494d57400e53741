package daemon

import (
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"
)

const (
	// healthAge is how old a check of the disk may be for status and metrics. /healthz makes a new one.
	healthAge   = 5 * time.Second
	healthLimit = 3 * time.Second
	// healthGap is the least time between two checks. Each syncs the disk, and anyone can ask for one.
	healthGap = 250 * time.Millisecond
	// scrapeRest is how many times its own duration a scrape delays the next, so that scrapes take a fraction of one CPU.
	scrapeRest  = 3
	longestRest = time.Second
)

// diskHealth checks the cache disk, with at most one check stuck on it.
type diskHealth struct {
	mu      sync.Mutex
	running chan struct{}
	err     error
	at      time.Time
}

func (h *diskHealth) check(probe func() error, age time.Duration) error {
	h.mu.Lock()
	if h.running == nil && time.Since(h.at) >= age {
		done := make(chan struct{})
		delay := max(time.Until(h.at.Add(healthGap)), 0)
		h.running, h.at = done, time.Now().Add(delay)
		go func() {
			time.Sleep(delay)
			err := probe()
			h.mu.Lock()
			defer h.mu.Unlock()
			h.err, h.running = err, nil
			close(done)
		}()
	}
	running, deadline := h.running, h.at.Add(healthLimit)
	h.mu.Unlock()
	// A busy disk is slow to sync, and holds up only a caller who asked for a new check.
	wait := time.Until(deadline)
	if age > 0 {
		wait = min(wait, 5*time.Millisecond)
	}
	if running != nil {
		select {
		case <-running:
		case <-time.After(wait):
			if !time.Now().Before(deadline) {
				return errors.New("the cache disk does not answer")
			}
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.err != nil {
		return fmt.Errorf("the cache disk has failed: %w", h.err)
	}
	return nil
}

// paced gathers for one scrape at a time, with a rest after each.
func paced(metrics prometheus.Gatherer) prometheus.GathererFunc {
	turn := make(chan struct{}, 1)
	return func() ([]*dto.MetricFamily, error) {
		turn <- struct{}{}
		began := time.Now()
		defer func() { time.AfterFunc(min(scrapeRest*time.Since(began), longestRest), func() { <-turn }) }()
		return metrics.Gather()
	}
}

func (d *daemon) webRoutes() *http.ServeMux {
	answer := func(check func() error) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			if err := check(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
			} else {
				_, _ = fmt.Fprintln(w, "ok")
			}
		}
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(paced(d.metrics.registry), promhttp.HandlerOpts{MaxRequestsInFlight: 8}))
	mux.Handle("GET /healthz", answer(func() error { return d.health.check(d.store.Check, 0) }))
	mux.Handle("GET /readyz", answer(func() error {
		if !d.server.Serving() {
			return errors.New("the mount is not being served")
		}
		return nil
	}))
	return mux
}
