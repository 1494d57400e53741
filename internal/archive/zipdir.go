package archive

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"io"
	"math"
	"slices"

	"stagefs/internal/manifest"
)

// The directory is parsed here because archive/zip does not tell where a member
// lies without a read for each, and keeps several times as much memory per member.

const (
	localMagic     = "PK\x03\x04"
	centralMagic   = "PK\x01\x02"
	endMagic       = "PK\x05\x06"
	end64Magic     = "PK\x06\x06"
	locator64Magic = "PK\x06\x07"

	localLen, centralLen, endLen, end64Len, locator64Len = 30, 46, 22, 56, 20

	// maxDirectory bounds the memory for a directory, at some 15 million members.
	maxDirectory = 2 << 30
)

func u16(p []byte) uint16 { return binary.LittleEndian.Uint16(p) }
func u32(p []byte) uint32 { return binary.LittleEndian.Uint32(p) }
func u64(p []byte) uint64 { return binary.LittleEndian.Uint64(p) }

func damagedDirectory() error { return invalid("the zip's directory is damaged; %s", copyAgain) }

// zipEnd is what the end of a zip says of its directory.
type zipEnd struct {
	start, size int64
	count       uint64
	// wrapped marks a zip of over 4 GiB without zip64, as macOS writes them.
	// Its offsets are right only modulo 4 GiB.
	wrapped bool
}

func readZipEnd(r io.ReaderAt, size int64) (zipEnd, error) {
	tail := make([]byte, min(size, end64Len+locator64Len+endLen+math.MaxUint16))
	tailStart := size - int64(len(tail))
	if err := readAt(r, tail, tailStart); err != nil {
		return zipEnd{}, err
	}
	// Only padding may follow the record and its comment. Else a truncated zip
	// could pass for a smaller one that is stored inside it.
	at := len(tail)
	for {
		if at = bytes.LastIndex(tail[:at], []byte(endMagic)); at < 0 {
			return zipEnd{}, invalid("the zip has no directory at its end, so it is truncated or one part of several; %s", copyAgain)
		}
		if rest := tail[at:]; len(rest) >= endLen {
			if n := endLen + int(u16(rest[20:])); n <= len(rest) && manifest.AllZero(rest[n:]) {
				break
			}
		}
	}
	record, limit := tail[at:], uint64(tailStart)+uint64(at)
	disk, count, length, start := uint32(u16(record[4:])), uint64(u16(record[10:])), uint64(u32(record[12:])), uint64(u32(record[16:]))
	zip64 := at >= locator64Len && bytes.HasPrefix(tail[at-locator64Len:], []byte(locator64Magic))
	if zip64 {
		locator := tail[at-locator64Len:]
		if u32(locator[16:]) > 1 {
			return zipEnd{}, errSplitZip
		}
		if limit = u64(locator[8:]); size < end64Len || limit > uint64(size-end64Len) {
			return zipEnd{}, damagedDirectory()
		}
		record = make([]byte, end64Len)
		if err := readAt(r, record, int64(limit)); err != nil {
			return zipEnd{}, err
		}
		if !bytes.HasPrefix(record, []byte(end64Magic)) {
			return zipEnd{}, damagedDirectory()
		}
		disk, count, length, start = u32(record[16:]), u64(record[32:]), u64(record[40:]), u64(record[48:])
	}
	if disk != 0 {
		return zipEnd{}, errSplitZip
	}
	if length > limit || start > limit-length {
		return zipEnd{}, damagedDirectory()
	}
	gap := limit - length - start
	if gap != 0 && (zip64 || gap%(1<<32) != 0) {
		return zipEnd{}, invalid("the zip's directory is not where it should be, so the file is truncated or joined from several; %s", copyAgain)
	}
	return zipEnd{start: int64(limit - length), size: int64(length), count: count, wrapped: gap != 0}, nil
}

var errSplitZip = invalid("the zip is one part of several; join them with `zip -s 0 PARTS.zip --out WHOLE.zip`")

// zipDirectory is the central directory as it is stored, and its records in the order of their members.
type zipDirectory struct {
	raw   []byte
	index []zipSlot
}

type zipSlot struct {
	offset int64 // of the member in the file
	record int   // in raw
}

// readZipDirectory refuses what it can before any member is read.
func (w *walker) readZipDirectory(r io.ReaderAt, end zipEnd) (*zipDirectory, error) {
	if end.size > maxDirectory {
		return nil, invalid("the zip's directory is over %d GiB, the limit; repack it as a tar", maxDirectory>>30)
	}
	d := &zipDirectory{raw: make([]byte, end.size)}
	for at := int64(0); at < end.size; at += fileChunk {
		if err := readAt(r, d.raw[at:min(at+fileChunk, end.size)], end.start+at); err != nil {
			return nil, err
		}
	}
	d.index = make([]zipSlot, 0, min(end.count, uint64(end.size/centralLen)))
	var previous int64
	for at := 0; at < len(d.raw); {
		e, ok := parseZipEntry(d.raw[at:])
		if !ok {
			return nil, damagedDirectory()
		}
		if err := e.supported(); err != nil {
			return nil, err
		}
		if end.wrapped {
			e.offset = previous + int64(uint32(e.offset-previous))
			previous = e.offset
		}
		d.index = append(d.index, zipSlot{e.offset, at})
		if w.MaxMembers > 0 && int64(len(d.index)) > w.MaxMembers {
			return nil, w.tooMany()
		}
		at += e.recordLen
	}
	// Writers without zip64 let the count wrap, or stop at its maximum.
	if uint16(len(d.index)) != uint16(end.count) && (end.count != math.MaxUint16 || len(d.index) < math.MaxUint16) {
		return nil, damagedDirectory()
	}
	slices.SortFunc(d.index, func(a, b zipSlot) int { return cmp.Compare(a.offset, b.offset) })
	return d, nil
}
