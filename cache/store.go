package cache

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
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

	mu   sync.Mutex
	next uint32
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
	s.space.counted = make(chan struct{})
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
	if s.lock, err = os.OpenFile(s.path("lock"), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600); err != nil {
		return refuse(err)
	}
	defer func() {
		if err != nil {
			_ = s.lock.Close()
		}
	}()
	var st unix.Stat_t
	if unix.Fstat(int(s.lock.Fd()), &st) == nil && int(st.Uid) != os.Geteuid() {
		return fault.Permission.Errorf("the cache directory %s belongs to user %d; choose another", name, st.Uid)
	}
	for deadline := time.Now().Add(wait); unix.Flock(int(s.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil; time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			return fault.NoSpace.Errorf("the cache directory %s is in use by another stagefs; stop it, or choose another directory", name)
		}
	}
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
		foreign = foreign || e.Name() != "lock" && e.Name() != "lost+found"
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
	next, _ := strconv.ParseUint(string(bytes.TrimSpace(counter)), 10, 32)
	s.next = max(uint32(next), 1)
	entries, err := os.ReadDir(s.path("gen"))
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		number, suffix, _ := strings.Cut(e.Name(), ".")
		id, err := strconv.ParseUint(number, 10, 32)
		if err != nil {
			continue
		}
		s.next = max(s.next, uint32(id)+1)
		g := s.newGeneration(uint32(id))
		g.evicted.Store(suffix == evictedSuffix)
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
	return leftovers, s.disk.saveCounter(s.next)
}

// Generations returns all generations, oldest first.
func (s *Store) Generations() []*Generation {
	s.mu.Lock()
	defer s.mu.Unlock()
	gens := make([]*Generation, 0, len(s.gens))
	for _, g := range s.gens {
		gens = append(gens, g)
	}
	slices.SortFunc(gens, func(a, b *Generation) int { return int(a.id) - int(b.id) })
	return gens
}

// Create starts a generation with the given root. record makes the caller's own
// description of it, from its number. On a full disk the generation lives in
// memory until there is room.
func (s *Store) Create(root manifest.Attr, record func(id uint32) ([]byte, error)) (*Generation, error) {
	s.mu.Lock()
	g := s.newGeneration(s.next)
	err := s.step("save the generation counter")
	if err == nil {
		err = s.disk.saveCounter(s.next + 1)
	}
	if s.next > maxGeneration {
		err = errors.New("its generation numbers are used up; choose an empty directory")
	}
	if err == nil {
		g.record, err = record(g.id)
	}
	if err != nil {
		s.mu.Unlock()
		return nil, fmt.Errorf("cannot write to the cache directory %s: %w", text.Printable(s.dir), err)
	}
	s.next++
	g.editing.Lock() // whoever finds it before it has a root would take it for lost
	s.gens[g.id] = g
	s.mu.Unlock()
	err = g.start(root)
	if g.editing.Unlock(); err != nil {
		return nil, errors.Join(err, g.Drop())
	}
	if err := g.makeFolder(); err != nil {
		s.log.Warn("a generation is kept in memory until the cache disk can be written", "generation", g.id, "error", err)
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
	s.workers.Go(func() { s.index.dropOrphans(s.stop) })
	tick := time.NewTicker(checkpointInterval)
	defer tick.Stop()
	for {
		select {
		case <-s.stop:
			return
		case <-tick.C:
		}
		s.checkpointAll()
		s.index.resume()
		s.measureIndex()
	}
}

func (s *Store) checkpointAll() {
	for _, g := range s.Generations() {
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
		err = s.index.close()
		s.files.forget(func(fileKey) bool { return true })
		s.disk.close()
		err = errors.Join(err, s.lock.Close())
	})
	return err
}
