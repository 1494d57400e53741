package cache

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"stagefs/internal/config"
	"stagefs/internal/manifest"
)

const mib = 1 << 20

// listEmptyFiles indexes files with names of the given length, in batches as a listing does.
func listEmptyFiles(t *testing.T, g *Generation, count, nameLength int) {
	t.Helper()
	var items []Item
	for i := range count {
		items = append(items, item(fmt.Sprintf("z%0*d", nameLength-1, i), uint64(1000+i), 0))
	}
	for batch := range slices.Chunk(items, 1000) {
		_, err := g.Put(Root, batch)
		check(t, err)
	}
}

// takeAllRoom reserves for g until it is refused, and returns how much it got.
func takeAllRoom(g *Generation) (total int64) {
	for bytes := int64(1 << 30); bytes > 0; bytes /= 2 {
		for g.reserve(bytes) {
			total += bytes
		}
	}
	return total
}

func frozenWith(t *testing.T, s *Store, sizes ...int) (*Generation, []Node) {
	t.Helper()
	g := create(t, s)
	nodes := fill(t, g, sizes...)
	check(t, g.Freeze(t.Context()))
	s.Recount(g)
	return g, nodes
}

func waitUntil(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("timed out waiting for " + what)
		}
	}
}

func TestFreedRoomGoesToTheClaimant(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	victim, _ := frozenWith(t, s, 8*mib)
	g, other := create(t, s), create(t, s)
	takeAllRoom(other)
	g.Claim(9 * mib)
	if u := s.Usage(); u.Excess != 0 || u.Room != 0 || s.RoomFor(other) > -9*mib || g.reserve(mib) {
		t.Fatalf("before the eviction: %+v, and room for another of %d", u, s.RoomFor(other))
	}
	check(t, victim.Evict())
	if _, err := s.Sample(t.Context(), 1, 1); !errors.Is(err, ErrNoRoom) || other.reserve(1) {
		t.Fatalf("others got claimed room; the sample: %v", err)
	}
	other.Claim(100 * mib) // one that still waits must not stop g
	if !g.reserve(7*mib) || g.Claimed() != 2*mib || g.reserve(2*mib) {
		t.Fatalf("g must get what was freed and no more; its claim is %d", g.Claimed())
	}
}

func TestAClaimFollowsItsReservations(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	g := create(t, s)
	want := func(claimed int64) {
		t.Helper()
		if g.Claimed() != claimed {
			t.Fatalf("the claim is %d, want %d", g.Claimed(), claimed)
		}
	}
	reserve := func(bytes int) *Slot {
		slot, err := g.ReservePacked(bytes)
		check(t, err)
		return slot
	}
	own := s.RoomFor(g)
	g.Claim(mib)
	if s.RoomFor(g) != own || s.RoomFor(g, g) != own || s.Usage().Room != own-mib {
		t.Fatalf("of %d, a claim leaves %d to its owner and %d to others", own, s.RoomFor(g), s.Usage().Room)
	}
	slot := reserve(2 * mib)
	want(0)
	slot.Abort()
	want(mib)
	fill(t, g, mib/4)
	want(mib - mib/4)
	slot = reserve(mib / 4)
	g.Claim(0)
	slot.Abort()
	want(0)
	for _, end := range []func(*Generation) error{(*Generation).Evict, (*Generation).Drop} {
		g.Claim(mib)
		check(t, end(g))
		want(0)
		g = create(t, s)
	}
}

func TestListingTakesOnlyItsOwnRoom(t *testing.T) {
	opt := settings(t.TempDir())
	opt.Capacity.Bytes = 8 * mib
	s := open(t, opt)
	frozenWith(t, s, 3*mib)
	g := create(t, s)
	fill(t, g, 1, 1, 1)
	check(t, g.Checkpoint())
	before := s.Usage()
	listEmptyFiles(t, g, 20_000, 120)
	s.measureIndex()
	u := s.Usage()
	if u.Room != before.Room || u.Excess != 0 || u.Overdraft <= 0 || u.Overdraft != u.Used-u.Capacity || u.Listings < g.IndexBytes()-4096 {
		t.Fatalf("a listing turned %+v into %+v", before, u)
	}
	if s.RoomFor(g) >= 0 || g.reserve(sector) {
		t.Fatalf("the listing leaves its own generation %d", s.RoomFor(g))
	}
	size := g.IndexBytes()
	if onDisk := s.indexOnDisk(); size > onDisk || size < onDisk/2 {
		t.Fatalf("an index of %d bytes is estimated at %d", onDisk, size)
	}
	check(t, s.Close())
	s = open(t, opt)
	if u := s.Usage(); u.Excess != 0 || u.Room < before.Room-64<<10 || s.Generations()[1].IndexBytes() != size {
		t.Fatalf("a restart turned %+v into %+v", before, u)
	}
}

// Others use the disk too, so this sets its figures rather than reading them.
func TestListingMayLieInWhatMinFreeKeeps(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	s.Usage()
	s.SetLimits(config.Space{Bytes: 1 << 30}, config.Space{Bytes: 100 * mib})
	s.space.mu.Lock()
	defer s.space.mu.Unlock()
	roomWith := func(listings int64) int64 {
		s.space.free, s.space.index = 110*mib-listings, listings
		return s.roomFor()
	}
	if roomWith(50*mib) != roomWith(0) || roomWith(0) <= 0 || roomWith(108*mib) > 0 {
		t.Fatalf("the room is %d, %d after a listing, and %d on a full disk", roomWith(0), roomWith(50*mib), roomWith(108*mib))
	}
}

func TestSlotsAndOverheadAreEnough(t *testing.T) {
	for name, sizes := range map[string][]int{
		"tiny":  slices.Repeat([]int{1}, 3000),
		"small": slices.Repeat([]int{100, 33 << 10}, 150),
		"large": {2*mib + 1, 5 * mib, 1},
	} {
		for _, listed := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ",listed=", listed), func(t *testing.T) {
				opt := settings(t.TempDir())
				opt.Capacity.Bytes = 16 * mib
				s := open(t, opt)
				g, other := create(t, s), create(t, s)
				var items []Item
				var bytes, slots int64
				for i, size := range sizes {
					items = append(items, item(fmt.Sprintf("%0*d", manifest.MaxName, i), uint64(i+1), size))
					bytes += int64(size)
					if size < manifest.BlockSize {
						slots += roundUp(int64(size), sector)
					} else {
						slots += roundUp(int64(size), diskBlock)
					}
				}
				need := slots + Overhead(int64(len(sizes)), bytes)
				if listed {
					_, err := g.Put(Root, items)
					check(t, err)
					need = slots + ListedOverhead(int64(len(sizes)), bytes)
				}
				g.Claim(need)
				if takeAllRoom(other) == 0 {
					t.Fatalf("%d bytes do not fit", need)
				}
				nodes, err := g.Put(Root, items)
				check(t, err)
				for i := range nodes {
					check(t, keepFile(g, &nodes[i]))
					if i%500 == 1 {
						check(t, g.Checkpoint())
					}
				}
				check(t, errors.Join(g.SetDir(Root, dirAttr, true), g.Freeze(t.Context())))
				s.Recount(g)
				s.measureIndex()
				if u := s.Usage(); s.RoomFor(g) < 0 || u.Overdraft != 0 {
					t.Fatalf("the run left %d, with %+v", s.RoomFor(g), u)
				}
			})
		}
	}
}

func TestYieldIsWhatEvictionGives(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	base, nodes := frozenWith(t, s, 6*mib)
	twin := create(t, s)
	own, err := twin.Put(Root, []Item{item(nodes[0].Name, 1, 6*mib)})
	check(t, err)
	_, err = twin.Adopt(&own[0], 0, base, &nodes[0])
	check(t, errors.Join(err, twin.Checkpoint()))
	s.Recount(base, twin)
	if one, both := s.Yield(base, base), s.Yield(base, twin); one > 4096 || both < 6*mib {
		t.Fatalf("a shared file yields %d from one of its owners and %d from both", one, both)
	}
	tiny, _ := frozenWith(t, s, slices.Repeat([]int{1}, 2000)...)
	uncounted := create(t, s)
	fill(t, uncounted, 1, 40<<10)
	if s.Yield(tiny) < 2000*sector+tiny.IndexBytes()*9/10 {
		t.Fatalf("the yield of %d lacks the index of %d", s.Yield(tiny), tiny.IndexBytes())
	}
	for _, gens := range [][]*Generation{{uncounted}, {tiny}, {base, twin}} {
		yield, before := s.Yield(gens...), s.RoomFor()
		for _, g := range gens {
			check(t, g.Evict())
		}
		if gained := s.RoomFor() - before; gained < yield {
			t.Errorf("a yield of %d gave %d", yield, gained)
		}
	}
}

func TestTheIndexShrinksAfterADrop(t *testing.T) {
	for _, how := range []string{"running", "restarted", "deleted key by key"} {
		t.Run(strings.ReplaceAll(how, " ", "-"), func(t *testing.T) {
			t.Parallel()
			opt := settings(t.TempDir())
			s := open(t, opt)
			kept, nodes := frozenWith(t, s, 100)
			g := create(t, s)
			listEmptyFiles(t, g, 20_000, 200)
			full := s.indexOnDisk()
			if how == "deleted key by key" {
				s.index.writing.Lock()
				check(t, s.index.deleteKeys(g.id))
				s.index.writing.Unlock()
			}
			check(t, g.Drop())
			if how != "running" {
				check(t, s.Close())
				s = open(t, opt)
				kept = s.Generations()[0]
			}
			writer := create(t, s)
			waitUntil(t, "the index to shrink", func() bool {
				s.index.cache.clear()
				check(t, errors.Join(readFile(kept, &nodes[0]), writer.SetDir(Root, manifest.Attr{Mode: dirAttr.Mode, Size: time.Now().UnixNano()}, false)))
				return s.indexOnDisk() < full/8
			})
			s.index.heldMu.RLock()
			defer s.index.heldMu.RUnlock()
			if s.index.held != nil || s.index.epoch.Load() != 1 {
				t.Fatal("removing the keys failed a read or a write")
			}
		})
	}
}

func TestAStateWithoutASizeIsEstimated(t *testing.T) {
	st, err := parseState(manifest.AppendUints(nil, 1001, 1, 512, 0, 1000, 1<<20, 10, 10<<10))
	check(t, err)
	if st.Files != 1000 || st.size.names < 50_000 || st.size.local == 0 || st.size.local > st.size.names/20 {
		t.Fatalf("%+v", st)
	}
}
