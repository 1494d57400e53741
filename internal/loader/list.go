// Package loader reads a tree as a dataloader does, and measures it.
//
// Every call returns when its context ends, also on a hung NAS. A system call
// cannot be cancelled, so its goroutine is then left behind: this package is
// for commands that exit soon after.
package loader

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"stagefs/internal/fault"
	"stagefs/internal/text"
)

const listers = 16

// Listing is all of a tree's regular files, or a sample of them.
type Listing struct {
	Paths    []string // relative to the root, sorted; "." for a root that is a file
	Files    int64    // in the whole tree: a count if Complete, else an estimate
	Complete bool
}

// level counts what the directories at one depth held.
type level struct{ opened, dirs, files float64 }

type pending struct {
	path  string
	depth int
}

type walk struct {
	root string
	keep int

	mu       sync.Mutex // guards the rest
	random   *rand.Rand
	frontier []pending
	levels   []level
	paths    []string
	seen     int64
	err      error // the first
}

// List walks root until it is done or ctx ends, and keeps a uniform sample of at most keep paths.
// It takes directories in random order, so that a part of the walk says something about the whole.
func List(ctx context.Context, root string, keep int) (Listing, error) {
	w := &walk{root: root, keep: keep, random: rand.New(rand.NewPCG(1, 1)), frontier: []pending{{".", 0}}}
	done, busy := make(chan struct{}, listers), 0
	for ctx.Err() == nil {
		for ; busy < listers; busy++ {
			dir, ok := w.next()
			if !ok {
				break
			}
			go func() {
				w.read(ctx, dir)
				done <- struct{}{}
			}()
		}
		if busy == 0 {
			return w.result(true)
		}
		select {
		case <-done:
			busy--
		case <-ctx.Done():
		}
	}
	return w.result(false)
}

func (w *walk) next() (pending, bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.frontier) == 0 {
		return pending{}, false
	}
	i, last := w.random.IntN(len(w.frontier)), len(w.frontier)-1
	dir := w.frontier[i]
	w.frontier[i], w.frontier = w.frontier[last], w.frontier[:last]
	return dir, true
}

func (w *walk) read(ctx context.Context, dir pending) {
	path := filepath.Join(w.root, dir.path)
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if errors.Is(err, syscall.ENOTDIR) && dir.depth == 0 && isRegular(path) {
		w.record(dir, true, nil, []string{"."}, nil)
		return
	}
	if err != nil {
		w.record(dir, true, nil, nil, err)
		return
	}
	defer f.Close()
	for first := true; err == nil && ctx.Err() == nil; first = false {
		var entries []fs.DirEntry
		var dirs, files []string
		entries, err = f.ReadDir(1024)
		for _, e := range entries {
			switch name := e.Name(); {
			case e.IsDir() && !slices.Contains([]string{".snapshot", ".snapshots", ".snap", ".zfs"}, name):
				dirs = append(dirs, name)
			case e.Type().IsRegular(), e.Type() == fs.ModeSymlink && isRegular(filepath.Join(path, name)):
				files = append(files, name)
			}
		}
		w.record(dir, first, dirs, files, err)
	}
}

func isRegular(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

func (w *walk) record(dir pending, first bool, dirs, files []string, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err == nil && err != io.EOF {
		w.err = err
	}
	if dir.depth == len(w.levels) {
		w.levels = append(w.levels, level{})
	}
	l := &w.levels[dir.depth]
	if first {
		l.opened++
	}
	l.dirs += float64(len(dirs))
	l.files += float64(len(files))
	for _, name := range dirs {
		w.frontier = append(w.frontier, pending{filepath.Join(dir.path, name), dir.depth + 1})
	}
	for _, name := range files {
		w.seen++
		if len(w.paths) < w.keep {
			w.paths = append(w.paths, filepath.Join(dir.path, name))
		} else if i := w.random.Int64N(w.seen); i < int64(w.keep) {
			w.paths[i] = filepath.Join(dir.path, name)
		}
	}
}

func (w *walk) result(complete bool) (Listing, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.seen > 0:
	case w.err != nil:
		return Listing{}, classed(w.err)
	case complete:
		return Listing{}, fault.NotFound.Errorf("%s holds no file to read", text.Printable(w.root))
	default:
		return Listing{}, fault.Unavailable.Errorf("%s listed no file in time: is the NAS up?", text.Printable(w.root))
	}
	l := Listing{Paths: slices.Sorted(slices.Values(w.paths)), Files: w.seen, Complete: complete}
	if !complete {
		l.Files = max(w.seen, estimate(w.levels))
	}
	return l, nil
}

// estimate takes the directories that were read at each depth as typical of that depth.
func estimate(levels []level) int64 {
	dirs, files := 1.0, 0.0
	for _, l := range levels {
		files += dirs * l.files / l.opened
		dirs *= l.dirs / l.opened
	}
	return int64(min(files, 1e15))
}

func classed(err error) error {
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fault.Permission.Errorf("%w", err)
	case errors.Is(err, fs.ErrNotExist):
		return fault.NotFound.Errorf("%w", err)
	}
	return fault.Unavailable.Errorf("%w", err)
}
