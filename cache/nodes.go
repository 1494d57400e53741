package cache

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sort"

	"stagefs/internal/manifest"
)

// Node is one state of one file, under the first name that it was found by.
type Node struct {
	Serial, Parent uint64
	Name           string
	manifest.Attr
	// Listed says of a directory that the index has all its entries.
	Listed bool
	// Stale says that the source has since replaced or removed it.
	Stale bool

	alias   uint64 // on the record of a hard link's further name: the file's serial
	counted bool   // Nlink counts names in this generation, as for an archive
}

// Large reports whether the node is a file that is stored on its own.
func (n *Node) Large() bool { return n.IsFile() && n.Size > manifest.PieceSize }

func (n *Node) record() []byte {
	flags := manifest.Flags(n.Listed, n.Stale, n.counted)
	b := manifest.AppendString(manifest.AppendUints(make([]byte, 0, 72+len(n.Name)), flags, n.Parent, n.alias), n.Name)
	if n.alias != 0 {
		return b
	}
	return n.Append(b)
}

func parseNode(serial uint64, record []byte) (Node, error) {
	if len(record) == 0 {
		return Node{}, ErrStale
	}
	d := manifest.NewDecoder(record)
	flags := d.Uint()
	n := Node{Serial: serial, Parent: d.Uint(), alias: d.Uint(), Name: string(d.Bytes())}
	n.Listed, n.Stale, n.counted = flags&1 != 0, flags&2 != 0, flags&4 != 0
	if n.alias == 0 {
		n.Attr = d.Attr()
	}
	if d.Err() != nil {
		return Node{}, fmt.Errorf("%w: a bad node record", errIndex)
	}
	return n, nil
}

// pages is where nodes and directories are read from: the index, or an edit on top of it.
type pages interface {
	page(kind byte, a uint64, b uint32) (page, error)
	node(serial uint64) (Node, error)
}

func (g *Generation) page(kind byte, a uint64, b uint32) (page, error) {
	return g.store.index.get(g.key(kind, a, b))
}

func (g *Generation) node(serial uint64) (Node, error) {
	if serial >= g.state.next {
		return Node{}, ErrStale
	}
	p, err := needPage(g, kindNodes, serial/pageSize, 0)
	if err != nil {
		return Node{}, err
	}
	return parseNode(serial, p.at(int(serial%pageSize)))
}

func needPage(from pages, kind byte, a uint64, b uint32) (page, error) {
	p, err := from.page(kind, a, b)
	if err == nil && p == nil {
		err = fmt.Errorf("%w: a page of kind %c is missing", errIndex, kind)
	}
	return p, err
}

// fileOf returns the node that a name's serial stands for.
func fileOf(from pages, serial uint64) (Node, error) {
	n, err := from.node(serial)
	if err == nil && n.alias != 0 {
		return from.node(n.alias)
	}
	return n, err
}

// A record of a page of entries is a serial and a name. A record of a
// directory's own page is a page number and the least name in that page.
func linkRecord(number uint64, name string) []byte {
	return append(binary.AppendUvarint(make([]byte, 0, len(name)+5), number), name...)
}

func parseLink(record []byte) (number uint64, name []byte) {
	number, n := binary.Uvarint(record)
	return number, record[max(n, 0):]
}

// after returns the number of records in p whose names are not greater than name.
func after(p page, name string) int {
	return sort.Search(p.len(), func(i int) bool {
		_, at := parseLink(p.at(i))
		return string(at) > name
	})
}

func entriesPage(from pages, dir uint64, top page, i int) (page, error) {
	number, _ := parseLink(top.at(i))
	return needPage(from, kindEntries, dir, uint32(number))
}

// topPage returns a directory's list of pages, which one that is listed must have.
func topPage(from pages, dir uint64) (page, error) {
	top, err := from.page(kindDir, dir, 0)
	if err != nil || top != nil {
		return top, err
	}
	if n, err := from.node(dir); err != nil || !n.Listed {
		return nil, err
	}
	return needPage(from, kindDir, dir, 0)
}

// find returns the serial of a name.
func find(from pages, dir uint64, name string) (uint64, error) {
	top, err := topPage(from, dir)
	if err != nil {
		return 0, err
	} else if top.len() == 0 {
		return 0, ErrAbsent
	}
	p, err := entriesPage(from, dir, top, max(after(top, name)-1, 0))
	if err != nil {
		return 0, err
	}
	if i := after(p, name); i > 0 {
		if serial, at := parseLink(p.at(i - 1)); string(at) == name {
			return serial, nil
		}
	}
	return 0, ErrAbsent
}

// link is a name in a directory. Serial 0 removes it.
type link struct {
	name   string
	serial uint64
}

// links returns up to limit entries whose names follow last.
func links(from pages, dir uint64, last string, limit int) (found []link, err error) {
	top, err := topPage(from, dir)
	for i := max(after(top, last)-1, 0); err == nil && i < top.len() && len(found) < limit; i++ {
		var p page
		p, err = entriesPage(from, dir, top, i)
		for j := after(p, last); j < p.len() && len(found) < limit; j++ {
			serial, name := parseLink(p.at(j))
			found = append(found, link{string(name), serial})
		}
	}
	return found, err
}

// Node returns the node with a serial.
func (g *Generation) Node(serial uint64) (n Node, err error) {
	if serial == Root && g.root != nil && !g.Lost() {
		return *g.root, nil
	}
	err = g.view(func() (err error) {
		n, err = g.node(serial)
		return err
	})
	return n, err
}

// Lookup returns the node under a name in a directory, or ErrAbsent.
func (g *Generation) Lookup(dir uint64, name string) (n Node, err error) {
	err = g.view(func() error {
		serial, err := find(g, dir, name)
		if err == nil {
			n, err = fileOf(g, serial)
		}
		return err
	})
	return n, err
}

// Entry is a name in a directory.
type Entry struct {
	Name string
	// Cookie is the name's own serial. The node with that serial has this name,
	// even after it is removed, so a listing can always go on from it.
	Cookie uint64
	Node   Node
}

// Entries returns up to limit entries of a directory, in order, whose names follow last.
func (g *Generation) Entries(dir uint64, last string, limit int) (entries []Entry, err error) {
	err = g.view(func() error {
		found, err := links(g, dir, last, limit)
		entries = make([]Entry, len(found))
		for i := 0; i < len(found) && err == nil; i++ {
			entries[i].Name, entries[i].Cookie = found[i].name, found[i].serial
			entries[i].Node, err = fileOf(g, found[i].serial)
		}
		return err
	})
	return entries, err
}

// Each calls visit with each entry of a directory, in order.
func (g *Generation) Each(dir uint64, visit func(*Entry) error) error {
	const batch = 512
	for last := ""; ; {
		entries, err := g.Entries(dir, last, batch)
		for i := 0; i < len(entries) && err == nil; i++ {
			last, err = entries[i].Name, visit(&entries[i])
		}
		if err != nil || len(entries) < batch {
			return err
		}
	}
}

// NextSerial returns a serial that is above that of every node which an open generation has indexed so far.
func (g *Generation) NextSerial() (next uint64, err error) {
	err = g.view(func() error {
		next = g.state.next
		return nil
	})
	return next, err
}

// Scan returns the live nodes from a serial on, in the order in which they were
// indexed, and the serial to go on from. That is the same one when none are left.
func (g *Generation) Scan(from uint64) (nodes []Node, next uint64, err error) {
	err = g.view(func() error {
		nodes = make([]Node, 0, pageSize)
		for next = from; next < min(g.state.next, from+pageSize); next++ {
			if n, err := g.node(next); err != nil && !errors.Is(err, ErrStale) {
				return err
			} else if err == nil && n.alias == 0 && !n.Stale {
				nodes = append(nodes, n)
			}
		}
		return nil
	})
	return nodes, next, err
}

// eachBatchOfFiles calls visit with all files that have content, stale ones too, in the order of their serials.
func (g *Generation) eachBatchOfFiles(visit func([]Node) error) error {
	const batch = 64 * pageSize
	for from, more := uint64(Root), true; more; from += batch {
		var files []Node
		err := g.view(func() error {
			files, more = nil, from+batch < g.state.next
			for serial := from; serial < min(g.state.next, from+batch); serial++ {
				if n, err := g.node(serial); err != nil && !errors.Is(err, ErrStale) {
					return err
				} else if n.IsFile() && n.Size > 0 {
					files = append(files, n)
				}
			}
			return nil
		})
		if err == nil {
			err = visit(files)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Lineage returns the nodes from the root down to the one with this serial.
func (g *Generation) Lineage(serial uint64) (nodes []Node, err error) {
	err = g.view(func() error {
		nodes = nodes[:0]
		for at := serial; at != 0; {
			n, err := g.node(at)
			if err != nil {
				return err
			}
			nodes, at = append(nodes, n), n.Parent
			if len(nodes) > manifest.MaxPath {
				return fmt.Errorf("%w: a directory lies inside itself", errIndex)
			}
		}
		return nil
	})
	slices.Reverse(nodes)
	return nodes, err
}

// Walk calls visit with every name, in a manifest's order. The root's path is "".
func (g *Generation) Walk(visit func(path string, dir uint64, e *Entry) error) error {
	root, err := g.Node(Root)
	if err == nil {
		err = visit("", 0, &Entry{Cookie: Root, Node: root})
	}
	for stack := []link{{"", Root}}; err == nil && len(stack) > 0; {
		dir, rest := stack[len(stack)-1], len(stack)-1
		stack = stack[:rest]
		err = g.Each(dir.serial, func(e *Entry) error {
			path := manifest.Join(dir.name, e.Name)
			if e.Node.IsDir() {
				stack = append(stack, link{path, e.Node.Serial})
			}
			return visit(path, dir.serial, e)
		})
		slices.Reverse(stack[rest:])
	}
	return err
}
