package cache

import (
	"errors"
	"fmt"
	"strconv"

	"golang.org/x/sys/unix"

	"stagefs/internal/buffer"
	"stagefs/internal/manifest"
)

const (
	segmentSize = 256 << 20
	// diskBlock is the alignment that direct I/O on a local disk works with, whatever the size of a page.
	diskBlock = 4096
	// sector aligns small pieces, so that writing one never tears another.
	sector = 512
)

func roundUp[N int | int64](n, unit N) N { return (n + unit - 1) / unit * unit }

// Slot is room on the disk for one piece. It must end with Commit or Abort.
// A freeze or a shed makes it void: its writes and its Commit then do nothing, and fail with ErrNoRoom.
type Slot struct {
	g        *Generation
	file     *openFile
	direct   *openFile // if the piece is written past the page cache
	offset   int64
	length   int
	reserved int64
	voided   uint64 // the account's slotsVoided, when that was reserved
	repair   bool   // the place that the index already has for the piece

	era    uint64 // of the writers' gate, when the slot was taken
	inside bool   // it is in that gate, or is the freeze's own and needs no leave
	own    bool   // the freeze's own
	void   bool
}

// enter reports whether the slot may touch its file, which it then may until leave.
func (s *Slot) enter() bool {
	if !s.inside && !s.void {
		s.inside = s.g.guard.writers.reenter(s.era)
		s.void = !s.inside
	}
	return s.inside
}

func (s *Slot) leave() {
	if s.inside && !s.own {
		s.inside = false
		s.g.guard.writers.leave()
	}
}

// packedUnit is the alignment of a piece in a segment.
func packedUnit(length int) int64 {
	if length >= manifest.BlockSize {
		return diskBlock
	}
	return sector
}

// Layout adds up the room that the slots of pieces take, if they are reserved in the order in which they are added.
type Layout struct{ packed, large int64 }

// Add counts piece i of a file, and returns the room that it takes.
func (l *Layout) Add(n *Node, i int64) int64 {
	before, length := l.Bytes(), manifest.PieceLen(n.Size, i)
	if n.Large() {
		l.large += roundUp(int64(length), diskBlock)
	} else {
		unit := packedUnit(length)
		l.packed = roundUp(l.packed, unit) + roundUp(int64(length), unit)
	}
	return l.Bytes() - before
}

// Bytes returns the room that all pieces so far take.
func (l *Layout) Bytes() int64 { return l.packed + l.large }

// Reserve makes room for piece i of a file, or returns ErrNoRoom. For a piece
// that is local already, the slot is its present place, to repair it in.
func (g *Generation) Reserve(n *Node, i int64) (*Slot, error) {
	era, ok := g.guard.writers.enter()
	if !ok {
		return nil, errWithdrawn
	}
	defer g.guard.writers.leave()
	p, _, err := g.Piece(n, i)
	if err != nil {
		return nil, err
	}
	length := manifest.PieceLen(n.Size, i)
	if !p.Local && !n.Large() {
		return g.pack(&Slot{g: g, length: length, era: era})
	}
	s := &Slot{g: g, length: length, repair: p.Local, era: era}
	if s.repair {
		g.Reopen()
	} else if err := s.take(roundUp(int64(length), diskBlock)); err != nil {
		return nil, err
	}
	var file dataFile
	file, s.offset = n.place(i, &p)
	return s, s.open(file, n)
}

// ReservePacked makes room in a segment for a file of one piece, which need not have a node yet.
func (g *Generation) ReservePacked(length int) (*Slot, error) {
	era, ok := g.guard.writers.enter()
	if !ok {
		return nil, errWithdrawn
	}
	defer g.guard.writers.leave()
	return g.pack(&Slot{g: g, length: length, era: era})
}

// pack gives a slot its place at the end of the segment that is being filled.
func (g *Generation) pack(s *Slot) (*Slot, error) {
	unit := packedUnit(s.length)
	if err := s.take(roundUp(int64(s.length), unit)); err != nil {
		return nil, err
	}
	f := &g.fresh
	f.mu.Lock()
	if !f.filling || f.end >= segmentSize {
		f.segment, f.end, f.filling = f.segment+1, 0, true
	}
	s.offset = roundUp(f.end, unit)
	gap, file := s.offset-f.end, dataFile{id: g.segmentID(f.segment)}
	f.end = s.offset + s.reserved
	f.mu.Unlock()
	if gap > 0 {
		g.store.settle(g, 0, gap)
	}
	if err := s.open(file, nil); err != nil || unit == sector {
		return s, err
	}
	g.extend(s.file, s.offset+s.reserved)
	return s, nil
}

// extend keeps a segment's size ahead of its writes, since direct writes past
// the end of a file run one at a time. The freeze cuts off what is not used.
func (g *Generation) extend(segment *openFile, end int64) {
	e := &g.extent
	e.Lock()
	defer e.Unlock()
	if e.segment == segment.key.id && e.size >= end || e.segment > segment.key.id {
		return
	}
	e.segment, e.size = segment.key.id, end+4*g.store.disk.memtable
	// Its last byte, rather than ftruncate, which could cut off what a small piece has written further on.
	_ = unix.Fallocate(segment.fd, 0, e.size-1, 1) // without it, writes are only slower
}

func (n *Node) place(i int64, p *manifest.Piece) (dataFile, int64) {
	if n.Large() {
		return dataFile{id: n.Serial, large: true}, i * manifest.PieceSize
	}
	return dataFile{id: p.Segment}, p.Offset
}

func (s *Slot) take(bytes int64) error {
	g := s.g
	if err := g.load(); err != nil {
		return err
	}
	if g.Evicted() || g.Summary() != nil || !g.shedSaved() || !g.reserve(bytes) {
		return ErrNoRoom
	}
	s.reserved = bytes
	sp := &g.store.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	g.account.inSlots += bytes
	s.voided = g.account.slotsVoided
	return nil
}

// giveUpReservation returns what the slot has reserved, unless a shed has taken that back.
func (s *Slot) giveUpReservation() int64 {
	sp, a := &s.g.store.space, &s.g.account
	sp.mu.Lock()
	defer sp.mu.Unlock()
	if s.voided != a.slotsVoided {
		return 0
	}
	a.inSlots -= s.reserved
	return s.reserved
}

// releaseVoidSlots takes back the room of all slots, whose owners may wait long for the source. The writers' gate is closed.
func (g *Generation) releaseVoidSlots() {
	sp := &g.store.space
	sp.mu.Lock()
	reserved := g.account.inSlots
	g.account.inSlots = 0
	g.account.slotsVoided++
	sp.mu.Unlock()
	g.store.settle(g, reserved, 0)
}

func (s *Slot) open(file dataFile, n *Node) error {
	g := s.g
	err := g.makeFolder()
	if err == nil {
		s.file, err = g.store.files.acquire(fileKey{file, g.id, writeBuffered}, func() (int, error) { return g.create(file, n) })
	}
	if err != nil {
		s.Abort()
	}
	return writeError(err)
}

func writeError(err error) error {
	if isFull(err) {
		return fmt.Errorf("%w: %w", ErrNoRoom, err)
	}
	return err
}

// create opens a data file for writing. A large file has its full size from the start.
func (g *Generation) create(file dataFile, n *Node) (int, error) {
	g.folder.Lock()
	defer g.folder.Unlock()
	if g.Evicted() || g.Lost() {
		return -1, ErrNoRoom
	}
	if err := g.store.step("create a data file"); err != nil {
		return -1, err
	}
	fd, err := openPath(g.path(file.name()), writeBuffered)
	var st unix.Stat_t
	if err != nil || !file.large || unix.Fstat(fd, &st) == nil && st.Size == n.Size {
		return fd, err
	}
	// If the file was lost or cut, what the index calls local is about to become holes.
	g.keys.RLock()
	local, err := g.localBytes(n)
	g.keys.RUnlock()
	if local > 0 {
		g.setDamaged()
		g.Reopen()
	} else if err == nil && st.Size == 0 {
		g.guard.unfinished.Store(file.name(), nil)
	}
	if err = errors.Join(err, unix.Ftruncate(fd, n.Size)); err != nil {
		_ = unix.Close(fd)
	}
	return fd, err
}

// Target returns the write that stores data, for an engine that makes it itself and then calls Written.
//
// A piece of a block or more goes past the page cache if its memory starts on a
// page and has the capacity to end on one. That saves allocating, filling and
// dropping pages that nobody would read.
//
// A void slot has nothing to write. For any other, a freeze or a shed waits until Written or Abort.
func (s *Slot) Target(data []byte) (fd int, offset int64, padded []byte) {
	if !s.enter() {
		return s.file.fd, s.offset, nil
	}
	g, key, size := s.g, s.file.key, roundUp(len(data), diskBlock)
	if s.repair || len(data) < manifest.BlockSize || size > cap(data) || !aligned(data) || key.large && size > len(data) {
		return s.file.fd, s.offset, data
	}
	if !hasPagesToItself(key.large, buffer.Page) {
		return s.file.fd, s.offset, data
	}
	key.mode = writeDirect
	if s.direct == nil {
		// Through the open descriptor, so that it is the same file whatever has become of its name.
		direct, err := g.store.files.acquire(key, func() (int, error) { return openPath("/proc/self/fd/"+strconv.Itoa(s.file.fd), writeDirect) })
		if err != nil {
			return s.file.fd, s.offset, data
		}
		s.direct = direct
	}
	clear(data[len(data):size])
	return s.direct.fd, s.offset, data[:size]
}

// hasPagesToItself reports whether a piece of a block or more shares no page with another piece. If it did, the
// other's buffered write could put stale bytes over its direct one. Segments are laid out alike at any page size.
func hasPagesToItself(large bool, page buffer.PageSize) bool {
	if large {
		return page.Divides(manifest.PieceSize)
	}
	return page.Divides(diskBlock)
}

// Written takes the outcome of such a write, and returns it with a full disk as ErrNoRoom.
func (s *Slot) Written(err error) error {
	if !s.enter() {
		return errWithdrawn
	}
	defer s.leave()
	if err == nil {
		if err = s.g.store.step("write data"); err != nil {
			_ = pwrite(s.file.fd, make([]byte, s.length), s.offset) // an injected failure loses the bytes, as a real one does
		}
	}
	if err != nil {
		return writeError(fmt.Errorf("writing %s: %w", s.g.path(s.file.key.name()), err))
	}
	return nil
}

// Write stores the piece's bytes.
func (s *Slot) Write(data []byte) error {
	fd, offset, padded := s.Target(data)
	return s.Written(pwrite(fd, padded, offset))
}

// Abort gives the room back. It does nothing after Commit.
func (s *Slot) Abort() {
	s.end(0)
	s.leave()
}

func (s *Slot) end(written int64) {
	for _, f := range []*openFile{s.file, s.direct} {
		if f != nil {
			s.g.store.files.release(f)
		}
	}
	s.g.store.settle(s.g, s.giveUpReservation(), written)
	s.file, s.direct, s.reserved = nil, nil, 0
}

// writeBehind is how much of a data file is written before the disk is told to start on it.
const writeBehind = 8 << 20

// Commit makes the piece readable at once, and durable at the next checkpoint.
// Its bytes must have been written, unless p is Zero.
func (s *Slot) Commit(n *Node, i int64, p manifest.Piece) error {
	if !s.enter() {
		s.end(0)
		return errWithdrawn
	}
	defer s.leave()
	g, file, end := s.g, s.file.key.dataFile, s.offset+int64(s.length)
	if edge := s.offset / writeBehind * writeBehind; edge > 0 && s.offset-edge < roundUp(int64(s.length), sector) && !p.Zero && s.direct == nil {
		_ = unix.SyncFileRange(s.file.fd, edge-writeBehind, writeBehind, unix.SYNC_FILE_RANGE_WRITE) // the sync reports what fails
	}
	if p.Zero {
		s.end(0)
	} else {
		s.end(s.reserved)
	}
	if g.Evicted() || g.Lost() {
		return nil
	}
	p.Local = true
	if !file.large && !p.Zero {
		p.Segment, p.Offset = file.id, s.offset
	}
	if file.large || !p.Zero {
		g.fresh.touch(file)
	}
	if s.repair {
		return nil
	}
	return g.keep(n, i, p, end)
}

// keep records a piece whose file has been touched. The caller is in the writers' gate.
func (g *Generation) keep(n *Node, i int64, p manifest.Piece, end int64) error {
	fresh := &freshPiece{Piece: p, end: end, adds: Totals{LocalBytes: int64(manifest.PieceLen(n.Size, i))}}
	if !n.Large() {
		fresh.adds.LocalFiles = 1
	}
	g.fresh.put(n.pieceKey(i), fresh)
	if n.Large() {
		return g.complete(n)
	}
	return nil
}
