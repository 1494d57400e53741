package fusefs

import (
	"context"
	"errors"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
)

// How long the kernel may keep an answer.
const (
	forever = 10 * 365 * 24 * time.Hour
	briefly = time.Second
	// heartbeat is for a sealed mount's root. Each path leads through it, so its
	// expiry is the one sign that a warm version is still being read.
	heartbeat = 5 * time.Second
)

// fileSystem answers the requests of one connection.
type fileSystem struct {
	fuse.RawFileSystem
	server *Server
	conn   *conn
	ns     Namespace
	// top returns the version at the root, and is nil where the root lists datasets.
	top    func() Version
	sealed bool

	nodeGates nodeGates
	resident  residency // of a sealed mount

	noOpen, aliasRootVisible atomic.Bool
}

const serialMask = 1<<cache.SerialBits - 1

// nodeID is never of generation 0, which has the nodes above the versions.
func nodeID(g *cache.Generation, serial uint64) uint64 {
	return uint64(g.ID())<<cache.SerialBits | serial
}

func generationOf(id uint64) uint32 { return uint32(id >> cache.SerialBits) }

// above reports whether a node lies above the versions.
func (fs *fileSystem) above(id uint64) bool { return fs.top == nil && generationOf(id) == 0 }

// file is a node of a version, as one request sees it.
type file struct {
	Version
	cache.Node
	gen *cache.Generation
	// own says that the version is watched, and that the request is stagefs's own.
	own bool
}

func (fs *fileSystem) find(h *fuse.InHeader) (f file, status fuse.Status) {
	serial := h.NodeId & serialMask
	if h.NodeId == fuse.FUSE_ROOT_ID {
		f.Version = fs.top()
	} else {
		f.Version = fs.ns.Version(generationOf(h.NodeId))
	}
	if f.Version == nil {
		return f, fuse.Status(unix.ESTALE)
	}
	var err error
	f.own = f.Traffic().sight(h)
	f.gen = f.Generation()
	f.Node, err = f.gen.Node(serial)
	return f, fs.status(err)
}

// status is the one place where an error becomes an errno.
func (fs *fileSystem) status(err error) fuse.Status {
	switch class := fault.Of(err); {
	case err == nil:
		return fuse.OK
	case errors.Is(err, cache.ErrAbsent):
		return fuse.ENOENT
	case errors.Is(err, errKilled):
		return fuse.EINTR
	case class == fault.Permission:
		return fuse.EACCES
	case errors.Is(err, cache.ErrDamaged):
	case errors.Is(err, cache.ErrStale) || class == fault.Differs || class == fault.NotFound:
		return fuse.Status(unix.ESTALE)
	case errors.Is(err, context.Canceled):
		return fuse.Status(unix.ENOTCONN)
	}
	fs.server.opt.Failed(err)
	return fuse.EIO
}

// count records a request, unless it is the daemon's own.
func count(f *file, h *fuse.InHeader, counter *[2]atomic.Int64, result int, n int64) {
	if h.Gid != helperGID {
		counter[result].Add(n)
		f.Touch()
	}
}

func (fs *fileSystem) gated(n *cache.Node) bool {
	return fs.server.opt.Shared && n.Serial == cache.Root
}

func (fs *fileSystem) lifetime(f *file, n *cache.Node) time.Duration {
	switch {
	case fs.sealed && n.Serial == cache.Root:
		return heartbeat
	case fs.isNodeGate(f, n):
		return briefly // the kernel keeps the ACL as long, and verdicts run out
	case f.gen.Summary() != nil:
		return forever
	}
	return briefly
}

func (fs *fileSystem) fillAttr(f *file, n *cache.Node, out *fuse.Attr) {
	*out = fuse.Attr{
		Ino: nodeID(f.gen, n.Serial), Size: uint64(n.Size), Blocks: uint64(n.Blocks), Blksize: 128 << 10,
		Mode: n.Mode, Nlink: max(n.Nlink, 1), Owner: fuse.Owner{Uid: n.UID, Gid: n.GID}, Rdev: uint32(n.Rdev),
		Atime: uint64(n.Atime.Sec), Mtime: uint64(n.Mtime.Sec), Ctime: uint64(n.Ctime.Sec),
		Atimensec: n.Atime.Nsec, Mtimensec: n.Mtime.Nsec, Ctimensec: n.Ctime.Nsec,
	}
	switch {
	case fs.gated(n):
		out.Mode, out.Uid = gateMode, 0
	case fs.isNodeGate(f, n):
		out.Mode, out.Uid = nodeGateMode(n), 0
	case !fs.leftToSource(f, n):
	case n.IsDir():
		out.Mode |= 0o555
	default:
		out.Mode |= 0o444
	}
}

// leftToSource reports whether the kernel must not refuse anyone a node, since the source may admit them.
// A sealed mount sees no opens at which to ask, and has node gates instead.
func (fs *fileSystem) leftToSource(f *file, n *cache.Node) bool {
	return !fs.sealed && f.Judged(*n, Read)
}

// fillEntry describes n, found in the directory f.
func (fs *fileSystem) fillEntry(f *file, n *cache.Node, out *fuse.EntryOut) {
	out.NodeId = nodeID(f.gen, n.Serial)
	fs.noteEntry(f, n)
	fs.fillAttr(f, n, &out.Attr)
	life := fs.lifetime(f, n)
	out.SetAttrTimeout(life)
	// The kernel's entries are shared by all users, so one that needs a verdict is not kept.
	if !f.Judged(f.Node, Search) && !f.Judged(*n, Stat) && !n.Refused {
		out.SetEntryTimeout(life)
	}
}

func (fs *fileSystem) String() string { return "stagefs" }

func (fs *fileSystem) Lookup(cancel <-chan struct{}, h *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if len(name) > manifest.MaxName {
		return fuse.Status(unix.ENAMETOOLONG)
	} else if name == aliasRootName && fs.aliasRootVisible.Load() && h.Uid == 0 && h.NodeId == fuse.FUSE_ROOT_ID {
		return fs.lookupAliasRoot(cancel, h, out)
	} else if fs.above(h.NodeId) {
		return fs.lookupAbove(cancel, h, name, out)
	}
	f, status := fs.find(h)
	if status.Ok() {
		status = fs.allow(cancel, h, &f, &f.Node, Search)
	}
	if !status.Ok() {
		return status
	} else if f.Stale {
		return fuse.Status(unix.ESTALE)
	}
	n, err := f.gen.Lookup(f.Serial, name)
	result := Hit
	if (err == nil || errors.Is(err, cache.ErrAbsent)) && (n.Stale || n.Refused || !f.Believes(f.Node, err == nil)) {
		result = Miss
		n, err = fs.missLookup(cancel, h, f, name)
	}
	count(&f, h, &f.Traffic().Metadata, result, 1)
	if errors.Is(err, cache.ErrAbsent) && !f.Judged(f.Node, Search) {
		out.SetEntryTimeout(fs.lifetime(&f, &n))
		return fuse.OK
	} else if err != nil {
		return fs.status(err)
	}
	status = fs.allow(cancel, h, &f, &n, Stat)
	if status.Ok() {
		fs.fillEntry(&f, &n, out)
		fs.noteLookup(&f, h)
	}
	return status
}

func (fs *fileSystem) missLookup(cancel <-chan struct{}, h *fuse.InHeader, f file, name string) (n cache.Node, err error) {
	err = fs.miss(cancel, h, f.Version, func(ctx context.Context, c Caller) error {
		n, err = f.Lookup(ctx, c, f.Serial, name)
		return err
	})
	return n, err
}

func (fs *fileSystem) Forget(id, lookups uint64) {
	if fs.sealed {
		fs.resident.forget(id & serialMask)
	} else if fs.above(id) {
		fs.server.state.forgetName(id, lookups)
	} else if fs.top == nil && id&serialMask == cache.Root {
		fs.server.state.forgetRoot(generationOf(id), lookups)
	}
}

func (fs *fileSystem) GetAttr(cancel <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	if fs.above(in.NodeId) {
		return fs.getAttrAbove(cancel, &in.InHeader, out)
	}
	f, status := fs.find(&in.InHeader)
	if !status.Ok() {
		return status
	}
	fs.checkMode(cancel, &in.InHeader, &f)
	if fs.gated(&f.Node) {
		fs.admit(cancel, &in.InHeader, f.Version)
	} else if fs.isNodeGate(&f, &f.Node) && in.Flags()&fuse.FUSE_GETATTR_FH == 0 { // a read of an open file needs no verdict
		fs.admitToNode(cancel, &in.InHeader, &f)
	}
	if f.Serial != cache.Root {
		count(&f, &in.InHeader, &f.Traffic().Metadata, Hit, 1)
	} else if fs.sealed && in.Gid != helperGID {
		f.Touch()
	}
	fs.fillAttr(&f, &f.Node, &out.Attr)
	// Warming passes the root all the time. If the kernel kept that answer, a short job would come and go unseen.
	if leftToReader := f.own && fs.sealed && f.Serial == cache.Root; !leftToReader {
		out.SetTimeout(fs.lifetime(&f, &f.Node))
	}
	return fuse.OK
}

func (fs *fileSystem) Readlink(_ <-chan struct{}, h *fuse.InHeader) ([]byte, fuse.Status) {
	if fs.above(h.NodeId) {
		name, status := fs.nameOf(h.NodeId)
		return []byte(name.text), status
	}
	f, status := fs.find(h)
	if status.Ok() {
		count(&f, h, &f.Traffic().Metadata, Hit, 1)
	}
	return []byte(f.Target), status
}

// Access is asked only where the kernel does not check modes: on a mount that
// serves one user, who could read all that is in it.
func (fs *fileSystem) Access(_ <-chan struct{}, in *fuse.AccessIn) fuse.Status {
	if in.Mask&unix.W_OK != 0 {
		return fuse.EROFS
	} else if fs.above(in.NodeId) {
		return fuse.OK
	}
	f, status := fs.find(&in.InHeader)
	if status.Ok() && in.Mask&unix.X_OK != 0 && !f.IsDir() && f.Mode&0o111 == 0 {
		return fuse.EACCES
	}
	return status
}

func (fs *fileSystem) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	disk, err := fs.server.opt.Disk()
	out.FromStatfsT(&syscall.Statfs_t{
		Blocks: disk.Blocks, Bfree: disk.Bfree, Bavail: disk.Bavail, Files: disk.Files, Ffree: disk.Ffree,
		Bsize: disk.Bsize, Frsize: disk.Frsize, Namelen: manifest.MaxName,
	})
	return fs.status(err)
}

// Flush is refused, so that the kernel sends no more of them.
func (fs *fileSystem) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }

// SetAttr can come only from a remount as writable, or as the kernel's note of an access time.
func (fs *fileSystem) SetAttr(<-chan struct{}, *fuse.SetAttrIn, *fuse.AttrOut) fuse.Status {
	return fuse.EROFS
}
