package fusefs

import "iter"

// recency is a map that keeps its keys in the order of their last use. The zero value is empty.
type recency[K comparable, V any] struct {
	items          map[K]*recent[K, V]
	oldest, newest *recent[K, V]
}

type recent[K comparable, V any] struct {
	key          K
	value        V
	older, newer *recent[K, V]
}

func (r *recency[K, V]) len() int { return len(r.items) }

// get does not count as a use.
func (r *recency[K, V]) get(key K) (value V, ok bool) {
	item, ok := r.items[key]
	if ok {
		value = item.value
	}
	return value, ok
}

func (r *recency[K, V]) touch(key K) {
	if value, ok := r.get(key); ok {
		r.put(key, value)
	}
}

func (r *recency[K, V]) put(key K, value V) {
	r.remove(key)
	item := &recent[K, V]{key: key, value: value, older: r.newest}
	if r.newest == nil {
		r.items = map[K]*recent[K, V]{}
		r.oldest = item
	} else {
		r.newest.newer = item
	}
	r.newest = item
	r.items[key] = item
}

func (r *recency[K, V]) remove(key K) {
	item, ok := r.items[key]
	if !ok {
		return
	}
	delete(r.items, key)
	if item.older == nil {
		r.oldest = item.newer
	} else {
		item.older.newer = item.newer
	}
	if item.newer == nil {
		r.newest = item.older
	} else {
		item.newer.older = item.older
	}
}

// oldestFirst lets the loop remove the key that it is at.
func (r *recency[K, V]) oldestFirst() iter.Seq2[K, V] {
	return func(yield func(K, V) bool) {
		for item := r.oldest; item != nil && yield(item.key, item.value); {
			item = item.newer
		}
	}
}
