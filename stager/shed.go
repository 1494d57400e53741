package stager

import (
	"context"

	"stagefs/cache"
)

// Shed drops the local data of an open generation, except for the files that one of the filters
// picks or that its links lead to. It returns the bytes that the disk got back. The index,
// the checksums and open files live on: reads go to the source, and a run fills it again.
// A run that is under way may end with ErrNoRoom. A frozen generation gives ErrFrozen.
func (v *Version) Shed(keep []Filter) (freed int64, err error) {
	wanted, err := v.picker(context.Background(), keep...)
	if err != nil {
		return 0, err
	}
	return v.Gen.Shed(wanted)
}

// CountLinks adds the links to shared files that Shed would remove, and reports whether there are any.
func (v *Version) CountLinks(links cache.Links, keep []Filter) (found bool, err error) {
	wanted, err := v.picker(context.Background(), keep...)
	if err != nil {
		return false, err
	}
	return v.Gen.CountLinks(links, wanted)
}

// Surplus returns at most what Shed would free. Without filters it costs a stat for each data file.
func (v *Version) Surplus(keep []Filter) (int64, error) {
	wanted, err := v.picker(context.Background(), keep...)
	if err != nil {
		return 0, err
	}
	return v.Gen.Surplus(wanted)
}
