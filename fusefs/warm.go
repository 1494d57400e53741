package fusefs

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"os"
	"runtime"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"stagefs/cache"
	"stagefs/internal/manifest"
)

// Warmth says how much of a version to put in the kernel's caches.
type Warmth int

// Each includes those before it.
const (
	WarmEntries Warmth = iota
	WarmSmallFiles
	WarmAll
)

// Warm fills the kernel's caches for the ready version at path: its entries by
// listing them, and small files' pages from long reads of the segments.
// Readers who do not own the files also need their ACLs, which take a request each.
func (s *Server) Warm(ctx context.Context, g *cache.Generation, path string, warmth Warmth, acls bool) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	err := s.help(ctx, nil, nil, helpWarm, path, strconv.FormatBool(warmth == WarmAll && g.Summary().Large > 0),
		strconv.FormatBool(s.opt.Shared && acls), s.sharedArg())
	if err != nil || warmth < WarmSmallFiles {
		return err
	}
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		out := bufio.NewWriterSize(w, 1<<20)
		err := g.Stream(func(n *cache.Node, data []byte) error {
			_, _ = out.Write(withLength(notification(notifyStore, nodeID(g, n.Serial), 0), len(data), len(data)))
			_, err := out.Write(data)
			return err
		})
		w.CloseWithError(errors.Join(err, out.Flush()))
	}()
	err = s.help(ctx, cmp.Or(s.sealedConn(g.ID()), s.main), r, helpNotify)
	_ = r.Close()
	<-done
	return err
}

// warmTree lists every directory, which makes the kernel cache each entry with its attributes.
func warmTree(root string, readLarge, acls bool) {
	var group sync.WaitGroup
	spare := make(chan struct{}, max(runtime.NumCPU(), 8))
	var visit func(path string, dir bool)
	visit = func(path string, dir bool) {
		if !dir {
			if info, err := os.Lstat(path); err != nil || info.Size() <= manifest.PieceSize {
				return
			}
		}
		f, err := os.Open(path)
		if err != nil {
			return
		}
		defer f.Close()
		if !dir {
			_, err = bufio.NewReaderSize(f, maxRead).Discard(math.MaxInt)
		}
		for err == nil {
			var entries []os.DirEntry
			entries, err = f.ReadDir(4096)
			for _, e := range entries {
				if acls && (e.IsDir() || e.Type().IsRegular()) {
					_, _ = unix.Lgetxattr(path+"/"+e.Name(), aclName, nil)
				}
				if !e.IsDir() && (!readLarge || !e.Type().IsRegular()) {
					continue
				}
				select {
				case spare <- struct{}{}:
					group.Go(func() {
						visit(path+"/"+e.Name(), e.IsDir())
						<-spare
					})
				default:
					visit(path+"/"+e.Name(), e.IsDir())
				}
			}
		}
	}
	visit(root, true)
	group.Wait()
}
