package source

import (
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// OutputDir is a directory that is held open to write in it. Its methods take one name and follow no
// link, so whatever its user renames or replaces meanwhile, none of them enters the daemon's own mount.
type OutputDir struct {
	set  *Set
	fd   int
	path string // real, when it was opened
}

// OpenOutputDir opens a directory whose path may hold links. It needs no right to list it.
func (s *Source) OpenOutputDir(path string) (*OutputDir, error) {
	fd, real, err := s.set.openDir(path, lookupFlags)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &OutputDir{set: s.set, fd: fd, path: real}, nil
}

// Close ends the use of the directory.
func (d *OutputDir) Close() { _ = unix.Close(d.fd) }

func (d *OutputDir) explain(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: filepath.Join(d.path, name), Err: err}
}

func (d *OutputDir) open(name string, flags int) (int, error) {
	if d.set.avoided(filepath.Join(d.path, name)) {
		return -1, d.explain("open", name, ErrOwnDirectory)
	}
	fd, err := openat(d.fd, name, flags|unix.O_NOFOLLOW)
	return fd, d.explain("open", name, err)
}

func (d *OutputDir) openFile(name string, flags int) (*os.File, error) {
	fd, err := d.open(name, flags)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), filepath.Join(d.path, name)), nil
}

// Sub opens a directory in this one.
func (d *OutputDir) Sub(name string) (*OutputDir, error) {
	fd, err := d.open(name, lookupFlags)
	if err != nil {
		return nil, err
	}
	return &OutputDir{set: d.set, fd: fd, path: filepath.Join(d.path, name)}, nil
}

// Create makes a file that only its owner can read, and opens it for writing.
func (d *OutputDir) Create(name string) (*os.File, error) {
	return d.openFile(name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
}

// With calls use with a file or a directory in this one, or for "." with this one, open for reading.
func (d *OutputDir) With(name string, use func(*os.File) error) error {
	fd, err := d.open(name, unix.O_RDONLY|unix.O_NONBLOCK) // it could be a FIFO by now
	if err != nil {
		return err
	}
	_ = unix.SetNonblock(fd, false) // or Go's poller would ask the NAS about it
	f := os.NewFile(uintptr(fd), filepath.Join(d.path, name))
	defer f.Close()
	return use(f)
}

// Names lists the directory.
func (d *OutputDir) Names() (names []string, err error) {
	err = d.With(".", func(f *os.File) (err error) {
		names, err = f.Readdirnames(0)
		return err
	})
	return names, err
}

// Stat describes the directory.
func (d *OutputDir) Stat() (unix.Statx_t, error) {
	st, err := statx(d.fd, "", unix.AT_EMPTY_PATH)
	return st, d.explain("stat", ".", err)
}

// StatEntry describes an entry, which may be a link.
func (d *OutputDir) StatEntry(name string) (unix.Statx_t, error) {
	fd, err := d.open(name, unix.O_PATH)
	if err != nil {
		return unix.Statx_t{}, err
	}
	defer unix.Close(fd)
	st, err := statx(fd, "", unix.AT_EMPTY_PATH)
	return st, d.explain("stat", name, err)
}

// Mkdir makes a directory, under the daemon's umask.
func (d *OutputDir) Mkdir(name string, mode uint32) error {
	return d.explain("mkdir", name, retry(func() error { return unix.Mkdirat(d.fd, name, mode) }))
}

// Rename gives an entry another name.
func (d *OutputDir) Rename(from, to string) error {
	return d.explain("rename to", to, retry(func() error { return unix.Renameat(d.fd, from, d.fd, to) }))
}

// Exchange swaps two names at once, which NFS cannot do.
func (d *OutputDir) Exchange(a, b string) error {
	return d.explain("exchange", b, retry(func() error { return unix.Renameat2(d.fd, a, d.fd, b, unix.RENAME_EXCHANGE) }))
}

// Remove removes a file, a link, or a directory with the files in it.
func (d *OutputDir) Remove(name string) error {
	sub, err := d.Sub(name)
	if err != nil {
		return d.unlink(name, 0)
	}
	defer sub.Close()
	files, err := sub.Names()
	if err != nil {
		return err
	}
	for _, file := range files {
		if err := sub.unlink(file, 0); err != nil {
			return err
		}
	}
	return d.unlink(name, unix.AT_REMOVEDIR)
}

func (d *OutputDir) unlink(name string, flags int) error {
	return d.explain("remove", name, retry(func() error { return unix.Unlinkat(d.fd, name, flags) }))
}
