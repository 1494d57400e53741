package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"stagefs/internal/catalog"
	"stagefs/internal/dying"
	"stagefs/internal/fault"
	"stagefs/internal/keeper"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const controlName = "control"

// control is the socket that commands come in on.
type control struct {
	*net.UnixListener
	d      *daemon
	server *http.Server
	served sync.WaitGroup
	// keep leaves the socket to a successor, so that clients wait for that in its backlog.
	keep bool

	admission *admission
}

func (d *daemon) listenControl() (*control, error) {
	c := &control{d: d, admission: newAdmission()}
	path, k := d.cfg().Socket, d.opt.Keeper
	if fd, ok := k.Take(controlName); ok {
		_ = unix.Listen(fd, math.MaxInt32) // for listenerIsDying; the kernel limits the backlog
		f := os.NewFile(uintptr(fd), controlName)
		listener, _ := net.FileListener(f)
		_ = f.Close()
		if l, ok := listener.(*net.UnixListener); ok {
			if _, err := os.Lstat(path); err == nil && l.Addr().String() == path {
				c.UnixListener, c.keep = l, true
				return c, nil
			}
			_ = l.Close()
		}
	}
	var err error
	if c.UnixListener, err = listenUnix(path, d.shared); err != nil {
		return nil, err
	}
	if err := storeSocket(k, controlName, c.UnixListener); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func storeSocket(k *keeper.Client, name string, socket syscall.Conn) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = k.Store(name, int(fd)) })
	return errors.Join(closed, err)
}

func listenUnix(path string, shared bool) (*net.UnixListener, error) {
	name := text.Printable(path)
	if info, err := os.Lstat(path); err == nil && info.Mode()&fs.ModeSocket == 0 {
		return nil, fault.Usage.Errorf("%s exists and is no socket; choose another path for the socket", name)
	} else if err == nil {
		if conn, err := net.DialTimeout("unix", path, time.Second); err == nil {
			abandoned := listenerIsDying(conn)
			_ = conn.Close()
			if !abandoned {
				return nil, fault.NoSpace.Errorf("another daemon listens on %s; stop it, or choose another socket", name)
			}
		}
		_ = os.Remove(path)
	}
	err := os.MkdirAll(filepath.Dir(path), 0o755)
	var l *net.UnixListener
	if err == nil {
		l, err = net.ListenUnix("unix", &net.UnixAddr{Name: path, Net: "unix"})
	}
	if errors.Is(err, fs.ErrPermission) {
		return nil, fault.Permission.Errorf("cannot listen on %s: %w; choose another path with --socket", name, err)
	} else if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w", name, err)
	}
	l.SetUnlinkOnClose(false)
	mode := fs.FileMode(0o600)
	if shared {
		mode = 0o666
	}
	if err := os.Chmod(path, mode); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// listenerIsDying reports whether the process that last called listen keeps the socket only because it is stuck.
func listenerIsDying(conn net.Conn) bool {
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		return false
	}
	listener, err := callerOf(unixConn)
	return err == nil && dying.Process(listener.PID)
}

// peer is a connection, with who is at its other end.
type peer struct {
	*net.UnixConn
	caller catalog.Caller
	ticket
}

func (p *peer) Close() error {
	p.release()
	return p.UnixConn.Close()
}

// Accept learns each caller's identity from the kernel.
func (c *control) Accept() (net.Conn, error) {
	for {
		conn, err := c.AcceptUnix()
		if err != nil {
			return nil, err
		}
		p := &peer{UnixConn: conn}
		if p.caller, err = callerOf(conn); err == nil && c.admit(p) {
			return p, nil
		}
		_ = conn.Close()
	}
}

// admit gives a connection its ticket, and reports whether to keep it.
func (c *control) admit(p *peer) (keep bool) {
	operator := p.caller.Operator("") == nil
	p.ticket, keep = c.admission.admit(p.caller.UID, operator)
	if !operator && !c.d.shared {
		p.refusal = fault.Permission.Errorf("this daemon serves only user %d", source.Self().UID)
	}
	return keep
}

func callerOf(conn *net.UnixConn) (caller catalog.Caller, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return caller, err
	}
	closed := raw.Control(func(fd uintptr) {
		var cred *unix.Ucred
		if cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			caller.UID, caller.GID, caller.PID = cred.Uid, cred.Gid, int(cred.Pid)
			caller.Groups, err = peerGroups(fd)
		}
	})
	return caller, errors.Join(closed, err)
}

func peerGroups(fd uintptr) (groups []int, err error) {
	for size := uint32(256); ; {
		ids := make([]uint32, size/4+1)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS, uintptr(unsafe.Pointer(&ids[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno == unix.ERANGE {
			continue // size now says how much is needed
		} else if errno != 0 {
			return nil, errno
		}
		for _, id := range ids[:size/4] {
			groups = append(groups, int(id))
		}
		return groups, nil
	}
}

type peerKey struct{}

func newHTTPServer(handler http.Handler, log *slog.Logger) *http.Server {
	return &http.Server{
		Handler: handler, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
		ReadHeaderTimeout: 5 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 16 << 10,
	}
}

func (c *control) start() {
	c.keep = false
	c.server = newHTTPServer(c.d.routes(), c.d.log)
	c.server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, peerKey{}, conn)
	}
	c.served.Go(func() { _ = c.server.Serve(c) }) // it ends with stop
}

// stop breaks all connections. A client that was waiting for a stage connects again.
func (c *control) stop() {
	if c.server != nil {
		_ = c.server.Close()
	}
	_ = c.Close()
	c.served.Wait()
}

func (c *control) close() {
	c.stop()
	if !c.keep {
		_ = os.Remove(c.d.cfg().Socket)
		_ = c.d.opt.Keeper.Remove(controlName)
	}
}
