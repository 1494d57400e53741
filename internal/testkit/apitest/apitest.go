// Package apitest is a scripted daemon, for the tests of its clients. It speaks
// the control protocol on a temporary socket and has no behaviour of its own.
package apitest

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"stagefs/internal/api"
)

// Daemon answers the routes given to Handle, until the test ends.
type Daemon struct {
	Socket string
	mux    http.ServeMux
	server *http.Server
	t      testing.TB
}

// Socket returns a path, in a directory of its own, on which nothing listens.
func Socket(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "api") // t.TempDir can be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return filepath.Join(dir, "socket")
}

// New starts a daemon.
func New(t testing.TB) *Daemon {
	t.Helper()
	d := &Daemon{Socket: Socket(t), t: t}
	d.Start()
	t.Cleanup(d.Stop)
	return d
}

// Start listens again after Stop.
func (d *Daemon) Start() {
	listener, err := net.Listen("unix", d.Socket)
	if err != nil {
		d.t.Fatal(err)
	}
	server := &http.Server{Handler: &d.mux}
	d.server = server
	go func() { _ = server.Serve(listener) }() // Stop ends it
}

// Stop breaks every connection and removes the socket.
func (d *Daemon) Stop() { _ = d.server.Close() }

// Call is a request in progress. Its context ends when the client hangs up.
type Call struct {
	context.Context
	w http.ResponseWriter
}

// Progress sends a progress event.
func (c Call) Progress(versions ...api.Status) { send(c.w, api.Event[api.Empty]{Progress: versions}) }

func send[R any](w http.ResponseWriter, event api.Event[R]) {
	if json.NewEncoder(w).Encode(event) == nil {
		_ = http.NewResponseController(w).Flush()
	}
}

// Handle answers a route with what answer returns.
func Handle[Q, R any](d *Daemon, route string, answer func(Call, Q) (R, error)) {
	d.mux.HandleFunc("POST "+route, func(w http.ResponseWriter, r *http.Request) {
		var request Q
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		result, err := answer(Call{r.Context(), w}, request)
		if err != nil {
			send(w, api.Event[R]{Error: api.ErrorOf(err)})
			return
		}
		send(w, api.Event[R]{Result: &result})
	})
}

// Answer gives every request to a route the same result.
func Answer[R any](d *Daemon, route string, result R) {
	Handle(d, route, func(Call, json.RawMessage) (R, error) { return result, nil })
}
