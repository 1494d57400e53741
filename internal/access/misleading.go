package access

import (
	"context"
	"slices"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/source"
)

// On an all_squash export, and where NFSv4 owners are not mapped, a file's owner and mode say less than the server
// allows. That shows when the source lets a user read an unchanged file which its mode and ACL deny them. From then
// on the source judges every node of the generation, as with access = "server".

const (
	// The bounds of CheckModes. What it misses is found when the kernel is about to refuse a reader.
	maxEntriesChecked = 1 << 16
	maxModesChecked   = 16

	nobody = 65534
)

// outsiders stand for the users who have not come yet. There are two, since the first often owns squashed files.
var outsiders = []source.Identity{{UID: nobody, GID: nobody}, {UID: nobody - 1, GID: nobody - 1}}

// ModesMislead reports whether the source has been seen to allow more than the recorded modes say.
func (g *Guard) ModesMislead() bool { return g.modesMislead.Load() }

// JudgesAll reports whether every node needs a verdict for each user.
func (g *Guard) JudgesAll() bool { return g.PerUser() || g.ModesMislead() }

// restsOnMode reports whether the kernel decides who may read a node, from a mode that came from the source.
func (g *Guard) restsOnMode(n *cache.Node) bool {
	inDirectory := n.Serial != cache.Root && !g.version.IsArchive()
	return g.authority.opt.Shared && inDirectory && n.Class == 0 && (n.IsFile() || n.IsDir()) && !g.ModesMislead()
}

// deniedByMode returns the rights to read a node that its mode and ACL do not give who.
func deniedByMode(n *cache.Node, who source.Identity) (denied fusefs.Rights) {
	if !permits(&n.Attr, who, fusefs.Read) {
		denied |= fusefs.Read
	}
	if n.IsDir() && !permits(&n.Attr, who, fusefs.Search) {
		denied |= fusefs.Search
	}
	return denied
}

// Doubts implements fusefs.Doubter. It goes by the groups of the user's grant, which spares a reading of /proc.
func (g *Guard) Doubts(uid uint32, n cache.Node) bool {
	if !g.restsOnMode(&n) {
		return false
	}
	grant, granted := g.gate.grant(uid)
	if !granted || deniedByMode(&n, grant.Who) == 0 {
		return false
	}
	_, confirmed := g.confirmedModes.get(verdictKey{uid: uid, serial: n.Serial})
	return !confirmed && g.version.Source.Up()
}

// CheckMode implements fusefs.Doubter.
func (g *Guard) CheckMode(ctx context.Context, caller fusefs.Caller, n *cache.Node) {
	ctx, cancel := context.WithTimeout(ctx, shortWait)
	defer cancel()
	if g.allowsMore(ctx, g.gate.identity(caller), n) && !g.modesMislead.Swap(true) {
		g.gate.hooks.Changed()
		// The reader's own request must not wait for the mount.
		g.authority.opt.Spawn(func(context.Context) { g.gate.hooks.Unseal() })
	}
}

// CheckModes tries one node for each kind of restricted mode in a generation that who has just staged, so that one
// whose modes mislead is never sealed. Where the mode admits who, an outsider tries: that is an open, and no read.
func (g *Guard) CheckModes(ctx context.Context, who source.Identity) {
	if !g.authority.opt.Shared || g.version.IsArchive() || g.ModesMislead() {
		return
	}
	users := outsiders
	if !g.authority.exempt(who) {
		users = slices.Concat([]source.Identity{who}, outsiders)
	}
	ctx, cancel := context.WithTimeout(ctx, longWait)
	defer cancel()
	for _, n := range g.restrictedSamples() {
		denied := slices.IndexFunc(users, func(user source.Identity) bool { return deniedByMode(&n, user) != 0 })
		if denied >= 0 && g.version.Source.Up() && g.allowsMore(ctx, users[denied], &n) {
			g.modesMislead.Store(true)
			g.gate.hooks.Changed()
			g.gate.hooks.Unseal()
			return
		}
	}
}

// restrictedSamples returns nodes that differ in mode, owner or ACL, and that not everyone may read.
func (g *Guard) restrictedSamples() (samples []cache.Node) {
	entries := 0
	_ = g.version.Gen.Walk(func(_ string, _ uint64, e *cache.Entry) error {
		n := &e.Node
		entries++
		restricted := g.restsOnMode(n) && deniedByMode(n, outsiders[0])|deniedByMode(n, outsiders[1]) != 0
		if restricted && !slices.ContainsFunc(samples, func(s cache.Node) bool { return s.SameAccess(&n.Attr) }) {
			samples = append(samples, *n)
		}
		if entries == maxEntriesChecked || len(samples) == maxModesChecked {
			return errStop
		}
		return nil
	})
	return samples
}

// allowsMore reports whether the source gives who a right that the node's mode denies. A file that has changed in
// any way proves nothing: it may have been opened with chmod.
func (g *Guard) allowsMore(ctx context.Context, who source.Identity, n *cache.Node) bool {
	denied := deniedByMode(n, who)
	where, err := g.version.Where(n.Serial)
	if denied == 0 || err != nil {
		return false
	}
	epoch := g.confirmedModes.epoch()
	request := source.Request{Who: who, Op: source.OpOpen, Count: 3}
	answer, err := source.Call(ctx, g.version.Source, request, func() (nodeAnswer, error) {
		rights, attr, err := g.version.Tree().Judge(where.Real)
		if err != nil {
			return nodeAnswer{}, errStop // a server may fail a user it does not know, which is no outage
		}
		return nodeAnswer{rights: fusefs.Rights(rights), attr: attr}, nil
	})
	if err != nil {
		return false
	}
	if answer.rights&denied != 0 && answer.attr.Same(&n.Attr) {
		return true
	}
	g.confirmedModes.put(Verdict{UID: who.UID, Serial: n.Serial}, epoch)
	return false
}
