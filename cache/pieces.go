package cache

import (
	"errors"
	"fmt"
	"maps"
	"sync"

	"golang.org/x/sys/unix"

	"stagefs/internal/manifest"
)

// head is the index of the record that a file has beside its node: a small
// file's only piece, or for a large one a piece that is Local when all are.
const head = -1

type pieceKey struct {
	serial uint64
	index  int64
}

func (n *Node) pieceKey(i int64) pieceKey {
	if !n.Large() {
		i = head
	}
	return pieceKey{n.Serial, i}
}

func (g *Generation) piecePage(k pieceKey) (key, int) {
	if k.index == head {
		return g.key(kindHeads, k.serial/pageSize, 0), int(k.serial % pageSize)
	}
	return g.key(kindPieces, k.serial, uint32(k.index/pageSize)), int(k.index % pageSize)
}

// freshPiece is written and readable, but not yet synced or in the index.
type freshPiece struct {
	manifest.Piece
	adds Totals
	end  int64 // of a packed piece in its segment
}

// freshPieces is all that the next checkpoint has to do, and the segment that is being filled.
type freshPieces struct {
	mu     sync.Mutex
	pieces map[pieceKey]*freshPiece
	files  map[dataFile]struct{} // written or linked since the last checkpoint
	adds   Totals

	segment uint32
	end     int64
	filling bool
}

func (f *freshPieces) totals() Totals {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.adds
}

func (f *freshPieces) get(k pieceKey) *freshPiece {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.pieces[k]
}

func (f *freshPieces) put(k pieceKey, p *freshPiece) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.pieces == nil {
		f.pieces = map[pieceKey]*freshPiece{}
	}
	if old := f.pieces[k]; old != nil {
		f.adds.add(old.adds, -1)
	}
	f.pieces[k] = p
	f.adds.add(p.adds, 1)
}

func (f *freshPieces) touch(file dataFile) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.files == nil {
		f.files = map[dataFile]struct{}{}
	}
	f.files[file] = struct{}{}
}

func (f *freshPieces) discard() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pieces, f.files, f.adds, f.filling = nil, nil, Totals{}, false
}

// resume makes the next segment follow the last durable one, which stays closed.
func (f *freshPieces) resume(segment uint32) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.segment = max(f.segment, segment)
}

// piece returns what is known of a piece. The caller holds keys or editing.
func (g *Generation) piece(k pieceKey) (p manifest.Piece, known bool, err error) {
	if fresh := g.fresh.get(k); fresh != nil {
		return fresh.Piece, true, nil
	}
	at, i := g.piecePage(k)
	records, err := g.store.index.get(at)
	if record := records.at(i); err == nil && len(record) > 0 {
		d := manifest.NewDecoder(record)
		p = d.Piece()
		if d.Err() == nil {
			p.Local = p.Local && !g.Evicted()
			return p, true, nil
		}
	} else if err != nil || g.Summary() == nil {
		return p, false, err
	}
	return p, false, fmt.Errorf("%w: a piece's record is bad or missing", errIndex)
}

// Piece returns piece i of a file, and whether its checksums are known.
func (g *Generation) Piece(n *Node, i int64) (p manifest.Piece, known bool, err error) {
	if n.Stale && g.Summary() != nil {
		return p, false, ErrStale
	}
	err = g.view(func() (err error) {
		p, known, err = g.piece(n.pieceKey(i))
		return err
	})
	return p, known, err
}

// Local reports whether all of a file is local.
func (g *Generation) Local(n *Node) (bool, error) {
	if n.Size == 0 || !n.IsFile() {
		return true, nil
	} else if g.Summary() != nil {
		return !g.Evicted() && !n.Stale, nil
	}
	var p manifest.Piece
	err := g.view(func() (err error) {
		p, _, err = g.piece(pieceKey{n.Serial, head})
		return err
	})
	return p.Local, err
}

func (g *Generation) localBytes(n *Node) (bytes int64, err error) {
	for i := range manifest.Pieces(n.Size) {
		if p, _, err := g.piece(n.pieceKey(i)); err != nil {
			return 0, err
		} else if p.Local {
			bytes += int64(manifest.PieceLen(n.Size, i))
		}
	}
	return bytes, nil
}

// AnyLocal reports whether a piece of a file is local.
func (g *Generation) AnyLocal(n *Node) (found bool, err error) {
	err = g.view(func() (err error) {
		found, err = g.anyPiece(n, func(p manifest.Piece) bool { return p.Local })
		return err
	})
	return found, err
}

func (g *Generation) anyPiece(n *Node, accept func(manifest.Piece) bool) (bool, error) {
	for i := range manifest.Pieces(n.Size) {
		if p, _, err := g.piece(n.pieceKey(i)); err != nil {
			return false, err
		} else if accept(p) {
			return true, nil
		}
	}
	return false, nil
}

func (g *Generation) eachLocalPiece(n *Node, visit func(i int64, p *manifest.Piece)) error {
	for i := range manifest.Pieces(n.Size) {
		if p, _, err := g.Piece(n, i); err != nil {
			return err
		} else if p.Local {
			visit(i, &p)
		}
	}
	return nil
}

// Complete marks a large file as wholly local, if it is. During a freeze or a shed it does nothing.
func (g *Generation) Complete(n *Node) error {
	if _, ok := g.guard.writers.enter(); !ok {
		return nil
	}
	defer g.guard.writers.leave()
	return g.complete(n)
}

// complete searches for a missing piece from the end, since pieces mostly arrive in order.
func (g *Generation) complete(n *Node) error {
	return g.view(func() error {
		if p, _, err := g.piece(pieceKey{n.Serial, head}); err != nil || p.Local {
			return err
		}
		for i := manifest.Pieces(n.Size) - 1; i >= 0; i-- {
			if p, _, err := g.piece(n.pieceKey(i)); err != nil || !p.Local {
				return err
			}
		}
		g.guard.unfinished.Delete(dataFile{n.Serial, true}.name())
		g.fresh.put(pieceKey{n.Serial, head}, &freshPiece{Piece: manifest.Piece{Local: true}, adds: Totals{LocalFiles: 1}})
		return nil
	})
}

// Checkpoint makes all pieces so far durable: it syncs their data, and only then indexes them.
func (g *Generation) Checkpoint() error {
	g.checkpointing.Lock()
	defer g.checkpointing.Unlock()
	f := &g.fresh
	f.mu.Lock()
	pieces, files := maps.Clone(f.pieces), f.files
	f.files = nil
	f.mu.Unlock()
	if len(pieces)+len(files) == 0 {
		return nil
	}
	if err := g.syncFiles(files); err != nil {
		// After a failed sync the kernel calls the pages clean, so none of them can be trusted again.
		f.discard()
		if g.Summary() != nil {
			g.SetDamaged()
		}
		return err
	}
	err := g.change(func(e *edit) error {
		for k, p := range pieces {
			if err := e.setPiece(k, &p.Piece); err != nil {
				return err
			}
			e.state.add(p.adds, 1)
			e.durable(p.Segment, p.end)
		}
		e.committed = func() { f.settle(pieces) }
		return nil
	})
	if err != nil {
		return err
	}
	if err := g.store.index.sync(); err != nil {
		return err
	}
	var added Totals
	for _, p := range pieces {
		added.add(p.adds, 1)
	}
	g.store.log.Debug("fetched data is durable", "generation", g.id, "files", added.LocalFiles)
	return nil
}

// durable notes that a segment is wanted up to end, if it is the generation's own.
func (e *edit) durable(segment uint64, end int64) {
	number := uint32(segment)
	if segment != e.g.segmentID(number) || number < e.state.segment {
		return
	} else if number > e.state.segment {
		e.state.segment, e.state.segmentEnd = number, 0
	}
	e.state.segmentEnd = max(e.state.segmentEnd, end)
}

// settle forgets the pieces that the index has taken over.
func (f *freshPieces) settle(pieces map[pieceKey]*freshPiece) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for k, p := range pieces {
		if f.pieces[k] == p {
			delete(f.pieces, k)
			f.adds.add(p.adds, -1)
		}
	}
}

func (g *Generation) syncFiles(files map[dataFile]struct{}) error {
	if len(files) == 0 {
		return nil
	}
	// Starting all the writes first lets the disk work on them together.
	for _, wait := range []bool{false, true} {
		for file := range files {
			f, err := g.reader(file, readBuffered)
			if err != nil {
				return err
			}
			if !wait {
				_ = unix.SyncFileRange(f.fd, 0, 0, unix.SYNC_FILE_RANGE_WRITE) // the sync reports what fails
			} else if err = errors.Join(g.store.step("sync data"), unix.Fsync(f.fd)); err == nil && !file.large {
				// Readers get these pages through the mount's own cache.
				_ = unix.Fadvise(f.fd, 0, 0, unix.FADV_DONTNEED)
			}
			g.store.files.release(f)
			if err != nil {
				return fmt.Errorf("syncing %s: %w", g.path(file.name()), err)
			}
		}
	}
	return errors.Join(g.store.step("sync a folder"), syncPath(g.dir()))
}
