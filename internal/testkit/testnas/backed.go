package testnas

import (
	"encoding/binary"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// backed serves a directory. A node is one file under one path, so that faults
// and denials by path are exact; hard links are several nodes with one inode
// number. A node whose path leads elsewhere is stale, unless it is open.
type backed struct {
	root string

	mu     sync.Mutex // guards the fields below, and those of the nodes
	nodes  map[uint64]*node
	ids    map[identity]uint64
	lastID uint64
}

// identity has the type and the birth time because inode numbers are reused.
type identity struct {
	path  string
	ino   uint64
	kind  uint16
	birth unix.StatxTimestamp
}

type node struct {
	identity
	lookups uint64
	open    []int // descriptors
}

func newBacked(root string) (*backed, error) {
	if _, err := os.Stat(root + "/"); err != nil {
		return nil, err
	}
	return &backed{
		root: root + "/", nodes: map[uint64]*node{fuse.FUSE_ROOT_ID: {}}, ids: map[identity]uint64{}, lastID: fuse.FUSE_ROOT_ID,
	}, nil
}

func (b *backed) identity(id uint64) identity {
	b.mu.Lock()
	defer b.mu.Unlock()
	if n := b.nodes[id]; n != nil {
		return n.identity
	}
	return identity{}
}

func (b *backed) path(id uint64) string { return b.identity(id).path }

// stat fills out for the file at fd and name, which the mount calls path.
func stat(fd int, name, path string, out *fuse.Attr) (identity, error) {
	var st unix.Statx_t
	if err := unix.Statx(fd, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &st); err != nil {
		return identity{}, err
	}
	*out = fuse.Attr{
		Ino: st.Ino, Size: st.Size, Blocks: st.Blocks, Blksize: 1 << 20, Mode: uint32(st.Mode), Nlink: st.Nlink,
		Owner: fuse.Owner{Uid: st.Uid, Gid: st.Gid}, Rdev: uint32(unix.Mkdev(st.Rdev_major, st.Rdev_minor)),
		Atime: uint64(st.Atime.Sec), Atimensec: st.Atime.Nsec,
		Mtime: uint64(st.Mtime.Sec), Mtimensec: st.Mtime.Nsec,
		Ctime: uint64(st.Ctime.Sec), Ctimensec: st.Ctime.Nsec,
	}
	if path == "" {
		return identity{}, nil // the root is whatever is there
	}
	return identity{path, st.Ino, st.Mode & unix.S_IFMT, st.Btime}, nil
}

// locate returns a path that leads to the node now, and its attributes.
func (b *backed) locate(id uint64, out *fuse.Attr) (string, error) {
	want := b.identity(id)
	got, err := stat(unix.AT_FDCWD, b.root+want.path, want.path, out)
	if err == nil && got != want || err == unix.ENOENT || err == unix.ENOTDIR {
		err = unix.ESTALE
	}
	return b.root + want.path, err
}

func (b *backed) attr(id uint64, out *fuse.Attr) error {
	_, err := b.locate(id, out)
	if err == unix.ESTALE {
		b.mu.Lock()
		defer b.mu.Unlock()
		if n := b.nodes[id]; n != nil && len(n.open) > 0 {
			_, err = stat(n.open[0], "", n.path, out)
		}
	}
	return err
}

func (b *backed) lookup(parent uint64, name string, out *fuse.Attr) (uint64, error) {
	if _, err := b.locate(parent, out); err != nil {
		return 0, err
	}
	path := join(b.path(parent), name)
	found, err := stat(unix.AT_FDCWD, b.root+path, path, out)
	if err != nil {
		return 0, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	id, known := b.ids[found]
	if !known {
		b.lastID++
		id = b.lastID
		b.ids[found], b.nodes[id] = id, &node{identity: found}
	}
	b.nodes[id].lookups++
	return id, nil
}

func (b *backed) forget(id, lookups uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if n := b.nodes[id]; n != nil && id != fuse.FUSE_ROOT_ID {
		n.lookups -= lookups
		if n.lookups == 0 {
			delete(b.nodes, id)
			delete(b.ids, n.identity)
		}
	}
}

// fetch runs a call that fills a buffer from the node's path.
func (b *backed) fetch(id uint64, call func(path string, buf []byte) (int, error)) ([]byte, error) {
	path, err := b.locate(id, new(fuse.Attr))
	if err != nil {
		return nil, err
	}
	buf := make([]byte, unix.PathMax)
	n, err := call(path, buf)
	if err == unix.ERANGE {
		buf = make([]byte, 64<<10)
		n, err = call(path, buf)
	}
	if err != nil {
		return nil, err
	}
	return buf[:n], nil
}

func (b *backed) readlink(id uint64) ([]byte, error) { return b.fetch(id, unix.Readlink) }

func (b *backed) xattr(id uint64, name string) ([]byte, error) {
	if name == "" {
		return b.fetch(id, unix.Llistxattr)
	}
	return b.fetch(id, func(path string, buf []byte) (int, error) { return unix.Lgetxattr(path, name, buf) })
}

func (b *backed) open(id uint64) (uint64, error) {
	want := b.identity(id)
	fd, err := unix.Open(b.root+want.path, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err == unix.ENOENT || err == unix.ENOTDIR || err == unix.ELOOP {
		err = unix.ESTALE
	}
	if err != nil {
		return 0, err
	}
	got, err := stat(fd, "", want.path, new(fuse.Attr))
	b.mu.Lock()
	defer b.mu.Unlock()
	n := b.nodes[id]
	if err != nil || got != want || n == nil {
		unix.Close(fd)
		return 0, unix.ESTALE
	}
	n.open = append(n.open, fd)
	return uint64(fd), nil
}

func (b *backed) release(id, handle uint64) {
	b.mu.Lock()
	if n := b.nodes[id]; n != nil {
		n.open = slices.DeleteFunc(n.open, func(fd int) bool { return fd == int(handle) })
	}
	b.mu.Unlock()
	unix.Close(int(handle))
}

func (b *backed) read(_, handle uint64, buf []byte, off int64) (int, error) {
	return unix.Pread(int(handle), buf, off)
}

func (b *backed) list(_, handle, off uint64, add func(fuse.DirEntry) bool) error {
	return listDirectory(int(handle), off, add)
}

// listDirectory passes the backing directory's own offsets on. The kernel sends one READDIR at a time for a handle.
func listDirectory(fd int, off uint64, add func(fuse.DirEntry) bool) error {
	if _, err := unix.Seek(fd, int64(off), 0); err != nil {
		return err
	}
	buf := make([]byte, 32<<10)
	n, err := unix.Getdents(fd, buf)
	if err != nil {
		return err
	}
	order := binary.NativeEndian
	for rest := buf[:n]; len(rest) > 0; rest = rest[order.Uint16(rest[16:]):] {
		entry := fuse.DirEntry{
			Ino: order.Uint64(rest), Off: order.Uint64(rest[8:]), Mode: uint32(rest[18]) << 12, Name: unix.ByteSliceToString(rest[19:]),
		}
		if !add(entry) {
			break
		}
	}
	return nil
}

func (b *backed) statfs(out *fuse.StatfsOut) error { return statfs(b.root, out) }

func statfs(path string, out *fuse.StatfsOut) error {
	var st syscall.Statfs_t
	err := syscall.Statfs(path, &st)
	out.FromStatfsT(&st)
	return err
}
