package keeper

import (
	"fmt"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// inbox is the supervisor's NOTIFY_SOCKET. Its name is abstract, so it needs no
// directory and leaves nothing behind; the sender's pid decides who is heard.
type inbox struct {
	address  string
	fd       int
	file     *os.File      // owns fd
	readable chan struct{} // yields while a message waits
	closed   chan struct{}
	watcher  sync.WaitGroup
}

// message is one notification.
type message struct {
	fields    map[string]string
	fds       []int
	truncated bool
}

func openInbox() (*inbox, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	in := &inbox{fd: fd, file: os.NewFile(uintptr(fd), "notify"), readable: make(chan struct{}), closed: make(chan struct{})}
	if err := in.listen(); err != nil {
		in.close()
		return nil, err
	}
	return in, nil
}

func (in *inbox) listen() error {
	if err := unix.SetsockoptInt(in.fd, unix.SOL_SOCKET, unix.SO_PASSCRED, 1); err != nil {
		return err
	}
	if err := unix.Bind(in.fd, &unix.SockaddrUnix{}); err != nil { // the kernel picks a free name
		return err
	}
	bound, err := unix.Getsockname(in.fd)
	if err != nil {
		return err
	}
	address, ok := bound.(*unix.SockaddrUnix)
	if !ok {
		return fmt.Errorf("unexpected socket address %T", bound)
	}
	in.address = address.Name
	conn, err := in.file.SyscallConn()
	if err != nil {
		return err
	}
	// The watcher reads nothing. So when a child has ended, all that it said is
	// either handled or still in the socket, and never on its way between the two.
	waiting := func(uintptr) bool { _, ok := in.nextSender(); return ok }
	in.watcher.Go(func() {
		for conn.Read(waiting) == nil {
			select {
			case in.readable <- struct{}{}:
			case <-in.closed:
				return
			}
		}
	})
	return nil
}

func (in *inbox) close() {
	close(in.closed)
	_ = in.file.Close()
	in.watcher.Wait()
}

// drain hands over the waiting messages of process pid and discards all others.
func (in *inbox) drain(pid int, handle func(message)) {
	// More than the socket can queue, yet a stranger cannot keep the caller here.
	const most = 1 << 14
	for range most {
		sender, ok := in.nextSender()
		if !ok {
			return
		}
		if sender != pid || pid == 0 {
			// With no room for descriptors the kernel drops them. Closing a
			// stranger's file here could block on its file system.
			_, _ = unix.Read(in.fd, make([]byte, 1))
		} else if m, err := in.receive(); err == nil {
			handle(m)
		}
	}
}

// nextSender peeks at the first message, with room for its credentials alone.
// A sender outside this pid namespace shows as 0.
func (in *inbox) nextSender() (pid int, ok bool) {
	control := make([]byte, unix.CmsgSpace(unix.SizeofUcred))
	_, n, _, _, err := unix.Recvmsg(in.fd, make([]byte, 1), control, unix.MSG_PEEK)
	if err != nil {
		return 0, false
	}
	if parts, err := unix.ParseSocketControlMessage(control[:n]); err == nil && len(parts) > 0 {
		if cred, err := unix.ParseUnixCredentials(&parts[0]); err == nil {
			return int(cred.Pid), true
		}
	}
	return 0, true
}

func (in *inbox) receive() (message, error) {
	body := make([]byte, maxMessage)
	control := make([]byte, unix.CmsgSpace(unix.SizeofUcred)+unix.CmsgSpace(4))
	n, controlLen, flags, _, err := unix.Recvmsg(in.fd, body, control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return message{}, err
	}
	m := message{fields: map[string]string{}, truncated: flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0}
	parts, err := unix.ParseSocketControlMessage(control[:controlLen])
	if err != nil {
		return message{}, err
	}
	for i := range parts {
		if fds, err := unix.ParseUnixRights(&parts[i]); err == nil {
			m.fds = append(m.fds, fds...)
		}
	}
	for line := range strings.SplitSeq(string(body[:n]), "\n") {
		if key, value, ok := strings.Cut(line, "="); ok {
			m.fields[key] = value
		}
	}
	return m, nil
}
