package publish

import (
	"path/filepath"
	"slices"
	"strings"

	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

// writable finds a part of a version that can still be changed. Whether a mount is read-only takes
// a request, so it keeps only the first entry with write permission, and the first after each link's
// target, which may lie on another mount.
type writable struct {
	paths   []string
	covered bool // paths has an entry since the last link's target
}

func (w *writable) offer(path string, a *manifest.Attr) {
	if a.Via != "" {
		w.covered = false
	}
	// With a POSIX ACL the group's bits are its mask, so they show what any of its entries can grant.
	permitted := (a.IsDir() || a.IsFile()) && a.Mode&0o222 != 0
	if permitted && !w.covered && len(w.paths) < maxProbes {
		w.paths, w.covered = append(w.paths, path), true
	}
}

// first returns a path under root that can be written, or "". It blocks on the NAS.
func (w *writable) first(src *source.Source, root string) string {
	for _, rel := range w.paths {
		if path := filepath.Join(root, rel); !readOnly(src, path) {
			return path
		}
	}
	return ""
}

// readOnly reports whether a path lies in a snapshot or on a read-only mount. A NAS shows its snapshots
// inside a read-write mount, with the modes that the files had, so there only the directory's name tells.
func readOnly(src *source.Source, path string) bool {
	inSnapshot := slices.ContainsFunc(strings.Split(path, "/"), func(name string) bool {
		return slices.Contains([]string{".snapshot", ".snapshots", ".snap", ".zfs"}, name)
	})
	return inSnapshot || src.ReadOnly(path)
}
