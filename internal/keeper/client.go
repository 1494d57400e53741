package keeper

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	sd "github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"

	"stagefs/internal/text"
)

const (
	// maxMessage is the longest message that systemd reads.
	maxMessage = 4096
	// sendTimeout bounds the wait for a manager that has stopped reading.
	sendTimeout = 10 * time.Second
)

// Client is the serving process's side of the protocol. Its methods are safe
// for concurrent use, and do nothing on a nil or inert client.
//
// It sends by itself because go-systemd cannot attach a descriptor and needs
// NOTIFY_SOCKET to stay in the environment.
type Client struct {
	address  string // empty if inert
	socket   int    // not connected, so that it outlasts `systemctl daemon-reexec`
	watchdog time.Duration
	relay    bool // see WantsRelay

	mu        sync.Mutex // guards the sets, and orders the messages that change them
	inherited fdSet      // from the predecessor, and not yet taken
	stored    fdSet      // a copy of each descriptor that the manager holds
}

func newClient(address string, watchdog time.Duration) (*Client, error) {
	if !strings.HasPrefix(address, "/") && !strings.HasPrefix(address, "@") {
		return nil, fmt.Errorf("NOTIFY_SOCKET=%q is not a Unix socket; unset it to run without a service manager", address)
	}
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open a socket to the service manager: %w", err)
	}
	timeout := unix.NsecToTimeval(int64(sendTimeout))
	if err := unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &timeout); err != nil {
		_ = unix.Close(socket)
		return nil, fmt.Errorf("set up the socket to the service manager: %w", err)
	}
	return &Client{address: address, socket: socket, watchdog: watchdog, inherited: fdSet{}, stored: fdSet{}}, nil
}

// Managed reports whether systemd or a supervisor listens to this process.
func (c *Client) Managed() bool { return c != nil && c.address != "" }

// Names lists, in order, the inherited descriptors that are neither taken nor removed.
func (c *Client) Names() []string {
	if !c.Managed() {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Sorted(maps.Keys(c.inherited))
}

// Take hands an inherited descriptor over to the caller, once. The manager
// keeps its copy until Remove, so there is no need to store it again.
func (c *Client) Take(name string) (fd int, ok bool) {
	if !c.Managed() {
		return -1, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if fd, ok = c.inherited[name]; !ok {
		return -1, false
	}
	delete(c.inherited, name)
	return fd, true
}

// Store gives the manager a copy of fd, in place of any other of that name.
// Once it returns, the successor gets the copy however this process ends.
// The caller still owns fd.
func (c *Client) Store(name string, fd int) error {
	if !c.Managed() {
		return nil
	}
	if !validName(name) {
		return badName(name)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	witness, err := duplicate(fd)
	if err != nil {
		return fmt.Errorf("store descriptor %s: %w", name, err)
	}
	// systemd would keep both files under the one name. Removing the very file
	// that is being stored would leave a moment in which a crash loses it.
	if old, ok := c.stored[name]; ok && !sameOpenFile(old, fd) {
		err = c.remove(name)
	}
	if err == nil {
		err = c.send("FDSTORE=1\nFDPOLL=0\nFDNAME="+name, unix.UnixRights(fd))
	}
	if err != nil {
		_ = unix.Close(witness)
		return fmt.Errorf("store descriptor %s: %w", name, err)
	}
	c.stored.put(name, witness)
	return nil
}

// Remove makes the manager close its copy, and closes the inherited one unless it was taken.
func (c *Client) Remove(name string) error {
	if !c.Managed() {
		return nil
	}
	if !validName(name) {
		return badName(name)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.remove(name); err != nil {
		return fmt.Errorf("remove stored descriptor %s: %w", name, err)
	}
	return nil
}

func (c *Client) remove(name string) error {
	c.inherited.drop(name)
	c.stored.drop(name)
	return c.send("FDSTOREREMOVE=1\nFDNAME="+name, nil)
}

func badName(name string) error {
	return fmt.Errorf("descriptor name %q: use 1 to 255 printable ASCII characters and no colon", name)
}

// Ready says that start-up or a reload is over. A supervisor holds signals back
// until then, so their handlers must be in place.
func (c *Client) Ready() { c.notify(sd.SdNotifyReady) }

// Reloading says that the configuration is being read again. Ready must follow.
func (c *Client) Reloading() { c.notify(sd.SdNotifyReloading + "\n" + sd.SdNotifyMonotonicUsec()) }

// Stopping says that this process is unmounting and wants no successor.
func (c *Client) Stopping() { c.notify(sd.SdNotifyStopping) }

// Status sets the line that `systemctl status` shows.
func (c *Client) Status(line string) {
	message := "STATUS=" + text.Printable(line)
	c.notify(strings.ToValidUTF8(message[:min(len(message), maxMessage/2)], ""))
}

// WatchdogInterval is how often to call Watchdog: a third of the manager's
// timeout, or 0 if it has none.
func (c *Client) WatchdogInterval() time.Duration {
	if !c.Managed() {
		return 0
	}
	return c.watchdog / 3
}

// Watchdog says that this process still works.
func (c *Client) Watchdog() { c.notify(sd.SdNotifyWatchdog) }

// Exiting announces the exit code, as the last thing before os.Exit. A process
// with a thread stuck on a hung NAS cannot be reaped, and a supervisor goes on
// without it. To systemd this is only information.
func (c *Client) Exiting(code int) { c.notify("EXIT_STATUS=" + strconv.Itoa(code)) }

// notify drops errors: a manager that misses a state acts on its own timeouts.
func (c *Client) notify(message string) {
	if c.Managed() {
		_ = c.send(message, nil)
	}
}

func (c *Client) send(message string, rights []byte) error {
	for {
		err := unix.Sendmsg(c.socket, []byte(message), rights, &unix.SockaddrUnix{Name: c.address}, unix.MSG_NOSIGNAL)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
