package stager

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"stagefs/cache"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

// maxRehearsed is the most permission classes that Rehearse asks about.
const maxRehearsed = 256

// Shortfall is what a run has yet to fetch.
type Shortfall struct {
	// Files are the picked files that are not wholly local, a hard link's names as one. Bytes is what they lack.
	Files, Bytes int64
	// Least and Most bound the room that this takes. They differ only if a large file looks
	// sparse and its pieces are not known, since a piece of zeros takes no room.
	Least, Most int64
}

// eachMissing calls visit with each file that f picks and that is not wholly local, in the order in which a run copies them.
func (v *Version) eachMissing(ctx context.Context, f Filter, visit func(*cache.Node) error) error {
	picks, err := v.picker(ctx, f)
	if err != nil {
		return err
	}
	return v.eachNode(ctx, func(n *cache.Node) error {
		if local, err := v.Gen.Local(n); err != nil || local {
			return err
		}
		if picked, err := picks(n); err != nil || !picked {
			return err
		}
		if has, err := v.hasShareOf(f, n); err != nil || has {
			return err
		}
		return visit(n)
	})
}

// Shortfall says, from the index alone, what is missing of the files that f picks.
func (v *Version) Shortfall(ctx context.Context, f Filter) (Shortfall, error) {
	var short Shortfall
	var layout cache.Layout
	var doubtful int64 // the part of the layout that may turn out to be holes
	err := v.eachMissing(ctx, f, func(n *cache.Node) error {
		var unknownRoom, knownData int64
		for i := range f.piecesOf(n) {
			p, known, err := v.Gen.Piece(n, i)
			if err != nil {
				return err
			}
			length := int64(manifest.PieceLen(n.Size, i))
			if !p.Local {
				short.Bytes += length
			}
			switch {
			case !known:
				unknownRoom += layout.Add(n, i)
			case p.Zero:
			case p.Local:
				knownData += length
			default:
				knownData += length
				layout.Add(n, i)
			}
		}
		if looksSparse(n) {
			unknownData := max(n.Blocks*512-knownData, 0)
			doubtful += max(unknownRoom-unknownData, 0)
		}
		short.Files++
		return nil
	})
	short.Least, short.Most = layout.Bytes()-doubtful, layout.Bytes()
	return short, err
}

// looksSparse is also true of a file that the NAS has compressed.
func looksSparse(n *cache.Node) bool { return n.Large() && n.Blocks*512 < n.Size-n.Size/8 }

// permissionClass is all that decides who may open a file.
type permissionClass struct {
	mode, uid, gid uint32
	acl            string
	class          uint64
	// apart gives a class of its own to a file or a directory that protection may keep from being completed.
	apart uint64
}

var errEnough = errors.New("enough classes")

// Rehearse asks the source, as who, to open one missing file of each permission class that f
// picks. It returns the error that would end a run. A file that has changed is none, since
// the run follows it, unless protection keeps it: that gives ErrProtected.
func (v *Version) Rehearse(ctx context.Context, who source.Identity, f Filter) error {
	samples := map[permissionClass]cache.Node{}
	err := v.eachMissing(ctx, f, func(n *cache.Node) error {
		class := classOf(n)
		if v.Gen.Protected() && v.Gen.Behind(n.Parent) {
			class.apart = n.Parent
			if halfLocal, _ := v.Gen.AnyLocal(n); halfLocal || v.Gen.Outdated(n) {
				class.apart = n.Serial
			}
		}
		if _, seen := samples[class]; !seen {
			samples[class] = *n
		}
		if len(samples) == maxRehearsed || v.IsArchive() { // all members are read from one file
			return errEnough
		}
		return nil
	})
	if err != nil && !errors.Is(err, errEnough) {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, n := range samples {
		group.Go(func() error { return v.tryOpen(ctx, source.Request{Who: who, Priority: source.Job}, &n) })
	}
	return group.Wait()
}

// tryOpen opens what a run would read a file from.
func (v *Version) tryOpen(ctx context.Context, r source.Request, n *cache.Node) error {
	w, err := v.want(n, 0)
	if err != nil {
		return err
	}
	return v.pipeline().try(ctx, r, &w)
}
