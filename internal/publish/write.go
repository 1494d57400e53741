package publish

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const packSize = 4 << 30

// Result describes what Write made.
type Result struct {
	Packs int
	Mode  fs.FileMode
	// Distrust, if set, is why nodes will ignore the publication.
	Distrust error
	// Writable, if set, is a path of the source that can still be written.
	Writable string
}

// audience is the widest class of users who may read every part of a version.
type audience struct {
	everyone bool
	group    bool
	gid      int // -1 until some part needs a group
}

func (u *audience) narrow(a *manifest.Attr, need uint32) {
	plain := a.ACL == "" && a.Class == 0
	members, others := plain && a.Mode>>3&need == need, plain && a.Mode&need == need
	if members && others {
		return
	}
	u.everyone = false
	u.group = u.group && members && (u.gid < 0 || u.gid == int(a.GID))
	u.gid = int(a.GID)
}

// writer fills a draft.
type writer struct {
	ctx      context.Context
	who      source.Identity
	gen      *cache.Generation
	draft    *draft
	audience audience
	writable writable
	head     Head

	pack    *os.File
	buffer  *bufio.Writer
	written int64
	linked  map[uint64][]manifest.Piece // of files with several names
	piece   []byte
}

// Write publishes a ready generation in dir, replacing what is there at once.
// It touches the NAS only as who, who must be able to read all of the version.
// path is the way to the version, whose directories count for who may read it.
func Write(ctx context.Context, who source.Identity, gen *cache.Generation, tree *source.Tree, path, dir string, data bool) (r Result, err error) {
	w := &writer{
		ctx: ctx, who: who, gen: gen, linked: map[uint64][]manifest.Piece{},
		audience: audience{everyone: tree.Source.Shared(), group: tree.Source.Shared(), gid: -1},
		head:     Head{Format: Format, Source: text.Raw(tree.Real), Access: access(tree.Source)},
	}
	root, err := gen.Node(cache.Root)
	if err != nil {
		return r, err
	}
	if err := who.Do(func() error { return w.begin(tree, path, dir) }); err != nil {
		return r, writeError(err)
	}
	defer w.draft.close()
	filled := w.fill(data)
	err = who.Do(func() (err error) {
		defer w.draft.remove()
		if err = filled; err == nil {
			r.Mode, err = w.draft.admit(w.audience)
		}
		if err == nil {
			err = w.draft.install()
		}
		if err != nil {
			return writeError(err)
		}
		r.Packs, r.Writable = w.head.Packs, w.writable.first(tree.Source, tree.Real)
		_, r.Distrust = Find(dir, tree, root.Attr)
		return nil
	})
	return r, err
}

// CheckPlace returns the error that Write would meet in dir whatever it publishes. It makes the directories above that.
func CheckPlace(who source.Identity, src *source.Source, dir string) error {
	err := who.Do(func() error {
		d, err := newDraft(src, dir)
		if err != nil {
			return err
		}
		defer d.close()
		defer d.remove()
		if err := cmp.Or(d.checkReplaceable(), d.checkSticky()); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
	if err != nil {
		return writeError(err)
	}
	return nil
}

func (w *writer) begin(tree *source.Tree, path, dir string) error {
	above, err := tree.Above(path)
	for i := range above {
		w.audience.narrow(&above[i], unix.X_OK)
	}
	if err == nil {
		w.draft, err = newDraft(tree.Source, dir)
	}
	return err
}

func writeError(err error) error {
	switch {
	case errors.Is(err, fs.ErrPermission) || errors.Is(err, unix.EROFS):
		return fault.Permission.Errorf("cannot publish: %w; choose a directory that you can write", err)
	case errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT):
		return fault.NoSpace.Errorf("cannot publish: %w", err)
	}
	return fmt.Errorf("cannot publish: %w", err)
}

// create opens a file as the publisher. Writes through it keep that identity.
func (w *writer) create(name string) (f *os.File, err error) {
	err = w.who.Do(func() error {
		f, err = w.draft.create(name)
		return err
	})
	return f, err
}

func (w *writer) fill(data bool) error {
	f, err := w.create(manifestName)
	if err != nil {
		return err
	}
	defer f.Close()
	defer func() { _ = w.pack.Close() }()
	out, probes := manifest.NewWriter(f), sampler{}
	err = w.gen.Walk(func(path string, dir uint64, e *cache.Entry) error {
		entry, err := w.gen.Describe(dir, e)
		if err = errors.Join(err, w.ctx.Err()); err != nil {
			return err
		}
		if entry.IsDir() {
			w.audience.narrow(&entry.Attr, unix.R_OK|unix.X_OK)
		} else if entry.IsFile() {
			w.audience.narrow(&entry.Attr, unix.R_OK)
		}
		probes.offer(path, entry)
		w.writable.offer(path, &entry.Attr)
		return errors.Join(w.place(&e.Node, entry, data), out.Add(path, entry))
	})
	if err != nil {
		return err
	}
	sum, err := out.Finish()
	if err = errors.Join(err, f.Sync(), w.closePack()); err != nil {
		return err
	}
	w.head.Digest, w.head.Fingerprint, w.head.Probes = sum.Digest(), sum.Fingerprint(), probes.chosen()
	head, err := w.create(headName)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(head).Encode(&w.head), head.Sync(), head.Close())
}

// place rewrites an entry's pieces from their places in the cache to those in the packs.
func (w *writer) place(n *cache.Node, entry *manifest.Entry, data bool) error {
	if pieces, ok := w.linked[n.Serial]; ok {
		entry.Pieces = pieces
		return nil
	}
	for i := range entry.Pieces {
		p := &entry.Pieces[i]
		*p = (manifest.Piece{Sum: p.Sum, CRCs: p.CRCs, Zero: p.Zero})
		if !data || p.Zero {
			continue
		}
		if w.pack == nil || w.written >= packSize {
			if err := w.nextPack(); err != nil {
				return err
			}
		}
		piece := w.piece[:manifest.PieceLen(n.Size, int64(i))]
		if err := w.gen.ReadPiece(n, int64(i), piece, 0); err != nil {
			return err
		}
		if _, err := w.buffer.Write(piece); err != nil {
			return err
		}
		p.Pack, p.PackOffset = uint32(w.head.Packs), w.written
		w.written += int64(len(piece))
	}
	// A name that is not remembered is packed again, which costs only space.
	if n.Nlink > 1 && n.IsFile() && len(w.linked) < 1<<18 {
		w.linked[n.Serial] = entry.Pieces
	}
	return nil
}

func (w *writer) nextPack() (err error) {
	if err := w.closePack(); err != nil {
		return err
	}
	w.head.Packs++
	w.pack, err = w.create(packName(uint32(w.head.Packs)))
	w.buffer, w.written, w.piece = bufio.NewWriterSize(w.pack, 8<<20), 0, make([]byte, manifest.PieceSize)
	return err
}

func (w *writer) closePack() error {
	if w.pack == nil {
		return nil
	}
	return errors.Join(w.buffer.Flush(), w.pack.Sync(), w.pack.Close())
}
