package fusefs

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"stagefs/internal/delay"
)

// Entry is a name in a dataset's directory, or with an empty Dataset a name at the root.
type Entry struct{ Dataset, Name string }

// Forget makes the kernel look a name in a dataset up again, and detaches a sealed mount there.
// With an empty dataset the name is one at the root. Files that are open stay as they are.
func (s *Server) Forget(dataset, name string) error {
	return s.ForgetAll([]Entry{{dataset, name}})
}

// ForgetAll is Forget for many names, with one helper.
//
// The kernel needs each directory's lock, which a lookup or listing that waits for
// the source holds. If that takes too long ForgetAll fails, and the rest arrives late.
func (s *Server) ForgetAll(entries []Entry) error {
	ctx, cancel := context.WithTimeout(s.ctx, helperLimit)
	defer cancel()
	return s.invalidate(ctx, entries)
}

// stuckAfter is how long a request has waited once its source counts as hanging, and not as busy.
const stuckAfter = time.Second

// ErrLookupWaits says that a name was not forgotten, since the kernel would have had to wait for the source.
var ErrLookupWaits = errors.New("a lookup in the dataset's directory is waiting for the NAS; try again once that answers")

// ForgetPatiently is ForgetAll for a caller who tries again. It does not queue behind a request
// that is stuck, since all lookups in that directory would then wait too, even of ready versions.
func (s *Server) ForgetPatiently(entries []Entry) error {
	return s.forgetWhenFree(entries, func(Entry) bool { return false })
}

// ForgetUnlessStuck is ForgetPatiently for a caller whom others wait for. It gives up as soon as a request is stuck.
func (s *Server) ForgetUnlessStuck(entries []Entry) error {
	return s.forgetWhenFree(entries, func(e Entry) bool { return s.LookupHangs(e.Dataset) })
}

// LookupHangs reports whether a request that is stuck holds the lock of a dataset's directory.
func (s *Server) LookupHangs(dataset string) bool {
	dir, known := s.state.datasetDir(dataset)
	return known && s.dirLocks.heldFor(dir, stuckAfter)
}

func (s *Server) forgetWhenFree(entries []Entry, hopeless func(Entry) bool) error {
	ctx, cancel := context.WithTimeout(s.ctx, helperLimit)
	defer cancel()
	for began := time.Now(); ; {
		var tolerated time.Duration
		if time.Since(began) > stuckAfter { // a busy directory may never be free
			tolerated = stuckAfter
		}
		var free, held []Entry
		for _, e := range entries {
			if dir, known := s.state.datasetDir(e.Dataset); known && s.dirLocks.heldFor(dir, tolerated) {
				held = append(held, e)
			} else {
				free = append(free, e)
			}
		}
		if err := s.ForgetAll(free); err != nil || len(held) == 0 {
			return err
		}
		if slices.ContainsFunc(held, hopeless) || !delay.Sleep(ctx, 5*time.Millisecond) {
			return ErrLookupWaits
		}
		entries = held
	}
}

func (s *Server) invalidate(ctx context.Context, entries []Entry) error {
	var prompt, delayed []byte // the first go ahead of any that must wait for a lock
	for _, e := range entries {
		switch dir, known := s.state.datasetDir(e.Dataset); {
		case !known:
		case s.dirLocks.held(dir):
			delayed = appendInvalidation(delayed, dir, e.Name)
		default:
			prompt = appendInvalidation(prompt, dir, e.Name)
		}
	}
	messages := slices.Concat(prompt, delayed)
	if len(messages) == 0 {
		return nil
	}
	return s.help(ctx, s.main, bytes.NewReader(messages), helpNotify)
}

func appendInvalidation(messages []byte, dir uint64, name string) []byte {
	for _, inode := range inodesOf(dir) {
		messages = append(messages, withLength(notification(notifyEntry, inode), len(name), len(name)+1)...)
		messages = append(messages, name+"\x00"...)
	}
	return messages
}
