package cache

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/config"
	"stagefs/internal/manifest"
)

const (
	// freeAge and indexAge are how old the disk's figures may be when a write is decided on.
	freeAge  = 20 * time.Millisecond
	indexAge = 100 * time.Millisecond
)

// space accounts for the capacity. Each generation is charged what its folder
// held at its last count, a shared file in equal parts, what it wrote since,
// and the part of the index that describes its local data.
type space struct {
	counted  chan struct{} // closed after the first count
	sized    chan struct{} // closed after that, once the index has opened and told each generation's size
	counting sync.Mutex

	mu                sync.Mutex // also guards each Generation's account
	capacity, minFree int64
	setCapacity       int64 // capacity, before ceilings lower it
	ceilings          ceilings
	charged, reserved int64
	claims            map[*Generation]*claim
	weights           weight // the sum over all generations
	index             int64  // the index's directories at indexAt
	free              int64  // on the disk at freeAt, less what was reserved since
	noInodes          bool   // too few were left at freeAt, so free counts no block
	indexAt, freeAt   time.Time
}

// Usage is the state of the cache's space, in bytes.
type Usage struct {
	Capacity int64
	SetAside int64 // by which that is lower than configured
	Used     int64 // all that the cache takes, Listings included
	// Listings is the part of Used that is charged to nobody: the index of names
	// without local data, and dead index data that awaits compaction.
	Listings int64
	Room     int64 // for more data, without evicting and without what is claimed
	// Excess is what must be evicted: even without Listings, use is above the capacity or the disk is fuller than allowed.
	Excess int64
	// Overdraft is the same with Listings. It falls a second or two after a generation is dropped.
	Overdraft int64
	DiskFree  int64
	DiskFull  bool // the disk leaves no room, although the capacity does
	NoInodes  bool // it has blocks, but no inodes for data
}

// SetLimits changes the capacity, and the space to leave free on the disk.
func (s *Store) SetLimits(capacity, minFree config.Space) {
	s.space.mu.Lock()
	defer s.space.mu.Unlock()
	s.space.setCapacity, s.space.minFree = capacity.Of(s.disk.size), minFree.Of(s.disk.size)
	s.space.capacity = s.space.ceilings.bound(s.space.setCapacity)
}

// listings returns the use that is charged to nobody. The index is measured only
// now and then, but is never smaller than the pages that it is known to hold.
func (sp *space) listings() int64 {
	return max(sp.index, sp.weights.index) - sp.weights.charged + sp.weights.lightFiles
}

// chargedUse returns the use that counts against the capacity.
func (s *Store) chargedUse() int64 {
	return s.space.charged + s.space.reserved + s.space.weights.charged + s.disk.spareBytes()
}

// floor returns what is to stay free on the disk.
func (s *Store) floor() int64 { return max(s.space.minFree, s.disk.indexFloor()) }

// rooms returns the room under the capacity and on the disk, before claims, for a writer who
// answers for the given bytes of uncharged index. Data stops short of both limits, since
// the index and manifests must be able to grow after it.
func (s *Store) rooms(listed int64) (capacity, disk int64) {
	sp := &s.space
	margin := 2*s.disk.memtable + sp.capacity/128 + churn(sp.weights.charged+listed, s.disk.memtable)
	margin += sp.weights.margin + indexMargin(listed, false)
	capacity = sp.capacity - s.chargedUse() - listed - margin
	// Others' listings may lie in what min_free keeps free, but nothing may take what badger needs.
	disk = min(sp.free+sp.listings()-listed-s.floor(), sp.free-s.disk.indexFloor())
	if sp.noInodes {
		disk = sp.free - s.floor()
	}
	return capacity, disk - s.disk.spareBytes()
}

// readFree brings the disk's free space up to date.
func (s *Store) readFree() {
	sp := &s.space
	free := s.disk.free(4 * spareInodes)
	sp.free, sp.noInodes, sp.freeAt = free-sp.reserved, free == 0, time.Now()
}

// refresh is readFree, and measures the index too if that is older than maxAge and the disk may be the
// nearer limit. Otherwise what a listing has written since the last measure would pass for lost room.
func (s *Store) refresh(maxAge time.Duration) {
	sp := &s.space
	s.readFree()
	diskIsNearer := sp.free-s.floor()-s.disk.spareBytes() < max(sp.capacity-s.chargedUse(), 0)
	if !diskIsNearer || time.Since(sp.indexAt) < maxAge {
		return
	}
	// A compaction may add or remove tables while the disk is asked.
	before := s.indexOnDisk()
	s.readFree()
	sp.index, sp.indexAt = max(before, s.indexOnDisk()), time.Now()
}

// Usage waits for the first count of the cache, and returns the present figures. It does not wait
// for the index, so for a moment after a start that of frozen generations shows as Listings.
func (s *Store) Usage() Usage {
	sp := &s.space
	<-sp.counted
	sp.mu.Lock()
	defer sp.mu.Unlock()
	s.refresh(0)
	capacity, disk := s.rooms(0)
	free, blocks := s.disk.free(2*spareInodes), s.disk.free(0)
	u := Usage{
		Capacity: sp.capacity, Used: s.chargedUse() + sp.listings(), Listings: sp.listings(), Room: max(s.roomFor(), 0),
		DiskFree: blocks, DiskFull: disk < manifest.PieceSize && disk < capacity, NoInodes: blocks > 0 && sp.noInodes,
	}
	u.SetAside = sp.setCapacity - sp.capacity
	u.Overdraft = max(u.Used-sp.capacity, s.floor()-free, 0)
	u.Excess = max(s.chargedUse()-sp.capacity, s.floor()-free-u.Listings, 0)
	outOfInodes := blocks > 0 && free == 0
	if outOfInodes {
		u.Excess = max(u.Excess, s.floor())
	}
	if s.index.dead.due(s.disk) { // removing dead keys takes some room first
		u.Excess = max(u.Excess, s.disk.reclaimFloor()-free)
	}
	return u
}

// reserve takes room for a write of g's, from its claim first.
func (g *Generation) reserve(bytes int64) bool {
	s, sp := g.store, &g.store.space
	<-sp.sized
	sp.mu.Lock()
	defer sp.mu.Unlock()
	if time.Since(sp.freeAt) > freeAge {
		s.readFree()
	}
	if !g.fits(bytes) {
		s.refresh(indexAge)
		if !g.fits(bytes) {
			return false
		}
	}
	sp.reserved += bytes
	sp.free -= bytes
	if c := sp.claims[g]; c != nil {
		c.draw(bytes)
	}
	return true
}

// settle ends a reservation, of which g has written some.
func (s *Store) settle(g *Generation, reserved, written int64) {
	sp := &s.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	sp.reserved -= reserved
	if c := sp.claims[g]; c != nil {
		c.settle(reserved, written)
	}
	if !g.dropped.Load() {
		sp.charged += written
		g.account.charge += written
	}
}

// DiskStat returns the file system's own figures.
func (s *Store) DiskStat() (unix.Statfs_t, error) { return s.disk.statfs() }
