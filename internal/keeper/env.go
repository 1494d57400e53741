package keeper

import (
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	sd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// supervisorVar holds the supervisor's pid. It stands in for LISTEN_PID, which
// a Go parent cannot set: none of its code runs between fork and exec.
const supervisorVar = "STAGEFS_SUPERVISOR_PID"

// firstFD is the number of the first inherited descriptor.
const firstFD = 3

// protocolVars are addressed to one process and must not reach its children.
var protocolVars = []string{
	"NOTIFY_SOCKET", "LISTEN_PID", "LISTEN_PIDFDID", "LISTEN_FDS", "LISTEN_FDNAMES", "FDSTORE",
	"WATCHDOG_PID", "WATCHDOG_USEC", "SYSTEMD_EXEC_PID", supervisorVar, relayVar,
}

// FromEnv connects to the manager that started this process, and returns an
// inert client if there is none. It clears the protocol's variables, so call it
// once, and before starting any other process.
func FromEnv() (*Client, error) {
	defer func() {
		for _, name := range protocolVars {
			_ = os.Unsetenv(name) // cannot fail on Linux
		}
	}()
	self := lineage{pid: os.Getpid(), parent: os.Getppid(), looksLikeService: looksLikeService}
	if !self.managed(os.Getenv) {
		return &Client{}, nil
	}
	supervised := os.Getenv(supervisorVar) == strconv.Itoa(self.parent)

	timeout, err := sd.SdWatchdogEnabled(false)
	if err != nil {
		return nil, fmt.Errorf("read the service manager's watchdog setting: %w", err)
	}
	c, err := newClient(os.Getenv("NOTIFY_SOCKET"), timeout)
	if err != nil {
		return nil, err
	}
	c.relay = os.Getenv(relayVar) == "1"
	if supervised || os.Getenv("LISTEN_PID") == strconv.Itoa(self.pid) {
		if err := c.inherit(os.Getenv("LISTEN_FDS"), os.Getenv("LISTEN_FDNAMES")); err != nil {
			return nil, err
		}
	}
	if supervised {
		dieWithParent()
	}
	return c, nil
}

// lineage is what tells a service's main process from its descendants.
type lineage struct {
	pid, parent      int
	looksLikeService func() bool
}

// managed reports whether NOTIFY_SOCKET was meant for this very process. A job
// under slurmd, for one, inherits a socket that would ignore it.
func (l lineage) managed(getenv func(string) string) bool {
	if getenv("NOTIFY_SOCKET") == "" {
		return false
	}
	if getenv(supervisorVar) == strconv.Itoa(l.parent) {
		return true
	}
	// SYSTEMD_EXEC_PID came with systemd 248; the others depend on the unit.
	named := false
	for _, name := range []string{"SYSTEMD_EXEC_PID", "WATCHDOG_PID", "LISTEN_PID"} {
		value := getenv(name)
		if value == strconv.Itoa(l.pid) {
			return true
		}
		named = named || value != ""
	}
	return !named && l.looksLikeService()
}

// looksLikeService reports whether this process is a child of systemd and leads
// a session, as every service does. An orphan that systemd adopted rarely leads one.
func looksLikeService() bool {
	if session, err := unix.Getsid(0); err != nil || session != os.Getpid() {
		return false
	}
	name, err := processName(os.Getppid())
	if err != nil {
		return os.Getppid() == 1 // /proc is mounted with hidepid
	}
	return name == "systemd"
}

func processName(pid int) (string, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return "", err
	}
	return process.Comm()
}

func (c *Client) inherit(count, names string) error {
	if count == "" || count == "0" {
		return nil
	}
	list := strings.Split(names, ":")
	if count != strconv.Itoa(len(list)) {
		return fmt.Errorf("the service manager passed LISTEN_FDS=%q but %d names in LISTEN_FDNAMES", count, len(list))
	}
	// All are checked before any is copied, or a copy could fill the place of a missing one.
	for i, name := range list {
		if _, err := unix.FcntlInt(uintptr(firstFD+i), unix.F_SETFD, unix.FD_CLOEXEC); err != nil {
			return fmt.Errorf("inherited descriptor %d (%q): %w", firstFD+i, name, err)
		}
	}
	for i, name := range list {
		c.inherited.put(name, firstFD+i)
	}
	for _, name := range slices.Sorted(maps.Keys(c.inherited)) {
		witness, err := duplicate(c.inherited[name])
		if err != nil {
			return fmt.Errorf("inherited descriptor %q: %w", name, err)
		}
		c.stored.put(name, witness)
	}
	return nil
}

// dieWithParent arms the parent-death signal on a thread that does nothing else.
// The supervisor arms it on the main thread, but the kernel disarms a thread
// that changes its file-system user, and any thread may come to do that.
func dieWithParent() {
	armed := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		_ = unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0) // fails only for a bad signal
		close(armed)
		select {}
	}()
	<-armed
}
