package catalog

import (
	"context"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/fusefs"
	"stagefs/internal/api"
	"stagefs/internal/lease"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

func (t *Tally) traffic() api.Traffic {
	const hit, miss = fusefs.Hit, fusefs.Miss
	return api.Traffic{
		HitBytes: t.Bytes[hit].Load(), MissBytes: t.Bytes[miss].Load(), HitOpens: t.Opens[hit].Load(), MissOpens: t.Opens[miss].Load(),
		HitMetadata: t.Metadata[hit].Load(), MissMetadata: t.Metadata[miss].Load(), MissWaitSeconds: time.Duration(t.WaitNanos.Load()).Seconds(),
	}
}

// reads grows whenever a reader takes content, and not by a listing or a stat.
func (t *Tally) reads() int64 {
	now := t.traffic()
	return now.HitBytes + now.MissBytes + now.HitOpens + now.MissOpens
}

// detail says whether a status lists leases. Progress does not, or each of a thousand jobs would list all of theirs.
type detail bool

const (
	withLeases    detail = true
	withoutLeases detail = false
)

// status describes a generation to who. Messages can name any path in it, so only its stager and operators get them.
func (g *generation) status(who source.Identity, detail detail) api.Status {
	c, totals, warnings := g.c, g.data.Totals(), raw(g.fetcher.Warnings())
	s := api.Status{
		Dataset: text.Raw(g.name.Dataset), Version: text.Raw(g.name.Version), Path: text.Raw(filepath.Join(c.layout.pathOf(g.name), g.fetcher.File)),
		Source: text.Raw(g.origin), Served: string(g.view.Mode()), Origin: g.originKind(), Publication: g.publicationStatus(),
		Files: totals.Files, Bytes: totals.Bytes, LocalFiles: totals.LocalFiles, LocalBytes: totals.LocalBytes, Listed: g.fetcher.Listed(),
		LastUsed: g.LastUsed(), Traffic: g.tally.traffic(), PeerBytes: g.tally.PeerBytes.Load(),
		ByPath: g.source.Kind != source.Template, CacheBytes: g.data.Charge(), WhyNoImage: text.Raw(g.view.WhyNoImage()),
	}
	if sum := g.data.Summary(); sum != nil {
		s.Digest, s.Fingerprint = sum.Digest(), sum.Fingerprint()
	}
	if detail == withLeases {
		g.recheckSplits()
	}
	limit := slowingLimit(g.fetcher.Source)
	c.mu.Lock()
	defer c.mu.Unlock()
	s.State, s.Tags, s.Pinned, s.Unleased = g.stateLocked(totals.LocalBytes), g.rec.Tags, c.table.Pinned(g.id), g.unleased[who.UID]
	s.Owner, s.StagedBy = g.rec.users()
	s.Listed = s.Listed || s.State == api.Spread // also after a restart
	if s.State == api.Staging {
		s.LimitedBy = limit
	}
	if len(warnings) == 0 {
		warnings = g.rec.Warnings
	}
	if isOperator(who) || who.UID == g.rec.StagedBy.UID {
		s.Warnings = warnings
	}
	if g.guard.ModesMislead() {
		s.Warnings = append(slices.Clip(s.Warnings), misleadingModesWarning)
	}
	// That a version was not the one expected concerns only the user who expected it.
	mismatch := is[*MismatchError](g.failure.err)
	if mismatch && who.UID == g.failure.uid || !mismatch && g.failure.err != nil && s.State != api.Ready {
		s.Error = api.ErrorOf(Classify(g.failure.err))
		if !isOperator(who) && who.UID != g.failure.uid {
			s.Error.Message = "staging failed for another user"
		}
	}
	if detail == withLeases {
		s.Leases, s.Splits = g.leasesLocked(who), g.splitsLocked(who)
	}
	s.Why = g.whyLocked(s.LocalBytes == 0 && s.Traffic == api.Traffic{})
	return s
}

func slowingLimit(src *source.Source) *api.Limit {
	brake, slowing := src.Slowing()
	if !slowing {
		return nil
	}
	limit := &api.Limit{Name: string(brake.Name), PerSecond: brake.PerSecond}
	if brake.OfSource {
		limit.Source = text.Raw(src.Settings().Name)
	}
	return limit
}

func (g *generation) originKind() string {
	switch {
	case g.fetcher.IsArchive():
		return "archive"
	case g.fetcher.Publication() != "":
		return "publication"
	}
	return "tree"
}

func (g *generation) stateLocked(localBytes int64) api.State {
	running := g.run != nil && (!g.run.listOnly || g.run.urgent.Load())
	// Between two runs a task is getting room, even if another that shared the last of them has been refused.
	gettingRoom := !g.data.Ready() && slices.ContainsFunc(g.tasks, func(t *task) bool { return !t.looking })
	switch {
	case running || gettingRoom:
		return api.Staging
	case g.data.Ready():
		return api.Ready
	case g.holdsShareLocked():
		return api.Spread
	case g.failure.err != nil && !is[*RoomError](g.failure.err) && !is[*MismatchError](g.failure.err):
		return api.Failed
	case localBytes > 0:
		return api.Partial
	}
	return api.Absent
}

// leasesLocked returns the leases on g that who may see.
func (g *generation) leasesLocked(who source.Identity) (leases []api.Lease) {
	for _, key := range g.c.table.Leases(g.id) {
		if l := g.c.leases.Get(key); isOperator(who) || l.UID == who.UID {
			leases = append(leases, api.Lease{ID: l.ID, UID: l.UID, Job: l.Job, Expires: l.Expires})
		}
	}
	return leases
}

// whyLocked says why a generation is here.
func (g *generation) whyLocked(untouched bool) []text.Raw {
	table, ordered := g.c.table, string(g.rec.Why)
	var why []string
	if table.Pinned(g.id) {
		why = append(why, "pinned")
	}
	if table.IsLeased(g.id) {
		why = append(why, "leased")
	}
	if rule := table.Rule(g.id); rule != "" {
		why = append(why, rule)
	}
	// A pin or a rule that had it staged counts only for as long as it is in force.
	orderedToKeep := ordered == "pinned" || strings.HasPrefix(ordered, "rule:")
	switch {
	case ordered != "" && !orderedToKeep:
		why = append(why, ordered)
	case len(why) > 0:
	case orderedToKeep:
		why = append(why, "was kept earlier, and may be evicted")
	case untouched:
		why = append(why, "only looked at")
	default:
		why = append(why, whyRead)
	}
	return raw(why)
}

// describe returns a target's status. Unless it has a fingerprint to check, that starts no generation.
func (c *Catalog) describe(ctx context.Context, who source.Identity, t target) (api.Status, error) {
	g, relinked, err := c.find(ctx, who, t)
	if err != nil {
		return api.Status{}, err
	}
	if g == nil {
		return c.describeAbsent(ctx, who, t)
	}
	g.release()
	s := g.status(who, withLeases)
	if t.rest != "" && g.fetcher.File == "" {
		s.Split = g.describeSplit(who, lease.Scope{Under: []text.Raw{text.Raw(t.rest)}}, nil)
	}
	if relinked != "" {
		s.Warnings = append(slices.Clip(s.Warnings), text.Raw(relinked))
	}
	if g.record().Outdated {
		s.Warnings = append(slices.Clip(s.Warnings), text.Raw(g.outdatedWarning()))
	}
	return s, nil
}

func (c *Catalog) describeAbsent(ctx context.Context, who source.Identity, t target) (api.Status, error) {
	s, err := ask(ctx, c, func(ctx context.Context) (api.Status, error) { return c.describeAtSource(ctx, who, t) })
	return s, c.suggest(ctx, who, t, err)
}

// checkReadable blocks on the NAS, as the thread's user.
func checkReadable(p source.Place) error {
	tree := &source.Tree{Source: p.Source, Ops: new(source.OpCounts)}
	for _, file := range append([]source.Part{{Path: p.Path, Real: p.Real}}, p.Parts...) {
		rights, _, err := tree.Judge(file.Real)
		if err != nil {
			return err
		}
		if fusefs.Rights(rights)&fusefs.Read == 0 {
			return source.Error("read", file.Path, unix.EACCES)
		}
	}
	return nil
}

// describeAtSource describes a version from its source alone.
func (c *Catalog) describeAtSource(ctx context.Context, who source.Identity, t target) (api.Status, error) {
	p, err := t.locate(ctx, who)
	if err != nil {
		return api.Status{}, err
	}
	s := api.Status{
		Dataset: text.Raw(t.Dataset), Version: text.Raw(t.Version), State: api.Absent,
		Path: text.Raw(filepath.Join(c.layout.pathOf(t.Name), p.File)), Source: text.Raw(p.Path), ByPath: t.src.Kind != source.Template,
	}
	if t.rest != "" && p.File == "" {
		s.Split = &api.Split{State: api.SplitIncomplete, Paths: []text.Raw{text.Raw(t.rest)}}
	}
	s.Tags, err = source.Call(ctx, t.src, source.Request{Who: who, Op: source.OpOpen, Count: 6}, func() (map[string]string, error) {
		err := checkReadable(p)
		if err != nil || !p.Attr.IsDir() || p.File != "" {
			return nil, err
		}
		return tagsAtSource(p.Source, p.Real)
	})
	return s, err
}

// Status describes one version, or all that are local and that the caller may read.
func (c *Catalog) Status(ctx context.Context, caller Caller, req api.RefRequest) (api.StatusList, error) {
	if req.Ref == "" {
		return c.statusOfAll(ctx, caller, req.Actor)
	}
	list := api.StatusList{Versions: []api.Status{}}
	who, err := c.actor(ctx, caller, req.Actor)
	if err != nil {
		return list, err
	}
	t, err := c.resolve(ctx, who, req.Ref) // a split that matched nothing has a status too
	if err != nil {
		return list, err
	}
	s, err := c.describe(ctx, who, c.asMounted(t))
	list.Versions = append(list.Versions, s)
	c.nameUsersOf(ctx, &list)
	if t.warning != "" {
		list.Warnings = raw([]string{t.warning})
	}
	return list, err
}

func (c *Catalog) statusOfAll(ctx context.Context, caller Caller, actor api.Actor) (api.StatusList, error) {
	list := api.StatusList{Versions: []api.Status{}}
	who, err := c.actor(ctx, caller, actor)
	if err != nil {
		return list, err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*briefLimit) // status must answer during an outage
	defer cancel()
	var offers []target
	if slices.ContainsFunc(c.versionsOf(""), func(g *generation) bool { return !g.guard.KnownTo(who) }) {
		brief, cancel := context.WithTimeout(ctx, briefLimit)
		defer cancel()
		offers, _ = c.offers(brief, who, "")
	}
	local, err := c.visible(ctx, who, "", offers)
	if err != nil {
		list.Warnings = raw([]string{"some versions are left out: " + err.Error()})
	}
	for _, g := range local {
		list.Versions = append(list.Versions, g.status(who, withLeases))
	}
	list.Users = c.userTotals(who, local)
	c.nameUsersOf(ctx, &list)
	return list, nil
}

// Report is one version's state and counters, for metrics.
type Report struct {
	api.Status
	Tally *Tally
}

// Reports describes every version that has counters, by the generation that its path means or else by its newest. It asks no source.
func (c *Catalog) Reports() (reports []Report) {
	best := map[source.Name]*generation{}
	for _, g := range c.generations() {
		if have := best[g.name]; have == nil || !have.Current() {
			best[g.name] = g
		}
	}
	for _, g := range best {
		reports = append(reports, Report{g.status(source.Self(), withLeases), g.tally})
	}
	return reports
}
