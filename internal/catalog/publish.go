package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/publish"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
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
	w := wish{who: who, purpose: lifecycle.Stage}
	if t.kind() == lifecycle.Present && t.fingerprint == "" {
		w.freshness = lifecycle.Fresh
	}
	ch, err := c.take(ctx, w, t)
	if err != nil {
		return result, err
	}
	defer ch.release()
	g, dir := ch.gen, publish.Dir(to, t.Name, t.src.Versioned())
	if err := g.checkPublishable(ctx, ch, who, dir); err != nil {
		return result, err
	}
	if err := g.stageAsNow(ctx, who, dir, w.freshness == lifecycle.Fresh, progress); err != nil {
		return result, err
	}
	if err := cmp.Or(g.checkContent(t.fingerprint, ""), g.guard.RequireAll(ctx, who, true)); err != nil {
		return result, err
	}
	written, err := g.writePublication(ctx, who, dir, req.Data)
	sum := g.data.Summary()
	result = api.Published{
		Dataset: text.Raw(g.name.Dataset), Version: text.Raw(g.name.Version), Path: text.Raw(dir), Digest: sum.Digest(),
		Files: sum.Files, Bytes: sum.Bytes, Packs: written.Packs, Mode: fmt.Sprintf("%04o", uint32(written.Mode)),
	}
	if written.Distrust != nil {
		ch.warnings = append(ch.warnings, fmt.Sprintf("nodes will ignore this publication: %v", written.Distrust))
	} else if to != configured {
		ch.warnings = append(ch.warnings, fmt.Sprintf("nodes find it once their source has published = %q", to))
	}
	if written.Writable != "" {
		ch.warnings = append(ch.warnings, fmt.Sprintf("the source can still be written (%s, for one), and nodes that check a sample can miss a later change "+
			"of content or permissions; publish a snapshot, take write permission away (chmod -R a-w) and publish again, "+
			`or set published_check = "full" for the source on every node`, text.Printable(written.Writable)))
	}
	result.Warnings = raw(ch.warnings)
	return result, err
}

func (g *generation) checkPublishable(ctx context.Context, ch *choice, who source.Identity, dir string) error {
	switch {
	case g.fetcher.IsArchive():
		return fault.Usage.Errorf("%s is an archive, which nodes read in sequence already; it needs no publishing", text.Printable(g.origin))
	case ch.keptForLease != nil:
		return ch.keptForLease
	}
	return g.checkOutside(ctx, who, dir)
}

func (g *generation) writePublication(ctx context.Context, who source.Identity, dir string, withData bool) (publish.Result, error) {
	return g.c.publishing.do(ctx, who.UID, func() (publish.Result, error) {
		return publish.Write(ctx, who, g.data, g.fetcher.Tree(), g.origin, dir, withData)
	})
}

func (g *generation) checkPlace(ctx context.Context, who source.Identity, dir string) error {
	_, err := g.c.publishing.do(ctx, who.UID, func() (publish.Result, error) {
		return publish.Result{}, publish.CheckPlace(who, g.source, dir)
	})
	return err
}

// checkOutside returns nil if dir, which need not exist, lies neither in the version nor in the daemon's own directories.
func (g *generation) checkOutside(ctx context.Context, who source.Identity, dir string) error {
	resolved, err := g.canonical(ctx, who, dir)
	overlaps := func(other string) bool {
		_, inside := source.Below(other, resolved)
		_, around := source.Below(resolved, other)
		return inside || around
	}
	forbidden := append([]string{g.origin, filepath.Join(g.fetcher.Real, g.fetcher.File)}, g.c.opt.Sources.Avoid...)
	if errors.Is(err, source.ErrOwnDirectory) || err == nil && slices.ContainsFunc(forbidden, overlaps) {
		return fault.Usage.Errorf("%s lies in the version itself, or in the daemon's mount or cache; publish somewhere else", text.Printable(dir))
	}
	return err
}

// canonical resolves the links in as much of a path as exists.
func (g *generation) canonical(ctx context.Context, who source.Identity, path string) (string, error) {
	resolved, err := ask(ctx, g.c, func(ctx context.Context) (string, error) { return g.source.Canonical(ctx, who, path) })
	if fault.Of(err) != fault.NotFound || errors.Is(err, source.ErrOwnDirectory) {
		return resolved, err
	}
	resolved, err = g.canonical(ctx, who, filepath.Dir(path))
	return filepath.Join(resolved, filepath.Base(path)), err
}

// stageAsNow makes the version ready, and makes sure that its source has not changed since. It evicts only
// if dir can take a publication, and no lease keeps a change out.
func (g *generation) stageAsNow(ctx context.Context, who source.Identity, dir string, justCompared bool, progress func([]api.Status)) error {
	checkPlace := sync.OnceValue(func() error { return g.checkPlace(ctx, who, dir) })
	checkWithheld := sync.OnceValue(func() error { return g.checkUnchanged(ctx, who) })
	stagedEarlier := g.frozen() && !justCompared
	err := g.c.fill(ctx, nil, &task{
		g:     g,
		order: order{who: who, why: fmt.Sprintf("published by user %d", who.UID), job: true, walk: true},
		watch: func() error {
			progress([]api.Status{g.status(who, withoutLeases)})
			return nil
		},
		beforeEvicting: func() error {
			if err := cmp.Or(g.guard.RequireAll(ctx, who, true), checkPlace()); err != nil || !g.data.Withheld() {
				return err
			}
			return checkWithheld()
		},
	})
	if err != nil || !stagedEarlier && !g.data.Withheld() {
		return err
	}
	return g.checkUnchanged(ctx, who)
}

// checkUnchanged returns a MismatchError if the source differs from a generation that is listed.
func (g *generation) checkUnchanged(ctx context.Context, who source.Identity) error {
	ctx, cancel := g.whileAnswering(ctx, g.c.cfg().MissTimeout)
	defer cancel()
	changed, err := g.fetcher.Changed(ctx, who, source.Job)
	if changed {
		return &MismatchError{fmt.Sprintf("%s has changed since it was staged; run `stagefs stage --refresh %s` first", text.Printable(g.origin), g)}
	}
	return cause(ctx, err)
}

// publicationStatus describes the publication that the generation came from, or is nil.
func (g *generation) publicationStatus() *api.PublicationUse {
	use := g.fetcher.PublicationUse()
	if use.Stamp == "" {
		return nil
	}
	status := &api.PublicationUse{Date: publish.Date(use.Stamp), Check: api.SampleCheck, DifferingFiles: use.DifferingFiles}
	if use.FullyChecked {
		status.Check = api.FullCheck
	}
	return status
}

func (rec *record) publicationUse() stager.PublicationUse {
	return stager.PublicationUse{Stamp: rec.Publication, FullyChecked: rec.PublicationChecked, DifferingFiles: rec.PublicationDiffers}
}

func (rec *record) setPublicationUse(use stager.PublicationUse) {
	rec.Publication, rec.PublicationChecked, rec.PublicationDiffers = use.Stamp, use.FullyChecked, use.DifferingFiles
}

// staleness implements stager.Staleness with a note for each version.
type staleness struct{ g *generation }

func (s staleness) note() string {
	if !s.g.source.Versioned() {
		return noteName("stale-", s.g.name.Dataset)
	}
	return noteName("stale-", s.g.name.Dataset, s.g.name.Version)
}

func (s staleness) IsStale(stamp string) bool {
	noted, _ := s.g.c.store.Note(s.note())
	return string(noted) == stamp
}

func (s staleness) SetStale(stamp string) {
	c := s.g.c
	c.noting.Lock()
	defer c.noting.Unlock()
	if s.IsStale(stamp) {
		return
	}
	c.log.Warn("a publication is stale, and other nodes may not notice; publish the version again", "version", s.g.String())
	if err := c.store.SaveNote(s.note(), []byte(stamp)); err != nil {
		c.log.Warn("cannot record that a publication is stale", "error", err)
	}
}
