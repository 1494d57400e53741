// Package buffer recycles memory for direct I/O. A buffer starts on a page, and
// its size is a power of two from 4 KiB. Its content is whatever was there before.
package buffer

import (
	"math/bits"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// hugeFrom is the size from which buffers are cut from huge pages. Pinning
	// small pages for each direct read and write took a fifth of the kernel's time in staging.
	hugeFrom = 64 << 10
	hugePage = 2 << 20
)

var pools [bits.UintSize]sync.Pool

func class(size int) int { return bits.Len(uint(max(size, 4096) - 1)) }

// Size returns the size of the buffer that Take gives for a need.
func Size(need int) int { return 1 << class(need) }

// Take returns a buffer of at least need bytes.
func Take(need int) *[]byte {
	pool, size := &pools[class(need)], Size(need)
	if buf, ok := pool.Get().(*[]byte); ok {
		return buf
	} else if size < hugeFrom {
		return new(make([]byte, size)) // Go aligns these sizes to a page
	}
	slab := hugeSlab(max(size, min(8*size, 4*hugePage), hugePage))
	for at := size; at < len(slab); at += size {
		pool.Put(new(slab[at : at+size : at+size]))
	}
	return new(slab[:size:size])
}

// Make returns size bytes that start on a page and have the capacity to end on one. They are not given back.
func Make(size int) []byte {
	return make([]byte, size, max(size+4095, 4096)&^4095) // Go aligns these sizes to a page
}

// hugeSlab lies in the Go heap, so it is freed once none of its buffers is in use.
func hugeSlab(size int) []byte {
	slab := make([]byte, size+hugePage)
	skip := int(-uintptr(unsafe.Pointer(&slab[0])) % hugePage)
	slab = slab[skip : skip+size]
	// Small pages that the heap had here must go first. Without huge pages both calls do no harm.
	_ = unix.Madvise(slab, unix.MADV_HUGEPAGE)
	_ = unix.Madvise(slab, unix.MADV_DONTNEED)
	return slab
}

// Give takes a buffer back.
func Give(buf *[]byte) { pools[class(len(*buf))].Put(buf) }
