package testtree_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stagefs/internal/testkit/testtree"
)

func TestSeedDecidesTheTree(t *testing.T) {
	a, b, other := t.TempDir(), t.TempDir(), t.TempDir()
	if err := errors.Join(testtree.Random{Seed: 1}.Write(a), testtree.Random{Seed: 1}.Write(b), testtree.Random{Seed: 2}.Write(other)); err != nil {
		t.Fatal(err)
	}
	if err := testtree.Compare(a, b); err != nil {
		t.Error(err)
	}
	if testtree.Compare(a, other) == nil {
		t.Error("two seeds gave one tree")
	}
}

func TestCompareNamesEachDifference(t *testing.T) {
	write := func(name, data string) error { return os.WriteFile(name, []byte(data), 0o644) }
	for want, change := range map[string]func() error{
		"content differs at byte 2": func() error { return write("file", "daTa") },
		"size 5":                    func() error { return write("file", "data\x00") },
		"mode":                      func() error { return os.Chmod("file", 0o600) },
		"mtime":                     func() error { return os.Chtimes("file", time.Time{}, time.Unix(1000, 1)) },
		"missing":                   func() error { return os.Remove("file") },
		"not in the source":         func() error { return write("extra", "") },
		"type":                      func() error { return errors.Join(os.Remove("file"), os.Mkdir("file", 0o755)) },
		"target":                    func() error { return errors.Join(os.Remove("link"), os.Symlink("twin", "link")) },
		"a hard link":               func() error { return errors.Join(os.Remove("hard"), write("hard", "data")) },
		"shares inode":              func() error { return errors.Join(os.Remove("twin"), os.Link("file", "twin")) },
	} {
		t.Run(want, func(t *testing.T) {
			source, changed := t.TempDir(), t.TempDir()
			for _, dir := range []string{source, changed} {
				t.Chdir(dir)
				if err := errors.Join(write("file", "data"), write("twin", "data"), os.Link("file", "hard"), os.Symlink("file", "link")); err != nil {
					t.Fatal(err)
				}
			}
			if err := errors.Join(testtree.Compare(source, changed, testtree.SkipTimes), change()); err != nil {
				t.Fatal(err)
			}
			var skip testtree.Skip
			if want != "mtime" {
				skip = testtree.SkipTimes
			}
			if err := testtree.Compare(source, changed, skip); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestFlatContentChecksItself(t *testing.T) {
	flat, root := testtree.Flat{Files: 2, Size: 1<<20 + 13}, t.TempDir()
	if err := errors.Join(flat.Write(root), flat.CheckAll(root)); err != nil {
		t.Fatal(err)
	}
	data, err := os.ReadFile(filepath.Join(root, flat.Path(1)))
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(flat.Check(data[4093:9001], 1, 4093), flat.Check(data[3:5], 1, 3)); err != nil {
		t.Error(err)
	}
	if flat.Check(data, 0, 0) == nil || flat.Check(data[8:], 1, 0) == nil || flat.Check(make([]byte, 8), 1, 0) == nil {
		t.Error("another file's bytes, shifted bytes or zeros passed")
	}
}
