// Package buffer recycles memory for direct I/O. A buffer starts on a page, and
// its size is a power of two from one page. Its content is whatever was there before.
package buffer

import (
	"math/bits"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// hugeFrom is the size from which buffers are cut from huge pages. Pinning
	// small pages for each direct read and write took a fifth of the kernel's time in staging.
	hugeFrom = 64 << 10
	hugePage = 2 << 20
)

// recycler has a pool for each size of buffer.
type recycler struct {
	page  PageSize
	pools [bits.UintSize]sync.Pool
}

var shared = recycler{page: Page}

// Size returns the size of the buffer that Take gives for a need.
func Size(need int) int { return shared.size(need) }

// Take returns a buffer of at least need bytes.
func Take(need int) *[]byte { return shared.take(need) }

// Give takes a buffer back.
func Give(buf *[]byte) { shared.give(buf) }

// Make returns size bytes that start on a page and have the capacity to end on one. They are not given back.
func Make(size int) []byte { return Page.allocate(size) }

func (r *recycler) class(size int) int { return bits.Len(uint(max(size, int(r.page)) - 1)) }

func (r *recycler) size(need int) int { return 1 << r.class(need) }

func (r *recycler) take(need int) *[]byte {
	pool, size := &r.pools[r.class(need)], r.size(need)
	if buf, ok := pool.Get().(*[]byte); ok {
		return buf
	} else if size < hugeFrom {
		return new(r.page.allocate(size))
	}
	slab := hugeSlab(max(size, min(8*size, 4*hugePage), hugePage))
	for at := size; at < len(slab); at += size {
		pool.Put(new(slab[at : at+size : at+size]))
	}
	return new(slab[:size:size])
}

func (r *recycler) give(buf *[]byte) { r.pools[r.class(len(*buf))].Put(buf) }

// hugeSlab lies in the Go heap, so it is freed once none of its buffers is in use.
func hugeSlab(size int) []byte {
	slab := alignedTo(hugePage, size)
	// Small pages that the heap had here must go first. Without huge pages both calls do no harm.
	_ = unix.Madvise(slab, unix.MADV_HUGEPAGE)
	_ = unix.Madvise(slab, unix.MADV_DONTNEED)
	return slab
}
