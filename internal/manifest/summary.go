package manifest

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"hash"
)

// Entry is one name in a tree.
//
// Entries have one order everywhere: the root, then for each directory all its
// entries sorted by the bytes of their names, then each of its subdirectories
// in the same way.
type Entry struct {
	Dir    uint64 // the serial of its directory; 0 for the root
	Name   string
	Serial uint64 // of this name
	Node   uint64 // of the file: Serial, except for the further names of a hard link
	Attr
	Pieces []Piece
}

// Summary is the totals and the hashes of a tree.
type Summary struct {
	Files, Bytes int64 // names of regular files; their bytes, a hard link's once
	Large        int64 // files of more than one piece
	LargeBytes   int64
	Judged       int64 // entries with a Class
	Serials      int64 // one more than the highest serial
	Content      [sha256.Size]byte
	Listing      [sha256.Size]byte
}

// Digest names the content: names, types, sizes, link targets and bytes.
func (s *Summary) Digest() string { return "sha256:" + hex.EncodeToString(s.Content[:]) }

// Fingerprint names the listing: names, types, sizes, link targets and the files' times.
func (s *Summary) Fingerprint() string { return hex.EncodeToString(s.Listing[:10]) }

// Summer computes a Summary from entries in their order.
type Summer struct {
	sum              Summary
	content, listing hash.Hash
	buf              []byte
}

// NewSummer returns a Summer with no entries.
func NewSummer() *Summer { return &Summer{content: sha256.New(), listing: sha256.New()} }

// Add counts the entry at path. Without its pieces the digest means nothing, but the fingerprint holds.
func (s *Summer) Add(path string, e *Entry) {
	s.sum.Serials = max(s.sum.Serials, int64(max(e.Serial, e.Node))+1)
	if e.Class != 0 {
		s.sum.Judged++
	}
	var size int64
	if e.IsFile() {
		size = e.Size
		s.sum.Files++
		if e.Serial == e.Node {
			s.sum.Bytes += size
			if size > PieceSize {
				s.sum.Large++
				s.sum.LargeBytes += size
			}
		}
	}
	b := append(append(s.buf[:0], path...), 0, byte(e.Type()>>12))
	b = append(append(binary.BigEndian.AppendUint64(b, uint64(size)), e.Target...), 0)
	s.content.Write(b)
	for i := range e.Pieces {
		s.content.Write(e.Pieces[i].Sum[:])
	}
	if e.IsFile() {
		b = appendTime(appendTime(b, e.Mtime), e.Ctime)
	}
	s.listing.Write(b)
	s.buf = b
}

// Summary returns the summary of the entries so far.
func (s *Summer) Summary() Summary {
	s.content.Sum(s.sum.Content[:0])
	s.listing.Sum(s.sum.Listing[:0])
	return s.sum
}
