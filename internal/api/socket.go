package api

import (
	"stagefs/internal/fault"
	"stagefs/internal/text"
)

// maxSocketPath is the size of sun_path, less its final NUL.
const maxSocketPath = 107

// CheckSocket refuses a path that the kernel cannot bind or connect to.
func CheckSocket(path string) error {
	if len(path) > maxSocketPath {
		return fault.Usage.Errorf("the socket path %s has %d bytes and Linux allows %d: choose a shorter one",
			text.Printable(path), len(path), maxSocketPath)
	}
	return nil
}
