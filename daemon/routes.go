package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"slices"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/catalog"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const (
	maxRequestSize = 1 << 20
	// ioLimit is how long a client may take to send its request, or to take one event.
	ioLimit = 30 * time.Second
)

// streaming serves a route whose work reports progress.
func streaming[Q, R any](d *daemon, kind cost, work func(context.Context, catalog.Caller, Q, func([]api.Status)) (R, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		p, ok := r.Context().Value(peerKey{}).(*peer)
		if !ok {
			return
		}
		control := http.NewResponseController(w)
		send := func(event api.Event[R]) {
			// A client that has gone ends the request through its context.
			_ = control.SetWriteDeadline(time.Now().Add(ioLimit))
			_ = json.NewEncoder(w).Encode(event)
			_ = control.Flush()
		}
		w.Header().Set("Content-Type", "application/x-ndjson")
		progress := progressStream{streams: &d.streams, send: func(versions []api.Status) { send(api.Event[R]{Progress: versions}) }}
		answer := func(result R, err error) {
			err = catalog.Classify(err)
			if err == nil {
				send(api.Event[R]{Result: &result})
			} else if r.Context().Err() == nil {
				if !errors.Is(err, api.ErrBusy) { // a waiting job asks again and again, and has not failed
					d.metrics.failed(err)
				}
				progress.flush()
				send(api.Event[R]{Error: api.ErrorOf(err)})
			}
		}
		// The answer is sent within the request's turn, since it may be most of the memory.
		err := withRequest(p, kind, control, r, func(request Q) {
			d.streams.Add(1)
			defer d.streams.Add(-1)
			answer(work(r.Context(), p.caller, request, progress.report))
		})
		if err != nil {
			var none R
			answer(none, err)
		}
	}
}

// withRequest reads a request and hands it to serve within its user's limits, or returns why not.
func withRequest[Q any](p *peer, kind cost, control *http.ResponseController, r *http.Request, serve func(Q)) error {
	if p.refusal != nil {
		return p.refusal
	}
	if kind == waiting && p.waitRefusal != nil {
		return p.waitRefusal
	}
	release, err := p.reserve(r.Context(), r.ContentLength)
	if err != nil {
		return err
	}
	defer release()
	var request Q
	_ = control.SetReadDeadline(time.Now().Add(ioLimit))
	err = decode(r.Body, &request)
	_ = control.SetReadDeadline(time.Time{})
	if err != nil {
		return err
	}
	endTurn, err := p.takeTurn(r.Context(), kind)
	if err != nil {
		return err
	}
	defer endTurn()
	serve(request)
	return nil
}

func decode[Q any](body io.Reader, request *Q) error {
	data, err := io.ReadAll(io.LimitReader(body, maxRequestSize+1))
	if len(data) > maxRequestSize {
		return fault.Usage.Errorf("the request is larger than %d bytes, the limit", maxRequestSize)
	} else if err == nil && len(data) > 0 {
		err = json.Unmarshal(data, request)
	}
	if err != nil {
		return fault.Usage.Errorf("cannot read the request: %w", err)
	}
	return nil
}

func plain[Q, R any](d *daemon, kind cost, work func(context.Context, catalog.Caller, Q) (R, error)) http.HandlerFunc {
	return streaming(d, kind, func(ctx context.Context, caller catalog.Caller, request Q, _ func([]api.Status)) (R, error) {
		return work(ctx, caller, request)
	})
}

// routeTable has a handler for each of some routes of the control protocol.
type routeTable map[string]http.HandlerFunc

func (d *daemon) routes() http.Handler {
	mux := d.webRoutes()
	for _, table := range []routeTable{d.jobRoutes(), d.viewRoutes(), d.upkeepRoutes(), d.checkpointRoutes()} {
		for route, handler := range table {
			mux.Handle("POST "+route, handler)
		}
	}
	return mux
}

// upkeepRoutes change or check what the node holds.
func (d *daemon) upkeepRoutes() routeTable {
	return routeTable{
		api.RouteEvict:     plain(d, heavy, d.catalog.Evict),
		api.RouteEvictMany: plain(d, heavy, d.catalog.EvictMany),
		api.RouteCancel:    plain(d, heavy, d.catalog.Cancel),
		api.RouteDrain:     plain(d, heavy, d.drain),
		api.RouteUndrain:   plain(d, light, d.catalog.Undrain),
		api.RoutePin:       plain(d, heavy, d.catalog.Pin),
		api.RouteUnpin:     plain(d, heavy, d.catalog.Unpin),
		api.RouteVerify:    plain(d, verifying, d.catalog.Verify),
		api.RouteDiff:      plain(d, comparing, d.catalog.Diff),
		api.RouteRecheck:   plain(d, heavy, d.catalog.Recheck),
		api.RouteLimit:     plain(d, heavy, d.limit),
		api.RoutePublish:   streaming(d, publishing, d.catalog.Publish),
		api.RouteSample:    plain(d, heavy, newSampler(d.store.Sample).sample),
	}
}

func limitsOf(l source.Limits) api.Limits {
	return api.Limits{BytesPerSecond: l.Bytes, RequestsPerSecond: l.Requests}
}

func (d *daemon) info() api.Info {
	cfg, usage := d.cfg(), d.store.Usage()
	info := api.Info{
		Version: d.opt.Version, PID: os.Getpid(), Mount: text.Raw(cfg.Mount), CacheDir: text.Raw(cfg.CacheDir), MetricsAddr: d.web.address(),
		Engine: d.stager.Engine(), Shared: d.shared, Passthrough: d.server.Passthrough(), Resend: d.server.Resend(), Image: cfg.Image,
		CapacityBytes: usage.Capacity, UsedBytes: usage.Used, RoomBytes: d.catalog.Room(),
		Limits: limitsOf(d.sources.Limits()), Sources: []api.SourceInfo{}, Leases: d.catalog.Leases(), Pool: d.poolInfo(),
		MaxAgeSeconds: cfg.MaxAge.Seconds(), Draining: d.catalog.Draining(), ReloadFailure: d.reloadFailure.Load(), Checkpoints: d.checkpointInfo(),
	}
	for _, src := range d.sources.All() {
		s := src.Settings()
		info.Sources = append(info.Sources, api.SourceInfo{
			Name: text.Raw(s.Name), Path: text.Raw(s.Path), Published: text.Raw(s.Published), Up: src.Trouble() == nil, Limits: limitsOf(src.Limits()),
			ServerAccess: s.ServerACL, FullCheck: s.FullCheck,
		})
	}
	for _, warning := range slices.Concat(d.server.Warnings(), d.cfg().Doubts()) {
		info.Warnings = append(info.Warnings, text.Raw(warning))
	}
	if err := d.health.check(d.store.Check, healthAge); err != nil {
		info.Problems = append(info.Problems, text.Raw(err.Error()))
	} else if usage.DiskFull {
		info.Problems = append(info.Problems, "the cache disk is full, so what is not local is read from the source")
	}
	return info
}
