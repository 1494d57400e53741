package cache

import (
	"errors"
	"io/fs"
	"os"
	"strings"
)

// SaveNote durably stores a small file apart from the index. name is a plain
// file name, and one caller at a time may write it.
func (s *Store) SaveNote(name string, data []byte) error {
	if err := s.step("save a note"); err != nil {
		return err
	}
	return s.disk.insist(func() error { return replaceFile(s.path("notes", name), data) })
}

// DeleteNote durably removes a note, if it exists.
func (s *Store) DeleteNote(name string) error {
	if err := s.step("delete a note"); err != nil {
		return err
	}
	if err := os.Remove(s.path("notes", name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return syncPath(s.path("notes"))
}

// Note returns one note.
func (s *Store) Note(name string) ([]byte, error) { return os.ReadFile(s.path("notes", name)) }

// Notes returns the names of the notes that start with prefix.
func (s *Store) Notes(prefix string) ([]string, error) {
	entries, err := os.ReadDir(s.path("notes"))
	var names []string
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), prefix) && !strings.HasSuffix(e.Name(), ".tmp") {
			names = append(names, e.Name())
		}
	}
	return names, err
}
