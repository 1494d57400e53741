package archive

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"math"

	"stagefs/internal/manifest"
)

const (
	// usualTail holds the end records and the longest comment.
	usualTail = end64Len + locator64Len + endLen + math.MaxUint16
	// longTail is searched if they are not there, and so bounds the bytes after a zip's end.
	longTail = fileChunk
	// maxEndRecords bounds the tries, each of which may cost a read.
	maxEndRecords = 16
)

var (
	errNoZipEnd  = invalid("the zip has no directory at its end, so it is truncated or one part of several; %s", copyAgain)
	errJoinedZip = invalid("the zip's directory is not where it should be, so the file is truncated or joined from several; %s", copyAgain)
)

// zipEnd is what the end of a zip says of its directory.
type zipEnd struct {
	start, size int64
	count       uint64
	// partStarts are where offsets count from: the start of each part, or for a whole zip the end of its prefix.
	partStarts []int64
	// wrapped marks a zip of over 4 GiB without zip64, as macOS writes them.
	// Its offsets are right only modulo 4 GiB.
	wrapped  bool
	trailing int64 // bytes after the end, unless they are zeros
}

func (e *zipEnd) startOf(part uint32) (start int64, known bool) {
	if len(e.partStarts) == 1 {
		return e.partStarts[0], true
	}
	if int64(part) >= int64(len(e.partStarts)) {
		return 0, false
	}
	return e.partStarts[part], true
}

// zipLayout finds the zip in a file that may have other bytes before and after it.
type zipLayout struct {
	r           io.ReaderAt
	size        int64
	partSizes   []int64
	startsAsZip bool
}

func (l zipLayout) findEnd() (zipEnd, error) {
	end, err := l.searchTail(usualTail)
	if errors.Is(err, ErrInvalid) && l.size > usualTail {
		end, err = l.searchTail(longTail)
	}
	if errors.Is(err, errNoZipEnd) && !l.startsAsZip {
		return end, errUnknownFormat
	}
	return end, err
}

// searchTail takes the last end record that makes sense, or else says what is wrong with the last of all.
func (l zipLayout) searchTail(length int64) (zipEnd, error) {
	tail := make([]byte, min(l.size, length))
	tailStart := l.size - int64(len(tail))
	if err := readAt(l.r, tail, tailStart); err != nil {
		return zipEnd{}, err
	}
	var refusal error
	at := len(tail)
	for range maxEndRecords {
		at = bytes.LastIndex(tail[:at], []byte(endMagic))
		if at < 0 {
			break
		}
		rest := tail[at:]
		if len(rest) < endLen || len(rest) < endLen+int(u16(rest[20:])) {
			continue
		}
		end, err := l.parseEnd(tail[:at], rest, tailStart+int64(at))
		if !errors.Is(err, ErrInvalid) {
			return end, err
		}
		refusal = cmp.Or(refusal, err)
	}
	return zipEnd{}, cmp.Or(refusal, errNoZipEnd)
}

// endRecord has the fields of the plain end record or of zip64's.
type endRecord struct {
	at                   uint64 // in the file; the directory ends here
	lastPart, firstPart  uint32 // of the zip, and of its directory
	count, length, start uint64
	zip64                bool
}

// parseEnd takes the bytes before and from an end record, which lies at offset.
func (l zipLayout) parseEnd(before, rest []byte, offset int64) (zipEnd, error) {
	record := endRecord{
		at: uint64(offset), lastPart: uint32(u16(rest[4:])), firstPart: uint32(u16(rest[6:])),
		count: uint64(u16(rest[10:])), length: uint64(u32(rest[12:])), start: uint64(u32(rest[16:])),
	}
	if locator := before[max(len(before)-locator64Len, 0):]; len(locator) == locator64Len && bytes.HasPrefix(locator, []byte(locator64Magic)) {
		var err error
		if record, err = l.readEnd64(locator, offset-locator64Len); err != nil {
			return zipEnd{}, err
		}
	}
	if record.length > record.at {
		return zipEnd{}, cmp.Or(l.checkParts(record), damagedDirectory())
	}
	end := zipEnd{start: int64(record.at - record.length), size: int64(record.length), count: record.count}
	after := rest[endLen+int(u16(rest[20:])):]
	if bytes.HasPrefix(after, []byte(localMagic)) {
		return end, errJoinedZip
	}
	if !manifest.AllZero(after) {
		end.trailing = int64(len(after))
	}
	if record.lastPart > 0 {
		return end, l.placeParts(&end, record)
	}
	return end, l.placeWhole(&end, record)
}

// readEnd64 looks just before the locator, where writers put the record, and then where
// the locator says. What that says is off by the length of a prefix or of earlier parts.
func (l zipLayout) readEnd64(locator []byte, locatorAt int64) (endRecord, error) {
	raw := make([]byte, end64Len)
	for _, at := range []int64{locatorAt - end64Len, int64(u64(locator[8:]))} {
		if at < 0 || at > l.size-end64Len {
			continue
		}
		if err := readAt(l.r, raw, at); err != nil {
			return endRecord{}, err
		}
		if bytes.HasPrefix(raw, []byte(end64Magic)) {
			return endRecord{
				at: uint64(at), lastPart: u32(raw[16:]), firstPart: u32(raw[20:]),
				count: u64(raw[32:]), length: u64(raw[40:]), start: u64(raw[48:]), zip64: true,
			}, nil
		}
	}
	return endRecord{}, damagedDirectory()
}

func (l zipLayout) checkParts(record endRecord) error {
	want, have := int64(record.lastPart)+1, int64(max(len(l.partSizes), 1))
	if want == 1 || want == have {
		return nil
	}
	return invalid("the zip is one part of several: it has %d, and %d were found; put all of .z01 to .z%02d beside it, and no others",
		want, have, want-1)
}

func (l zipLayout) placeParts(end *zipEnd, record endRecord) error {
	if err := l.checkParts(record); err != nil {
		return err
	}
	var start int64
	for _, size := range l.partSizes {
		end.partStarts = append(end.partStarts, start)
		start += size
	}
	if base, known := end.startOf(record.firstPart); !known || uint64(end.start-base) != record.start {
		return damagedDirectory()
	}
	return nil
}

// placeWhole explains why the directory lies further on than the zip says: by a prefix, by offsets that have wrapped, or both.
func (l zipLayout) placeWhole(end *zipEnd, record endRecord) error {
	if record.start > uint64(end.start) {
		return damagedDirectory()
	}
	gap := end.start - int64(record.start)
	prefix := gap
	if !record.zip64 {
		prefix = gap % wrap
	}
	end.partStarts, end.wrapped = []int64{prefix}, gap != prefix
	switch {
	case !l.startsAsZip && end.size == 0:
		return errNoZipEnd // any program that writes zips holds such a record
	case prefix == 0:
		return nil
	case l.startsAsZip:
		return errJoinedZip
	}
	return l.checkNotMember(prefix)
}

// checkNotMember keeps a truncated zip from passing for a smaller one that is stored inside it, at start.
func (l zipLayout) checkNotMember(start int64) error {
	const storedBlockHeader = 5 // which Deflate puts before what it cannot shrink
	before := make([]byte, min(start, localLen+2*math.MaxUint16+storedBlockHeader))
	if err := readAt(l.r, before, start-int64(len(before))); err != nil {
		return err
	}
	at := bytes.LastIndex(before, []byte(localMagic))
	if at < 0 || len(before)-at < localLen {
		return nil
	}
	header := before[at:]
	between := len(header) - localLen - int(u16(header[26:])) - int(u16(header[28:]))
	if between == 0 || between == storedBlockHeader {
		return errJoinedZip
	}
	return nil
}
