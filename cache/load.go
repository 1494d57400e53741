package cache

import (
	"errors"
	"fmt"
	"os"

	"stagefs/internal/manifest"
)

func (g *Generation) key(kind byte, a uint64, b uint32) key {
	return key{gen: g.id, kind: kind, a: a, b: b}
}

// start indexes a new generation's root. The caller holds editing.
func (g *Generation) start(root manifest.Attr) error {
	epoch := g.store.index.epoch.Load()
	e := g.newEdit()
	e.state = state{next: Root + 1}
	e.pages[g.key(kindNodes, 0, 0)] = nil
	err := e.setNode(&Node{Serial: Root, Attr: root})
	if err == nil {
		err = e.commit()
	}
	g.epoch.Store(epoch)
	return err
}

// load makes sure that the index has the generation, rebuilding it if it must.
func (g *Generation) load() error {
	x := g.store.index
	for !g.Lost() {
		epoch := x.epoch.Load()
		if g.epoch.Load() == epoch {
			return nil
		}
		g.editing.Lock()
		err := g.loadFrom(epoch)
		g.editing.Unlock()
		if errors.Is(err, errIndex) && epoch < maxResets {
			x.reset(epoch, err)
		} else if err != nil {
			return err
		}
	}
	return ErrStale
}

// maxResets stops a disk that damages all it is given from keeping the daemon busy with rebuilds.
const maxResets = 16

func (g *Generation) loadFrom(epoch uint64) error {
	if g.epoch.Load() == epoch || g.Lost() {
		return nil
	}
	p, err := g.store.index.get(g.key(kindState, 0, 0))
	if err != nil {
		return err
	}
	st, err := parseState(p)
	g.keys.Lock()
	g.state = st
	g.keys.Unlock()
	if err == nil {
		g.updateAccount(func(a *account) { a.setState(st) })
	}
	switch frozen := g.Summary() != nil; {
	case frozen && (err != nil || !st.whole):
		if err := g.rebuild(); errors.Is(err, manifest.ErrDamaged) || errors.Is(err, os.ErrNotExist) {
			g.lose(err.Error())
		} else if err != nil {
			return fmt.Errorf("rebuilding the index from %s: %w", g.path(manifestName), err)
		}
	case err != nil:
		g.lose("it was not complete, and the index no longer has it")
	case !frozen:
		g.trim(st)
	}
	g.epoch.Store(epoch)
	return nil
}

// trim cuts off the packed data that an earlier process wrote but did not make durable.
func (g *Generation) trim(st state) {
	g.fresh.resume(st.segment)
	last := g.path(segmentName(g.segmentID(st.segment)))
	end := roundUp(st.segmentEnd, sector) // the image of a generation that shares the segment reads whole sectors
	if info, err := os.Stat(last); err == nil && info.Size() > end {
		_ = os.Truncate(last, end) // what stays is counted, and goes at the freeze
	}
	_ = g.removeFiles(func(name string) bool {
		id, ok := parseSegmentName(name)
		return ok && uint32(id>>32) == g.id && uint32(id) > st.segment
	})
}

// view runs fn, which reads keys, against one consistent state of the index.
// If fn meets damage, the index is rebuilt and fn runs again.
func (g *Generation) view(fn func() error) error {
	x := g.store.index
	for {
		epoch := x.epoch.Load()
		if err := g.load(); err != nil {
			return err
		}
		g.keys.RLock()
		err := fn()
		g.keys.RUnlock()
		if errors.Is(err, errIndex) && epoch < maxResets && !g.Lost() {
			x.reset(epoch, err)
		} else if g.Lost() {
			return ErrStale
		} else if x.epoch.Load() == epoch {
			return err
		}
	}
}

// rebuild indexes the manifest, with the serials that it records.
func (g *Generation) rebuild() error {
	f, err := os.Open(g.path(manifestName))
	if err != nil {
		return err
	}
	defer f.Close()
	g.store.log.Info("rebuilding a version's index from its manifest", "generation", g.id, "files", g.Summary().Files)
	e := g.newEdit()
	e.state = state{next: uint64(g.Summary().Serials)}
	// A missing page means damage, so those that hold only replaced nodes must exist too.
	for at := uint64(0); at*pageSize < e.state.next && err == nil; at++ {
		e.pages[g.key(kindNodes, at, 0)] = nil
		err = e.flushIfLarge()
	}
	var dir uint64
	var batch []link
	flush := func() error {
		err := e.link(dir, batch)
		batch = batch[:0]
		return errors.Join(err, e.flushIfLarge())
	}
	if err == nil {
		_, err = manifest.Read(f, func(entry *manifest.Entry) error {
			if entry.Dir != dir || len(batch) == 8192 {
				if err := flush(); err != nil {
					return err
				}
			}
			dir = entry.Dir
			if dir != 0 {
				batch = append(batch, link{entry.Name, entry.Serial})
			}
			return e.restore(entry)
		})
	}
	if err == nil {
		err = errors.Join(flush(), e.commit())
	}
	if err == nil {
		e.state.whole = true // in a commit of its own, since a commit does not write the state last
		err = e.commit()
	}
	return err
}

func nodeOf(entry *manifest.Entry) Node {
	return Node{Serial: entry.Node, Parent: entry.Dir, Name: entry.Name, Attr: entry.Attr, Listed: entry.IsDir()}
}

func (e *edit) restore(entry *manifest.Entry) error {
	n := nodeOf(entry)
	if entry.Serial != entry.Node {
		if err := e.setNode(&Node{Serial: entry.Serial, Parent: entry.Dir, Name: entry.Name, alias: entry.Node}); err != nil {
			return err
		}
		if _, err := e.node(entry.Node); !errors.Is(err, ErrStale) {
			return err
		}
	}
	if entry.IsDir() {
		e.rawPage(e.g.key(kindDir, n.Serial, 0), makePage(nil))
	}
	for i := range entry.Pieces {
		e.durable(entry.Pieces[i].Segment, entry.Pieces[i].Offset+n.Size)
		if err := e.setPiece(n.pieceKey(int64(i)), &entry.Pieces[i]); err != nil {
			return err
		}
	}
	if n.Large() {
		if err := e.setPiece(pieceKey{n.Serial, head}, &manifest.Piece{Local: true}); err != nil {
			return err
		}
	}
	return e.setNode(&n)
}
