package fusefs

import (
	"sync/atomic"

	"stagefs/cache"
)

// knownRoot counts the kernel's references to a generation's root. Every open
// file, working directory and bind mount in the generation keeps one.
type knownRoot struct {
	generation atomic.Uint32
	lookups    atomic.Int64
}

// rootEntry is where the kernel last found the known root with the same slot.
type rootEntry struct {
	dir  atomic.Uint64 // 0 for a root that was found in format 1
	name shortText
}

func (s *State) indexRoots() {
	for slot := range s.knownUsed.Load() {
		if root := &s.known[slot]; root.lookups.Load() > 0 {
			s.rootSlots.put(root.generation.Load(), slot)
			s.rootsIn[s.dirAt(slot)]++
		} else {
			s.freeRoots = append(s.freeRoots, slot)
		}
	}
}

// dirAt returns the directory in which a known root was found, or 0 if that is not on record.
func (s *State) dirAt(slot uint32) uint64 {
	if !s.grown() {
		return 0
	}
	return s.rootEntries[slot].dir.Load()
}

// referRoot counts one more reference of the kernel's to a generation's root, found under a name in dir.
func (s *State) referRoot(generation uint32, dir uint64, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, ok := s.nameOfLocked(dir); !ok {
		return cache.ErrStale // the kernel could not be told to forget the entry
	}
	// Roots found in format 1 cannot be reclaimed, so they get a quarter of the table at most.
	if s.rootSlots.len() >= s.rootLimit/4 {
		if err := s.grow(); err != nil {
			return err
		}
	}
	slot, known := s.rootSlots.get(generation)
	if known {
		s.leaveDir(slot)
	} else {
		var err error
		if slot, err = s.takeRootSlot(); err != nil {
			return err
		}
		s.known[slot].lookups.Store(0)
		s.known[slot].generation.Store(generation)
	}
	if s.grown() {
		s.rootEntries[slot].name.set(name)
		s.rootEntries[slot].dir.Store(dir)
	}
	s.rootsIn[s.dirAt(slot)]++
	s.known[slot].lookups.Add(1)
	s.rootSlots.put(generation, slot)
	s.signalIfFilling()
	return nil
}

func (s *State) takeRootSlot() (uint32, error) {
	if last := len(s.freeRoots) - 1; last >= 0 {
		slot := s.freeRoots[last]
		s.freeRoots = s.freeRoots[:last]
		return slot, nil
	}
	if int(s.knownUsed.Load()) >= s.rootLimit {
		return 0, errTablesFull
	}
	return s.knownUsed.Add(1) - 1, nil
}

func (s *State) leaveDir(slot uint32) {
	dir := s.dirAt(slot)
	s.rootsIn[dir]--
	if s.rootsIn[dir] == 0 {
		delete(s.rootsIn, dir)
	}
}

// forgetRoot takes back references that the kernel has dropped, or never got.
func (s *State) forgetRoot(generation uint32, lookups uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	slot, known := s.rootSlots.get(generation)
	if !known {
		return
	}
	if left := s.known[slot].lookups.Add(-int64(lookups)); left <= 0 {
		s.leaveDir(slot)
		s.rootSlots.remove(generation)
		s.freeRoots = append(s.freeRoots, slot)
	}
}

func (s *State) knows(generation uint32) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, known := s.rootSlots.get(generation)
	return known
}

// entryAt reports false if it is not on record where a known root was found.
func (s *State) entryAt(slot uint32) (Entry, bool) {
	dir := s.dirAt(slot)
	if dir == 0 {
		return Entry{}, false
	}
	dataset, ok := s.nameOfLocked(dir)
	return Entry{dataset.text, s.rootEntries[slot].name.String()}, ok
}
