package fusefs

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"stagefs/internal/fault"
	"stagefs/internal/text"
)

const (
	fsType = "fuse.stagefs"
	// The same four flags, as mount(2), fsmount(2) and fusermount3 spell them.
	mountFlags = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOATIME
	mountAttrs = unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOATIME
	mountWords = "ro,nosuid,nodev,noatime"
	// sharedWords open a mount to all users, and have the kernel apply modes and ACLs.
	sharedWords = "allow_other,default_permissions"
	// readAheadKiB lets a sequential reader have READs of the largest size.
	readAheadKiB = "1024"
)

func openDevice() (int, error) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if errors.Is(err, os.ErrPermission) {
		return -1, fault.Permission.Errorf("cannot open /dev/fuse: %w; it should have mode 0666", err)
	} else if err != nil {
		return -1, fmt.Errorf("cannot open /dev/fuse: %w; run `modprobe fuse`, or give the container the device", err)
	}
	return fd, nil
}

// rootOptions make the root a gate from the start: the kernel discards attributes that cross a change of the grants.
func rootOptions(device int) map[string]string {
	return map[string]string{
		"fd": strconv.Itoa(device), "rootmode": strconv.FormatUint(gateMode, 8),
		"user_id": strconv.Itoa(os.Geteuid()), "group_id": strconv.Itoa(os.Getegid()),
	}
}

func mountDirectly(device int, path string, shared bool) error {
	var options []string
	for key, value := range rootOptions(device) {
		options = append(options, key+"="+value)
	}
	if shared {
		options = append(options, sharedWords)
	}
	return unix.Mount("stagefs", path, fsType, mountFlags, strings.Join(options, ","))
}

// mount returns the descriptor of a new connection. Without the privilege it asks fusermount3.
func mount(path string, shared bool) (int, error) {
	device, err := openDevice()
	if errors.Is(err, os.ErrPermission) {
		// Some releases of fusermount open the device as root. Where that fails too, the device is the cause.
		if device, helperErr := mountByFusermount(path, shared); helperErr == nil {
			return device, nil
		}
		return -1, fmt.Errorf("cannot mount %s: %w", text.Printable(path), err)
	}
	if err == nil {
		if err = mountDirectly(device, path, shared); err == nil {
			return device, nil
		}
		_ = unix.Close(device)
	}
	if errors.Is(err, os.ErrPermission) {
		return mountByFusermount(path, shared)
	}
	return -1, fmt.Errorf("cannot mount %s: %w", text.Printable(path), err)
}

func fusermount(extra *os.File, args ...string) error {
	program, err := exec.LookPath("fusermount3")
	for _, other := range []string{"/usr/bin/fusermount3", "fusermount"} {
		if err != nil {
			program, err = exec.LookPath(other)
		}
	}
	if err != nil {
		return errors.New("fusermount3 is needed without root; install the package fuse3")
	}
	cmd := exec.Command(program, args...)
	if extra != nil {
		cmd.Env, cmd.ExtraFiles = []string{"_FUSE_COMMFD=3"}, []*os.File{extra}
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s (%w)", bytes.TrimSpace(out), err)
	}
	return nil
}

func mountByFusermount(path string, shared bool) (int, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(pair[0])
	theirs := os.NewFile(uintptr(pair[1]), "fusermount")
	options := mountWords + ",fsname=stagefs,subtype=stagefs"
	if shared {
		options += "," + sharedWords
	}
	err = fusermount(theirs, "-o", options, "--", path)
	_ = theirs.Close()
	if err != nil {
		return -1, fault.Permission.Errorf("cannot mount %s: %w", text.Printable(path), err)
	}
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := unix.Recvmsg(pair[0], make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	if messages, _ := unix.ParseSocketControlMessage(control[:n]); err == nil && len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) == 1 {
			return fds[0], nil
		}
	}
	return -1, errors.Join(errors.New("fusermount3 gave no descriptor"), err)
}

// unmount detaches a mount with all that lies on it. With force it also fails the requests that wait.
func unmount(path string, force bool) error {
	flags := unix.MNT_DETACH | unix.UMOUNT_NOFOLLOW
	if force {
		flags |= unix.MNT_FORCE
	}
	err := unix.Unmount(path, flags)
	if errors.Is(err, unix.EPERM) {
		err = fusermount(nil, "-u", "-z", "--", path)
	}
	if err != nil {
		return fmt.Errorf("cannot unmount %s: %w", text.Printable(path), err)
	}
	return nil
}

// mounted is what the kernel's table says of a mount. It is empty where there is none.
type mounted struct {
	device          string // major:minor
	ours, aliasRoot bool
}

// mountAt describes the topmost mount at path.
func mountAt(path string) mounted {
	mounts, _ := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != path, false })
	if len(mounts) == 0 {
		return mounted{}
	}
	top := mounts[len(mounts)-1]
	return mounted{device: fmt.Sprintf("%d:%d", top.Major, top.Minor), ours: top.FSType == fsType, aliasRoot: top.Root == "/"+aliasRootName}
}

// IsMountPoint reports whether anything is mounted at a real path.
func IsMountPoint(path string) bool { return mountAt(path).device != "" }

// widenReadAhead works for root alone. Others keep the kernel's 128 KiB.
func widenReadAhead(path string) {
	if m := mountAt(path); m.ours {
		_ = os.WriteFile("/sys/class/bdi/"+m.device+"/read_ahead_kb", []byte(readAheadKiB), 0)
	}
}

// RealPath resolves the links in a path that need not exist, and that may end at a dead mount.
func RealPath(path string) (string, error) {
	path, err := filepath.Abs(path)
	for hops := 0; err == nil && path != "/" && hops < 40; hops++ {
		var dir string
		if dir, err = RealPath(filepath.Dir(path)); err != nil {
			break
		}
		path = filepath.Join(dir, filepath.Base(path))
		target, notLink := os.Readlink(path)
		if notLink != nil {
			break
		}
		path = filepath.Clean(target)
		if !filepath.IsAbs(target) {
			path = filepath.Join(dir, target)
		}
	}
	return path, err
}

// ClearDead removes the stagefs mounts at a real path that nobody serves. One
// that does not answer counts as dead only with stuck; one that does is an error.
func ClearDead(path string, stuck bool) error {
	for {
		if !mountAt(path).ours {
			return nil
		}
		answer := make(chan error, 1)
		go func() { answer <- unix.Statfs(path, new(unix.Statfs_t)) }()
		dead := stuck
		select {
		case err := <-answer:
			dead = errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
		case <-time.After(2 * time.Second):
		}
		if !dead {
			return fault.NoSpace.Errorf("another stagefs serves %s; stop it, or choose another mountpoint", text.Printable(path))
		}
		if err := unmount(path, true); err != nil {
			return err
		}
	}
}
