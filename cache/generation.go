package cache

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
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
	size indexSize
	// losses counts the local files that have gone stale.
	losses uint64
}

func (s *state) page() page {
	return manifest.AppendUints(nil, s.next, uint64(s.segment), uint64(s.segmentEnd), manifest.Flags(s.whole),
		uint64(s.Files), uint64(s.Bytes), uint64(s.LocalFiles), uint64(s.LocalBytes),
		uint64(s.size.names), uint64(s.size.pieces), uint64(s.size.local), s.losses)
}

func parseState(p page) (state, error) {
	d := manifest.NewDecoder(p)
	s := state{next: d.Uint(), segment: uint32(d.Uint()), segmentEnd: d.Size(), whole: d.Uint()&1 != 0}
	s.Totals = Totals{int64(d.Uint()), int64(d.Uint()), int64(d.Uint()), int64(d.Uint())}
	if err := d.Err(); err != nil {
		return s, err
	}
	s.size = indexSize{names: int64(d.Uint()), pieces: int64(d.Uint()), local: int64(d.Uint())}
	if d.Err() != nil { // earlier releases end the page before the size, and ignore it
		s.size = s.typicalSize()
	}
	if losses := d.Uint(); d.Err() == nil {
		s.losses = losses
	}
	return s, nil
}

// typicalSize estimates the index from the totals alone.
func (s *state) typicalSize() indexSize {
	const nameBytes, pieceBytes, bytesPerIndexByte = 80, 48, 7000
	files := max(min(s.LocalFiles, s.LocalBytes), 0) // empty files have no piece
	pieces := files*pieceBytes + max(s.LocalBytes, 0)/bytesPerIndexByte
	return indexSize{names: int64(s.next) * nameBytes, pieces: pieces, local: pieces + files*nameBytes}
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
	light                                   atomic.Bool   // it has a light file; see CreateLight
	account                                 account

	imaging       sync.Mutex // one call of Image at a time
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

// ID returns the generation's number. No other generation gets it until 2^28 more have been
// created, and then only if nothing in the cache refers to it.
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

// Losses returns how many local files of an open generation have followed the source, and so lost
// their copies. It is stored with the change itself, so it holds across a kill.
func (g *Generation) Losses() uint64 {
	if g.Summary() != nil || g.load() != nil {
		return 0
	}
	g.keys.RLock()
	defer g.keys.RUnlock()
	return g.state.losses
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
	return g.writeFolder()
}

// writeFolder makes the folder and its record durable. The caller holds folder.
func (g *Generation) writeFolder() error {
	if g.dropped.Load() {
		return ErrStale
	} else if g.onDisk.Load() {
		return nil
	}
	err := g.store.step("make a folder")
	if err == nil {
		err = os.MkdirAll(g.dir(), 0o700)
	}
	if err == nil {
		err = errors.Join(replaceFile(g.path(recordName), g.record), syncPath(filepath.Dir(g.dir())))
	}
	if err != nil {
		return err
	}
	g.onDisk.Store(true)
	_ = g.removeLight() // the folder takes precedence, and Drop tries again
	return nil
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
	g.record = record
	switch {
	case g.dropped.Load():
		return nil
	case g.onDisk.Load():
	case g.light.Load():
		return g.store.disk.insist(g.writeFolder)
	default:
		_ = g.writeFolder() // it has lived in memory so far, and can go on doing so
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
	g.sightings.Add(1)
	if !g.damaged.Swap(true) {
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
	if g.lost.Swap(true) {
		return
	}
	level := slog.LevelError
	if g.light.Load() { // it had no data, and was not meant to be durable
		level = slog.LevelDebug
	}
	g.store.log.Log(context.Background(), level, "a version's local copy is lost, and must be staged again", "generation", g.id, "cause", cause)
}

// Evict drops the data and keeps the index, so that reads can go to the source.
// The room is there when it returns, since that index is no longer charged.
func (g *Generation) Evict() error {
	changed := []*Generation{g}
	if g.sharesData() { // the others' parts of those files grow, and nothing records who they are
		changed = slices.DeleteFunc(g.store.unsorted(), func(other *Generation) bool { return !other.onDisk.Load() })
	}
	err := g.evict()
	if g.Evicted() {
		g.Claim(0)
		g.store.Recount(changed...)
	}
	return err
}

func (g *Generation) evict() error {
	g.checkpointing.Lock()
	defer g.checkpointing.Unlock()
	g.folder.Lock()
	defer g.folder.Unlock()
	var err error
	switch {
	case g.Evicted():
	case g.onDisk.Load():
		err = g.rename(g.dir(), g.dir()+"."+evictedSuffix)
	case g.light.Load():
		err = g.store.disk.insist(func() error { return os.Rename(g.lightPath(false), g.lightPath(true)) })
	}
	if err != nil {
		return err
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

// removeFiles removes the segments, large files and image that unwanted picks.
func (g *Generation) removeFiles(unwanted func(name string) bool) error {
	defer g.Reopen()
	entries, err := os.ReadDir(g.dir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, e := range entries {
		if name := e.Name(); isData(name) && unwanted(name) {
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
// Its keys leave the disk within a second or two.
func (g *Generation) Drop() error {
	s := g.store
	g.checkpointing.Lock()
	defer g.checkpointing.Unlock()
	g.editing.Lock()
	defer g.editing.Unlock()
	g.folder.Lock()
	defer g.folder.Unlock()
	if err := g.removeLight(); err != nil {
		return err
	}
	trash := s.path("gen", fmt.Sprintf("%d.trash", g.id))
	if err := g.rename(g.dir(), trash); err != nil {
		return err
	}
	g.lost.Store(true)
	g.fresh.discard()
	g.Reopen()
	err := os.RemoveAll(trash)
	if g.dropped.Load() {
		return err
	}
	indexBytes := s.disk.memtable // enough to be reclaimed at once, if the size is not known yet
	g.updateAccount(func(a *account) {
		if a.sized {
			indexBytes = a.weight.index
		}
		g.dropped.Store(true)
	})
	g.Claim(0)
	s.index.dropGeneration(g.id, indexBytes)
	s.mu.Lock()
	delete(s.gens, g.id)
	s.mu.Unlock()
	return err
}
