package keeper

import (
	"cmp"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"time"

	"stagefs/internal/fault"
)

const (
	limitVar        = "STAGEFS_RESTART_LIMIT"
	defaultLimit    = 30 * time.Second
	watchdogTimeout = 60 * time.Second

	tick = 100 * time.Millisecond
	// exitGrace is how long an ending child may take to let go of its locks and ports.
	exitGrace              = time.Second
	minBackoff, maxBackoff = 100 * time.Millisecond, 2 * time.Second
)

// Supervision says how Supervise reports and cleans up.
type Supervision struct {
	// Log may be nil.
	Log *slog.Logger

	// Abandon removes the mounts when no child has done so. The stored
	// descriptors are closed by then. It is called at most once, and never unless
	// some child was ready or stored a descriptor. It may be nil.
	Abandon func()
}

// Supervise runs this program again as a child, holds the descriptors that it
// stores, and replaces it when it dies. It returns the code to exit with.
//
// It ends when the first child fails to start, when a child ends with 0, after
// Stopping or after SIGINT or SIGTERM, and when descriptors have gone unserved
// for 30 s (or STAGEFS_RESTART_LIMIT). Signals stay caught afterwards, so that a
// late one does not change the exit code.
func Supervise(s Supervision) (exitCode int) { return supervise(s, watchdogTimeout) }

// panicCode is the exit code of a Go program that panics.
const panicCode = 2

// supervisor is used by one goroutine alone.
type supervisor struct {
	Supervision
	path            string
	limit, watchdog time.Duration
	inbox           *inbox
	held            fdSet

	// now advances with the ticks that this process sees, so that time spent
	// suspended, along with the child, counts against no deadline.
	now time.Duration

	child   *child // nil between children
	backoff time.Duration
	startAt time.Duration // when the next child is due

	everReady     bool
	retried       bool // after a panic of the first child
	mayHaveMounts bool
	unservedSince time.Duration // meaningful if mayHaveMounts and no child is ready

	stop    os.Signal   // the first request to stop, if any
	pending []os.Signal // SIGHUP and SIGUSR2 that wait for a ready child

	done     bool
	exitCode int
}

func supervise(options Supervision, watchdog time.Duration) int {
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGUSR2)
	// Without this, a log line to a closed pipe would end the process and the mounts.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	runtime.LockOSThread() // for startChild
	defer runtime.UnlockOSThread()

	s := &supervisor{Supervision: options, path: binaryPath(), limit: defaultLimit, watchdog: watchdog, held: fdSet{}}
	s.Log = cmp.Or(s.Log, slog.Default())
	var err error
	if value := os.Getenv(limitVar); value != "" {
		if s.limit, err = time.ParseDuration(value); err != nil || s.limit <= 0 {
			s.Log.Error(limitVar+" must be a positive duration such as 30s", "value", value)
			return int(fault.Usage)
		}
	}
	if s.inbox, err = openInbox(); err != nil {
		s.Log.Error("cannot open the supervisor's socket", "error", err)
		return int(fault.Other)
	}
	defer s.inbox.close()
	s.loop(signals)
	return s.exitCode
}

func (s *supervisor) loop(signals <-chan os.Signal) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for last := time.Now(); !s.done; {
		if s.child == nil && s.now >= s.startAt {
			s.start()
			continue
		}
		var reaped <-chan outcome
		if s.child != nil {
			reaped = s.child.reaped
		}
		select {
		case sig := <-signals:
			s.onSignal(sig)
		case <-s.inbox.readable:
			s.drain()
		case how := <-reaped:
			// A terminal's signal reaches both processes, and may end the child before it arrives here.
			if s.stop == nil && (how.signal == syscall.SIGINT || how.signal == syscall.SIGTERM) {
				select {
				case sig := <-signals:
					s.onSignal(sig)
				case <-time.After(250 * time.Millisecond):
				}
			}
			s.onExit(how)
		case <-ticker.C:
			s.now += min(time.Since(last), 2*tick)
			last = time.Now()
			s.onTick()
		}
	}
}

func (s *supervisor) start() {
	var err error
	if s.child, err = startChild(s.path, s.inbox.address, s.watchdog, s.held); err == nil {
		return
	}
	s.Log.Error("cannot start the serving process", "error", err)
	if !s.everReady || s.stop != nil {
		s.abandon(int(fault.Other))
		return
	}
	s.backOff()
}

func (s *supervisor) backOff() {
	s.backoff = min(max(2*s.backoff, minBackoff), maxBackoff)
	s.startAt = s.now + s.backoff
}

func (s *supervisor) onSignal(sig os.Signal) {
	s.drain()
	c := s.child
	if sig == syscall.SIGHUP || sig == syscall.SIGUSR2 {
		if c != nil && c.ready && !c.ending {
			c.signal(sig)
		} else if !slices.Contains(s.pending, sig) {
			s.pending = append(s.pending, sig)
		}
		return
	}
	s.stop = cmp.Or(s.stop, sig)
	switch {
	case c == nil:
		s.Log.Error("asked to stop while no serving process can start")
		s.abandon(int(fault.Other))
	case c.ready || !s.everReady:
		// A successor that is still starting gets the signal when it is able to unmount.
		c.signal(sig)
	}
}

func (s *supervisor) drain() {
	pid := 0
	if s.child != nil {
		pid = s.child.process.Pid
	}
	s.inbox.drain(pid, s.onMessage)
}

func (s *supervisor) onMessage(m message) {
	c, name := s.child, m.fields["FDNAME"]
	switch {
	case m.truncated:
		s.Log.Error("lost a descriptor of the serving process; raise the limit on open files", "name", name)
	case m.fields["FDSTOREREMOVE"] == "1":
		s.held.drop(name)
	case m.fields["FDSTORE"] == "1" && len(m.fds) == 1 && validName(name):
		s.held.put(name, m.fds[0])
		m.fds = nil
		if !s.mayHaveMounts {
			s.mayHaveMounts, s.unservedSince = true, s.now
		}
	}
	for _, fd := range m.fds {
		_ = syscall.Close(fd)
	}
	if m.fields["READY"] == "1" && !c.ready {
		s.onReady()
	}
	if m.fields["STOPPING"] == "1" && !c.stopping {
		c.stopping, c.lastPing = true, s.now
	}
	if m.fields["WATCHDOG"] == "1" && !c.stopping { // so the watchdog bounds a shutdown too
		c.lastPing = s.now
	}
	if code, err := strconv.ParseUint(m.fields["EXIT_STATUS"], 10, 8); err == nil {
		s.expectEnd(outcome{code: int(code)})
	}
}

func (s *supervisor) onReady() {
	c := s.child
	c.ready, c.lastPing = true, s.now
	s.everReady, s.mayHaveMounts, s.backoff = true, true, 0
	if s.stop != nil {
		c.signal(s.stop)
		return
	}
	for _, sig := range s.pending {
		c.signal(sig)
	}
	s.pending = nil
}

func (s *supervisor) expectEnd(how outcome) {
	if c := s.child; !c.ending {
		c.ending, c.expected, c.giveUpAt = true, how, s.now+exitGrace
	}
}

func (s *supervisor) onTick() {
	s.drain()
	c := s.child
	switch {
	case s.mayHaveMounts && (c == nil || !c.ready) && s.now-s.unservedSince >= s.limit:
		s.Log.Error("no serving process became ready in time, so readers will get errors; "+
			"mend what is logged above, or raise "+limitVar+", and start again", "limit", s.limit)
		s.killChild()
		s.abandon(int(fault.Other))
	case c == nil:
	case c.ending:
		if s.now >= c.giveUpAt {
			s.Log.Warn("the serving process is stuck while exiting; going on without it", "pid", c.process.Pid)
			c.signal(syscall.SIGKILL)
			s.onExit(c.expected)
		}
	case c.dying():
		s.drain() // it may have announced its code since the last look
		s.expectEnd(killedBy(syscall.SIGKILL))
	case c.ready && s.now-c.lastPing >= s.watchdog:
		s.Log.Error("the serving process does not respond; aborting it", "pid", c.process.Pid, "silent_for", s.watchdog)
		c.signal(syscall.SIGABRT) // makes it print its stacks
		s.expectEnd(killedBy(syscall.SIGABRT))
	}
}

func (s *supervisor) killChild() {
	if s.child == nil {
		return
	}
	s.child.signal(syscall.SIGKILL)
	select {
	case <-s.child.reaped:
	case <-time.After(exitGrace):
	}
	s.drain() // descriptors that wait in the socket would keep their mounts alive
}

func (s *supervisor) onExit(how outcome) {
	s.drain()
	c := s.child
	s.child = nil
	announced := c.ending && c.expected.signal == 0
	if announced {
		how = c.expected
	}
	if c.ready {
		s.unservedSince = s.now
	}
	log := s.Log.With("pid", c.process.Pid, "cause", how.String())
	switch {
	case c.ready && how.code == RestartCode:
		// Even if a stop was requested: it takes a successor to unmount.
		log.Info("restarting the serving process as it asked")
	case !s.everReady && s.stop == nil && !announced && how.code == panicCode && !s.retried:
		// A panic is recorded, and the next start avoids its cause if that was the index.
		s.retried = true
		log.Warn("the serving process crashed as it started; trying once more")
	case !s.everReady || c.stopping || s.stop != nil || c.ready && how.code == 0:
		s.finish(c, how, log)
	case c.ready || how.signal == syscall.SIGKILL:
		// SIGKILL comes from outside and does not predict that the next start will fail.
		log.Warn("the serving process died; restarting it")
	default:
		s.backOff()
		log.Warn("the serving process failed to start; trying again", "after", s.backoff)
	}
}

// finish ends the supervision after its last child.
func (s *supervisor) finish(c *child, how outcome, log *slog.Logger) {
	switch {
	case how.code == 0 && (c.stopping || c.ready && s.stop != nil):
		s.held.dropAll()
		s.done = true
	case s.stop != nil && (how.signal == syscall.SIGINT || how.signal == syscall.SIGTERM):
		s.abandon(0) // the request reached it while it had no handler
	default:
		if how.signal != 0 { // otherwise it has said why
			log.Error("the serving process died")
		}
		s.abandon(how.code)
	}
}

func (s *supervisor) abandon(code int) {
	s.held.dropAll()
	if s.mayHaveMounts && s.Abandon != nil {
		s.Abandon()
	}
	s.done, s.exitCode = true, code
}
