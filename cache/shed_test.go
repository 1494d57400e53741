package cache

import (
	"bytes"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/manifest"
)

const largeSize = manifest.PieceSize + 5000

func oddInodes(n *Node) (bool, error) { return n.Ino%2 == 1, nil }

func TestShedFreesAllButWhatIsWanted(t *testing.T) {
	for name, wanted := range map[string]Picker{"some": oddInodes, "none": nil} {
		t.Run(name, func(t *testing.T) {
			opt := settings(t.TempDir())
			s := open(t, opt)
			g := create(t, s)
			nodes := fill(t, g, 700, 700, 900, 1<<20, 100_000, 1<<20, largeSize, largeSize)
			check(t, g.Checkpoint())
			before := g.Freeable()
			surplus, err := g.Surplus(wanted)
			check(t, err)
			freed, err := g.Shed(wanted)
			check(t, err)
			if surplus > freed || surplus < 4<<20-64<<10 || before-g.Freeable() != freed || g.Charge() != g.Freeable() {
				t.Fatalf("a surplus of %d; freed %d of %d, and %d are left and %d charged", surplus, freed, before, g.Freeable(), g.Charge())
			}

			check(t, s.Close())
			g = open(t, opt).Generations()[0]
			var want Totals
			for i := range nodes {
				n := &nodes[i]
				want.add(Totals{Files: 1, Bytes: n.Size}, 1)
				if wanted != nil && n.Ino%2 == 1 {
					want.add(Totals{LocalFiles: 1, LocalBytes: n.Size}, 1)
					check(t, readFile(g, n))
				} else if _, known, _ := g.Piece(n, 0); !known || !errors.Is(readFile(g, n), ErrNotLocal) {
					t.Fatalf("%s must lose its data and keep its checksums", n.Name)
				}
			}
			if g.Totals() != want {
				t.Fatalf("has %+v, want %+v", g.Totals(), want)
			}
			for i := range nodes {
				check(t, errors.Join(keepFile(g, &nodes[i]), readFile(g, &nodes[i])))
			}
			check(t, g.Freeze(t.Context()))
			if !g.Ready() {
				t.Fatal("not ready after it was filled again")
			}
		})
	}
}

func TestShedGivesBackTheRoomOfSlotsOnce(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	g := create(t, s)
	reserve := func() *Slot {
		slot, err := g.ReservePacked(1 << 20)
		check(t, err)
		return slot
	}
	wantReserved := func(when string, want int64) {
		t.Helper()
		s.space.mu.Lock()
		defer s.space.mu.Unlock()
		if s.space.reserved != want {
			t.Errorf("%s, %d bytes are reserved, want %d", when, s.space.reserved, want)
		}
	}
	void := reserve()
	check(t, void.Write(make([]byte, 1<<20)))
	_, err := g.Shed(nil)
	check(t, err)
	wantReserved("after the shed", 0)
	later := reserve()
	void.Abort()
	wantReserved("once the void slot has ended", 1<<20)
	later.Abort()
	wantReserved("once both have", 0)
}

func TestSlotThatOutlivesItsGenerationGivesItsRoomBackOnce(t *testing.T) {
	for name, shedsFirst := range map[string]bool{"taken before a shed": false, "taken after one": true} {
		t.Run(name, func(t *testing.T) {
			s := open(t, settings(t.TempDir()))
			g := create(t, s)
			shedIf := func(due bool) {
				if due {
					_, err := g.Shed(nil)
					check(t, err)
				}
			}
			shedIf(shedsFirst)
			slot, err := g.ReservePacked(1 << 20)
			check(t, err)
			shedIf(!shedsFirst)
			check(t, g.Drop())
			slot.Abort()

			s.space.mu.Lock()
			defer s.space.mu.Unlock()
			if s.space.reserved != 0 {
				t.Errorf("%d bytes are reserved, want 0", s.space.reserved)
			}
		})
	}
}

func TestShedLeavesSharedFilesWhole(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	base, g := create(t, s), create(t, s)
	twins := fill(t, base, 1<<20, 1<<20, 1, largeSize)
	check(t, base.Freeze(t.Context()))
	for i := range twins {
		n := put(t, g, Root, Item{Name: twins[i].Name, Attr: twins[i].Attr})
		check(t, second(g.Adopt(&n, 0, base, &twins[i])))
	}
	s.Recount(base, g)
	for _, wanted := range []Picker{oddInodes, nil} {
		surplus, err := g.Surplus(wanted)
		check(t, err)
		if freed, err := g.Shed(wanted); err != nil || freed != 0 || surplus != 0 {
			t.Fatalf("freed %d of %d: %v", freed, surplus, err)
		}
		for i := range twins {
			check(t, readFile(base, &twins[i]))
		}
	}
	if base.Charge() != base.Freeable() {
		t.Fatalf("the base is charged %d of its %d", base.Charge(), base.Freeable())
	}
}

func TestShedBesideAPassthroughOpenAndAHungFetch(t *testing.T) {
	g := create(t, open(t, settings(t.TempDir())))
	whole := fill(t, g, largeSize)[0]
	half := put(t, g, Root, item("half", 9, largeSize))
	keepPiece(t, g, &half, 0)
	hung, err := g.Reserve(&half, 1)
	check(t, err)
	fd, ok := g.OpenBacking(&whole)
	if !ok {
		t.Fatal("no passthrough")
	}
	backing := os.NewFile(uintptr(fd), "backing")
	defer backing.Close()

	check(t, second(g.Shed(nil)))
	var st unix.Stat_t
	check(t, unix.Fstat(hung.file.fd, &st))
	if st.Blocks != 0 {
		t.Errorf("the hung fetch keeps %d blocks", st.Blocks)
	}
	if err := storePiece(hung, &half, 1); !errors.Is(err, ErrNoRoom) || g.Totals().LocalBytes != 0 {
		t.Errorf("the hung fetch: %v", err)
	}
	if data, err := io.ReadAll(backing); err != nil || !bytes.Equal(data, content(&whole)) {
		t.Errorf("the open file has other bytes: %v", err)
	}
	if _, ok := g.OpenBacking(&whole); ok || g.Damaged() {
		t.Error("a shed file must be a plain miss")
	}
}

func TestShedStoppedAtEachStepLeavesNoPieceWithoutItsData(t *testing.T) {
	for failAt, stopped := int64(1), true; stopped; failAt++ {
		opt := settings(t.TempDir())
		var left atomic.Int64
		var synced atomic.Bool
		opt.Step = func(name string) error {
			if name == "shed data" && !synced.Load() {
				t.Error("data goes before the index is synced")
			}
			if name != "write the index" && name != "sync the index" && name != "shed data" {
				return nil
			}
			synced.Store(name != "write the index")
			if name != "write the index" && left.Add(-1) == 0 {
				return unix.EIO
			}
			return nil
		}
		s := open(t, opt)
		g := create(t, s)
		nodes := fill(t, g, 50_000, 50_000, 700, largeSize)
		check(t, g.Checkpoint())
		left.Store(failAt)
		_, err := g.Shed(oddInodes)
		stopped = err != nil
		left.Store(0)
		check(t, s.Close())

		opt.Step = nil
		g = open(t, opt).Generations()[0]
		for i := range nodes {
			if err := readFile(g, &nodes[i]); err != nil && (i%2 == 0 || !errors.Is(err, ErrNotLocal)) {
				t.Fatalf("step %d, %s: %v", failAt, nodes[i].Name, err)
			}
		}
		check(t, second(g.Shed(nil)))
		if len(dataSizes(t, g)) > 0 {
			t.Fatalf("step %d: the next shed leaves files", failAt)
		}
	}
}

func TestReadersAndFetchersSeeNoDamageDuringSheds(t *testing.T) {
	g := create(t, open(t, settings(t.TempDir())))
	nodes := fill(t, g, 700, 50_000, 700, largeSize)
	var done atomic.Bool
	var group sync.WaitGroup
	for i := range nodes {
		group.Go(func() {
			for n := &nodes[i]; !done.Load(); {
				err := readFile(g, n)
				if errors.Is(err, ErrNotLocal) {
					err = keepFile(g, n)
				}
				if err != nil && !errors.Is(err, ErrNoRoom) {
					t.Errorf("%s: %v", n.Name, err)
					return
				}
				if fd, ok := g.OpenBacking(n); ok {
					_ = unix.Close(fd)
				}
				time.Sleep(100 * time.Microsecond)
			}
		})
	}
	var err error
	for i := 0; i < 20 && err == nil; i++ {
		_, err = g.Shed([]Picker{oddInodes, nil}[i%2])
		time.Sleep(5 * time.Millisecond)
	}
	done.Store(true)
	group.Wait()
	if present, failed := g.CheckPresence(t.Context()); !present || g.Damaged() || errors.Join(err, failed) != nil {
		t.Fatalf("present %v, damaged %v: %v", present, g.Damaged(), errors.Join(err, failed))
	}
}

// The kernel's open files outlive a kill, which the index's word that a file is whole may not.
func TestShedLeavesAnOpenFileThatTheIndexForgotWasWhole(t *testing.T) {
	opt := settings(t.TempDir())
	s := open(t, opt)
	g := create(t, s)
	n := fill(t, g, largeSize)[0]
	fd, ok := g.OpenBacking(&n)
	if !ok {
		t.Fatal("no passthrough")
	}
	backing := os.NewFile(uintptr(fd), "backing")
	defer backing.Close()
	check(t, g.Checkpoint())
	check(t, g.change(func(e *edit) error { return e.forgetPiece(&n, head) }))
	check(t, s.Close())

	check(t, second(open(t, opt).Generations()[0].Shed(nil)))
	if data, err := io.ReadAll(backing); err != nil || !bytes.Equal(data, content(&n)) {
		t.Errorf("the open file has %d of its %d bytes: %v", len(data), n.Size, err)
	}
}

// After a power cut the index on the disk would call the new file whole, and the kernel would serve its holes.
func TestAShedFileIsNotBegunAgainWhileTheDiskCallsItWhole(t *testing.T) {
	opt := settings(t.TempDir())
	var full atomic.Bool
	opt.Step = func(name string) error {
		if name == "write the index" && full.Load() {
			return unix.ENOSPC
		}
		return nil
	}
	s := open(t, opt)
	g := create(t, s)
	n := fill(t, g, largeSize)[0]
	check(t, g.Checkpoint())
	full.Store(true)
	if freed, err := g.Shed(nil); err != nil || freed < largeSize {
		t.Fatalf("freed %d on a full disk: %v", freed, err)
	}
	if err := keepFile(g, &n); !errors.Is(err, ErrNoRoom) || len(dataSizes(t, g)) > 0 {
		t.Fatalf("the file was begun again: %v", err)
	}
	full.Store(false)
	s.index.resume()
	check(t, errors.Join(keepFile(g, &n), readFile(g, &n)))
}
