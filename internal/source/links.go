package source

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stagefs/internal/config"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/text"
)

const (
	maxHops   = 40 // links in one path, as in the kernel
	maxGrafts = 8  // links to directories that are followed inside one another
)

// ErrOwnDirectory refuses a path into the daemon's mount or cache.
var ErrOwnDirectory = errors.New("leads into the daemon's own directories")

// resolver follows a path one name at a time, so that it never enters the
// daemon's own mount, where the daemon would wait for itself.
type resolver struct {
	set      *Set
	searched []string // the directories in which a name was looked up
	stuck    string   // the path that could not be found
	// unmounted says that stuck lies behind an automount that exists, and that failed.
	unmounted bool
}

// Resolve returns the real path of an absolute one. It may block on the NAS, but never on the daemon's own mount.
func (s *Set) Resolve(path string) (string, error) { return (&resolver{set: s}).resolve("/", path) }

// CheckOutside returns ErrOwnDirectory if a path, which need not exist, now leads into the daemon's own directories.
func (s *Source) CheckOutside(path string) error {
	if _, err := s.set.Resolve(path); errors.Is(err, ErrOwnDirectory) {
		return err
	}
	return nil
}

// step looks up the last name of a real path, and returns its target if it is a link.
func (r *resolver) step(path string) (target string, isLink bool, err error) {
	dirfd, err := openReal(filepath.Dir(path), lookupFlags)
	if err != nil {
		return "", false, err
	}
	defer unix.Close(dirfd)
	st, err := statx(dirfd, filepath.Base(path), 0)
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFLNK {
		return "", false, err
	}
	target, err = readlink(dirfd, filepath.Base(path))
	return target, true, err
}

func (r *resolver) resolve(from, path string) (string, error) {
	at, pending := from, strings.Split(path, "/")
	if filepath.IsAbs(path) {
		at = "/"
	}
	for hops := 0; len(pending) > 0; {
		name := pending[0]
		pending = pending[1:]
		if name == "" || name == "." {
			continue
		}
		r.searched = append(r.searched, at)
		next := filepath.Join(at, name)
		if r.set.avoided(next) {
			return "", fault.NotFound.Errorf("%s %w", text.Printable(path), ErrOwnDirectory)
		}
		target, isLink, err := r.step(next)
		if err != nil && !isLink {
			r.stuck = filepath.Join(next, filepath.Join(pending...))
			r.unmounted = r.set.triggerFailed(next, err)
			if r.set.knownKeyFailed(next, err) {
				err = errUnmounted
			}
			return "", Error("find", r.stuck, err)
		}
		if !isLink {
			at = next
			continue
		}
		hops++
		if hops > maxHops {
			err = unix.ELOOP
		}
		if err != nil {
			return "", Error("follow", next, err)
		}
		if filepath.IsAbs(target) {
			at = "/"
		}
		pending = append(strings.Split(target, "/"), pending...)
	}
	return at, nil
}

// StaysInside reports whether a link's text alone shows that it does not leave
// a tree in which its directory lies at the given depth.
func StaysInside(target string, depth int) bool {
	if filepath.IsAbs(target) {
		return false
	}
	descended := false
	for name := range strings.SplitSeq(target, "/") {
		switch name {
		case "", ".":
		case "..":
			depth--
			if depth < 0 || descended {
				return false
			}
		default:
			descended = true
		}
	}
	return true
}

// viaLink reports whether a directory on the way to a target that StaysInside may be a link, which could leave after all.
func (t *Tree) viaLink(at, target string) bool {
	for name := range strings.SplitSeq(filepath.Dir(filepath.Clean(target)), "/") {
		at = filepath.Join(at, name)
		if name == "." || name == ".." {
			continue
		}
		link, err := t.remembered(&t.isLink, at, func() (bool, error) {
			t.Ops[OpStat].Add(1)
			st, err := t.Source.set.lstat(at, 0)
			return st.Mode&unix.S_IFMT == unix.S_IFLNK, err
		})
		if link || err != nil {
			return true
		}
	}
	return false
}

// remembered returns what facts has on a directory, or else finds it out.
func (t *Tree) remembered(facts *map[string]bool, dir string, find func() (bool, error)) (bool, error) {
	t.mu.Lock()
	fact, known := (*facts)[dir]
	t.mu.Unlock()
	if known {
		return fact, nil
	}
	fact, err := find()
	if err != nil {
		return false, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if *facts == nil || len(*facts) >= 4096 {
		*facts = map[string]bool{}
	}
	(*facts)[dir] = fact
	return fact, nil
}

// follow decides what a link in dir becomes. One that stays in the version is
// kept. One that comes back into it is made relative. One that leads under a
// configured source is replaced by its target. Any other is kept and marked.
func (t *Tree) follow(dir Where, link manifest.Attr, uncached bool) (manifest.Attr, error) {
	home := dir.Grafts[len(dir.Grafts)-1].Real
	if StaysInside(link.Target, strings.Count(dir.Real, "/")-strings.Count(home, "/")) && !t.viaLink(dir.Real, link.Target) {
		return link, nil
	}
	r := resolver{set: t.Source.set}
	target, err := r.resolve(dir.Real, link.Target)
	t.Ops[OpStat].Add(int64(len(r.searched)))
	if fault.Of(err) == fault.Unavailable {
		return link, err
	}
	outside := func(path string) bool { return !config.Within(path, home) }
	if !filepath.IsAbs(link.Target) && !slices.ContainsFunc(r.searched, outside) && (err != nil || !outside(target)) {
		return link, nil
	}
	kept := link
	kept.Leaves = true
	if err != nil {
		// That a target under a source cannot be reached may say more of this user, or of this moment, than of the link.
		src := t.Source.set.covering(r.stuck)
		if src == nil {
			return kept, nil
		}
		if r.unmounted {
			return link, Error("find", r.stuck, errUnmounted)
		}
		kept.Refused = fault.Of(err) == fault.Permission
		if err = unlessAbsent(src.absent(err)); errors.As(err, new(NeverSeenError)) {
			err = nil
		}
		return kept, err
	}
	for _, g := range dir.Grafts {
		if rest, ok := Below(g.Real, target); ok {
			link.Target, err = filepath.Rel("/"+dir.Rel, filepath.Join("/", g.Rel, rest))
			link.Size = int64(len(link.Target))
			return link, err
		}
	}
	encloses := func(g Graft) bool { return config.Within(g.Real, target) }
	if len(dir.Grafts) > maxGrafts || slices.ContainsFunc(dir.Grafts, encloses) || !t.mayFollow(dir.Real, link.Target, target) {
		return kept, nil
	}
	a, err := t.describePath(target, uncached)
	if err != nil || !a.IsDir() && !a.IsFile() {
		return kept, unlessAbsent(err)
	}
	a.Via = target
	if a.IsFile() {
		a.Nlink = 1
	}
	return a, t.guard(&a, r.searched)
}

// guard hides a link's target if a directory on the way to it may refuse a user whom the version admits.
func (t *Tree) guard(a *manifest.Attr, way []string) error {
	if !t.Source.set.Shared {
		return nil
	}
	var closed []string
	for _, dir := range way {
		open, err := t.admitsAll(dir)
		if err != nil {
			return err
		}
		if !open {
			closed = append(closed, dir)
		}
	}
	if len(closed) > 0 {
		a.Hidden = true
		a.Class = classOf(a, manifest.AppendUints([]byte(strings.Join(append(closed, a.ACL), "\x00")), a.Class))
	}
	return nil
}

// admitsAll reports whether everyone who can enter the version can search dir.
func (t *Tree) admitsAll(dir string) (bool, error) {
	if config.Within(t.Real, dir) {
		return true, nil
	}
	return t.remembered(&t.reachable, dir, func() (open bool, err error) {
		a, err := t.Restat(dir)
		open = a.Mode&0o111 == 0o111 && a.ACL == "" && a.Class == 0
		if err == nil && !open {
			var root manifest.Attr
			root, err = t.Restat(t.Real)
			open = a.SameAccess(&root)
		}
		return open, err
	})
}

// Forget drops what the tree remembers of the directories on the ways to links' targets.
func (t *Tree) Forget() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.reachable, t.isLink = nil, nil
}
