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

// maxFinds bounds how often one lookup asks for a name whose version keeps being replaced.
const maxFinds = 100

var errReplaced = errors.New("the version was replaced while it was being looked up")

// lookupAbove lets the kernel keep whatever has a generation for good: a lookup
// that failed for one user would detach the sealed mounts of all.
func (fs *fileSystem) lookupAbove(cancel <-chan struct{}, h *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	var found Name
	var held bool
	err := fs.wait(cancel, h, func(ctx context.Context, c Caller) (err error) {
		if h.NodeId == fuse.FUSE_ROOT_ID {
			held, err = fs.ns.Dataset(ctx, c, name)
			return err
		}
		for range maxFinds {
			found, err = fs.ns.Find(ctx, c, fs.nameOf(h.NodeId), name)
			if err == nil && found.Version != nil {
				err = fs.enterVersion(found.Version, out)
			}
			if !errors.Is(err, errReplaced) {
				break
			}
		}
		return err
	})
	if err != nil || found.Version != nil {
		return fs.statusAbove(err)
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

// enterVersion takes a reference on a version's root for the kernel, and describes it.
func (fs *fileSystem) enterVersion(v Version, out *fuse.EntryOut) error {
	f := file{Version: v, gen: v.Generation()}
	if !fs.server.state.reference(f.gen.ID(), 1) {
		return errTablesFull
	}
	root, err := f.gen.Node(cache.Root)
	if r, ok := v.(Replaceable); ok && !r.Current() {
		err = errReplaced
	}
	if err != nil {
		fs.server.state.reference(f.gen.ID(), -1)
		return err
	}
	out.NodeId = nodeID(f.gen, cache.Root)
	fs.fillAttr(&f, &root, &out.Attr)
	out.SetAttrTimeout(fs.lifetime(&f, &root))
	out.SetEntryTimeout(forever)
	return nil
}
