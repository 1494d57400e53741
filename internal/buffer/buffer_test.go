package buffer

import (
	"bytes"
	"testing"
	"unsafe"
)

func TestBuffersAreAlignedAndApart(t *testing.T) {
	var taken []*[]byte
	for _, need := range []int{0, 1, 4097, 32 << 10, 110_000, 110_000, 110_000, 2 << 20, 2 << 20, 8<<20 + 1} {
		buf := Take(need)
		if len(*buf) < need || len(*buf) != Size(need) || cap(*buf) != len(*buf) || uintptr(unsafe.Pointer(&(*buf)[0]))%4096 != 0 {
			t.Fatalf("for %d bytes: %d at %p", need, len(*buf), *buf)
		}
		copy(*buf, bytes.Repeat([]byte{byte(len(taken))}, len(*buf)))
		taken = append(taken, buf)
	}
	for i, buf := range taken {
		if bytes.Count(*buf, []byte{byte(i)}) != len(*buf) {
			t.Errorf("buffer %d overlaps another", i)
		}
		Give(buf)
	}
}
