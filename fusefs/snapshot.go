package fusefs

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"sort"
	"strings"
	"sync"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
)

// A directory above the versions is listed in the order of its names' hashes,
// which are also the offsets. So a listing can go on from any later answer of the
// Namespace, as after a takeover, and a name that is in both comes exactly once.
// The snapshot that a handle keeps only saves asking again.

const (
	// hashedBit is set in each hash, and in no offset that counts entries.
	hashedBit = 1 << 62
	// snapshotBudget bounds the bytes of all snapshots but the newest. It is about a million names.
	snapshotBudget = 64 << 20
)

func hashName(name string) uint64 {
	sum := sha256.Sum256([]byte(name))
	return hashedBit | binary.BigEndian.Uint64(sum[:])>>2
}

// snapshot is a directory's entries in the order of their offsets.
type snapshot []fuse.DirEntry

func newSnapshot(entries []fuse.DirEntry) snapshot {
	for i := range entries {
		entries[i].Off = hashName(entries[i].Name)
	}
	slices.SortFunc(entries, func(a, b fuse.DirEntry) int {
		return cmp.Or(cmp.Compare(a.Off, b.Off), strings.Compare(a.Name, b.Name))
	})
	for i := 1; i < len(entries); i++ {
		entries[i].Off = max(entries[i].Off, entries[i-1].Off+1) // should two names have one hash
	}
	return entries
}

func (s snapshot) after(offset uint64) snapshot {
	return s[sort.Search(len(s), func(i int) bool { return s[i].Off > offset }):]
}

func (s snapshot) bytes() int {
	const bookkeeping = 256
	size := bookkeeping + cap(s)*int(unsafe.Sizeof(fuse.DirEntry{}))
	for i := range s {
		size += len(s[i].Name)
	}
	return size
}

// snapshots holds the snapshots of open directories by handle, and drops the least recently read first.
type snapshots struct {
	mu    sync.Mutex
	kept  recency[uint64, snapshot]
	bytes int
}

func (s *snapshots) get(handle uint64) (snapshot, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.kept.touch(handle)
	return s.kept.get(handle)
}

func (s *snapshots) keep(handle uint64, entries snapshot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dropLocked(handle)
	for oldest := range s.kept.oldestFirst() {
		if s.bytes <= snapshotBudget {
			break
		}
		s.dropLocked(oldest)
	}
	s.kept.put(handle, entries)
	s.bytes += entries.bytes()
}

func (s *snapshots) drop(handle uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dropLocked(handle)
}

func (s *snapshots) dropLocked(handle uint64) {
	if entries, ok := s.kept.get(handle); ok {
		s.bytes -= entries.bytes()
		s.kept.remove(handle)
	}
}

func (fs *fileSystem) readDirAbove(cancel <-chan struct{}, in *fuse.ReadIn, out listing) fuse.Status {
	// A server of state format 1 counted entries, and what it had counted is unknown.
	if in.Offset > dots && in.Offset&hashedBit == 0 {
		return fuse.Status(unix.ESTALE)
	}
	dir, status := fs.nameOf(in.NodeId)
	if !status.Ok() {
		return status
	}
	entries, kept := fs.server.snapshots.get(in.Fh)
	if !kept || in.Offset == 0 {
		fs.server.snapshots.drop(in.Fh)
		err := fs.wait(cancel, &in.InHeader, func(ctx context.Context, c Caller) (err error) {
			entries, err = fs.takeSnapshot(ctx, c, dir.text)
			return err
		})
		if err != nil {
			return fs.statusAbove(err)
		}
		if in.Fh != 0 { // which that server gave to all, whoever they were
			fs.server.snapshots.keep(in.Fh, entries)
		}
	}
	out.addDots(in.Offset, fs.server.state.inodeOf(dir), fuse.FUSE_ROOT_ID)
	for _, e := range entries.after(in.Offset) {
		if _, fits := out.add(e); !fits {
			break
		}
	}
	return fuse.OK
}

func (fs *fileSystem) takeSnapshot(ctx context.Context, c Caller, dataset string) (snapshot, error) {
	if dataset == "" {
		datasets, err := fs.ns.Datasets(ctx, c)
		if err != nil {
			return nil, err
		}
		entries := make([]fuse.DirEntry, len(datasets))
		for i, name := range datasets {
			entries[i] = fuse.DirEntry{Name: name, Mode: unix.S_IFDIR, Ino: fs.server.state.inodeOf(nodeName{text: name})}
		}
		return newSnapshot(entries), nil
	}
	names, err := fs.ns.Names(ctx, c, dataset)
	if err != nil {
		return nil, err
	}
	entries := make([]fuse.DirEntry, len(names))
	for i, n := range names {
		entries[i] = fuse.DirEntry{Name: n.Name, Mode: unix.S_IFDIR}
		if n.Version != nil {
			entries[i].Ino = nodeID(n.Version.Generation(), cache.Root)
		} else if n.Link != "" {
			entries[i].Mode = unix.S_IFLNK
		}
	}
	return newSnapshot(entries), nil
}
