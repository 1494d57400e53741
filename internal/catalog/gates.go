package catalog

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"stagefs/fusefs"
	"stagefs/internal/access"
	"stagefs/internal/api"
	"stagefs/internal/delay"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// datasetGate is the gate above a dataset's versions, or above all datasets.
// It hides only which names exist, since each version has a gate of its own. For an image it asks that gate.
type datasetGate struct {
	*access.Gate
	lastAsked time.Time
}

// Gate implements fusefs.Namespace.
func (l *datasetLayout) Gate(dataset string) fusefs.Gate { return l.gateOf(dataset) }

func (l *datasetLayout) gateOf(dataset string) *access.Gate {
	l.mu.Lock()
	defer l.mu.Unlock()
	gate := l.gates[dataset]
	if gate == nil {
		gate = &datasetGate{Gate: l.c.authority.Gate(access.GateOptions{
			Judge: func(ctx context.Context, who source.Identity) (fusefs.Rights, error) {
				return l.judge(ctx, who, dataset)
			},
			Expire: func() { l.c.presenter.ExpireDataset(dataset) },
			Below:  func() []*access.Guard { return l.c.guardsOf(dataset) },
		})}
		l.gates[dataset] = gate
	}
	gate.lastAsked = l.c.opt.Now()
	return gate.Gate
}

func (l *datasetLayout) judge(ctx context.Context, who source.Identity, dataset string) (fusefs.Rights, error) {
	// A grant for a version below will do, also one that has run out: its own gate asks again.
	if slices.ContainsFunc(l.c.versionsOf(dataset), func(g *generation) bool { return g.guard.HasGrant(who.UID) }) {
		return access.AllRights, nil
	}
	err := l.enter(ctx, who, dataset)
	if class := fault.Of(err); class == fault.Permission || class == fault.NotFound {
		return 0, nil
	}
	return access.AllRights, err
}

// enter returns nil if who may look for a dataset's versions, or with "" for the datasets of some source.
func (l *datasetLayout) enter(ctx context.Context, who source.Identity, dataset string) error {
	if dataset == "" {
		return searchAny(ctx, who, l.c.opt.Sources.All())
	}
	src, path, err := l.c.sourceOf(ctx, who, dataset)
	switch {
	case err != nil:
		return err
	case src.Kind == source.Template:
		return src.Enter(ctx, who, dataset)
	}
	_, err = src.LocatePath(ctx, who, path)
	return err
}

// searchAny returns nil if who can search one of the sources, or there is none.
func searchAny(ctx context.Context, who source.Identity, sources []*source.Source) (err error) {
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

func (l *datasetLayout) allGates() []*datasetGate {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Values(l.gates))
}

// gateLoop has grants run out, and forgets the gates of datasets that were only looked at.
func (l *datasetLayout) gateLoop(ctx context.Context) {
	for delay.Sleep(ctx, sweepInterval) {
		now := l.c.now()
		for _, gate := range l.allGates() {
			gate.Sweep(now)
		}
		l.mu.Lock()
		maps.DeleteFunc(l.gates, func(dataset string, gate *datasetGate) bool {
			return dataset != "" && now.Sub(gate.lastAsked) > time.Minute && gate.Idle()
		})
		l.mu.Unlock()
	}
}

func (l *datasetLayout) revokeGrants() {
	for _, gate := range l.allGates() {
		gate.Revoke()
	}
}

// Recheck applies the source's present permissions at once, to one version or to all.
func (c *Catalog) Recheck(ctx context.Context, caller Caller, req api.RefRequest) (result api.Rechecked, err error) {
	if err := caller.Operator("recheck permissions"); err != nil {
		return result, err
	}
	versions, err := c.toRecheck(ctx, caller.Identity, req.Ref)
	if err != nil {
		return result, err
	}
	for _, g := range versions {
		g.guard.Revoke()
		g.fetcher.ForgetPermits()
		if g.durable.Load() || !g.onlyListed() {
			err = errors.Join(err, g.save())
		}
	}
	c.layout.revokeGrants()
	result.Versions, result.PerUser = len(versions), []text.Raw{}
	for _, g := range versions {
		changed, failed := g.guard.AccessChanged(ctx, g.record().StagedBy)
		if changed {
			g.guard.SetPerUser()
			failed = g.save()
		}
		err = errors.Join(err, failed)
		if g.guard.JudgesAll() {
			// Also if nothing differs now: the kernel may have the verdicts that were just revoked.
			if failed := g.view.ApplyVerdicts(ctx); failed != nil {
				err = errors.Join(err, fmt.Errorf("the earlier permissions of %s may still apply, on the host or in containers: %w; run recheck again", g, failed))
			}
		}
		err = errors.Join(err, g.recheckImage())
		g.guard.EndObjection()
		if g.guard.PerUser() {
			result.PerUser = append(result.PerUser, text.Raw(g.name.Dataset+"@"+g.name.Version))
		}
	}
	return result, err
}

// toRecheck returns the generations of a reference in every state, since a retired one may still be open.
func (c *Catalog) toRecheck(ctx context.Context, who source.Identity, ref text.Raw) ([]*generation, error) {
	if ref == "" {
		return c.generations(), nil
	}
	t, err := c.resolveChecked(ctx, who, ref)
	if err != nil {
		return nil, err
	}
	t = c.asMounted(t)
	if t.fingerprint != "" {
		g, _, err := c.find(ctx, who, t)
		if g == nil {
			return nil, err
		}
		t.Name = g.name
		g.release()
	}
	versions := slices.DeleteFunc(c.generationsOf(t.Dataset), t.passesOver)
	if len(versions) > 0 {
		return versions, nil
	}
	// Any other answer will do: the NAS may be closed to root.
	if _, err := c.describeAbsent(ctx, who, t); fault.Of(err) == fault.NotFound {
		return nil, err
	}
	return nil, nil
}
