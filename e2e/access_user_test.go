package e2e

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"stagefs/internal/testkit/harness"
)

const labGroup, guestGroup = 4200, 4300

var (
	labOwner    = harness.User{UID: 4101, GID: 4101}
	labMember   = harness.User{UID: 4102, GID: 4102, Groups: []uint32{labGroup}}
	labPrimary  = harness.User{UID: 4103, GID: labGroup}
	labGuest    = harness.User{UID: 4104, GID: 4104, Groups: []uint32{guestGroup}}
	labStranger = harness.User{UID: 4105, GID: 4105}
)

// asLabUser calls f on a thread that has the user's identity.
func asLabUser(u harness.User, f func()) {
	call := func(trap, a, b uintptr) {
		if _, _, errno := unix.RawSyscall(trap, a, b, 0); errno != 0 { // the saved ID stays root's
			panic(errno)
		}
	}
	setGroups := func(groups []uint32) {
		if _, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(groups)), uintptr(unsafe.Pointer(unsafe.SliceData(groups))), 0); errno != 0 {
			panic(errno)
		}
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	setGroups(u.Groups)
	call(unix.SYS_SETRESGID, uintptr(u.GID), uintptr(u.GID))
	call(unix.SYS_SETRESUID, uintptr(u.UID), uintptr(u.UID))
	defer func() {
		call(unix.SYS_SETRESUID, 0, 0)
		call(unix.SYS_SETRESGID, 0, 0)
		setGroups(nil)
	}()
	f()
}

const labRefused = "refused"

// labTry lists, stats or reads a path as a user, and returns what that shows.
func labTry(u harness.User, op, path string) (seen string) {
	var err error
	asLabUser(u, func() {
		switch op {
		case "list":
			var entries []fs.DirEntry
			entries, err = os.ReadDir(path)
			for _, e := range entries {
				seen += e.Name() + " "
			}
		case "stat":
			var info fs.FileInfo
			if info, err = os.Stat(path); err == nil && info.IsDir() {
				seen = "a directory"
			} else if err == nil {
				seen = fmt.Sprint(info.Size(), " bytes")
			}
		default:
			var data []byte
			data, err = os.ReadFile(path)
			seen = string(data)
		}
	})
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, fs.ErrNotExist) {
		return labRefused
	} else if err != nil {
		return "error: " + err.Error()
	}
	return strings.TrimSpace(seen)
}

func (n *node) wantRead(u harness.User, path, want string) {
	n.t.Helper()
	if got := labTry(u, "read", path); got != want {
		n.t.Fatalf("user %d reading %s: %q, want %q", u.UID, path, got, want)
	}
}

// own gives a path on the NAS to the lab's owner and group.
func (n *node) own(path string, mode uint32) {
	n.t.Helper()
	path = n.nas.BackingPath(path)
	n.must(os.Chown(path, int(labOwner.UID), labGroup), unix.Chmod(path, mode))
}

// labACL is one named entry of a POSIX ACL, and the mask.
type labACL struct {
	group      bool
	id         uint32
	bits, mask uint16
}

// setACL adds an entry to what a path's mode says.
func (n *node) setACL(path string, mode uint32, e labACL) {
	n.t.Helper()
	n.own(path, mode)
	const none = ^uint32(0)
	entries := [][3]uint32{{1, mode >> 6 & 7, none}, {2, uint32(e.bits), e.id}, {4, mode >> 3 & 7, none}, {0x10, uint32(e.mask), none}, {0x20, mode & 7, none}}
	if e.group {
		entries[1][0] = 8
	}
	slices.SortFunc(entries, func(a, b [3]uint32) int { return int(a[0]) - int(b[0]) })
	value := binary.LittleEndian.AppendUint32(nil, 2)
	for _, entry := range entries {
		value = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(value, entry[0]|entry[1]<<16), entry[2])
	}
	n.must(unix.Setxattr(n.nas.BackingPath(path), "system.posix_acl_access", value, 0))
}

// denyByNFS4 has the server refuse a user, with an NFSv4 ACL that says so.
func (n *node) denyByNFS4(path string, u harness.User) {
	const allow, deny, readAndSearch = 0, 1, 0x21
	value := binary.BigEndian.AppendUint32(nil, 2)
	for _, ace := range []struct {
		kind uint32
		who  string
	}{{deny, fmt.Sprint(u.UID)}, {allow, "EVERYONE@"}} {
		for _, word := range []uint32{ace.kind, 0, readAndSearch, uint32(len(ace.who))} {
			value = binary.BigEndian.AppendUint32(value, word)
		}
		value = append(append(value, ace.who...), make([]byte, -len(ace.who)&3)...)
	}
	n.nas.SetNFS4ACL(path, value)
	n.nas.Deny(path, u.UID)
}
