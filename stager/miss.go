package stager

import (
	"cmp"
	"context"
	"errors"
	"time"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/source"
)

const (
	// How long an open generation believes that a name is absent, and that it is what it was.
	absentFor  = 3 * time.Second
	presentFor = 30 * time.Second
	// revalidateWait is how long a reader waits to hear whether a directory has changed.
	revalidateWait = time.Second
)

func (v *Version) markChecked(dir uint64, at time.Time) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.checked == nil || len(v.checked) >= 1<<17 {
		v.checked = map[uint64]time.Time{}
	}
	v.checked[dir] = at
}

// Believes reports whether the index can answer for a directory without the
// source being asked: about a name that it has, or else about all its names.
func (v *Version) Believes(dir cache.Node, present bool) bool {
	switch {
	case v.Gen.Summary() != nil:
		return true
	case v.IsArchive():
		return dir.Listed
	case !present && !dir.Listed:
		return false
	case v.Gen.Protected():
		// A file with nothing local is believed too. That it has changed shows when it is opened.
		return true
	case v.running.Load() > 0 || v.trustsSample() && v.pub.packed.Load() || !v.Source.Up():
		return true
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	age := time.Since(v.checked[dir.Serial])
	return age < absentFor || present && age < presentFor
}

// revalidate compares a directory with the source, and updates the entries that
// the index has if it has changed. A source that is slow to say leaves them be.
func (v *Version) revalidate(ctx context.Context, r source.Request, dir *cache.Node) error {
	_, err := v.share(ctx, r, flightKey{dir.Serial, revalidated}, func(ctx context.Context, _ *flight) error {
		w, err := v.Where(dir.Serial)
		if err != nil {
			return err
		}
		v.markChecked(dir.Serial, time.Now())
		if !v.behind(dir) && v.peersConfirmBriefly(ctx, r, dir) {
			return nil
		}
		brief, cancel := context.WithTimeout(ctx, revalidateWait)
		defer cancel()
		changed, err := source.Call(brief, v.Source, r, func() (bool, error) {
			now, err := v.tree.Stat(w.Real)
			if fault.Of(err) == fault.NotFound || err == nil && now.Ino != dir.Ino {
				return true, v.tree.Replaced(&v.Root)
			}
			return !now.Same(&dir.Attr) || v.behind(dir), err
		})
		if errors.Is(err, source.ErrReplaced) {
			return err
		} else if err != nil || !changed {
			return nil
		}
		v.outdated()
		if dir.Listed {
			return v.list(ctx, askerFor(r), dir, nil) // a peer's listing may be older than the change
		}
		return v.steadily(ctx, r, dir, func() error { return v.redescribe(ctx, r, dir, w) })
	})
	if errors.Is(err, cache.ErrFrozen) || fault.Of(err) == fault.Permission {
		return nil
	}
	return err
}

// redescribe brings the names that the index has of a directory up to date, without listing the others.
func (v *Version) redescribe(ctx context.Context, r source.Request, dir *cache.Node, w source.Where) error {
	d, err := call(ctx, v, r, func() (*source.Dir, error) { return v.tree.OpenDir(w, &dir.Attr, source.ToListUncached) })
	if err != nil {
		return err
	}
	defer d.Close()
	v.Gen.ClearBehind(dir.Serial)
	for last := ""; ; {
		entries, err := v.Gen.Entries(dir.Serial, last, namesPerBatch)
		if err != nil || len(entries) == 0 {
			return cmp.Or(err, v.Gen.SetDir(dir.Serial, d.Attr, false))
		}
		names := make([]string, len(entries))
		for i := range entries {
			names[i], last = entries[i].Name, entries[i].Name
		}
		items, gone, err := v.describeAll(ctx, askerFor(r), dir, opened{Dir: d}, names)
		if err == nil {
			_, err = v.record(dir, w, items, gone)
		}
		if err != nil {
			return err
		}
	}
}

// Lookup answers a reader who missed a name. It asks about that name alone.
func (v *Version) Lookup(ctx context.Context, who source.Identity, serial uint64, name string) (cache.Node, error) {
	r := demand(who)
	v.importBriefly(ctx, r)
	dir, err := v.Gen.Node(serial)
	if err != nil {
		return dir, err
	}
	n, err := v.Gen.Lookup(serial, name)
	if (err == nil || dir.Listed) && !v.Believes(dir, err == nil) {
		if err := v.revalidate(ctx, r, &dir); err != nil {
			return n, err
		}
		n, err = v.Gen.Lookup(serial, name)
	}
	if errors.Is(err, cache.ErrAbsent) && !dir.Listed && v.listInsteadOfLookup(ctx, r, &dir) {
		n, err = v.Gen.Lookup(serial, name)
	}
	if err == nil && (n.Stale || n.Refused) || errors.Is(err, cache.ErrAbsent) && !dir.Listed {
		if n, err = v.describe(ctx, r, &dir, name); err == nil && n.IsDir() && !n.Listed {
			v.markChecked(n.Serial, time.Now())
		}
	}
	return n, err
}

// List answers a reader who missed a listing. It indexes that directory alone.
func (v *Version) List(ctx context.Context, who source.Identity, serial uint64) error {
	r := demand(who)
	v.importBriefly(ctx, r)
	dir, err := v.Gen.Node(serial)
	if err != nil || v.Believes(dir, false) {
		return err
	} else if dir.Listed {
		return v.revalidate(ctx, r, &dir)
	}
	a := askerFor(r)
	a.peers = v.listersForMiss(ctx)
	if err := v.list(ctx, a, &dir, nil); !errors.Is(err, cache.ErrFrozen) {
		return err
	}
	return nil
}
