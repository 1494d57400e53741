package testnas

import (
	"log"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// clock sleeps on a timerfd. The runtime's timers wait in whole milliseconds,
// which would turn a latency of 1 ms into anything up to 2.
type clock struct {
	fd int

	mu       sync.Mutex
	sleepers []sleeper // by time
}

type sleeper struct {
	at   time.Time
	wake chan struct{}
}

// slack is about what a wake-up costs; sleepers this close to their time share one.
const slack = 50 * time.Microsecond

// newClock starts a clock that lasts as long as the process.
func newClock() (*clock, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("timerfd_create", err)
	}
	c := &clock{fd: fd}
	go c.run(os.NewFile(uintptr(fd), "timer"))
	return c, nil
}

func (c *clock) sleepUntil(at time.Time) {
	s := sleeper{at, make(chan struct{})}
	c.mu.Lock()
	i := len(c.sleepers)
	for i > 0 && c.sleepers[i-1].at.After(at) {
		i--
	}
	c.sleepers = slices.Insert(c.sleepers, i, s)
	if i == 0 {
		c.arm()
	}
	c.mu.Unlock()
	<-s.wake
}

// arm sets the timer for the first sleeper. The caller holds mu.
func (c *clock) arm() {
	wait := max(time.Until(c.sleepers[0].at), 1) // 0 would disarm
	if err := unix.TimerfdSettime(c.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(wait))}, nil); err != nil {
		log.Fatalf("test NAS: set the timer: %v", err)
	}
}

func (c *clock) run(timer *os.File) {
	var ticks [8]byte
	for {
		if _, err := timer.Read(ticks[:]); err != nil {
			log.Fatalf("test NAS: %v", err)
		}
		c.mu.Lock()
		for due := time.Now().Add(slack); len(c.sleepers) > 0 && c.sleepers[0].at.Before(due); c.sleepers = c.sleepers[1:] {
			close(c.sleepers[0].wake)
		}
		if len(c.sleepers) > 0 {
			c.arm()
		}
		c.mu.Unlock()
	}
}
