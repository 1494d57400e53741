package cache

import "stagefs/internal/manifest"

const (
	// keyBytes is about what badger stores for a key beside its page's records.
	keyBytes = 32
	// offsetBytes is what a page stores for each record beside it.
	offsetBytes = 4

	// The most that the index takes for a name without an ACL or link text, which it has in
	// a node and in a directory, and for a piece without the checksums of its blocks.
	maxNameBytes  = 2*manifest.MaxName + 160
	maxPieceBytes = 72
)

// indexSize is the size of a generation's live pages. Edits keep it up to date.
type indexSize struct {
	names, pieces int64
	// local is the part of both that describes local data. It changes only with that data,
	// so no listing adds to it, not even one of empty files, which Totals calls local.
	local int64
}

// account is a generation's part in the cache's space. It is guarded by space.mu.
type account struct {
	charge int64 // for its folder

	inSlots     int64  // reserved by its slots that a shed has not made void
	slotsVoided uint64 // how often a shed has done that

	size            indexSize
	sized           bool // size has been read from the index
	whole           bool // it is frozen or about to be, so all its index is charged
	manifestCounted bool // charge includes the manifest
	lightFile       int64

	weight weight // what follows from these, and is part of space.weights
}

// weight is what generations take outside their folders.
type weight struct {
	index      int64
	charged    int64 // of index
	margin     int64 // kept free for what follows from charged
	lightFiles int64
}

func (w *weight) add(v weight, sign int64) {
	w.index += sign * v.index
	w.charged += sign * v.charged
	w.margin += sign * v.margin
	w.lightFiles += sign * v.lightFiles
}

// listed returns the index that is not charged.
func (w *weight) listed() int64 { return w.index - w.charged }

// indexMargin returns the room to keep for the compaction of so much index, and for a manifest still to come.
func indexMargin(index int64, manifestCounted bool) int64 {
	if manifestCounted {
		return index / 2
	}
	return index + index/4
}

// churn returns the room to keep for old versions of pages in badger's logs and its first level.
func churn(index, memtable int64) int64 { return min(2*index, 6*memtable) }

// updateAccount applies a change to g's account, and brings the store's sums into line with it.
func (g *Generation) updateAccount(change func(*account)) {
	g.store.space.mu.Lock()
	defer g.store.space.mu.Unlock()
	g.updateAccountLocked(change)
}

func (g *Generation) updateAccountLocked(change func(*account)) {
	sp, a := &g.store.space, &g.account
	sp.charged -= a.charge
	sp.weights.add(a.weight, -1)
	change(a)
	if g.dropped.Load() {
		*a = account{inSlots: a.inSlots, slotsVoided: a.slotsVoided} // its slots may end later
	}
	w := weight{index: a.size.names + a.size.pieces, lightFiles: a.lightFile}
	switch {
	case g.Evicted():
	case a.whole:
		w.charged = w.index
	default:
		w.charged = min(a.size.local, w.index)
	}
	w.margin = indexMargin(w.charged, a.manifestCounted)
	a.weight = w
	sp.charged += a.charge
	sp.weights.add(w, 1)
}

func (a *account) setState(st state) { a.size, a.whole, a.sized = st.size, st.whole, true }

// readIndexSize learns the size of g's index without loading it, which could mean a rebuild.
func (g *Generation) readIndexSize() {
	p, err := g.page(kindState, 0, 0)
	if err != nil {
		return // the first use of g meets the same error
	}
	if st, err := parseState(p); err == nil {
		g.updateAccount(func(a *account) {
			if !a.sized {
				a.setState(st)
			}
		})
	}
}

// Charge returns the part of the capacity that g's folder takes.
func (g *Generation) Charge() int64 {
	g.store.space.mu.Lock()
	defer g.store.space.mu.Unlock()
	return g.account.charge
}

// IndexBytes estimates what g takes in the index, charged or not.
func (g *Generation) IndexBytes() int64 {
	<-g.store.space.sized
	g.store.space.mu.Lock()
	defer g.store.space.mu.Unlock()
	return g.account.weight.index
}

// Overhead returns the most that the room shrinks by, beyond the slots themselves, when so many more
// files and bytes are listed, become local and are frozen. Directories and links count as files. It
// allows for the longest names, but not for ACLs and link texts, which RoomFor knows once they are listed.
func Overhead(files, bytes int64) int64 { return overhead(files, bytes, maxNameBytes) }

// ListedOverhead is Overhead for files that their generation has listed already. It is far smaller,
// and holds against RoomFor of that generation, which has taken off what their names cost.
func ListedOverhead(files, bytes int64) int64 { return overhead(files, bytes, 0) }

func overhead(files, bytes, nameBytes int64) int64 {
	const (
		folder   = 8 * diskBlock // itself, the record, and the last blocks of the manifest and a segment
		crcBytes = 4
	)
	pieces := files + 2*(bytes/manifest.PieceSize) // a large file has a record beside those of its pieces
	index := files*nameBytes + pieces*maxPieceBytes + (files+bytes/manifest.BlockSize)*crcBytes
	// A piece of a block or more starts on a disk block, which leaves a gap after a smaller one.
	gaps := min(files/2+1, bytes/manifest.BlockSize) * (diskBlock - sector)
	extents := bytes / diskBlock // the file system's own maps and directory entries
	return folder + gaps + extents + index + indexMargin(index, false) + index/4 + churn(index, maxMemtable)
}
