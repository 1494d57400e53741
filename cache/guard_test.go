package cache

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/manifest"
)

func put(t *testing.T, g *Generation, dir uint64, item Item) Node {
	t.Helper()
	nodes, err := g.Put(dir, []Item{item})
	check(t, err)
	return nodes[0]
}

func keepPiece(t *testing.T, g *Generation, n *Node, i int64) {
	t.Helper()
	slot, err := g.Reserve(n, i)
	check(t, err)
	check(t, storePiece(slot, n, i))
}

func storePiece(slot *Slot, n *Node, i int64) error {
	data := content(n)[i*manifest.PieceSize:][:manifest.PieceLen(n.Size, i)]
	return slot.Store(n, i, manifest.Describe(data), data)
}

func TestProtectionKeepsWhatWasStaged(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	file := func(size int) manifest.Attr { return item("", 5, size).Attr }
	announce := func(g *Generation, n *Node) {
		check(t, g.Expect([]Expected{{n.Serial, []manifest.Piece{manifest.Describe(content(n))}}}))
	}
	kinds := map[string]struct {
		attr  manifest.Attr
		stage func(*Generation, *Node)
		kept  bool
	}{
		"a local file":      {file(9), func(g *Generation, n *Node) { keepPiece(t, g, n, 0) }, true},
		"a half-local file": {file(manifest.PieceSize + 1), func(g *Generation, n *Node) { keepPiece(t, g, n, 1) }, true},
		"a file that was shed": {file(9), func(g *Generation, n *Node) {
			keepPiece(t, g, n, 0)
			check(t, second(g.Shed(nil)))
			announce(g, n)
		}, true},
		"a file that was shed before the lease": {file(9), func(g *Generation, n *Node) {
			keepPiece(t, g, n, 0)
			check(t, second(g.Shed(nil)))
			g.SetSheds(1, 1)
		}, false},
		"a published file":       {file(9), announce, false},
		"a file on another node": {file(9), func(g *Generation, _ *Node) { g.SetSpread(true) }, true},
		"an empty file":          {file(0), nil, true},
		"a link":                 {manifest.Attr{Mode: syscall.S_IFLNK, Target: "t"}, nil, true},
		"a listed directory":     {dirAttr, func(g *Generation, n *Node) { check(t, g.SetDir(n.Serial, dirAttr, true)) }, true},
		"a directory of one":     {dirAttr, func(g *Generation, n *Node) { put(t, g, n.Serial, item("f", 6, 1)) }, true},
		"a file at the source":   {file(9), nil, false},
		"an unknown directory":   {dirAttr, nil, false},
		"a refused link":         {manifest.Attr{Mode: syscall.S_IFLNK, Target: "/t", Leaves: true, Refused: true}, nil, false},
	}
	routes := map[string]func(g *Generation, n *Node) error{
		"put":    func(g *Generation, _ *Node) error { return second(g.Put(Root, []Item{item("name", 77, 3)})) },
		"remove": func(g *Generation, _ *Node) error { return g.Remove(Root, []string{"name"}) },
		"retire": func(g *Generation, n *Node) error { return g.Retire(n.Serial) },
		"link": func(g *Generation, _ *Node) error {
			return g.Link(Root, "name", put(t, g, Root, item("z", 78, 3)).Serial)
		},
	}
	g := create(t, s)
	for kind, c := range kinds {
		for route, change := range routes {
			n := put(t, g, Root, Item{Name: "name", Attr: c.attr})
			if c.stage != nil {
				c.stage(g, &n)
			}
			g.Protect(true)
			check(t, change(g, &n))
			now, err := g.Lookup(Root, "name")
			if kept := err == nil && now.Serial == n.Serial && !now.Stale; kept != c.kept || g.Behind(Root) != c.kept {
				t.Errorf("%s by %s: kept %v, noted %v", kind, route, kept, g.Behind(Root))
			}
			g.Protect(false)
			g.SetSpread(false)
			g.SetSheds(0, 0)
			g.ClearBehind(Root)
			check(t, g.Remove(Root, []string{"name"}))
		}
	}
}

func second[T any](_ T, err error) error { return err }

func TestAProtectedListedDirectoryStaysAsItIs(t *testing.T) {
	g := create(t, open(t, settings(t.TempDir())))
	dir := put(t, g, Root, Item{Name: "d", Attr: dirAttr})
	check(t, g.SetDir(dir.Serial, dirAttr, true))
	g.Protect(true)
	read, changed := dirAttr, dirAttr
	read.Atime.Sec, changed.Mtime.Sec = 1, 1
	check(t, g.SetDir(dir.Serial, read, true))
	if g.Withheld() {
		t.Fatal("an access time counts as a change")
	}
	put(t, g, Root, Item{Name: "d", Attr: changed})
	put(t, g, dir.Serial, item("new", 1, 1))
	check(t, g.SetDir(dir.Serial, changed, false))
	now, err := g.Node(dir.Serial)
	check(t, err)
	if _, err := g.Lookup(dir.Serial, "new"); !errors.Is(err, ErrAbsent) || !now.Listed || now.Attr != dirAttr || !g.Withheld() {
		t.Fatalf("%+v; the new name: %v", now, err)
	}
}

func dataSizes(t *testing.T, g *Generation) (sizes []int64) {
	t.Helper()
	check(t, g.eachDataFile(func(_ string, st *unix.Stat_t) error {
		sizes = append(sizes, st.Size)
		return nil
	}))
	return sizes
}

// Each slot stands for a fetch that hangs on the NAS until the freeze is over.
func TestSlotsFromBeforeAFreezeAreVoid(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	g := create(t, s)
	nodes := fill(t, g, 1000)
	late := put(t, g, Root, item("late", 9, 50_000))
	unwritten, err := g.Reserve(&late, 0)
	check(t, err)
	written, err := g.Reserve(&late, 0)
	check(t, errors.Join(err, written.Write(content(&late)), g.Remove(Root, []string{"late"}), g.Freeze(t.Context())))
	sizes := dataSizes(t, g)

	for _, err := range []error{storePiece(unwritten, &late, 0), written.Commit(&late, 0, manifest.Describe(content(&late)))} {
		if !errors.Is(err, ErrNoRoom) {
			t.Fatalf("got %v", err)
		}
	}
	if got := dataSizes(t, g); !slices.Equal(got, sizes) || g.fresh.totals() != (Totals{}) {
		t.Fatalf("the frozen files were %v, and are %v", sizes, got)
	}
	check(t, readFile(g, &nodes[0]))
}

func TestAFreezeWaitsForAWriteAndAdmitsNoOther(t *testing.T) {
	opt := settings(t.TempDir())
	var g, base *Generation
	var late, twin Node
	var armed, tried atomic.Bool
	opt.Step = func(name string) error {
		if name == "sync the manifest" && armed.Load() {
			adopted, err := g.Adopt(&late, 0, base, &twin)
			if _, refused := g.Reserve(&late, 0); adopted || err != nil || !errors.Is(refused, ErrNoRoom) {
				t.Errorf("during the freeze: adopted %v (%v), a slot: %v", adopted, err, refused)
			}
			tried.Store(true)
		}
		return nil
	}
	s := open(t, opt)
	g, base = create(t, s), create(t, s)
	twin = fill(t, base, 1000)[0]
	check(t, base.Freeze(t.Context()))
	late = put(t, g, Root, Item{Name: "late", Attr: twin.Attr})
	slot, err := g.Reserve(&late, 0)
	check(t, errors.Join(err, g.Remove(Root, []string{"late"}), g.SetDir(Root, dirAttr, true)))

	slot.Target(content(&late)) // an engine's write is now with the kernel
	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := g.Freeze(brief); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("a freeze beside a write: %v", err)
	}
	check(t, slot.Written(nil))
	armed.Store(true)
	check(t, g.Freeze(t.Context()))
	if !tried.Load() {
		t.Fatal("nothing was tried during the freeze")
	}
	slot.Abort()
}

func TestPresence(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	for _, state := range []string{"open", "frozen", "frozen without an inventory"} {
		for harm, do := range map[string]func(g *Generation, large *Node) error{
			"none":           func(*Generation, *Node) error { return nil },
			"a lost segment": func(g *Generation, _ *Node) error { return os.Remove(g.path(segmentName(g.segmentID(1)))) },
			"a short file": func(g *Generation, n *Node) error {
				return os.Truncate(g.path(dataFile{n.Serial, true}.name()), n.Size-1)
			},
		} {
			g := create(t, s)
			nodes := fill(t, g, 1000, manifest.PieceSize+1)
			if state != "open" {
				check(t, g.Freeze(t.Context()))
			}
			if state == "frozen without an inventory" {
				check(t, os.Remove(g.path(inventoryName)))
			}
			check(t, do(g, &nodes[1]))
			present, err := g.CheckPresence(t.Context())
			check(t, err)
			if present != (harm == "none") || g.Damaged() == present {
				t.Errorf("%s with %s: present %v, damaged %v", state, harm, present, g.Damaged())
			}
			if state != "open" && present { // from now on the entries are not read
				check(t, os.Truncate(g.path(manifestName), 0))
				check(t, second(g.CheckPresence(t.Context())))
			}
			check(t, g.Drop())
		}
	}
}

func TestAnInventoryIsVersionedAndNeverCondemnsAlone(t *testing.T) {
	g := create(t, open(t, settings(t.TempDir())))
	fill(t, g, 1000)
	check(t, g.Freeze(t.Context()))
	for _, wrong := range [][]byte{[]byte("torn"), inventory{{id: 99}: {end: 1}}.encode()} {
		check(t, os.WriteFile(g.path(inventoryName), wrong, 0o600))
		if present, err := g.CheckPresence(t.Context()); !present || err != nil {
			t.Fatalf("with %q: %v, %v", wrong, present, err)
		}
	}
	newer := manifest.AppendUints([]byte(inventoryMagic), inventoryVersion+1)
	check(t, os.WriteFile(g.path(inventoryName), binary.LittleEndian.AppendUint32(newer, manifest.CRC(newer)), 0o600))
	if _, err := g.CheckPresence(t.Context()); !errors.Is(err, manifest.ErrNewer) {
		t.Fatalf("got %v", err)
	}
}
