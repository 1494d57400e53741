package access

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

// An image covers its version's gate with a root that has the recorded mode and ACL, and the kernel asks nobody
// about that. So the dataset's gate, which every path to the image passes, asks in its place, and keeps this true:
//
//	While an image may be attached, its root gives each user who has a grant for the dataset
//	the same rights as the version's gate does.
//
// AdmitImage checks the users who have one before the image is attached. Gate.answer checks each later grant and
// renewal, and drops the image before it admits a user for whom that would not hold. A user whose rights to the
// version change loses their grant for the dataset, and so is checked again.

// imageWait is how long a user waits for the source's answer about an image, on their way to what may be another version.
const imageWait = 3 * shortWait

// ImageHooks are a guard's calls about its image. All are required, and none is called with a lock held.
type ImageHooks struct {
	// Above returns the gate of the version's dataset.
	Above func() *Gate
	// Drop returns nil once no image is at the version's path, in any mount namespace. It may wait for the mount.
	Drop func(uid uint32, why string) error
}

// objection is a user whom an image would treat otherwise than the version's gate.
type objection struct {
	who source.Identity
	why string
}

// imageState is what a guard knows of its image. Its zero value has none.
type imageState struct {
	inherit func() // if set, notes an image of an earlier process, the first time that it is called

	mu         sync.Mutex
	attached   bool   // or about to be, or not known to be gone
	ruledOut   string // for good
	objection  *objection
	reviewedAt time.Time
}

func (s *imageState) mayBeAttached() bool {
	if s.inherit != nil {
		s.inherit()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.attached
}

func (s *imageState) why() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ruledOut != "" || s.objection == nil {
		return s.ruledOut
	}
	return s.objection.why
}

func (s *imageState) ruleOut(why string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ruledOut = why
}

func (s *imageState) setAttached() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.attached = true
}

// setDropped does nothing if the objection has ended meanwhile, since another image may have been attached then.
func (s *imageState) setDropped(reason *objection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objection == reason {
		s.attached = false
	}
}

func (s *imageState) object(o *objection, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.objection, s.reviewedAt = o, now
}

// end ends an objection, unless another has taken its place.
func (s *imageState) end(o *objection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objection == o {
		s.objection = nil
	}
}

// dueForReview returns the objection once in each period, and otherwise nil.
func (s *imageState) dueForReview(now time.Time, period time.Duration) *objection {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objection == nil || now.Sub(s.reviewedAt) < period {
		return nil
	}
	s.reviewedAt = now
	return s.objection
}

// InheritImage is for a generation whose image an earlier process may have left attached. It must be called before the
// mount serves. mounted is asked once, before the first user passes the dataset's gate.
func (g *Guard) InheritImage(mounted func() bool) {
	g.image.inherit = sync.OnceFunc(func() {
		if g.authority.opt.Shared && mounted() {
			g.image.setAttached()
		}
	})
}

// WhyNoImage returns why an image would not keep the permissions at the top of a frozen generation, or "".
// It asks the source nothing. The nodes below the top that need verdicts are the caller's concern.
func (g *Guard) WhyNoImage() string {
	v := g.version
	facts := imageFacts{shared: g.authority.opt.Shared, top: v.Root}
	if v.IsArchive() {
		facts.top, facts.archives = manifest.Attr{}, []manifest.Attr{v.Root}
		for _, part := range v.Parts {
			facts.archives = append(facts.archives, part.Attr)
		}
	}
	if why := facts.whyNot(); why != "" {
		return why
	}
	return g.image.why()
}

// AdmitImage returns "" if the image may be attached, and otherwise why not. That holds until ImageHooks.Drop is
// called, which must also call off an admission that is under way. One that is called off leaves no objection.
func (g *Guard) AdmitImage(ctx context.Context) string {
	if why := g.WhyNoImage(); why != "" {
		return why
	}
	switch err := g.findWiderThanTop(ctx); {
	case errors.Is(err, errStop):
		g.image.ruleOut(whyGroupOnly)
		return whyGroupOnly
	case ctx.Err() != nil:
		return whyUnanswered
	case err != nil:
		g.image.object(&objection{why: whyUnread}, g.authority.opt.Now()) // of no user, so the next review ends it
		return whyUnread
	}
	g.image.setAttached()
	var checks sync.WaitGroup
	for _, who := range slices.Concat(g.gate.hooks.Image.Above().reconsider(), g.admittedBeyondMode()) {
		checks.Go(func() {
			if why := g.imageConflict(ctx, who); why != "" && ctx.Err() == nil {
				g.image.object(&objection{who, why}, g.authority.opt.Now())
			}
		})
	}
	checks.Wait()
	if ctx.Err() != nil {
		return cmp.Or(g.image.why(), whyUnanswered)
	}
	return g.image.why()
}

// EndObjection lets the generation have an image again that some user has cost it. The dataset's gate should have been
// revoked first, or AdmitImage finds the same user there.
func (g *Guard) EndObjection() { g.image.object(nil, time.Time{}) }

// admittedBeyondMode returns the users whose grants give more than the top directory's recorded mode. They may come by
// a bind mount, and so never to the dataset's gate.
func (g *Guard) admittedBeyondMode() (users []source.Identity) {
	root, err := g.version.Gen.Node(cache.Root)
	for _, e := range g.gate.entries() {
		if err != nil || e.Rights&^modeRights(&root.Attr, e.Who) != 0 {
			users = append(users, e.Who)
		}
	}
	return users
}

// findWiderThanTop returns errStop if the top directory admits by group, and holds something that does not need the group.
func (g *Guard) findWiderThanTop(ctx context.Context) error {
	root, err := g.version.Gen.Node(cache.Root)
	if err != nil || !admitsByGroup(&root.Attr) {
		return err
	}
	return g.version.Gen.Each(cache.Root, func(e *cache.Entry) error {
		if widerThanTop(&e.Node.Attr, &root.Attr) {
			return errStop
		}
		return ctx.Err()
	})
}

// imageConflict asks the source about who, and returns how the image would treat them otherwise, or "".
func (g *Guard) imageConflict(ctx context.Context, who source.Identity) string {
	if g.authority.exempt(who) {
		return ""
	}
	root, err := g.version.Gen.Node(cache.Root)
	if err != nil {
		return whyUnread
	}
	ctx, cancel := context.WithTimeout(ctx, imageWait)
	defer cancel()
	c := imageCase{top: root.Attr, process: who, user: who}
	c.granted, err = g.gate.rights(ctx, who)
	c.unanswered = err != nil
	if c.granted == AllRights && permits(&root.Attr, who, AllRights) {
		return ""
	}
	c.user, _, _ = g.gate.widen(ctx, who) // if that fails, the process's groups are all that is known
	if c.granted != AllRights && !c.unanswered && !g.version.IsArchive() {
		c.topDiffers = g.topDiffers(ctx, c.user, &root.Attr)
	}
	if why := c.conflict(); why != "" {
		return why
	}
	return g.otherProcessConflict(ctx, c.user, &root.Attr)
}

// otherProcessConflict asks the source about each group by which the top's mode would admit another process of the
// user. The dataset's gate admits all of those, and on a node without accounts nothing else tells of their groups.
func (g *Guard) otherProcessConflict(ctx context.Context, user source.Identity, top *manifest.Attr) string {
	for _, gid := range groupsThatAdd(top, user) {
		if !g.authority.accounts.running(source.Identity{UID: user.UID, Groups: []int{gid}}) {
			continue
		}
		member := user.With([]int{gid})
		granted, err := g.judgeRoot(ctx, member)
		switch {
		case err != nil:
			return whyUnanswered
		case modeRights(top, member)&AllRights&^granted != 0:
			return whyTooOpen
		}
	}
	return ""
}

// topDiffers reports whether the source hides the top directory from who, or shows it with other permissions.
func (g *Guard) topDiffers(ctx context.Context, who source.Identity, recorded *manifest.Attr) bool {
	v := g.version
	request := source.Request{Who: who, Op: source.OpStat, Count: 2}
	present, err := source.Call(ctx, v.Source, request, func() (manifest.Attr, error) {
		if err := v.Tree().Reach(g.path); err != nil {
			return manifest.Attr{}, err
		}
		return v.Tree().Restat(v.Real)
	})
	if err != nil {
		return fault.Of(err) == fault.Permission
	}
	return !present.SameAccess(recorded)
}

// dropImage takes the image away for the sake of a user, and reports whether they may then pass the dataset's gate.
func (g *Guard) dropImage(o *objection) bool {
	g.image.object(o, g.authority.opt.Now())
	if err := g.gate.hooks.Image.Drop(o.who.UID, o.why); err != nil {
		return o.why == whyTooClosed
	}
	g.image.setDropped(o)
	return true
}

// reviewObjection asks about the user of an objection again, as often as about one who has a grant.
func (g *Guard) reviewObjection(now time.Time) {
	o := g.image.dueForReview(now, g.authority.opt.RecheckAfter())
	if o == nil {
		return
	}
	g.authority.opt.Spawn(func(ctx context.Context) {
		if g.version.Source.Up() && g.imageConflict(ctx, o.who) == "" {
			g.image.end(o)
		}
	})
}

// rightsChanged compares a user's new rights with the image's, or has the dataset's gate do so when the user next comes.
func (g *Guard) rightsChanged(uid uint32, before fusefs.Rights) {
	if !g.image.mayBeAttached() {
		return
	}
	for _, who := range g.admittedBeyondMode() {
		if who.UID == uid {
			g.image.object(&objection{who, whyTooClosed}, g.authority.opt.Now())
		}
	}
	// To forget a user for no reason could refuse a reader who is in the dataset's gate just now.
	if g.imageAndGateAdmit(uid) {
		return
	}
	above := g.gate.hooks.Image.Above()
	// A first grant is mostly the answer to that gate's own question, which need not be asked again.
	if _, passes := above.grant(uid); passes || before != 0 {
		above.forget(uid)
	}
}

// imageAndGateAdmit reports whether a user's grant and the top directory's recorded mode both give all rights.
func (g *Guard) imageAndGateAdmit(uid uint32) bool {
	grant, _ := g.gate.grant(uid)
	root, err := g.version.Gen.Node(cache.Root)
	return err == nil && grant.Rights == AllRights && permits(&root.Attr, grant.Who, AllRights)
}
