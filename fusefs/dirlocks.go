package fusefs

import (
	"slices"
	"sync"
	"time"
)

// dirLocks tracks the directories of the main mount whose lock a waiting request holds.
//
// The kernel shares that lock among lookups and listings. Mounting on a directory
// or invalidating an entry in it needs the lock alone, and while that waits, so
// does every further lookup there that is not cached.
type dirLocks struct {
	mu      sync.Mutex
	holders map[uint64][]time.Time // since when, the earliest first
	yield   map[uint64]func()      // by directory
}

// hold notes a request that is about to wait, until release is called.
func (l *dirLocks) hold(dir uint64) (release func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.holders == nil {
		l.holders = map[uint64][]time.Time{}
	}
	began := time.Now()
	l.holders[dir] = append(l.holders[dir], began)
	if yield := l.yield[dir]; yield != nil {
		yield()
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		i := slices.IndexFunc(l.holders[dir], began.Equal)
		l.holders[dir] = slices.Delete(l.holders[dir], i, i+1)
		if len(l.holders[dir]) == 0 {
			delete(l.holders, dir)
		}
	}
}

func (l *dirLocks) held(dir uint64) bool { return l.heldFor(dir, 0) }

// heldFor reports whether a request has been waiting in dir for at least that long.
func (l *dirLocks) heldFor(dir uint64, least time.Duration) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.holders[dir]) > 0 && time.Since(l.holders[dir][0]) >= least
}

// watch calls yield if a waiting request holds dir, now or before stop is called.
// A directory has one watcher at a time.
func (l *dirLocks) watch(dir uint64, yield func()) (stop func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.yield == nil {
		l.yield = map[uint64]func(){}
	}
	l.yield[dir] = yield
	if len(l.holders[dir]) > 0 {
		yield()
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.yield, dir)
	}
}
