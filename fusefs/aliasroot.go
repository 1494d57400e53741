package fusefs

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
)

// The root of a shared mount is a gate. Linux makes a connection's root inode
// before INIT has turned ACLs on, and recent kernels then never cache its ACL:
// each path that a user walked would cost a request. So what is mounted is the
// alias root, a second inode for the root, which can be looked up only until then.
const (
	aliasRootName = ".stagefs"
	aliasRootNode = 1<<cache.SerialBits - 2
)

// inodesOf returns the IDs under which the kernel may know a node.
func inodesOf(node uint64) []uint64 {
	if node == fuse.FUSE_ROOT_ID {
		return []uint64{node, aliasRootNode}
	}
	return []uint64{node}
}

// detachedMount connects device to a shared mount that is not yet anywhere.
func detachedMount(device int) (int, error) {
	fs, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, fmt.Errorf("fsopen: %w", err)
	}
	defer unix.Close(fs)
	for key, value := range rootOptions(device) {
		err = errors.Join(err, unix.FsconfigSetString(fs, key, value))
	}
	err = errors.Join(err, unix.FsconfigSetString(fs, "source", "stagefs"), unix.FsconfigSetString(fs, "subtype", "stagefs"))
	for flag := range strings.SplitSeq("ro,"+sharedWords, ",") {
		err = errors.Join(err, unix.FsconfigSetFlag(fs, flag))
	}
	if err == nil {
		err = unix.FsconfigCreate(fs)
	}
	if err != nil {
		return -1, fmt.Errorf("fsconfig: %w", err)
	}
	return unix.Fsmount(fs, unix.FSMOUNT_CLOEXEC, mountAttrs)
}

// mountAliasRoot makes the main mount, with its alias root at path. If that fails it leaves nothing behind.
func (s *Server) mountAliasRoot(path string) error {
	device, err := openDevice()
	if err != nil {
		return err
	}
	detached, err := detachedMount(device)
	if err != nil {
		_ = unix.Close(device)
		return err
	}
	greeted := s.startMain(device, false)
	ctx, cancel := context.WithTimeout(s.ctx, 6*helperLimit)
	defer cancel()
	if err = errors.Join(greeted, s.attach(ctx, s.main, detached, path, 0)); err != nil {
		s.main.pause(time.Now())
		s.main.close()
		err = errors.Join(err, ClearDead(path, true))
	}
	return err
}

// attach puts the alias root of a detached mount, which c serves, on the directory at path.
// That must be the given node, unless it is 0. If attach fails the connection ends.
func (s *Server) attach(ctx context.Context, c *conn, detached int, path string, node uint64) error {
	defer unix.Close(detached)
	c.fs.aliasRootVisible.Store(true)
	defer c.fs.aliasRootVisible.Store(false)
	return s.help(ctx, descriptor(detached), nil, helpAttach, path, strconv.FormatUint(node, 10))
}

func (fs *fileSystem) lookupAliasRoot(cancel <-chan struct{}, h *fuse.InHeader, out *fuse.EntryOut) fuse.Status {
	var root fuse.AttrOut
	status := fs.GetAttr(cancel, &fuse.GetAttrIn{InHeader: *h}, &root)
	out.NodeId, out.Attr = aliasRootNode, root.Attr
	out.SetEntryTimeout(forever)
	return status
}

// attachAliasRoot is the helper's part of attach.
func attachAliasRoot(dir int) error {
	tree, found := -1, make(chan error)
	// Before Linux 6.15 a mount can be cloned only while it is in the caller's
	// namespace. This thread's own, which goes with it, hides that from everyone.
	go func() {
		runtime.LockOSThread()
		err := unix.Unshare(unix.CLONE_NEWNS)
		if err == nil {
			err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
		}
		if err == nil {
			err = unix.MoveMount(helperDevice, "", unix.AT_FDCWD, "/", unix.MOVE_MOUNT_F_EMPTY_PATH)
		}
		if err == nil {
			tree, err = unix.OpenTree(helperDevice, aliasRootName, unix.OPEN_TREE_CLONE)
		}
		found <- err
	}()
	if err := <-found; err != nil {
		return fmt.Errorf("finding the alias root: %w", err)
	}
	return unix.MoveMount(tree, "", dir, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}
