package cache

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"stagefs/internal/manifest"
)

// guard decides which changes an open generation accepts: to its tree, and to its data files.
type guard struct {
	protected atomic.Bool
	unseen    atomic.Bool // no reader can have seen the tree yet
	spread    atomic.Bool // what is not local is staged on other nodes
	// shedsOver and shedsBeforeLease are the counts of SetSheds.
	shedsOver, shedsBeforeLease atomic.Int64

	mu sync.Mutex
	// behind has the directories in which a change was withheld, each with the entries that are known to have changed.
	behind map[uint64]map[uint64]struct{}

	writers writerGate
	// sheds grows after a Shed has changed the index, and before it touches a file. So a file
	// that the index called local was intact for as long as sheds has not grown since before that.
	sheds atomic.Uint64
	// shedUnsaved says that the index on the disk may still call local what a Shed has removed.
	shedUnsaved atomic.Bool
	// unfinished has the names of the large files that this process began, and that have never been whole. The
	// kernel may be reading any other unchecked, even one that the index has forgotten since, in a kill.
	unfinished sync.Map
}

// Protect makes an open generation keep what was staged, whatever the source does, or ends that.
// It is kept in memory alone, and never blocks.
//
// While protected, a Listed directory gains no name, stays Listed and keeps its attributes,
// and no name that Keeps reports is removed or replaced. Put, Remove, Retire, SetDir and
// Link leave such a change out, without an error.
func (g *Generation) Protect(on bool) { g.guard.protected.Store(on) }

// Protected reports whether protection is on.
func (g *Generation) Protected() bool { return g.guard.protected.Load() }

// SetUnseen lifts protection while no reader can have seen the tree, as when an
// archive is first unpacked and a later member may replace an earlier one.
func (g *Generation) SetUnseen(unseen bool) { g.guard.unseen.Store(unseen) }

// SetSpread says whether other nodes have staged what is not local, so that protection covers every file.
func (g *Generation) SetSpread(spread bool) { g.guard.spread.Store(spread) }

// SetSheds says how many sheds are over, and how many of them were when the oldest lease began.
// Protection does not cover what those dropped, since no job that still runs has had it local.
func (g *Generation) SetSheds(over, beforeLease int64) {
	g.guard.shedsOver.Store(over)
	g.guard.shedsBeforeLease.Store(beforeLease)
}

// localUnderLease reports whether a piece is local, or has been since the oldest lease began.
// The offset of one that is not local is the number of the shed that dropped it, or else 0.
func (g *Generation) localUnderLease(p manifest.Piece) bool {
	return p.Local || p.Offset > g.guard.shedsBeforeLease.Load()
}

func (g *Generation) guarding() bool { return g.Protected() && !g.guard.unseen.Load() }

// Withheld reports whether this process has seen a change at the source that is still not applied.
func (g *Generation) Withheld() bool {
	g.guard.mu.Lock()
	dirs := slices.Collect(maps.Keys(g.guard.behind))
	g.guard.mu.Unlock()
	// A directory that has been removed since is never compared again.
	return slices.ContainsFunc(dirs, func(dir uint64) bool {
		n, err := g.Node(dir)
		return err != nil || !n.Stale
	})
}

// Withhold notes such a change to a directory or to one of its entries.
func (g *Generation) Withhold(dir uint64) {
	g.guard.mu.Lock()
	defer g.guard.mu.Unlock()
	g.guard.changedInLocked(dir)
}

func (g *Generation) withholdEntry(dir, serial uint64) {
	g.guard.mu.Lock()
	defer g.guard.mu.Unlock()
	g.guard.changedInLocked(dir)[serial] = struct{}{}
}

// changedInLocked notes that a directory is behind, and returns its changed entries.
func (gd *guard) changedInLocked(dir uint64) map[uint64]struct{} {
	if gd.behind == nil {
		gd.behind = map[uint64]map[uint64]struct{}{}
	}
	if gd.behind[dir] == nil {
		gd.behind[dir] = map[uint64]struct{}{}
	}
	return gd.behind[dir]
}

// Outdated reports whether a node was kept when the source was found to have another, or none, under its name.
func (g *Generation) Outdated(n *Node) bool {
	g.guard.mu.Lock()
	defer g.guard.mu.Unlock()
	_, changed := g.guard.behind[n.Parent][n.Serial]
	return changed
}

// Behind reports whether a change in a directory was withheld. Its attributes need not
// show that: one that was first listed under protection has the source's, and a name too many.
func (g *Generation) Behind(dir uint64) bool {
	g.guard.mu.Lock()
	defer g.guard.mu.Unlock()
	_, behind := g.guard.behind[dir]
	return behind
}

// ClearBehind forgets that, before the directory is compared with the source again.
func (g *Generation) ClearBehind(dir uint64) {
	g.guard.mu.Lock()
	defer g.guard.mu.Unlock()
	delete(g.guard.behind, dir)
}

// Keeps reports whether protection is on and covers a node: a file that is empty, is spread or has had a local
// piece under a lease, a directory that is Listed or has entries, or a node of any other type.
func (g *Generation) Keeps(serial uint64) (kept bool, err error) {
	if !g.guarding() {
		return false, nil
	}
	err = g.view(func() error {
		n, err := fileOf(g, serial)
		if err == nil {
			kept, err = g.staged(g, &n)
		}
		return err
	})
	return kept, err
}

// staged reports whether a reader can have had any of a node without the source. The caller holds keys or editing.
func (g *Generation) staged(from pages, n *Node) (bool, error) {
	switch {
	case n.Stale || n.Refused: // a refused link only stands in until someone may follow it
		return false, nil
	case n.IsDir() && !n.Listed:
		first, err := links(from, n.Serial, "", 1)
		return len(first) > 0, err
	case n.IsFile() && n.Size > 0 && !g.guard.spread.Load():
		return g.anyPiece(n, g.localUnderLease)
	}
	return true, nil
}

// withholds reports whether protection keeps the name with this serial, and notes it if so.
// What is below a directory needs no look, since a directory with entries is kept.
func (e *edit) withholds(dir, serial uint64) (bool, error) {
	if !e.g.guarding() {
		return false, nil
	}
	n, err := fileOf(e, serial)
	if err != nil {
		return false, err
	}
	kept, err := e.g.staged(e, &n)
	if kept {
		e.g.withholdEntry(dir, serial)
	}
	return kept, err
}

// withholdsChangeOf reports whether protection fixes a directory's names and attributes, and notes it if so.
func (e *edit) withholdsChangeOf(dir *Node) bool {
	fixed := dir.Listed && e.g.guarding()
	if fixed {
		e.g.Withhold(dir.Serial)
	}
	return fixed
}

// withholdsName reports whether protection keeps a name from being added or replaced, and notes it if so.
func (e *edit) withholdsName(dir *Node, name string) (bool, error) {
	serial, err := find(e, dir.Serial, name)
	if errors.Is(err, ErrAbsent) {
		return e.withholdsChangeOf(dir), nil
	} else if err != nil {
		return false, err
	}
	return e.withholds(dir.Serial, serial)
}
