package cache

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"stagefs/internal/manifest"
)

const (
	inventoryName    = "inventory"
	inventoryMagic   = "stagefs inventory"
	inventoryVersion = 1
)

// use is how much of a data file is wanted, and up to where.
type use struct{ bytes, end int64 }

// inventory is the data files that a generation's local pieces need. A frozen generation
// stores it beside its manifest, from which it is made again if it is missing or damaged.
type inventory map[dataFile]use

// add counts piece i of a file. A piece of zeros lies nowhere, but is a hole in a large file.
func (inv inventory) add(n *Node, i int64, p *manifest.Piece) {
	if p.Zero && !n.Large() {
		return
	}
	file, start := n.place(i, p)
	length, u := int64(manifest.PieceLen(n.Size, i)), inv[file]
	inv[file] = use{u.bytes + roundUp(length, sector), max(u.end, start+length)}
}

func (inv inventory) encode() []byte {
	b := manifest.AppendUints([]byte(inventoryMagic), inventoryVersion, uint64(len(inv)))
	for file, u := range inv {
		b = manifest.AppendUints(b, manifest.Flags(file.large), file.id, uint64(u.end))
	}
	return binary.LittleEndian.AppendUint32(b, manifest.CRC(b))
}

func parseInventory(b []byte) (inventory, error) {
	end := len(b) - 4
	if end < len(inventoryMagic) || !strings.HasPrefix(string(b), inventoryMagic) || binary.LittleEndian.Uint32(b[end:]) != manifest.CRC(b[:end]) {
		return nil, manifest.ErrDamaged
	}
	d := manifest.NewDecoder(b[len(inventoryMagic):end])
	if version := d.Uint(); version > inventoryVersion {
		return nil, fmt.Errorf("it was %w (format %d, and this release reads up to %d); upgrade, or evict the version", manifest.ErrNewer, version, inventoryVersion)
	}
	inv := inventory{}
	for count := d.Uint(); count > 0 && d.Err() == nil; count-- {
		file := dataFile{large: d.Uint()&1 != 0, id: d.Uint()}
		inv[file] = use{end: d.Size()}
	}
	return inv, d.Err()
}

// saveInventory is only a saving of time, so a failure costs the next check a pass over the manifest.
func (g *Generation) saveInventory(inv inventory) {
	g.folder.Lock()
	defer g.folder.Unlock()
	if !g.dropped.Load() {
		_ = replaceFile(g.path(inventoryName), inv.encode())
	}
}

// CheckPresence reports whether every data file that local pieces need is on the disk and long
// enough. If not, the generation is Damaged. It costs a frozen generation a stat for each
// data file, and an open one also a pass over its index. It reads no data.
func (g *Generation) CheckPresence(ctx context.Context) (bool, error) {
	g.guard.writers.turn.Lock() // a freeze or a shed removes files that were needed a moment ago
	defer g.guard.writers.turn.Unlock()
	if g.Lost() {
		return false, ErrStale
	}
	check := g.checkOpen
	if g.Summary() != nil {
		check = g.checkFrozen
	}
	present, err := check(ctx)
	switch {
	case g.Evicted(): // perhaps meanwhile; nothing is local, so nothing is needed
		return true, nil
	case err == nil && !present:
		g.SetDamaged()
		g.Reopen()
	}
	return present, err
}

func (g *Generation) checkFrozen(ctx context.Context) (bool, error) {
	if g.Evicted() {
		return true, nil
	}
	stored, err := os.ReadFile(g.path(inventoryName))
	var inv inventory
	if err == nil {
		inv, err = parseInventory(stored)
	}
	if errors.Is(err, manifest.ErrNewer) {
		return false, fmt.Errorf("cannot use %s: %w", g.path(inventoryName), err)
	} else if err == nil {
		if present, err := g.hasAll(ctx, inv); present || err != nil {
			return present, err
		}
	}
	// Only the manifest can say that a file is missing: an inventory may be left from a freeze that did not finish.
	if inv, err = g.inventoryOfManifest(ctx); err != nil {
		return false, err
	}
	g.saveInventory(inv)
	return g.hasAll(ctx, inv)
}

func (g *Generation) inventoryOfManifest(ctx context.Context) (inventory, error) {
	f, err := os.Open(g.path(manifestName))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	inv := inventory{}
	_, err = manifest.Read(f, func(entry *manifest.Entry) error {
		n := nodeOf(entry)
		for i := range entry.Pieces {
			inv.add(&n, int64(i), &entry.Pieces[i])
		}
		return ctx.Err()
	})
	return inv, err
}

func (g *Generation) checkOpen(ctx context.Context) (bool, error) {
	inv := inventory{}
	err := g.eachBatchOfFiles(func(files []Node) error {
		for at := range files {
			n := &files[at]
			if n.Stale {
				continue
			}
			whole, err := g.Local(n)
			if err != nil {
				return err
			}
			// The holes of a file count once the kernel may read it unchecked.
			err = g.eachLocalPiece(n, func(i int64, p *manifest.Piece) {
				if whole || !p.Zero {
					inv.add(n, i, p)
				}
			})
			if err != nil {
				return err
			}
		}
		return ctx.Err()
	})
	if err != nil {
		return false, err
	}
	return g.hasAll(ctx, inv)
}

func (g *Generation) hasAll(ctx context.Context, inv inventory) (bool, error) {
	for file, u := range inv {
		info, err := os.Stat(g.path(file.name()))
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return false, nil
		case err != nil:
			return false, err
		case !info.Mode().IsRegular() || info.Size() < u.end:
			return false, nil
		case ctx.Err() != nil:
			return false, ctx.Err()
		}
	}
	return true, nil
}
