package fusefs

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// Whatever can wait for this server's own answers is done by a helper, a short
// run of the same binary. A thread of the server that waited so could not be
// killed, and would keep the cache locked against the successor who could answer.

const (
	helperName  = "stagefs-helper"
	helpMount   = "mount"   // PATH NODE
	helpAttach  = "attach"  // PATH NODE, with a detached mount in place of the connection
	helpMove    = "move"    // PATH NODE, with a detached image in place of the connection
	helpClone   = "clone"   // PATH DEVICE, with a socket in place of the connection
	helpUnmount = "unmount" // PATH
	helpBusy    = "busy"    // PATH
	helpUsers   = "users"   // GENERATION DEVICE MOUNT
	helpNotify  = "notify"  // messages for the kernel on standard input
	helpReach   = "reach"   // PATH NODE MOUNT SHARED
	helpVisit   = "visit"   // SHARED, with paths on standard input
	helpWarm    = "warm"    // PATH WHAT-TO-READ READ-ACLS SHARED

	helperDevice = 3
	batchSize    = 128 << 10
	helperLimit  = 5 * time.Second
	// killLimit is how long a helper that was killed gets to finish its system call.
	killLimit = 100 * time.Millisecond
	// helperGID keeps a root helper's requests out of the metrics.
	helperGID = 1<<32 - 3
)

// lender has a descriptor, which stays open while fn runs.
type lender interface {
	use(fn func(fd int) error) error
}

// descriptor lends itself.
type descriptor int

func (d descriptor) use(fn func(fd int) error) error { return fn(int(d)) }

// help runs a helper, whose exit code is an errno. It gets a descriptor unless from is nil.
// One that makes requests must not get its connection's: should the daemon die,
// that helper would wait for good on a connection which only it keeps alive.
func (s *Server) help(ctx context.Context, from lender, input io.Reader, args ...string) error {
	runtime.LockOSThread() // the helper is killed when the thread that started it ends
	defer runtime.UnlockOSThread()
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: append([]string{helperName}, args...), Dir: "/",
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL},
	}
	feed, err := startHelper(cmd, from)
	if err != nil {
		return fmt.Errorf("starting a helper to %s: %w", args[0], err)
	}
	exited := make(chan error, 1)
	go func() {
		var err error
		if input != nil {
			_, err = io.Copy(feed, input)
		}
		_ = feed.Close()
		if failed := cmd.Wait(); failed != nil {
			if err = failed; cmd.ProcessState.ExitCode() > 0 {
				err = unix.Errno(cmd.ProcessState.ExitCode())
			}
		}
		exited <- err
	}()
	select {
	case err = <-exited:
	case <-ctx.Done():
		// A notification that waits for a lock is left to arrive late.
		err = context.Cause(ctx)
		if args[0] != helpNotify {
			_ = cmd.Process.Kill()
			select {
			case <-exited: //nolint:errcheck // it says no more than that the helper was killed
			case <-time.After(killLimit):
			}
		}
	}
	if err != nil {
		return fmt.Errorf("helper to %s: %w", args[0], err)
	}
	return nil
}

func startHelper(cmd *exec.Cmd, from lender) (feed io.WriteCloser, err error) {
	if from != nil {
		// A copy, since os.File would close the original. Its blocking mode stays as it is.
		var fd int
		if err := from.use(func(original int) (err error) {
			fd, err = unix.FcntlInt(uintptr(original), unix.F_DUPFD_CLOEXEC, 0)
			return err
		}); err != nil {
			return nil, err
		}
		cmd.ExtraFiles = []*os.File{os.NewFile(uintptr(fd), "/dev/fuse")}
		defer cmd.ExtraFiles[0].Close()
	}
	if feed, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	return feed, cmd.Start()
}

// goUncounted takes helperGID. The change cancels the signal for the daemon's death, so that is asked for again.
func goUncounted() {
	parent := os.Getppid()
	runtime.LockOSThread()
	_ = syscall.Setegid(helperGID) // or else its requests count
	_ = unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0)
	if os.Getppid() != parent {
		os.Exit(int(unix.ESRCH))
	}
}

func (s *Server) sharedArg() string { return strconv.FormatBool(s.opt.Shared) }

// goUncountedIfShared takes sharedArg. A private mount admits only its owner's exact IDs.
func goUncountedIfShared(shared string) {
	if shared == "true" {
		goUncounted()
	}
}

// RunHelper does a helper's work and exits, if the process was started as one.
func RunHelper() {
	if len(os.Args) < 2 || os.Args[0] != helperName {
		return
	}
	var err error
	switch args := os.Args[2:]; {
	case os.Args[1] == helpMount && len(args) == 2:
		err = mountOver(args[0], args[1], func(dir int) error {
			return mountDirectly(helperDevice, "/proc/self/fd/"+strconv.Itoa(dir), true)
		})
	case os.Args[1] == helpAttach && len(args) == 2:
		goUncounted()
		err = mountOver(args[0], args[1], attachAliasRoot)
	case os.Args[1] == helpMove && len(args) == 2:
		goUncounted()
		err = mountOver(args[0], args[1], moveMount)
	case os.Args[1] == helpClone && len(args) == 2:
		goUncounted()
		err = sendClone(args[0], args[1])
	case os.Args[1] == helpUnmount && len(args) == 1:
		err = unix.Unmount(args[0], unix.UMOUNT_NOFOLLOW)
	case os.Args[1] == helpBusy && len(args) == 1:
		err = checkMountIdle(args[0])
	case os.Args[1] == helpUsers && len(args) == 3:
		err = searchProcesses(args[0], args[1], args[2])
	case os.Args[1] == helpWarm && len(args) == 4:
		goUncountedIfShared(args[3])
		warmTree(args[0], warmReads(args[1]), args[2] == "true")
	case os.Args[1] == helpReach && len(args) == 4:
		goUncountedIfShared(args[3])
		err = reach(args[0], args[1], args[2])
	case os.Args[1] == helpVisit && len(args) == 1:
		goUncountedIfShared(args[0])
		err = visit(os.Stdin)
	default:
		err = forward(os.Stdin)
	}
	errno, ok := errors.AsType[unix.Errno](err)
	if err != nil && !ok {
		errno = unix.EIO
	}
	os.Exit(int(errno))
}

// checkMountIdle returns EBUSY if the mount at path is in use. Of one that is not, MNT_EXPIRE only
// sets a mark. Opening it with O_PATH clears the last mark, and sends no request that would count as use.
func checkMountIdle(path string) error {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	_ = unix.Close(fd)
	if err := unix.Unmount(path, unix.MNT_EXPIRE|unix.UMOUNT_NOFOLLOW); !errors.Is(err, unix.EAGAIN) {
		return err
	}
	return nil
}

// mountOver mounts on the directory at path, if that is still the given node or the node is 0.
func mountOver(path, node string, mount func(dir int) error) error {
	dir, err := unix.Open(path, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	var st unix.Stat_t
	if err == nil {
		err = unix.Fstat(dir, &st)
	}
	if err != nil {
		return err
	} else if node != "0" && strconv.FormatUint(st.Ino, 10) != node {
		return unix.ESTALE
	}
	return mount(dir)
}

// forward writes each message to the kernel, in no particular order. The kernel
// ignores those about what it does not have cached.
func forward(from *os.File) error {
	_, _ = unix.FcntlInt(from.Fd(), unix.F_SETPIPE_SZ, 1<<20)
	in := bufio.NewReaderSize(from, batchSize)
	var reading sync.Mutex
	var writers errgroup.Group
	for range min(runtime.NumCPU(), 4) {
		writers.Go(func() (err error) {
			for batch := []byte(nil); ; {
				reading.Lock()
				batch, err = readBatch(in, batch[:0])
				reading.Unlock()
				if err != nil || len(batch) == 0 {
					return err
				}
				for rest := batch; len(rest) > 0; rest = rest[binary.NativeEndian.Uint32(rest):] {
					if _, err := unix.Write(helperDevice, rest[:binary.NativeEndian.Uint32(rest)]); err != nil && !errors.Is(err, unix.ENOENT) {
						return err
					}
				}
			}
		})
	}
	return writers.Wait()
}

// readBatch appends whole messages to batch, and none at the end of the input.
func readBatch(in *bufio.Reader, batch []byte) ([]byte, error) {
	for len(batch) < batchSize {
		head, err := in.Peek(4)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		at, size := len(batch), int(binary.NativeEndian.Uint32(head))
		batch = slices.Grow(batch, size)[:at+size]
		if _, err := io.ReadFull(in, batch[at:]); err != nil {
			return nil, err
		}
	}
	return batch, nil
}
