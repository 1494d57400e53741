package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/publish"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// Publish stages a version as its source has it now, and writes it where other nodes find it.
func (c *Catalog) Publish(ctx context.Context, caller Caller, req api.PublishRequest, progress func([]api.Status)) (result api.Published, err error) {
	who, t, err := c.begin(ctx, caller, req.RefRequest)
	if err != nil {
		return result, err
	}
	configured := t.src.Settings().Published
	to := filepath.Clean(cmp.Or(string(req.To), configured))
	if !filepath.IsAbs(to) {
		return result, fault.Usage.Errorf("the source of %s names no published directory; set `published` in its config, or give --to", refOf(t.Name))
	}
	q, it := &request{c: c, who: who}, &item{target: t}
	q.Refresh = t.Version == ""
	defer it.release()
	if err := q.prepare(ctx, it); err != nil {
		return result, err
	}
	v, dir := it.v, publish.Dir(to, t.Name, t.src.Versioned())
	if v.IsArchive() {
		return result, fault.Usage.Errorf("%s is an archive, which nodes read in sequence already; it needs no publishing", text.Printable(v.origin))
	}
	if err = v.outside(ctx, who, dir); err == nil {
		err = v.stageAsNow(ctx, who, progress)
	}
	if err == nil {
		err = v.requireAll(ctx, who, true)
	}
	if err != nil {
		return result, err
	}
	type outcome struct {
		publish.Result
		err error
	}
	done := make(chan outcome, 1)
	go func() { // left behind if the NAS hangs
		r, err := publish.Write(ctx, who, v.Gen, v.Tree(), v.origin, dir, req.Data)
		done <- outcome{r, err}
	}()
	var o outcome
	select {
	case o = <-done:
	case <-ctx.Done():
		return result, ctx.Err()
	}
	sum := v.Gen.Summary()
	result = api.Published{
		Dataset: text.Raw(v.Dataset), Version: text.Raw(v.Name.Version), Path: text.Raw(dir), Digest: sum.Digest(),
		Files: sum.Files, Bytes: sum.Bytes, Packs: o.Packs, Mode: fmt.Sprintf("%04o", uint32(o.Mode)),
	}
	if o.Distrust != nil {
		q.warn("nodes will ignore this publication: %v", o.Distrust)
	} else if to != configured {
		q.warn("nodes find it once their source has published = %q", to)
	}
	result.Warnings = q.warnings
	return result, o.err
}

// outside returns nil if dir, which need not exist, lies neither in the version nor in the daemon's own directories.
func (v *capture) outside(ctx context.Context, who source.Identity, dir string) error {
	forbidden := append([]string{v.origin, v.Real}, v.c.opt.Sources.Avoid...)
	for at, rest := dir, ""; ; at, rest = filepath.Dir(at), filepath.Join(filepath.Base(at), rest) {
		resolved, err := ask(ctx, v.c, func(ctx context.Context) (string, error) { return v.Source.Canonical(ctx, who, at) })
		if fault.Of(err) == fault.NotFound && !errors.Is(err, source.ErrOwnDirectory) {
			continue
		}
		if errors.Is(err, source.ErrOwnDirectory) || err == nil && slices.ContainsFunc(forbidden, func(other string) bool {
			_, inside := source.Below(other, filepath.Join(resolved, rest))
			_, around := source.Below(filepath.Join(resolved, rest), other)
			return inside || around
		}) {
			return fault.Usage.Errorf("%s lies in the version itself, or in the daemon's mount or cache; publish somewhere else", text.Printable(dir))
		}
		return err
	}
}

// stageAsNow makes the version ready, and makes sure that its source has not changed since.
func (v *capture) stageAsNow(ctx context.Context, who source.Identity, progress func([]api.Status)) error {
	trusted := v.Gen.Summary() != nil && v.Source.Versioned()
	o := order{who: who, why: fmt.Sprintf("published by user %d", who.UID), job: true, walk: true}
	o.within = func() error {
		progress([]api.Status{v.status(who)})
		return nil
	}
	if err := v.fill(ctx, o); err != nil || !trusted {
		return err
	}
	ctx, cancel := v.whileAnswering(ctx, v.c.cfg().MissTimeout)
	defer cancel()
	changed, err := v.Changed(ctx, who, source.Job)
	if changed {
		return fault.Differs.Errorf("%s has changed since it was staged; run `stagefs stage --refresh %s` first", text.Printable(v.origin), v)
	}
	return cause(ctx, err)
}

func (v *capture) staleNote() string {
	if !v.Source.Versioned() {
		return noteName("stale-", v.Dataset)
	}
	return noteName("stale-", v.Dataset, v.Name.Version)
}

// IsStale implements stager.Staleness.
func (v *capture) IsStale(stamp string) bool {
	noted, _ := v.c.store.Note(v.staleNote())
	return string(noted) == stamp
}

// SetStale implements stager.Staleness.
func (v *capture) SetStale(stamp string) {
	v.c.saving.Lock()
	defer v.c.saving.Unlock()
	if v.IsStale(stamp) {
		return
	}
	v.c.log.Warn("a publication is stale, and other nodes may not notice; publish the version again", "version", v.String())
	if err := v.c.store.SaveNote(v.staleNote(), []byte(stamp)); err != nil {
		v.c.log.Warn("cannot record that a publication is stale", "error", err)
	}
}
