package testtree

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
)

// Flat is a dataset of equal files, one level of directories deep. Every byte
// follows from the seed, the file and the offset, so a reader can check what it
// gets without a second copy.
type Flat struct {
	Files  int
	Size   int64
	PerDir int // files in a directory; 0 means 1000
	Seed   uint64
}

// FilesPerDir is PerDir or its default.
func (f Flat) FilesPerDir() int {
	if f.PerDir > 0 {
		return f.PerDir
	}
	return 1000
}

// Dirs is the number of directories below the root.
func (f Flat) Dirs() int { return (f.Files + f.FilesPerDir() - 1) / f.FilesPerDir() }

// Bytes is the size of all files.
func (f Flat) Bytes() int64 { return int64(f.Files) * f.Size }

// DirName names directory d.
func (Flat) DirName(d int) string { return fmt.Sprintf("d%07d", d) }

// FileName names file i within its directory.
func (Flat) FileName(i int) string { return fmt.Sprintf("f%08d", i) }

// Path is file i's path from the root.
func (f Flat) Path(i int) string { return f.DirName(i/f.FilesPerDir()) + "/" + f.FileName(i) }

func mix(x uint64) uint64 {
	x = (x ^ x>>31) * 0xd6e8feb86659fd93
	return x ^ x>>32
}

// Fill puts into buf what file i holds at off. The content does not compress.
// Under the race detector, watching each word would be much of a test's time.
//
//go:norace
func (f Flat) Fill(buf []byte, i int, off int64) {
	const step = 0x9e3779b97f4a7c15
	x := mix(mix(f.Seed+step)+uint64(i)) + uint64(off/8)*step
	var word [8]byte
	if skip := off % 8; skip != 0 {
		binary.LittleEndian.PutUint64(word[:], mix(x))
		buf = buf[copy(buf, word[skip:]):]
		x += step
	}
	for ; len(buf) >= 8; buf, x = buf[8:], x+step {
		binary.LittleEndian.PutUint64(buf, mix(x))
	}
	binary.LittleEndian.PutUint64(word[:], mix(x))
	copy(buf, word[:])
}

// Check reports whether data is what file i holds at off.
func (f Flat) Check(data []byte, i int, off int64) error {
	if end := off + int64(len(data)); end > f.Size {
		return fmt.Errorf("%s: data up to %d in a file of %d bytes", f.Path(i), end, f.Size)
	}
	var want [4096]byte
	for len(data) > 0 {
		n := min(len(data), len(want))
		f.Fill(want[:n], i, off)
		if !bytes.Equal(data[:n], want[:n]) {
			return fmt.Errorf("%s: wrong byte at %d", f.Path(i), off+int64(firstDifference(data[:n], want[:n])))
		}
		data, off = data[n:], off+int64(n)
	}
	return nil
}

// CheckFile reads file i under root and checks its length and every byte.
func (f Flat) CheckFile(root string, i int) error {
	data, err := os.ReadFile(filepath.Join(root, f.Path(i)))
	if err != nil {
		return err
	}
	if int64(len(data)) != f.Size {
		return fmt.Errorf("%s: read %d bytes, want %d", f.Path(i), len(data), f.Size)
	}
	return f.Check(data, i, 0)
}

// CheckAll checks every file under root.
func (f Flat) CheckAll(root string) error {
	for i := range f.Files {
		if err := f.CheckFile(root, i); err != nil {
			return err
		}
	}
	return nil
}

// Write makes the dataset under root, which it creates.
func (f Flat) Write(root string) error {
	if err := os.MkdirAll(root, 0o755); err != nil {
		return err
	}
	for d := range f.Dirs() {
		if err := os.MkdirAll(filepath.Join(root, f.DirName(d)), 0o755); err != nil {
			return err
		}
	}
	buf := make([]byte, min(f.Size, 1<<20))
	for i := range f.Files {
		if err := f.writeFile(filepath.Join(root, f.Path(i)), i, buf); err != nil {
			return err
		}
	}
	return nil
}

func (f Flat) writeFile(path string, i int, buf []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	defer file.Close()
	for off := int64(0); off < f.Size; off += int64(len(buf)) {
		part := buf[:min(int64(len(buf)), f.Size-off)]
		f.Fill(part, i, off)
		if _, err := file.Write(part); err != nil {
			return err
		}
	}
	return file.Close()
}
