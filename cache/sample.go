package cache

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const (
	sampleSize = 128 << 20
	sampleTime = 500 * time.Millisecond
)

// Speed is what Sample measures.
type Speed struct {
	WriteBytesPerSecond, ReadBytesPerSecond, ReadsPerSecond float64
	P99                                                     time.Duration
}

// Sample writes a scratch file and reads it at random for a moment, past the page cache.
func (s *Store) Sample(ctx context.Context, readers int, readBytes int64) (speed Speed, err error) {
	const chunk = 4 << 20
	size := min(sampleSize, s.Usage().Room/chunk*chunk)
	nobody := s.newGeneration(0)
	if size == 0 || !nobody.reserve(size) {
		return speed, ErrNoRoom
	}
	defer s.settle(nobody, size, 0)
	path := s.path("gen", "0.sample") // a leftover to the next start
	fd, err := openPath(path, writeDirect)
	if err != nil {
		return speed, err
	}
	defer unix.Close(fd)
	_ = unix.Unlink(path)
	data := make([]byte, chunk)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	began := time.Now()
	for off := int64(0); off < size && err == nil; off += chunk {
		err = pwrite(fd, data, off)
	}
	if err == nil {
		err = unix.Fsync(fd)
	}
	if err != nil {
		return speed, writeError(err)
	}
	speed.WriteBytesPerSecond = float64(size) / time.Since(began).Seconds()
	readBytes = min(max(readBytes, 1), 1<<20)
	span := roundUp(readBytes, diskBlock)
	var mu sync.Mutex
	var latencies []time.Duration
	var group errgroup.Group
	began = time.Now()
	for range min(max(readers, 1), maxDiskReads) {
		group.Go(func() error {
			buf := make([]byte, max(span, 64<<10))[:span]
			for at := time.Now(); at.Sub(began) < sampleTime && ctx.Err() == nil; at = time.Now() {
				if _, err := unix.Pread(fd, buf, rand.Int64N(size/span)*span); err != nil {
					return err
				}
				mu.Lock()
				latencies = append(latencies, time.Since(at))
				mu.Unlock()
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil || len(latencies) == 0 {
		return speed, err
	}
	slices.Sort(latencies)
	speed.ReadsPerSecond, speed.P99 = float64(len(latencies))/time.Since(began).Seconds(), latencies[len(latencies)*99/100]
	speed.ReadBytesPerSecond = speed.ReadsPerSecond * float64(readBytes)
	return speed, nil
}
