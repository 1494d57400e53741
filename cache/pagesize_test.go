package cache

import (
	"testing"

	"stagefs/internal/buffer"
)

func TestPackedPiecesAreWrittenDirectlyOnlyWithSmallPages(t *testing.T) {
	for page, want := range map[buffer.PageSize]bool{4 << 10: true, 16 << 10: false, 64 << 10: false} {
		if packed, large := hasPagesToItself(false, page), hasPagesToItself(true, page); packed != want || !large {
			t.Errorf("with pages of %d bytes: %t for a packed piece, %t for a large file's", page, packed, large)
		}
	}
}
