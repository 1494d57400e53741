package stager

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"runtime"
	"slices"
	"strings"
	"sync"

	"stagefs/cache"
	"stagefs/internal/archive"
	"stagefs/internal/buffer"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// membersPerFlush is how many small members are stored before they are indexed together.
const membersPerFlush = 1 << 14

// unpacker turns an archive's stream into a tree. A later member may replace an
// earlier one, so readers see nothing until the root is Listed, at the very end.
// After that, unpacking again only fills in pieces.
type unpacker struct {
	*run
	indexing bool
	resumed  bool
	repair   bool

	dirs    map[string]*cache.Node
	waiting map[uint64]map[string]*member // by directory and name
	count   int
	ordinal uint64 // of the present member

	// Workers compute checksums and write, while the stream is read.
	work    chan func() error
	working sync.WaitGroup
}

// member is a file of the archive whose pieces have been read.
type member struct {
	cache.Item
	sink *sink // of a small file that waits for its node
}

func (r *run) unpack(ctx context.Context, repair bool) error {
	root, err := r.Gen.Node(cache.Root)
	if err != nil {
		return err
	}
	first, err := r.Gen.Entries(cache.Root, "", 1)
	if err != nil {
		return err
	}
	u := &unpacker{
		run: r, indexing: !root.Listed, resumed: len(first) > 0, repair: repair,
		dirs: map[string]*cache.Node{"": &root}, waiting: map[uint64]map[string]*member{}, work: make(chan func() error, 16),
	}
	r.Gen.SetUnseen(u.indexing)
	defer r.Gen.SetUnseen(false)
	var workers sync.WaitGroup
	for range min(runtime.NumCPU(), 8) {
		workers.Go(func() {
			for task := range u.work {
				if err := task(); errors.Is(err, cache.ErrNoRoom) {
					r.full.Store(true)
				} else if err != nil {
					r.fail(err)
				}
				u.working.Done()
			}
		})
	}
	defer workers.Wait()
	defer close(u.work)
	err = r.archiveReader(ctx, r.request, !u.indexing).walk(func(m *archive.Member, content io.Reader) error {
		return cmp.Or(ctx.Err(), u.add(ctx, m, content))
	})
	if err = cmp.Or(err, u.flush()); err == nil && u.indexing && ctx.Err() == nil {
		err = u.reveal()
	}
	if err != nil {
		r.fail(err)
	}
	r.listed.Store(err == nil)
	return r.outcome(ctx)
}

// reveal marks every directory as listed, the root last.
func (u *unpacker) reveal() error {
	for _, at := range slices.Backward(slices.Sorted(maps.Keys(u.dirs))) {
		if err := u.Gen.SetDir(u.dirs[at].Serial, u.dirs[at].Attr, true); err != nil {
			return err
		}
	}
	return nil
}

func split(at string) (dir, name string) {
	dir, name = path.Split(at)
	return strings.TrimSuffix(dir, "/"), name
}

func (u *unpacker) invalid(format string, args ...any) error {
	return fault.Mark(fmt.Errorf(format, args...), archive.ErrInvalid)
}

// dir returns the directory at a path, making it and its parents if the archive has not named them.
func (u *unpacker) dir(at string, named bool) (*cache.Node, error) {
	if n := u.dirs[at]; n != nil {
		return n, nil
	}
	above, name := split(at)
	parent, err := u.dir(above, false)
	if err != nil {
		return nil, err
	}
	if u.waiting[parent.Serial][name] != nil {
		if err := u.flush(); err != nil {
			return nil, err
		}
	}
	n, err := u.Gen.Lookup(parent.Serial, name)
	switch {
	case err == nil && n.IsDir():
	case err != nil && !errors.Is(err, cache.ErrAbsent):
		return nil, err
	case !u.indexing:
		return nil, cache.ErrAbsent
	case err == nil && !named && n.Ino < u.ordinal: // and not a later member, left by an earlier run
		return nil, u.invalid("it has members below %s, which is no directory", text.Printable(at))
	default:
		nodes, err := u.Gen.Put(parent.Serial, []cache.Item{{Name: name, Attr: ArchiveRoot(u.Root)}})
		if err != nil {
			return nil, err
		}
		n = nodes[0]
	}
	u.dirs[at] = &n
	return &n, nil
}

func (u *unpacker) add(ctx context.Context, m *archive.Member, content io.Reader) error {
	item := cache.Item{Attr: u.memberAttr(m)}
	u.ordinal = uint64(m.Ordinal)
	if item.IsDir() {
		if !u.indexing {
			return nil
		}
		n, err := u.dir(m.Path, true)
		if err == nil && m.Path != "" { // the kernel has seen the root by now
			n.Attr = item.Attr
		}
		return err
	} else if m.Path == "" || item.Size > manifest.MaxSize || len(m.Path) > manifest.MaxPath || len(m.Target) > manifest.MaxPath {
		return u.invalid("the member %s has no name, or is beyond the limits on paths and sizes", text.Printable(m.Path))
	}
	above, name := split(m.Path)
	dir, err := u.dir(above, false)
	if errors.Is(err, cache.ErrAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	item.Name = name
	if u.resumed && m.LinkTo == "" {
		if n, err := u.Gen.Lookup(dir.Serial, name); err == nil && n.Ino == item.Ino && u.waiting[dir.Serial][name] == nil {
			return u.fill(ctx, &n, m, content)
		}
	}
	if !u.indexing {
		return nil
	}
	if u.dirs[m.Path] != nil {
		if err := u.flush(); err != nil {
			return err
		}
		maps.DeleteFunc(u.dirs, func(at string, _ *cache.Node) bool { return at == m.Path || strings.HasPrefix(at, m.Path+"/") })
	}
	item.Leaves = m.Target != "" && !source.StaysInside(m.Target, strings.Count(m.Path, "/"))
	if item.Leaves {
		u.warnLink(above, &item)
	}
	switch {
	case m.LinkTo != "":
		return u.link(dir, name, m)
	case item.IsFile() && item.Size > manifest.PieceSize:
		if u.waiting[dir.Serial][name] != nil {
			err = u.flush()
		}
		nodes, failed := u.Gen.Put(dir.Serial, []cache.Item{item})
		if err = cmp.Or(err, failed); err != nil {
			return err
		}
		return u.fill(ctx, &nodes[0], m, content)
	}
	return u.addSmall(ctx, dir, &member{Item: item}, m, content)
}

func (u *unpacker) link(dir *cache.Node, name string, m *archive.Member) error {
	above, targetName := split(m.LinkTo)
	home, target, err := u.dirs[above], cache.Node{}, cache.ErrAbsent
	if home != nil {
		if u.waiting[home.Serial][targetName] != nil || u.waiting[dir.Serial][name] != nil {
			if err := u.flush(); err != nil {
				return err
			}
		}
		target, err = u.Gen.Lookup(home.Serial, targetName)
	}
	if errors.Is(err, cache.ErrAbsent) || err == nil && target.IsDir() {
		return u.invalid("%s is a hard link to %s, which is no earlier file", text.Printable(m.Path), text.Printable(m.LinkTo))
	} else if err != nil {
		return err
	}
	return u.Gen.Link(dir.Serial, name, target.Serial)
}

// process reads a sink's piece from the stream, and has a worker verify it and then call verified.
func (u *unpacker) process(m *archive.Member, s *sink, content io.Reader, verified func() error) error {
	buf := buffer.Take(s.length())
	data := (*buf)[:s.length()]
	if _, err := io.ReadFull(content, data); err != nil {
		return err
	}
	if m.Offset >= 0 {
		s.piece.Pack, s.piece.PackOffset = 1, m.Offset+s.offset()
	}
	u.working.Add(1)
	u.work <- func() error {
		defer buffer.Give(buf)
		if !s.verify(data) {
			s.abort()
			return changedError(u.Real)
		}
		defer func() { s.data = nil }()
		return verified()
	}
	return nil
}

// keep gives a piece of a member its room, if it is to be kept and fits.
func (u *unpacker) keep(ctx context.Context, m *archive.Member, s *sink, try func() (*cache.Slot, error)) error {
	if u.ListOnly || !u.Filter.picks(m.Path) {
		return nil
	}
	s.room = func() (*cache.Slot, error) { return u.reserve(ctx, try, func() { _ = u.flush() }) }
	if err := s.reserve(); !errors.Is(err, cache.ErrNoRoom) {
		return err
	}
	return nil
}

func (u *unpacker) addSmall(ctx context.Context, dir *cache.Node, entry *member, m *archive.Member, content io.Reader) (err error) {
	if entry.IsFile() && m.Size > 0 {
		s := u.checkingSink(want{node: &cache.Node{Attr: entry.Attr}}, 0, int(m.Size))
		if err = u.keep(ctx, m, s, func() (*cache.Slot, error) { return u.Gen.ReservePacked(int(m.Size)) }); err != nil {
			return err
		}
		entry.sink = s
		err = u.process(m, s, content, func() error {
			entry.Pieces = []manifest.Piece{s.piece}
			return s.write()
		})
	}
	if err == nil && (u.waiting[dir.Serial][entry.Name] != nil || u.count >= membersPerFlush) {
		err = u.flush()
	}
	if err != nil {
		u.working.Wait()
		if entry.sink != nil {
			entry.sink.abort()
		}
		return err
	}
	u.count++
	if u.waiting[dir.Serial] == nil {
		u.waiting[dir.Serial] = map[string]*member{}
	}
	u.waiting[dir.Serial][entry.Name] = entry
	return nil
}

// flush indexes the small members that wait.
func (u *unpacker) flush() (err error) {
	u.working.Wait()
	for _, dir := range slices.Sorted(maps.Keys(u.waiting)) {
		members := slices.SortedFunc(maps.Values(u.waiting[dir]), func(a, b *member) int { return strings.Compare(a.Name, b.Name) })
		items := make([]cache.Item, len(members))
		for i, m := range members {
			items[i] = m.Item
		}
		nodes, failed := u.Gen.Put(dir, items)
		for i, m := range members {
			if m.sink != nil && failed == nil {
				err = cmp.Or(err, u.commit(m.sink, &nodes[i]))
			} else if m.sink != nil {
				m.sink.abort()
			}
		}
		err = cmp.Or(err, failed)
	}
	clear(u.waiting)
	u.count = 0
	return err
}

// commit makes a small member local. If its room was taken back, it is indexed all the same.
func (u *unpacker) commit(s *sink, n *cache.Node) error {
	s.node = n
	err := s.commit()
	if errors.Is(err, cache.ErrNoRoom) {
		u.full.Store(true)
		return nil
	}
	return err
}

// lacks reports whether this pass should store a piece.
func (u *unpacker) lacks(w *want) bool {
	if u.repair {
		return w.piece.Local && u.checkPiece(w) != nil
	}
	return !w.piece.Local
}

// fill stores the pieces that a member's node lacks, and records the checksums of those that it does not keep.
func (u *unpacker) fill(ctx context.Context, n *cache.Node, m *archive.Member, content io.Reader) error {
	if !n.IsFile() {
		return nil
	}
	pieces := make([]manifest.Piece, manifest.Pieces(n.Size))
	for i := range int64(len(pieces)) {
		w, err := u.want(n, i)
		if err != nil {
			return err
		}
		s := u.checkingSink(w, 0, w.length())
		if u.lacks(&w) {
			err = u.keep(ctx, m, s, s.freeRoom)
		}
		s.known = s.known && s.slot != nil // what is not kept is only described
		if err == nil {
			err = u.process(m, s, content, func() error {
				pieces[i] = s.piece
				return s.store()
			})
		}
		if err != nil {
			s.abort()
			return err
		}
	}
	if !u.indexing || !n.Large() {
		return nil
	}
	u.working.Wait()
	_, err := u.Gen.Put(n.Parent, []cache.Item{{Name: n.Name, Attr: n.Attr, Pieces: pieces}})
	return cmp.Or(err, u.Gen.Complete(n))
}
