package lease

import (
	"fmt"
	"slices"
	"time"

	"stagefs/internal/lifecycle"
)

// Book is the leases in force. It has no lock and does no I/O.
type Book struct {
	leases  map[Key]*Lease
	perUser map[uint32]int
}

// NewBook returns a book with the given leases.
func NewBook(stored []*Lease) *Book {
	b := &Book{leases: map[Key]*Lease{}, perUser: map[uint32]int{}}
	for _, l := range stored {
		b.add(l)
	}
	return b
}

func (b *Book) add(l *Lease) {
	b.leases[l.Key()] = l
	b.perUser[l.UID]++
}

// Len returns the number of leases.
func (b *Book) Len() int { return len(b.leases) }

// Get returns a lease, or nil.
func (b *Book) Get(key Key) *Lease { return b.leases[key] }

// All yields every lease, in no order. The one at hand may be ended.
func (b *Book) All(yield func(*Lease) bool) {
	for _, l := range b.leases {
		if !yield(l) {
			return
		}
	}
}

// TooManyError refuses a user one more lease.
type TooManyError struct{ UID uint32 }

func (e *TooManyError) Error() string {
	return fmt.Sprintf("user %d has %d leases, the limit; release some", e.UID, MaxPerUser)
}

// CanTake returns a TooManyError if the lease would be new, and one too many.
func (b *Book) CanTake(key Key) error {
	if b.leases[key] == nil && b.perUser[key.UID] >= MaxPerUser {
		return &TooManyError{key.UID}
	}
	return nil
}

// HasPlaceFor reports whether a lease would stay within MaxSplits if it took a hold. The whole version always has a place.
func (b *Book) HasPlaceFor(key Key, hold Hold) bool {
	l := b.leases[key]
	if l == nil || l.Hold(hold.Name()) == nil {
		return true
	}
	have := l.Hold(hold.Name())
	moves := have.Generation != hold.Generation
	splits := 0
	for _, s := range have.Scopes {
		takenAgain := slices.ContainsFunc(hold.Scopes, s.SameFiles)
		if !s.All() && !takenAgain && (!moves || hold.leaves(s)) {
			splits++
		}
	}
	for _, s := range hold.Scopes {
		if !s.All() {
			splits++
		}
	}
	return splits <= MaxSplits
}

// Take adds a hold to the lease that terms describes, or makes that, and starts its time anew.
// A hold under the same name takes the new one's generation, and adds its scopes.
func (b *Book) Take(terms *Lease, hold Hold, now time.Time) {
	l := b.leases[terms.Key()]
	if l == nil {
		l = &Lease{Format: Format, UID: terms.UID, ID: terms.ID}
		b.add(l)
	}
	l.joinJob(terms)
	l.Process, l.TTL = terms.Process, terms.TTL
	l.Taken, l.Expires = now, now.Add(terms.TTL)
	have := l.Hold(hold.Name())
	if have == nil {
		hold.takenOnce = true
		l.Holds = append(l.Holds, hold)
		return
	}
	if have.Generation != hold.Generation {
		l.moveHold(have, hold)
	}
	for _, s := range hold.Scopes {
		have.addScope(s)
	}
	have.takenOnce = false
}

// TakenOnce reports whether a hold is known to be one request's alone, so that no other job relies on it.
func (b *Book) TakenOnce(key Key, name lifecycle.Name) bool {
	l := b.leases[key]
	return l != nil && l.Hold(name) != nil && l.Hold(name).takenOnce
}

// UnmeasuredBy returns that field of a hold, or "" if there is no such hold.
func (b *Book) UnmeasuredBy(key Key, name lifecycle.Name) string {
	if l := b.leases[key]; l != nil && l.Hold(name) != nil {
		return l.Hold(name).UnmeasuredBy
	}
	return ""
}

// SetMeasured records that a request has applied the limit to a hold that it made, and reports whether that is news.
func (b *Book) SetMeasured(key Key, name lifecycle.Name, request string) (changed bool) {
	if request == "" || b.UnmeasuredBy(key, name) != request {
		return false
	}
	b.leases[key].Hold(name).UnmeasuredBy = ""
	return true
}

// SetAllMeasured is SetMeasured for each of the lease's holds.
func (b *Book) SetAllMeasured(key Key, request string) (changed bool) {
	l := b.leases[key]
	if l == nil {
		return false
	}
	for _, h := range l.Holds {
		changed = b.SetMeasured(key, h.Name(), request) || changed
	}
	return changed
}

// Attach ties a lease to one more process, and reports whether there is such a lease.
func (b *Book) Attach(key Key, p Process) bool {
	l := b.leases[key]
	if l != nil && !slices.Contains(l.Attached, p) {
		newest := l.Attached[max(len(l.Attached)-maxAttached+1, 0):]
		l.Attached = append(slices.Clone(newest), p)
	}
	return l != nil
}

// Extend moves the end of a lease that has outlived its time, because its process or job still runs.
func (b *Book) Extend(key Key, now time.Time) {
	if l := b.leases[key]; l != nil {
		l.Expires = now.Add(min(max(l.TTL, time.Second), 10*time.Minute))
	}
}

// Restart starts a lease's time anew, and reports whether that moves its end by more than a second.
func (b *Book) Restart(key Key, now time.Time) bool {
	l := b.leases[key]
	if l == nil || now.Add(l.TTL).Sub(l.Expires) <= time.Second {
		return false
	}
	l.Expires = now.Add(l.TTL)
	return true
}

// Drop takes one hold off a lease, and ends the lease if that was its last.
func (b *Book) Drop(key Key, name lifecycle.Name) {
	l := b.leases[key]
	if l == nil {
		return
	}
	l.Holds = slices.DeleteFunc(l.Holds, func(h Hold) bool { return h.Name() == name })
	if len(l.Holds) == 0 {
		b.End(key)
	}
}

// End removes a lease.
func (b *Book) End(key Key) {
	if b.leases[key] == nil {
		return
	}
	delete(b.leases, key)
	b.perUser[key.UID]--
	if b.perUser[key.UID] == 0 {
		delete(b.perUser, key.UID)
	}
}

// SetRefused records whether some files of a version fitted, in a lease that asked for
// them, and reports whether that is news. A scope that is partial is never refused.
func (b *Book) SetRefused(key Key, name lifecycle.Name, files Scope, refused bool) (changed bool) {
	scopes := b.Scopes(key, name)
	for i := range scopes {
		if s := &scopes[i]; s.SameFiles(files) && !s.Partial && s.Refused != refused {
			s.Refused = refused
			changed = true
		}
	}
	return changed
}

// SetFitted records that a list has fitted with the files whose serials are below a bound,
// in a lease that asked for it, and reports whether that is news.
func (b *Book) SetFitted(key Key, name lifecycle.Name, files Scope, below uint64) (changed bool) {
	scopes := b.Scopes(key, name)
	for i := range scopes {
		if s := &scopes[i]; s.SameFiles(files) && s.FittedBelow < below {
			s.FittedBelow = below
			changed = true
		}
	}
	return changed
}

// Scopes returns what a lease has asked for under a name.
func (b *Book) Scopes(key Key, name lifecycle.Name) []Scope {
	l := b.leases[key]
	if l == nil || l.Hold(name) == nil {
		return nil
	}
	return l.Hold(name).Scopes
}
