package cache

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"stagefs/internal/manifest"
)

// Root is the serial of a generation's root.
const Root = 1

const (
	evictedSuffix = "evicted"
	recordName    = "record.json"
	manifestName  = "manifest"
	damagedName   = "damaged"
)

// Totals counts a generation's regular files: their names, and a hard link's bytes once.
type Totals struct {
	Files, Bytes           int64
	LocalFiles, LocalBytes int64
}

func (t *Totals) add(u Totals, sign int64) {
	t.Files += sign * u.Files
	t.Bytes += sign * u.Bytes
	t.LocalFiles += sign * u.LocalFiles
	t.LocalBytes += sign * u.LocalBytes
}

// state is what the index holds of a generation as a whole.
type state struct {
	next uint64 // serial
	// The generation's own segments are durable up to this one, and that up to this offset.
	segment    uint32
	segmentEnd int64
	whole      bool // the index has all that the manifest has
	Totals
}

func (s *state) page() page {
	return manifest.AppendUints(nil, s.next, uint64(s.segment), uint64(s.segmentEnd), manifest.Flags(s.whole),
		uint64(s.Files), uint64(s.Bytes), uint64(s.LocalFiles), uint64(s.LocalBytes))
}

func parseState(p page) (state, error) {
	d := manifest.NewDecoder(p)
	s := state{next: d.Uint(), segment: uint32(d.Uint()), segmentEnd: d.Size(), whole: d.Uint()&1 != 0}
	s.Totals = Totals{int64(d.Uint()), int64(d.Uint()), int64(d.Uint()), int64(d.Uint())}
	return s, d.Err()
}

// Generation is one capture of a version. Its locks are taken in the order of its fields.
type Generation struct {
	store *Store
	id    uint32
	// root is read from the manifest at a start, so that mounting the version waits for no index. It may be nil.
	root *Node

	summary                                 atomic.Pointer[manifest.Summary] // set once frozen
	evicted, damaged, lost, dropped, onDisk atomic.Bool
	sightings                               atomic.Int64
	freezing                                atomic.Bool
	epoch                                   atomic.Uint64 // of the index that it was loaded from
	charge                                  int64         // guarded by space.mu

	checkpointing sync.Mutex
	editing       sync.Mutex // the one writer of its keys
	folder        sync.Mutex // creating, renaming and removing files; guards record
	record        []byte
	keys          sync.RWMutex // readers of its keys, against a commit
	state         state        // changed under editing and keys together

	guard  guard
	fresh  freshPieces
	extent struct {
		sync.Mutex
		segment uint64
		size    int64
	}
}

func (s *Store) newGeneration(id uint32) *Generation { return &Generation{store: s, id: id} }

// ID returns the generation's number, which is never used again.
func (g *Generation) ID() uint32 { return g.id }

// Summary returns the totals and hashes of a frozen generation, and nil for an open one.
func (g *Generation) Summary() *manifest.Summary { return g.summary.Load() }

// Evicted reports whether the data has been dropped, for good.
func (g *Generation) Evicted() bool { return g.evicted.Load() }

// Damaged reports whether bad local data was seen and may not all have been repaired.
func (g *Generation) Damaged() bool { return g.damaged.Load() }

// Lost reports whether the generation's index is gone, so that it can only be dropped.
func (g *Generation) Lost() bool { return g.lost.Load() }

// Ready reports whether all is local and durable.
func (g *Generation) Ready() bool {
	return g.Summary() != nil && !g.Evicted() && !g.Damaged() && !g.Lost()
}

// Totals returns the counts so far. They are exact once the generation is frozen.
func (g *Generation) Totals() (t Totals) {
	if sum := g.Summary(); sum != nil {
		t = Totals{sum.Files, sum.Bytes, sum.Files, sum.Bytes}
	} else if g.load() == nil {
		g.keys.RLock()
		t = g.state.Totals
		t.add(g.fresh.totals(), 1)
		g.keys.RUnlock()
	}
	if g.Evicted() {
		t.LocalFiles, t.LocalBytes = 0, 0
	}
	t.LocalFiles, t.LocalBytes = max(min(t.LocalFiles, t.Files), 0), max(min(t.LocalBytes, t.Bytes), 0)
	return t
}

func (g *Generation) dir() string {
	name := strconv.FormatUint(uint64(g.id), 10)
	if g.Evicted() {
		name += "." + evictedSuffix
	}
	return g.store.path("gen", name)
}

func (g *Generation) path(name string) string { return g.dir() + "/" + name }

func (g *Generation) readFolder() (err error) {
	if g.record, err = os.ReadFile(g.path(recordName)); err != nil {
		return err
	}
	g.onDisk.Store(true)
	_, err = os.Stat(g.path(damagedName))
	g.damaged.Store(err == nil)
	f, err := os.Open(g.path(manifestName))
	if err != nil {
		return nil // open, or to be frozen again from its index
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	sum, err := manifest.ReadSummary(f, info.Size())
	if errors.Is(err, manifest.ErrNewer) {
		return err
	} else if err != nil {
		g.store.log.Error("a manifest is unreadable; its version must be staged again", "path", f.Name(), "error", err)
		return nil
	}
	g.summary.Store(&sum)
	if entry, err := manifest.ReadRoot(f); err == nil {
		g.root = new(nodeOf(entry))
	}
	return nil
}

func (g *Generation) makeFolder() error {
	if g.onDisk.Load() {
		return nil
	}
	g.folder.Lock()
	defer g.folder.Unlock()
	if g.dropped.Load() {
		return ErrStale
	}
	err := g.store.step("make a folder")
	if err == nil {
		err = os.MkdirAll(g.dir(), 0o700)
	}
	if err == nil {
		err = errors.Join(replaceFile(g.path(recordName), g.record), syncPath(filepath.Dir(g.dir())))
	}
	g.onDisk.Store(err == nil)
	return err
}

// Record returns the caller's own description of the generation.
func (g *Generation) Record() []byte {
	g.folder.Lock()
	defer g.folder.Unlock()
	return g.record
}

// SaveRecord durably replaces that description. It does not depend on the index.
func (g *Generation) SaveRecord(record []byte) error {
	g.folder.Lock()
	defer g.folder.Unlock()
	if g.record = record; !g.onDisk.Load() || g.dropped.Load() {
		return nil
	}
	if err := g.store.step("save a record"); err != nil {
		return err
	}
	return g.store.disk.insist(func() error { return replaceFile(g.path(recordName), record) })
}

// SetDamaged records that bad data was seen. A damaged generation is not ready,
// and gives no file to the kernel to read unchecked.
func (g *Generation) SetDamaged() {
	g.folder.Lock()
	defer g.folder.Unlock()
	g.setDamaged()
}

func (g *Generation) setDamaged() {
	if g.sightings.Add(1); !g.damaged.Swap(true) {
		// If this fails, the next process finds the damage as this one did.
		_ = g.store.disk.insist(func() error { return replaceFile(g.path(damagedName), nil) })
	}
}

// Sightings returns how often damage has been seen.
func (g *Generation) Sightings() int64 { return g.sightings.Load() }

// SetSound records that all has been checked and is good, unless damage was seen since that check began.
func (g *Generation) SetSound(sightings int64) {
	g.folder.Lock()
	defer g.folder.Unlock()
	if g.sightings.Load() == sightings && g.damaged.Swap(false) {
		_ = os.Remove(g.path(damagedName))
	}
}

func (g *Generation) lose(cause string) {
	if !g.lost.Swap(true) {
		g.store.log.Error("a generation is lost", "generation", g.id, "cause", cause)
	}
}

// Evict drops the data and keeps the index, so that reads can go to the source.
func (g *Generation) Evict() error {
	g.checkpointing.Lock()
	defer g.checkpointing.Unlock()
	g.folder.Lock()
	defer g.folder.Unlock()
	if from := g.dir(); !g.Evicted() && g.onDisk.Load() {
		if err := g.rename(from, from+"."+evictedSuffix); err != nil {
			return err
		}
	}
	g.evicted.Store(true)
	g.fresh.discard()
	return g.removeData()
}

func (g *Generation) rename(from, to string) error {
	err := g.store.step("rename a folder")
	if err == nil {
		err = g.store.disk.insist(func() error { return os.Rename(from, to) })
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err == nil {
		// The rename is in force either way, and a disk that cannot sync will not remove the data.
		_ = syncPath(filepath.Dir(to))
	}
	return err
}

func (g *Generation) removeData() error {
	return g.removeFiles(func(string) bool { return true })
}

// removeFiles removes the segments and large files that unwanted picks.
func (g *Generation) removeFiles(unwanted func(name string) bool) error {
	defer g.Reopen()
	entries, err := os.ReadDir(g.dir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, e := range entries {
		if name := e.Name(); (strings.HasPrefix(name, segmentPrefix) || strings.HasPrefix(name, filePrefix)) && unwanted(name) {
			if err := g.store.step("remove data"); err != nil {
				return err
			}
			if failed := os.Remove(g.path(name)); !errors.Is(failed, fs.ErrNotExist) {
				err = errors.Join(err, failed)
			}
		}
	}
	return err
}

// Drop removes the generation altogether. Its nodes are stale from then on.
func (g *Generation) Drop() error {
	s := g.store
	g.checkpointing.Lock()
	defer g.checkpointing.Unlock()
	g.editing.Lock()
	defer g.editing.Unlock()
	g.folder.Lock()
	defer g.folder.Unlock()
	trash := s.path("gen", fmt.Sprintf("%d.trash", g.id))
	if err := g.rename(g.dir(), trash); err != nil {
		return err
	}
	g.lost.Store(true)
	g.fresh.discard()
	g.Reopen()
	err := os.RemoveAll(trash)
	s.space.mu.Lock()
	if !g.dropped.Swap(true) {
		s.space.charged -= g.charge
		g.charge = 0
	}
	s.space.mu.Unlock()
	s.mu.Lock()
	delete(s.gens, g.id)
	s.mu.Unlock()
	if err := s.index.dropGeneration(g.id, s.stop); err != nil {
		s.log.Debug("a dropped generation's keys stay until the next start", "generation", g.id, "error", err)
	}
	return err
}
