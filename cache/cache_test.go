package cache

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"stagefs/internal/config"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.checks", "20")
	goleak.VerifyTestMain(m)
}

type failer interface {
	Helper()
	Fatal(...any)
}

func check(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func settings(dir string) Options {
	return Options{Dir: dir, Capacity: config.Space{Bytes: 64 << 20}, Log: slog.New(slog.DiscardHandler)}
}

func open(t *testing.T, opt Options) *Store {
	t.Helper()
	s, err := Open(opt)
	check(t, err)
	t.Cleanup(func() { check(t, s.Close()) })
	return s
}

var dirAttr = manifest.Attr{Mode: syscall.S_IFDIR | 0o755}

func create(t failer, s *Store) *Generation {
	t.Helper()
	g, err := s.Create(dirAttr, func(uint32) ([]byte, error) { return []byte("{}"), nil })
	check(t, err)
	return g
}

func item(name string, ino uint64, size int) Item {
	return Item{Name: name, Attr: manifest.Attr{Mode: syscall.S_IFREG | 0o644, Nlink: 1, Ino: ino, Size: int64(size)}}
}

func content(n *Node) []byte {
	data := make([]byte, n.Size)
	_, _ = rand.NewChaCha8([32]byte{byte(n.Ino), byte(n.Ino >> 8)}).Read(data)
	return data
}

func keepFile(g *Generation, n *Node) error {
	for i, data := int64(0), content(n); i < manifest.Pieces(n.Size); i++ {
		piece := data[i*manifest.PieceSize:][:manifest.PieceLen(n.Size, i)]
		slot, err := g.Reserve(n, i)
		if err == nil {
			err = slot.Store(n, i, manifest.Describe(piece), piece)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func readFile(g *Generation, n *Node) error {
	data := make([]byte, n.Size)
	for i := range manifest.Pieces(n.Size) {
		if err := g.ReadPiece(n, i, slices.Clip(data[i*manifest.PieceSize:][:manifest.PieceLen(n.Size, i)]), 0); err != nil {
			return err
		}
	}
	if !bytes.Equal(data, content(n)) {
		return fmt.Errorf("%s has wrong bytes", n.Name)
	}
	return nil
}

func fill(t *testing.T, g *Generation, sizes ...int) []Node {
	t.Helper()
	var items []Item
	for i, size := range sizes {
		items = append(items, item(fmt.Sprintf("f%04d", i), uint64(i+1), size))
	}
	nodes, err := g.Put(Root, items)
	check(t, err)
	for i := range nodes {
		check(t, keepFile(g, &nodes[i]))
	}
	check(t, g.SetDir(Root, dirAttr, true))
	return nodes
}

func TestDirectoryAgainstAMap(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	rapid.Check(t, func(t *rapid.T) {
		g, model := create(t, s), map[string]Node{}
		defer func() { check(t, g.Drop()) }()
		names := func(t *rapid.T) []string {
			r := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
			set := map[string]bool{}
			for range rapid.SampledFrom([]int{1, 10, 700}).Draw(t, "count") {
				set[fmt.Sprint(r.IntN(3000))] = true
			}
			return slices.Sorted(maps.Keys(set))
		}
		t.Repeat(map[string]func(*rapid.T){
			"put": func(t *rapid.T) {
				var items []Item
				ino := rapid.Uint64Range(1, 2).Draw(t, "state")
				for _, name := range names(t) {
					items = append(items, item(name, ino, 1))
				}
				nodes, err := g.Put(Root, items)
				check(t, err)
				for _, n := range nodes {
					old, had := model[n.Name]
					if was, _ := g.Node(old.Serial); had && ((old.Ino == ino) != (old.Serial == n.Serial) || was.Stale == (old.Ino == ino)) {
						t.Fatalf("%s must get a new node exactly when it changes", n.Name)
					}
					model[n.Name] = n
				}
			},
			"remove": func(t *rapid.T) {
				gone := names(t)
				check(t, g.Remove(Root, gone))
				for _, name := range gone {
					if _, err := g.Lookup(Root, name); !errors.Is(err, ErrAbsent) {
						t.Fatalf("%s after its removal: %v", name, err)
					}
					delete(model, name)
				}
			},
			"forget": func(*rapid.T) { s.index.cache.clear() },
			"": func(t *rapid.T) {
				var listed []string
				check(t, g.Each(Root, func(e *Entry) error {
					if n, err := g.Lookup(Root, e.Name); err != nil || n != model[e.Name] || e.Node != n {
						t.Fatalf("%s is %+v (%v), want %+v", e.Name, n, err, model[e.Name])
					}
					listed = append(listed, e.Name)
					return nil
				}))
				if !slices.Equal(listed, slices.Sorted(maps.Keys(model))) || g.Totals().Files != int64(len(model)) {
					t.Fatalf("listed %d, counted %d, want %d", len(listed), g.Totals().Files, len(model))
				}
			},
		})
	})
}

func TestIndexIsRebuiltWithTheSameSerials(t *testing.T) {
	opt := settings(t.TempDir())
	s := open(t, opt)
	frozen, unfinished := create(t, s), create(t, s)
	nodes := fill(t, frozen, append(slices.Repeat([]int{700}, 600), 0, manifest.BlockSize+1, manifest.PieceSize+1)...)
	fill(t, unfinished, 1)
	check(t, frozen.Freeze(t.Context()))
	check(t, s.Close())
	check(t, os.RemoveAll(filepath.Join(opt.Dir, "index")))

	gens := open(t, opt).Generations()
	for _, want := range nodes {
		n, err := gens[0].Lookup(Root, want.Name)
		check(t, err)
		if n != want {
			t.Fatalf("got %+v, want %+v", n, want)
		}
		check(t, readFile(gens[0], &n))
	}
	if _, err := gens[1].Node(Root); !errors.Is(err, ErrStale) || !gens[0].Ready() {
		t.Fatalf("the open generation must be stale, and the frozen one ready: %v", err)
	}
}

func TestAnIndexBehindTheKernelLosesOpenGenerations(t *testing.T) {
	opt := settings(t.TempDir())
	opt.Commits = new(atomic.Uint64)
	s := open(t, opt)
	fill(t, create(t, s), 1)
	check(t, s.Close())
	s = open(t, opt)
	if _, err := s.Generations()[0].Node(Root); err != nil {
		t.Fatalf("after a clean close: %v", err)
	}
	check(t, s.Close())
	opt.Commits.Add(1)
	g := open(t, opt).Generations()[0]
	if _, err := g.Node(Root); !errors.Is(err, ErrStale) || !g.Lost() {
		t.Fatal("serials that the kernel may know could be given out again")
	}
}

func TestFreezeRefusesWhatIsNotLocal(t *testing.T) {
	g := create(t, open(t, settings(t.TempDir())))
	fill(t, g, 1)
	_, err := g.Put(Root, []Item{item("late", 9, 1)})
	check(t, err)
	if incomplete, ok := errors.AsType[*IncompleteError](g.Freeze(t.Context())); !ok || incomplete.Path != "late" || g.Ready() {
		t.Fatalf("got %v", incomplete)
	}
}

func TestSharingCountsOnceAndSparseSegmentsAreCopied(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	base := create(t, s)
	twins := fill(t, base, slices.Repeat([]int{1 << 20}, 8)...)
	check(t, base.Freeze(t.Context()))
	for count, wantMiB := range map[int]int64{1: 1, 7: 0} {
		g := create(t, s)
		var nodes []Node
		for _, twin := range twins[:count] {
			added, err := g.Put(Root, []Item{{Name: twin.Name, Attr: twin.Attr}})
			check(t, err)
			if adopted, err := g.Adopt(&added[0], 0, base, &twin); !adopted || err != nil {
				t.Fatalf("adopted %v: %v", adopted, err)
			}
			nodes = append(nodes, added[0])
		}
		check(t, errors.Join(g.SetDir(Root, dirAttr, true), g.Freeze(t.Context())))
		s.Recount(base, g)
		if own, both := g.Freeable()>>20, (base.Charge()+g.Charge())>>20; own != wantMiB || both != 8+wantMiB {
			t.Fatalf("with %d of 8 files it has %d MiB of its own, and both have %d", count, own, both)
		}
		check(t, errors.Join(readFile(g, &nodes[0]), g.Drop()))
	}
}

func TestANewGenerationIsNotLostToOneWhoLooksAtIt(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	ctx, stop := context.WithCancel(t.Context())
	var watchers sync.WaitGroup
	defer watchers.Wait()
	defer stop()
	for range 4 {
		watchers.Go(func() {
			for ctx.Err() == nil {
				for _, g := range s.Generations() {
					g.Totals()
				}
			}
		})
	}
	for i := range 100 {
		g := create(t, s)
		if g.Lost() {
			t.Fatalf("generation %d was lost as it was made", i)
		}
		check(t, g.Drop())
	}
}

func TestCapacityIsAHardLimit(t *testing.T) {
	opt := settings(t.TempDir())
	opt.Capacity.Bytes = 8 << 20
	s := open(t, opt)
	g := create(t, s)
	nodes, err := g.Put(Root, []Item{item("big", 1, 5*manifest.PieceSize)})
	check(t, err)
	if err := keepFile(g, &nodes[0]); !errors.Is(err, ErrNoRoom) || g.Totals().LocalBytes == 0 || s.Usage().Used > opt.Capacity.Bytes {
		t.Fatalf("%v, with %+v", err, s.Usage())
	}
}

func TestDamageIsFoundAndRepairedInPlace(t *testing.T) {
	g := create(t, open(t, settings(t.TempDir())))
	nodes := fill(t, g, 100_000, manifest.PieceSize+9)
	check(t, g.Freeze(t.Context()))
	for i, name := range []string{segmentName(g.segmentID(1)), dataFile{nodes[1].Serial, true}.name()} {
		g.SetSound(g.Sightings())
		check(t, os.Truncate(g.path(name), 50_000))
		if err := readFile(g, &nodes[i]); !errors.Is(err, ErrDamaged) || g.Ready() {
			t.Fatalf("%s: %v", name, err)
		}
		check(t, errors.Join(keepFile(g, &nodes[i]), readFile(g, &nodes[i])))
		if _, ok := g.OpenBacking(&nodes[1]); ok {
			t.Fatal("a damaged generation gave a file to be read unchecked")
		}
	}
}

func TestOpenRefuses(t *testing.T) {
	for name, c := range map[string]struct {
		prepare func(opt Options) error
		class   fault.Class
		says    string
	}{
		"a second user": {func(opt Options) error { open(t, opt); return nil }, fault.NoSpace, "in use"},
		"a newer format": {func(opt Options) error {
			return os.WriteFile(filepath.Join(opt.Dir, "format"), fmt.Appendf(nil, "%s%d\n", formatPrefix, Format+1), 0o600)
		}, fault.Usage, "newer"},
		"someone's files": {func(opt Options) error { return os.Mkdir(filepath.Join(opt.Dir, "index"), 0o700) }, fault.Usage, "no cache"},
	} {
		opt := settings(t.TempDir())
		check(t, c.prepare(opt))
		if _, err := Open(opt); fault.Of(err) != c.class || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzIndexRecords(f *testing.F) {
	node := Node{Parent: 1, Name: "a", Attr: item("", 5, 9).Attr}
	f.Add([]byte(makePage([][]byte{node.record(), nil, linkRecord(7, "name")})))
	f.Add([]byte((&state{next: 3}).page()))
	f.Fuzz(func(t *testing.T, data []byte) {
		p := page(data)
		if again := makePage(p.records()); len(data) < 1<<12 && !slices.EqualFunc(again.records(), p.records(), bytes.Equal) {
			t.Fatal("a page does not survive a round trip")
		}
		if i := after(p, "name"); i > p.len() {
			t.Fatalf("position %d of %d", i, p.len())
		}
		for _, record := range append(p.records(), data) {
			if n, err := parseNode(1, record); err == nil {
				if again, err := parseNode(1, n.record()); err != nil || again != n {
					t.Fatalf("%+v became %+v: %v", n, again, err)
				}
			}
		}
		if s, err := parseState(p); err == nil {
			if again, err := parseState(s.page()); err != nil || again != s {
				t.Fatalf("%+v became %+v: %v", s, again, err)
			}
		}
	})
}
