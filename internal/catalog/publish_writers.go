package catalog

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"

	"stagefs/internal/publish"
)

// maxPublishWriters bounds the publications being written for one user, with those whose clients have left.
const maxPublishWriters = 8

// publishWriters writes publications in the background. Its zero value is ready.
type publishWriters struct {
	mu     sync.Mutex
	byUser map[uint32]*semaphore.Weighted
}

func (w *publishWriters) of(uid uint32) *semaphore.Weighted {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.byUser == nil {
		w.byUser = map[uint32]*semaphore.Weighted{}
	}
	if w.byUser[uid] == nil {
		w.byUser[uid] = semaphore.NewWeighted(maxPublishWriters)
	}
	return w.byUser[uid]
}

// do leaves write behind if ctx ends, since the NAS may hang. It counts against its user until it returns.
func (w *publishWriters) do(ctx context.Context, uid uint32, write func() (publish.Result, error)) (publish.Result, error) {
	writers := w.of(uid)
	if err := writers.Acquire(ctx, 1); err != nil {
		return publish.Result{}, err
	}
	type outcome struct {
		result publish.Result
		err    error
	}
	done := make(chan outcome, 1)
	go func() {
		defer writers.Release(1)
		result, err := write()
		done <- outcome{result, err}
	}()
	select {
	case o := <-done:
		return o.result, o.err
	case <-ctx.Done():
		return publish.Result{}, ctx.Err()
	}
}
