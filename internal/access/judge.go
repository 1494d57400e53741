package access

import (
	"context"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

// Judged reports whether a right to a node rests on a verdict and not on its mode.
// The root, and the searching of directories of its class, are left to the gate.
func (g *Guard) Judged(n cache.Node, want fusefs.Rights) bool {
	if !g.authority.opt.Shared || n.Serial == cache.Root {
		return false
	}
	perUser := g.JudgesAll()
	switch want {
	case fusefs.Stat:
		behindLink := n.Via != ""
		return n.Hidden || (perUser && behindLink)
	case fusefs.Search:
		return perUser || (n.Class != 0 && n.Class != g.version.Root.Class)
	}
	return perUser || n.Class != 0
}

// Verdict returns a user's rights to a node, and whether they still hold. While the source is down, all do.
func (g *Guard) Verdict(uid uint32, n cache.Node) (fusefs.Rights, bool) {
	verdict, ok := g.verdictOn(uid, &n)
	if !ok {
		return 0, false
	}
	live := verdict.Until.UnixNano() > g.authority.coarseNow.Load()
	return verdict.Rights, live || !g.version.Source.Up()
}

// Judge asks the source for a reader's rights to a node.
func (g *Guard) Judge(ctx context.Context, caller fusefs.Caller, n *cache.Node) fusefs.Rights {
	return g.judge(ctx, g.gate.identity(caller), n)
}

// verdictOn returns the verdict on the node itself, or else on its class.
func (g *Guard) verdictOn(uid uint32, n *cache.Node) (Verdict, bool) {
	verdict, ok := g.verdicts.get(verdictKey{uid: uid, serial: n.Serial})
	if ok || g.JudgesAll() {
		return verdict, ok
	}
	return g.verdicts.get(verdictKey{uid: uid, class: n.Class})
}

func (g *Guard) judge(ctx context.Context, who source.Identity, n *cache.Node) fusefs.Rights {
	where, err := g.version.Where(n.Serial)
	if err != nil {
		return 0
	}
	epoch := g.verdicts.epoch()
	c := nodeCase{who: who, node: n, perUser: g.JudgesAll(), modesMislead: g.ModesMislead()}
	c.earlier, c.hasEarlier = g.verdictOn(who.UID, n)
	if !g.PerUser() && n.Class == 0 && !n.Hidden {
		c.byMode = modeRights(&n.Attr, who)
	}
	// A job must not wait at each of its files for a source that is known to be down.
	if !c.hasEarlier && c.byMode&fusefs.Read != 0 && !g.version.Source.Up() {
		return c.byMode
	}

	patience := longWait
	if c.hasEarlier || c.byMode&fusefs.Read != 0 || !g.version.Source.Up() {
		patience = shortWait
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	c.answer, c.err = g.askAsUser(ctx, who, where.Real)

	verdict, keep := c.decide(g.authority.opt.Now(), g.authority.opt.RecheckAfter())
	if !keep {
		return verdict.Rights
	}
	g.verdicts.put(verdict, epoch)
	if !c.hasEarlier || verdict.Rights != c.earlier.Rights {
		g.gate.hooks.Changed()
	}
	return verdict.Rights
}

// askAsUser asks about a path as a process and, if that is refused, with all of its user's groups.
func (g *Guard) askAsUser(ctx context.Context, who source.Identity, path string) (nodeAnswer, error) {
	answer, err := g.ask(ctx, who, path)
	want := fusefs.Read
	if answer.attr.IsDir() {
		want = AllRights
	}
	if err != nil || answer.rights&want == want {
		return answer, err
	}
	wider, ok, err := g.gate.widen(ctx, who)
	if !ok {
		return answer, err
	}
	second, err := g.ask(ctx, wider, path)
	if err == nil && second.rights&answer.rights != answer.rights {
		return answer, nil // one of the other groups is denied
	}
	return second, err
}

func (g *Guard) ask(ctx context.Context, who source.Identity, path string) (nodeAnswer, error) {
	request := source.Request{Who: who, Op: source.OpOpen, Count: 3}
	return source.Call(ctx, g.version.Source, request, func() (nodeAnswer, error) {
		rights, attr, err := g.version.Tree().Judge(path)
		return nodeAnswer{rights: fusefs.Rights(rights), attr: attr}, err
	})
}

// nodeAnswer is what the source says of the file that is at a node's path now.
type nodeAnswer struct {
	rights fusefs.Rights
	attr   manifest.Attr
}

// nodeCase is all that a verdict on a node rests on.
type nodeCase struct {
	who          source.Identity
	node         *cache.Node
	perUser      bool
	modesMislead bool
	earlier      Verdict
	hasEarlier   bool
	byMode       fusefs.Rights // if the node is judged only because modes mislead: those say too little, never too much
	answer       nodeAnswer
	err          error // the source gave no answer
}

// decide returns the verdict, and whether to keep it for later.
func (c *nodeCase) decide(now time.Time, life time.Duration) (verdict Verdict, keep bool) {
	staged, present := &c.node.Attr, &c.answer.attr
	// Another file at the node's path admits nobody to this one. Its owner can refuse a user in that way, though.
	replaced := c.answer.rights != 0 && present.Ino != staged.Ino
	closedByOwner := present.UID == staged.UID && c.answer.rights&AllRights == 0
	if c.err != nil || replaced && !closedByOwner {
		return c.decideWithoutSource(now)
	}

	verdict = Verdict{UID: c.who.UID, Serial: c.node.Serial, Rights: c.answer.rights, Until: now.Add(life)}
	hasOwnVerdict := c.hasEarlier && c.earlier.Serial != 0
	speaksForClass := present.Same(staged) && staged.Class != 0 && !c.perUser && !hasOwnVerdict
	switch {
	case replaced:
		verdict.Rights &= c.earlier.Rights
	case c.modesMislead && sameModeAndOwner(present, staged):
		// The old mode bounds nothing, and the permissions seem untouched.
	case rewritten(staged, present):
		verdict.Rights &= formerRights(staged, present, c.who, c.earlier.Rights)
	case speaksForClass:
		verdict.Serial, verdict.Class = 0, staged.Class
	}
	if verdict.Rights&fusefs.Read == 0 {
		verdict.Until = now // a refusal lasts until the next sweep, so that a new permission works at once
	}
	return verdict, true
}

// decideWithoutSource is for a source that is down, or that no longer has the file.
func (c *nodeCase) decideWithoutSource(now time.Time) (verdict Verdict, keep bool) {
	if c.hasEarlier {
		verdict = c.earlier
		verdict.Until = now.Add(graceTime)
		if replaced := c.err == nil; replaced {
			verdict.Serial, verdict.Class = c.node.Serial, 0 // the source can still judge the rest of the class
		}
		return verdict, true
	}
	fileIsGone := fault.Of(c.err) != fault.Unavailable
	if fileIsGone && c.who.UID == c.node.UID {
		return Verdict{Rights: AllRights | fusefs.Stat}, false // its owner could always have had it
	}
	return Verdict{Rights: c.byMode}, false
}

// modeRights returns what a mode and a POSIX ACL give who.
func modeRights(a *manifest.Attr, who source.Identity) fusefs.Rights {
	rights := fusefs.Stat
	for _, right := range []fusefs.Rights{fusefs.Read, fusefs.Search} {
		if permits(a, who, right) {
			rights |= right
		}
	}
	return rights
}

// formerRights bounds a verdict on a file whose content has changed at the source. Opening the new content to
// someone says nothing of the old, which is what the node has: the owner may have removed a secret first.
func formerRights(staged, present *manifest.Attr, who source.Identity, earlier fusefs.Rights) fusefs.Rights {
	rights := fusefs.Stat | earlier
	if staged.Class != 0 {
		// The old mode does not tell who could read, but it shows whether the permissions seem untouched.
		if who.UID == staged.UID || sameModeAndOwner(present, staged) {
			rights |= AllRights
		}
		return rights
	}
	return rights | modeRights(staged, who)
}
