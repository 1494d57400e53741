package daemon

import (
	"context"
	"maps"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"stagefs/cache"
	"stagefs/internal/api"
	"stagefs/internal/catalog"
	"stagefs/internal/fault"
	"stagefs/internal/units"
)

// A measurement writes 128 MiB, so all callers together cause about 2 MiB a second at most.
const (
	sampleEvery = time.Minute
	sampleBurst = 5
	// sampleReuse is how long a measurement answers the same request.
	sampleReuse = 5 * time.Minute
)

// sampler measures the cache disk for one caller at a time. The figures depend on the size and
// the number of the reads, so a request is never answered with the measurement of another.
type sampler struct {
	measure func(ctx context.Context, readers int, readBytes int64) (cache.Speed, error)
	allowed *rate.Limiter

	turn   *semaphore.Weighted // guards recent
	recent map[api.SampleRequest]measurement
}

type measurement struct {
	api.Sample
	at time.Time
}

func newSampler(measure func(context.Context, int, int64) (cache.Speed, error)) *sampler {
	return &sampler{
		measure: measure, allowed: rate.NewLimiter(rate.Every(sampleEvery), sampleBurst),
		turn: semaphore.NewWeighted(1), recent: map[api.SampleRequest]measurement{},
	}
}

func (s *sampler) sample(ctx context.Context, _ catalog.Caller, req api.SampleRequest) (api.Sample, error) {
	if err := s.turn.Acquire(ctx, 1); err != nil {
		return api.Sample{}, err
	}
	defer s.turn.Release(1)
	maps.DeleteFunc(s.recent, func(_ api.SampleRequest, m measurement) bool { return time.Since(m.at) >= sampleReuse })
	if m, ok := s.recent[req]; ok {
		return m.Sample, nil
	}
	if !s.allowed.Allow() {
		return api.Sample{}, fault.NoSpace.Errorf("it has been measured too often just now; try again in %s", units.Duration(sampleEvery))
	}
	speed, err := s.measure(ctx, req.Concurrency, req.ReadBytes)
	if err != nil {
		return api.Sample{}, err
	}
	result := api.Sample{
		BytesPerSecond: speed.ReadBytesPerSecond, OpensPerSecond: speed.ReadsPerSecond,
		P99Seconds: speed.P99.Seconds(), WriteBytesPerSecond: speed.WriteBytesPerSecond,
	}
	s.recent[req] = measurement{result, time.Now()}
	return result, nil
}
