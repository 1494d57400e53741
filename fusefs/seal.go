package fusefs

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
)

// MaxSealed bounds the sealed mounts, each of which keeps a few threads.
const MaxSealed = 256

// ErrBusy means that something in a version is open.
var ErrBusy = errors.New("files in it are open")

func sealedName(generation uint32) string {
	return sealedPrefix + strconv.FormatUint(uint64(generation), 10)
}

func (s *Server) sealedConn(generation uint32) *conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sealed[generation]
}

// Sealed reports whether a generation is served without OPEN, in this mount namespace or another.
func (s *Server) Sealed(generation uint32) bool {
	return s.sealedConn(generation) != nil || s.main.fs.noOpen.Load()
}

// Seal serves the ready version at path without OPEN, unless something in it is open.
// A mount of a single version needs no second mount for that, and so no privilege.
func (s *Server) Seal(g *cache.Generation, path string) error {
	s.sealing.Lock()
	defer s.sealing.Unlock()
	s.mu.Lock()
	count := len(s.sealed)
	s.mu.Unlock()
	switch _, backed := s.handles.counts(); {
	case s.ctx.Err() != nil:
		return s.ctx.Err()
	case s.Sealed(g.ID()) || !s.offers(fuse.CAP_NO_OPEN_SUPPORT):
		return nil
	case s.opt.Single && backed == 0:
		s.main.fs.noOpen.Store(true)
		return nil
	case s.opt.Single || s.HasOpen(g.ID()):
		return ErrBusy
	case !s.opt.Shared || count >= MaxSealed:
		return nil
	}
	device, err := openDevice()
	if err != nil {
		return err
	}
	// The keeper has the descriptor first, or a crash could leave a dead mount over the version.
	detached, err := -1, s.opt.Keeper.Store(sealedName(g.ID()), device)
	ctx, cancel := context.WithTimeout(s.ctx, helperLimit)
	defer cancel()
	if err == nil && mountAt(s.opt.Path).aliasRoot {
		detached, err = detachedMount(device)
	} else if err == nil {
		err = s.help(ctx, descriptor(device), nil, helpMount, path, strconv.FormatUint(nodeID(g, cache.Root), 10))
	}
	// Whatever the helper said, the first read shows whether the mount exists.
	if c := s.serveSealed(g.ID(), device, false); detached >= 0 {
		err = s.attach(ctx, c, detached, path, nodeID(g, cache.Root))
	}
	if err == nil {
		widenReadAhead(path)
	}
	return err
}

// serveSealed serves a connection until the kernel ends it, which is when no namespace uses the mount any more.
func (s *Server) serveSealed(generation uint32, device int, inherited bool) *conn {
	fs := s.newFileSystem()
	fs.sealed, fs.top = true, func() Version { return s.opt.Namespace.Version(generation) }
	fs.noOpen.Store(true)
	c := s.newConn(device, fs)
	s.mu.Lock()
	s.sealed[generation] = c
	s.mu.Unlock()
	c.serve(inherited)
	s.watchers.Go(func() {
		select {
		case <-s.ctx.Done():
			return
		case <-c.ended:
		}
		if err := s.opt.Keeper.Remove(sealedName(generation)); err != nil {
			s.opt.Log.Warn("cannot release a sealed mount's descriptor", "error", err)
		}
		s.mu.Lock()
		delete(s.sealed, generation)
		s.mu.Unlock()
		c.close()
	})
	return c
}

// Unseal removes the sealed mount at path, or returns ErrBusy. It reports
// whether the mount lives on in another namespace, where its use cannot be seen.
func (s *Server) Unseal(g *cache.Generation, path string) (lingers bool, err error) {
	s.sealing.Lock()
	defer s.sealing.Unlock()
	if s.sealedConn(g.ID()) == nil {
		return false, nil
	}
	if mountAt(path).ours {
		ctx, cancel := context.WithTimeout(s.ctx, helperLimit)
		defer cancel()
		if err := s.help(ctx, nil, nil, helpUnmount, path); errors.Is(err, unix.EBUSY) {
			return false, ErrBusy
		} else if err != nil {
			return false, err
		}
	}
	for range 100 {
		if s.sealedConn(g.ID()) == nil {
			return false, nil
		}
		time.Sleep(2 * time.Millisecond)
	}
	return true, nil
}

// Busy reports whether something is open in the sealed mount at path, if there is one.
func (s *Server) Busy(g *cache.Generation, path string) bool {
	s.sealing.Lock()
	defer s.sealing.Unlock()
	if s.sealedConn(g.ID()) == nil || !mountAt(path).ours {
		return false
	}
	ctx, cancel := context.WithTimeout(s.ctx, helperLimit)
	defer cancel()
	return errors.Is(s.help(ctx, nil, nil, helpBusy, path), unix.EBUSY)
}
