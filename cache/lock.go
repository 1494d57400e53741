package cache

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"stagefs/internal/dying"
)

// A cache belongs to the process that has the flock of the file named "lock".
//
// A dying process keeps its flock for as long as one of its threads waits for a
// hung NAS, so the name is then given to a new file. That is safe because the
// process starts no further call, and those under way cannot undo a successor's work:
//
//   - A write into a segment lands in room that is never used again. A successor
//     packs into new segments, and first unlinks those that the index does not know.
//   - A write into a large file has the bytes that belong at its offset.
//   - badger's mappings change only when code runs, and share the successor's page cache.
//   - A call that changes a name or a size waits for nothing but the cache disk,
//     and holds the inode's lock meanwhile, so the successor's calls come after it.

const (
	lockName = "lock"
	// nextLockName is locked by the one process that may replace the lock.
	nextLockName = "lock.next"

	lockPoll = 2 * time.Millisecond
	// dyingGrace is how long a dying holder gets to finish. All but a stuck one do.
	dyingGrace = 250 * time.Millisecond
)

var errLocked = errors.New("the cache is locked")

// foreignLockError says that the lock file is another user's.
type foreignLockError struct{ owner uint32 }

func (e foreignLockError) Error() string { return fmt.Sprintf("belongs to user %d", e.owner) }

// Superseded reports whether Open took the directory from a process that had not finished dying.
func (s *Store) Superseded() bool { return s.superseded }

// takeLock sets s.lock, or returns errLocked if a live process has it for all of wait.
func (s *Store) takeLock(wait time.Duration) (err error) {
	deadline := time.Now().Add(wait)
	nextLook := time.Now()
	suspect := 0 // the dying holder at the last look
	for {
		s.lock, err = lockFile(s.path(lockName))
		if !errors.Is(err, errLocked) {
			return err
		}
		if time.Now().After(nextLook) {
			suspect, err = s.supersede(suspect)
			if !errors.Is(err, errLocked) {
				return err
			}
			nextLook = time.Now().Add(dyingGrace)
		}
		if time.Now().After(deadline) {
			return errLocked
		}
		time.Sleep(lockPoll)
	}
}

// lockFile locks the file that has a name, both before and after the locking.
func lockFile(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	var opened, named unix.Stat_t
	err = unix.Fstat(int(f.Fd()), &opened)
	switch {
	case err != nil:
	case int(opened.Uid) != os.Geteuid():
		err = foreignLockError{opened.Uid}
	case unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil:
		err = errLocked
	case unix.Lstat(path, &named) != nil || named.Ino != opened.Ino:
		err = errLocked
	default:
		return f, nil
	}
	_ = f.Close()
	return nil, err
}

// supersede replaces the lock if suspect still holds it and is dying. Otherwise
// it returns errLocked, and the holder if that is dying.
func (s *Store) supersede(suspect int) (holder int, err error) {
	path, nextPath := s.path(lockName), s.path(nextLockName)
	next, err := lockFile(nextPath)
	if err != nil {
		return 0, errLocked
	}
	defer func() {
		if err != nil {
			_ = os.Remove(nextPath)
			_ = next.Close()
		}
	}()
	var old unix.Stat_t
	if unix.Lstat(path, &old) != nil {
		return 0, errLocked
	}
	holder = lockHolder(old.Ino, next)
	if holder == 0 || !dying.Process(holder) {
		return 0, errLocked
	}
	if holder != suspect {
		return holder, errLocked
	}
	exchange := func() error {
		return unix.Renameat2(unix.AT_FDCWD, nextPath, unix.AT_FDCWD, path, unix.RENAME_EXCHANGE)
	}
	if err := exchange(); err != nil {
		return holder, fmt.Errorf("replacing the lock of process %d, which is stuck while exiting: %w", holder, err)
	}
	// Nobody can open the old file as the lock any more. But the first release keeps it open while
	// it waits, and never looks at the name again, so it would get the cache when the holder has gone.
	if openInLiveProcess(nextPath) {
		if err := exchange(); err != nil {
			return holder, fmt.Errorf("putting the lock back: %w", err)
		}
		return holder, errLocked
	}
	_ = os.Remove(nextPath) // one that stays is used again once it is free
	s.lock, s.superseded = next, true
	s.log.Warn("took the cache over from a process that is stuck while exiting; it ends when the source answers", "pid", holder)
	return holder, nil
}

// lockHolder returns the process that has the flock of an inode, or 0 if none can be seen. beside is a
// file of the same directory that this process has locked: on btrfs, stat gives another device than the kernel's table.
func lockHolder(inode uint64, beside *os.File) int {
	own := flocksIn(fmt.Sprintf("/proc/self/fdinfo/%d", beside.Fd()))
	if len(own) != 1 {
		return 0
	}
	for _, lock := range flocksIn("/proc/locks") {
		if lock.device == own[0].device && lock.inode == strconv.FormatUint(inode, 10) {
			return lock.pid
		}
	}
	return 0
}

// heldLock is a line such as "1: FLOCK ADVISORY WRITE 4242 fe:01:131 0 EOF".
type heldLock struct {
	pid           int
	device, inode string
}

func flocksIn(path string) (locks []heldLock) {
	table, _ := os.ReadFile(path) // without it, no holder is seen
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(strings.TrimPrefix(line, "lock:"))
		if len(fields) < 6 || fields[1] != "FLOCK" || fields[3] != "WRITE" {
			continue
		}
		pid, err := strconv.Atoi(fields[4])
		colon := strings.LastIndexByte(fields[5], ':')
		if err == nil && colon > 0 {
			locks = append(locks, heldLock{pid: pid, device: fields[5][:colon], inode: fields[5][colon+1:]})
		}
	}
	return locks
}

// openInLiveProcess reports whether a process that is not dying has the file at path open.
// It compares names, because a stat of others' descriptors could wait for the NAS.
func openInLiveProcess(path string) bool {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return true
	}
	name, err := os.Readlink("/proc/self/fd/" + strconv.Itoa(fd))
	_ = unix.Close(fd)
	if err != nil {
		return true
	}
	processes, err := procfs.AllProcs()
	if err != nil {
		return true
	}
	return slices.ContainsFunc(processes, func(p procfs.Proc) bool {
		open, _ := p.FileDescriptorTargets() // one that is hidden is another user's, and cannot use this cache
		return slices.Contains(open, name) && !dying.Process(p.PID)
	})
}
