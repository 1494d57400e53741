// Package cache is what lies on the NVMe: generations, their index and the space they take.
//
// A generation is one capture of a version and owns one folder. Files of one
// piece are packed into segments; larger ones are files of their own. badger
// holds the index as pages of records. docs/format.md has the layout.
//
// The order of writes follows from three invariants:
//
//   - A serial is in the index before anyone sees it, and is never used again.
//   - The index calls a piece local only after its data is synced. Until then
//     the piece is known in memory alone, so a reader never waits for a sync.
//   - A generation is frozen if its manifest exists, and the manifest is renamed
//     into place only after all data and the index are synced.
//
// The capacity is charged for data and for the index of local data. The index of
// names that were only listed counts against their own generation's writes alone,
// so that looking at a large tree evicts nothing.
//
// The index of a frozen generation is rebuilt from its manifest when it is lost;
// an open generation is lost with it. The package knows nothing of the NAS, and
// decides nothing about what to keep.
package cache

import "errors"

var (
	// ErrAbsent means that the index has no such name. Whether the source has it depends on Node.Listed.
	ErrAbsent = errors.New("no such entry")
	// ErrStale means that a node, or its whole generation, is no longer in the index.
	ErrStale = errors.New("no longer in the cache's index")
	// ErrFrozen refuses a change to a generation that is frozen or about to be.
	ErrFrozen = errors.New("the generation is frozen")
	// ErrNotLocal means that a piece has not been fetched.
	ErrNotLocal = errors.New("not in the cache")
	// ErrDamaged means that local data is missing, unreadable or fails its checksum.
	ErrDamaged = errors.New("damaged in the cache")
	// ErrNoRoom means that the capacity, or the disk, has no room.
	ErrNoRoom = errors.New("no room in the cache")

	errIndex = errors.New("the index is damaged")
)
