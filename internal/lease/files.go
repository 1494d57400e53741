package lease

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"sync"
)

const filePrefix = "lease-"

// Notes is the cache's store of small files.
type Notes interface {
	Notes(prefix string) ([]string, error)
	Note(name string) ([]byte, error)
	SaveNote(name string, data []byte) error
	DeleteNote(name string) error
}

// Files stores each lease in a file of its own.
type Files struct {
	Notes Notes

	mu      sync.Mutex // held across a write to the cache disk
	unsaved map[Key]bool
}

func fileName(key Key) string {
	return fmt.Sprintf("%s%.16x", filePrefix, sha256.Sum256(fmt.Appendf(nil, "%d\x00%s", key.UID, key.ID)))
}

// NewerError is about a lease that a later release wrote.
type NewerError struct {
	File   string
	Format int
}

func (e *NewerError) Error() string {
	return fmt.Sprintf("%s is in format %d, and this release reads up to %d", e.File, e.Format, Format)
}

// Load reads all leases. One that is damaged is logged, and left where it is.
func (f *Files) Load(log *slog.Logger) (leases []*Lease, err error) {
	names, err := f.Notes.Notes(filePrefix)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		l := new(Lease)
		data, err := f.Notes.Note(name)
		if err == nil {
			err = json.Unmarshal(data, l)
		}
		if l.Format > Format {
			return nil, &NewerError{name, l.Format}
		}
		if err != nil {
			log.Error("ignoring a damaged lease", "file", name, "error", err)
			continue
		}
		for i := range l.Holds {
			if len(l.Holds[i].Scopes) == 0 {
				l.Holds[i].Scopes = []Scope{{}}
			}
		}
		leases = append(leases, l)
	}
	return leases, nil
}

// Save stores a lease's present state, which encode returns: nil if the lease has ended.
// Writers take turns and encode inside their turn, so an older state never overwrites a newer.
func (f *Files) Save(key Key, encode func() ([]byte, error)) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	data, err := encode()
	switch {
	case err != nil:
	case data == nil:
		err = f.Notes.DeleteNote(fileName(key))
	default:
		err = f.Notes.SaveNote(fileName(key), data)
	}
	if err == nil {
		delete(f.unsaved, key)
		return nil
	}
	if f.unsaved == nil {
		f.unsaved = map[Key]bool{}
	}
	f.unsaved[key] = true
	return err
}

// Unsaved returns the leases whose last Save failed.
func (f *Files) Unsaved() (keys []Key) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for key := range f.unsaved {
		keys = append(keys, key)
	}
	return keys
}
