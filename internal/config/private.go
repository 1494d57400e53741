package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"stagefs/internal/api"
	"stagefs/internal/text"
)

const socketName = "stagefs.sock"

// RuntimeDirs lists where the calling user's own sockets may be, best first.
// The last does not depend on the environment, which differs between a login and a job.
func RuntimeDirs() []string {
	fallback := "/tmp/stagefs-" + strconv.Itoa(os.Geteuid())
	const longest = 64 // leaves room for a socket's name
	if dir := os.Getenv("XDG_RUNTIME_DIR"); filepath.IsAbs(dir) && len(dir) <= longest && checkPrivate(dir) == nil {
		return []string{filepath.Join(dir, "stagefs"), fallback}
	}
	return []string{fallback}
}

func defaultSocket() string {
	if os.Geteuid() == 0 {
		return api.DefaultSocket
	}
	return filepath.Join(RuntimeDirs()[0], socketName)
}

// FindSocket returns the socket for a client that was given none: that of the user's own
// daemon if there is one, else the one that DefaultFile names, else api.DefaultSocket.
func FindSocket() string {
	var own []string
	if os.Geteuid() != 0 {
		own = RuntimeDirs()
	}
	return findSocket(own, DefaultFile)
}

func findSocket(own []string, file string) string {
	for _, dir := range own {
		// Anyone can make a directory in /tmp, and would then answer in the daemon's name.
		socket := filepath.Join(dir, socketName)
		if _, err := os.Lstat(socket); err == nil && checkPrivate(dir) == nil {
			return socket
		}
	}
	if c, err := Load(file); err == nil {
		return c.NodeSocket()
	}
	return api.DefaultSocket
}

// NodeSocket is where a daemon that root runs with these settings listens, whoever has read them.
func (c Config) NodeSocket() string {
	if c.Socket == defaultSocket() {
		return api.DefaultSocket
	}
	return c.Socket
}

// MakePrivate creates dir if it is missing, and checks that only the calling user can enter it.
func MakePrivate(dir string) error {
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return checkPrivate(dir)
}

func checkPrivate(dir string) error {
	info, err := os.Lstat(dir)
	if err != nil {
		return err
	}
	st, ok := info.Sys().(*syscall.Stat_t)
	if !ok || !info.IsDir() || int(st.Uid) != os.Geteuid() || info.Mode().Perm()&0o077 != 0 {
		return fmt.Errorf("%s is not a directory of your own with mode 0700", text.Printable(dir))
	}
	return nil
}
