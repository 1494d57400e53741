package cache

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/config"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/text"
)

// Format is the version of the cache directory that this release writes, and the newest that it reads.
const Format = 1

const (
	formatPrefix = "stagefs cache format "
	// SerialBits is the width of a serial in a node ID; the generation has the rest.
	SerialBits    = 36
	maxGeneration = 1<<(64-SerialBits) - 2

	checkpointInterval = time.Second
)

// Options says how to open a cache.
type Options struct {
	Dir               string
	Capacity, MinFree config.Space
	Log               *slog.Logger
	// LockWait is how long to wait for another process to let go of the directory.
	// With half a second or more, it is taken from one that is stuck while exiting.
	LockWait time.Duration
	// Commits counts the index's commits in memory that outlives the process for as
	// long as the kernel knows node IDs. An index that is behind it has lost
	// serials that are in use, so its open generations are dropped. It may be nil.
	Commits *atomic.Uint64
	// Step, if set, is called before each step that writes to the disk, and may fail it.
	Step func(name string) error
}

// Store is an open cache directory.
type Store struct {
	dir   string
	log   *slog.Logger
	hook  func(string) error
	lock  *os.File
	index *index
	files *fileCache
	space space
	disk  *disk

	numbers    numbers
	superseded bool

	mu   sync.Mutex
	gens map[uint32]*Generation

	stop      chan struct{}
	workers   sync.WaitGroup
	closeOnce sync.Once
}

// Open takes a cache directory for this process, making it if need be. Its cost
// grows with the number of generations, not of files.
func Open(opt Options) (_ *Store, err error) {
	s := &Store{dir: opt.Dir, log: opt.Log, hook: opt.Step, gens: map[uint32]*Generation{}, stop: make(chan struct{}), files: newFileCache()}
	if err := s.claim(opt.LockWait); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = s.lock.Close()
		}
	}()
	if s.disk, err = openDisk(s.dir, opt.Capacity); err != nil {
		return nil, err
	}
	s.space.counted, s.space.sized = make(chan struct{}), make(chan struct{})
	s.space.claims = map[*Generation]*claim{}
	s.SetLimits(opt.Capacity, opt.MinFree)
	leftovers, err := s.findGenerations()
	if err != nil {
		s.disk.close()
		return nil, err
	}
	s.index = openIndex(s, opt.Commits)
	s.workers.Go(func() { s.maintain(leftovers) })
	return s, nil
}

// claim checks the directory's format and locks it.
func (s *Store) claim(wait time.Duration) (err error) {
	name := text.Printable(s.dir)
	refuse := func(err error) error {
		class := fault.Usage
		if errors.Is(err, fs.ErrPermission) {
			class = fault.Permission
		} else if errors.Is(err, unix.ENOSPC) {
			class = fault.NoSpace
		}
		return class.Errorf("cannot use %s as the cache directory: %w", name, err)
	}
	if err := os.MkdirAll(filepath.Dir(s.dir), 0o755); err != nil {
		return refuse(err)
	}
	if err := os.Mkdir(s.dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return refuse(err)
	}
	err = s.takeLock(wait)
	if foreign, ok := errors.AsType[foreignLockError](err); ok {
		return fault.Permission.Errorf("the cache directory %s %w; choose another", name, foreign)
	} else if errors.Is(err, errLocked) {
		return fault.NoSpace.Errorf("the cache directory %s is in use by another stagefs; stop it, or choose another directory", name)
	} else if err != nil {
		return refuse(err)
	}
	defer func() {
		if err != nil {
			_ = s.lock.Close()
		}
	}()
	stamp, err := os.ReadFile(s.path("format"))
	if errors.Is(err, fs.ErrNotExist) {
		stamp, err = s.initialize()
	}
	if err != nil {
		return refuse(err)
	}
	number, ok := strings.CutPrefix(strings.TrimSpace(string(stamp)), formatPrefix)
	if format, err := strconv.Atoi(number); !ok || err != nil {
		return refuse(errors.New("its file \"format\" is not stagefs's; choose an empty directory"))
	} else if format > Format {
		return refuse(fmt.Errorf("a newer stagefs wrote it (format %d, and this release reads up to %d); upgrade, or choose an empty directory", format, Format))
	}
	for _, sub := range []string{"gen", "notes"} {
		if err := os.MkdirAll(s.path(sub), 0o700); err != nil {
			return refuse(err)
		}
	}
	return nil
}

// initialize stamps a new cache. It touches nothing that was there before.
func (s *Store) initialize() ([]byte, error) {
	entries, err := os.ReadDir(s.dir)
	if err != nil {
		return nil, err
	}
	ours := []string{"gen", "notes", "index", "index.damaged", "spare", "generation", "probe", "crash"}
	foreign := false
	for _, e := range entries {
		if slices.Contains(ours, e.Name()) {
			return nil, fmt.Errorf("it holds %q but is no cache; choose an empty directory", e.Name())
		}
		foreign = foreign || e.Name() != lockName && e.Name() != nextLockName && e.Name() != "lost+found"
	}
	if !foreign {
		if err := os.Chmod(s.dir, 0o700); err != nil {
			return nil, err
		}
	}
	stamp := fmt.Appendf(nil, "%s%d\n", formatPrefix, Format)
	return stamp, errors.Join(replaceFile(s.path("format"), stamp), syncPath(filepath.Dir(s.dir)))
}

func (s *Store) path(names ...string) string { return filepath.Join(s.dir, filepath.Join(names...)) }

func (s *Store) step(name string) error {
	if s.hook == nil {
		return nil
	}
	return s.hook(name)
}

// findGenerations reads each folder's record and summary, and returns the folders that are of no more use.
func (s *Store) findGenerations() (leftovers []string, err error) {
	counter, _ := os.ReadFile(s.path("generation"))
	next, _ := strconv.ParseUint(string(bytes.TrimSpace(counter)), 10, 64)
	next = max(next, 1)
	entries, err := os.ReadDir(s.path("gen"))
	if err != nil {
		return nil, err
	}
	for _, e := range entries { // sorted, so a folder comes before the light file that it replaces
		id, suffix, ok := parseFolderName(e.Name())
		if !ok {
			continue
		}
		next = max(next, uint64(id)+1)
		g := s.newGeneration(id)
		g.evicted.Store(suffix == evictedSuffix || suffix == lightEvictedSuffix)
		isLight := suffix == lightSuffix || suffix == lightEvictedSuffix
		if isLight && s.gens[id] == nil && g.readLight() {
			s.gens[id] = g
			// A folder that a kill left without its record is g's to finish.
			leftovers = slices.DeleteFunc(leftovers, func(path string) bool { return path == g.dir() })
			continue
		}
		if suffix == "" || suffix == evictedSuffix {
			if err = g.readFolder(); err == nil {
				s.gens[g.id] = g
				continue
			} else if errors.Is(err, manifest.ErrNewer) {
				return nil, fault.Usage.Errorf("cannot use %s: its %w; upgrade, or choose an empty cache directory", text.Printable(g.dir()), err)
			} else if !errors.Is(err, fs.ErrNotExist) {
				s.log.Error("cannot read a generation's folder; leaving it as it is", "error", err)
				continue
			}
		}
		leftovers = append(leftovers, s.path("gen", e.Name()))
	}
	s.numbers.next, s.numbers.taken = next, map[uint32]bool{}
	return leftovers, s.saveCounter(next)
}

// Generations returns all generations in the order of their IDs, which is oldest first until IDs wrap.
func (s *Store) Generations() []*Generation {
	gens := s.unsorted()
	slices.SortFunc(gens, func(a, b *Generation) int { return int(a.id) - int(b.id) })
	return gens
}

func (s *Store) unsorted() []*Generation {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.AppendSeq(make([]*Generation, 0, len(s.gens)), maps.Values(s.gens))
}

// Count returns the number of generations.
func (s *Store) Count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.gens)
}

func (s *Store) has(id uint32) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.gens[id] != nil
}

// Create starts a generation with the given root. record makes the caller's own
// description of it, from its number. On a full disk the generation lives in
// memory until there is room.
func (s *Store) Create(root manifest.Attr, record func(id uint32) ([]byte, error)) (*Generation, error) {
	g, err := s.create(root, 1, func(id uint32, _ uint64) ([]byte, error) { return record(id) })
	if err != nil {
		return nil, err
	}
	if err := g.makeFolder(); err != nil {
		g.warnInMemory(err)
	}
	return g, nil
}

func (g *Generation) warnInMemory(cause error) {
	g.store.log.Warn("a generation is kept in memory until the cache disk can be written", "generation", g.id, "error", cause)
}

// create starts a generation in memory and in the index. batch is as for nextSequence.
func (s *Store) create(root manifest.Attr, batch uint64, record func(id uint32, sequence uint64) ([]byte, error)) (*Generation, error) {
	s.numbers.mu.Lock()
	var g *Generation
	sequence, err := s.nextSequence(batch)
	if err == nil {
		g = s.newGeneration(idOf(sequence))
		g.record, err = record(g.id, sequence)
	}
	if err != nil {
		s.numbers.mu.Unlock()
		return nil, fmt.Errorf("cannot write to the cache directory %s: %w", text.Printable(s.dir), err)
	}
	s.numbers.next++
	g.editing.Lock() // whoever finds it before it has a root would take it for lost
	s.mu.Lock()
	s.gens[g.id] = g
	s.mu.Unlock()
	s.numbers.mu.Unlock()
	err = g.start(root)
	g.editing.Unlock()
	if err != nil {
		return nil, errors.Join(err, g.Drop())
	}
	return g, nil
}

// maintain clears what an earlier process left, and then checkpoints.
func (s *Store) maintain(leftovers []string) {
	for _, dir := range leftovers {
		if err := os.RemoveAll(dir); err != nil {
			s.log.Warn("cannot remove a leftover", "error", err)
		}
	}
	gens := s.Generations()
	for _, g := range gens {
		if g.Evicted() {
			_ = g.removeData() // an eviction was interrupted; what stays is counted
		} else if g.summary.Load() == nil {
			_ = g.load() // cuts off data that never became durable; a failure shows when g is used
		}
	}
	s.Recount(gens...)
	s.measureIndex()
	close(s.space.counted)
	for _, g := range gens {
		g.readIndexSize()
	}
	close(s.space.sized)
	if err := s.index.findOrphans(); err != nil {
		s.log.Debug("dropped generations' keys may stay until the next start", "error", err)
	}
	tick := time.NewTicker(checkpointInterval)
	defer tick.Stop()
	for {
		select {
		case <-s.stop:
			return
		case <-tick.C:
		}
		s.checkpointAll()
		if err := s.index.reclaim(); err != nil {
			s.log.Warn("cannot remove dropped generations from the index; trying again", "error", err)
		}
		s.index.resume()
		s.measureIndex()
	}
}

func (s *Store) checkpointAll() {
	for _, g := range s.unsorted() {
		if err := g.Checkpoint(); err != nil && !errors.Is(err, ErrStale) {
			s.log.Error("cannot make fetched data durable", "generation", g.id, "error", err)
		}
	}
}

// Close makes all that was fetched durable and lets go of the directory. It can be called twice.
func (s *Store) Close() (err error) {
	s.closeOnce.Do(func() {
		close(s.stop)
		s.workers.Wait()
		s.checkpointAll()
		s.returnNumbers()
		err = s.index.close()
		s.files.forget(func(fileKey) bool { return true })
		s.disk.close()
		err = errors.Join(err, s.lock.Close())
	})
	return err
}
