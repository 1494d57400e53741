package cache

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/config"
	"stagefs/internal/manifest"
)

// space accounts for the capacity. Each generation is charged what its folder
// held at its last count, a shared file in equal parts, and what it wrote since.
type space struct {
	counted  chan struct{} // closed after the first count
	counting sync.Mutex

	mu                sync.Mutex // also guards each Generation's charge
	capacity, minFree int64
	charged, reserved int64
	index             int64
	free              int64 // on the disk at freeAt, less what was reserved since
	freeAt            time.Time
}

// Usage is the state of the cache's space, in bytes.
type Usage struct {
	Capacity int64
	Used     int64
	Room     int64 // for more data, without evicting
	Excess   int64 // what must be evicted: use is above the capacity, or the disk is fuller than allowed
	DiskFree int64
	DiskFull bool // the disk leaves no room, although the capacity does
	NoInodes bool // it has blocks, but no inodes for data
}

// SetLimits changes the capacity, and the space to leave free on the disk.
func (s *Store) SetLimits(capacity, minFree config.Space) {
	s.space.mu.Lock()
	defer s.space.mu.Unlock()
	s.space.capacity, s.space.minFree = capacity.Of(s.disk.size), minFree.Of(s.disk.size)
}

// rooms returns the room under the capacity and on the disk. Data stops short of
// both, since the index and manifests must be able to grow after it.
func (s *Store) rooms(fresh bool) (capacity, disk int64) {
	sp := &s.space
	if now := time.Now(); fresh || now.Sub(sp.freeAt) > 20*time.Millisecond {
		sp.free, sp.freeAt = s.disk.free(4*spareInodes)-sp.reserved, now
	}
	growth := 2*s.disk.memtable + sp.index/2 + sp.capacity/128
	return sp.capacity - s.used() - growth, sp.free - max(sp.minFree, s.disk.indexFloor()) - s.disk.spareBytes()
}

func (s *Store) used() int64 {
	return s.space.charged + s.space.reserved + s.space.index + s.disk.spareBytes()
}

// Usage waits for the first count of the cache, and returns the present figures.
func (s *Store) Usage() Usage {
	<-s.space.counted
	s.space.mu.Lock()
	defer s.space.mu.Unlock()
	capacity, disk := s.rooms(true)
	free := s.disk.free(2 * spareInodes)
	blocks := s.disk.free(0)
	return Usage{
		Capacity: s.space.capacity, Used: s.used(), Room: max(min(capacity, disk), 0),
		Excess:   max(s.used()-s.space.capacity, max(s.space.minFree, s.disk.indexFloor())-free, 0),
		DiskFree: blocks, DiskFull: disk < manifest.PieceSize && disk < capacity, NoInodes: blocks > 0 && s.disk.free(4*spareInodes) == 0,
	}
}

func (s *Store) reserve(bytes int64) bool {
	<-s.space.counted
	s.space.mu.Lock()
	defer s.space.mu.Unlock()
	if min(s.rooms(false)) < bytes && min(s.rooms(true)) < bytes {
		return false
	}
	s.space.reserved += bytes
	s.space.free -= bytes
	return true
}

// reserve takes room for a write of g's.
func (g *Generation) reserve(bytes int64) bool { return g.store.reserve(bytes) }

// settle ends a reservation, of which g has written some.
func (s *Store) settle(g *Generation, reserved, written int64) {
	s.space.mu.Lock()
	defer s.space.mu.Unlock()
	s.space.reserved -= reserved
	if !g.dropped.Load() {
		s.space.charged += written
		g.charge += written
	}
}

// measure sums the blocks of a folder's files: in equal parts among their links, and of those with no other link.
func measure(dir string) (share, alone int64) {
	f, err := os.Open(dir)
	if err != nil {
		return 0, 0
	}
	defer f.Close()
	var st unix.Stat_t
	fd := int(f.Fd())
	for names := []string{"."}; len(names) > 0; names, _ = f.Readdirnames(4096) {
		for _, name := range names {
			if unix.Fstatat(fd, name, &st, unix.AT_SYMLINK_NOFOLLOW) != nil {
				continue
			}
			links := max(int64(st.Nlink), 1)
			if name == "." {
				links = 1
			}
			if share += (st.Blocks*512 + links - 1) / links; links == 1 {
				alone += st.Blocks * 512
			}
		}
	}
	return share, alone
}

// Recount measures generations on the disk. Those that may share files must be counted together.
func (s *Store) Recount(gens ...*Generation) {
	sp := &s.space
	sp.counting.Lock()
	defer sp.counting.Unlock()
	change := make([]int64, len(gens))
	for i, g := range gens {
		before := g.Charge()
		share, _ := measure(g.dir())
		change[i] = share - before
	}
	sp.mu.Lock()
	defer sp.mu.Unlock()
	for i, g := range gens {
		if !g.dropped.Load() {
			g.charge += change[i]
			sp.charged += change[i]
		}
	}
}

func (s *Store) measureIndex() {
	live, _ := measure(s.path("index"))
	aside, _ := measure(s.path("index.damaged"))
	s.space.mu.Lock()
	defer s.space.mu.Unlock()
	s.space.index = live + aside
}

// Charge returns the part of the capacity that g takes.
func (g *Generation) Charge() int64 {
	g.store.space.mu.Lock()
	defer g.store.space.mu.Unlock()
	return g.charge
}

// Freeable measures what evicting g would free now.
func (g *Generation) Freeable() int64 {
	_, alone := measure(g.dir())
	return alone
}

// DiskStat returns the file system's own figures.
func (s *Store) DiskStat() (unix.Statfs_t, error) { return s.disk.statfs() }
