package buffer

import (
	"bytes"
	"fmt"
	"testing"
	"unsafe"
)

func atEachPageSize(t *testing.T, test func(t *testing.T, page PageSize)) {
	for _, page := range []PageSize{4 << 10, 16 << 10, 64 << 10} {
		t.Run(fmt.Sprint(page), func(t *testing.T) { test(t, page) })
	}
}

func address(buf []byte) int { return int(uintptr(unsafe.Pointer(unsafe.SliceData(buf)))) }

func isWholePages(buf []byte, page PageSize) bool {
	return address(buf)%int(page) == 0 && cap(buf) > 0 && cap(buf)%int(page) == 0
}

func TestBuffersAreAlignedAndApart(t *testing.T) {
	atEachPageSize(t, func(t *testing.T, page PageSize) {
		r := &recycler{page: page}
		var taken []*[]byte
		for _, need := range []int{0, 1, 4097, 32 << 10, 110_000, 110_000, 110_000, 2 << 20, 2 << 20, 8<<20 + 1} {
			buf := r.take(need)
			if len(*buf) < need || len(*buf) != r.size(need) || cap(*buf) != len(*buf) || !isWholePages(*buf, page) {
				t.Fatalf("for %d bytes: %d at %p", need, len(*buf), *buf)
			}
			copy(*buf, bytes.Repeat([]byte{byte(len(taken))}, len(*buf)))
			taken = append(taken, buf)
		}
		for i, buf := range taken {
			if bytes.Count(*buf, []byte{byte(i)}) != len(*buf) {
				t.Errorf("buffer %d overlaps another", i)
			}
			r.give(buf)
		}
	})
}

func TestMadeBuffersCanEndOnAPage(t *testing.T) {
	atEachPageSize(t, func(t *testing.T, page PageSize) {
		for size := 0; size < 200_000; size += 3001 {
			if buf := page.allocate(size); len(buf) != size || !isWholePages(buf, page) {
				t.Fatalf("for %d bytes: %d of %d at %p", size, len(buf), cap(buf), buf)
			}
		}
	})
}

func TestRounding(t *testing.T) {
	for _, c := range []struct {
		page        PageSize
		n, down, up int
	}{
		{4 << 10, 0, 0, 0},
		{4 << 10, 4097, 4096, 8192},
		{4 << 10, 32 << 10, 32 << 10, 32 << 10},
		{16 << 10, 4096, 0, 16 << 10},
		{16 << 10, 32 << 10, 32 << 10, 32 << 10},
		{64 << 10, 32 << 10, 0, 64 << 10},
		{64 << 10, 110_000, 64 << 10, 128 << 10},
		{64 << 10, 2 << 20, 2 << 20, 2 << 20},
	} {
		down, up, divides := c.page.RoundDown(c.n), c.page.RoundUp(c.n), c.page.Divides(int64(c.n))
		if down != c.down || up != c.up || divides != (c.down == c.up) {
			t.Errorf("%+v: got %d, %d and %t", c, down, up, divides)
		}
	}
}

func TestTouchReachesEveryPage(t *testing.T) {
	atEachPageSize(t, func(t *testing.T, page PageSize) {
		const size = 32 << 10
		start := int(page) - 100
		memory := page.allocate(page.RoundUp(start + size))
		page.Touch(memory[start:][:size])
		for at := 0; at < len(memory); at += int(page) {
			if !bytes.Contains(memory[at:][:page], []byte{1}) {
				t.Errorf("the page at %d was left out", at)
			}
		}
	})
}
