package catalog

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/lease"
	"stagefs/internal/units"
)

// InUseError refuses to evict a version.
type InUseError struct {
	Ref string
	ID  uint32
	// Reason is in words that the asker may hear.
	Reason string
}

func (e *InUseError) Error() string { return fmt.Sprintf("cannot evict %s: %s", e.Ref, e.Reason) }

// LeasedError refuses to give a leased path other content.
type LeasedError struct {
	Ref string
	// Holder is in words that the asker may hear.
	Holder string
}

func (e *LeasedError) Error() string {
	return fmt.Sprintf("cannot bring %s up to date: %s holds it, and its path must not change under a job; try again once that is released", e.Ref, e.Holder)
}

// RoomError refuses a request that does not fit, whatever may be evicted.
type RoomError struct {
	// What names the versions, and Split says that only some of their files were asked for.
	What  string
	Split bool
	// Share says that those are this node's share of a spread version.
	Share bool
	// Missing is what is not local of that. Bytes is the size of the versions, and 0 for a split.
	Bytes, Missing int64
	// Limit says what bounds the cache.
	Limit string
	// Holders says who has the room, as far as the asker may know.
	Holders []string
	// Evictable is the size of the versions that could go, which would not be enough.
	Evictable int64
}

func (e *RoomError) Error() string {
	held := e.describeRoom()
	if e.Share {
		return fmt.Sprintf("its share of %s does not fit: it lacks %s; %s, and %s. Spread it over more nodes", e.What, units.Size(e.Missing), e.Limit, held)
	}
	lack := fmt.Sprintf("the split of %s does not fit: it lacks %s", e.What, units.Size(e.Missing))
	if !e.Split {
		lack = fmt.Sprintf("%s does not fit: it has %s, of which %s is local", e.What, units.Size(e.Bytes), units.Size(e.Bytes-e.Missing))
	}
	return fmt.Sprintf("%s; %s, and %s. Its path works, but reads the rest from the source: add --partial to accept that, or stage a part of it", lack, e.Limit, held)
}

func (e *RoomError) describeRoom() string {
	var parts []string
	if len(e.Holders) > 0 {
		parts = append(parts, "room is taken by "+strings.Join(e.Holders, ", "))
	}
	if e.Evictable > 0 {
		parts = append(parts, fmt.Sprintf("evicting all that may go (%s) would not be enough", units.Size(e.Evictable)))
	}
	return cmp.Or(strings.Join(parts, "; "), "no other version takes up room")
}

// LimitError refuses what is beyond one of the limits on a user or on the node.
type LimitError struct{ message string }

func (e *LimitError) Error() string { return e.message }

func limitErrorf(format string, args ...any) error { return &LimitError{fmt.Sprintf(format, args...)} }

// MismatchError says that a version is not the one that a digest or a fingerprint names.
type MismatchError struct{ message string }

func (e *MismatchError) Error() string { return e.message }

// calledOffError ends a request because a user has stopped the staging of one of its versions.
type calledOffError struct{ message string }

func (e *calledOffError) Error() string { return e.message }

var errCalledOff = &calledOffError{"staging was cancelled, since the version was evicted"}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// Classify gives the errors of the core their classes, which are their exit codes. Others it leaves as they are.
func Classify(err error) error {
	switch {
	case is[*InUseError](err), is[*LeasedError](err), is[*RoomError](err), is[*LimitError](err),
		is[*lease.TooManyError](err), errors.Is(err, cache.ErrNoRoom):
		return fault.NoSpace.Errorf("%w", err)
	case is[*MismatchError](err):
		return fault.Differs.Errorf("%w", err)
	}
	return err
}
