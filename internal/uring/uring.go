// Package uring is a small binding of Linux's io_uring, with just the
// operations that staging uses.
//
// A Ring belongs to one goroutine that is locked to its thread: the kernel's
// workers belong to that thread, and each request runs with that thread's
// credentials unless it names a Personality. The collector does not see the addresses in a
// request, so every buffer must lie outside the Go heap, or be pinned, until
// its completion has been reaped.
package uring

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	offSQEs = 0x10000000

	setupCoopTaskrun = 1 << 8

	featSingleMmap = 1 << 0
	enterGetEvents = 1 << 0
	enterExtArg    = 1 << 3

	registerPersonality   = 9
	unregisterPersonality = 10
	registerMaxWorkers    = 19
)

type params struct {
	sqEntries, cqEntries, flags, _, _, features, _ uint32
	_                                              [3]uint32
	sq                                             struct {
		head, tail, mask, _, _, _, array, _ uint32
		_                                   uint64
	}
	cq struct {
		head, tail, mask, _, _, cqes, _, _ uint32
		_                                  uint64
	}
}

// Completion is the outcome of a request: a count or a descriptor, or a negated errno.
type Completion struct {
	Tag    uint64
	Result int32
	_      uint32
}

// Err returns the request's error, if it failed.
func (c Completion) Err() error {
	if c.Result < 0 {
		return unix.Errno(-c.Result)
	}
	return nil
}

// Ring is one submission queue and its completion queue.
type Ring struct {
	fd            int
	rings, sqeMem []byte

	sqHead, sqTail, cqHead, cqTail *atomic.Uint32
	sqes                           []Request
	cqes                           []Completion
	tail                           uint32 // ahead of sqTail by what is queued but not submitted

	wait struct {
		arg   struct{ _, _, limit uint64 }
		limit unix.Timespec
	}
}

// New makes a ring with room for at least entries queued requests, which may
// block up to workers kernel threads. The kernel's own limit, four for each
// CPU, is far too low for a NAS, so a kernel that cannot raise it is an error.
func New(entries, workers uint32) (*Ring, error) {
	var p params
	var fd uintptr
	var errno unix.Errno
	// The flag saves an interrupt for each completion, from Linux 5.19. DEFER_TASKRUN
	// measured worse: with it, each link of a chain goes to another worker.
	for _, flags := range []uint32{setupCoopTaskrun, 0} {
		p = params{flags: flags}
		fd, _, errno = unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(entries), uintptr(unsafe.Pointer(&p)), 0)
		if errno != unix.EINVAL {
			break
		}
	}
	if errno != 0 {
		return nil, fmt.Errorf("io_uring_setup: %w", errno)
	}
	r := &Ring{fd: int(fd)}
	if err := r.init(&p, workers); err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

func (r *Ring) init(p *params, workers uint32) (err error) {
	limits := [2]uint32{workers, workers}
	_, _, errno := unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(r.fd), registerMaxWorkers, uintptr(unsafe.Pointer(&limits)), 2, 0, 0)
	if errno != 0 || p.features&featSingleMmap == 0 {
		return fmt.Errorf("raising io_uring's worker limit, which needs Linux 5.15: %w", errno)
	}
	const prot, flags = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_POPULATE
	size := max(p.sq.array+4*p.sqEntries, p.cq.cqes+p.cqEntries*uint32(unsafe.Sizeof(Completion{})))
	if r.rings, err = unix.Mmap(r.fd, 0, int(size), prot, flags); err != nil {
		return fmt.Errorf("mapping io_uring's queues: %w", err)
	}
	if r.sqeMem, err = unix.Mmap(r.fd, offSQEs, int(p.sqEntries)*int(unsafe.Sizeof(Request{})), prot, flags); err != nil {
		return fmt.Errorf("mapping io_uring's requests: %w", err)
	}
	word := func(off uint32) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&r.rings[off])) }
	r.sqHead, r.sqTail, r.cqHead, r.cqTail = word(p.sq.head), word(p.sq.tail), word(p.cq.head), word(p.cq.tail)
	r.sqes = unsafe.Slice((*Request)(unsafe.Pointer(&r.sqeMem[0])), p.sqEntries)
	r.cqes = unsafe.Slice((*Completion)(unsafe.Pointer(&r.rings[p.cq.cqes])), p.cqEntries)
	for i := range p.sqEntries {
		word(p.sq.array + 4*i).Store(i)
	}
	return nil
}

// Personality stands for credentials that a ring has recorded. The zero value is those of its thread.
type Personality uint16

// Remember records the thread's present credentials.
func (r *Ring) Remember() (Personality, error) {
	id, _, errno := unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(r.fd), registerPersonality, 0, 0, 0, 0)
	if errno != 0 {
		return 0, fmt.Errorf("registering credentials with an io_uring: %w", errno)
	}
	return Personality(id), nil
}

// Forget drops a personality. Requests that have been submitted with it keep it.
func (r *Ring) Forget(p Personality) error {
	if _, _, errno := unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(r.fd), unregisterPersonality, 0, uintptr(p), 0, 0); errno != 0 {
		return fmt.Errorf("dropping credentials from an io_uring: %w", errno)
	}
	return nil
}

// Queue adds requests for the next Submit. Linked requests must be queued in one call.
func (r *Ring) Queue(requests ...Request) error {
	if int(r.tail-r.sqHead.Load())+len(requests) > len(r.sqes) {
		if err := r.Submit(0, 0); err != nil {
			return err
		}
	}
	for _, q := range requests {
		r.sqes[r.tail&uint32(len(r.sqes)-1)] = q
		r.tail++
	}
	return nil
}

// Submit hands all queued requests to the kernel, and waits for so many
// completions, or until the limit if that is not 0. A signal may end the wait early.
func (r *Ring) Submit(completions int, limit time.Duration) error {
	r.sqTail.Store(r.tail)
	r.wait.limit, r.wait.arg.limit = unix.NsecToTimespec(int64(limit)), 0
	if limit > 0 {
		r.wait.arg.limit = address(&r.wait.limit)
	}
	for {
		_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(r.tail-r.sqHead.Load()), uintptr(completions),
			enterGetEvents|enterExtArg, uintptr(unsafe.Pointer(&r.wait.arg)), unsafe.Sizeof(r.wait.arg))
		if errno != 0 && !errors.Is(errno, unix.EINTR) && !errors.Is(errno, unix.EAGAIN) && !errors.Is(errno, unix.ETIME) {
			return fmt.Errorf("io_uring_enter: %w", errno)
		}
		if r.tail == r.sqHead.Load() {
			return nil
		}
	}
}

// Rest is Submit for a wait that may last: the kernel would count all of that as I/O wait.
func (r *Ring) Rest() error {
	if err := r.Submit(0, 0); err != nil {
		return err
	}
	if _, err := unix.Poll([]unix.PollFd{{Fd: int32(r.fd), Events: unix.POLLIN}}, -1); err != nil && !errors.Is(err, unix.EINTR) {
		return fmt.Errorf("waiting for an io_uring: %w", err)
	}
	return nil
}

// Reap returns the next completion, if there is one.
func (r *Ring) Reap() (Completion, bool) {
	head := r.cqHead.Load()
	if head == r.cqTail.Load() {
		return Completion{}, false
	}
	c := r.cqes[head&uint32(len(r.cqes)-1)]
	r.cqHead.Store(head + 1)
	return c, true
}

// Close frees the ring, and cancels what is in flight as far as the kernel can. It can be called twice.
func (r *Ring) Close() {
	for _, m := range [][]byte{r.rings, r.sqeMem} {
		if m != nil {
			_ = unix.Munmap(m)
		}
	}
	if r.fd >= 0 {
		_ = unix.Close(r.fd)
	}
	*r = Ring{fd: -1}
}
