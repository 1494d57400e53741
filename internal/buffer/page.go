package buffer

import (
	"os"
	"unsafe"
)

// PageSize is the size of a page of memory: 4 KiB on x86, and 4, 16 or 64 KiB on arm64.
// Direct I/O on Lustre needs addresses, offsets and lengths that are multiples of it.
type PageSize int

// Page is this machine's.
var Page = PageSize(os.Getpagesize())

// heapPage is the unit of Go's heap on every machine. No allocation is sure to be aligned to more.
const heapPage = 8 << 10

// RoundUp returns the size of the pages that hold n bytes.
func (p PageSize) RoundUp(n int) int { return p.RoundDown(n + int(p) - 1) }

// RoundDown returns the size of the pages that n bytes fill.
func (p PageSize) RoundDown(n int) int { return n &^ (int(p) - 1) }

// Divides reports whether an offset is at the start of a page.
func (p PageSize) Divides(offset int64) bool { return offset%int64(p) == 0 }

// Touch writes to every page that buf lies in, so that the kernel has memory for all of it.
func (p PageSize) Touch(buf []byte) {
	for i := 0; i < len(buf); i += int(p) {
		buf[i] = 1
	}
	buf[len(buf)-1] = 1 // a buffer that starts within a page reaches into one more
}

// allocate returns size bytes that start on a page and have the capacity to end on one.
func (p PageSize) allocate(size int) []byte {
	whole := p.RoundUp(max(size, 1))
	if p <= heapPage {
		return make([]byte, size, whole) // Go aligns these sizes to a page
	}
	return alignedTo(int(p), whole)[:size]
}

// alignedTo returns size bytes whose address is a multiple of unit.
func alignedTo(unit, size int) []byte {
	room := make([]byte, size+unit)
	skip := int(-uintptr(unsafe.Pointer(&room[0])) % uintptr(unit))
	return room[skip : skip+size : skip+size]
}
