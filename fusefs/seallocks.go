package fusefs

import (
	"context"
	"sync"
)

// sealLocks orders the changes to sealed mounts: one at a time at a path, and none once stopped.
type sealLocks struct {
	ctx    context.Context // ends the helpers of all changes
	cancel context.CancelFunc

	// attaching is shared by each Seal, and held alone while the kernel is made to forget unused entries.
	attaching sync.RWMutex

	mu      sync.Mutex
	paths   map[string]chan struct{} // closed when the change ends
	changes sync.WaitGroup
}

func newSealLocks(ctx context.Context) *sealLocks {
	l := &sealLocks{paths: map[string]chan struct{}{}}
	l.ctx, l.cancel = context.WithCancel(ctx)
	return l
}

// lock waits for the turn at a path, and returns the context for the change's helpers.
func (l *sealLocks) lock(path string) (ctx context.Context, unlock func(), err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.paths[path] != nil {
		earlier := l.paths[path]
		l.mu.Unlock()
		<-earlier
		l.mu.Lock()
	}
	if err := l.ctx.Err(); err != nil {
		return nil, nil, err
	}
	ended := make(chan struct{})
	l.paths[path] = ended
	l.changes.Add(1)
	ctx, cancel := context.WithTimeout(l.ctx, helperLimit)
	return ctx, func() {
		cancel()
		l.mu.Lock()
		delete(l.paths, path)
		l.mu.Unlock()
		close(ended)
		l.changes.Done()
	}, nil
}

// stop cuts the changes under way short, as a kill would, and waits for them.
func (l *sealLocks) stop() {
	l.mu.Lock()
	l.cancel()
	l.mu.Unlock()
	l.changes.Wait()
}
