package fusefs

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"stagefs/cache"
)

// expireLimit bounds one pass over a generation. A lookup that waits for the source holds a pass up.
const expireLimit = 2 * time.Minute

// ExpireNodes makes the kernel ask again about every name, attribute and ACL of a generation. It tells
// the connections, so it reaches every mount of them in every namespace, whichever directory or file
// is bound there. Cached data and open files stay. An error says which mounts were not reached.
func (s *Server) ExpireNodes(ctx context.Context, g *cache.Generation) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	var failures []error
	if c := s.sealedConn(g.ID()); c != nil {
		// A connection that has ended meanwhile has no mounts left.
		if err := c.expireNodes(ctx, g); err != nil && !s.awaitUnsealed(g.ID()) {
			failures = append(failures, fmt.Errorf("cannot reach its sealed mount: %w", err))
		}
	}
	if s.opt.Single || s.state.knows(g.ID()) {
		if err := s.main.expireNodes(ctx, g); err != nil {
			failures = append(failures, fmt.Errorf("cannot reach the main mount: %w", err))
		}
	}
	return errors.Join(failures...)
}

// expireNodes does the names first. That waits for each directory's lock, and so for the
// lookups under way, whose answers would otherwise bring old attributes in after the second pass.
func (c *conn) expireNodes(ctx context.Context, g *cache.Generation) error {
	namesErr := c.notifyEach(ctx, g, func(messages []byte, dir uint64, e *cache.Entry) []byte {
		parent := nodeID(g, dir)
		if dir == cache.Root && c.fs.top != nil {
			parent = fuse.FUSE_ROOT_ID
		}
		for _, inode := range inodesOf(parent) {
			messages = appendExpiredName(messages, inode, e.Name)
		}
		return messages
	})
	attributesErr := c.notifyEach(ctx, g, func(messages []byte, _ uint64, e *cache.Entry) []byte {
		const attributesOnly = ^uint64(0)
		return append(messages, notification(notifyInode, nodeID(g, e.Node.Serial), attributesOnly, 0)...)
	})
	return errors.Join(namesErr, attributesErr)
}

// appendExpiredName asks for a new lookup of a name, and leaves what is mounted on it. Before Linux 6.2 the name is dropped.
func appendExpiredName(messages []byte, dir uint64, name string) []byte {
	const expireOnly = 1
	message := withLength(notification(notifyEntry, dir), len(name), len(name)+1)
	binary.NativeEndian.PutUint32(message[len(message)-4:], expireOnly)
	return append(append(messages, message...), name+"\x00"...)
}

// notifyEach has a helper send the messages that add appends for each entry below a generation's root.
func (c *conn) notifyEach(ctx context.Context, g *cache.Generation, add func(messages []byte, dir uint64, e *cache.Entry) []byte) error {
	ctx, cancel := context.WithTimeout(ctx, expireLimit)
	defer cancel()
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		out := bufio.NewWriterSize(w, batchSize)
		var messages []byte
		err := g.Walk(func(path string, dir uint64, e *cache.Entry) error {
			if path == "" {
				return nil
			}
			messages = add(messages[:0], dir, e)
			_, err := out.Write(messages)
			return err
		})
		w.CloseWithError(errors.Join(err, out.Flush()))
	}()
	err := c.server.help(ctx, c, r, helpNotify)
	_ = r.Close()
	<-done
	return err
}
