package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// fuseSetup holds the facts that tell the causes of a failed mount apart.
type fuseSetup struct {
	openErr      error       // of /dev/fuse, for this user
	mode         fs.FileMode // of /dev/fuse
	moduleLoaded bool
	hasHelper    bool // fusermount3
	root         bool
}

func readFUSESetup() fuseSetup {
	setup := fuseSetup{root: os.Geteuid() == 0}
	device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	setup.openErr = err
	if err == nil {
		_ = device.Close()
	}
	if stat, err := os.Stat("/dev/fuse"); err == nil {
		setup.mode = stat.Mode().Perm()
	}
	types, _ := os.ReadFile("/proc/filesystems")
	setup.moduleLoaded = strings.Contains(string(types), "\tfuse\n")
	for _, name := range []string{"fusermount3", "/usr/bin/fusermount3", "fusermount"} {
		if _, err := exec.LookPath(name); err == nil {
			setup.hasHelper = true
		}
	}
	return setup
}

// fix names the first thing that a mount needs and lacks.
func (s fuseSetup) fix() string {
	const passDevice = "in a container, pass --device /dev/fuse"
	refused := errors.Is(s.openErr, fs.ErrPermission)
	noDriver := errors.Is(s.openErr, syscall.ENODEV) || errors.Is(s.openErr, syscall.ENXIO)
	switch {
	case refused && s.mode != 0o666 && !s.root:
		return fmt.Sprintf("/dev/fuse has mode %04o: as root, run `chmod 0666 /dev/fuse`, and correct any udev rule that narrows it", s.mode)
	case refused:
		return "a device cgroup or a security module forbids /dev/fuse: allow it there; " + passDevice
	case noDriver || s.openErr != nil && !s.moduleLoaded:
		return "as root on the host, run `modprobe fuse`, and name fuse in a file under /etc/modules-load.d"
	case s.openErr != nil:
		return "as root, run `mknod -m 0666 /dev/fuse c 10 229`; " + passDevice
	case s.root:
		return "root needs CAP_SYS_ADMIN to mount; in a container, pass --cap-add SYS_ADMIN"
	case !s.hasHelper:
		return "install the package fuse3"
	}
	return "fusermount3 needs its setuid bit, and a session without no_new_privs"
}
