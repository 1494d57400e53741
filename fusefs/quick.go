package fusefs

import (
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// errWouldWait never reaches the kernel.
const errWouldWait = fuse.EAGAIN

// answerAtOnce answers a RELEASE, an IOCTL, or an OPEN that needs no source, and returns the
// size of the reply or else 0. These are all that a warm epoch asks,
// and for them go-fuse's allocations and its table of interruptible requests are of no use.
func (fs *fileSystem) answerAtOnce(in, out []byte) (size int) {
	request, reply := unsafe.Pointer(&in[0]), (*fuse.OutHeader)(unsafe.Pointer(&out[0]))
	h, status := header(in), fuse.OK
	if h.Opcode != opOpen && h.Opcode != opRelease && h.Opcode != opIoctl {
		return 0
	}
	defer func() {
		if cause := recover(); cause != nil {
			size, status = outHeaderSize, fs.server.panicked(cause)
		}
		*reply = fuse.OutHeader{Length: uint32(size), Status: -int32(status), Unique: h.Unique}
	}()
	if h.Opcode == opIoctl {
		// Python asks of each file that it opens whether it is a terminal, and no answer makes the kernel stop passing that on.
		status = fuse.Status(unix.ENOTTY)
		return outHeaderSize
	}
	if h.Opcode == opRelease {
		fs.Release(nil, (*fuse.ReleaseIn)(request))
		return outHeaderSize
	}
	opened := (*fuse.OpenOut)(unsafe.Pointer(&out[outHeaderSize]))
	*opened = fuse.OpenOut{}
	status = fs.Open(nil, (*fuse.OpenIn)(request), opened)
	switch status {
	case fuse.OK:
		return outHeaderSize + int(unsafe.Sizeof(*opened))
	case errWouldWait:
		return 0
	}
	return outHeaderSize
}
