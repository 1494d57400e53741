package fusefs

import (
	"context"
	"errors"
	"fmt"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
	"stagefs/internal/manifest"
)

// Open gives errWouldWait if it needs the source and cancel is nil.
func (fs *fileSystem) Open(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	h := &in.InHeader
	if fs.noOpen.Load() {
		return fuse.ENOSYS
	} else if in.Flags&unix.O_ACCMODE != unix.O_RDONLY {
		return fuse.EROFS
	}
	f, status := fs.find(h)
	if status.Ok() && cancel == nil && f.Judged(f.Node, Read) {
		return errWouldWait
	} else if status.Ok() {
		status = fs.allow(cancel, h, &f, &f.Node, Read)
	}
	if !status.Ok() {
		return status
	} else if f.Stale {
		return fuse.Status(unix.ESTALE)
	}
	local, err := f.gen.Local(&f.Node)
	if err == nil && !local {
		if cancel == nil {
			return errWouldWait
		}
		err = fs.missOpen(cancel, h, f)
		count(&f, h, &f.Traffic().Opens, Miss, 1)
	} else {
		count(&f, h, &f.Traffic().Opens, Hit, 1)
	}
	if err != nil {
		return fs.status(err)
	}
	var register func() int32
	if local && f.Large() && fs.server.Passthrough() {
		if fd, ok := f.gen.OpenBacking(&f.Node); ok {
			defer unix.Close(fd)
			register = func() int32 { return fs.server.register(fd) }
		}
	}
	out.Fh, out.BackingID = fs.server.handles.open(h.Unique, h.NodeId, register)
	if out.Fh == 0 {
		return fuse.Status(unix.ENFILE)
	}
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH
	if out.BackingID != 0 {
		out.OpenFlags = fuse.FOPEN_PASSTHROUGH | fuse.FOPEN_NOFLUSH
		f.Traffic().Passthrough.Add(1)
	}
	return fuse.OK
}

func (fs *fileSystem) missOpen(cancel <-chan struct{}, h *fuse.InHeader, f file) error {
	return fs.miss(cancel, h, f.Version, func(ctx context.Context, c Caller) error { return f.Open(ctx, c, &f.Node) })
}

func (fs *fileSystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	if !fs.sealed {
		fs.server.handles.close(in.Fh)
	}
}

// Read answers in full or fails: the kernel takes a short answer for the end of the file.
func (fs *fileSystem) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	h := &in.InHeader
	f, status := fs.find(h)
	if !status.Ok() {
		return nil, status
	}
	start := int64(in.Offset)
	buf = buf[:max(min(int64(len(buf)), f.Size-start), 0)]
	result := Hit
	for done := 0; done < len(buf); {
		piece, off := (start+int64(done))/manifest.PieceSize, int((start+int64(done))%manifest.PieceSize)
		part := buf[done:min(len(buf), done+manifest.PieceSize-off)]
		err := f.gen.ReadPiece(&f.Node, piece, part, off)
		if errors.Is(err, cache.ErrNotLocal) || errors.Is(err, cache.ErrDamaged) {
			result, err = Miss, fs.missRead(cancel, h, f, piece, part, off, err)
		}
		if err != nil {
			return nil, fs.status(err)
		}
		done += len(part)
	}
	if start < manifest.PieceSize && f.Traffic().takeEarlyFetch(f.Serial) {
		result = Miss
	}
	count(&f, h, &f.Traffic().Bytes, result, int64(len(buf)))
	return fuse.ReadResultData(buf), fuse.OK
}

func (fs *fileSystem) missRead(cancel <-chan struct{}, h *fuse.InHeader, f file, piece int64, dst []byte, off int, cause error) error {
	damaged := errors.Is(cause, cache.ErrDamaged)
	if damaged {
		fs.server.opt.Damaged(cause)
	}
	err := fs.miss(cancel, h, f.Version, func(ctx context.Context, c Caller) error { return f.Read(ctx, c, &f.Node, piece, dst, off) })
	if err != nil && damaged {
		return fmt.Errorf("%w, and cannot be fetched again: %w", cause, err)
	}
	return err
}

// register gives the kernel a file to read in a node's place, and returns its ID or 0.
func (s *Server) register(fd int) (id int32) {
	backing := fuse.BackingMap{Fd: int32(fd)}
	err := s.main.use(func(device int) error {
		n, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(device), iocBackingOpen, uintptr(unsafe.Pointer(&backing)))
		if errno != 0 {
			return errno
		}
		id = int32(n)
		return nil
	})
	if (errors.Is(err, unix.EPERM) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.EOPNOTSUPP)) && !s.refused.Swap(true) {
		s.opt.Log.Warn("the kernel refuses passthrough; large files are read through the daemon", "error", err)
	}
	return id
}

func (s *Server) unregister(id int32) {
	// After a takeover the ID may be gone already.
	_ = s.main.use(func(device int) error { return unix.IoctlSetPointerInt(device, iocBackingClose, int(id)) })
}
