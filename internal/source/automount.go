package source

import (
	"errors"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// automount(8) answers ENOENT both for a key that its map lacks and, after a while, for one whose
// server is down. So a key is taken to be down if there is other evidence that it exists: the node
// has a version from it, or autofs shows a directory for it, as with a direct or browsable map.

// errUnmounted holds no errno, so Error gives it the class Unavailable.
var errUnmounted = errors.New("the automounter cannot mount it; check that the NAS is up, and that the map still has it")

// missedOnAutofs reports whether err, for a real path, is the automounter's answer and not a NAS's.
// The kernel gives ELOOP if the new mount does not reach this mount namespace.
func (s *Set) missedOnAutofs(path string, err error) bool {
	return (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ELOOP)) && s.onAutofs(path)
}

// orUnmounted explains the failure to reach a real path that has been there before.
func (s *Set) orUnmounted(path string, err error) error {
	if s.missedOnAutofs(path, err) {
		return errUnmounted
	}
	return err
}

// triggerFailed reports whether err is about a directory that autofs shows and could not mount.
func (s *Set) triggerFailed(path string, err error) bool {
	if !s.missedOnAutofs(path, err) {
		return false
	}
	dirfd, err := s.open(filepath.Dir(path), lookupFlags)
	if err != nil {
		return false
	}
	defer unix.Close(dirfd)
	_, err = statx(dirfd, filepath.Base(path), unix.AT_NO_AUTOMOUNT)
	return err == nil
}

// knownKeyFailed reports whether err is about an automount from which the node has a version.
func (s *Set) knownKeyFailed(path string, err error) bool {
	return s.HasVersionUnder != nil && s.missedOnAutofs(path, err) && s.HasVersionUnder(path)
}
