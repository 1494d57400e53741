package loader

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/fault"
	"stagefs/internal/text"
)

// Pattern is how a dataloader reads. Each worker fills a batch by itself, and
// may run two batches ahead of a trainer that spends Compute on each.
type Pattern struct {
	Workers   int
	BatchSize int
	Compute   time.Duration
	Epochs    int
	Shuffle   bool
	Seed      uint64
	ReadBytes int64 // a sample is this much of a file, from a random place; 0 for all of it
	Cold      bool  // drop a sample from this machine's page cache before reading it
}

// Reads is what a pattern achieved.
type Reads struct {
	Files          int64   `json:"files"`
	Bytes          int64   `json:"bytes"`
	Errors         int64   `json:"errors"`
	Seconds        float64 `json:"seconds"`
	FilesPerSecond float64 `json:"files_per_second"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	P50Seconds     float64 `json:"p50_seconds"` // from open to close
	P95Seconds     float64 `json:"p95_seconds"`
	P99Seconds     float64 `json:"p99_seconds"`
	StalledShare   float64 `json:"stalled_share"` // of the trainer's time, spent waiting for a batch
}

// Stats is what a round of stat calls found.
type Stats struct {
	PerSecond float64
	MeanBytes float64
}

// tally is shared with workers that may outlive the call.
type tally struct {
	bytes atomic.Int64

	mu        sync.Mutex // guards the rest
	latencies []time.Duration
	errors    int64
	err       error // the first
}

func (t *tally) add(start time.Time, err error) {
	took := time.Since(start)
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case err == nil:
		t.latencies = append(t.latencies, took)
	case !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, context.Canceled):
		t.errors++
		if t.err == nil {
			t.err = err
		}
	}
}

// close returns the sorted latencies, or an error if nothing at all was achieved.
func (t *tally) close(root string) (latencies []time.Duration, failures int64, _ error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case len(t.latencies) > 0 || t.bytes.Load() > 0:
		return slices.Sorted(slices.Values(t.latencies)), t.errors, nil
	case t.err != nil:
		return nil, 0, classed(t.err)
	}
	return nil, 0, fault.Unavailable.Errorf("%s gave no answer in time: is the NAS up?", text.Printable(root))
}

// percentile takes the nearest rank.
func percentile(sorted []time.Duration, share float64) float64 {
	if len(sorted) == 0 {
		return 0
	}
	return sorted[int(math.Ceil(share*float64(len(sorted))))-1].Seconds()
}

// batches deals out the paths, the same way for the same pattern.
func (p Pattern) batches(ctx context.Context, paths []string) <-chan []string {
	out := make(chan []string)
	go func() {
		defer close(out)
		random := rand.New(rand.NewPCG(p.Seed, 0))
		for range p.Epochs {
			order := slices.Clone(paths)
			if p.Shuffle {
				random.Shuffle(len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
			}
			for batch := range slices.Chunk(order, p.BatchSize) {
				select {
				case out <- batch:
				case <-ctx.Done():
					return
				}
			}
		}
	}()
	return out
}

// train runs the workers and the trainer, until the epochs are over or ctx ends.
func (p Pattern) train(ctx context.Context, paths []string, t *tally, newWorker func() func(path string) error) (elapsed, stalled time.Duration) {
	start, todo, loaded := time.Now(), p.batches(ctx, paths), make(chan struct{}, p.Workers)
	var workers sync.WaitGroup
	for range p.Workers {
		workers.Go(func() {
			load := newWorker()
			for batch := range todo {
				for _, path := range batch {
					if ctx.Err() != nil {
						return
					}
					began := time.Now()
					t.add(began, load(path))
				}
				select {
				case loaded <- struct{}{}:
				case <-ctx.Done():
				}
			}
		})
	}
	go func() {
		workers.Wait()
		close(loaded)
	}()
	for more := true; more; {
		waiting := time.Now()
		select {
		case _, more = <-loaded:
		case <-ctx.Done():
			more = false
		}
		stalled += time.Since(waiting)
		if more && p.Compute > 0 {
			select {
			case <-time.After(p.Compute):
			case <-ctx.Done():
			}
		}
	}
	return time.Since(start), stalled
}

// Read reads the paths under root by the pattern, until its epochs are over or ctx ends.
func Read(ctx context.Context, root string, paths []string, p Pattern) (Reads, error) {
	var t tally
	elapsed, stalled := p.train(ctx, paths, &t, func() func(string) error {
		buffer := make([]byte, 1<<20)
		return func(path string) error { return p.sample(ctx, filepath.Join(root, path), buffer, &t) }
	})
	latencies, failures, err := t.close(root)
	r := Reads{
		Files: int64(len(latencies)), Bytes: t.bytes.Load(), Errors: failures, Seconds: elapsed.Seconds(),
		P50Seconds: percentile(latencies, 0.50), P95Seconds: percentile(latencies, 0.95), P99Seconds: percentile(latencies, 0.99),
		StalledShare: stalled.Seconds() / elapsed.Seconds(),
	}
	r.FilesPerSecond, r.BytesPerSecond = float64(r.Files)/r.Seconds, float64(r.Bytes)/r.Seconds
	return r, err
}

// sample makes the system calls itself: os.Open would add a poll, which FUSE passes on to its server.
func (p Pattern) sample(ctx context.Context, path string, buffer []byte, t *tally) error {
	failed := func(op string, err error) error { return &fs.PathError{Op: op, Path: path, Err: err} }
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return failed("open", err)
	}
	defer func() { _ = unix.Close(fd) }()
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return failed("stat", err)
	}
	at, end := int64(0), st.Size
	if p.ReadBytes > 0 && st.Size > p.ReadBytes {
		at = rand.Int64N(st.Size/p.ReadBytes) * p.ReadBytes
		end = at + p.ReadBytes
	}
	if p.Cold {
		_ = unix.Fadvise(fd, at, end-at, unix.FADV_DONTNEED) // advice only
	}
	for at < end {
		if err := ctx.Err(); err != nil {
			return err
		}
		n, err := unix.Pread(fd, buffer[:min(int64(len(buffer)), end-at)], at)
		switch {
		case err == unix.EINTR:
			continue
		case err != nil:
			return failed("read", err)
		case n == 0:
			return failed("read", io.ErrUnexpectedEOF)
		}
		at += int64(n)
		t.bytes.Add(int64(n))
	}
	return nil
}

// Stat stats each path under root once, in random order, until ctx ends.
func Stat(ctx context.Context, root string, paths []string, workers int) (Stats, error) {
	var t tally
	var found atomic.Int64
	p := Pattern{Workers: workers, BatchSize: 16, Epochs: 1, Shuffle: true, Seed: rand.Uint64()}
	elapsed, _ := p.train(ctx, paths, &t, func() func(string) error {
		return func(path string) error {
			info, err := os.Stat(filepath.Join(root, path))
			if err == nil {
				found.Add(1)
				t.bytes.Add(info.Size())
			}
			return err
		}
	})
	if _, _, err := t.close(root); err != nil {
		return Stats{}, err
	}
	n := float64(found.Load())
	return Stats{PerSecond: n / elapsed.Seconds(), MeanBytes: float64(t.bytes.Load()) / n}, nil
}
