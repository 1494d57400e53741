package fusefs

import "sync"

// dirLocks tracks the directories of the main mount whose lock a waiting request holds.
//
// The kernel shares that lock among lookups and listings. Mounting on a directory
// or invalidating an entry in it needs the lock alone, and while that waits, so
// does every further lookup there that is not cached.
type dirLocks struct {
	mu      sync.Mutex
	holders map[uint64]int
	yield   map[uint64]func() // by directory
}

// hold notes a request that is about to wait, until release is called.
func (l *dirLocks) hold(dir uint64) (release func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.holders == nil {
		l.holders = map[uint64]int{}
	}
	l.holders[dir]++
	if yield := l.yield[dir]; yield != nil {
		yield()
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.holders[dir]--
		if l.holders[dir] == 0 {
			delete(l.holders, dir)
		}
	}
}

func (l *dirLocks) held(dir uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.holders[dir] > 0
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
	if l.holders[dir] > 0 {
		yield()
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.yield, dir)
	}
}
