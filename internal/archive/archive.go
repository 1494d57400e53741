// Package archive reads a tar, gzip- or zstd-compressed tar, or zip file as a
// stream of members, in a few large sequential reads.
//
// Every path that it yields is clean and stays inside the archive. It builds no
// tree: repeated names, missing or late parents, members below a symbolic link
// and hard links to absent members are for the caller to resolve.
//
// Not promised: that content is right before Walk has returned nil, since
// checksums follow the data; or that a plain tar's content is right at all,
// since it has none. Extended attributes and ACLs are dropped.
package archive

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"stagefs/internal/manifest"
)

// ErrInvalid is wrapped by every error that is the archive's own fault, and by
// none that comes from reading the file or from the visitor.
var ErrInvalid = errors.New("invalid archive")

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

const copyAgain = "copy or create the archive again"

// Member is one entry of an archive.
type Member struct {
	Path     string // clean and relative; "" for the root
	Mode     uint32 // S_IFMT and permission bits
	UID, GID uint32
	Mtime    time.Time
	Size     int64  // of a regular file's content; 0 for all else, hard links included
	Target   string // of a symbolic link
	LinkTo   string // for a hard link, the Path of an earlier member
	Rdev     uint64
	Ordinal  int64 // position in the stream, from 1; the same in every Walk with the same ExpandNested
	Offset   int64 // where the content lies verbatim in the archive file, or -1
}

// Options are the choices and limits of a Walk. A limit of 0 is no limit.
type Options struct {
	// ExpandNested turns a member that is a tar into a directory named by its
	// stem. Tars inside that one stay files.
	ExpandNested bool
	// MaxExpansion bounds the unpacked size, as a multiple of the archive's.
	// The first GiB is always allowed.
	MaxExpansion int64
	MaxMembers   int64
	// Warn is told of members that were not taken at their word. It may be nil.
	Warn func(string)
}

// Extensions lists the endings of archives' names, in order of preference.
func Extensions() []string {
	return []string{".tar", ".tar.zst", ".tzst", ".tar.gz", ".tgz", ".zip"}
}

// Split returns a file's name without its archive extension, and whether it has
// one. What remains must itself be usable as a name.
func Split(name string) (stem string, ok bool) {
	for _, extension := range Extensions() {
		if stem, ok := strings.CutSuffix(name, extension); ok {
			base := stem[strings.LastIndexByte(stem, '/')+1:]
			if base != "" && base != "." && base != ".." {
				return stem, true
			}
		}
	}
	return "", false
}

// Walk calls visit for each member of the archive in r, in the archive's order.
// The format is told from the content.
//
// The visitor may keep m, but not content, which yields m.Size bytes and need
// not be read. No call of r.ReadAt outlasts Walk.
func Walk(r io.ReaderAt, size int64, opt Options, visit func(m *Member, content io.Reader) error) error {
	if size <= 0 {
		return invalid("the file is empty; %s", copyAgain)
	}
	head := make([]byte, min(size, blockSize))
	if err := readAt(r, head, 0); err != nil {
		return err
	}
	w := newWalker(size, opt, visit)
	kind := detect(head)
	switch kind {
	case unknown:
		// The last part of a split zip, which is the one named .zip, starts with anything.
		if _, err := readZipEnd(r, size); errors.Is(err, errSplitZip) || err != nil && !errors.Is(err, ErrInvalid) {
			return err
		}
		return unknownFormat(head)
	case zipFile:
		return w.walkZip(r, size)
	}
	file := readAhead(&section{r, 0, size}, size, fileChunk)
	defer file.close()
	if kind == plainTar {
		return w.walkTar(file, place{base: 0})
	}
	unpacked, err := decompress(kind, file, w.limitStream)
	if err != nil {
		return err
	}
	defer unpacked.close()
	ahead := readAhead(unpacked, unpackedChunk, unpackedChunk)
	defer ahead.close()
	return w.walkTar(ahead, place{base: -1})
}

type format int

const (
	unknown format = iota
	plainTar
	gzipTar
	zstdTar
	zipFile
)

// detect tells the format from the first block. A tar starts with a name, which
// may look like any magic number, so it is tried first.
func detect(head []byte) format {
	starts := func(magic string) bool { return bytes.HasPrefix(head, []byte(magic)) }
	switch {
	case len(head) == blockSize && (isTarHeader(head) || manifest.AllZero(head)):
		return plainTar
	case starts("\x1f\x8b"):
		return gzipTar
	case starts("\x28\xb5\x2f\xfd"), len(head) >= 4 && head[0]&0xf0 == 0x50 && string(head[1:4]) == "\x2a\x4d\x18":
		return zstdTar // the second is a skippable frame, with which pzstd starts
	case starts(localMagic), starts(endMagic), starts(end64Magic), starts("PK\x07\x08"), starts("PK00"):
		return zipFile
	}
	return unknown
}

func unknownFormat(head []byte) error {
	for _, other := range []struct{ magic, what string }{
		{"BZh", "compressed with bzip2"}, {"\xfd7zXZ", "compressed with xz"}, {"\x04\x22\x4d\x18", "compressed with lz4"},
		{"7z\xbc\xaf", "a 7-Zip archive"}, {"Rar!", "a RAR archive"},
		{"Salted__", "encrypted with OpenSSL"}, {"age-encryption", "encrypted with age"},
	} {
		if bytes.HasPrefix(head, []byte(other.magic)) {
			return invalid("the file is %s; repack it as .tar, .tar.zst, .tar.gz or .zip", other.what)
		}
	}
	return invalid("the file is not a tar, gzip, zstd or zip file, or its start is damaged or truncated; %s", copyAgain)
}
