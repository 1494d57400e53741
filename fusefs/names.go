package fusefs

import (
	"errors"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// The node ID of a dataset's directory or of a link stands for a name in the
// state, which keeps it while the kernel refers to it. The ID is the name's slot,
// the slot's age and a bit for a link. Each new name makes its slot older, so a
// request about an earlier one fails with ESTALE, and the kernel looks the path
// up again. That holds also where a kill has left a count too high.
//
// Age 0 is the table of format 1, which has the first names. They have no counts, so they stay for good.

const (
	firstNameNode = 2
	// maxAge keeps the IDs in generation 0, and below aliasRootNode. Slots are used
	// in turn, so an ID comes again only after tens of billions of other names.
	maxAge = 1<<18 - 2
)

var errTablesFull = errors.New("too many datasets or versions are in use at once")

// shortText is a length and the bytes.
type shortText [256]byte

func (t *shortText) String() string  { return string(t[1:][:t[0]]) }
func (t *shortText) set(text string) { t[0] = byte(copy(t[1:], text)) }

// nameRecord is in use while lookups is positive.
type nameRecord struct {
	lookups atomic.Int64
	age     uint32
	link    bool
	text    shortText
}

// nodeName is a dataset's name or a link's text. That of the root is empty.
type nodeName struct {
	text string
	link bool
}

func (r *nameRecord) name() nodeName { return nodeName{r.text.String(), r.link} }

func nameNode(slot, age uint32, link bool) uint64 {
	node := firstNameNode + 2*(uint64(age)*maxNames+uint64(slot))
	if link {
		node++
	}
	return node
}

func splitNameNode(node uint64) (slot, age uint32, link bool) {
	number := (node - firstNameNode) / 2
	return uint32(number % maxNames), uint32(number / maxNames), node%2 == 1
}

func (s *State) nodeAt(slot uint32) uint64 {
	return nameNode(slot, s.names[slot].age, s.names[slot].link)
}

func (s *State) indexNames() {
	for slot := range s.permanentUsed.Load() {
		s.permanentSlots[s.permanent[slot].String()] = slot
	}
	if !s.grown() {
		return
	}
	for slot := range s.namesUsed.Load() {
		if record := &s.names[slot]; record.lookups.Load() > 0 {
			s.nameSlots.put(record.name(), slot)
		} else {
			s.freeNames = append(s.freeNames, slot)
		}
	}
}

// inodeOf returns a name's inode number. Unlike the node ID it stays the same
// when the name is forgotten, and a listing can give it without taking a slot.
// That of a permanent name is its node ID, as a server of format 1 reports it.
func (s *State) inodeOf(name nodeName) uint64 {
	if name.text == "" {
		return fuse.FUSE_ROOT_ID
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if slot, ok := s.permanentSlots[name.text]; ok {
		return nameNode(slot, 0, name.link)
	}
	if name.link {
		return hashName("/" + name.text)
	}
	return hashName(name.text)
}

// nameOf reports false for a node whose name has been given up.
func (s *State) nameOf(node uint64) (nodeName, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.nameOfLocked(node)
}

func (s *State) nameOfLocked(node uint64) (nodeName, bool) {
	if node == fuse.FUSE_ROOT_ID {
		return nodeName{}, true
	}
	switch slot, age, link := splitNameNode(node); {
	case age == 0 && slot < s.permanentUsed.Load():
		return nodeName{s.permanent[slot].String(), link}, true
	case s.isCounted(node):
		return s.names[slot].name(), true
	}
	return nodeName{}, false
}

func (s *State) isCounted(node uint64) bool {
	slot, _, _ := splitNameNode(node)
	return s.grown() && slot < s.namesUsed.Load() && s.names[slot].lookups.Load() > 0 && s.nodeAt(slot) == node
}

// datasetDir returns the node of a dataset's directory, or with "" the root, if the kernel may know it.
func (s *State) datasetDir(dataset string) (node uint64, known bool) {
	if dataset == "" {
		return fuse.FUSE_ROOT_ID, true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if slot, ok := s.permanentSlots[dataset]; ok {
		return nameNode(slot, 0, false), true
	}
	if slot, ok := s.nameSlots.get(nodeName{text: dataset}); ok {
		return s.nodeAt(slot), true
	}
	return 0, false
}

// datasetDirs returns the nodes of all the datasets that the kernel may know.
func (s *State) datasetDirs() (nodes []uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, slot := range s.permanentSlots {
		nodes = append(nodes, nameNode(slot, 0, false))
	}
	for name, slot := range s.nameSlots.oldestFirst() {
		if !name.link {
			nodes = append(nodes, s.nodeAt(slot))
		}
	}
	return nodes
}

// referName counts one more reference of the kernel's to a name, and returns its node.
func (s *State) referName(name nodeName) (uint64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slot, ok := s.permanentSlot(name.text); ok {
		return nameNode(slot, 0, name.link), nil
	}
	if err := s.grow(); err != nil {
		return 0, err
	}
	slot, known := s.nameSlots.get(name)
	if !known {
		var err error
		if slot, err = s.takeNameSlot(); err != nil {
			return 0, err
		}
		record := &s.names[slot]
		record.age, record.link = record.age%maxAge+1, name.link
		record.text.set(name.text)
	}
	s.names[slot].lookups.Add(1)
	s.nameSlots.put(name, slot)
	s.signalIfFilling()
	return s.nodeAt(slot), nil
}

// permanentSlot finds a permanent name, or makes it if the state can stay in format 1.
func (s *State) permanentSlot(text string) (slot uint32, ok bool) {
	if slot, ok := s.permanentSlots[text]; ok {
		return slot, true
	}
	slot = s.permanentUsed.Load()
	if s.grown() || int(slot) >= s.permanentLimit {
		return 0, false
	}
	s.permanent[slot].set(text)
	s.permanentUsed.Add(1)
	s.permanentSlots[text] = slot
	return slot, true
}

// takeNameSlot gives up the least recently used name if it has to. A lookup cannot
// wait for the kernel to forget one: it holds the directory's lock, which that needs.
func (s *State) takeNameSlot() (uint32, error) {
	if slot := s.namesUsed.Load(); int(slot) < s.nameLimit {
		s.namesUsed.Add(1)
		return slot, nil
	}
	if len(s.freeNames) == 0 {
		for _, slot := range s.coldNames(1) {
			s.freeName(slot)
		}
	}
	if len(s.freeNames) == 0 {
		return 0, errTablesFull
	}
	slot := s.freeNames[0]
	s.freeNames = s.freeNames[1:]
	return slot, nil
}

// coldNames returns the slots of up to count names, the least recently used that have
// no version beneath them. All that it looks at count as used, so that the next call goes on.
func (s *State) coldNames(count int) (slots []uint32) {
	left := s.nameSlots.len()
	for name, slot := range s.nameSlots.oldestFirst() {
		if left == 0 || len(slots) == count {
			break
		}
		left--
		s.nameSlots.touch(name)
		if s.rootsIn[s.nodeAt(slot)] == 0 {
			slots = append(slots, slot)
		}
	}
	return slots
}

func (s *State) freeName(slot uint32) {
	s.names[slot].lookups.Store(0)
	s.nameSlots.remove(s.names[slot].name())
	s.freeNames = append(s.freeNames, slot)
}

// forgetName takes back references that the kernel has dropped.
func (s *State) forgetName(node, lookups uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.isCounted(node) {
		return
	}
	slot, _, _ := splitNameNode(node)
	if record := &s.names[slot]; record.lookups.Load() > int64(lookups) {
		record.lookups.Add(-int64(lookups))
	} else {
		s.freeName(slot)
	}
}
