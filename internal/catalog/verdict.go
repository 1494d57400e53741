package catalog

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

const (
	maxVerdicts       = 1 << 18
	maxStoredVerdicts = 1024
)

// verdictKey is a user and a class of files, or one file.
type verdictKey struct {
	UID    uint32 `json:"uid"`
	Class  uint64 `json:"class,string,omitempty"`
	Serial uint64 `json:"serial,omitempty"`
}

type verdict struct {
	verdictKey
	Rights fusefs.Rights `json:"rights"`
	Until  time.Time     `json:"until"`
}

// verdicts holds what the source has said of nodes whose modes do not tell. Like grants, they stand while it is down.
type verdicts struct {
	mu  sync.Mutex
	all map[verdictKey]verdict
}

func (vs *verdicts) get(k verdictKey) (verdict, bool) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	have, ok := vs.all[k]
	return have, ok
}

func (vs *verdicts) restore(list []verdict) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	if vs.all == nil || len(vs.all) >= maxVerdicts {
		vs.all = map[verdictKey]verdict{}
	}
	for _, have := range list {
		vs.all[have.verdictKey] = have
	}
}

func (vs *verdicts) revoke() {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	vs.all = nil
}

func (vs *verdicts) recorded() (list []verdict) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	for _, have := range vs.all {
		if list = append(list, have); len(list) == maxStoredVerdicts {
			break
		}
	}
	return list
}

// Judged leaves the root, and directories of its class, to the gate.
func (v *capture) Judged(n cache.Node, want fusefs.Rights) bool {
	perUser := v.perUser.Load()
	switch {
	case !v.c.shared || n.Serial == cache.Root:
		return false
	case want == fusefs.Stat:
		return n.Hidden || perUser && n.Via != ""
	case want == fusefs.Search:
		return perUser || n.Class != 0 && n.Class != v.Root.Class
	}
	return perUser || n.Class != 0
}

func (v *capture) verdictOn(uid uint32, n *cache.Node) (verdict, bool) {
	have, ok := v.verdicts.get(verdictKey{UID: uid, Serial: n.Serial})
	if !ok && !v.perUser.Load() {
		return v.verdicts.get(verdictKey{UID: uid, Class: n.Class})
	}
	return have, ok
}

func (v *capture) Verdict(uid uint32, n cache.Node) (fusefs.Rights, bool) {
	have, ok := v.verdictOn(uid, &n)
	return have.Rights, ok && (have.Until.UnixNano() > v.c.clock.Load() || !v.Source.Up())
}

func (v *capture) Judge(ctx context.Context, caller fusefs.Caller, n *cache.Node) fusefs.Rights {
	return v.judge(ctx, v.c.identity(caller, v.gate), n)
}

func (v *capture) judge(ctx context.Context, who source.Identity, n *cache.Node) fusefs.Rights {
	type answer struct {
		rights source.Rights
		now    manifest.Attr
	}
	have, recorded := v.verdictOn(who.UID, n)
	limit := askLimit
	if recorded || !v.Source.Up() {
		limit = glanceLimit
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	w, err := v.Where(n.Serial)
	if err != nil {
		return 0
	}
	a, err := source.Call(ctx, v.Source, source.Request{Who: who, Op: source.OpOpen, Count: 3}, func() (a answer, err error) {
		a.rights, a.now, err = v.Tree().Judge(w.Real)
		return a, err
	})
	fresh := verdict{verdictKey{UID: who.UID, Serial: n.Serial}, fusefs.Rights(a.rights), time.Now().Add(v.c.cfg().RecheckAfter)}
	switch {
	case err != nil || a.rights != 0 && a.now.Ino != n.Ino && a.now.UID != n.UID:
		// The source cannot speak of this file. Its owner could always have had it.
		if fault.Of(err) != fault.Unavailable && !recorded && who.UID == n.UID {
			return allRights | fusefs.Stat
		} else if recorded {
			have.Until = time.Now().Add(graceTime)
			v.verdicts.restore([]verdict{have})
		}
		return have.Rights
	case a.now.Ino != n.Ino || a.now.Mtime != n.Mtime || a.now.Size != n.Size && n.IsFile():
		fresh.Rights &= formerRights(&n.Attr, &a.now, who, have.Rights)
	case a.now.Same(&n.Attr) && n.Class != 0 && !v.perUser.Load() && (!recorded || have.Serial == 0):
		fresh.verdictKey = verdictKey{UID: who.UID, Class: n.Class} // it is as recorded, and so speaks for its class
	}
	if fresh.Rights&fusefs.Read == 0 {
		fresh.Until = time.Now() // a refusal is asked about again, so that a new permission works at once
	}
	if v.verdicts.restore([]verdict{fresh}); !recorded || have.Rights != fresh.Rights {
		v.unsaved.Store(true)
	}
	return fresh.Rights
}

// formerRights bounds a verdict on a file whose content has changed at the source.
// Opening the new content to someone says nothing of the old, which is what the node has.
func formerRights(old, now *manifest.Attr, who source.Identity, recorded fusefs.Rights) fusefs.Rights {
	rights := fusefs.Stat | recorded
	for _, right := range []fusefs.Rights{fusefs.Read, fusefs.Search} {
		if old.Class == 0 && permits(old, who, right) || old.Class != 0 && (who.UID == old.UID || now.Mode == old.Mode && now.GID == old.GID) {
			rights |= right
		}
	}
	return rights
}

var errEnough = errors.New("enough")

// judgeAhead gets a verdict on each class for the user who staged a version, who can then read it while the source is down.
func (v *capture) judgeAhead(ctx context.Context, who source.Identity) {
	if sum := v.Gen.Summary(); !v.c.shared || who.UID == 0 || sum == nil || sum.Judged == 0 {
		return
	}
	seen := map[uint64]bool{}
	_ = v.Gen.Walk(func(_ string, _ uint64, e *cache.Entry) error {
		if n := &e.Node; n.Class != 0 && n.Serial != cache.Root && !seen[n.Class] {
			seen[n.Class] = true
			v.judge(ctx, who, n)
		}
		if len(seen) == 256 {
			return errEnough
		}
		return ctx.Err()
	})
}

// permits applies a mode and a POSIX ACL as the kernel does.
func permits(a *manifest.Attr, who source.Identity, want fusefs.Rights) bool {
	const user, ownerGroup, group = 2, 4, 8
	has := func(bits uint32) bool { return fusefs.Rights(bits)&want == want }
	if who.UID == a.UID {
		return has(a.Mode >> 6)
	} else if a.ACL == "" || a.Mode&0o070 == 0 {
		return who.In(a.GID) && has(a.Mode>>3) || !who.In(a.GID) && has(a.Mode)
	}
	mask, member := a.Mode>>3, false
	for acl := []byte(a.ACL)[min(4, len(a.ACL)):]; len(acl) >= 8; acl = acl[8:] {
		tag, bits, id := binary.LittleEndian.Uint16(acl), uint32(binary.LittleEndian.Uint16(acl[2:])), binary.LittleEndian.Uint32(acl[4:])
		if tag == user && id == who.UID {
			return has(bits & mask)
		} else if tag == ownerGroup && who.In(a.GID) || tag == group && who.In(id) {
			if member = true; has(bits & mask) {
				return true
			}
		}
	}
	return !member && has(a.Mode)
}

// requireAll returns nil if who may list every directory of the version and, with files, read every file.
// A command whose answer names paths or rests on content needs that.
func (v *capture) requireAll(ctx context.Context, who source.Identity, files bool) error {
	if !v.c.shared || who.UID == 0 {
		return nil
	}
	return v.Gen.Walk(func(path string, _ uint64, e *cache.Entry) error {
		n, want := &e.Node, allRights
		if n.IsFile() && (files || n.Hidden) {
			want = fusefs.Read
		} else if !n.IsDir() || n.Serial == cache.Root {
			return ctx.Err()
		}
		allowed := n.Class != 0 || permits(&n.Attr, who, want)
		if allowed && v.Judged(*n, fusefs.Read) {
			rights, known := v.Verdict(who.UID, *n)
			if !known {
				rights = v.judge(ctx, who, n)
			}
			allowed = rights&want == want
		}
		if !allowed {
			return fault.Permission.Errorf("user %d may not read %s in %s, and this command needs all of it", who.UID, text.Printable(path), v)
		}
		return nil
	})
}

// Recheck applies the source's present permissions at once, to one version or to all.
func (c *Catalog) Recheck(ctx context.Context, caller Caller, req api.RefRequest) (result api.Rechecked, err error) {
	if err := caller.Operator("recheck permissions"); err != nil {
		return result, err
	}
	var t target
	if req.Ref != "" {
		if t, err = c.resolve(ctx, caller.Identity, req.Ref); err != nil {
			return result, err
		}
	}
	versions := c.captures(func(v *capture) bool {
		return req.Ref == "" || v.Dataset == t.Dataset && (t.Version == "" || v.Name == t.Name)
	})
	for _, v := range versions {
		v.verdicts.revoke()
		v.gate.revoke()
		err = errors.Join(err, v.update(func(*record) {}))
	}
	for _, g := range c.gatesAbove() {
		g.revoke()
	}
	result.Versions, result.PerUser = len(versions), []text.Raw{}
	for _, v := range versions {
		if !c.shared || v.IsArchive() || v.Gen.Lost() {
			continue
		}
		if err = errors.Join(err, v.compareAccess(ctx)); v.perUser.Load() {
			result.PerUser = append(result.PerUser, text.Raw(v.Dataset+"@"+v.Name.Version))
		}
	}
	return result, err
}

// compareAccess makes a version per-user if a permission inside it is no longer as recorded, or cannot be read.
func (v *capture) compareAccess(ctx context.Context) error {
	ctx, cancel := v.whileAnswering(ctx, askLimit)
	defer cancel()
	err := v.Survey(ctx, v.record().StagedBy, source.Job, func(_ string, change stager.Change) error {
		if change == stager.AccessChanged {
			return errEnough
		}
		return nil
	})
	if !errors.Is(err, errEnough) && fault.Of(err) != fault.Permission {
		return cause(ctx, err)
	}
	v.perUser.Store(true)
	return errors.Join(v.update(func(*record) {}), v.c.mounts().Forget(v.Dataset, v.Name.Version))
}
