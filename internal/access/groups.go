package access

import (
	"context"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"stagefs/fusefs"
	"stagefs/internal/source"
)

const (
	// accountLife is how long the name service's answer is used. It adds to the time that a lost group still counts.
	accountLife = time.Second
	maxAccounts = 4096
)

// accounts asks the name service for users' groups. Each question starts a program, and a user who is refused can
// ask without pause, so answers are shared.
type accounts struct {
	lookUp  func(ctx context.Context, uid uint32) ([]int, error)
	running func(source.Identity) bool
	flights singleflight.Group

	mu    sync.Mutex
	byUID map[uint32]account
}

type account struct {
	groups []int // none if the name service does not know the user
	until  time.Time
}

func (b *accounts) groups(ctx context.Context, uid uint32, now time.Time) ([]int, error) {
	b.mu.Lock()
	known := b.byUID[uid]
	b.mu.Unlock()
	if known.until.After(now) {
		return known.groups, nil
	}
	answer, err, _ := b.flights.Do(strconv.FormatUint(uint64(uid), 10), func() (any, error) { return b.lookUp(ctx, uid) })
	if err != nil {
		return nil, err
	}
	groups, _ := answer.([]int)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.byUID == nil || len(b.byUID) >= maxAccounts {
		b.byUID = map[uint32]account{}
	}
	b.byUID[uid] = account{groups: groups, until: now.Add(accountLife)}
	return groups, nil
}

// widen returns a refused process's identity with the groups that its user has and it lacks, if there are any.
// Grants and verdicts are per user, and `docker run --user U:G` starts a process with no other group.
//
// The name service says which groups a user has. Nodes often have no accounts, and get groups from the scheduler:
// there those of the user's grant count for as long as some process of the user, such as the job script, has them.
func (g *Gate) widen(ctx context.Context, who source.Identity) (wider source.Identity, ok bool, err error) {
	a := g.authority
	if a.exempt(who) {
		return who, false, nil
	}
	grant, _ := g.grant(who.UID)
	grantHasMore := !who.InAll(grant.Who.Groups)
	groups, err := a.accounts.groups(ctx, who.UID, a.opt.Now())
	if err != nil && grantHasMore {
		return who, false, err // as in an outage of the source, the last answer stands
	}
	if len(groups) == 0 && grantHasMore && a.accounts.running(grant.Who) {
		groups = grant.Who.Groups
	}
	return who.With(groups), !who.InAll(groups), nil
}

// judgeUser asks about a process and, unless that gets all rights, about its user. It returns whom the answer is about.
func (g *Gate) judgeUser(ctx context.Context, who source.Identity) (source.Identity, fusefs.Rights, error) {
	rights, err := g.judge(ctx, who)
	if err != nil || rights&AllRights == AllRights {
		return who, rights, err
	}
	wider, ok, err := g.widen(ctx, who)
	if !ok {
		return who, rights, err
	}
	more, err := g.judge(ctx, wider)
	return wider, rights | more, err
}

// Identity returns as whom a reader's misses are fetched. A process that has only some of the groups of its user's
// live grant gets the rest, so that it can read what the user's job is still staging. Modes and verdicts apply as ever.
func (g *Guard) Identity(caller fusefs.Caller) source.Identity {
	who := g.gate.identity(caller)
	grant, _ := g.gate.grant(who.UID)
	hasFewer := grant.Who.InAll(who.Groups) && !who.InAll(grant.Who.Groups)
	if hasFewer && grant.Until.After(g.authority.opt.Now()) {
		return who.With(grant.Who.Groups)
	}
	return who
}
