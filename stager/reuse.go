package stager

import (
	"context"

	"stagefs/cache"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

// reuser takes files from other generations of a dataset. One goroutine uses it.
type reuser struct {
	v     *Version
	bases []*Version

	parent uint64
	dirs   []uint64 // the serial of that directory in each base, or 0

	file uint64
	base *Version // has a proven twin of that file, or nil
	twin cache.Node
}

func (v *Version) newReuser() *reuser {
	u := &reuser{v: v}
	if v.IsArchive() || v.Gen.Evicted() {
		return u
	}
	for _, base := range v.Bases() {
		// A publication can claim any identity for a file, so it speaks only for its owner's versions.
		if !base.IsArchive() && (base.Root.UID == v.Root.UID || base.Publication() == "") {
			u.bases = append(u.bases, base)
		}
	}
	return u
}

// adopt makes piece i of a file local without reading it from the source, if a base has that very file.
func (u *reuser) adopt(ctx context.Context, r source.Request, n *cache.Node, i int64) (bool, error) {
	if len(u.bases) == 0 {
		return false, nil
	}
	if u.file != n.Serial {
		if err := u.findTwin(ctx, r, n); err != nil {
			return false, err
		}
	}
	if u.base == nil {
		return false, nil
	}
	adopted, err := u.v.Gen.Adopt(n, i, u.base.Gen, &u.twin)
	if whole, _ := u.v.Gen.Local(n); adopted && err == nil && whole {
		u.v.Counters.StagedBytes.Add(n.Size)
	}
	return adopted, err
}

func (u *reuser) findTwin(ctx context.Context, r source.Request, n *cache.Node) error {
	if u.parent != n.Parent {
		lineage, err := u.v.Gen.Lineage(n.Parent)
		if err != nil {
			return err
		}
		u.parent, u.dirs = n.Parent, u.dirs[:0]
		for _, base := range u.bases {
			dir := cache.Node{Serial: cache.Root}
			for i := 1; i < len(lineage) && dir.Serial != 0; i++ {
				dir, _ = base.Gen.Lookup(dir.Serial, lineage[i].Name)
			}
			u.dirs = append(u.dirs, dir.Serial)
		}
	}
	u.file, u.base = n.Serial, nil
	for i, base := range u.bases {
		if u.dirs[i] == 0 {
			continue
		}
		twin, err := base.Gen.Lookup(u.dirs[i], n.Name)
		if err != nil || !twin.IsFile() || twin.Size != n.Size || twin.Mtime != n.Mtime || twin.UID != n.UID {
			continue
		}
		if first, _, _ := base.Gen.Piece(&twin, 0); first.Local && u.proven(ctx, r, n, base, &twin) {
			u.base, u.twin = base, twin
			break
		}
	}
	return nil
}

// proven reports whether two files of equal size, time and owner have the same content.
func (u *reuser) proven(ctx context.Context, r source.Request, n *cache.Node, base *Version, twin *cache.Node) bool {
	if twin.Same(&n.Attr) || u.v.Source.Settings().TrustMtime {
		return true
	}
	if twin.Ino != n.Ino || twin.Mode != n.Mode || n.Nlink <= twin.Nlink || base.Real == u.v.Real {
		return false
	}
	// A new hard link moves the change time. That the base's name still leads to
	// this inode shows that its number was not freed and given to another file.
	w, err := base.Where(twin.Serial)
	if err != nil {
		return false
	}
	r.Op, r.Count = source.OpStat, 1
	now, err := source.Call(ctx, u.v.Source, r, func() (manifest.Attr, error) { return u.v.tree.Stat(w.Real) })
	return err == nil && now.Same(&n.Attr)
}
