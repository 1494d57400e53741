package stager

import (
	"cmp"
	"errors"
	"io"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/uring"
)

// The steps of a job in a ring. A request's tag is its job's number and its step.
const (
	stepOpen = iota
	stepRead
	stepStat
	stepWrite
	stepClose
	stepNop
	stepWake
	stepBits = 3
)

const (
	maxBatch  = 32
	batchWait = time.Millisecond
)

// ringEngine spreads jobs over a few rings, since each ring's thread also computes the checksums.
type ringEngine struct {
	rings []*ring
	next  atomic.Uint32
	fitness
}

func newRingEngine() (*ringEngine, error) {
	e := &ringEngine{}
	for range min(runtime.NumCPU(), 8) {
		r := &ring{engine: e, stopped: make(chan struct{})}
		started := make(chan error)
		go r.run(started)
		if err := <-started; err != nil {
			e.close()
			return nil, err
		}
		e.rings = append(e.rings, r)
	}
	return e, nil
}

func (e *ringEngine) submit(j *job) {
	if e.unfit.Load() {
		threadEngine{}.submit(j)
		return
	}
	n := 0 // small pieces have little to sum, and one ring takes more of them for each wake-up
	if len(j.Buf) >= directFrom {
		n = int(e.next.Add(1)) % len(e.rings)
	}
	e.rings[n].post(j)
}

func (e *ringEngine) close() {
	for _, r := range e.rings {
		r.post(nil)
	}
	// A ring with requests that hang on the NAS stays, since the kernel still owns their buffers.
	limit := time.Now().Add(200 * time.Millisecond)
	for _, r := range e.rings {
		select {
		case <-r.stopped:
		case <-time.After(time.Until(limit)):
		}
	}
}

// task is a job in a ring. The kernel holds addresses in it, so it is pinned.
type task struct {
	*job
	pin     runtime.Pinner
	path    []byte
	how     unix.OpenHow
	stat    unix.Statx_t
	fd      int
	out     []byte // what is written
	moved   int    // bytes written
	failed  error  // of the write
	plainly bool   // the read was not simply whole, so a thread does it again and finishes the job
	pending int    // requests in the kernel
}

// ring runs jobs on one locked thread. Only its requests of the source carry a job's identity.
// The thread stays the daemon, since it also runs the sinks, which open files in the cache.
type ring struct {
	engine  *ringEngine
	stopped chan struct{}

	mu      sync.Mutex
	inbox   []*job
	asleep  bool // it needs the eventfd to notice the inbox
	closing bool
	wake    int

	// The rest belongs to the thread.
	ring     *uring.Ring
	users    []user // the most recent last
	tasks    []*task
	vacant   []int
	inKernel int // requests
}

// post hands the ring a job, or with nil asks it to end.
func (r *ring) post(j *job) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if j == nil {
		r.closing = true
	} else if r.closing {
		threadEngine{}.submit(j)
		return
	} else {
		r.inbox = append(r.inbox, j)
	}
	if r.asleep {
		r.asleep = false
		_, _ = unix.Write(r.wake, []byte{1, 0, 0, 0, 0, 0, 0, 0})
	}
}

func (r *ring) run(started chan<- error) {
	runtime.LockOSThread() // and the thread, with its workers, ends with the goroutine
	defer close(r.stopped)
	stopPreempting()
	var err error
	if r.ring, err = uring.New(4*source.MaxDepth, 2*source.MaxDepth); err != nil {
		started <- err
		return
	}
	defer r.ring.Close()
	r.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	started <- err
	if err != nil {
		return
	}
	defer unix.Close(r.wake)
	var pin runtime.Pinner
	count := make([]byte, 8)
	pin.Pin(&count[0])
	defer pin.Unpin()
	var jobs []*job
	for listening, reaped := false, 0; ; {
		r.mu.Lock()
		jobs, r.inbox = r.inbox, jobs[:0]
		done := r.closing && len(jobs) == 0 && len(r.vacant) == len(r.tasks)
		// A busy ring takes completions in batches, and looks at its inbox often enough without being woken.
		batch := min(r.inKernel/4, maxBatch, 4*reaped)
		r.asleep = !done && batch < 2
		r.mu.Unlock()
		if done {
			return
		}
		for _, j := range jobs {
			r.start(j)
		}
		clear(jobs)
		if !listening {
			listening = true
			must(r.ring.Queue(uring.Read(stepWake, r.wake, count, 0)))
		}
		switch {
		case r.inKernel == 0:
			must(r.ring.Rest())
		case batch < 2:
			must(r.ring.Submit(1, 0))
		default:
			must(r.ring.Submit(batch, batchWait))
		}
		r.mu.Lock()
		r.asleep = false
		r.mu.Unlock()
		reaped = 0
		for c, ok := r.ring.Reap(); ok; c, ok = r.ring.Reap() {
			reaped++
			if c.Tag == stepWake {
				listening = false
			} else {
				r.advance(int(c.Tag>>stepBits), int(c.Tag&(1<<stepBits-1)), c)
			}
		}
	}
}

// stopPreempting makes the thread, and the kernel workers that it starts, wait their turn when
// an answer wakes them. They keep their share of the CPU, and do more each time that they run.
func stopPreempting() {
	if attr, err := unix.SchedGetAttr(0, 0); err == nil && attr.Policy == unix.SCHED_NORMAL {
		_ = unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_BATCH, Nice: attr.Nice}, 0) // or else it is only slower
	}
}

// must stops the process if the kernel refuses a ring that it has accepted. The
// buffers in flight could never be used again, and a successor takes over.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

func tag(number, step int) uint64 { return uint64(number<<stepBits | step) }

// user is an identity that the ring has recorded.
type user struct {
	source.Identity
	personality uring.Personality
}

const maxRingUsers = 64

// personality returns what makes a request run as who. It is good until the next call.
func (r *ring) personality(who source.Identity) (uring.Personality, error) {
	if who.Equal(source.Self()) {
		return 0, nil
	}
	for _, u := range slices.Backward(r.users) {
		if u.Equal(who) {
			return u.personality, nil
		}
	}
	if len(r.users) == maxRingUsers {
		must(r.ring.Submit(0, 0))
		must(r.ring.Forget(r.users[0].personality))
		r.users = slices.Delete(r.users, 0, 1)
	}
	defer returnToDaemon()
	if err := who.Assume(); err != nil {
		return 0, err
	}
	p, err := r.ring.Remember()
	if err == nil {
		r.users = append(r.users, user{who, p})
	}
	return p, err
}

// returnToDaemon gives the thread its own identity back. One that may not change that, for lack of CAP_SETGID, still has it.
func returnToDaemon() {
	if self := source.Self(); !self.InForce() {
		must(self.Assume())
	}
}

func (r *ring) queue(t *task, requests ...uring.Request) {
	t.pending += len(requests)
	r.inKernel += len(requests)
	must(r.ring.Queue(requests...))
}

func (r *ring) start(j *job) {
	as, err := r.personality(j.who)
	if err = cmp.Or(err, j.Check()); err != nil {
		j.inspect(nil, err)
		j.done(nil)
		return
	}
	t := &task{job: j, path: append([]byte(j.Path), 0), how: unix.OpenHow{Flags: uint64(j.Flags()), Resolve: unix.RESOLVE_NO_SYMLINKS}}
	t.pin.Pin(t)
	t.pin.Pin(&t.path[0])
	t.pin.Pin(&t.Buf[0])
	number := len(r.tasks)
	if last := len(r.vacant) - 1; last >= 0 {
		number, r.vacant = r.vacant[last], r.vacant[:last]
		r.tasks[number] = t
	} else {
		r.tasks = append(r.tasks, t)
	}
	r.queue(t, uring.Open(tag(number, stepOpen), t.path, &t.how).As(as).Async())
}

// check queues the read, and after it the question whether the file is still the same.
// A last piece asks for a byte too many, which only a grown file, or a repeated read (see fitness), can supply.
func (r *ring) check(number int, t *task) {
	as, err := r.personality(t.who)
	t.plainly = err != nil || !r.engine.fit(t.fd)
	if t.plainly {
		return
	}
	buf := t.Buf
	if t.last {
		buf = t.Span(len(buf) + 1)
	}
	// The empty request takes the chain to one worker, which then runs all of it.
	r.queue(t, uring.Nop(tag(number, stepNop)).Async().Linked(),
		uring.Read(tag(number, stepRead), t.fd, buf, t.Off).As(as).Linked(),
		uring.Statx(tag(number, stepStat), t.fd, t.path[len(t.path)-1:], source.RecheckFlags, source.StatMask, &t.stat).As(as).Linked(),
		uring.Close(tag(number, stepClose), t.fd).As(as))
	t.fd = -1
}

// conclude has the read judged, and writes the piece.
func (r *ring) conclude(number int, t *task) {
	now := source.AttrOf(&t.stat)
	if t.inspect(&now, source.ReadError(t.Path, &now, 0, nil)) {
		r.write(number, t)
	}
}

func (r *ring) write(number int, t *task) {
	fd, off, out := t.slot.Target(t.Buf)
	t.out = out
	if len(out) < directFrom {
		// A copy into the page cache is over before a worker could be woken for it.
		t.failed = t.slot.Write(out)
		return
	}
	r.queue(t, uring.Write(tag(number, stepWrite), fd, out[t.moved:], off+int64(t.moved)))
}

func (r *ring) advance(number, step int, c uring.Completion) {
	t, err := r.tasks[number], c.Err()
	again := errors.Is(err, unix.EINTR) || errors.Is(err, unix.EAGAIN)
	r.inKernel--
	t.pending--
	switch step {
	case stepOpen:
		t.fd = int(c.Result)
		if err == nil {
			r.check(number, t)
		} else {
			t.inspect(nil, t.OpenError(err))
		}
	case stepRead:
		// Some kernels take O_NONBLOCK at its word even for a regular file.
		r.engine.unfit.CompareAndSwap(false, errors.Is(err, unix.EAGAIN))
		t.plainly = int(c.Result) != len(t.Buf)
	case stepStat:
		t.plainly = t.plainly || err != nil
		if !t.plainly {
			r.conclude(number, t)
		}
	case stepWrite:
		t.moved += max(int(c.Result), 0)
		if again || err == nil && c.Result > 0 && t.moved < len(t.out) {
			r.write(number, t)
			break
		}
		t.failed = t.slot.Written(err)
		if t.failed == nil && t.moved < len(t.out) {
			t.failed = io.ErrShortWrite
		}
	}
	if t.pending == 0 {
		t.pin.Unpin()
		r.tasks[number], r.vacant = nil, append(r.vacant, number)
		if t.plainly && t.fd < 0 {
			threadEngine{}.submit(t.job)
		} else if t.plainly {
			go t.run(func() (manifest.Attr, error) {
				r.engine.examine(t.fd)
				return t.ReadOpen(t.fd)
			})
		} else {
			t.done(t.failed)
		}
	}
}
