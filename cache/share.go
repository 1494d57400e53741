package cache

import (
	"errors"
	"io/fs"
	"os"

	"stagefs/internal/buffer"
	"stagefs/internal/manifest"
)

// Adopt makes piece i of a file local from the same piece of an equal file in
// another generation. It shares the segment or the large file by a hard link
// where that is closed and durable, and else copies. It reports false if base
// cannot supply the piece.
func (g *Generation) Adopt(n *Node, i int64, base *Generation, from *Node) (bool, error) {
	if _, ok := g.guard.writers.enter(); !ok {
		return false, nil
	}
	defer g.guard.writers.leave()
	// A freeze or a shed of base cuts the files that have no other link, so none may gain one meanwhile.
	_, mayLink := base.guard.writers.enter()
	if mayLink {
		defer base.guard.writers.leave()
	}
	p, _, err := base.Piece(from, i)
	if err != nil || !p.Local || base.Damaged() || from.Size != n.Size || g.Evicted() || g.Summary() != nil {
		return false, nil // whatever is wrong with base, the source still has the piece
	}
	own, known, err := g.Piece(n, i)
	if err != nil || own.Local || known && own.Sum != p.Sum {
		return own.Local, err
	}
	p.Pack, p.PackOffset = own.Pack, own.PackOffset
	theirs, start := from.place(i, &p)
	ours, _ := n.place(i, &p)
	length := manifest.PieceLen(n.Size, i)
	if p.Zero && !n.Large() {
		return true, g.keep(n, i, p, 0)
	}
	if mayLink && base.closed(from, &p) && (!ours.large || !g.has(ours)) {
		// A shared file must never be written to, so all its pieces are taken at once.
		if pieces, ok := g.twinPieces(n, base, from); ok && g.share(base, theirs, ours, start+int64(length)) {
			g.fresh.touch(ours)
			for at := 0; at < len(pieces) && err == nil; at++ {
				err = g.keep(n, int64(at), pieces[at], 0)
			}
			return true, err
		}
	}
	buf := buffer.Take(length)
	defer buffer.Give(buf)
	data := (*buf)[:length]
	if base.ReadPiece(from, i, data, 0) != nil {
		return false, nil
	}
	slot, err := g.Reserve(n, i)
	if err != nil {
		return false, err
	}
	return true, slot.Store(n, i, p, data)
}

// twinPieces returns all of a base's pieces of a file, if they are local and what g expects.
func (g *Generation) twinPieces(n *Node, base *Generation, from *Node) ([]manifest.Piece, bool) {
	pieces := make([]manifest.Piece, manifest.Pieces(n.Size))
	for i := range pieces {
		p, _, err := base.Piece(from, int64(i))
		own, known, failed := g.Piece(n, int64(i))
		if err != nil || failed != nil || !p.Local || own.Local || known && own.Sum != p.Sum {
			return nil, false
		}
		p.Pack, p.PackOffset = own.Pack, own.PackOffset
		pieces[i] = p
	}
	return pieces, true
}

// Store writes a piece and commits it, or gives the room back.
func (s *Slot) Store(n *Node, i int64, p manifest.Piece, data []byte) error {
	if !p.Zero {
		if err := s.Write(data); err != nil {
			s.Abort()
			return err
		}
	}
	return s.Commit(n, i, p)
}

// closed reports whether the file that holds a piece will never be written or cut again.
func (g *Generation) closed(n *Node, p *manifest.Piece) bool {
	if g.Summary() != nil {
		return true
	}
	if whole, _ := g.Local(n); !whole || g.fresh.get(pieceKey{n.Serial, head}) != nil {
		return false
	}
	g.fresh.mu.Lock()
	defer g.fresh.mu.Unlock()
	return n.Large() || !g.fresh.filling || p.Segment != g.segmentID(g.fresh.segment)
}

// share links one of base's files into the folder, and reports whether that
// file is now there with at least size bytes.
func (g *Generation) share(base *Generation, theirs, ours dataFile, size int64) bool {
	if g.makeFolder() != nil {
		return false
	}
	g.folder.Lock()
	defer g.folder.Unlock()
	from, to := base.path(theirs.name()), g.path(ours.name())
	mine, err := os.Stat(to)
	if err == nil && ours.large {
		return false // a segment's name says what is in it, but this file was begun meanwhile
	}
	if errors.Is(err, fs.ErrNotExist) && !g.Evicted() && g.store.step("link a data file") == nil && os.Link(from, to) == nil {
		mine, err = os.Stat(to)
	}
	return err == nil && mine.Size() >= size
}

func (g *Generation) has(file dataFile) bool {
	_, err := os.Lstat(g.path(file.name()))
	return err == nil
}
