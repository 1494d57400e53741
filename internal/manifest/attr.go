// Package manifest describes a captured tree: the attributes of its files, the
// checksums and places of their content, the digest, and the file that holds
// all of it. The index stores the same records, so either can be made from the
// other. docs/format.md gives the layout.
//
// A manifest that decodes is well formed, not trustworthy: who wrote it is the
// reader's concern.
package manifest

import (
	"strings"
	"syscall"
)

// Limits on a tree.
const (
	MaxName = 255
	MaxPath = 4095
	MaxSize = 1 << 46
)

// Time is a file time. It covers the whole range that file systems store.
type Time struct {
	Sec  int64  `json:"sec"`
	Nsec uint32 `json:"nsec"`
}

// Attr is one state of one file of a source.
type Attr struct {
	Mode, UID, GID, Nlink uint32
	Size, Blocks          int64
	Rdev                  uint64
	Atime, Mtime, Ctime   Time

	// Ino is the inode number at the source, or the position in an archive.
	Ino uint64
	// Target is a symbolic link's text.
	Target string
	// Leaves marks a link whose target is outside the version and was not staged.
	Leaves bool
	// Refused marks such a link whose target is under a source, but closed to the user who looked.
	// Only an open generation has these.
	Refused bool
	// Via is the real path of a link's target that stands in the link's place.
	Via string
	// ACL is the value of system.posix_acl_access.
	ACL string
	// Class is not zero when only the source can judge access. Files of one class get the same verdict.
	Class uint64
	// Hidden means that even a stat needs that verdict.
	Hidden bool
}

// Type returns the S_IFMT bits.
func (a *Attr) Type() uint32 { return a.Mode & syscall.S_IFMT }

// IsDir reports whether a is a directory.
func (a *Attr) IsDir() bool { return a.Type() == syscall.S_IFDIR }

// IsFile reports whether a is a regular file.
func (a *Attr) IsFile() bool { return a.Type() == syscall.S_IFREG }

// Same reports whether a and b are the same file in the same state. The device
// is left out, since it changes with each mount and each snapshot; the change
// time is in, since no user can set it.
func (a *Attr) Same(b *Attr) bool {
	return a.Ino == b.Ino && a.Mode == b.Mode && a.UID == b.UID && a.GID == b.GID &&
		a.Mtime == b.Mtime && a.Ctime == b.Ctime && (a.Size == b.Size || a.IsDir())
}

// SameAccess reports whether a and b admit the same users.
func (a *Attr) SameAccess(b *Attr) bool {
	return a.Mode == b.Mode && a.UID == b.UID && a.GID == b.GID && a.ACL == b.ACL && a.Class == b.Class
}

// ValidName reports whether name can be an entry of a directory.
func ValidName(name string) bool {
	return name != "" && name != "." && name != ".." && len(name) <= MaxName && !strings.ContainsAny(name, "/\x00")
}

// Join appends a name to a path relative to a version, whose root is "".
func Join(dir, name string) string {
	if dir == "" {
		return name
	}
	return dir + "/" + name
}
