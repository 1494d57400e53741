package cache

import (
	"encoding/binary"
	"errors"
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/dgraph-io/badger/v4"
)

// fewKeysBytes is the size up to which a dropped generation's keys are deleted one by one.
// A deletion frees nothing until a compaction happens to reach it, which for more would be too late.
const fewKeysBytes = 16 << 10

// deadKeys lists the dropped generations whose keys are still in badger.
type deadKeys struct {
	mu    sync.Mutex
	sizes map[uint32]int64
	bytes int64
}

func (d *deadKeys) add(id uint32, size int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.sizes == nil {
		d.sizes = map[uint32]int64{}
	}
	d.sizes[id] += size
	d.bytes += size
}

func (d *deadKeys) remove(ids []uint32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, id := range ids {
		d.bytes -= d.sizes[id]
		delete(d.sizes, id)
	}
}

func (d *deadKeys) ids() []uint32 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.sizes))
}

// due reports whether the keys are worth the pause that removing them takes.
func (d *deadKeys) due(disk *disk) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.bytes >= disk.memtable/4
}

func keyPrefix(id uint32) []byte { return binary.BigEndian.AppendUint32(nil, id) }

// dropGeneration gets rid of the keys of a generation, which take about size bytes.
func (x *index) dropGeneration(id uint32, size int64) {
	x.life.RLock()
	defer x.life.RUnlock()
	x.writing.Lock()
	defer x.writing.Unlock()
	x.heldMu.Lock()
	for k, p := range x.held {
		if k.gen == id {
			delete(x.held, k)
			x.heldLen -= len(p)
		}
	}
	x.heldMu.Unlock()
	if size > fewKeysBytes || x.deleteKeys(id) != nil {
		x.dead.add(id, size)
	}
}

// deleteKeys deletes each key of a generation. The caller holds life and writing.
func (x *index) deleteKeys(id uint32) error {
	keys, err := x.keys(keyPrefix(id), keyPrefix(id), math.MaxInt)
	if err != nil {
		return err
	}
	return x.transact(len(keys), func(txn *badger.Txn, i int) error { return txn.Delete(keys[i]) })
}

// keys returns up to limit keys with a prefix, starting at from. The caller holds life.
func (x *index) keys(from, prefix []byte, limit int) (keys [][]byte, err error) {
	if x.db == nil {
		return nil, nil
	}
	err = x.view(func(txn *badger.Txn) error {
		it := txn.NewIterator(badger.IteratorOptions{Prefix: prefix})
		defer it.Close()
		for it.Seek(from); it.Valid() && len(keys) < limit; it.Next() {
			keys = append(keys, it.Item().KeyCopy(nil))
		}
		return nil
	})
	return keys, err
}

// reclaim takes the keys of dropped generations off the disk, all in one pause. badger unlinks the
// tables that hold nothing else and rewrites only those at the edges, so the pause hardly grows with
// the number of keys. Writers wait for it, and so do readers of pages that are not in memory.
func (x *index) reclaim() error {
	d := x.store.disk
	if !x.dead.due(d) || d.roomToWrite(d.reclaimFloor()) != nil {
		return nil
	}
	ids := x.dead.ids()
	prefixes := make([][]byte, len(ids))
	for i, id := range ids {
		prefixes[i] = keyPrefix(id)
	}
	x.life.RLock()
	defer x.life.RUnlock()
	x.writing.Lock() // badger would fail a write, not make it wait
	defer x.writing.Unlock()
	if x.db != nil {
		if err := survive(func() error { return x.db.DropPrefix(prefixes...) }); err != nil {
			return err
		}
	}
	x.dead.remove(ids)
	return nil
}

// generations returns the numbers that have keys in badger.
func (x *index) generations() (ids []uint32, err error) {
	x.life.RLock()
	defer x.life.RUnlock()
	for id := uint32(1); id <= maxGeneration; id++ {
		keys, err := x.keys(keyPrefix(id), nil, 1)
		if err != nil || len(keys) == 0 {
			return ids, err
		}
		id = binary.BigEndian.Uint32(keys[0])
		ids = append(ids, id)
	}
	return ids, nil
}

// findOrphans leaves to reclaim the keys of generations that an earlier process dropped.
func (x *index) findOrphans() error {
	s := x.store
	s.numbers.mu.Lock() // a number without a generation is not given out meanwhile
	defer s.numbers.mu.Unlock()
	err := x.exposeDeletedTables()
	ids, failed := x.generations()
	for _, id := range ids {
		if !s.has(id) {
			x.dead.add(id, s.disk.memtable) // its size is not known, so it is due at once
			s.numbers.taken[id] = true      // a counter that was lost would come to it again
		}
	}
	return errors.Join(err, failed)
}

// exposeDeletedTables writes a key for each dropped generation that still fills whole tables. Earlier
// releases deleted all keys one by one, and badger drops no prefix under which it finds no key.
func (x *index) exposeDeletedTables() error {
	x.life.RLock()
	defer x.life.RUnlock()
	if x.db == nil {
		return nil
	}
	var ids []uint32
	for _, table := range x.db.Tables() {
		id := binary.BigEndian.Uint32(table.Left)
		if id != 0 && id == binary.BigEndian.Uint32(table.Right) && !x.store.has(id) && !slices.Contains(ids, id) {
			ids = append(ids, id)
		}
	}
	x.writing.Lock()
	defer x.writing.Unlock()
	return x.transact(len(ids), func(txn *badger.Txn, i int) error { return txn.Set(key{gen: ids[i]}.bytes(), nil) })
}
