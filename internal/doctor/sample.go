package doctor

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"stagefs/internal/scratch"
	"stagefs/internal/source"
)

// The sample is small, since doctor may run on every node at once.
const (
	maxSampled   = 64
	sampledInDir = 4
	nobody       = 65534
)

// unmappedOwners are the IDs that NFS clients show for an owner without a name.
var unmappedOwners = []uint32{nobody, 99, 1<<32 - 2}

// entry is a file or directory of a source.
type entry struct {
	path             string
	depth            int // 1 in the source's top level
	mode             fs.FileMode
	readOnlyMount    bool
	unmappedOwner    bool
	opensDespiteMode bool
}

// sample walks a few entries of each directory, depth first. It triggers no automount and enters no stagefs mount.
func sample(top string, mounts []*mountinfo.Info, maxDepth int, deadline time.Time) []entry {
	var entries []entry
	var walk func(dir string, depth int)
	walk = func(dir string, depth int) {
		children, _ := list(dir, sampledInDir)
		for _, child := range children {
			if len(entries) == maxSampled || time.Now().After(deadline) {
				return
			}
			path := filepath.Join(dir, child.Name())
			m := mountOf(mounts, path)
			if m.FSType == "autofs" || m.FSType == mountType {
				continue
			}
			e, ok := inspect(path, m)
			if !ok {
				continue
			}
			e.depth = depth
			entries = append(entries, e)
			if e.mode.IsDir() && depth < maxDepth {
				walk(path, depth+1)
			}
		}
	}
	walk(top, 1)
	return entries
}

// inspect describes a regular file or a directory.
func inspect(path string, m mountinfo.Info) (entry, bool) {
	info, err := os.Lstat(path)
	if err != nil || !info.IsDir() && !info.Mode().IsRegular() {
		return entry{}, false
	}
	owner := info.Sys().(*syscall.Stat_t).Uid
	return entry{
		path: path, mode: info.Mode(),
		readOnlyMount:    hasOption(m.Options, "ro") || hasOption(m.VFSOptions, "ro"),
		unmappedOwner:    strings.HasPrefix(m.FSType, "nfs") && slices.Contains(unmappedOwners, owner),
		opensDespiteMode: opensDespiteMode(path, info.Mode(), owner),
	}, true
}

// opensDespiteMode reports whether a server lets someone else open what only its owner may.
// Root asks as nobody, since an export with no_root_squash refuses root nothing.
func opensDespiteMode(path string, mode fs.FileMode, owner uint32) bool {
	asker := source.Self()
	if asker.UID == 0 {
		asker = source.Identity{UID: nobody, GID: nobody}
	}
	// With a POSIX ACL the group's bits are its mask, so without them it admits no one either.
	if ownerOnly := mode&0o077 == 0; !ownerOnly || owner == asker.UID {
		return false
	}
	if disk, err := scratch.Inspect(path); err != nil || disk.Medium != scratch.Remote {
		return false
	}
	return asker.Do(func() error {
		fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		return unix.Close(fd)
	}) == nil
}
