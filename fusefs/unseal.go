package fusefs

import (
	"errors"

	"golang.org/x/sys/unix"

	"stagefs/cache"
)

// Unseal removes the sealed mount at path, or returns ErrBusy. It reports
// whether the mount lives on in another namespace, where its use cannot be seen.
func (s *Server) Unseal(g *cache.Generation, path string) (lingers bool, err error) {
	ctx, unlock, err := s.seals.lock(path)
	if err == nil {
		defer unlock()
	}
	if s.sealedConn(g.ID()) == nil {
		return false, nil
	}
	if err == nil && mountAt(path).ours {
		err = s.help(ctx, nil, nil, helpUnmount, path)
	}
	if errors.Is(err, unix.EBUSY) {
		return false, ErrBusy
	} else if err != nil {
		return false, err
	}
	return !s.awaitUnsealed(g.ID()), nil
}

// Busy reports whether something is open in the sealed mount at path, if there is one.
func (s *Server) Busy(g *cache.Generation, path string) bool {
	ctx, unlock, err := s.seals.lock(path)
	if err != nil {
		return false
	}
	defer unlock()
	if s.sealedConn(g.ID()) == nil || !mountAt(path).ours {
		return false
	}
	return errors.Is(s.help(ctx, nil, nil, helpBusy, path), unix.EBUSY)
}
