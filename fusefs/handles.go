package fusefs

import (
	"sync"
	"sync/atomic"
)

// resentBit marks, in a request's number, that the kernel sends it a second time.
const resentBit = 1 << 63

// The states of a slot.
const (
	slotFree = iota
	slotOpen
	slotClosing // its backing file is being given back
)

// handleSlot is one open file or directory. A handle is its slot's number and age.
type handleSlot struct {
	node    uint64
	request uint64 // the OPEN that made it
	backing int32  // 0 for a file that is read through the daemon
	age     uint32
	state   atomic.Uint32
}

// openNode is what all handles of a node must agree on: the kernel answers EIO
// to an open in another mode, or with another backing file.
type openNode struct {
	handles int
	backing int32
}

// handles is the table of open files, and this process's indexes into it.
type handles struct {
	state   *State
	release func(backing int32)

	mu          sync.Mutex
	free        []uint32
	nodes       map[uint64]openNode
	generations map[uint32]int
	unanswered  map[uint64]uint32 // slots by request, from before a takeover
	count       int
	backed      int
}

func newHandles(state *State, release func(backing int32)) *handles {
	h := &handles{state: state, release: release, nodes: map[uint64]openNode{}, generations: map[uint32]int{}, unanswered: map[uint64]uint32{}}
	inUse := map[int32]bool{}
	for i := range state.handlesUsed.Load() {
		switch slot := &state.handles[i]; slot.state.Load() {
		case slotOpen:
			h.index(slot, 1)
			h.unanswered[slot.request], inUse[slot.backing] = i, true
		case slotClosing:
			release(slot.backing)
			slot.state.Store(slotFree)
			fallthrough
		default:
			h.free = append(h.free, i)
		}
	}
	// A kill between registering a backing file and recording it would keep that file's space for good.
	if next := state.lastBacking.Load() + 1; state.Takeovers() > 0 && !inUse[next] {
		release(next)
	}
	return h
}

func (h *handles) index(slot *handleSlot, change int) {
	n, generation := h.nodes[slot.node], generationOf(slot.node)
	n.handles, n.backing = n.handles+change, slot.backing
	if n.handles == 0 {
		delete(h.nodes, slot.node)
	} else {
		h.nodes[slot.node] = n
	}
	h.generations[generation] += change
	if h.generations[generation] == 0 {
		delete(h.generations, generation)
	}
	h.count += change
	if slot.backing != 0 {
		h.backed += change
	}
}

// open records a handle before the kernel is told of it. register, if not nil,
// is asked for a backing file if the node is not open yet. A full table gives handle 0.
func (h *handles) open(request, node uint64, register func() int32) (handle uint64, backing int32) {
	h.mu.Lock()
	defer h.mu.Unlock()
	i, again := uint32(0), false
	if request&resentBit != 0 {
		request &^= resentBit
		i, again = h.unanswered[request]
		again = again && h.state.handles[i].state.Load() == slotOpen && h.state.handles[i].request == request
	}
	if !again {
		if last := len(h.free) - 1; last >= 0 {
			i, h.free = h.free[last], h.free[:last]
		} else if h.state.handlesUsed.Load() == maxHandles {
			return 0, 0
		} else {
			i = h.state.handlesUsed.Add(1) - 1
		}
		n, isOpen := h.nodes[node]
		if !isOpen && register != nil {
			n.backing = register()
		}
		slot := &h.state.handles[i]
		slot.node, slot.request, slot.backing, slot.age = node, request, n.backing, max(slot.age+1, 1)
		slot.state.Store(slotOpen)
		if !isOpen && n.backing != 0 {
			h.state.lastBacking.Store(n.backing)
		}
		h.index(slot, 1)
	}
	slot := &h.state.handles[i]
	return uint64(slot.age)<<32 | uint64(i), slot.backing
}

// close frees a handle. One that is not open, as after a repeated RELEASE, is ignored.
func (h *handles) close(handle uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	i := uint32(handle)
	if i >= h.state.handlesUsed.Load() {
		return
	}
	slot := &h.state.handles[i]
	if slot.state.Load() != slotOpen || slot.age != uint32(handle>>32) {
		return
	}
	h.index(slot, -1)
	if slot.backing != 0 && h.nodes[slot.node].handles == 0 {
		slot.state.Store(slotClosing)
		h.release(slot.backing)
	}
	slot.state.Store(slotFree)
	h.free = append(h.free, i)
}

func (h *handles) of(generation uint32) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.generations[generation]
}

func (h *handles) openGenerations() map[uint32]bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	open := make(map[uint32]bool, len(h.generations))
	for generation := range h.generations {
		open[generation] = true
	}
	return open
}

func (h *handles) counts() (all, backed int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.count, h.backed
}
