package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

// Verify checks a version's local data against its checksums, and perhaps against its source.
func (c *Catalog) Verify(ctx context.Context, caller Caller, req api.VerifyRequest) (api.Verified, error) {
	who, t, err := c.begin(ctx, caller, req.RefRequest)
	if err != nil {
		return api.Verified{}, err
	}
	g, relinked, err := c.find(ctx, who, c.asMounted(t))
	if err != nil {
		return api.Verified{}, err
	}
	if g == nil {
		_, err := c.describeAbsent(ctx, who, t)
		return api.Verified{}, cmp.Or(err, nothingToVerify(t.Name))
	}
	defer g.release()
	if err := g.guard.RequireAll(ctx, who, false); err != nil {
		return api.Verified{}, err
	}
	rec := g.record()
	hasSplit := slices.ContainsFunc(rec.Splits, func(s splitRecord) bool { return s.Complete && s.Files > 0 }) // its files may all be empty
	if g.onlyListed() && !rec.ordered() && !hasSplit && !g.data.Damaged() {
		return api.Verified{}, nothingToVerify(g.name)
	}
	if req.Source || req.Repair {
		var cancel context.CancelFunc
		ctx, cancel = g.whileAnswering(ctx, c.cfg().MissTimeout)
		defer cancel()
	}
	report, err := g.fetcher.Verify(ctx, stager.Checks{Who: who, Priority: source.Job, Source: req.Source, Repair: req.Repair})
	if req.Source && relinked != "" {
		report.Bad++
		report.Problems = append([]stager.Problem{{Path: ".", What: relinked}}, report.Problems...)
	}
	g.leaveDamageToUser()
	if req.Repair {
		g.view.NoteUnrepaired()
	}
	if failed := errors.Join(g.view.ForgetDamage(ctx), g.view.CheckImage(ctx)); failed != nil && err == nil {
		err = fmt.Errorf("the kernel may still have damaged data of %s: %w; run verify again", g, failed)
	}
	result := api.Verified{
		Dataset: text.Raw(g.name.Dataset), Version: text.Raw(g.name.Version), Problems: []api.Problem{},
		Files: report.Files, Bytes: report.Bytes, Bad: report.Bad, Repaired: report.Repaired,
	}
	for _, p := range report.Problems {
		result.Problems = append(result.Problems, api.Problem{Path: text.Raw(p.Path), Problem: text.Raw(p.What), Repaired: p.Repaired})
	}
	return result, cause(ctx, err)
}

func nothingToVerify(name source.Name) error {
	return fault.NotFound.Errorf("nothing of %s is on this node; stage it first", refOf(name))
}

// leaveDamageToUser lets whoever only asked to check see the damage, and repair it, before a sweep does.
func (g *generation) leaveDamageToUser() {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	g.retry.notBefore = time.Time{}
	if g.data.Damaged() {
		g.retry.notBefore = g.c.now().Add(time.Minute)
	}
}
