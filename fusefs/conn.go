package fusefs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"stagefs/internal/buffer"
)

// From the kernel's fuse.h.
const (
	opLookup      = 1
	opGetattr     = 3
	opOpen        = 14
	opRead        = 15
	opRelease     = 18
	opGetxattr    = 22
	opListxattr   = 23
	opInit        = 26
	opOpendir     = 27
	opReaddir     = 28
	opIoctl       = 39
	opReaddirplus = 44

	notifyInode  = 2
	notifyEntry  = 3
	notifyStore  = 4
	notifyResend = 7

	iocBackingOpen  = 0x4010e501
	iocBackingClose = 0x4004e502

	inHeaderSize  = int(unsafe.Sizeof(fuse.InHeader{}))
	outHeaderSize = int(unsafe.Sizeof(fuse.OutHeader{}))
)

const (
	// maxRead is the largest READ. Nothing is written, so requests themselves are small.
	maxRead     = 1 << 20
	requestSize = 16 << 10
	// maxRequests bounds the requests being served at once. One that waits for
	// the source holds no thread. Read-ahead that hangs there must not use up
	// the kernel's background slots, which every other version needs too.
	maxRequests   = 1 << 16
	maxBackground = 1<<16 - 1
	// maxIdle is how many readers may wait for requests, each on a thread.
	maxIdle = 16
)

// conn is one connection to the kernel. go-fuse parses and answers each request,
// and conn reads them itself: go-fuse's own loop can neither pause for a
// successor nor note the requests that it has read.
type conn struct {
	server   *Server
	protocol *fuse.ProtocolServer
	fs       *fileSystem
	device   int
	id       uint32 // mainConn, or a sealed mount's generation

	idle, readers   atomic.Int32
	cores           int32
	pausing, silent atomic.Bool
	active          sync.WaitGroup
	ended           chan struct{} // closed when the kernel ends the connection
	end             sync.Once

	fds sync.RWMutex // held to use the descriptors outside of a reader
}

func (s *Server) newConn(device int, fs *fileSystem) *conn {
	options := &fuse.MountOptions{
		MaxWrite: 4096, MaxBackground: maxBackground, MaxStackDepth: s.opt.StackDepth,
		EnableAcl: s.opt.Shared, EnableSymlinkCaching: true, ExplicitDataCacheControl: true,
		ExtraCapabilities: fuse.CAP_ASYNC_DIO, Logger: slog.NewLogLogger(s.opt.Log.Handler(), slog.LevelDebug),
		PanicHandler: s.panicked,
	}
	if fs.sealed {
		options.DisabledCapabilities = fuse.CAP_PASSTHROUGH
	}
	c := &conn{
		server: s, protocol: fuse.NewProtocolServer(fs, options), fs: fs, device: device,
		cores: int32(min(max(runtime.NumCPU(), 2), maxIdle)), ended: make(chan struct{}),
	}
	fs.conn = c
	return c
}

// greet answers a new connection's INIT, and keeps the request for successors.
func (c *conn) greet() error {
	in := make([]byte, requestSize)
	n, err := unix.Read(c.device, in)
	for errors.Is(err, unix.EINTR) {
		n, err = unix.Read(c.device, in)
	}
	if err != nil {
		return fmt.Errorf("reading the kernel's first request: %w", err)
	}
	state := c.server.state
	state.initSize.Store(uint32(copy(state.init[:], in[:n])))
	c.handle(in[:n], make([]byte, requestSize))
	return nil
}

// serve starts reading requests. A successor first replays INIT to go-fuse, and has lost requests sent again or fails them.
func (c *conn) serve(inherited bool) {
	state := c.server.state
	c.protocol.HandleRequest([][]byte{state.init[:state.initSize.Load()]}, [][]byte{make([]byte, requestSize)})
	_ = unix.SetNonblock(c.device, false) // a predecessor's pause
	if inherited && c.server.Resend() {
		_ = c.notify(notification(notifyResend)) // a connection that has ended shows at the first read
	} else if inherited {
		c.server.ledger.failLost(c.id, c.device)
	}
	c.addReader()
}

func (c *conn) addReader() {
	c.readers.Add(1)
	c.idle.Add(1)
	c.active.Go(c.read)
}

// keepReading starts a reader if none is idle. It is called by a reader that may be about to wait.
func (c *conn) keepReading() {
	if c.idle.Load() == 0 && c.readers.Load() < maxRequests {
		c.addReader()
	}
}

// read serves requests one after another. The last idle reader starts another
// before it gets to work, so a slow request holds up no other.
func (c *conn) read() {
	defer c.readers.Add(-1)
	buf := make([]byte, 2*requestSize)
	in, out := buf[:requestSize], buf[requestSize:]
	// The kernel cannot fault a page in for a process that is being killed. It
	// would fail the request that it was copying, and never send that again.
	buffer.Page.Touch(buf)
	next := unix.Read
	if !c.server.Resend() {
		slot := c.server.ledger.take(c.id)
		defer c.server.ledger.give(slot)
		next = slot.read
	}
	for {
		n, err := 0, error(unix.EAGAIN)
		if !c.pausing.Load() {
			n, err = next(c.device, in)
		}
		if err != nil {
			if !c.pausing.Load() && (errors.Is(err, unix.EINTR) || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EAGAIN)) {
				continue
			}
			c.idle.Add(-1)
			if !c.pausing.Load() {
				c.end.Do(func() { close(c.ended) })
			}
			return
		}
		// Opens, closes, ACLs and ioctls are over at once, and more readers than cores for them measured a tenth slower.
		c.idle.Add(-1)
		op, wanted := header(in).Opcode, int32(maxIdle)
		brief := op == opOpen || op == opRelease || op == opGetxattr || op == opIoctl
		if brief {
			wanted = c.cores
		}
		if !brief || c.readers.Load() < wanted {
			c.keepReading()
		}
		c.handle(in[:n], out)
		if c.idle.Add(1) > wanted && c.retire() {
			return
		}
	}
}

// retire takes a reader off the idle count, unless it is needed after all.
func (c *conn) retire() bool {
	if c.idle.Add(-1) > 0 {
		return true
	}
	c.idle.Add(1)
	return false
}

func header(request []byte) *fuse.InHeader { return (*fuse.InHeader)(unsafe.Pointer(&request[0])) }

func (c *conn) handle(in, out []byte) {
	began := time.Now()
	h := header(in)
	op, reply := h.Opcode, [2][]byte{out}
	if h.NodeId == aliasRootNode {
		h.NodeId = fuse.FUSE_ROOT_ID
	}
	size := 0
	switch op {
	case opRead, opReaddir, opReaddirplus:
		size = int(binary.NativeEndian.Uint32(in[inHeaderSize+16:]))
	case opGetxattr, opListxattr:
		if asked := int(binary.NativeEndian.Uint32(in[inHeaderSize:])); asked > requestSize/2 {
			size = asked
		}
	}
	if size > 0 {
		payload := buffer.Take(size) // a direct read can land in it
		defer buffer.Give(payload)
		reply = [2][]byte{out[:outHeaderSize], *payload}
	}
	n := c.fs.answerAtOnce(in, out)
	if n == 0 {
		n, _ = c.protocol.HandleRequest([][]byte{in}, reply[:])
	}
	if n == 0 {
		return
	}
	if c.silent.Load() {
		if !c.server.Resend() {
			abort(c.device, h.Unique) // the successor may be a release that keeps no ledger
		}
		return
	}
	if op == opInit {
		// go-fuse ties the size of a READ to that of a WRITE, which would make every request buffer as large.
		(*fuse.InitOut)(unsafe.Pointer(&out[outHeaderSize])).MaxPages = uint16(maxRead / os.Getpagesize())
	}
	// An error here means that the request was withdrawn, or that the connection has ended.
	if n <= len(reply[0]) {
		_, _ = unix.Write(c.device, out[:n])
	} else {
		_, _ = unix.Writev(c.device, [][]byte{reply[0], reply[1][:n-outHeaderSize]})
	}
	c.server.opt.Observe(kindOf(op), time.Since(began))
}

// Kinds names the kinds of request whose latency is observed.
var Kinds = [...]string{"other", "lookup", "getattr", "open", "read", "readdir"}

func kindOf(op uint32) int {
	switch op {
	case opLookup:
		return 1
	case opGetattr:
		return 2
	case opOpen, opOpendir:
		return 3
	case opRead:
		return 4
	case opReaddir, opReaddirplus:
		return 5
	}
	return 0
}

// notification makes a message to the kernel.
func notification(code int32, fields ...uint64) []byte {
	b := binary.NativeEndian.AppendUint32(make([]byte, 4, outHeaderSize+8*len(fields)), uint32(code))
	for _, field := range append([]uint64{0}, fields...) {
		b = binary.NativeEndian.AppendUint64(b, field)
	}
	binary.NativeEndian.PutUint32(b, uint32(len(b)))
	return b
}

// withLength appends a 32-bit length and its padding to a message, which size more bytes will follow.
func withLength(message []byte, length, size int) []byte {
	message = binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(message, uint32(length)), 0)
	binary.NativeEndian.PutUint32(message, uint32(len(message)+size))
	return message
}

// use runs fn with the connection's descriptor, unless that has been closed.
func (c *conn) use(fn func(device int) error) error {
	c.fds.RLock()
	defer c.fds.RUnlock()
	if c.device < 0 {
		return unix.ENODEV
	}
	return fn(c.device)
}

// notify sends a message that takes no lock which a waiting request could hold.
func (c *conn) notify(message []byte) error {
	return c.use(func(device int) error {
		_, err := unix.Write(device, message)
		return err
	})
}

// pause stops reading, and waits until the deadline for the requests that have been read.
// Those that are left are for the kernel to send again, or else fail.
func (c *conn) pause(deadline time.Time) (drained bool) {
	c.pausing.Store(true)
	_ = c.use(func(int) error { return unix.SetNonblock(c.device, true) })
	for c.readers.Load() > 0 && (c.idle.Load() > 0 || time.Now().Before(deadline)) {
		if c.idle.Load() > 0 {
			interruptThreads() // a read that starts over finds the descriptor non-blocking
		}
		time.Sleep(time.Millisecond)
	}
	c.silent.Store(true)
	return c.readers.Load() == 0
}

// interruptThreads sends each thread the signal that Go itself uses to preempt.
func interruptThreads() {
	threads, _ := procfs.AllThreads(os.Getpid())
	for _, thread := range threads {
		_ = unix.Tgkill(os.Getpid(), thread.PID, unix.SIGURG)
	}
}

// close waits for the readers, which have been paused or seen the end, and closes the descriptors.
func (c *conn) close() {
	c.active.Wait()
	c.fds.Lock()
	defer c.fds.Unlock()
	if c.device >= 0 {
		_ = unix.Close(c.device)
	}
	c.device = -1
}
