package fusefs

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"

	"stagefs/internal/buffer"
)

func TestOnlyWholePagesWithinAFileAreStored(t *testing.T) {
	const header = outHeaderSize + 24 // the node, the offset, the length and its padding
	content := make([]byte, 128<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	for _, c := range []struct {
		page         buffer.PageSize
		size, stored int
	}{
		{4 << 10, 2000, 0},
		{4 << 10, 4096, 4096},
		{4 << 10, 110_000, 26 * 4096},
		{16 << 10, 4096, 0},
		{16 << 10, 110_000, 96 << 10},
		{64 << 10, 64<<10 - 1, 0},
		{64 << 10, 110_000, 64 << 10},
		{64 << 10, 128 << 10, 128 << 10},
	} {
		var out bytes.Buffer
		if err := writeStore(&out, 7, content[:c.size], c.page); err != nil {
			t.Fatal(err)
		}
		message := out.Bytes()
		if c.stored == 0 && len(message) == 0 {
			continue
		}
		if len(message) != header+c.stored || !bytes.Equal(message[header:], content[:c.stored]) {
			t.Fatalf("%+v: a message of %d bytes", c, len(message))
		}
		total, length := binary.NativeEndian.Uint32(message), binary.NativeEndian.Uint32(message[header-8:])
		if int(total) != len(message) || int(length) != c.stored {
			t.Errorf("%+v: the message claims %d bytes, %d of them data", c, total, length)
		}
	}
}
