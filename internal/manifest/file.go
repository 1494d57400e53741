package manifest

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// Version is the format of the manifests that this release writes, and the newest that it reads.
const Version = 1

const (
	magic       = "stagefs manifest"
	headSize    = len(magic) + 4
	frameTarget = 256 << 10
	frameLimit  = 1 << 20
	tailSize    = 6*8 + 2*32 + 4
)

// ErrNewer is wrapped by the error about a manifest from a later release.
var ErrNewer = errors.New("written by a newer stagefs")

// Writer writes a manifest: a head, checksummed frames of records, an empty frame and the summary.
type Writer struct {
	w      io.Writer
	frame  []byte // starts with room for the frame's length and checksum
	summer *Summer
	err    error
}

// NewWriter starts a manifest on w.
func NewWriter(w io.Writer) *Writer {
	_, err := w.Write(binary.LittleEndian.AppendUint32([]byte(magic), Version))
	return &Writer{w: w, frame: make([]byte, 8, frameTarget+8<<10), summer: NewSummer(), err: err}
}

func (w *Writer) flush() {
	binary.LittleEndian.PutUint32(w.frame, uint32(len(w.frame)-8))
	binary.LittleEndian.PutUint32(w.frame[4:], CRC(w.frame[8:]))
	if w.err == nil {
		_, w.err = w.w.Write(w.frame)
	}
	w.frame = w.frame[:8]
}

// Add appends the entry at path. A regular file needs all its pieces.
func (w *Writer) Add(path string, e *Entry) error {
	w.summer.Add(path, e)
	w.frame = e.Append(AppendString(AppendUints(w.frame, e.Dir, e.Serial, e.Node), e.Name))
	for i := 0; ; i++ {
		if len(w.frame) >= frameTarget || e.Dir == 0 && i == 0 { // the root has a frame to itself, for ReadRoot
			w.flush()
		}
		if i == len(e.Pieces) {
			return w.err
		}
		w.frame = e.Pieces[i].Append(w.frame)
	}
}

// Finish ends the manifest and returns its summary.
func (w *Writer) Finish() (Summary, error) {
	if len(w.frame) > 8 {
		w.flush()
	}
	w.flush()
	sum := w.summer.Summary()
	tail, err := binary.Append(nil, binary.LittleEndian, &sum)
	if err = errors.Join(w.err, err); err == nil {
		_, err = w.w.Write(binary.LittleEndian.AppendUint32(tail, CRC(tail)))
	}
	return sum, err
}

func readFull(r io.Reader, buf []byte) error {
	_, err := io.ReadFull(r, buf)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("manifest is %w: it ends early", ErrDamaged)
	}
	return err
}

func readHead(r io.Reader) error {
	var head [headSize]byte
	if err := readFull(r, head[:]); err != nil {
		return err
	}
	v := binary.LittleEndian.Uint32(head[len(magic):])
	switch {
	case string(head[:len(magic)]) != magic || v == 0:
		return fmt.Errorf("manifest is %w: wrong head", ErrDamaged)
	case v > Version:
		return fmt.Errorf("manifest was %w (format %d, and this release reads up to %d)", ErrNewer, v, Version)
	}
	return nil
}

func readTail(r io.Reader) (sum Summary, err error) {
	var tail [tailSize]byte
	if err := readFull(r, tail[:]); err != nil {
		return sum, err
	}
	n, err := binary.Decode(tail[:], binary.LittleEndian, &sum)
	if err != nil || binary.LittleEndian.Uint32(tail[n:]) != CRC(tail[:n]) {
		return Summary{}, fmt.Errorf("manifest is %w: wrong checksum on its summary", ErrDamaged)
	}
	return sum, nil
}

// ReadSummary returns a manifest's summary without reading its entries.
func ReadSummary(r io.ReaderAt, size int64) (Summary, error) {
	if err := readHead(io.NewSectionReader(r, 0, size)); err != nil {
		return Summary{}, err
	}
	return readTail(io.NewSectionReader(r, max(size-tailSize, int64(headSize)), tailSize))
}

// ReadRoot returns a manifest's first entry without reading the others.
func ReadRoot(r io.Reader) (*Entry, error) {
	if err := readHead(r); err != nil {
		return nil, err
	}
	return (&reader{r: r}).next()
}

type reader struct {
	r     io.Reader
	frame Decoder
}

// fill makes sure that a record can be decoded, and returns io.EOF after the last one.
func (r *reader) fill() error {
	if len(r.frame.rest) > 0 {
		return nil
	}
	var head [8]byte
	if err := readFull(r.r, head[:]); err != nil {
		return err
	}
	size := binary.LittleEndian.Uint32(head[:])
	if size > frameLimit {
		return fmt.Errorf("manifest is %w: a frame of %d bytes", ErrDamaged, size)
	}
	frame := make([]byte, size) // pieces go on pointing into it
	if err := readFull(r.r, frame); err != nil {
		return err
	}
	if CRC(frame) != binary.LittleEndian.Uint32(head[4:]) {
		return fmt.Errorf("manifest is %w: wrong checksum on a frame", ErrDamaged)
	}
	if size == 0 {
		return io.EOF
	}
	r.frame = NewDecoder(frame)
	return nil
}

func (r *reader) next() (*Entry, error) {
	if err := r.fill(); err != nil {
		return nil, err
	}
	d := &r.frame
	e := &Entry{Dir: d.Uint(), Serial: d.Uint(), Node: d.Uint(), Name: string(d.Bytes()), Attr: d.Attr()}
	named := ValidName(e.Name) || e.Dir == 0 && e.Name == ""
	if d.bad || !named || e.Serial == 0 || e.Node == 0 || e.Size > MaxSize || len(e.Target) > MaxPath {
		return nil, fmt.Errorf("manifest is %w: a bad entry", ErrDamaged)
	}
	for i := int64(0); e.IsFile() && i < Pieces(e.Size); i++ {
		if err := r.fill(); err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		p := d.Piece()
		blocks := (PieceLen(e.Size, i) + BlockSize - 1) / BlockSize
		if d.bad || !p.Zero && len(p.CRCs) != 4*blocks {
			return nil, fmt.Errorf("manifest is %w: a bad piece of %q", ErrDamaged, e.Name)
		}
		e.Pieces = append(e.Pieces, p)
	}
	return e, nil
}

// Read calls visit with each entry, which it may keep, and returns the stored summary.
func Read(from io.Reader, visit func(*Entry) error) (Summary, error) {
	r := reader{r: bufio.NewReaderSize(from, 1<<20)}
	if err := readHead(r.r); err != nil {
		return Summary{}, err
	}
	for {
		e, err := r.next()
		if errors.Is(err, io.EOF) {
			return readTail(r.r)
		}
		if err == nil {
			err = visit(e)
		}
		if err != nil {
			return Summary{}, err
		}
	}
}
