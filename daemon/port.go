package daemon

import (
	"context"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"stagefs/internal/fault"
)

const (
	// portName is the keeper's copy of the listener. With it a successor can
	// free the port, which a process that is stuck while exiting would keep.
	portName  = "metrics"
	portRetry = 100 * time.Millisecond
)

// web is the TCP listener for metrics and health checks, if there is one.
type web struct {
	d        *daemon
	listener atomic.Pointer[net.TCPListener] // nil until the port is free
	server   *http.Server                    // nil without an address
	stop     context.CancelFunc
	served   sync.WaitGroup
}

func (d *daemon) listenWeb(takenOver bool) (*web, error) {
	if fd, ok := d.opt.Keeper.Take(portName); ok {
		_ = unix.Shutdown(fd, unix.SHUT_RDWR) // ends the listening for all who have a copy
		_ = unix.Close(fd)
		_ = d.opt.Keeper.Remove(portName) // a copy that stays holds no port
	}
	w := &web{d: d, stop: func() {}}
	if d.cfg().MetricsAddr == "" {
		return w, nil
	}
	if err := w.listen(); err != nil {
		if !takenOver && !d.store.Superseded() {
			return nil, fault.Usage.Errorf("cannot serve metrics: %w; choose another metrics address", err)
		}
		d.log.Error("cannot serve metrics; the mount goes on without them until the port is free", "error", err)
	}
	w.server = newHTTPServer(d.webRoutes(), d.log)
	w.server.WriteTimeout = ioLimit
	return w, nil
}

func (w *web) listen() error {
	address, err := net.ResolveTCPAddr("tcp", w.d.cfg().MetricsAddr)
	if err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp", address)
	if err != nil {
		return err
	}
	if err := storeSocket(w.d.opt.Keeper, portName, listener); err != nil {
		_ = listener.Close()
		return err
	}
	w.listener.Store(listener)
	return nil
}

func (w *web) address() string {
	if listener := w.listener.Load(); listener != nil {
		return listener.Addr().String()
	}
	return ""
}

func (w *web) start() {
	if w.server == nil {
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	w.stop = stop
	w.served.Go(func() {
		for w.listener.Load() == nil {
			select {
			case <-ctx.Done():
				return
			case <-time.After(portRetry):
				_ = w.listen() // the first failure has been logged
			}
		}
		_ = w.server.Serve(netutil.LimitListener(w.listener.Load(), 256)) // it ends with close
	})
}

// close also frees the port from the keeper's copy, which an older release would never let go.
func (w *web) close() {
	if w.server == nil {
		return
	}
	w.stop()
	_ = w.server.Close()
	w.served.Wait()
	if listener := w.listener.Load(); listener != nil {
		_ = listener.Close()
		_ = w.d.opt.Keeper.Remove(portName) // or else the successor does
	}
}
