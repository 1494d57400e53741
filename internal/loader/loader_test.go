package loader

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/fault"
)

// tree has 20 files of 1,000 bytes and a link to one, among things that a loader must leave alone.
func tree(t *testing.T) string {
	root := t.TempDir()
	for i := range 21 {
		path := filepath.Join(root, fmt.Sprintf("d%d/f%d", i%4, i))
		if i == 20 {
			path = filepath.Join(root, ".snapshot/old")
		}
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, make([]byte, 1000), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	err := errors.Join(syscall.Mkfifo(root+"/fifo", 0o600), os.Symlink("fifo", root+"/to-fifo"), os.Symlink(".", root+"/loop"), os.Symlink("d0/f0", root+"/link"))
	if err != nil {
		t.Fatal(err)
	}
	return root
}

func TestListReadAndStat(t *testing.T) {
	root := tree(t)
	l, err := List(t.Context(), root, 100)
	if err != nil || !l.Complete || l.Files != 21 || len(l.Paths) != 21 {
		t.Fatalf("got %+v, %v", l, err)
	}
	if few, err := List(t.Context(), root, 5); err != nil || few.Files != 21 || len(slices.Compact(few.Paths)) != 5 {
		t.Errorf("a sample is %+v, %v", few, err)
	}
	p := Pattern{Workers: 3, BatchSize: 4, Epochs: 2, Shuffle: true, Cold: true}
	r, err := Read(t.Context(), root, append(l.Paths, "gone"), p)
	if err != nil || r.Files != 42 || r.Bytes != 42_000 || r.Errors != 2 || r.P50Seconds <= 0 || r.P99Seconds < r.P50Seconds {
		t.Errorf("got %+v, %v", r, err)
	}
	p.ReadBytes = 300
	if r, err := Read(t.Context(), root, l.Paths, p); err != nil || r.Bytes != 42*300 {
		t.Errorf("in pieces, got %+v, %v", r, err)
	}
	if s, err := Stat(t.Context(), root, l.Paths, 3); err != nil || s.MeanBytes != 1000 || s.PerSecond <= 0 {
		t.Errorf("got %+v, %v", s, err)
	}
}

func TestRootsThatAreNoTree(t *testing.T) {
	root := tree(t)
	if l, err := List(t.Context(), root+"/d0/f0", 1); err != nil || !slices.Equal(l.Paths, []string{"."}) {
		t.Errorf("a file gave %+v, %v", l, err)
	}
	for _, path := range []string{root + "/missing", t.TempDir()} {
		if _, err := List(t.Context(), path, 1); fault.Of(err) != fault.NotFound {
			t.Errorf("%s gave %v", path, err)
		}
	}
}

func TestAStuckWorkerDoesNotHoldTheCall(t *testing.T) {
	stuck := make(chan struct{})
	defer close(stuck)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	var counts tally
	Pattern{Workers: 2, BatchSize: 1, Epochs: 1}.train(ctx, []string{"a", "b", "c"}, &counts, func() func(string) error {
		return func(string) error { <-stuck; return nil }
	})
	if _, _, err := counts.close("/nas"); fault.Of(err) != fault.Unavailable {
		t.Errorf("got %v", err)
	}
}

func TestComputeIsNotStall(t *testing.T) {
	p := Pattern{Workers: 1, BatchSize: 2, Epochs: 1, Compute: 10 * time.Millisecond}
	elapsed, stalled := p.train(t.Context(), make([]string, 6), new(tally), func() func(string) error { return func(string) error { return nil } })
	if elapsed-stalled < 3*p.Compute {
		t.Errorf("3 batches took %v, of which %v stalled", elapsed, stalled)
	}
}

func TestArithmetic(t *testing.T) {
	// The root has 5 files and 1,000 directories, of which 10 were read and held 13,000 files.
	if got := estimate([]level{{opened: 1, dirs: 1000, files: 5}, {opened: 10, files: 13_000}}); got != 1_300_005 {
		t.Errorf("estimated %d files", got)
	}
	sorted := []time.Duration{1e9, 2e9, 3e9, 4e9}
	if p50, p99 := percentile(sorted, 0.5), percentile(sorted, 0.99); p50 != 2 || p99 != 4 {
		t.Errorf("p50 is %v and p99 %v", p50, p99)
	}
}
