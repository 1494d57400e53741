package cache

import (
	"errors"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
)

// lightBatch is how many sequence numbers one sync of the counter provides to light generations.
const lightBatch = 1024

// numbers gives out sequence numbers, which count on for ever, and the IDs that follow from them.
//
// The counter on the disk is above every sequence number that was given out, so none
// comes again after a crash. Close lowers it to the next one, so a restart skips none.
type numbers struct {
	mu    sync.Mutex // taken before Store.mu and the index's locks
	next  uint64
	saved uint64 // the counter on the disk

	// taken has the IDs of orphaned keys and, once IDs have wrapped, those that were in use when this lap began.
	lap   uint64
	taken map[uint32]bool
}

func idOf(sequence uint64) uint32 { return uint32((sequence-1)%maxGeneration + 1) }

func lapOf(sequence uint64) uint64 { return (sequence - 1) / maxGeneration }

// nextSequence returns the next sequence number whose ID is free. If the counter does not cover
// it, the counter is saved so that it covers batch numbers. The caller holds numbers.mu.
func (s *Store) nextSequence(batch uint64) (uint64, error) {
	n := &s.numbers
	for ; ; n.next++ {
		if lap := lapOf(n.next); lap != n.lap {
			taken, err := s.idsInUse()
			if err != nil {
				return 0, err
			}
			s.index.cache.clear() // it may still have pages of generations that are long gone
			n.lap, n.taken = lap, taken
		}
		if !n.taken[idOf(n.next)] {
			break
		}
	}
	if n.next < n.saved {
		return n.next, nil
	}
	if err := s.step("save the generation counter"); err != nil {
		return 0, err
	}
	return n.next, s.saveCounter(n.next + batch)
}

func (s *Store) saveCounter(value uint64) error {
	if err := s.disk.saveCounter(value); err != nil {
		return err
	}
	s.numbers.saved = value
	return nil
}

// returnNumbers gives back the sequence numbers that the counter covers and nobody has had.
func (s *Store) returnNumbers() {
	n := &s.numbers
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.saved > n.next {
		n.saved = n.next
		_ = s.disk.saveCounter(n.next) // if this fails, the next process only skips them
	}
}

// idsInUse returns the IDs that a generation, a key or a file has. That includes the
// writer of a shared segment, whose ID stays in the segment's name after it is dropped.
func (s *Store) idsInUse() (map[uint32]bool, error) {
	taken := map[uint32]bool{}
	gens := s.unsorted()
	for _, g := range gens {
		taken[g.id] = true
	}
	indexed, err := s.index.generations()
	if err != nil {
		return nil, err
	}
	for _, id := range append(indexed, s.index.dead.ids()...) {
		taken[id] = true
	}
	folders, err := os.ReadDir(s.path("gen"))
	if err != nil {
		return nil, err
	}
	for _, folder := range folders {
		if id, _, ok := parseFolderName(folder.Name()); ok {
			taken[id] = true
		}
		if !folder.IsDir() {
			continue
		}
		files, err := os.ReadDir(s.path("gen", folder.Name()))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, file := range files {
			if segment, ok := parseSegmentName(file.Name()); ok {
				taken[uint32(segment>>32)] = true
			}
		}
	}
	return taken, nil
}

// parseFolderName splits a name in gen/, such as "9.evicted".
func parseFolderName(name string) (id uint32, suffix string, ok bool) {
	number, suffix, _ := strings.Cut(name, ".")
	parsed, err := strconv.ParseUint(number, 10, 32)
	return uint32(parsed), suffix, err == nil
}
