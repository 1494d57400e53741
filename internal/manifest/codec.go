package manifest

import (
	"encoding/binary"
	"errors"
)

// ErrDamaged is wrapped by every error about bytes that are not a valid record or manifest.
var ErrDamaged = errors.New("damaged")

// Decoder reads the fields of a record. After the first bad field every read
// returns zero, and Err reports it.
type Decoder struct {
	rest []byte
	bad  bool
}

// NewDecoder decodes data, which byte slices in the results go on pointing into.
func NewDecoder(data []byte) Decoder { return Decoder{rest: data} }

// Err returns ErrDamaged if a field was bad.
func (d *Decoder) Err() error {
	if d.bad {
		return ErrDamaged
	}
	return nil
}

func (d *Decoder) fail() { d.rest, d.bad = nil, true }

// Uint reads an unsigned varint.
func (d *Decoder) Uint() uint64 {
	v, n := binary.Uvarint(d.rest)
	if n <= 0 {
		d.fail()
		return 0
	}
	d.rest = d.rest[n:]
	return v
}

// Size reads an unsigned varint that fits an int64 with room to add to it.
func (d *Decoder) Size() int64 {
	v := d.Uint()
	if v >= 1<<62 {
		d.fail()
		return 0
	}
	return int64(v)
}

func (d *Decoder) take(n int64) []byte {
	if n > int64(len(d.rest)) {
		d.fail()
		return nil
	}
	b := d.rest[:n:n]
	d.rest = d.rest[n:]
	return b
}

// Bytes reads a length and that many bytes.
func (d *Decoder) Bytes() []byte { return d.take(d.Size()) }

func (d *Decoder) time() Time {
	z := d.Uint()
	t := Time{Sec: int64(z>>1) ^ -int64(z&1)}
	nsec := d.Uint()
	if nsec >= 1e9 {
		d.fail()
	}
	t.Nsec = uint32(nsec)
	return t
}

// AppendUints appends unsigned varints.
func AppendUints(b []byte, values ...uint64) []byte {
	for _, v := range values {
		b = binary.AppendUvarint(b, v)
	}
	return b
}

// AppendString appends a length and the bytes.
func AppendString[S ~string | ~[]byte](b []byte, s S) []byte {
	return append(binary.AppendUvarint(b, uint64(len(s))), s...)
}

// Flags packs booleans, the first into bit 0.
func Flags(bits ...bool) (v uint64) {
	for i, set := range bits {
		if set {
			v |= 1 << i
		}
	}
	return v
}

func appendTime(b []byte, t Time) []byte {
	return binary.AppendUvarint(binary.AppendVarint(b, t.Sec), uint64(t.Nsec))
}

// Append encodes a.
func (a *Attr) Append(b []byte) []byte {
	rare := a.Rdev != 0 || a.Class != 0 || a.Target != "" || a.Via != "" || a.ACL != ""
	b = AppendUints(b, Flags(rare, a.Leaves, a.Hidden, a.Refused), uint64(a.Mode), uint64(a.UID), uint64(a.GID),
		uint64(a.Nlink), uint64(a.Size), uint64(a.Blocks), a.Ino)
	b = appendTime(appendTime(appendTime(b, a.Atime), a.Mtime), a.Ctime)
	if rare {
		b = AppendUints(b, a.Rdev, a.Class)
		b = AppendString(AppendString(AppendString(b, a.Target), a.Via), a.ACL)
	}
	return b
}

// Attr reads what Attr.Append wrote.
func (d *Decoder) Attr() (a Attr) {
	flags := d.Uint()
	a.Leaves, a.Hidden, a.Refused = flags&2 != 0, flags&4 != 0, flags&8 != 0
	a.Mode, a.UID, a.GID, a.Nlink = uint32(d.Uint()), uint32(d.Uint()), uint32(d.Uint()), uint32(d.Uint())
	a.Size, a.Blocks, a.Ino = d.Size(), d.Size(), d.Uint()
	a.Atime, a.Mtime, a.Ctime = d.time(), d.time(), d.time()
	if flags&1 != 0 {
		a.Rdev, a.Class = d.Uint(), d.Uint()
		a.Target, a.Via, a.ACL = string(d.Bytes()), string(d.Bytes()), string(d.Bytes())
	}
	return a
}

// Append encodes p.
func (p *Piece) Append(b []byte) []byte {
	b = AppendUints(b, Flags(p.Zero, p.Local), p.Segment, uint64(p.Offset), uint64(p.Pack), uint64(p.PackOffset))
	return AppendString(append(b, p.Sum[:]...), p.CRCs)
}

// Piece reads what Piece.Append wrote.
func (d *Decoder) Piece() (p Piece) {
	flags := d.Uint()
	p.Zero, p.Local = flags&1 != 0, flags&2 != 0
	p.Segment, p.Offset, p.Pack, p.PackOffset = d.Uint(), d.Size(), uint32(d.Uint()), d.Size()
	copy(p.Sum[:], d.take(int64(len(p.Sum))))
	p.CRCs = d.Bytes()
	return p
}
