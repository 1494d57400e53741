package cache

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"stagefs/internal/buffer"
	"stagefs/internal/manifest"
)

func (g *Generation) reader(file dataFile, mode openMode) (*openFile, error) {
	return g.store.files.acquire(fileKey{file, g.id, mode}, func() (int, error) { return openPath(g.path(file.name()), mode) })
}

// ReadPiece fills dst from piece i of a file, starting at off within the piece,
// and checks it. It may write to dst up to its capacity. A piece that is not
// there gives ErrNotLocal, and a bad one ErrDamaged.
//
// Durable data is read with direct I/O: the mount's page cache is about to hold
// it, and a second copy would halve the memory that a dataset can use.
func (g *Generation) ReadPiece(n *Node, i int64, dst []byte, off int) error {
	var tried manifest.Piece
	var failed error
	sheds := g.guard.sheds.Load()
	for {
		if now := g.guard.sheds.Load(); now != sheds { // the piece may have been dropped, and fetched again
			sheds, failed = now, nil
		}
		p, _, err := g.Piece(n, i)
		switch {
		case err != nil:
			return err
		case !p.Local:
			return ErrNotLocal
		case p.Zero:
			clear(dst)
			return nil
		case failed != nil && p.Segment == tried.Segment: // otherwise a freeze has just moved it
			if n.Stale {
				return ErrStale
			}
			g.SetDamaged()
			return failed
		}
		mode := readDirect
		if g.Summary() == nil && g.fresh.get(n.pieceKey(i)) != nil {
			mode = readBuffered
		}
		tried, failed = p, g.readChecked(n, i, &p, dst, off, mode)
		if failed == nil || isShortage(failed) {
			return failed
		}
		failed = fmt.Errorf("%w: %w", ErrDamaged, failed)
	}
}

func aligned(buf []byte) bool { return uintptr(unsafe.Pointer(unsafe.SliceData(buf)))%diskBlock == 0 }

func isShortage(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM)
}

func (g *Generation) readChecked(n *Node, i int64, p *manifest.Piece, dst []byte, off int, mode openMode) error {
	file, start := n.place(i, p)
	f, err := g.reader(file, mode)
	if err != nil {
		return err
	}
	defer g.store.files.release(f)
	from, to := manifest.Blocks(off, off+len(dst), manifest.PieceLen(n.Size, i))
	skip := int((start + int64(from)) % diskBlock)
	span := roundUp(skip+to-from, diskBlock)
	buf := dst[:cap(dst)]
	inPlace := skip == 0 && from == off && span <= len(buf) && aligned(buf)
	if !inPlace {
		borrowed := buffer.Take(span)
		defer buffer.Give(borrowed)
		buf = *borrowed
	}
	if err := g.store.files.pread(f, buf[:span], start+int64(from-skip), skip+to-from); err != nil {
		return fmt.Errorf("reading %s: %w", g.path(file.name()), err)
	}
	data := buf[skip : skip+to-from]
	if !p.Check(data, from) {
		return fmt.Errorf("wrong checksum in %s near byte %d", g.path(file.name()), start+int64(from))
	}
	if !inPlace {
		copy(dst, data[off-from:])
	}
	return nil
}

// OpenBacking opens a large file that is wholly local, for the kernel to read
// without the daemon and so without checksums. The caller closes the descriptor.
func (g *Generation) OpenBacking(n *Node) (fd int, ok bool) {
	sheds := g.guard.sheds.Load()
	if local, err := g.Local(n); err != nil || !local || !n.Large() || g.Damaged() {
		return -1, false
	}
	fd, err := openPath(g.path(dataFile{n.Serial, true}.name()), readBuffered)
	// After a shed the name may be missing, or that of a new file with holes.
	shed := g.guard.sheds.Load() != sheds
	var st unix.Stat_t
	if err == nil && !shed && unix.Fstat(fd, &st) == nil && st.Size == n.Size && !g.Damaged() {
		return fd, true
	}
	if err == nil {
		_ = unix.Close(fd)
	}
	if !isShortage(err) && !shed && !g.Evicted() {
		g.SetDamaged()
	}
	return -1, false
}

// Stream calls visit with the checked content of each packed file, reading the
// segments in long runs. data is valid during the call. Damaged files are left out.
func (g *Generation) Stream(visit func(n *Node, data []byte) error) error {
	const run = 8 << 20
	taken := buffer.Take(run)
	defer buffer.Give(taken)
	buf := *taken
	var segment uint64
	var from, to int64
	for next := uint64(Root); ; {
		nodes, after, err := g.Scan(next)
		if err != nil || after == next {
			return err
		}
		next = after
		for i := range nodes {
			n := &nodes[i]
			if !n.IsFile() || n.Large() || n.Size == 0 {
				continue
			}
			p, _, err := g.Piece(n, 0)
			if err != nil {
				return err
			} else if !p.Local || p.Zero {
				continue
			}
			if p.Segment != segment || p.Offset < from || p.Offset+n.Size > to {
				// A jump, as among files taken from another version, is no reason to read ahead.
				span := roundUp(n.Size, diskBlock) + diskBlock
				if p.Offset == 0 || p.Segment == segment && p.Offset >= from && p.Offset <= to+diskBlock {
					span = run
				}
				segment, from = p.Segment, p.Offset/diskBlock*diskBlock
				to = from + g.readRun(segment, buf[:span], from)
			}
			if data := buf[p.Offset-from:][:n.Size]; p.Offset+n.Size <= to && p.Check(data, 0) {
				if err := visit(n, data); err != nil {
					return err
				}
			}
		}
	}
}

// readRun returns how much of buf it could fill.
func (g *Generation) readRun(segment uint64, buf []byte, off int64) int64 {
	f, err := g.reader(dataFile{id: segment}, readDirect)
	if err != nil {
		return 0
	}
	defer g.store.files.release(f)
	n, _ := unix.Pread(f.fd, buf, off)
	return int64(max(n, 0))
}

// SizeIsRight reports whether a large file that is wholly local has its size on
// the disk. Checksums do not cover the holes at its end, nor bytes beyond it.
func (g *Generation) SizeIsRight(n *Node) bool {
	sheds := g.guard.sheds.Load()
	if local, _ := g.Local(n); !local {
		return true
	}
	var st unix.Stat_t
	right := unix.Stat(g.path(dataFile{n.Serial, true}.name()), &st) == nil && st.Size == n.Size
	if g.guard.sheds.Load() != sheds {
		return g.SizeIsRight(n)
	}
	if !right && !g.Evicted() {
		g.SetDamaged()
	}
	return right
}

// Reopen closes the generation's descriptors, which may be of files that are no longer in its folder.
func (g *Generation) Reopen() { g.store.files.forget(func(k fileKey) bool { return k.gen == g.id }) }

// RestoreSize gives a large file its size again.
func (g *Generation) RestoreSize(n *Node) error {
	if _, ok := g.guard.writers.enter(); !ok {
		return errWithdrawn
	}
	defer g.guard.writers.leave()
	file := dataFile{n.Serial, true}
	fd, err := g.create(file, n)
	if err != nil {
		return err
	}
	g.fresh.touch(file)
	return unix.Close(fd)
}
