package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"stagefs/fusefs"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const (
	allRights = fusefs.Read | fusefs.Search
	// graceTime is how long a grant stands, each time, when the source gives no verdict.
	graceTime = 30 * time.Second
)

// grant is the source's verdict on a user. One that has run out admits nobody,
// but is kept: it stands again if the source cannot be asked.
type grant struct {
	Who    source.Identity `json:"who"`
	Rights fusefs.Rights   `json:"rights"`
	Until  time.Time       `json:"until"`

	confirmed time.Time // when the kernel was last let go on because of it
}

// lapses returns when the grant leaves the ACL: not between the kernel's GETATTR and its reading of the ACL.
func (g grant) lapses() time.Time {
	if at := g.confirmed.Add(time.Second); at.After(g.Until) {
		return at
	}
	return g.Until
}

// gate holds the grants for one directory.
type gate struct {
	c *Catalog
	// judge asks the source. A refusal is no error.
	judge func(ctx context.Context, who source.Identity) (fusefs.Rights, error)
	// up reports whether the source is worth waiting for.
	up func() bool
	// expire makes the kernel read the grants again, and changed has them stored.
	expire, changed func()

	mu     sync.Mutex
	grants map[uint32]grant
	asking map[uint32]*question
	swept  time.Time
}

type question struct {
	done chan struct{}
	err  error
}

func (g *gate) grant(uid uint32) (grant, bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	have, ok := g.grants[uid]
	return have, ok
}

// Knows renews a grant a little early. A grant of only some rights is asked
// about again after a second, in case there are more by then.
func (g *gate) Knows(uid uint32) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	have := g.grants[uid]
	left, life := time.Until(have.Until), g.c.cfg().RecheckAfter
	good := left > min(life, graceTime)/4 && (have.Rights == allRights || life-left < time.Second)
	if have.confirmed = time.Now(); good {
		g.grants[uid] = have
	}
	return good
}

func (g *gate) Ask(ctx context.Context, caller fusefs.Caller) {
	_, _ = g.ask(ctx, g.c.identity(caller, g)) // the kernel refuses whoever has no grant
}

// ask returns a user's rights. One with a grant on record does not wait long for a new verdict.
func (g *gate) ask(ctx context.Context, who source.Identity) (fusefs.Rights, error) {
	g.mu.Lock()
	_, recorded := g.grants[who.UID]
	q, mine := g.asking[who.UID], false
	if q == nil {
		q, mine = &question{done: make(chan struct{})}, true
		g.asking[who.UID] = q
	}
	g.mu.Unlock()
	if mine && !g.c.spawn(func() { g.inquire(who, q) }) {
		return 0, context.Canceled
	}
	limit := askLimit
	if !g.up() {
		limit = glanceLimit / 10
	} else if recorded {
		limit = glanceLimit
	}
	err := fault.Unavailable.Errorf("the source does not answer, and must say whether user %d may read this", who.UID)
	select {
	case <-q.done:
		err = q.err
	case <-time.After(limit):
	case <-ctx.Done():
	}
	g.mu.Lock()
	have, recorded := g.grants[who.UID]
	if grace := time.Now().Add(min(graceTime, g.c.cfg().RecheckAfter)); err != nil && recorded && have.Until.Before(grace) {
		have.Until = grace
	}
	if have.confirmed = time.Now(); recorded {
		g.grants[who.UID] = have
	}
	g.mu.Unlock()
	if !recorded {
		return 0, err
	}
	// The kernel dropped the ACL before it asked, and another user may have had it read again since.
	g.expire()
	return have.Rights, nil
}

func (g *gate) inquire(who source.Identity, q *question) {
	ctx, cancel := context.WithTimeout(g.c.ctx, 4*askLimit)
	defer cancel()
	rights, err := g.judge(ctx, who)
	g.mu.Lock()
	old := g.grants[who.UID]
	// An answer to a question from before a revocation is dropped.
	if q.err = err; g.asking[who.UID] != q {
		err = errors.ErrUnsupported
	} else if delete(g.asking, who.UID); err == nil && rights&allRights == 0 {
		delete(g.grants, who.UID)
	} else if err == nil {
		g.grants[who.UID] = grant{who, rights & allRights, time.Now().Add(g.c.cfg().RecheckAfter), time.Now()}
	}
	g.mu.Unlock()
	if err == nil && old.Rights != rights&allRights {
		g.changed()
	}
	if err == nil && old.Rights|rights&allRights != 0 {
		g.expire()
	}
	close(q.done)
}

// recorded returns the grants, those that last longest first.
func (g *gate) recorded() []grant {
	g.mu.Lock()
	defer g.mu.Unlock()
	list := make([]grant, 0, len(g.grants))
	for _, have := range g.grants {
		list = append(list, have)
	}
	slices.SortFunc(list, func(a, b grant) int { return b.Until.Compare(a.Until) })
	for _, surplus := range list[min(len(list), 4*fusefs.MaxGrants):] {
		delete(g.grants, surplus.Who.UID)
	}
	return list[:min(len(list), 4*fusefs.MaxGrants)]
}

func (g *gate) Grants() (live []fusefs.Grant) {
	now := time.Now()
	for _, have := range g.recorded() {
		if have.lapses().After(now) {
			live = append(live, fusefs.Grant{UID: have.Who.UID, Rights: have.Rights})
		}
	}
	return live
}

// sweep has the kernel drop the grants that have run out since the last sweep.
func (g *gate) sweep(now time.Time) {
	g.mu.Lock()
	lapsed := false
	for _, have := range g.grants {
		lapsed = lapsed || have.lapses().After(g.swept) && !have.lapses().After(now)
	}
	g.swept = now
	g.mu.Unlock()
	if lapsed {
		g.expire()
	}
}

// revoke forgets all grants.
func (g *gate) revoke() {
	g.mu.Lock()
	clear(g.grants)
	clear(g.asking)
	g.mu.Unlock()
	g.changed()
	g.expire()
}

func (c *Catalog) newGate() *gate {
	return &gate{c: c, grants: map[uint32]grant{}, asking: map[uint32]*question{}, swept: time.Now(), changed: func() {}}
}

func (c *Catalog) newVersionGate(v *capture, grants []grant) *gate {
	g := c.newGate()
	g.judge, g.up = v.judgeRoot, v.Source.Up
	g.expire = func() { c.mounts().ExpireVersion(v.Gen) }
	g.changed = func() { v.unsaved.Store(true) }
	for _, have := range grants {
		g.grants[have.Who.UID] = have
	}
	return g
}

// judgeRoot asks whether who can get to the version and into it, or can read its archive.
func (v *capture) judgeRoot(ctx context.Context, who source.Identity) (fusefs.Rights, error) {
	return source.Call(ctx, v.Source, source.Request{Who: who, Op: source.OpOpen, Count: 4}, func() (fusefs.Rights, error) {
		rights, now, err := v.Tree().Judge(v.Real)
		if err == nil && rights != 0 {
			if err = v.Tree().Reach(v.origin); fault.Of(err) == fault.Permission {
				return 0, nil
			}
		}
		// The verdict is about another file if the root was replaced, unless its owner, who could give any, is the same.
		if fault.Of(err) == fault.NotFound || err == nil && now.Mode != 0 && now.Ino != v.Root.Ino {
			gone := v.Tree().Replaced(&v.Root)
			if err != nil || fault.Of(gone) == fault.Unavailable || now.UID != v.Root.UID {
				return 0, cmp.Or(gone, err, source.ErrReplaced)
			}
		}
		if v.IsArchive() && fusefs.Rights(rights)&fusefs.Read != 0 {
			return allRights, err
		}
		return fusefs.Rights(rights), err
	})
}

// knownTo reports whether who has been let into the version before, and so may be told its name.
func (v *capture) knownTo(who source.Identity) bool {
	_, granted := v.gate.grant(who.UID)
	return granted || !v.c.shared || who.UID == 0
}

// admit returns nil if who may list and enter the version.
func (v *capture) admit(ctx context.Context, who source.Identity) error {
	if have, _ := v.gate.grant(who.UID); !v.c.shared || who.UID == 0 || have.Rights == allRights && v.gate.Knows(who.UID) {
		return nil
	}
	rights, err := v.gate.ask(ctx, who)
	if errors.Is(err, source.ErrReplaced) {
		return fault.Permission.Errorf("the source can no longer say who may read the local copy of %s: %w; root can refresh or evict it", v, err)
	} else if err != nil {
		return fmt.Errorf("%s: %w", v, err)
	} else if rights != allRights {
		return fault.Permission.Errorf("the source does not let user %d read %s", who.UID, text.Printable(v.origin))
	}
	return nil
}

// Gate returns the gate above a dataset's versions, or above all datasets.
// It hides no data, only which names exist; each version has a gate of its own.
func (c *Catalog) Gate(dataset string) fusefs.Gate { return c.gateAbove(dataset) }

func (c *Catalog) gateAbove(dataset string) *gate {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.gates[dataset] == nil {
		g := c.newGate()
		g.up = func() bool { return true }
		g.expire = func() { c.mounts().ExpireDataset(dataset) }
		g.judge = func(ctx context.Context, who source.Identity) (fusefs.Rights, error) {
			return c.judgeAbove(ctx, who, dataset)
		}
		c.gates[dataset] = g
	}
	return c.gates[dataset]
}

func (c *Catalog) judgeAbove(ctx context.Context, who source.Identity, dataset string) (fusefs.Rights, error) {
	// A grant for a version below will do, also one that has run out: its own gate asks again.
	for _, v := range c.versionsOf(dataset) {
		if _, ok := v.gate.grant(who.UID); ok {
			return allRights, nil
		}
	}
	var err error
	if dataset == "" {
		err = c.searchAny(ctx, who)
	} else if src, path, failed := c.sourceOf(ctx, who, dataset); failed != nil {
		err = failed
	} else if src.Kind == source.Template {
		err = src.Enter(ctx, who, dataset)
	} else {
		_, err = src.LocatePath(ctx, who, path)
	}
	if class := fault.Of(err); class == fault.Permission || class == fault.NotFound {
		return 0, nil
	}
	return allRights, err
}

// searchAny returns nil if who can search some source, or there is none.
func (c *Catalog) searchAny(ctx context.Context, who source.Identity) (err error) {
	sources := c.opt.Sources.All()
	answers := make(chan error, len(sources))
	for _, src := range sources {
		go func() { answers <- src.Search(ctx, who) }()
	}
	for range sources {
		if err = <-answers; err == nil {
			break
		}
	}
	return err
}

func (c *Catalog) gatesAbove() (gates []*gate) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, g := range c.gates {
		gates = append(gates, g)
	}
	return gates
}

// expireGates makes the kernel drop the grants that it has from an earlier process.
func (c *Catalog) expireGates() {
	if c.shared {
		c.server.ExpireDatasets()
		for _, v := range c.captures(nil) {
			v.gate.expire()
		}
	}
}

// identity returns who a reader is. If its process has gone, the groups are those of its grant.
func (c *Catalog) identity(caller fusefs.Caller, g *gate) source.Identity {
	if !c.shared {
		return source.Self()
	}
	who, ok := source.ProcessIdentity(caller.PID, caller.UID, caller.GID)
	if !ok && g != nil {
		if have, ok := g.grant(caller.UID); ok {
			who.Groups = have.Who.Groups
		}
	}
	return who
}
