package archive

import (
	"bufio"
	"errors"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"stagefs/internal/manifest"
)

// maxZstdWindow bounds the decoder's memory. `zstd --long` and `--ultra -22` need 128 MiB.
const maxZstdWindow = 512 << 20

// unpacker yields the content of one or more gzip or zstd streams in a row.
// Zeros may follow them: bsdtar pads its output to whole tape blocks.
type unpacker struct {
	in       *input
	buffered *bufio.Reader
	gzip     *gzip.Reader
	zstd     *zstd.Decoder
	zstdIn   zeroWatch
	total    int64
	limit    func(total int64) error
	err      error
}

func decompress(kind format, r io.Reader, limit func(total int64) error) (*unpacker, error) {
	u := &unpacker{in: &input{r: r}, limit: limit}
	u.buffered = bufio.NewReaderSize(u.in, 64<<10) // the inflater has a fast path for this type
	var err error
	if kind == zstdTar {
		u.zstdIn.r = u.buffered
		// With a concurrency of 1 the decoder reads only during Read.
		u.zstd, err = zstd.NewReader(&u.zstdIn, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(false),
			zstd.WithDecoderMaxWindow(maxZstdWindow), zstd.WithDecoderMaxMemory(maxZstdWindow))
		return u, err
	}
	if u.gzip, err = gzip.NewReader(u.buffered); err != nil {
		return nil, u.in.blame(err, "the gzip stream")
	}
	u.gzip.Multistream(false)
	return u, nil
}

func (u *unpacker) close() {
	if u.zstd != nil {
		u.zstd.Close()
	}
}

func (u *unpacker) Read(p []byte) (n int, err error) {
	for n == 0 && u.err == nil && len(p) > 0 {
		if u.zstd != nil {
			n, u.err = u.readZstd(p)
		} else {
			n, u.err = u.readGzip(p)
		}
	}
	u.total += int64(n)
	if err := u.limit(u.total); err != nil {
		u.err = err
	}
	return n, u.err
}

func (u *unpacker) readGzip(p []byte) (int, error) {
	n, err := u.gzip.Read(p)
	if isEnd(err) {
		if more, err := u.skipZeros(); !more {
			return n, err
		}
		err = u.gzip.Reset(u.buffered)
		u.gzip.Multistream(false)
	}
	if err != nil {
		return n, u.in.blame(err, "the gzip stream")
	}
	return n, nil
}

func (u *unpacker) readZstd(p []byte) (int, error) {
	n, err := u.zstd.Read(p)
	switch {
	case err == nil:
		return n, nil
	case isEnd(err) && u.in.err == nil:
		return n, io.EOF
	case errors.Is(err, zstd.ErrMagicMismatch) && manifest.AllZero(u.zstdIn.last[:]):
		if more, err := u.skipZeros(); !more {
			return n, err
		}
		return n, u.zstd.Reset(&u.zstdIn)
	case u.zstdIn.added > 0:
		err = io.ErrUnexpectedEOF // the added zeros did not make a frame
	case errors.Is(err, zstd.ErrWindowSizeExceeded), errors.Is(err, zstd.ErrDecoderSizeExceeded):
		return n, invalid("the zstd stream is damaged or needs a window of over %d MiB; compress it again with --long=29 or less",
			maxZstdWindow>>20)
	}
	return n, u.in.blame(err, "the zstd stream")
}

// skipZeros reports whether another stream follows, and if not, why.
func (u *unpacker) skipZeros() (more bool, err error) {
	for {
		b, err := u.buffered.ReadByte()
		if err != nil {
			return false, err
		}
		if b != 0 {
			return true, u.buffered.UnreadByte()
		}
	}
}

// zeroWatch lets padding be told from garbage where a zstd frame should start.
// It lengthens a stream that ends in a zero by a magic number's worth, or the
// decoder would take very short padding for a truncated frame.
type zeroWatch struct {
	r     io.Reader
	last  [zstdMagicLen]byte
	added int
}

const zstdMagicLen = 4

func (z *zeroWatch) Read(p []byte) (int, error) {
	n, err := z.r.Read(p)
	if n == 0 && isEnd(err) && z.last[zstdMagicLen-1] == 0 && z.added < zstdMagicLen {
		n, err = min(len(p), zstdMagicLen-z.added), nil
		clear(p[:n])
		z.added += n
	}
	fresh := min(n, zstdMagicLen)
	copy(z.last[:], z.last[fresh:])
	copy(z.last[zstdMagicLen-fresh:], p[n-fresh:n])
	return n, err
}
