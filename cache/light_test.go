package cache

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func createLight(t *testing.T, s *Store) *Generation {
	t.Helper()
	g, err := s.CreateLight(dirAttr, func(_ uint32, sequence uint64) ([]byte, error) { return fmt.Append(nil, sequence), nil })
	check(t, err)
	return g
}

// afterKill returns a copy of an open cache, as the next process would find it.
func afterKill(t *testing.T, s *Store) Options {
	t.Helper()
	dir := t.TempDir()
	for _, name := range []string{"gen", "index"} {
		check(t, os.MkdirAll(filepath.Join(dir, name), 0o700))
	}
	check(t, os.CopyFS(filepath.Join(dir, "gen"), os.DirFS(s.path("gen"))))
	logs, err := filepath.Glob(s.path("index", "*.mem"))
	check(t, err)
	for _, path := range append(logs, s.path("index", "MANIFEST"), s.path("format"), s.path("generation")) {
		data, err := os.ReadFile(path)
		check(t, err)
		check(t, os.WriteFile(filepath.Join(dir, path[len(s.dir):]), data, 0o600))
	}
	return settings(dir)
}

func wantInGen(t *testing.T, s *Store, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(s.path("gen"))
	check(t, err)
	var names []string
	for _, e := range entries {
		names = append(names, e.Name())
	}
	if !slices.Equal(names, want) {
		t.Fatalf("gen/ holds %q, want %q", names, want)
	}
}

func TestLightGenerationsBecomeDurableWhenTheyMust(t *testing.T) {
	opt, steps := settings(t.TempDir()), map[string]int{}
	counts := make(chan map[string]int, 1)
	counts <- steps
	opt.Step = func(name string) error {
		steps := <-counts
		steps[name]++
		counts <- steps
		return nil
	}
	s := open(t, opt)
	saved, filled, evicted, dropped := createLight(t, s), createLight(t, s), createLight(t, s), createLight(t, s)
	check(t, errors.Join(evicted.Evict(), dropped.Drop()))
	wantInGen(t, s, "1.light", "2.light", "3.light-evicted")
	if steps := <-counts; steps["save the generation counter"] != 1 || steps["make a folder"] != 0 || s.Count() != 3 {
		t.Errorf("%d generations took the steps %v", s.Count(), steps)
	}
	counts <- steps
	fill(t, filled, 10)
	check(t, errors.Join(saved.SaveRecord([]byte("new")), filled.Checkpoint(), evicted.SaveRecord(nil)))
	wantInGen(t, s, "1", "2", "3.evicted")
	check(t, s.Close())
	s = open(t, opt)
	if gens := s.Generations(); string(gens[0].Record()) != "new" || gens[1].Totals().LocalBytes != 10 || createLight(t, s).ID() != 5 {
		t.Fatal("a restart lost a record or data, or skipped a number")
	}
}

func TestLightGenerationsSurviveAKill(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	g, evicted, dropped := createLight(t, s), createLight(t, s), createLight(t, s)
	nodes, err := g.Put(Root, []Item{item("a", 1, 1)})
	check(t, errors.Join(err, evicted.Evict(), dropped.Drop(), os.Mkdir(g.dir(), 0o700))) // killed while making its folder
	s = open(t, afterKill(t, s))
	gens := s.Generations()
	n, err := gens[0].Lookup(Root, "a")
	check(t, err)
	if n != nodes[0] || string(gens[0].Record()) != "1" || len(gens) != 2 || !gens[1].Evicted() || createLight(t, s).ID() <= dropped.ID() {
		t.Fatalf("found %+v in %d generations", n, len(gens))
	}
}

func TestLightGenerationsGoQuietlyInAPowerCut(t *testing.T) {
	s := open(t, settings(t.TempDir()))
	for range 4 {
		createLight(t, s)
	}
	opt := afterKill(t, s)
	var log bytes.Buffer
	opt.Log = slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))
	check(t, errors.Join(os.RemoveAll(opt.Dir+"/index"), os.Truncate(opt.Dir+"/gen/2.light", 0),
		os.WriteFile(opt.Dir+"/gen/3.light", make([]byte, 5), 0o600), os.Remove(opt.Dir+"/gen/4.light")))
	s = open(t, opt)
	s.Usage()
	wantInGen(t, s, "1.light")
	lost, next := s.Generations()[0].Lost(), createLight(t, s).ID()
	check(t, s.Close())
	if !lost || next <= 4 || log.Len() > 0 {
		t.Fatalf("lost: %t, the next ID: %d, logged: %s", lost, next, &log)
	}
}

func TestIDsWrapAndSkipThoseInUse(t *testing.T) {
	opt := settings(t.TempDir())
	s := open(t, opt)
	base, nodes := frozenWith(t, s, 100<<10)
	heir := create(t, s)
	own, err := heir.Put(Root, []Item{item(nodes[0].Name, 1, 100<<10)})
	check(t, err)
	_, err = heir.Adopt(&own[0], 0, base, &nodes[0]) // the segment keeps the ID 1 in its name
	check(t, errors.Join(err, base.Drop(), createLight(t, s).Drop(), s.Close()))
	check(t, os.WriteFile(opt.Dir+"/generation", fmt.Appendf(nil, "%010d\n", maxGeneration), 0o600))
	for _, want := range []struct {
		id       uint32
		sequence uint64
	}{{maxGeneration, maxGeneration}, {3, maxGeneration + 3}, {4, maxGeneration + 4}} {
		s = open(t, opt)
		if g := createLight(t, s); g.ID() != want.id || string(g.Record()) != fmt.Sprint(want.sequence) {
			t.Fatalf("got ID %d and sequence %s, want %+v", g.ID(), g.Record(), want)
		}
		check(t, s.Close())
	}
}

func TestAnIDWithKeysToReclaimIsNotGivenOut(t *testing.T) {
	opt := settings(t.TempDir())
	s := open(t, opt)
	create(t, s)
	check(t, s.Close())
	check(t, errors.Join(os.RemoveAll(s.path("gen")), os.Remove(s.path("generation"))))

	s = open(t, opt)
	check(t, s.index.findOrphans())
	g := create(t, s)
	check(t, s.index.reclaim())
	s.index.cache.clear()
	check(t, second(g.Node(Root)))
}
