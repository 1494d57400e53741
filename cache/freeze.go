package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"stagefs/internal/manifest"
)

// IncompleteError refuses to freeze a generation.
type IncompleteError struct {
	Path string   // the first name that is stale, unlisted or not local
	Dirs []uint64 // the directories to list again
}

func (e *IncompleteError) Error() string { return fmt.Sprintf("%q is not in the cache", e.Path) }

// Describe returns an entry as a manifest has it, with its pieces.
func (g *Generation) Describe(dir uint64, e *Entry) (*manifest.Entry, error) {
	n := &e.Node
	entry := &manifest.Entry{Dir: dir, Name: e.Name, Serial: e.Cookie, Node: n.Serial, Attr: n.Attr}
	for i := int64(0); n.IsFile() && i < manifest.Pieces(n.Size); i++ {
		p, _, err := g.Piece(n, i)
		if err != nil {
			return nil, err
		}
		entry.Pieces = append(entry.Pieces, p)
	}
	return entry, nil
}

// Freeze makes a complete generation immutable and durable. Meanwhile changes to
// its tree get ErrFrozen, and it gives out no slots. Those from before it are void.
func (g *Generation) Freeze(ctx context.Context) error {
	if g.Summary() != nil {
		return nil
	}
	if err := g.guard.writers.close(ctx); err != nil {
		return err
	}
	defer g.guard.writers.open()
	return g.freeze(ctx)
}

func (g *Generation) freeze(ctx context.Context) error {
	if g.Summary() != nil {
		return nil
	}
	g.editing.Lock()
	g.freezing.Store(true)
	g.editing.Unlock()
	defer g.freezing.Store(false)
	if err := g.makeFolder(); err != nil {
		return writeError(err)
	}
	draft := g.path(manifestName + ".tmp")
	defer os.Remove(draft)
	sum, wanted, err := g.writeManifest(ctx, draft)
	if err == nil && g.repack(ctx, wanted) {
		sum, wanted, err = g.writeManifest(ctx, draft)
	}
	if err != nil {
		return writeError(err)
	}
	// Whatever a crash leaves from here on is either open and complete, or frozen.
	g.fresh.discard()
	keep := map[string]bool{}
	for file, u := range wanted {
		keep[file.name()] = true
		var st unix.Stat_t
		if unix.Stat(g.path(file.name()), &st) != nil || st.Size < u.end {
			g.SetDamaged()
		} else if st.Nlink == 1 && st.Size > roundUp(u.end, diskBlock) {
			_ = unix.Truncate(g.path(file.name()), roundUp(u.end, diskBlock)) // what stays is counted
		}
	}
	err = errors.Join(g.removeFiles(func(name string) bool { return !keep[name] }), g.change(func(e *edit) error {
		e.state.whole, e.state.Totals = true, Totals{sum.Files, sum.Bytes, sum.Files, sum.Bytes}
		return nil
	}))
	if err = errors.Join(err, g.store.index.sync()); err != nil {
		return writeError(err)
	}
	g.saveInventory(wanted)
	g.folder.Lock()
	defer g.folder.Unlock()
	if err = g.store.step("rename the manifest"); err == nil {
		err = os.Rename(draft, g.path(manifestName))
	}
	if err == nil {
		if err = errors.Join(g.store.step("sync the manifest's folder"), syncPath(g.dir())); err != nil {
			_ = os.Remove(g.path(manifestName))
		}
	}
	if err == nil {
		g.summary.Store(&sum)
	}
	return writeError(err)
}

// writeManifest checkpoints, and then writes and syncs a manifest. It returns the use of each data file.
func (g *Generation) writeManifest(ctx context.Context, path string) (sum manifest.Summary, wanted inventory, err error) {
	if err := errors.Join(g.Checkpoint(), g.store.step("write the manifest")); err != nil {
		return sum, nil, err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return sum, nil, err
	}
	defer f.Close()
	w, wanted := manifest.NewWriter(f), inventory{}
	var incomplete IncompleteError
	err = g.Walk(func(path string, dir uint64, e *Entry) error {
		n := &e.Node
		entry, err := g.Describe(dir, e)
		if err != nil {
			return err
		}
		complete := !n.Stale && !n.Refused && (n.Listed || !n.IsDir())
		for i := range entry.Pieces {
			p := &entry.Pieces[i]
			wanted.add(n, int64(i), p)
			complete = complete && p.Local && g.fresh.get(n.pieceKey(int64(i))) == nil
		}
		dir = max(dir, Root)
		if !complete && (len(incomplete.Dirs) == 0 || incomplete.Dirs[len(incomplete.Dirs)-1] != dir) {
			incomplete.Dirs = append(incomplete.Dirs, dir)
			if len(incomplete.Dirs) == 1 {
				incomplete.Path = path
			}
		}
		return cmp.Or(w.Add(path, entry), ctx.Err())
	})
	if err == nil && len(incomplete.Dirs) > 0 {
		err = &incomplete
	}
	if err == nil {
		sum, err = w.Finish()
	}
	if err == nil {
		err = errors.Join(g.store.step("sync the manifest"), f.Sync())
	}
	return sum, wanted, err
}

// repack copies the wanted pieces out of segments that are mostly unwanted, so
// that a few shared files do not keep a whole segment alive. It reports whether
// any piece moved. What cannot move, for lack of room or otherwise, stays.
func (g *Generation) repack(ctx context.Context, wanted inventory) (moved bool) {
	sparse := map[uint64]bool{}
	for file, u := range wanted {
		if file.large {
			continue
		}
		var st unix.Stat_t
		if unix.Stat(g.path(file.name()), &st) == nil && 2*(u.bytes+diskBlock) < st.Blocks*512 {
			sparse[file.id] = true
		}
	}
	if len(sparse) == 0 {
		return false
	}
	g.fresh.discard()
	buf := make([]byte, manifest.PieceSize)
	_ = g.Walk(func(_ string, _ uint64, e *Entry) error {
		n := &e.Node
		if !n.IsFile() || n.Large() || n.Size == 0 {
			return nil
		}
		p, _, err := g.Piece(n, 0)
		if err = cmp.Or(err, ctx.Err()); err != nil || !sparse[p.Segment] {
			return err
		}
		if err := g.ReadPiece(n, 0, buf[:n.Size], 0); err != nil {
			return err
		}
		slot, err := g.pack(&Slot{g: g, length: int(n.Size), own: true, inside: true})
		if err != nil {
			return err
		}
		moved = true
		return slot.Store(n, 0, p, buf[:n.Size])
	})
	return moved
}
