package fusefs

import (
	"context"
	"errors"
	"os"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
	"stagefs/internal/fault"
)

// The root and the datasets' directories are listed for each caller anew, and
// their absent names are not cached, since users see different things there.

var errTablesFull = errors.New("the mount has seen too many datasets or versions; stop and start the daemon")

func (fs *fileSystem) nameOf(id uint64) string {
	if id == fuse.FUSE_ROOT_ID {
		return ""
	}
	return fs.server.state.name(uint32((id - firstNameNode) / 2))
}

func (fs *fileSystem) fillAttrAbove(id uint64, out *fuse.Attr) {
	*out = fuse.Attr{Ino: id, Mode: unix.S_IFDIR | 0o555, Nlink: 1, Owner: fuse.Owner{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())}}
	out.SetTimes(&fs.server.started, &fs.server.started, &fs.server.started)
	if id != fuse.FUSE_ROOT_ID && id%2 == 1 {
		out.Mode, out.Size = unix.S_IFLNK|0o777, uint64(len(fs.nameOf(id)))
	} else if fs.server.opt.Shared {
		out.Mode = gateMode
	}
}

func (fs *fileSystem) getAttrAbove(cancel <-chan struct{}, h *fuse.InHeader, out *fuse.AttrOut) fuse.Status {
	if fs.fillAttrAbove(h.NodeId, &out.Attr); out.Mode == gateMode {
		fs.admit(cancel, h, fs.ns.Gate(fs.nameOf(h.NodeId)))
	}
	out.SetTimeout(forever)
	return fuse.OK
}

func (fs *fileSystem) statusAbove(err error) fuse.Status {
	if class := fault.Of(err); class == fault.NotFound || class == fault.Usage {
		return fuse.ENOENT
	}
	return fs.status(err)
}

// lookupAbove lets the kernel keep whatever has a generation for good: a lookup
// that failed for one user would detach the sealed mounts of all.
func (fs *fileSystem) lookupAbove(cancel <-chan struct{}, h *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	var found Name
	var held bool
	err := fs.wait(cancel, h, func(ctx context.Context, c Caller) (err error) {
		if h.NodeId == fuse.FUSE_ROOT_ID {
			held, err = fs.ns.Dataset(ctx, c, name)
		} else {
			found, err = fs.ns.Find(ctx, c, fs.nameOf(h.NodeId), name)
		}
		return err
	})
	if err != nil {
		return fs.statusAbove(err)
	}
	if found.Version != nil {
		return fs.enterVersion(found.Version, out)
	}
	link := uint64(0)
	if found.Link != "" {
		name, link = found.Link, 1 // a link's node stands for its text, which the kernel keeps
	}
	id, ok := fs.server.state.nameID(name, true)
	if !ok {
		return fs.status(errTablesFull)
	}
	out.NodeId = datasetNode(id) + link
	fs.fillAttrAbove(out.NodeId, &out.Attr)
	out.SetAttrTimeout(forever)
	if out.SetEntryTimeout(briefly); held {
		out.SetEntryTimeout(forever)
	}
	return fuse.OK
}

func (fs *fileSystem) enterVersion(v Version, out *fuse.EntryOut) fuse.Status {
	f := file{Version: v, gen: v.Generation()}
	root, err := f.gen.Node(cache.Root)
	if err == nil && !fs.server.state.reference(f.gen.ID(), 1) {
		err = errTablesFull
	}
	if err != nil {
		return fs.status(err)
	}
	out.NodeId = nodeID(f.gen, cache.Root)
	fs.fillAttr(&f, &root, &out.Attr)
	out.SetAttrTimeout(fs.lifetime(&f, &root))
	out.SetEntryTimeout(forever)
	return fuse.OK
}

func (fs *fileSystem) readDirAbove(cancel <-chan struct{}, in *fuse.ReadIn, out listing) fuse.Status {
	var names []Name
	err := fs.wait(cancel, &in.InHeader, func(ctx context.Context, c Caller) (err error) {
		if in.NodeId != fuse.FUSE_ROOT_ID {
			names, err = fs.ns.Names(ctx, c, fs.nameOf(in.NodeId))
			return err
		}
		datasets, err := fs.ns.Datasets(ctx, c)
		for _, name := range datasets {
			names = append(names, Name{Name: name})
		}
		return err
	})
	if err != nil {
		return fs.statusAbove(err)
	}
	out.addDots(in.Offset, in.NodeId, fuse.FUSE_ROOT_ID)
	for i := max(in.Offset, dots) - dots; i < uint64(len(names)); i++ {
		n := names[i]
		e := fuse.DirEntry{Name: n.Name, Mode: unix.S_IFDIR, Off: i + dots + 1}
		if n.Version != nil {
			e.Ino = nodeID(n.Version.Generation(), cache.Root)
		} else if n.Link != "" {
			e.Mode = unix.S_IFLNK
		} else if id, ok := fs.server.state.nameID(n.Name, in.NodeId == fuse.FUSE_ROOT_ID); ok && in.NodeId == fuse.FUSE_ROOT_ID {
			e.Ino = datasetNode(id)
		}
		if _, ok := out.add(e); !ok {
			break
		}
	}
	return fuse.OK
}
