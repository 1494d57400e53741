// Package testtree makes trees for tests and compares a mount with its source.
// The same seed gives the same tree.
package testtree

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Random is a tree with one of everything that a file system must keep: any
// byte in a name, modes, owners (when made by root), nanosecond times, symbolic
// and hard links, empty, sparse and large files, FIFOs and sockets. No link
// leaves the tree, and its maker can read all of it.
type Random struct {
	Seed      uint64
	Entries   int  // 0 means 120; from 20 on, every kind is present
	NoSpecial bool // no FIFOs or sockets
	Public    bool // owned by its maker and readable by all
}

type grower struct {
	Random
	rng         *rand.Rand
	root        string
	dirs, files []string // relative to root
	made        []string // all but hard links, parents first
}

// Write makes the tree under root, which it creates with mode 0755.
func (r Random) Write(root string) error {
	if r.Entries == 0 {
		r.Entries = 120
	}
	if err := os.MkdirAll(root, 0o755); err != nil {
		return err
	}
	g := &grower{Random: r, rng: rand.New(rand.NewPCG(r.Seed, 1)), root: root, dirs: []string{"."}}
	for i := range r.Entries {
		if err := g.add(i); err != nil {
			return fmt.Errorf("random tree %d: %w", r.Seed, err)
		}
	}
	for _, rel := range slices.Backward(g.made) {
		if err := g.decorate(filepath.Join(root, rel)); err != nil {
			return fmt.Errorf("random tree %d: %w", r.Seed, err)
		}
	}
	return g.date(root)
}

func pick[T any](rng *rand.Rand, from []T) T { return from[rng.IntN(len(from))] }

var awkward = []string{" ", "-rf", "a\nb", "tab\t", `back\slash`, `"'`, "\xff\xfe", "é", "e\u0301", "日本", "%s%00", "*?[", "$(x)", "..", ".", "\x1b[2J", "@"}

// name is unique because it ends in the entry's number.
func (g *grower) name(i int, long bool) string {
	suffix := fmt.Sprintf("_%d", i)
	switch kind := g.rng.IntN(10); {
	case kind == 0 && long:
		return strings.Repeat("n", 255-len(suffix)) + suffix
	case kind < 3:
		return pick(g.rng, awkward) + suffix
	case kind < 6:
		raw := make([]byte, 1+g.rng.IntN(16))
		for j := range raw {
			raw[j] = byte(1 + g.rng.IntN(255))
		}
		return strings.ReplaceAll(string(raw), "/", "\x01") + suffix
	}
	return "plain" + suffix
}

func (g *grower) add(i int) error {
	const kinds = 20
	kind := i
	if i >= kinds {
		kind = g.rng.IntN(kinds)
	}
	isDir := kind == 1 || kind == 2 || kind == 3
	parent := pick(g.rng, g.dirs)
	rel := filepath.Join(parent, g.name(i, !isDir))
	path := filepath.Join(g.root, rel)
	if kind == 4 {
		return os.Link(filepath.Join(g.root, pick(g.rng, g.files)), path)
	}
	g.made = append(g.made, rel)
	switch {
	case isDir:
		g.dirs = append(g.dirs, rel)
		return os.Mkdir(path, 0o755)
	case kind == 5:
		target, err := filepath.Rel(parent, pick(g.rng, g.made)) // may be the link itself
		if err != nil {
			return err
		}
		return os.Symlink(target, path)
	case kind == 6:
		return os.Symlink("missing "+pick(g.rng, awkward), path)
	case kind == 7 && !g.NoSpecial:
		return unix.Mkfifo(path, 0o644)
	case kind == 8 && !g.NoSpecial:
		return unix.Mknod(path, unix.S_IFSOCK|0o644, 0)
	}
	g.files = append(g.files, rel)
	return g.file(path, i, kind)
}

func (g *grower) file(path string, i, kind int) error {
	near := func(sizes ...int64) int64 { return pick(g.rng, sizes) + g.rng.Int64N(3) - 1 }
	content := Flat{Seed: g.Seed, Size: 1 + g.rng.Int64N(10_000)}
	switch {
	case kind == 9:
		content.Size = 0
	case kind == 10:
		return g.sparse(path, i)
	case kind == 11:
		content.Size = near(2 << 20)
	case i == 12:
		content.Size = 4<<20 + g.rng.Int64N(1<<20)
	case kind == 13, kind == 14:
		content.Size = near(4<<10, 32<<10, 32<<10, 64<<10, 128<<10, 1<<20)
	}
	return content.writeFile(path, i, make([]byte, content.Size))
}

func (g *grower) sparse(path string, i int) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	size := 1 + g.rng.Int64N(3<<20)
	island := make([]byte, 5000)
	Flat{Seed: g.Seed}.Fill(island, i, 0)
	_, err = file.WriteAt(island, g.rng.Int64N(size))
	return errors.Join(err, file.Truncate(size), file.Close())
}

// decorate sets the owner before the mode, since chown clears the set-ID bits.
func (g *grower) decorate(path string) error {
	info, err := os.Lstat(path)
	if err != nil {
		return err
	}
	ids := []int{0, 0, 1000, 54321, 3_000_000}
	uid, gid := pick(g.rng, ids), pick(g.rng, ids)
	if os.Geteuid() == 0 && !g.Public {
		if err := os.Lchown(path, uid, gid); err != nil {
			return err
		}
	}
	mode := pick(g.rng, []uint32{0o644, 0o644, 0o444, 0o755, 0o600, 0o640, 0o400, 0o4755, 0o666})
	public := uint32(0o444)
	if info.IsDir() {
		mode, public = pick(g.rng, []uint32{0o755, 0o755, 0o750, 0o700, 0o2775, 0o1777, 0o711}), 0o555
	}
	if g.Public {
		mode |= public
	}
	if info.Mode()&os.ModeSymlink == 0 {
		if err := unix.Chmod(path, mode); err != nil {
			return &os.PathError{Op: "chmod", Path: path, Err: err}
		}
	}
	return g.date(path)
}

func (g *grower) date(path string) error {
	when := unix.NsecToTimespec(g.rng.Int64N(1_700_000_000e9))
	return unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW)
}
