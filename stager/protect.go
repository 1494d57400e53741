package stager

import (
	"errors"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// ErrProtected is wrapped, with class Differs, by the error of a run that cannot complete
// a protected generation, because the source no longer has the rest of what it keeps.
var ErrProtected = errors.New("a lease keeps the earlier content")

const protectedAdvice = "stage it again once the lease has ended"

func protectedError(path string) error {
	return fault.Differs.Errorf("%s changed at the source before it was all staged, and %w; %s", text.Printable(path), ErrProtected, protectedAdvice)
}

// protectedRootError is for a cause that wraps source.ErrReplaced.
func protectedRootError(path string, cause error) error {
	return fault.Differs.Errorf("cannot stage the rest of %s: %w, and %w; %s", text.Printable(path), cause, ErrProtected, protectedAdvice)
}

// behind reports whether a directory has withheld changes that can now be applied.
func (v *Version) behind(dir *cache.Node) bool {
	return !v.Gen.Protected() && v.Gen.Behind(dir.Serial)
}

// stuck returns the run's error if protection keeps a file whose fetch failed with cause, and else nil.
func (v *Version) stuck(file *cache.Node, path string, cause error) error {
	switch {
	case !v.Gen.Protected():
		return nil
	case errors.Is(cause, source.ErrReplaced):
		return protectedRootError(path, cause)
	case !errors.Is(cause, source.ErrChanged):
		return nil
	}
	now, err := v.Gen.Lookup(file.Parent, file.Name)
	if err != nil || now.Serial != file.Serial {
		return nil // the name has followed the source
	}
	// A stale node that still has the name lies in a directory that was replaced, and is kept.
	if kept, _ := v.Gen.Keeps(now.Serial); kept || now.Stale {
		return protectedError(path)
	}
	return nil
}

// keptDir reports whether protection keeps a directory whose listing failed with cause, since the source no longer has it.
func (v *Version) keptDir(dir *cache.Node, cause error) bool {
	if !errors.Is(cause, source.ErrChanged) && !errors.Is(cause, source.ErrReplaced) {
		return false
	}
	kept, _ := v.Gen.Keeps(dir.Serial)
	if kept {
		v.Gen.Withhold(dir.Serial)
	}
	return kept
}
