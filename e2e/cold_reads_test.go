package e2e

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stagefs/internal/testkit/testtree"
)

func (n *node) open(path string) *os.File {
	n.t.Helper()
	f, err := openUnpolled(path)
	n.must(err)
	n.t.Cleanup(func() { _ = f.Close() })
	return f
}

// openUnpolled keeps the file from Go's poller, whose request would hold up the runtime while nobody serves.
func openUnpolled(path string) (*os.File, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// checkColdFile drops a file's pages, reads it and checks every byte. Unlike os.File it does not repeat after EINTR.
func checkColdFile(f *os.File, files testtree.Flat, i int) error {
	if err := unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
		return err
	}
	buf := make([]byte, min(files.Size+1, 256<<10))
	for off := int64(0); ; {
		n, err := unix.Pread(int(f.Fd()), buf, off)
		switch {
		case err != nil:
			return &os.PathError{Op: "read", Path: f.Name(), Err: err}
		case n == 0 && off != files.Size:
			return fmt.Errorf("%s ends at byte %d: %w", f.Name(), off, io.ErrUnexpectedEOF)
		case n == 0:
			return nil
		}
		if err := files.Check(buf[:n], i, off); err != nil {
			return fmt.Errorf("%s: %w", f.Name(), err)
		}
		off += int64(n)
	}
}

func checkColdPath(root string, files testtree.Flat, i int) error {
	f, err := openUnpolled(filepath.Join(root, files.Path(i)))
	if err != nil {
		return err
	}
	return errors.Join(checkColdFile(f, files, i), f.Close())
}

func checkColdTree(root string, files testtree.Flat) (err error) {
	for i := 0; i < files.Files && err == nil; i++ {
		err = checkColdPath(root, files, i)
	}
	return err
}
