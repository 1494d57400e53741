package source

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/buffer"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/text"
)

// MaxEntries is the most entries that one directory may have.
const MaxEntries = 20_000_000

// Tree reads one version. Its methods block on the NAS, so they are called inside Call.
//
// Nothing is trusted by its path. Directories are opened without following
// links and compared with what was recorded, and so is each file after it is
// read, so a path that is swapped meanwhile gives ErrChanged.
type Tree struct {
	Source *Source
	Real   string
	// File, if set, is the only name that the root shows.
	File string
	// Ops counts the requests made, by kind.
	Ops *OpCounts

	noXattrs  atomic.Uint64 // one more than the device that is known to have none
	mu        sync.Mutex
	reachable map[string]bool // by directory above a link's target: whether it admits all whom the root admits
	isLink    map[string]bool // by directory on the way to a link's target
}

// OpCounts counts requests by kind.
type OpCounts [NumOps]atomic.Int64

// Graft is a part of the source that appears in the version: its root, or a link's target.
type Graft struct{ Real, Rel string }

// Where is a file's place in the version and at the source.
type Where struct {
	Rel, Real string
	Grafts    []Graft // the root first, and last the one that holds the file
}

// Top returns the place of the root.
func (t *Tree) Top() Where { return Where{Real: t.Real, Grafts: []Graft{{Real: t.Real}}} }

// Child returns the place of an entry of w. via is the entry's Attr.Via.
func (w Where) Child(name, via string) Where {
	w.Rel = manifest.Join(w.Rel, name)
	if via == "" {
		w.Real = w.Real + "/" + name
		return w
	}
	w.Real, w.Grafts = via, append(slices.Clip(w.Grafts), Graft{Real: via, Rel: w.Rel})
	return w
}

// Flags and fields of the system calls with which both engines read a file.
const (
	// OpenFlags cannot block on a FIFO that was swapped in.
	OpenFlags = unix.O_RDONLY | unix.O_CLOEXEC | unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_NOCTTY
	// RecheckFlags ask the server, not the client's cache, whether the file is still the same.
	RecheckFlags = unix.AT_EMPTY_PATH | unix.AT_STATX_FORCE_SYNC
	StatMask     = unix.STATX_BASIC_STATS
)

// AttrOf converts the result of statx.
func AttrOf(st *unix.Statx_t) manifest.Attr {
	at := func(t unix.StatxTimestamp) manifest.Time { return manifest.Time{Sec: t.Sec, Nsec: t.Nsec} }
	a := manifest.Attr{
		Mode: uint32(st.Mode), UID: st.Uid, GID: st.Gid, Nlink: st.Nlink, Size: int64(st.Size), Blocks: int64(st.Blocks),
		Atime: at(st.Atime), Mtime: at(st.Mtime), Ctime: at(st.Ctime), Ino: st.Ino,
	}
	if kind := a.Type(); kind == unix.S_IFCHR || kind == unix.S_IFBLK {
		a.Rdev = unix.Mkdev(st.Rdev_major, st.Rdev_minor)
	}
	return a
}

// Stat asks the server for the basic attributes at a real path.
func (t *Tree) Stat(path string) (manifest.Attr, error) {
	t.Ops[OpStat].Add(1)
	var st unix.Statx_t
	err := t.Source.set.inParent(path, func(dirfd int, name string) (err error) {
		st, err = t.timedStatx(dirfd, name, unix.AT_STATX_FORCE_SYNC)
		return err
	})
	return t.withoutSiblings(path, AttrOf(&st)), Error("stat", path, t.Source.set.orUnmounted(path, err))
}

// describePath is describe for a path that has been there before.
func (t *Tree) describePath(path string, uncached bool) (a manifest.Attr, err error) {
	set := t.Source.set
	unreached := set.inParent(path, func(dirfd int, name string) error {
		a, err = t.describe(dirfd, name, path, uncached)
		return nil
	})
	switch {
	case set.missedOnAutofs(path, cmp.Or(unreached, err)):
		return a, Error("stat", path, errUnmounted)
	case unreached != nil:
		return a, Error("stat", path, unreached)
	}
	return a, err
}

// describe returns all that is recorded of name in dirfd, which lies at path.
func (t *Tree) describe(dirfd int, name, path string, uncached bool) (manifest.Attr, error) {
	t.Ops[OpStat].Add(1)
	flags := unix.AT_STATX_SYNC_AS_STAT
	if uncached {
		flags = unix.AT_STATX_FORCE_SYNC
	}
	st, err := t.timedStatx(dirfd, name, flags)
	if err != nil {
		return manifest.Attr{}, Error("stat", path, err)
	}
	return t.complete(&st, dirfd, name, path)
}

func (t *Tree) timedStatx(dirfd int, name string, flags int) (unix.Statx_t, error) {
	defer t.Source.timed(time.Now())
	return statx(dirfd, name, flags)
}

func (t *Tree) complete(st *unix.Statx_t, dirfd int, name, path string) (a manifest.Attr, err error) {
	a = t.withoutSiblings(path, AttrOf(st))
	switch {
	case a.Size > manifest.MaxSize:
		err = fmt.Errorf("%s is larger than 64 TiB, the limit for one file", text.Printable(path))
	case a.Type() == unix.S_IFLNK:
		t.Ops[OpReadlink].Add(1)
		a.Target, err = readlink(dirfd, name)
		err = Error("read the link", path, err)
	case t.Source.set.Shared && (a.IsDir() || a.IsFile()):
		err = Error("read the ACL of", path, t.readACL(dirfd, name, path, unix.Mkdev(st.Dev_major, st.Dev_minor), &a))
	}
	return a, err
}

// Dir is an open directory of a tree. It may be closed while a request that was given up still uses it.
type Dir struct {
	Where
	Attr   manifest.Attr // as it was when opened
	tree   *Tree
	file   *os.File
	device uint64
}

// Purpose is what a directory is opened for.
type Purpose int

// The purposes.
const (
	ToLookUp Purpose = iota
	// ToList may take the directory's attributes from the client's cache. If those are out of date they
	// are older than the listing, so the next comparison with the source has it listed again.
	ToList
	ToListUncached
)

// OpenDir opens the directory that was recorded as want.
func (t *Tree) OpenDir(w Where, want *manifest.Attr, purpose Purpose) (*Dir, error) {
	flags, list := unix.O_DIRECTORY|unix.O_CLOEXEC|unix.O_NOFOLLOW, purpose != ToLookUp
	if !list {
		flags |= unix.O_PATH
	}
	fd, err := t.Source.set.open(w.Real, flags)
	if err != nil {
		return nil, Error("open", w.Real, t.Source.set.orUnmounted(w.Real, err))
	}
	d := &Dir{Where: w, tree: t, file: os.NewFile(uintptr(fd), w.Real), Attr: *want}
	sync := unix.AT_STATX_SYNC_AS_STAT
	if purpose == ToListUncached {
		sync = unix.AT_STATX_FORCE_SYNC
	}
	t.Ops[OpStat].Add(1)
	st, err := t.timedStatx(fd, "", unix.AT_EMPTY_PATH|sync)
	now := t.withoutSiblings(w.Real, AttrOf(&st))
	d.device = unix.Mkdev(st.Dev_major, st.Dev_minor)
	switch {
	case err != nil:
		err = Error("stat", w.Real, err)
	case now.Ino != want.Ino && w.Rel == "":
		err = cmp.Or(t.Replaced(want), ErrChanged)
	case now.Ino != want.Ino:
		err = fmt.Errorf("%s %w", text.Printable(w.Real), ErrChanged)
	case list && !now.Same(want):
		d.Attr, err = t.complete(&st, fd, ".", w.Real)
		d.Attr.Via, d.Attr.Hidden = want.Via, want.Hidden
		if want.Hidden {
			d.Attr.Class = want.Class
		}
	}
	if err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

// Close can be called twice.
func (d *Dir) Close() { _ = d.file.Close() }

// The bounds on one read of a directory. FUSE clears as much memory for each, so it should be small. But
// an NFS client asks for attributes along with the names only during the first, so that should take in them all.
const (
	leastListing    = 4 << 10
	leastNFSListing = 64 << 10
	mostListing     = 1 << 20
)

// Names returns the directory's names, sorted.
func (d *Dir) Names() (names []string, err error) {
	if d.tree.File != "" {
		return []string{d.tree.File}, nil
	}
	d.tree.Ops[OpList].Add(1)
	size := 4 * d.Attr.Size
	if d.tree.Source.set.onNFS(d.device) {
		size = max(size, leastNFSListing)
	}
	for len(names) <= MaxEntries {
		var ended bool
		if names, ended, err = d.readNames(names, int(min(max(size, leastListing), mostListing))); err != nil {
			return nil, Error("list", d.Real, err)
		}
		if ended {
			slices.Sort(names)
			return slices.Compact(names), nil
		}
		const growth, direntSize = 8, 40
		size = growth * direntSize * int64(len(names))
	}
	return nil, fmt.Errorf("%s has more than %d entries, the limit for one directory; split it", text.Printable(d.Real), MaxEntries)
}

// readNames appends the names that one read of size bytes gives.
func (d *Dir) readNames(names []string, size int) (_ []string, ended bool, err error) {
	buf := buffer.Take(size)
	defer buffer.Give(buf)
	var filled int
	err = d.control(func(fd int) error {
		return retry(func() (err error) {
			filled, err = unix.Getdents(fd, *buf)
			return err
		})
	})
	if err != nil {
		return nil, false, err
	}
	_, _, names = unix.ParseDirent((*buf)[:filled], -1, names)
	return names, filled == 0, nil
}

// control calls use with the directory's descriptor, unless that has been closed.
func (d *Dir) control(use func(fd int) error) error {
	conn, err := d.file.SyscallConn()
	if err != nil {
		return err
	}
	closed := conn.Control(func(fd uintptr) { err = use(int(fd)) })
	return cmp.Or(closed, err)
}

// snapshotDirs are where a NAS shows its snapshots inside a live tree.
var snapshotDirs = []string{".snapshot", ".snapshots", ".snap", ".zfs"}

// Describe passes to found what the version has under each name: for a link that
// leaves it, that may be the link's target. It passes over the names that are absent.
func (d *Dir) Describe(names []string, uncached bool, found func(i int, a manifest.Attr)) error {
	set := d.tree.Source.set
	mounts := set.mounts.current(set.Avoid)
	return d.control(func(fd int) error {
		for i, name := range names {
			if a, err := d.describe(fd, mounts, name, uncached); err == nil {
				found(i, a)
			} else if fault.Of(err) != fault.NotFound {
				return err
			}
		}
		return nil
	})
}

// Confirm returns a regular file's present attributes, with the permissions that known has, if the file is
// still in that state. It spares the request for its ACL, which cannot change without the change time.
func (d *Dir) Confirm(name string, uncached bool, known *manifest.Attr) (now manifest.Attr, same bool) {
	set := d.tree.Source.set
	if !known.IsFile() || known.Via != "" || set.avoidedIn(set.mounts.current(set.Avoid), d.Real+"/"+name) {
		return now, false
	}
	flags := unix.AT_STATX_SYNC_AS_STAT
	if uncached {
		flags = unix.AT_STATX_FORCE_SYNC
	}
	d.tree.Ops[OpStat].Add(1)
	err := d.control(func(fd int) error {
		st, err := d.tree.timedStatx(fd, name, flags)
		now = AttrOf(&st)
		return err
	})
	now.ACL, now.Class, now.Hidden = known.ACL, known.Class, known.Hidden
	return now, err == nil && now.Same(known)
}

func (d *Dir) describe(fd int, mounts mountTable, name string, uncached bool) (a manifest.Attr, err error) {
	path := d.Real + "/" + name
	if len(path) > manifest.MaxPath {
		return a, fmt.Errorf("%s is longer than %d bytes, the limit for a path", text.Printable(path), manifest.MaxPath)
	}
	if d.tree.hides(name) || d.tree.Source.set.avoidedIn(mounts, path) {
		return a, Error("stat", path, unix.ENOENT)
	}
	a, err = d.tree.describe(fd, name, path, uncached)
	switch {
	case d.tree.Source.set.triggerFailed(path, err):
		return a, Error("stat", path, errUnmounted)
	case err != nil:
		return a, err
	case a.IsDir() && slices.Contains(snapshotDirs, name):
		return a, Error("stat", path, unix.ENOENT)
	case d.tree.File != "" && a.IsDir(): // it is another version now
		return a, Error("stat", path, unix.ENOENT)
	case d.tree.File != "" && a.Type() == unix.S_IFLNK:
		return d.tree.followLone(a, uncached)
	case a.Type() == unix.S_IFLNK:
		return d.tree.follow(d.Where, a, uncached)
	}
	return a, nil
}

// Restat returns all that would be recorded now of a file that is no link.
func (t *Tree) Restat(path string) (manifest.Attr, error) {
	return t.describePath(path, true)
}

// ErrReplaced means that the version's root was deleted, or is another directory by now.
var ErrReplaced = errors.New("was removed or replaced")

// Replaced returns nil if the root is still the one that was recorded, class
// Unavailable if the NAS is missing, and ErrReplaced otherwise. It tells a
// deletion from an outage.
func (t *Tree) Replaced(root *manifest.Attr) error {
	now, err := t.Stat(t.Real)
	if err == nil && now.Ino == root.Ino {
		return nil
	}
	if err != nil && fault.Of(err) != fault.NotFound {
		return err
	}
	if err := t.Source.present(); err != nil {
		return err
	}
	// The version's own directory, or one above it, may be where a NAS is mounted.
	for dir := t.Real; dir != "/"; dir = filepath.Dir(dir) {
		if t.Source.set.isEmptyDir(dir) {
			return fault.Unavailable.Errorf("%s is empty; check that the NAS is mounted", text.Printable(dir))
		}
		if _, err := t.Source.set.lstat(dir, 0); err == nil {
			break
		}
	}
	// A NAS that was mounted again during these checks has passed them all.
	now, err = t.Stat(t.Real)
	if err == nil && now.Ino == root.Ino {
		return nil
	}
	if fault.Of(err) == fault.Unavailable {
		return err
	}
	return fault.NotFound.Errorf("%s %w", text.Printable(t.Real), ErrReplaced)
}

func (s *Set) isEmptyDir(dir string) bool {
	fd, _, err := s.openDir(dir, os.O_RDONLY)
	if err != nil {
		return false
	}
	f := os.NewFile(uintptr(fd), dir)
	defer f.Close()
	names, _ := f.Readdirnames(1)
	return len(names) == 0
}
