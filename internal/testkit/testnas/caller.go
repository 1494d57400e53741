package testnas

import (
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const nobody = 65534

// procStatus returns a thread's status by field, or nil if the thread is gone.
// procfs has neither the groups nor the pending signals.
func procStatus(tid uint32) map[string][]string {
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", tid))
	if err != nil {
		return nil
	}
	status := map[string][]string{}
	for line := range strings.Lines(string(data)) {
		key, value, _ := strings.Cut(line, ":")
		status[key] = strings.Fields(value)
	}
	return status
}

// dying reports whether a thread has SIGKILL pending or its process is exiting.
func dying(tid uint32) bool {
	if tid == 0 { // in a PID namespace that the server cannot see
		return false
	}
	status := procStatus(tid)
	if len(status["Tgid"]) == 0 {
		return true
	}
	for _, pending := range slices.Concat(status["SigPnd"], status["ShdPnd"]) {
		if mask, _ := strconv.ParseUint(pending, 16, 64); mask&(1<<(unix.SIGKILL-1)) != 0 {
			return true
		}
	}
	// An io_uring worker can take its SIGKILL and then go on with queued work.
	pid, _ := strconv.Atoi(status["Tgid"][0])
	return exiting(pid)
}

func exiting(pid int) bool {
	const pfExiting = 4
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return true
	}
	stat, err := proc.Stat()
	return err != nil || stat.Flags&pfExiting != 0
}

// groupBook finds callers' supplementary groups, which a FUSE request does not carry.
type groupBook struct {
	mu   sync.Mutex
	last map[fuse.Owner][]uint32
}

// of reads the groups from /proc. That does not show the credentials that an
// io_uring worker has borrowed, so such a caller is taken to have the groups last
// seen on an ordinary thread with its user and group.
func (b *groupBook) of(c fuse.Caller) []uint32 {
	status := procStatus(c.Pid)
	is := func(key string, id uint32) bool {
		return len(status[key]) == 4 && status[key][3] == strconv.FormatUint(uint64(id), 10)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if is("Uid", c.Uid) && is("Gid", c.Gid) {
		var groups []uint32
		for _, field := range status["Groups"] {
			if gid, err := strconv.ParseUint(field, 10, 32); err == nil {
				groups = append(groups, uint32(gid))
			}
		}
		b.last[c.Owner] = groups
	}
	return b.last[c.Owner]
}

// The tags of a POSIX ACL's entries, in the order in which they are stored.
const (
	aclUser       = 0x02
	aclOwnerGroup = 0x04
	aclGroup      = 0x08
)

// permits applies the mode and the ACL, if any, to a user other than root.
func permits(attr *fuse.Attr, acl []byte, uid uint32, groups []uint32, want uint32) bool {
	grants := func(bits uint32) bool { return bits&want == want }
	if uid == attr.Uid {
		return grants(attr.Mode >> 6)
	}
	mask := attr.Mode >> 3 & 7
	if len(acl) < 4 || mask == 0 { // Linux ignores an ACL whose mask is empty
		if slices.Contains(groups, attr.Gid) {
			return grants(mask)
		}
		return grants(attr.Mode)
	}
	inGroup := false
	for entry := range slices.Chunk(acl[4:], 8) {
		tag, id := binary.LittleEndian.Uint16(entry), binary.LittleEndian.Uint32(entry[4:])
		bits := uint32(binary.LittleEndian.Uint16(entry[2:])) & mask
		switch {
		case tag == aclUser && id == uid:
			return grants(bits)
		case tag == aclOwnerGroup && slices.Contains(groups, attr.Gid), tag == aclGroup && slices.Contains(groups, id):
			if grants(bits) {
				return true
			}
			inGroup = true
		}
	}
	return !inGroup && grants(attr.Mode)
}
