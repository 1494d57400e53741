package fusefs

import (
	"context"
	"math"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
)

// dots is the number of offsets that . and .. take. After them an offset is an
// entry's cookie, so a listing goes on rightly whatever has happened in between.
const dots = 2

func (fs *fileSystem) OpenDir(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	h := &in.InHeader
	if fs.above(h.NodeId) {
		// No other open has this number, whichever process answered it, and the bit keeps it apart from the table of handles.
		out.Fh = h.Unique | resentBit
		_, status := fs.nameOf(h.NodeId)
		return status
	} else if fs.noOpen.Load() && fs.server.offers(fuse.CAP_NO_OPENDIR_SUPPORT) {
		return fuse.ENOSYS
	}
	f, status := fs.find(h)
	if status.Ok() {
		status = fs.allow(cancel, h, &f, &f.Node, Read)
	}
	if status.Ok() {
		// Listing now lets a refusal come from opendir, and a stale directory be looked up again.
		status = fs.list(cancel, h, f)
	}
	if !status.Ok() {
		return status
	}
	if f.gen.Summary() != nil {
		out.OpenFlags = fuse.FOPEN_CACHE_DIR | fuse.FOPEN_KEEP_CACHE
	}
	if !fs.sealed {
		out.Fh, _ = fs.server.handles.open(h.Unique, nodeID(f.gen, f.Serial), nil)
		if out.Fh == 0 {
			return fuse.Status(unix.ENFILE)
		}
	}
	return fuse.OK
}

func (fs *fileSystem) ReleaseDir(in *fuse.ReleaseIn) {
	if fs.above(in.NodeId) {
		fs.server.snapshots.drop(in.Fh)
		return
	}
	fs.Release(nil, in)
}

// list makes sure that the index has a directory's entries.
func (fs *fileSystem) list(cancel <-chan struct{}, h *fuse.InHeader, f file) fuse.Status {
	if f.Stale {
		return fuse.Status(unix.ESTALE)
	} else if f.Believes(f.Node, false) {
		return fuse.OK
	}
	count(&f, h, &f.Traffic().Metadata, Miss, 1)
	return fs.status(fs.miss(cancel, h, f.Version, func(ctx context.Context, c Caller) error { return f.List(ctx, c, f.Serial) }))
}

func (fs *fileSystem) ReadDir(cancel <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.readDir(cancel, in, listing{out, false})
}

func (fs *fileSystem) ReadDirPlus(cancel <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.readDir(cancel, in, listing{out, true})
}

// listing is the answer to READDIR or READDIRPLUS.
type listing struct {
	*fuse.DirEntryList
	plus bool
}

// add reports whether an entry fits, and returns the place for its attributes if they are wanted.
func (l listing) add(e fuse.DirEntry) (*fuse.EntryOut, bool) {
	if !l.plus {
		return nil, l.AddDirEntry(e)
	}
	out := l.AddDirLookupEntry(e)
	return out, out != nil
}

func (l listing) addDots(offset, self, parent uint64) {
	for i := offset; i < dots; i++ {
		l.add(fuse.DirEntry{Name: ".."[:i+1], Mode: unix.S_IFDIR, Ino: [dots]uint64{self, parent}[i], Off: i + 1})
	}
}

// readDir never answers ENOENT, which glibc takes for the end of the directory.
func (fs *fileSystem) readDir(cancel <-chan struct{}, in *fuse.ReadIn, out listing) fuse.Status {
	read := fs.readDirInVersion
	if fs.above(in.NodeId) {
		read = fs.readDirAbove
	}
	status := read(cancel, in, out)
	if status == fuse.ENOENT {
		return fuse.Status(unix.ESTALE)
	}
	return status
}

// offsetTag marks offsets with their generation at the root of a single mount. That
// node outlives a generation which is lost, and in the next a cookie means another name.
func (fs *fileSystem) offsetTag(dir uint64, g *cache.Generation) uint64 {
	if dir != fuse.FUSE_ROOT_ID || fs.sealed {
		return 0
	}
	return nodeID(g, 0) & math.MaxInt64
}

func (fs *fileSystem) readDirInVersion(cancel <-chan struct{}, in *fuse.ReadIn, out listing) fuse.Status {
	h := &in.InHeader
	f, status := fs.find(h)
	if status.Ok() && !f.Listed {
		status = fs.list(cancel, h, f)
	}
	if !status.Ok() {
		return status
	}
	count(&f, h, &f.Traffic().Metadata, Hit, 1)
	last, tag := "", fs.offsetTag(h.NodeId, f.gen)
	if in.Offset > dots {
		cookie := (in.Offset - dots) & serialMask
		if given := in.Offset - dots - cookie; given != 0 && given != tag { // a server of state format 1 gave none
			return fuse.Status(unix.ESTALE)
		}
		n, err := f.gen.Node(cookie)
		if err != nil {
			return fs.status(err)
		} else if n.Parent != f.Serial {
			return fuse.EINVAL
		}
		last = n.Name
	}
	out.addDots(in.Offset, nodeID(f.gen, f.Serial), nodeID(f.gen, max(f.Parent, cache.Root)))
	smallest := 32
	if out.plus {
		smallest = 160
	}
	entries, err := f.gen.Entries(f.Serial, last, int(in.Size)/smallest)
	if err != nil {
		return fs.status(err)
	}
	for i := range entries {
		e := &entries[i]
		attrs, ok := out.add(fuse.DirEntry{Name: e.Name, Mode: e.Node.Mode, Ino: nodeID(f.gen, e.Node.Serial), Off: tag + e.Cookie + dots})
		if !ok {
			break
		} else if attrs != nil && !e.Node.Stale {
			fs.fillEntry(&f, &e.Node, attrs)
		}
	}
	return fuse.OK
}
