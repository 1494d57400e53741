package fusefs

import (
	"slices"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
)

// A sealed mount that is bound into a container cannot be taken away when the version's recorded
// permissions go out of date, and it sees no opens at which to ask the source. So each file and
// directory in it becomes a gate: it belongs to root, and its ACL lists the users whom the source admits.
//
// Neither the attributes nor the ACL may depend on who asks, since the kernel shares them among
// all users. And no request is refused, so stat works, and so do the files that are open already.

// maxNodeGates bounds the nodes whose users are remembered. A user who was forgotten asks again.
const maxNodeGates = 1 << 18

// nodeGate is what has been asked about one node.
type nodeGate struct {
	users   []uint32 // the latest last
	aclRead bool
}

// nodeGates holds a connection's gates by serial. Its zero value is empty.
type nodeGates struct {
	mu    sync.Mutex
	gates map[uint64]nodeGate
}

// visit notes a user's request, and returns the gate as it was before.
func (t *nodeGates) visit(serial uint64, uid uint32, readsACL bool) nodeGate {
	t.mu.Lock()
	defer t.mu.Unlock()
	before := t.gates[serial]
	if t.gates == nil || len(t.gates) >= maxNodeGates {
		t.gates = map[uint64]nodeGate{}
	}
	after := nodeGate{users: before.users, aclRead: before.aclRead || readsACL}
	if !slices.Contains(before.users, uid) {
		kept := before.users[max(len(before.users)-MaxGrants+1, 0):]
		after.users = append(slices.Clone(kept), uid)
	}
	t.gates[serial] = after
	return before
}

func (fs *fileSystem) isNodeGate(f *file, n *cache.Node) bool {
	return fs.sealed && (n.IsDir() || n.IsFile()) && f.Judged(*n, Read)
}

func isProgram(n *cache.Node) bool { return n.IsFile() && n.Mode&0o111 != 0 }

// nodeGateMode has group bits, or the kernel would not read the ACL.
func nodeGateMode(n *cache.Node) uint32 {
	switch {
	case n.IsDir():
		return gateMode
	case isProgram(n):
		return unix.S_IFREG | 0o750
	}
	return unix.S_IFREG | 0o640
}

// nodeGrant turns a verdict into an entry of the ACL, where Search on a file means execution.
func nodeGrant(n *cache.Node, uid uint32, rights Rights) Grant {
	switch {
	case n.IsDir():
		return Grant{uid, rights & (Read | Search)}
	case isProgram(n) && rights&Read != 0:
		return Grant{uid, Read | Search}
	}
	return Grant{uid, rights & Read}
}

// admitToNode gets a verdict on a caller for whom the kernel may read the node's ACL next.
func (fs *fileSystem) admitToNode(cancel <-chan struct{}, h *fuse.InHeader, f *file) {
	if h.Uid == 0 {
		return
	}
	rights, known := fs.verdict(cancel, h, f, &f.Node)
	before := fs.nodeGates.visit(f.Serial, h.Uid, false)
	newlyAdmitted := rights&(Read|Search) != 0 && (!known || !slices.Contains(before.users, h.Uid))
	// The kernel dropped the ACL before it asked, and another user may have had it read again since. Expiring
	// also makes it discard this answer, which it must not do while it still has the recorded mode and owner.
	if newlyAdmitted && before.aclRead {
		fs.conn.expire(h.NodeId)
	}
}

func (fs *fileSystem) nodeACL(cancel <-chan struct{}, h *fuse.InHeader, f *file) []byte {
	var grants []Grant
	if h.Uid != 0 {
		rights, _ := fs.verdict(cancel, h, f, &f.Node)
		grants = append(grants, nodeGrant(&f.Node, h.Uid, rights))
	}
	for _, uid := range fs.nodeGates.visit(f.Serial, h.Uid, true).users {
		if rights, known := f.Verdict(uid, f.Node); known && uid != h.Uid {
			grants = append(grants, nodeGrant(&f.Node, uid, rights))
		}
	}
	return gateACL(grants)
}
