package archive

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"golang.org/x/sys/unix"
)

// zipStream reads the members of a zip in the order in which they lie. As a
// Reader it yields the checked content of the current one.
type zipStream struct {
	in  input
	end int64 // of the members, where the directory starts

	// These are reused from member to member.
	packed   io.LimitedReader
	buffered *bufio.Reader
	decoders zipDecoders
	names    *zipNames
	scratch  []byte

	entry   zipEntry
	content io.Reader
	left    int64
	crc     uint32
	overran bool  // the content may go on beyond its recorded size
	err     error // io.EOF once the content has passed its checks
}

// walkZip reads a zip, or refuses the file as of no known format unless it starts like one.
func (w *walker) walkZip(r io.ReaderAt, size int64, startsAsZip bool) error {
	names, err := newZipNames(w.ZipEncoding, w.warn)
	if err != nil {
		return err
	}
	end, err := zipLayout{r: r, size: size, partSizes: w.PartSizes, startsAsZip: startsAsZip}.findEnd()
	if err != nil {
		return err
	}
	directory, err := w.readZipDirectory(r, end)
	if err != nil {
		return err
	}
	file := readAhead(&section{r, 0, end.start}, end.start, fileChunk)
	defer file.close()
	z := w.newZipStream(file, 0, end.start, names)
	for _, slot := range directory.index {
		z.entry = directory.entry(slot)
		err := w.zipMember(z, slot.offset)
		if z.overran && (err == nil || errors.Is(err, ErrInvalid)) { // a nested tar has seemed truncated
			err = w.repeatInFull(r, z, slot.offset)
		}
		if err != nil {
			return err
		}
	}
	w.warnOfTrailing(end.trailing)
	return nil
}

// newZipStream takes a reader of the file from start to end.
func (w *walker) newZipStream(file io.Reader, start, end int64, names *zipNames) *zipStream {
	return &zipStream{
		in: input{r: file, pos: start}, end: end, names: names, decoders: zipDecoders{window: window{memory: w.memory}},
		buffered: bufio.NewReaderSize(nil, 64<<10), scratch: make([]byte, 64<<10),
	}
}

func (w *walker) zipMember(z *zipStream, offset int64) error {
	if err := z.open(offset); err != nil {
		return err
	}
	m, err := z.member()
	if err != nil {
		return err
	}
	if err := w.member(m, z, place{}); err != nil {
		return err
	}
	// What the visitor left is checked too, or the verdict would depend on it.
	for z.err == nil {
		_, _ = z.Read(z.scratch)
	}
	if !isEnd(z.err) {
		return z.err
	}
	return nil
}

func (z *zipStream) blame(err error) error {
	return z.in.blame(err, fmt.Sprintf("member %q", z.entry.path()))
}

func (z *zipStream) skip(n int64) error {
	for n > 0 {
		got, err := z.in.Read(z.scratch[:min(n, int64(len(z.scratch)))])
		if err != nil {
			return err
		}
		n -= int64(got)
	}
	return nil
}

// open moves to the content of z.entry, whose local header is at offset.
func (z *zipStream) open(offset int64) error {
	z.overran = false
	if offset < z.in.pos+z.packed.N {
		return z.blame(errors.New("it overlaps another member"))
	}
	if err := z.skip(offset - z.in.pos); err != nil {
		return z.blame(err)
	}
	header := z.scratch[:localLen]
	if _, err := io.ReadFull(&z.in, header); err != nil {
		return z.blame(err)
	}
	if !bytes.HasPrefix(header, []byte(localMagic)) {
		return z.blame(errors.New("its header is missing"))
	}
	// The directory has no checksum, so the second copy of the name is its only check.
	nameLen, extrasLen := int(u16(header[26:])), int64(u16(header[28:]))
	name := z.scratch[:nameLen]
	if _, err := io.ReadFull(&z.in, name); err != nil {
		return z.blame(err)
	}
	if !sameName(name, z.entry.name) {
		return z.blame(fmt.Errorf("its header names it %q", name))
	}
	if err := z.skip(extrasLen); err != nil {
		return z.blame(err)
	}
	if z.entry.packed > z.end-z.in.pos || z.entry.method == methodStore && z.entry.packed != z.entry.size {
		return z.blame(errors.New("its size is wrong"))
	}
	z.packed = io.LimitedReader{R: &z.in, N: z.entry.packed}
	z.content, z.left, z.crc, z.err = &z.packed, z.entry.size, 0, nil
	if z.entry.method == methodStore || z.entry.packed == 0 {
		return nil
	}
	z.buffered.Reset(&z.packed)
	var err error
	if z.content, err = z.decoders.open(&z.entry, z.buffered); err != nil {
		return z.blame(err)
	}
	return nil
}

// sameName allows for writers that encode the two copies of a name differently.
func sameName(a, b []byte) bool {
	for i := range min(len(a), len(b)) {
		if a[i] != b[i] && (a[i] != '/' && a[i] != '\\' || b[i] != '/' && b[i] != '\\') {
			return a[i] >= 0x80 || b[i] >= 0x80
		}
	}
	return len(a) == len(b)
}

func (z *zipStream) member() (*Member, error) {
	e := &z.entry
	name, err := z.names.path(e)
	if err != nil {
		return nil, err
	}
	clean, err := cleanPath(name)
	if err != nil {
		return nil, err
	}
	m := &Member{Path: clean, Mode: e.mode(name), Mtime: e.mtime(), Offset: -1}
	m.UID, m.GID = e.owner()
	switch m.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		if e.size != 0 {
			return nil, z.blame(errors.New("it is a directory, yet has content"))
		}
	case unix.S_IFLNK:
		if e.size > maxTarget {
			return nil, badTarget(name)
		}
		target, err := io.ReadAll(z)
		if err != nil {
			return nil, err
		}
		if m.Target, err = z.names.target(e, target); err != nil {
			return nil, err
		}
	default:
		m.Size = e.size
		if e.method == methodStore {
			m.Offset = z.in.pos
		}
	}
	return m, nil
}

// Read withholds the last bytes of a member that fails its checks, because
// io.ReadFull and io.CopyN drop an error that comes with all they asked for.
func (z *zipStream) Read(p []byte) (n int, err error) {
	if z.err != nil {
		return 0, z.err
	}
	if z.left > 0 {
		n, err = z.content.Read(p[:min(int64(len(p)), z.left)])
		z.left -= int64(n)
		z.crc = crc32.Update(z.crc, crc32.IEEETable, p[:n])
	}
	if z.left == 0 && (err == nil || isEnd(err)) {
		z.overran = z.crc != z.entry.crc && z.entry.mayHaveWrapped()
		if z.crc == z.entry.crc || z.overran {
			z.err = io.EOF
			return n, io.EOF
		}
		err = errors.New("its checksum is wrong")
	}
	if err != nil {
		z.err = z.blame(err)
		return 0, z.err
	}
	return n, nil
}
