package archive

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	expansionFloor = 1 << 30
	maxComponent   = 255
	maxTarget      = unix.PathMax - 1
	maxWarnings    = 20
)

// walker is what the formats share: limits, numbering and nested tars.
type walker struct {
	Options
	visit    func(*Member, io.Reader) error
	maxBytes int64

	memory      *claim
	stopWaiting context.CancelFunc // for memory

	members  int64
	bytes    int64 // of content, holes included
	nested   int64 // bytes of inner tars, packed and unpacked
	warnings int
	expanded map[string]string // path of an inner tar to its directory
}

// place says where a tar lies.
type place struct {
	base int64  // of its first byte in the archive file, or -1
	dir  string // that an inner tar unpacks into; "" for the outer one
}

func newWalker(ctx context.Context, size int64, opt Options, visit func(*Member, io.Reader) error) *walker {
	w := &walker{Options: opt, visit: visit, maxBytes: math.MaxInt64, expanded: map[string]string{}}
	w.memory = &claim{budget: opt.Budget}
	w.memory.ctx, w.stopWaiting = context.WithCancel(ctx)
	if opt.MaxExpansion > 0 && opt.MaxExpansion < math.MaxInt64/size {
		w.maxBytes = max(expansionFloor, size*opt.MaxExpansion)
	}
	return w
}

func (w *walker) warn(format string, args ...any) {
	w.warnings++
	switch {
	case w.Warn == nil:
	case w.warnings <= maxWarnings:
		w.Warn(fmt.Sprintf(format, args...))
	case w.warnings == maxWarnings+1:
		w.Warn("further warnings about this archive are left out")
	}
}

func (w *walker) warnOfTrailing(bytes int64) {
	if bytes > 0 {
		w.warn("%d bytes after the archive's end are no part of it, and are ignored", bytes)
	}
}

// limitStream bounds a decompressed stream, whose headers and padding no
// member's size accounts for. It may be called from any goroutine.
func (w *walker) limitStream(total int64) error {
	if total > w.maxBytes {
		return w.tooLarge()
	}
	return nil
}

func (w *walker) tooLarge() error {
	return invalid("it expands to more than %d bytes, the limit for its size (%d times); unpack it, or raise max_expansion for its source",
		w.maxBytes, w.MaxExpansion)
}

func (w *walker) tooMany() error {
	return invalid("it has more than %d members, the limit; repack it as several archives", w.MaxMembers)
}

// member takes a member whose paths are clean, and complete but for in.dir.
func (w *walker) member(m *Member, content io.Reader, in place) error {
	kind := m.Mode & unix.S_IFMT
	if m.Path == "" && kind != unix.S_IFDIR {
		return invalid("member %d has no name, yet is not a directory; %s", w.members+1, copyAgain)
	}
	if kind == unix.S_IFLNK && (m.Target == "" || len(m.Target) > maxTarget || strings.Contains(m.Target, "\x00")) {
		return badTarget(m.Path)
	}
	if in.dir != "" {
		m.Path = path.Join(in.dir, m.Path)
		if m.LinkTo != "" {
			m.LinkTo = in.dir + "/" + m.LinkTo
		}
	} else if w.ExpandNested && kind == unix.S_IFREG {
		return w.maybeNested(m, content)
	}
	return w.emit(m, content)
}

func badTarget(name string) error {
	return invalid("symbolic link %q has a target that is empty, holds a NUL or is over %d bytes; repack without it", name, maxTarget)
}

func (w *walker) emit(m *Member, content io.Reader) error {
	w.members++
	if w.MaxMembers > 0 && w.members > w.MaxMembers {
		return w.tooMany()
	}
	if m.Size > w.maxBytes-w.bytes {
		return w.tooLarge()
	}
	w.bytes += m.Size
	m.Ordinal = w.members
	if m.Size == 0 {
		content = empty{}
	}
	name := m.Path
	if err := w.visit(m, content); err != nil {
		return fmt.Errorf("member %q: %w", name, err)
	}
	return nil
}

type empty struct{}

func (empty) Read([]byte) (int, error) { return 0, io.EOF }

// nestedDir returns the directory for a member that is named like a tar.
func (w *walker) nestedDir(name string) (dir string, named bool) {
	dir, extension, named := cutExtension(name)
	if !named || extension == ".zip" || extension == ".7z" || slices.Contains(refusedExtensions, extension) {
		return "", false
	}
	usual := slices.Contains(usualExtensions, name[len(dir):])
	return dir, usual || !w.UsualNestedOnly
}

// maybeNested expands a regular member of the outer archive if it is a tar.
func (w *walker) maybeNested(m *Member, content io.Reader) error {
	dir, named := w.nestedDir(m.Path)
	if to, ok := w.expanded[m.LinkTo]; ok {
		// A directory can have no second name, except through a symbolic link.
		if named {
			m.Path = dir
		}
		if m.Path == to {
			return nil
		}
		target, err := filepath.Rel(path.Dir("/"+m.Path), "/"+to)
		if err != nil {
			return err
		}
		m.Mode, m.Target, m.LinkTo = unix.S_IFLNK|0o777, target, ""
		return w.emit(m, nil)
	}
	if !named || m.LinkTo != "" {
		return w.emit(m, content)
	}
	head := make([]byte, min(m.Size, blockSize))
	if _, err := io.ReadFull(content, head); err != nil {
		return err
	}
	content = &input{r: content, unread: head}
	kind := detect(head)
	isUsual := kind == plainTar || kind == gzipTar || kind == zstdTar
	isOther := kind == xzTar || kind == bzip2Tar
	if expands := isUsual || isOther && !w.UsualNestedOnly; !expands {
		if !strings.HasPrefix(path.Base(m.Path), "._") { // macOS keeps a file's attributes under such a name
			w.warn("member %q is not a tar, so it stays a file", m.Path)
		}
		delete(w.expanded, m.Path)
		return w.emit(m, content)
	}
	if m.Size > w.maxBytes-w.nested {
		return w.tooLarge()
	}
	w.nested += m.Size
	w.expanded[m.Path] = dir
	readable := m.Mode & 0o444
	root := &Member{Path: dir, Mode: unix.S_IFDIR | m.Mode&0o777 | readable>>2, UID: m.UID, GID: m.GID, Mtime: m.Mtime, Offset: -1}
	if err := w.emit(root, nil); err != nil {
		return err
	}
	err := w.walkNested(kind, head, content, place{base: m.Offset, dir: dir})
	if errors.Is(err, ErrInvalid) {
		return fmt.Errorf("in %q: %w", m.Path, err)
	}
	return err
}

func (w *walker) walkNested(kind format, head []byte, content io.Reader, in place) error {
	if kind == plainTar {
		return w.walkTar(content, in)
	}
	unpacked, err := w.newUnpacker(kind, head, 0, func(total int64) error { return w.limitStream(w.nested + total) })
	if err != nil {
		return err
	}
	unpacked.start(content)
	defer unpacked.close()
	err = w.walkTar(unpacked, place{base: -1, dir: in.dir})
	w.nested += unpacked.total
	w.warnOfTrailing(unpacked.trailing)
	return err
}

// cleanPath makes a member's name relative, as tar and unzip do.
func cleanPath(name string) (string, error) {
	clean := path.Clean(strings.Trim(name, "/"))
	switch {
	case strings.Contains(name, "\x00"):
		return "", invalid("member %q has a NUL in its name; repack it under another", name)
	case clean == ".":
		return "", nil
	case clean == ".." || strings.HasPrefix(clean, "../"):
		return "", invalid("member %q lies outside the archive; repack it without \"..\" in its name", name)
	case len(clean) > maxComponent:
		for part := range strings.SplitSeq(clean, "/") {
			if len(part) > maxComponent {
				return "", invalid("member %.1024q has a part of over %d bytes in its name; repack it under a shorter one", name, maxComponent)
			}
		}
	}
	return clean, nil
}
