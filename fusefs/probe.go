package fusefs

import (
	"errors"
	"os"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// Probe mounts an empty directory for a moment, to see what this user gets from
// this kernel. Each result is nil if the feature is there.
func Probe() (mounting, passthrough, resend error) {
	flags, err := offeredFlags()
	if err != nil {
		return err, err, err
	}
	if flags&fuse.CAP_PASSTHROUGH == 0 {
		passthrough = errors.New("the kernel does not offer it")
	} else if !hasSysAdmin() {
		passthrough = errors.New("it needs CAP_SYS_ADMIN")
	}
	if flags&fuse.CAP_HAS_RESEND == 0 {
		resend = errors.New("the kernel does not offer it")
	}
	return nil, passthrough, resend
}

func offeredFlags() (uint64, error) {
	dir, err := os.MkdirTemp("", "stagefs-probe-")
	if err != nil {
		return 0, err
	}
	defer os.Remove(dir)
	device, err := mount(dir, false)
	if err != nil {
		return 0, err
	}
	request := make([]byte, requestSize)
	_, err = unix.Read(device, request)
	_ = unix.Close(device) // first, so that the unmount waits for no answer
	return (*fuse.InitIn)(unsafe.Pointer(&request[0])).Flags64(), errors.Join(err, unmount(dir, false))
}
