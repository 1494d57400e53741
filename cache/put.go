package cache

import (
	"encoding/binary"
	"errors"
	"fmt"

	"stagefs/internal/manifest"
)

// Item is what the source has under a name.
type Item struct {
	Name string
	manifest.Attr
	// Pieces, if a publication lists them, are the checksums that the content must have, and where it lies.
	Pieces []manifest.Piece
}

// update is change for the tree, which only an open generation allows.
func (g *Generation) update(dir uint64, fn func(e *edit, dir *Node) error) error {
	return g.change(func(e *edit) error {
		if g.Summary() != nil || g.freezing.Load() {
			return ErrFrozen
		}
		n, err := e.node(dir)
		if err != nil {
			return err
		} else if n.Stale {
			return ErrStale
		}
		e.state.whole = false
		return fn(e, &n)
	})
}

// Put records items, sorted by name, in a directory, and returns their nodes.
// A file in the state that the index has keeps its node. In any other it gets
// a new one, and the old one is stale. A directory keeps its node while it is
// the same directory, and is no longer Listed if it has changed.
//
// Where protection withholds an item, its node is the one that the name keeps, or else the zero Node.
func (g *Generation) Put(dir uint64, items []Item) (nodes []Node, err error) {
	nodes = make([]Node, len(items))
	err = g.update(dir, func(e *edit, parent *Node) error {
		changes := make([]link, 0, len(items))
		for i := range items {
			item := &items[i]
			if !manifest.ValidName(item.Name) || i > 0 && items[i-1].Name >= item.Name {
				return fmt.Errorf("%w: the name %q is invalid or out of order", manifest.ErrDamaged, item.Name)
			}
			name, err := e.reconcile(parent, item, &nodes[i])
			if err == nil && name == nameFree {
				var serial uint64
				serial, err = e.add(dir, item, &nodes[i])
				changes = append(changes, link{item.Name, serial})
			}
			if err == nil && name != nameWithheld && len(item.Pieces) > 0 {
				err = e.expect(&nodes[i], item.Pieces, name == nameCurrent || nodes[i].Nlink > 1)
			}
			if err != nil {
				return err
			}
		}
		return e.link(dir, changes)
	})
	return nodes, err
}

// nameState is how a name in the index stands to an item.
type nameState int

const (
	nameFree     nameState = iota // it needs a new node
	nameCurrent                   // its node stands for the item
	nameWithheld                  // it differs, and protection keeps it so
)

// reconcile compares the node under the item's name with the item, and retires it if it must and may.
func (e *edit) reconcile(dir *Node, item *Item, n *Node) (nameState, error) {
	serial, err := find(e, dir.Serial, item.Name)
	if errors.Is(err, ErrAbsent) {
		if e.withholdsChangeOf(dir) {
			return nameWithheld, nil
		}
		return nameFree, nil
	} else if err == nil {
		*n, err = fileOf(e, serial)
	}
	if err != nil {
		return nameFree, err
	}
	here := !n.Stale && n.Via == item.Via && n.Ino == item.Ino
	switch {
	case here && n.Same(&item.Attr) && n.SameAccess(&item.Attr) && n.Target == item.Target && n.Leaves == item.Leaves && n.Refused == item.Refused,
		item.Refused && !n.Stale && n.Via != "": // someone else could follow the link
		return nameCurrent, nil
	case here && n.IsDir() && item.IsDir():
		if e.withholdsChangeOf(n) {
			return nameWithheld, nil
		}
		n.Attr, n.Listed = item.Attr, false
		return nameCurrent, e.setNode(n)
	}
	if withheld, err := e.withholds(dir.Serial, serial); withheld || err != nil {
		return nameWithheld, err
	}
	return nameFree, e.retire(serial)
}

func (e *edit) allocate() (uint64, error) {
	if e.state.next >= 1<<SerialBits {
		return 0, errors.New("the version has more than 2^36 entries, the limit")
	}
	e.state.next++
	return e.state.next - 1, nil
}

// add makes the record of a new name, and returns that name's serial.
func (e *edit) add(dir uint64, item *Item, n *Node) (uint64, error) {
	serial, err := e.allocate()
	if err != nil {
		return 0, err
	}
	if item.Nlink > 1 && !item.IsDir() {
		stamp := manifest.CRC(manifest.AppendUints(nil, uint64(item.Ctime.Sec), uint64(item.Ctime.Nsec), uint64(item.Size)))
		p, err := e.page(kindLink, item.Ino, stamp)
		if first, _ := binary.Uvarint(p); err == nil && first != 0 {
			if *n, err = e.node(first); err == nil && !n.Stale && n.Same(&item.Attr) && n.Class == item.Class && n.Target == item.Target {
				return serial, e.addAlias(serial, dir, item.Name, n)
			}
		}
		if err != nil && !errors.Is(err, ErrStale) {
			return 0, err
		}
		e.rawPage(e.g.key(kindLink, item.Ino, stamp), binary.AppendUvarint(nil, serial))
	}
	*n = (Node{Serial: serial, Parent: dir, Name: item.Name, Attr: item.Attr})
	if n.IsFile() {
		e.state.add(Totals{Files: 1, Bytes: n.Size}, 1)
		if n.Size == 0 {
			e.state.LocalFiles++
		}
	}
	return serial, e.setNode(n)
}

func (e *edit) addAlias(serial, dir uint64, name string, file *Node) error {
	if file.IsFile() {
		e.state.add(Totals{Files: 1, LocalFiles: 1}, 1)
	}
	return e.setNode(&Node{Serial: serial, Parent: dir, Name: name, alias: file.Serial})
}

// expect records published pieces, as not local, where the index has none.
func (e *edit) expect(n *Node, pieces []manifest.Piece, mayHave bool) error {
	for i, p := range pieces {
		k := n.pieceKey(int64(i))
		if mayHave {
			if _, known, err := e.g.piece(k); err != nil {
				return err
			} else if known {
				continue
			}
		}
		p.Local, p.Segment, p.Offset = false, 0, 0
		if err := e.setPiece(k, &p); err != nil {
			return err
		}
	}
	return nil
}

// Expected is the published pieces of the file with this serial.
type Expected struct {
	Serial uint64
	Pieces []manifest.Piece
}

// Expect records the checksums and the published places of pieces that are not local, in place of
// those from an earlier publication. It changes no name or attribute, and passes over stale files.
func (g *Generation) Expect(files []Expected) error {
	return g.update(Root, func(e *edit, _ *Node) error {
		for _, file := range files {
			if err := e.expectAnew(file); err != nil {
				return err
			}
		}
		return nil
	})
}

func (e *edit) expectAnew(file Expected) error {
	n, err := e.node(file.Serial)
	if err != nil || n.Stale {
		return err
	}
	for i, p := range file.Pieces {
		k := n.pieceKey(int64(i))
		have, _, err := e.g.piece(k)
		if err != nil {
			return err
		}
		if have.Local {
			continue
		}
		p.Local, p.Segment, p.Offset = false, 0, have.Offset // which may number a shed
		if err := e.setPiece(k, &p); err != nil {
			return err
		}
	}
	return nil
}

// retire marks what a name stood for as stale, and all below it.
func (e *edit) retire(serial uint64) error {
	name, err := e.node(serial)
	if err != nil || name.Stale {
		return err
	}
	n, err := fileOf(e, serial)
	if err != nil {
		return err
	}
	if n.IsFile() {
		e.state.Files--
	}
	if name.alias != 0 {
		name.Stale = true
		if err := e.setNode(&name); err != nil || !n.counted {
			return err
		}
	}
	if n.counted && n.Nlink > 1 {
		n.Nlink--
		return e.setNode(&n)
	}
	n.Stale = true
	if n.IsFile() {
		local, err := e.g.localBytes(&n)
		if err != nil {
			return err
		}
		e.state.add(Totals{Bytes: n.Size, LocalBytes: local}, -1)
		if local == n.Size {
			e.state.LocalFiles--
			e.state.losses++
		}
	}
	for last := ""; n.IsDir(); {
		below, err := links(e, serial, last, entriesPerPage)
		for i := 0; i < len(below) && err == nil; i++ {
			last, err = below[i].name, e.retire(below[i].serial)
		}
		if err != nil {
			return err
		} else if len(below) == 0 {
			break
		}
	}
	return e.setNode(&n)
}

// Retire marks a node as stale, if the source has changed it. Its names get new nodes at their next Put.
func (g *Generation) Retire(serial uint64) error {
	err := g.update(serial, func(e *edit, n *Node) error {
		if withheld, err := e.withholds(n.Parent, serial); withheld || err != nil {
			return err
		}
		return e.retire(serial)
	})
	if errors.Is(err, ErrStale) && !g.Lost() {
		return nil
	}
	return err
}

// Remove drops names, sorted, from a directory. An absent one is no error.
func (g *Generation) Remove(dir uint64, names []string) error {
	return g.update(dir, func(e *edit, _ *Node) error {
		var changes []link
		for _, name := range names {
			serial, err := find(e, dir, name)
			var withheld bool
			if err == nil {
				withheld, err = e.withholds(dir, serial)
			}
			if err == nil && !withheld {
				changes, err = append(changes, link{name: name}), e.retire(serial)
			}
			if err != nil && !errors.Is(err, ErrAbsent) {
				return err
			}
		}
		return e.link(dir, changes)
	})
}

// SetDir records a directory's attributes, and whether the index now has all its entries.
func (g *Generation) SetDir(dir uint64, attr manifest.Attr, listed bool) error {
	err := g.update(dir, func(e *edit, _ *Node) error {
		top, err := topPage(e, dir)
		if err == nil && top == nil {
			e.rawPage(g.key(kindDir, dir, 0), makePage(nil)) // before the node that needs it
		}
		return err
	})
	if err != nil {
		return err
	}
	return g.update(dir, func(e *edit, n *Node) error {
		if n.Attr == attr && n.Listed == listed {
			return nil
		}
		if n.Listed && g.guarding() {
			if !n.Same(&attr) || !n.SameAccess(&attr) { // a new access time is no change
				g.Withhold(dir)
			}
			return nil
		}
		n.Attr, n.Listed = attr, listed
		return e.setNode(n)
	})
}

// Link gives a file one more name, as an archive does, and counts it in Nlink.
func (g *Generation) Link(dir uint64, name string, file uint64) error {
	return g.update(dir, func(e *edit, parent *Node) error {
		if withheld, err := e.withholdsName(parent, name); withheld || err != nil {
			return err
		}
		n, err := e.node(file)
		if err != nil {
			return err
		}
		n.Nlink, n.counted = n.Nlink+1, true
		serial, err := e.allocate()
		if err = errors.Join(err, e.setNode(&n)); err != nil {
			return err
		}
		old, err := find(e, dir, name)
		if err == nil {
			err = e.retire(old)
		}
		if err != nil && !errors.Is(err, ErrAbsent) {
			return err
		}
		return errors.Join(e.addAlias(serial, dir, name, &n), e.link(dir, []link{{name, serial}}))
	})
}
