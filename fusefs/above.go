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

// maxFinds bounds how often one lookup asks for a name whose version keeps being replaced.
const maxFinds = 100

var errReplaced = errors.New("the version was replaced while it was being looked up")

func (fs *fileSystem) nameOf(node uint64) (nodeName, fuse.Status) {
	name, ok := fs.server.state.nameOf(node)
	if !ok {
		return name, fuse.Status(unix.ESTALE)
	}
	return name, fuse.OK
}

func (fs *fileSystem) fillAttrAbove(name nodeName, out *fuse.Attr) {
	*out = fuse.Attr{
		Ino: fs.server.state.inodeOf(name), Mode: unix.S_IFDIR | 0o555, Nlink: 1,
		Owner: fuse.Owner{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())},
	}
	out.SetTimes(&fs.server.started, &fs.server.started, &fs.server.started)
	if name.link {
		out.Mode, out.Size = unix.S_IFLNK|0o777, uint64(len(name.text))
	} else if fs.server.opt.Shared {
		out.Mode = gateMode
	}
}

func (fs *fileSystem) getAttrAbove(cancel <-chan struct{}, h *fuse.InHeader, out *fuse.AttrOut) fuse.Status {
	name, status := fs.nameOf(h.NodeId)
	if !status.Ok() {
		return status
	}
	fs.fillAttrAbove(name, &out.Attr)
	if out.Mode == gateMode {
		fs.admit(cancel, h, fs.ns.Gate(name.text))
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
	dir, status := fs.nameOf(h.NodeId)
	if !status.Ok() {
		return status
	}
	return fs.statusAbove(fs.wait(cancel, h, func(ctx context.Context, c Caller) error {
		if h.NodeId == fuse.FUSE_ROOT_ID {
			held, err := fs.ns.Dataset(ctx, c, name)
			if err != nil {
				return err
			}
			return fs.enterName(nodeName{text: name}, held, out)
		}
		for range maxFinds {
			found, err := fs.ns.Find(ctx, c, dir.text, name)
			if err != nil {
				return err
			}
			if found.Version == nil {
				// A link's node stands for its text, which the kernel keeps.
				return fs.enterName(nodeName{text: found.Link, link: true}, false, out)
			}
			if err := fs.enterVersion(found.Version, h.NodeId, name, out); !errors.Is(err, errReplaced) {
				return err
			}
		}
		return errReplaced
	}))
}

// enterName takes a reference on a dataset or a link for the kernel, and describes it.
func (fs *fileSystem) enterName(name nodeName, held bool, out *fuse.EntryOut) error {
	node, err := fs.server.state.referName(name)
	if err != nil {
		return err
	}
	out.NodeId = node
	fs.fillAttrAbove(name, &out.Attr)
	out.SetAttrTimeout(forever)
	out.SetEntryTimeout(briefly)
	if held {
		out.SetEntryTimeout(forever)
	}
	return nil
}

// enterVersion is enterName for a version's root, found under a name in dir.
func (fs *fileSystem) enterVersion(v Version, dir uint64, name string, out *fuse.EntryOut) error {
	f := file{Version: v, gen: v.Generation()}
	if err := fs.server.state.referRoot(f.gen.ID(), dir, name); err != nil {
		return err
	}
	root, err := f.gen.Node(cache.Root)
	if r, ok := v.(Replaceable); ok && !r.Current() {
		err = errReplaced
	}
	if err != nil {
		fs.server.state.forgetRoot(f.gen.ID(), 1)
		return err
	}
	out.NodeId = nodeID(f.gen, cache.Root)
	fs.fillAttr(&f, &root, &out.Attr)
	out.SetAttrTimeout(fs.lifetime(&f, &root))
	out.SetEntryTimeout(forever)
	return nil
}
