package daemon

import (
	"context"
	"log/slog"
	"slices"
	"strconv"

	"stagefs/internal/api"
	"stagefs/internal/catalog"
	"stagefs/internal/config"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

type limited interface {
	Limits() source.Limits
	SetLimits(source.Limits)
}

// limit changes rate limits until the next reload or restart.
func (d *daemon) limit(_ context.Context, caller catalog.Caller, req api.LimitRequest) (api.Info, error) {
	var target limited = d.sources
	if req.Source != "" {
		var names []string
		target = nil
		for _, src := range d.sources.All() {
			s := src.Settings()
			names = append(names, s.Name)
			if s.Name == string(req.Source) || s.Path == string(req.Source) {
				target = src
			}
		}
		if target == nil {
			return api.Info{}, fault.NotFound.Errorf("no source %s; %s", text.Printable(req.Source), text.Hint(string(req.Source), names, "this node has"))
		}
	}
	if req.BytesPerSecond == nil && req.RequestsPerSecond == nil {
		return d.info(), nil
	} else if err := caller.Operator("change a limit"); err != nil {
		return api.Info{}, err
	}
	d.limiting.Lock()
	defer d.limiting.Unlock()
	limits := target.Limits()
	if req.BytesPerSecond != nil {
		limits.Bytes = *req.BytesPerSecond
	}
	if req.RequestsPerSecond != nil {
		limits.Requests = *req.RequestsPerSecond
	}
	if limits.Bytes < 0 || limits.Requests < 0 {
		return api.Info{}, fault.Usage.Errorf("a limit cannot be negative; 0 lifts it")
	}
	before := d.limitsInForce()
	target.SetLimits(limits)
	d.logLimitChanges(before, slog.String("why", "on request"), slog.Uint64("uid", uint64(caller.UID)))
	return d.info(), nil
}

// limitValue is the setting of one limit: the node's, or with a source that source's.
type limitValue struct {
	key, source string
	amount      float64 // exact, whereas shown is rounded
	shown       string
}

func newLimitValue[T ~int | ~int64 | ~float64](key string, amount T, format func(T) string) limitValue {
	if amount == 0 {
		return limitValue{key: key, shown: "none"}
	}
	return limitValue{key: key, amount: float64(amount), shown: format(amount)}
}

func byteRate(perSecond int64) string    { return units.Rate(float64(perSecond)) }
func requestRate(perSecond int64) string { return units.Count(perSecond) + "/s" }

func spaceLimit(key string, s config.Space) limitValue {
	if s.Bytes > 0 {
		return newLimitValue(key, s.Bytes, units.Size)
	}
	return newLimitValue(key, s.Share, units.Percent)
}

func rateLimits(of string, l source.Limits) []limitValue {
	bytes := newLimitValue(string(source.BandwidthLimit), l.Bytes, byteRate)
	requests := newLimitValue(string(source.RequestLimit), l.Requests, requestRate)
	bytes.source, requests.source = of, of
	return []limitValue{bytes, requests}
}

func (d *daemon) limitsInForce() []limitValue {
	cfg := d.cfg()
	values := append(rateLimits("", d.sources.Limits()),
		spaceLimit("capacity", cfg.Capacity),
		spaceLimit("min_free", cfg.MinFree),
		newLimitValue("max_age", cfg.MaxAge, units.Duration),
		newLimitValue("scrub_rate", cfg.ScrubRate, byteRate),
		spaceLimit("users.max_leased", cfg.Users.MaxLeased),
		newLimitValue("users.max_lease", cfg.Users.MaxLease, units.Duration),
		newLimitValue("users.max_queued", cfg.Users.MaxQueued, strconv.Itoa),
		newLimitValue("pool.bwlimit", cfg.Pool.Bandwidth, byteRate),
		newLimitValue("checkpoint.bwlimit", cfg.Checkpoint.Bandwidth, byteRate),
		spaceLimit("checkpoint.capacity", cfg.Checkpoint.Capacity),
		spaceLimit("checkpoint.user_limit", cfg.Checkpoint.UserLimit),
		newLimitValue("checkpoint.grace", cfg.Checkpoint.Grace, units.Duration),
	)
	for _, src := range d.sources.All() {
		values = append(values, rateLimits(src.Settings().Name, src.Limits())...)
	}
	return values
}

// logLimitChanges writes a line for each limit that is not as it was before. A new source had none.
func (d *daemon) logLimitChanges(before []limitValue, cause ...slog.Attr) {
	for _, now := range d.limitsInForce() {
		old := limitValue{shown: "none"}
		if i := slices.IndexFunc(before, func(v limitValue) bool { return v.key == now.key && v.source == now.source }); i >= 0 {
			old = before[i]
		}
		if old.amount == now.amount {
			continue
		}
		attrs := []slog.Attr{slog.String("limit", now.key)}
		if now.source != "" {
			attrs = append(attrs, slog.String("source", text.Printable(now.source)))
		}
		attrs = append(attrs, slog.String("from", old.shown), slog.String("to", now.shown))
		d.log.LogAttrs(context.Background(), slog.LevelInfo, "a limit has changed", append(attrs, cause...)...)
	}
}
