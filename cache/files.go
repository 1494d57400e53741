package cache

import (
	"container/list"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	segmentPrefix = "seg-"
	filePrefix    = "file-"

	maxOpenFiles = 2048
	// maxDiskReads bounds the threads that wait for the disk.
	maxDiskReads = 128
)

// segmentID is unique in the cache, so a segment has one name in every folder that shares it.
func (g *Generation) segmentID(number uint32) uint64 { return uint64(g.id)<<32 | uint64(number) }

func segmentName(id uint64) string { return fmt.Sprintf("%s%d-%d", segmentPrefix, id>>32, uint32(id)) }

func parseSegmentName(name string) (uint64, bool) {
	rest, ok := strings.CutPrefix(name, segmentPrefix)
	first, second, _ := strings.Cut(rest, "-")
	gen, err1 := strconv.ParseUint(first, 10, 32)
	number, err2 := strconv.ParseUint(second, 10, 32)
	return gen<<32 | number, ok && err1 == nil && err2 == nil
}

// dataFile names a segment or a large file within a generation.
type dataFile struct {
	id    uint64 // a segment's ID, or a large file's serial
	large bool
}

func (f dataFile) name() string {
	if f.large {
		return filePrefix + strconv.FormatUint(f.id, 10)
	}
	return segmentName(f.id)
}

type openMode int

const (
	readBuffered openMode = iota
	readDirect
	writeBuffered
	writeDirect
)

type fileKey struct {
	dataFile
	gen  uint32
	mode openMode
}

// openFile is a shared descriptor.
type openFile struct {
	fd    int
	key   fileKey
	users int           // guarded by fileCache.mu, as is place
	place *list.Element // nil once it is to be closed by its last user
}

// fileCache bounds the descriptors of data files, closing the least recently used.
type fileCache struct {
	reads chan struct{}
	limit int

	mu     sync.Mutex
	open   map[fileKey]*openFile
	recent list.List
	// forgets counts the calls of forget. A file that was being opened during one may have been removed, and is not kept.
	forgets uint64
}

func newFileCache() *fileCache {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return &fileCache{
		reads: make(chan struct{}, maxDiskReads), open: map[fileKey]*openFile{},
		limit: int(min(max(limit.Cur/4, 16), maxOpenFiles)),
	}
}

func (c *fileCache) acquire(k fileKey, open func() (int, error)) (*openFile, error) {
	c.mu.Lock()
	if f := c.open[k]; f != nil {
		f.users++
		c.recent.MoveToFront(f.place)
		c.mu.Unlock()
		return f, nil
	}
	forgets := c.forgets
	c.mu.Unlock()
	fd, err := open()
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.forgets != forgets {
		return &openFile{fd: fd, key: k, users: 1}, nil
	}
	if twin := c.open[k]; twin != nil {
		c.retire(twin)
	}
	f := &openFile{fd: fd, key: k, users: 1}
	c.open[k], f.place = f, c.recent.PushFront(f)
	if oldest, ok := c.recent.Back().Value.(*openFile); ok && len(c.open) > c.limit {
		c.retire(oldest)
	}
	return f, nil
}

func (c *fileCache) retire(f *openFile) {
	delete(c.open, f.key)
	c.recent.Remove(f.place)
	f.place = nil
	if f.users == 0 {
		_ = unix.Close(f.fd)
	}
}

func (c *fileCache) release(f *openFile) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f.users--
	if f.users == 0 && f.place == nil {
		_ = unix.Close(f.fd)
	}
}

// forget closes the files that match, so that removing them frees their space.
func (c *fileCache) forget(match func(fileKey) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.forgets++
	for k, f := range c.open {
		if match(k) {
			c.retire(f)
		}
	}
}

func openPath(path string, mode openMode) (int, error) {
	flags := unix.O_CLOEXEC | unix.O_NOATIME
	if mode >= writeBuffered {
		flags |= unix.O_RDWR | unix.O_CREAT
	}
	fd, err := -1, error(unix.EINVAL)
	if mode == readDirect || mode == writeDirect {
		fd, err = unix.Open(path, flags|unix.O_DIRECT, 0o600)
	}
	if errors.Is(err, unix.EINVAL) { // also where the file system has no direct I/O
		fd, err = unix.Open(path, flags, 0o600)
	}
	if err != nil {
		return -1, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return fd, nil
}

// pread reads at least need bytes into buf.
func (c *fileCache) pread(f *openFile, buf []byte, off int64, need int) error {
	c.reads <- struct{}{}
	defer func() { <-c.reads }()
	for done := 0; done < need; {
		switch n, err := unix.Pread(f.fd, buf[done:], off+int64(done)); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return err
		case n == 0:
			return io.ErrUnexpectedEOF
		default:
			done += n
		}
	}
	return nil
}

func pwrite(fd int, data []byte, off int64) error {
	for len(data) > 0 {
		n, err := unix.Pwrite(fd, data, off)
		if err == nil {
			data, off = data[n:], off+int64(n)
		} else if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
	return nil
}
