package fusefs

import (
	"cmp"
	"context"
	"encoding/binary"
	"slices"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
)

const (
	aclName = "system.posix_acl_access"
	// gateMode belongs to root. Its group bits are the ACL's mask, and make the kernel read the ACL.
	gateMode = unix.S_IFDIR | 0o750
	// MaxGrants is how many users one gate admits at a time: the kernel reads an ACL of one page.
	MaxGrants = 500
)

// admit gets a verdict on a caller who may be about to be refused. The kernel reads the ACL again next.
func (fs *fileSystem) admit(cancel <-chan struct{}, h *fuse.InHeader, gate Gate) {
	if h.Uid != 0 && !gate.Knows(h.Uid) {
		_ = fs.wait(cancel, h, func(ctx context.Context, c Caller) error {
			gate.Ask(ctx, c)
			return nil
		})
	}
}

// checkMode has the source confirm a mode by which the caller may be about to be refused.
func (fs *fileSystem) checkMode(cancel <-chan struct{}, h *fuse.InHeader, f *file) {
	doubter, ok := f.Version.(Doubter)
	if !ok || h.Uid == 0 || !doubter.Doubts(h.Uid, f.Node) {
		return
	}
	n := f.Node // a copy, so that the common case allocates nothing
	_ = fs.wait(cancel, h, func(ctx context.Context, c Caller) error {
		doubter.CheckMode(ctx, c, &n)
		return nil
	})
}

// allow applies the source's verdict, where the node needs one.
func (fs *fileSystem) allow(cancel <-chan struct{}, h *fuse.InHeader, f *file, n *cache.Node, want Rights) fuse.Status {
	if h.Uid == 0 || !f.Judged(*n, want) {
		return fuse.OK
	}
	if rights, _ := fs.verdict(cancel, h, f, n); rights&want == 0 {
		return fuse.EACCES
	}
	return fuse.OK
}

// verdict returns the caller's rights to a node, and whether they were known without asking the source.
func (fs *fileSystem) verdict(cancel <-chan struct{}, h *fuse.InHeader, f *file, n *cache.Node) (rights Rights, known bool) {
	rights, known = f.Verdict(h.Uid, *n)
	if !known {
		rights = fs.judge(cancel, h, f.Version, *n)
	}
	return rights, known
}

func (fs *fileSystem) judge(cancel <-chan struct{}, h *fuse.InHeader, v Version, n cache.Node) (rights Rights) {
	_ = fs.miss(cancel, h, v, func(ctx context.Context, c Caller) error {
		rights = v.Judge(ctx, c, &n)
		return nil
	})
	return rights
}

// gateACL encodes grants as the kernel's posix_acl_xattr.
func gateACL(grants []Grant) []byte {
	const version, owner, user, group, mask, other, nobody = 2, 1, 2, 4, 0x10, 0x20, ^uint32(0)
	acl := binary.LittleEndian.AppendUint32(nil, version)
	add := func(tag uint32, rights Rights, id uint32) {
		acl = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(acl, tag|uint32(rights&7)<<16), id)
	}
	add(owner, 7, nobody)
	grants = grants[:min(len(grants), MaxGrants)]
	slices.SortFunc(grants, func(a, b Grant) int { return cmp.Compare(a.UID, b.UID) })
	for _, g := range grants {
		add(user, g.Rights, g.UID)
	}
	add(group, 0, nobody)
	add(mask, Read|Search, nobody)
	add(other, 0, nobody)
	return acl
}

func answerXattr(value, dest []byte) (uint32, fuse.Status) {
	if len(value) > len(dest) {
		return uint32(len(value)), fuse.ERANGE
	}
	return uint32(copy(dest, value)), fuse.OK
}

// aclOf returns a gate's ACL. The kernel asks for that just after the GETATTR at which the
// caller got a grant, and a takeover between the two has lost the grant, so it is asked for again.
func (fs *fileSystem) aclOf(cancel <-chan struct{}, h *fuse.InHeader, gate Gate) []byte {
	const afterTakeover = 10 * time.Second
	if fs.server.state.Takeovers() > 0 && time.Since(fs.server.started) < afterTakeover {
		fs.admit(cancel, h, gate)
	}
	return gateACL(gate.Grants())
}

func (fs *fileSystem) GetXAttr(cancel <-chan struct{}, h *fuse.InHeader, name string, dest []byte) (uint32, fuse.Status) {
	switch {
	case !fs.server.opt.Shared:
		return 0, fuse.ENOSYS
	case name != aclName:
		return 0, fuse.ENODATA
	case fs.above(h.NodeId):
		dir, status := fs.nameOf(h.NodeId)
		if !status.Ok() {
			return 0, status
		}
		return answerXattr(fs.aclOf(cancel, h, fs.ns.Gate(dir.text)), dest)
	}
	switch f, status := fs.find(h); {
	case !status.Ok():
		return 0, status
	case fs.gated(&f.Node):
		return answerXattr(fs.aclOf(cancel, h, f.Version), dest)
	case fs.isNodeGate(&f, &f.Node):
		return answerXattr(fs.nodeACL(cancel, h, &f), dest)
	case f.ACL == "" || fs.leftToSource(&f, &f.Node):
		return 0, fuse.ENODATA
	default:
		return answerXattr([]byte(f.ACL), dest)
	}
}

// ListXAttr leaves out a gate's ACL, so that a copy of a version does not inherit it.
func (fs *fileSystem) ListXAttr(_ <-chan struct{}, h *fuse.InHeader, dest []byte) (uint32, fuse.Status) {
	if fs.above(h.NodeId) {
		return 0, fuse.OK
	}
	f, status := fs.find(h)
	if !status.Ok() || !fs.server.opt.Shared || f.ACL == "" || f.Judged(f.Node, Read) || fs.gated(&f.Node) {
		return 0, status
	}
	return answerXattr([]byte(aclName+"\x00"), dest)
}
