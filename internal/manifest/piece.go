package manifest

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"slices"
	"sync"

	"lukechampine.com/blake3"
)

const (
	// PieceSize is the unit in which content is fetched and hashed. A file of one piece is packed.
	PieceSize = 2 << 20
	// BlockSize is the unit in which content is checked as it is read.
	BlockSize = 32 << 10
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// CRC is the checksum of blocks, frames and index pages.
func CRC(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

// Piece is up to PieceSize bytes of a file.
type Piece struct {
	Sum  [32]byte // BLAKE3: SHA-256 measured four times slower, and bounded the staging of large files
	CRCs []byte   // four bytes for each block; empty if Zero
	Zero bool     // all zeros, and stored nowhere

	Local   bool
	Segment uint64 // for a packed file
	Offset  int64

	Pack       uint32 // from 1: the published pack, or the archive, that has a verbatim copy
	PackOffset int64
}

// Pieces returns the number of pieces of a file.
func Pieces(size int64) int64 { return (size + PieceSize - 1) / PieceSize }

// PieceLen returns the length of a file's piece i.
func PieceLen(size, i int64) int { return int(min(PieceSize, size-i*PieceSize)) }

var zeroBlock [BlockSize]byte

var zeroPieceSum = sync.OnceValue(func() [32]byte { return blake3.Sum256(make([]byte, PieceSize)) })

// AllZero reports whether data has no other byte than zero.
func AllZero(data []byte) bool {
	for len(data) > 0 {
		n := min(len(data), BlockSize)
		if !bytes.Equal(data[:n], zeroBlock[:n]) {
			return false
		}
		data = data[n:]
	}
	return true
}

// Describe computes the checksums of a piece.
func Describe(data []byte) Piece {
	if AllZero(data) {
		if len(data) == PieceSize {
			return Piece{Sum: zeroPieceSum(), Zero: true}
		}
		return Piece{Sum: blake3.Sum256(data), Zero: true}
	}
	if len(data) <= BlockSize {
		return Piece{Sum: blake3.Sum256(data), CRCs: binary.LittleEndian.AppendUint32(nil, CRC(data))}
	}
	// A block at a time: it is then in the CPU's cache for the second sum, and the hash starts no goroutines.
	p, hash := Piece{CRCs: make([]byte, 0, 4*(len(data)/BlockSize+1))}, blake3.New(32, nil)
	for block := range slices.Chunk(data, BlockSize) {
		p.CRCs = binary.LittleEndian.AppendUint32(p.CRCs, CRC(block))
		_, _ = hash.Write(block)
	}
	hash.Sum(p.Sum[:0])
	return p
}

// Check reports whether data, which starts at a block's edge at off and ends at
// one or with the piece, matches the block checksums.
func (p *Piece) Check(data []byte, off int) bool {
	if p.Zero {
		return AllZero(data)
	}
	for at := off / BlockSize * 4; len(data) > 0; at += 4 {
		n := min(len(data), BlockSize)
		if at+4 > len(p.CRCs) || binary.LittleEndian.Uint32(p.CRCs[at:]) != CRC(data[:n]) {
			return false
		}
		data = data[n:]
	}
	return true
}

// Blocks widens the range from off to end, in a piece of the given length, to whole blocks.
func Blocks(off, end, length int) (from, to int) {
	return off / BlockSize * BlockSize, min(length, (end+BlockSize-1)/BlockSize*BlockSize)
}
