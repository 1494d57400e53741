package fusefs

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// stateFormat is the version of the layout below. A release that changes it must still read the old ones.
	stateFormat = 1

	maxHandles = 1 << 20
	maxNames   = 1 << 17
	maxKnown   = 1 << 16
	pathSize   = 4096
)

// shared is all that must outlive the process for the kernel's view to stay
// valid. Each record is made valid by one last atomic store, so a kill at any
// point leaves it whole. Its pages cost memory only once they are used.
type shared struct {
	format    uint64
	commits   atomic.Uint64
	takeovers atomic.Uint64
	drains    atomic.Uint64 // takeovers before which every request was answered
	single    atomic.Uint32 // the generation at the root of a single mount

	handlesUsed, namesUsed, knownUsed atomic.Uint32
	lastBacking                       atomic.Int32

	initSize        atomic.Uint32
	init            [256]byte // the kernel's INIT request
	mount, cacheDir [pathSize]byte

	known   [maxKnown]knownRoot
	names   [maxNames][256]byte // a length and the bytes
	handles [maxHandles]handleSlot
}

// knownRoot counts the kernel's references to a generation's root. Every open
// file, working directory and bind mount in the generation keeps one.
type knownRoot struct {
	generation atomic.Uint32
	lookups    atomic.Int64
}

// State is the shared memory of a mount.
type State struct {
	fd  int
	mem []byte
	*shared

	mu      sync.Mutex
	nameIDs map[string]uint32
	roots   map[uint32]*knownRoot
}

const stateSize = int(unsafe.Sizeof(shared{}))

// NewState makes the state of a new mount.
func NewState(mount, cacheDir string) (*State, error) {
	fd, err := unix.MemfdCreate("stagefs-state", unix.MFD_CLOEXEC)
	if err == nil {
		err = unix.Ftruncate(fd, int64(stateSize))
	}
	if err != nil {
		return nil, fmt.Errorf("making shared memory: %w", err)
	}
	s, err := mapState(fd)
	if err == nil {
		s.format = stateFormat
		copy(s.mount[:pathSize-1], mount)
		copy(s.cacheDir[:pathSize-1], cacheDir)
	}
	return s, err
}

// InheritState takes over the state that an earlier process left in fd.
func InheritState(fd int) (*State, error) {
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil || st.Size != int64(stateSize) {
		_ = unix.Close(fd)
		return nil, errors.New("the mount's state is in another format")
	}
	s, err := mapState(fd)
	if err != nil {
		return nil, err
	} else if s.format != stateFormat {
		defer s.Close()
		return nil, fmt.Errorf("the mount's state is in format %d, and this release reads %d", s.format, stateFormat)
	}
	for i := range s.namesUsed.Load() {
		s.nameIDs[s.name(i)] = i
	}
	for i := range s.knownUsed.Load() {
		if root := &s.known[i]; root.lookups.Load() > 0 {
			s.roots[root.generation.Load()] = root
		}
	}
	return s, nil
}

func mapState(fd int) (*State, error) {
	mem, err := unix.Mmap(fd, 0, stateSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("mapping shared memory: %w", err)
	}
	return &State{fd: fd, mem: mem, shared: (*shared)(unsafe.Pointer(&mem[0])), nameIDs: map[string]uint32{}, roots: map[uint32]*knownRoot{}}, nil
}

// Close gives up a state that has not been served.
func (s *State) Close() {
	_ = unix.Munmap(s.mem)
	_ = unix.Close(s.fd)
}

// Paths returns the mountpoint, and the cache directory whose node IDs the kernel knows.
func (s *State) Paths() (mount, cacheDir string) {
	return unix.ByteSliceToString(s.mount[:]), unix.ByteSliceToString(s.cacheDir[:])
}

// Commits is the counter for cache.Options.Commits.
func (s *State) Commits() *atomic.Uint64 { return &s.commits }

// Single holds the generation at the root of a mount that has only one, or 0.
func (s *State) Single() *atomic.Uint32 { return &s.single }

// Takeovers returns how many processes have taken the mount over.
func (s *State) Takeovers() uint64 { return s.takeovers.Load() }

func (s *State) name(id uint32) string {
	if id >= s.namesUsed.Load() {
		return ""
	}
	record := &s.names[id]
	return string(record[1:][:record[0]])
}

// nameID returns the lasting number of a dataset's name or a link's text.
func (s *State) nameID(name string, add bool) (uint32, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	id, ok := s.nameIDs[name]
	if !ok && add && s.namesUsed.Load() < maxNames {
		id, ok = s.namesUsed.Load(), true
		s.names[id][0] = byte(copy(s.names[id][1:], name))
		s.nameIDs[name] = id
		s.namesUsed.Add(1)
	}
	return id, ok
}

// reference changes the count of a generation's root, and reports false if the table is full.
func (s *State) reference(generation uint32, change int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	root := s.roots[generation]
	for i := uint32(0); root == nil && change > 0 && i < maxKnown; i++ {
		if s.known[i].lookups.Load() <= 0 {
			root = &s.known[i]
			root.lookups.Store(0)
			root.generation.Store(generation)
			s.knownUsed.Store(max(s.knownUsed.Load(), i+1))
			s.roots[generation] = root
		}
	}
	if root != nil && root.lookups.Add(change) <= 0 {
		delete(s.roots, generation)
	}
	return root != nil
}

func (s *State) knows(generation uint32) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.roots[generation] != nil
}
