package testnas

import (
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// Op is a kind of request.
type Op string

// The requests that are counted, delayed and failed.
const (
	Lookup   Op = "lookup"
	Getattr  Op = "getattr"
	Access   Op = "access"
	Readlink Op = "readlink"
	Xattr    Op = "xattr"
	Opendir  Op = "opendir"
	Readdir  Op = "readdir"
	Open     Op = "open"
	Read     Op = "read"
	Statfs   Op = "statfs"

	Create  Op = "create"
	Mkdir   Op = "mkdir"
	Link    Op = "link" // hard or symbolic
	Write   Op = "write"
	Setattr Op = "setattr"
	Fsync   Op = "fsync"
	Rename  Op = "rename"
	Remove  Op = "remove"
)

// Changes lists the requests that only a writable NAS takes.
func Changes() []Op { return []Op{Create, Mkdir, Link, Write, Setattr, Fsync, Rename, Remove} }

// Fault makes requests go wrong. Set one of Hang, Errno and Short.
//
// The kernel repeats a lookup that fails for a name it knew, and a call that
// fails with ESTALE, so a single such fault may never reach the program.
type Fault struct {
	Hang  bool          // wait, as on a hard mount, until the fault changes or the caller is killed
	Errno syscall.Errno // fail
	Short bool          // reads return half of what they could; only with the client Uncached

	// Applied makes a change take effect before it fails with Errno, as when its reply is lost.
	Applied bool

	Ops    []Op   // only these; all if empty
	Prefix string // only at or under this path
	Nth    int64  // only the Nth request that matches, from 1; all if 0
}

// Counts is what the NAS was asked.
type Counts struct {
	Ops          map[Op]int64
	BytesRead    int64
	BytesWritten int64
	Faulted      int64 // requests that a fault struck
	Hung         int   // requests that hang now
	Peak         int   // the most requests that waited at once
}

// Total counts all requests but statfs, which is how a daemon checks on an idle NAS, whatever its readers do.
func (c Counts) Total() (n int64) {
	for _, count := range c.Ops {
		n += count
	}
	return n - c.Ops[Statfs]
}

// Metadata counts all requests but reads.
func (c Counts) Metadata() int64 { return c.Total() - c.Ops[Read] }

// settings is an alias because net/rpc takes only exported or unnamed types.
type settings = struct {
	Latency    time.Duration
	Servers    int
	Bandwidth  int64
	RootSquash bool
	AllSquash  bool
	Anonymous  uint32 // the user and group of all callers, with AllSquash
	XattrRule  XattrRule
	Hook       bool
	Deny       map[string][]uint32
	NFS4ACL    map[string][]byte
}

// link is what lies between the client and the files: delay, faults and counts.
type link struct {
	clock *clock

	mu           sync.Mutex // guards the fields below
	settings     *settings  // replaced, never changed
	twoPartOpens bool
	fault        Fault
	matched      int64         // requests that matched the fault
	changed      chan struct{} // closed when the fault is replaced
	counts       Counts
	opens        map[string]int64 // nil for a synthetic tree
	listings     map[string]int64 // opens of directories; nil for a synthetic tree
	waiting      int
	freeAt       time.Time // when the bandwidth is next free

	serversFreeAt []time.Time // a ring, by time; empty if there is no limit
	nextServer    int
}

func under(path, prefix string) bool {
	rest, ok := strings.CutPrefix(path, prefix)
	return ok && (prefix == "" || rest == "" || rest[0] == '/')
}

// strike returns the fault for a request, if any. The caller holds mu.
func (l *link) strike(op Op, path func() string) Fault {
	f := l.fault
	active := f.Hang || f.Errno != 0 || f.Short && op == Read
	if !active || !under(path(), f.Prefix) || len(f.Ops) > 0 && !slices.Contains(f.Ops, op) {
		return Fault{}
	}
	l.matched++
	if f.Nth != 0 && l.matched != f.Nth {
		return Fault{}
	}
	l.counts.Faulted++
	return f
}

// cross counts and delays a request, and says how to serve it.
func (l *link) cross(interrupt <-chan struct{}, tid uint32, op Op, path func() string) (s *settings, struck Fault, status fuse.Status) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.counts.Ops[op]++
	if op == Open && l.opens != nil {
		l.opens[path()]++
	}
	if op == Opendir && l.listings != nil {
		l.listings[path()]++
	}
	l.waiting++
	l.counts.Peak = max(l.counts.Peak, l.waiting)
	defer func() { l.waiting-- }()

	f := l.strike(op, path)
	for ; f.Hang; f = l.strike(op, path) {
		l.counts.Hung++
		changed := l.changed
		l.mu.Unlock()
		alive := hang(changed, interrupt, tid)
		l.mu.Lock()
		l.counts.Hung--
		if !alive {
			return l.settings, Fault{}, fuse.EINTR
		}
	}
	if l.twoPartOpens && (op == Open || op == Opendir) {
		l.counts.Ops[Access]++
		l.delay(2)
	} else {
		l.delay(1)
	}
	return l.settings, f, fuse.Status(f.Errno)
}

// delay waits for so many requests, one after another. The caller holds mu, which is released meanwhile.
func (l *link) delay(requests int) {
	latency := l.settings.Latency
	if latency == 0 {
		return
	}
	if len(l.serversFreeAt) == 0 {
		l.sleepUnlocked(time.Now().Add(time.Duration(requests) * latency))
		return
	}
	for ; requests > 0 && len(l.serversFreeAt) > 0; requests-- {
		l.nextServer = (l.nextServer + 1) % len(l.serversFreeAt)
		freeAt := &l.serversFreeAt[l.nextServer]
		*freeAt = time.Now().Add(max(time.Until(*freeAt), 0) + latency)
		l.sleepUnlocked(*freeAt)
	}
}

func (l *link) sleepUnlocked(until time.Time) {
	l.mu.Unlock()
	defer l.mu.Lock()
	l.clock.sleepUntil(until)
}

// hang waits for until, and returns false if the caller is killed first. The
// kernel sends one INTERRUPT, for any signal, so the caller has to be watched.
func hang(until, interrupt <-chan struct{}, tid uint32) bool {
	poll := time.NewTicker(time.Second)
	defer poll.Stop()
	for {
		select {
		case <-until:
			return true
		case <-interrupt:
			interrupt = nil
			poll.Reset(100 * time.Millisecond)
		case <-poll.C:
		}
		if dying(tid) {
			return false
		}
	}
}

// book counts the n bytes of a Read or a Write, and returns when they will have crossed the wire,
// which both directions share. The time is zero if there is no limit.
func (l *link) book(op Op, n int) time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	if op == Write {
		l.counts.BytesWritten += int64(n)
	} else {
		l.counts.BytesRead += int64(n)
	}
	rate := l.settings.Bandwidth
	if rate <= 0 {
		return time.Time{}
	}
	if now := time.Now(); l.freeAt.Before(now) {
		l.freeAt = now
	}
	l.freeAt = l.freeAt.Add(time.Duration(int64(n) * int64(time.Second) / rate))
	return l.freeAt
}

// await waits for a time that book gave.
func (l *link) await(arrival time.Time) {
	if !arrival.IsZero() {
		l.clock.sleepUntil(arrival)
	}
}
