package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"stagefs/internal/api"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// Resolve returns a reference that means the same data on every node.
func (c *Catalog) Resolve(ctx context.Context, caller Caller, req api.RefRequest) (api.Resolved, error) {
	who, t, err := c.begin(ctx, caller, req)
	if err != nil {
		return api.Resolved{}, err
	}
	result := api.Resolved{Dataset: text.Raw(t.Dataset)}
	warnings := []string{t.warning}
	if t.src.Versioned() {
		var warning string
		if t.Version, warning, err = c.followAlias(ctx, who, t); err != nil {
			return api.Resolved{}, err
		}
		warnings = append(warnings, warning)
	}
	name, warning := c.nameOnAllNodes(t)
	warnings = append(warnings, warning)
	result.Version, result.Ref = text.Raw(t.Version), text.Raw(name)
	if t.kind() != lifecycle.Named || t.fingerprint != "" {
		ch, err := c.listForAllNodes(ctx, who, t)
		if err != nil {
			return api.Resolved{}, err
		}
		defer ch.release()
		if result.Fingerprint, err = ch.gen.fetcher.Fingerprint(); err != nil {
			return api.Resolved{}, err
		}
		result.Version, result.Ref = text.Raw(ch.gen.name.Version), text.Raw(name+"@fp-"+result.Fingerprint)
		warnings = append(warnings, ch.warnings...)
	}
	for _, warning := range warnings {
		if warning != "" {
			result.Warnings = append(result.Warnings, text.Raw(warning))
		}
	}
	return result, nil
}

// nameOnAllNodes returns a target's reference, without a fingerprint. Only a path can lead into a version, or name a dataset that has an @.
func (c *Catalog) nameOnAllNodes(t target) (name, warning string) {
	if g := c.local(t); g != nil && t.rest == g.fetcher.File { // a single file's path stands for its version
		t.rest = ""
	}
	switch {
	case t.src.Kind == source.Root && t.rest != "": // at the source, the longer path is a dataset of its own
		return t.path, fmt.Sprintf("this reference means all of %s; for a part of it, resolve %s",
			text.Printable(t.path), text.Printable(filepath.Join(t.path, t.rest)))
	case t.src.Kind != source.Template:
		return filepath.Join(t.path, t.rest), ""
	case t.rest != "" || strings.Contains(t.Dataset, "@"):
		return filepath.Join(t.src.PathOf(t.Name), t.rest), ""
	case t.src.Versioned():
		return t.Dataset + "@" + t.Version, ""
	}
	return t.Dataset, ""
}

// followAlias returns a target's version, if the user may read it, or the one that it is a link to.
func (c *Catalog) followAlias(ctx context.Context, who source.Identity, t target) (version, warning string, err error) {
	t.fingerprint = ""
	_, err = c.describe(ctx, who, t)
	if err != nil && !errors.Is(err, source.ErrReplaced) {
		return "", "", err
	}
	g := c.current(t.Name)
	hasStandIn := err == nil && g != nil && g.data.Ready()
	limit := min(askLimit, c.cfg().MissTimeout)
	if hasStandIn {
		limit = fallbackAfter(t.src)
	}
	other, failed := retrying(ctx, limit, briefLimit, func(ctx context.Context) (string, error) { return t.src.AliasOf(ctx, who, t.Name) })
	if !hasStandIn || !unavailable(failed) {
		return cmp.Or(other, t.Version), "", failed
	}
	if g.byLink() {
		warning = "the source does not say where the link " + text.Printable(g.origin) + " leads, so nodes may differ on it"
	}
	return t.Version, warning, nil
}

// listForAllNodes returns a generation with the listing that other nodes will find, rather than the one that this node has.
func (c *Catalog) listForAllNodes(ctx context.Context, who source.Identity, t target) (ch *choice, err error) {
	switch {
	case t.fingerprint != "" || t.kind() == lifecycle.Exact:
		return c.inspect(ctx, who, t, lifecycle.AsStaged)
	case t.kind() == lifecycle.Moving:
		return c.inspect(ctx, who, t, lifecycle.FreshIfPossible) // its path switches at the next stage
	}
	// The answer names a generation of unversioned data, so that gets its path, which is a new one.
	err = untilSettled(ctx, func() (err error) {
		if ch, err = c.take(ctx, wish{who: who, purpose: lifecycle.Keep, freshness: lifecycle.Fresh}, t); err != nil {
			return err
		}
		if err = ch.list(ctx, who, true); err != nil {
			ch.release()
		}
		return err
	})
	return ch, err
}
