package catalog

import (
	"context"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/fusefs"
	"stagefs/internal/api"
	"stagefs/internal/fault"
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

func trafficSince(now, before api.Traffic) api.Traffic {
	if now.HitBytes < before.HitBytes || now.MissBytes < before.MissBytes || now.HitMetadata < before.HitMetadata {
		return now // the counters began anew
	}
	return api.Traffic{
		HitBytes: now.HitBytes - before.HitBytes, MissBytes: now.MissBytes - before.MissBytes,
		HitOpens: now.HitOpens - before.HitOpens, MissOpens: now.MissOpens - before.MissOpens,
		HitMetadata: now.HitMetadata - before.HitMetadata, MissMetadata: now.MissMetadata - before.MissMetadata,
		MissWaitSeconds: now.MissWaitSeconds - before.MissWaitSeconds,
	}
}

// status describes a version to who. Messages can name any path in it, so only its stager and operators get them.
func (v *capture) status(who source.Identity) api.Status {
	c, totals, warnings := v.c, v.Gen.Totals(), raw(v.Warnings())
	s := api.Status{
		Dataset: text.Raw(v.Dataset), Version: text.Raw(v.Name.Version), State: api.Absent,
		Path: text.Raw(c.pathOf(v.Name)), Source: text.Raw(v.origin), Served: "main", Origin: "tree",
		Files: totals.Files, Bytes: totals.Bytes, LocalFiles: totals.LocalFiles, LocalBytes: totals.LocalBytes, Listed: v.Listed(),
		LastUsed: time.Unix(0, v.lastUsed.Load()), Traffic: v.tally.traffic(),
	}
	if c.mounts().Sealed(v.Gen.ID()) {
		s.Served = "sealed"
	}
	if v.IsArchive() {
		s.Origin = "archive"
	} else if v.Publication() != "" {
		s.Origin = "publication"
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case v.run != nil && (!v.run.listing || v.run.job):
		s.State = api.Staging
	case v.Gen.Ready():
		s.State = api.Ready
	case v.failure != nil && fault.Of(v.failure) != fault.NoSpace:
		s.State = api.Failed
	case totals.LocalBytes > 0:
		s.State = api.Partial
	}
	if sum := v.Gen.Summary(); sum != nil {
		s.Digest, s.Fingerprint = sum.Digest(), sum.Fingerprint()
	}
	operator := who.UID == source.Self().UID
	if v.failure != nil && s.State != api.Ready {
		s.Error = api.ErrorOf(v.failure)
	}
	if s.Tags, s.Pinned = v.rec.Tags, c.pinnedLocked(v); len(warnings) == 0 {
		warnings = v.rec.Warnings
	}
	if operator || who.UID == v.rec.StagedBy.UID {
		s.Warnings = warnings
	} else if s.Error != nil {
		s.Error.Message = "staging failed for another user"
	}
	s.Unleased = v.unleased[who.UID]
	v.explainPresence(&s, who, operator)
	return s
}

// explainPresence says why a version is here. The caller holds Catalog.mu.
func (v *capture) explainPresence(s *api.Status, who source.Identity, operator bool) {
	why := func(reason string) {
		if reason != "" && !slices.Contains(s.Why, text.Raw(reason)) {
			s.Why = append(s.Why, text.Raw(reason))
		}
	}
	if s.Pinned {
		why("pinned")
	}
	for _, l := range v.c.leasesOn(v.Name) {
		if why("leased"); operator || l.UID == who.UID {
			s.Leases = append(s.Leases, api.Lease{ID: l.ID, UID: l.UID, Job: l.Job, Expires: l.Expires})
		}
	}
	why(v.c.keptLocked(v))
	if reason := string(v.rec.Why); reason != "pinned" && !strings.HasPrefix(reason, "rule:") {
		why(reason)
	} else if len(s.Why) == 0 {
		why("was kept earlier, and may be evicted")
	}
	if len(s.Why) == 0 && s.LocalBytes == 0 && s.Traffic == (api.Traffic{}) {
		why("only looked at")
	} else if len(s.Why) == 0 {
		why("read through the mount")
	}
}

// describe returns a target's status, without starting a generation.
func (c *Catalog) describe(ctx context.Context, who source.Identity, t target) (api.Status, error) {
	v := c.local(t)
	if v == nil {
		return c.describeAbsent(ctx, who, t)
	} else if err := v.admit(ctx, who); err != nil {
		return api.Status{}, err
	}
	return v.status(who), nil
}

func (c *Catalog) describeAbsent(ctx context.Context, who source.Identity, t target) (api.Status, error) {
	s, err := ask(ctx, c, func(ctx context.Context) (api.Status, error) { return c.glance(ctx, who, t) })
	return s, c.explain(ctx, who, t, err)
}

// glance describes a version from its source alone.
func (c *Catalog) glance(ctx context.Context, who source.Identity, t target) (api.Status, error) {
	p, err := t.locate(ctx, who)
	if err != nil {
		return api.Status{}, err
	}
	s := api.Status{Dataset: text.Raw(t.Dataset), Version: text.Raw(t.Version), State: api.Absent, Path: text.Raw(c.pathOf(t.Name)), Source: text.Raw(p.Path)}
	s.Tags, err = source.Call(ctx, t.src, source.Request{Who: who, Op: source.OpOpen, Count: 6}, func() (map[string]string, error) {
		rights, _, err := (&source.Tree{Source: t.src, Ops: new(source.OpCounts)}).Judge(p.Real)
		if err == nil && fusefs.Rights(rights)&fusefs.Read == 0 {
			err = source.Error("read", p.Path, unix.EACCES)
		}
		if err != nil || !p.Attr.IsDir() {
			return nil, err
		}
		f, err := source.OpenFile(p.Real + "/" + tagsFile)
		if err != nil {
			return nil, nil // tags are optional
		}
		defer f.Close()
		data := make([]byte, min(f.Attr.Size, maxTagsSize))
		if err := f.ReadAt(data, 0); err != nil {
			return nil, err
		}
		return parseTags(data), nil
	})
	return s, err
}

// Status describes one version, or all that are local and that the caller may read.
func (c *Catalog) Status(ctx context.Context, caller Caller, req api.RefRequest) (api.StatusList, error) {
	list := api.StatusList{Versions: []api.Status{}}
	if req.Ref != "" {
		who, t, err := c.begin(ctx, caller, req)
		if err != nil {
			return list, err
		}
		s, err := c.describe(ctx, who, t)
		if list.Versions = append(list.Versions, s); t.warning != "" {
			list.Warnings = raw([]string{t.warning})
		}
		return list, err
	}
	who, err := c.actor(ctx, caller, req.Actor)
	if err != nil {
		return list, err
	}
	for _, v := range c.visible(ctx, who, "") {
		list.Versions = append(list.Versions, v.status(who))
	}
	return list, nil
}

// Report is one version's state and counters, for metrics.
type Report struct {
	api.Status
	Tally *Tally
}

// Reports describes every version that has counters. It asks no source.
func (c *Catalog) Reports() (reports []Report) {
	best := map[source.Name]*capture{}
	for _, v := range c.captures(nil) {
		if have := best[v.Name]; have == nil || c.lookup(v.Name) != have {
			best[v.Name] = v
		}
	}
	for _, v := range best {
		reports = append(reports, Report{v.status(source.Self()), v.tally})
	}
	return reports
}

// Leases returns the number of leases.
func (c *Catalog) Leases() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.leases)
}

// Room returns what one more version could take, after evictions.
func (c *Catalog) Room() int64 {
	room := c.store.Usage().Room
	for _, v := range c.victims(nil) {
		room += v.Gen.Charge()
	}
	return room
}
