package keeper

import (
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// StoreText is Store for a file in memory with this content.
func (c *Client) StoreText(name string, text []byte) error {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), name)
	defer f.Close()
	if _, err := f.Write(text); err != nil {
		return err
	}
	return c.Store(name, fd)
}

// TakeText returns what a predecessor gave to StoreText.
func (c *Client) TakeText(name string) (text []byte, ok bool) {
	fd, ok := c.Take(name)
	if !ok {
		return nil, false
	}
	f := os.NewFile(uintptr(fd), name)
	defer f.Close()
	text, err := io.ReadAll(io.NewSectionReader(f, 0, math.MaxInt64))
	return text, err == nil
}
