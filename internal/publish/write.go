package publish

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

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

// writer makes a publication in a directory that only its user can enter.
type writer struct {
	ctx      context.Context
	who      source.Identity
	source   *source.Source
	gen      *cache.Generation
	dir      string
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
		ctx: ctx, who: who, source: tree.Source, gen: gen, linked: map[uint64][]manifest.Piece{},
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
	filled := w.fill(data)
	err = who.Do(func() (err error) {
		if err := errors.Join(w.source.CheckOutside(w.dir), w.source.CheckOutside(dir)); err != nil {
			return writeError(err)
		}
		defer os.RemoveAll(w.dir)
		if err = filled; err == nil {
			r.Mode, err = w.open()
		}
		if err == nil {
			err = replaceDir(w.dir, dir)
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

func (w *writer) begin(tree *source.Tree, path, dir string) error {
	above, err := tree.Above(path)
	for i := range above {
		w.audience.narrow(&above[i], unix.X_OK)
	}
	if err == nil {
		err = w.source.CheckOutside(dir) // a link may have appeared while the version was staged
	}
	if err == nil {
		err = makeParents(filepath.Dir(dir))
	}
	if err == nil {
		w.dir, err = os.MkdirTemp(filepath.Dir(dir), ".publishing-")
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

// makeParents makes directories that all can search, whatever the daemon's umask, and that list no names.
// Whoever may publish in the directory above may do so in them.
func makeParents(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeParents(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o711); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	var above unix.Stat_t
	if err := unix.Stat(filepath.Dir(dir), &above); err != nil {
		return err
	}
	mode := 0o711 | above.Mode&(unix.S_ISVTX|unix.S_ISGID|0o022)
	if mode&0o022 == 0o020 && os.Lchown(dir, -1, int(above.Gid)) != nil {
		_, noACL := unix.Getxattr(dir, "system.posix_acl_access", nil)
		if noACL != nil {
			mode &^= 0o020 // which would admit another group
		}
	}
	return os.NewSyscallError("chmod "+dir, unix.Chmod(dir, mode))
}

// create opens a file as the publisher. Writes through it keep that identity.
func (w *writer) create(name string) (f *os.File, err error) {
	err = w.who.Do(func() error {
		if err := w.source.CheckOutside(w.dir); err != nil {
			return err
		}
		f, err = os.OpenFile(filepath.Join(w.dir, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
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
		if *p = (manifest.Piece{Sum: p.Sum, CRCs: p.CRCs, Zero: p.Zero}); !data || p.Zero {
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

// open lets the audience read the finished publication, and returns the mode of its files.
func (w *writer) open() (fs.FileMode, error) {
	entries, err := os.ReadDir(w.dir)
	if err != nil {
		return 0, err
	}
	paths := []string{w.dir}
	for _, e := range entries {
		paths = append(paths, filepath.Join(w.dir, e.Name()))
	}
	mode := fs.FileMode(0o600)
	if w.audience.everyone {
		mode = 0o644
	} else if w.audience.group && !slices.ContainsFunc(paths, func(path string) bool {
		// An ACL inherited from the published directory would let others in through the group's bits.
		_ = unix.Removexattr(path, "system.posix_acl_access")
		return os.Lchown(path, -1, w.audience.gid) != nil
	}) {
		mode = 0o640
	}
	for _, path := range paths[1:] {
		if err := os.Chmod(path, mode); err != nil {
			return 0, err
		}
	}
	return mode, os.Chmod(w.dir, mode|mode&0o444>>2)
}

// replaceDir moves draft to dir. Whatever was published there ends up at draft, or is removed.
func replaceDir(draft, dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return os.Rename(draft, dir)
	} else if err != nil {
		return err
	}
	for _, e := range entries {
		if name := e.Name(); name != headName && name != manifestName && !strings.HasPrefix(name, "pack-") {
			return fault.Usage.Errorf("%s holds %s and so is no publication; choose another directory", text.Printable(dir), text.Printable(name))
		}
	}
	if unix.Renameat2(unix.AT_FDCWD, draft, unix.AT_FDCWD, dir, unix.RENAME_EXCHANGE) == nil {
		return nil
	}
	// NFS cannot exchange. A node that looks in between finds none, and walks the tree.
	old := draft + ".old"
	if err := os.Rename(dir, old); err != nil {
		return err
	}
	if err := os.Rename(draft, dir); err != nil {
		return errors.Join(err, os.Rename(old, dir))
	}
	return os.RemoveAll(old)
}
