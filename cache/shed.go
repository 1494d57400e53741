package cache

import (
	"context"
	"errors"
	"io/fs"
	"math/big"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"stagefs/internal/manifest"
)

// Picker reports whether a file is wanted. A nil Picker wants none.
type Picker func(file *Node) (bool, error)

// remainder is what stays of a generation's data files after a shed.
type remainder struct {
	block int64 // the unit in which the file system frees space
	// files has the names of those that stay. A segment has a bit for each block that is in use; a large file has nil.
	files map[string]*big.Int
}

func (g *Generation) newRemainder() *remainder {
	var st unix.Stat_t
	_ = unix.Stat(g.dir(), &st) // without a folder there are no files either
	block := max(int64(st.Blksize), diskBlock)
	return &remainder{block: block, files: map[string]*big.Int{}}
}

func (r *remainder) add(n *Node, i int64, p *manifest.Piece) {
	file, start := n.place(i, p)
	if file.large {
		r.files[file.name()] = nil
		return
	} else if p.Zero {
		return
	}
	used := r.files[file.name()]
	if used == nil {
		used = new(big.Int)
		r.files[file.name()] = used
	}
	for block := start / r.block; block*r.block < start+n.Size; block++ {
		used.SetBit(used, int(block), 1)
	}
}

// gaps calls visit with each unused range of a segment that a used block follows. It returns where the last used block ends.
func (r *remainder) gaps(used *big.Int, visit func(off, length int64)) int64 {
	from := 0
	for block := range used.BitLen() {
		if used.Bit(block) == 0 {
			continue
		} else if from < block {
			visit(int64(from)*r.block, int64(block-from)*r.block)
		}
		from = block + 1
	}
	return int64(from) * r.block
}

// divide goes through the files, and returns what the wanted ones need. It gives drop all others, a batch at a time.
func (g *Generation) divide(wanted Picker, drop func([]Node) error) (*remainder, error) {
	rest := g.newRemainder()
	return rest, g.eachBatchOfFiles(func(files []Node) (err error) {
		var others []Node
		for at := range files {
			n, picked := &files[at], false
			if wanted != nil && !n.Stale {
				if picked, err = wanted(n); err != nil {
					return err
				}
			}
			if !picked {
				others = append(others, *n)
			} else if err := g.eachLocalPiece(n, func(i int64, p *manifest.Piece) { rest.add(n, i, p) }); err != nil {
				return err
			}
		}
		return drop(others)
	})
}

// eachDataFile calls visit with the name and state of each segment and large file in the folder.
func (g *Generation) eachDataFile(visit func(name string, st *unix.Stat_t) error) error {
	entries, err := os.ReadDir(g.dir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for i := 0; i < len(entries) && err == nil; i++ {
		name := entries[i].Name()
		var st unix.Stat_t
		if isData(name) && unix.Lstat(g.path(name), &st) == nil {
			err = visit(name, &st)
		}
	}
	return err
}

// Surplus returns at most what Shed would free now. With a nil Picker it does not read the index.
func (g *Generation) Surplus(wanted Picker) (bytes int64, err error) {
	if g.Summary() != nil {
		return 0, ErrFrozen
	}
	rest := g.newRemainder()
	if wanted != nil {
		if rest, err = g.divide(wanted, func([]Node) error { return nil }); err != nil {
			return 0, err
		}
	}
	err = g.eachDataFile(func(name string, st *unix.Stat_t) error {
		used, stays := rest.files[name]
		switch {
		case st.Nlink > 1:
		case !stays:
			bytes += st.Blocks * 512
		case used != nil:
			var holes, unused int64
			end := rest.gaps(used, func(_, length int64) { holes, unused = holes+1, unused+length })
			// The file system maps what is left in blocks of its own, of which more holes need more.
			const holesPerMapBlock = 64
			bytes += max(st.Blocks*512-(end-unused)-(2+holes/holesPerMapBlock)*rest.block, 0)
		}
		return nil
	})
	return bytes, err
}

// Shed drops an open generation's local data, protected or not, except that of the wanted files.
// It returns the bytes that the disk got back. Nodes and checksums stay, so reads go to the
// source, and the pieces can be fetched again. Slots from before it are void.
//
// The index is changed and synced first. A crash then leaves files that nothing
// refers to, which are counted, and go at the next shed or at the freeze. If the disk is too
// full for the index, the files go all the same, and no more are written until it has caught up.
func (g *Generation) Shed(wanted Picker) (freed int64, err error) {
	if err := g.guard.writers.close(context.Background()); err != nil {
		return 0, err
	}
	defer g.guard.writers.open()
	if g.Summary() != nil {
		return 0, ErrFrozen
	} else if g.Evicted() {
		return 0, nil
	}
	if err := g.Checkpoint(); err != nil {
		return 0, err
	}
	g.fresh.discard() // closes the segment that was being filled
	rest, err := g.divide(wanted, g.forgetData)
	g.guard.shedUnsaved.Store(true)
	if err == nil {
		err = g.saveShed()
	}
	g.guard.sheds.Add(1)
	if err != nil {
		return 0, err
	}
	freed, shared, err := g.cutTo(rest)
	g.releaseVoidSlots()
	if shared { // the others that have those files now bear more of them
		g.store.Recount(g.store.Generations()...)
	} else {
		g.store.Recount(g)
	}
	return freed, err
}

// saveShed syncs the index, and ends shedUnsaved unless changes are held in memory.
func (g *Generation) saveShed() error {
	held := g.store.index.holding()
	err := g.store.index.sync()
	if err == nil && !held {
		g.guard.shedUnsaved.Store(false)
	}
	return err
}

// shedSaved reports whether files may be written again. Sooner, a power cut could
// leave a new large file with holes under the old record that calls it whole.
func (g *Generation) shedSaved() bool {
	if g.guard.shedUnsaved.Load() && !g.store.index.holding() {
		_ = g.saveShed() // the next write tries again
	}
	return !g.guard.shedUnsaved.Load()
}

// forgetData marks all pieces of some files as not local.
//
// Heads go in a commit of their own, so that no crash leaves a large file whole by its head and without a piece.
func (g *Generation) forgetData(files []Node) error {
	return g.change(func(e *edit) error {
		for i := range files {
			if err := e.forgetPiece(&files[i], head); err != nil {
				return err
			}
		}
		err := e.commit()
		for at := range files {
			n := &files[at]
			for i := int64(0); n.Large() && i < manifest.Pieces(n.Size) && err == nil; i++ {
				if err = e.forgetPiece(n, i); err == nil {
					err = e.flushIfLarge()
				}
			}
		}
		return err
	})
}

// forgetPiece marks a piece or a head as not local.
func (e *edit) forgetPiece(n *Node, i int64) error {
	k := pieceKey{n.Serial, i}
	p, _, err := e.g.piece(k)
	if err != nil || !p.Local {
		return err
	}
	now, err := e.g.node(n.Serial)
	switch {
	case err != nil:
		return err
	case now.Stale: // it left the totals when it was retired
	case i != head:
		e.state.LocalBytes -= int64(manifest.PieceLen(n.Size, i))
	case n.Large():
		e.state.LocalFiles--
	default:
		e.state.add(Totals{LocalFiles: 1, LocalBytes: n.Size}, -1)
	}
	p.Local, p.Segment, p.Offset = false, 0, e.g.guard.shedsOver.Load()+1 // see localUnderLease
	return e.setPiece(k, &p)
}

// cutTo removes all but rest from the data files. It also reports whether one that it removed has other links.
func (g *Generation) cutTo(rest *remainder) (freed int64, shared bool, err error) {
	defer g.Reopen()
	err = g.eachDataFile(func(name string, st *unix.Stat_t) error {
		used, stays := rest.files[name]
		alone := st.Nlink == 1
		if stays && (used == nil || !alone) {
			return nil
		}
		g.folder.Lock()
		defer g.folder.Unlock()
		if err := g.store.step("shed data"); err != nil {
			return err
		}
		var left int64
		var err error
		if stays {
			left, err = rest.punch(g.path(name), used)
		} else {
			// A slot that waits for the NAS has its file open, which would keep the blocks. A
			// large file that was whole is not emptied, since the kernel may be reading it unchecked.
			_, unfinished := g.guard.unfinished.LoadAndDelete(name)
			if alone && (unfinished || strings.HasPrefix(name, segmentPrefix)) {
				_ = os.Truncate(g.path(name), 0)
			}
			err = os.Remove(g.path(name))
		}
		if errors.Is(err, fs.ErrNotExist) { // evicted or dropped meanwhile
			return nil
		} else if err == nil && alone {
			freed += max(st.Blocks*512-left, 0)
		}
		shared = shared || !alone
		return err
	})
	return freed, shared, err
}

// punch frees the unused blocks of a segment, as far as the file system can, and returns the bytes that it still takes.
func (r *remainder) punch(path string, used *big.Int) (int64, error) {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	fd := int(f.Fd())
	end := r.gaps(used, func(off, length int64) {
		_ = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, off, length) // what stays is counted
	})
	var st unix.Stat_t
	if unix.Fstat(fd, &st) == nil && st.Size > end {
		_ = f.Truncate(end)
	}
	err = unix.Fstat(fd, &st)
	return st.Blocks * 512, err
}
