package stager

import (
	"context"
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/cache"
	"stagefs/internal/manifest"
	"stagefs/internal/pool"
	"stagefs/internal/source"
)

// This file keeps a peer from giving anyone what the NAS would refuse them. Both ends ask their own NAS, as the
// user, about one file of each kind. Modes alone would not do: root may be squashed, and the server may know more.

const (
	permitLife = 30 * time.Second
	// renewWait is how long a permit that has run out waits for the NAS, before it stands a while longer.
	renewWait = time.Second
	// peerPermitWait is how long a peer is kept waiting for a permit. Its own NAS may be in better shape.
	peerPermitWait = 10 * time.Second
	maxPermits     = 4096
)

// place is a directory, with all that decides who can reach into it.
type place struct {
	source.Where
	node cache.Node
	// way is the permissions of the directories from the root down to it, less repeats.
	way []permissionClass
}

func classOf(n *cache.Node) permissionClass {
	return permissionClass{mode: n.Mode, uid: n.UID, gid: n.GID, acl: n.ACL, class: n.Class}
}

func (v *Version) placeOf(dir uint64) (*place, error) {
	lineage, err := v.Gen.Lineage(dir)
	if err != nil {
		return nil, err
	}
	p := &place{Where: v.tree.Top(), node: lineage[len(lineage)-1]}
	for i := range lineage {
		if i > 0 {
			p.Where = p.Child(lineage[i].Name, lineage[i].Via)
		}
		p.way = append(p.way, classOf(&lineage[i]))
	}
	p.way = slices.Compact(p.way)
	return p, nil
}

// places remembers the last place, since files come directory by directory.
type places struct {
	v    *Version
	last *place
}

func (ps *places) of(dir uint64) (_ *place, err error) {
	if ps.last == nil || ps.last.node.Serial != dir {
		ps.last, err = ps.v.placeOf(dir)
	}
	return ps.last, err
}

// permits is the NAS's answers, by a hash of the user and of the kind of file.
type permits struct {
	mu     sync.Mutex
	seed   maphash.Seed
	byKind map[uint64]*permit
}

type permit struct {
	asking chan struct{} // has room for the one who asks the NAS

	// These are guarded by permits.mu.
	granted bool
	until   time.Time
}

func (t *permits) get(who source.Identity, way []permissionClass, own permissionClass) *permit {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byKind == nil || len(t.byKind) >= maxPermits {
		t.seed, t.byKind = maphash.MakeSeed(), map[uint64]*permit{}
	}
	var h maphash.Hash
	h.SetSeed(t.seed)
	maphash.WriteComparable(&h, [3]uint32{who.UID, who.GID, uint32(len(who.Groups))})
	for _, group := range who.Groups {
		maphash.WriteComparable(&h, group)
	}
	for _, class := range way {
		maphash.WriteComparable(&h, class)
	}
	maphash.WriteComparable(&h, own)
	kind := h.Sum64()
	if t.byKind[kind] == nil {
		t.byKind[kind] = &permit{asking: make(chan struct{}, 1)}
	}
	return t.byKind[kind]
}

func (t *permits) read(p *permit) (granted, fresh bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return p.granted, time.Now().Before(p.until)
}

func (t *permits) write(p *permit, granted bool, life time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p.granted, p.until = granted, time.Now().Add(life)
}

// ForgetPermits has the NAS asked again before anything passes between this node and a peer.
func (v *Version) ForgetPermits() {
	t := &v.pooled.permits
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byKind = nil
}

// permitted reports whether the NAS lets the request's user read a file, which lies at path in dir, or list dir itself.
func (v *Version) permitted(ctx context.Context, r source.Request, dir *place, n *cache.Node, path string) bool {
	t := &v.pooled.permits
	var p *permit
	if v.IsArchive() { // its members are for whoever may read it
		p = t.get(r.Who, nil, permissionClass{})
	} else {
		p = t.get(r.Who, dir.way, classOf(n))
	}
	granted, fresh := t.read(p)
	if fresh {
		return granted
	}
	limit := v.stager.Patience()
	if granted {
		limit = renewWait
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	select {
	case p.asking <- struct{}{}:
		defer func() { <-p.asking }()
	case <-ctx.Done():
		return granted
	}
	granted, fresh = t.read(p)
	if fresh {
		return granted
	}
	switch allowed, answered := v.askPermit(ctx, r.Who, n, path); {
	case answered && allowed:
		t.write(p, true, permitLife)
		return true
	case answered:
		t.write(p, false, renewWait)
		return false
	case granted: // as a grant does, it stands while the NAS is down or no longer has that file
		t.write(p, true, 5*renewWait)
	}
	return granted
}

// permittedToPeer is permitted, and fails with pool.ErrSourceDown if the NAS does not say. The peer would otherwise wait anew for each file.
func (v *Version) permittedToPeer(ctx context.Context, r source.Request, dir *place, n *cache.Node, path string) (bool, error) {
	limit := min(peerPermitWait, v.stager.Patience())
	if !v.Source.Up() {
		limit = supplyPoll
	}
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	switch {
	case v.permitted(limited, r, dir, n, path):
		return true, nil
	case ctx.Err() != nil:
		return false, ctx.Err()
	case limited.Err() != nil || !v.Source.Up():
		return false, pool.ErrSourceDown
	}
	return false, nil
}

// askPermit is not answered if the NAS has something else at the path by now, since that says nothing of its kind. A refusal of the same file counts.
func (v *Version) askPermit(ctx context.Context, who source.Identity, n *cache.Node, path string) (allowed, answered bool) {
	type verdict struct {
		rights source.Rights
		now    manifest.Attr
	}
	files, needed := archiveFiles{{real: path, attr: &n.Attr}}, source.Rights(unix.R_OK)
	if v.IsArchive() {
		files = v.archiveFiles()
	} else if n.IsDir() {
		needed |= unix.X_OK
	}
	for _, f := range files {
		tree := v.tree
		if v.IsArchive() {
			tree = v.TreeOf(f.real)
		}
		got, err := source.Call(ctx, v.Source, source.Request{Who: who, Op: source.OpOpen, Count: 3}, func() (got verdict, err error) {
			got.rights, got.now, err = tree.Judge(f.real)
			return got, err
		})
		unreachable, refused := got.rights == 0, got.rights&needed != needed
		switch {
		case err != nil:
			return false, false
		case refused && (unreachable || got.now.Ino == f.attr.Ino): // the chmod that closed it has also changed its state
			return false, true
		case !got.now.Same(f.attr):
			return false, false
		}
	}
	return true, true
}
