package model

import (
	"archive/tar"
	"archive/zip"
	"compress/gzip"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Each write to the source takes effect in one step, so that it has no state but those on its timelines.

func newOrigin(t *testing.T, path string, files tree) *origin {
	o := &origin{path: path, archive: filepath.Ext(path) != ""}
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, o.states.change(files, func() error { return o.writeAt(path, files) }))
	return o
}

// newLinkedCopy is `cp -al`, but for one file of the split, which differs.
func newLinkedCopy(t *testing.T, path string, of *origin) *origin {
	own := tree{"train/a": newContent(3001)}
	o := newOrigin(t, path, own)
	files := maps.Clone(of.states.present())
	maps.Copy(files, own)
	for name := range files {
		if _, differs := own[name]; !differs {
			must(t, os.Link(filepath.Join(of.path, name), filepath.Join(path, name)))
		}
	}
	o.states.spans[0].value = files
	return o
}

// aside returns an unused path beside another. Names that start with a dot are not offered.
func aside(path string) string {
	return filepath.Join(filepath.Dir(path), "."+strconv.FormatInt(int64(now()), 10))
}

func (v *version) pointTo(o *origin) error {
	target, err := filepath.Rel(filepath.Dir(v.source), o.path)
	if err != nil {
		return err
	}
	link := aside(v.source)
	if err := os.Symlink(target, link); err != nil {
		return err
	}
	return v.leadsTo.change(o, func() error { return os.Rename(link, v.source) })
}

// replaceWhole puts a new directory or archive in the place of the old.
func (o *origin) replaceWhole(files tree) error {
	fresh := aside(o.path)
	if err := o.writeAt(fresh, files); err != nil {
		return err
	}
	return o.states.change(files, func() error {
		return unix.Renameat2(unix.AT_FDCWD, fresh, unix.AT_FDCWD, o.path, unix.RENAME_EXCHANGE)
	})
}

// edit changes the state by change, which apply carries out.
func (o *origin) edit(change func(tree), apply func() error) error {
	files := maps.Clone(o.states.present())
	change(files)
	return o.states.change(files, apply)
}

func (o *origin) file(name string) string { return filepath.Join(o.path, name) }

// put adds a file, or replaces it by another inode.
func (o *origin) put(name string, c content) error {
	fresh := aside(o.path)
	if err := writeFile(fresh, c); err != nil {
		return err
	}
	return o.edit(func(t tree) { t[name] = c }, func() error { return os.Rename(fresh, o.file(name)) })
}

// rewrite changes a file in place, unless another version shares its inode.
func (o *origin) rewrite(name string) error {
	c := o.states.present()[name]
	var st unix.Stat_t
	if err := unix.Stat(o.file(name), &st); err != nil {
		return err
	}
	if st.Nlink > 1 {
		return o.put(name, newContent(c.size))
	}
	c.stamp = lastStamp.Add(1)
	return o.edit(func(t tree) { t[name] = c }, func() error {
		f, err := os.OpenFile(o.file(name), os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		_, err = f.Write(c.header()[:4])
		// The kernel's own time for the write may be that of the one before, and is set before the bytes are.
		return errors.Join(err, f.Close(), os.Chtimes(o.file(name), time.Time{}, time.Now()))
	})
}

func (o *origin) rename(from, to string) error {
	move := func(t tree) {
		t[to] = t[from]
		delete(t, from)
	}
	return o.edit(move, func() error { return os.Rename(o.file(from), o.file(to)) })
}

func (o *origin) remove(name string) error {
	return o.edit(func(t tree) { delete(t, name) }, func() error { return os.Remove(o.file(name)) })
}

// writeAt writes files at path, in the origin's format.
func (o *origin) writeAt(path string, files tree) error {
	if !o.archive {
		return writeDirectory(path, files)
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	switch {
	case strings.HasSuffix(o.path, ".zip"):
		err = writeZip(f, files)
	case strings.HasSuffix(o.path, ".gz"):
		err = writeGzippedTar(f, files)
	default:
		err = writeTar(f, files)
	}
	return errors.Join(err, f.Close())
}

func writeContent(w io.Writer, c content) error {
	if _, err := w.Write(c.header()); err != nil {
		return err
	}
	_, err := w.Write(c.noise())
	return err
}

func writeFile(path string, c content) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(writeContent(f, c), f.Close())
}

func writeDirectory(path string, files tree) (err error) {
	for _, dir := range treeDirs {
		err = errors.Join(err, os.MkdirAll(filepath.Join(path, dir), 0o755))
	}
	for name, c := range files {
		err = errors.Join(err, writeFile(filepath.Join(path, name), c))
	}
	return err
}

func writeTar(w io.Writer, files tree) (err error) {
	archive := tar.NewWriter(w)
	for _, name := range files.names() {
		header := &tar.Header{Name: name, Mode: 0o644, Size: int64(files[name].size), ModTime: time.Now()}
		err = errors.Join(err, archive.WriteHeader(header), writeContent(archive, files[name]))
	}
	return errors.Join(err, archive.Close())
}

func writeGzippedTar(w io.Writer, files tree) error {
	stream, err := gzip.NewWriterLevel(w, gzip.NoCompression)
	if err != nil {
		return err
	}
	return errors.Join(writeTar(stream, files), stream.Close())
}

func writeZip(w io.Writer, files tree) error {
	archive := zip.NewWriter(w)
	for _, name := range files.names() {
		member, err := archive.CreateHeader(&zip.FileHeader{Name: name, Method: zip.Store})
		if err != nil {
			return err
		}
		if err := writeContent(member, files[name]); err != nil {
			return err
		}
	}
	return archive.Close()
}
