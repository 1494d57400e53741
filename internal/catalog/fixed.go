package catalog

import (
	"cmp"
	"context"
	"errors"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// Resolve returns a reference that means the same data on every node.
func (c *Catalog) Resolve(ctx context.Context, caller Caller, req api.RefRequest) (api.Resolved, error) {
	who, t, err := c.begin(ctx, caller, req)
	if err != nil {
		return api.Resolved{}, err
	}
	q, it := &request{c: c, who: who, resolving: true}, &item{target: t}
	if t.warning != "" {
		q.warn("%s", t.warning)
	}
	name := t.Dataset
	if t.src.Versioned() {
		if it.Version, err = q.fixedVersion(ctx, t); err != nil {
			return api.Resolved{}, err
		}
		name += "@" + it.Version
	} else if t.src.Kind != source.Template {
		name = t.path
	}
	result := api.Resolved{Dataset: text.Raw(t.Dataset), Version: text.Raw(it.Version), Ref: text.Raw(name)}
	if !t.src.Versioned() || it.Version == source.Latest {
		defer it.release()
		if result.Fingerprint, err = q.fingerprint(ctx, it); err != nil {
			return api.Resolved{}, err
		}
		result.Version, result.Ref = text.Raw(it.v.Name.Version), text.Raw(name+"@fp-"+result.Fingerprint)
	}
	result.Warnings = q.warnings
	return result, nil
}

// fixedVersion returns a target's version, if the user may read it, or the one that it is a link to.
func (q *request) fixedVersion(ctx context.Context, t target) (string, error) {
	_, err := q.c.describe(ctx, q.who, t)
	v := q.c.lookup(t.Name)
	if v != nil && !v.Source.ByLink(v.origin, v.Real) || err != nil && !errors.Is(err, source.ErrReplaced) {
		return t.Version, err
	}
	standIn := err == nil && v != nil && v.Gen.Ready()
	if standIn {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, fallbackAfter(t.src))
		defer cancel()
	}
	other, err := ask(ctx, q.c, func(ctx context.Context) (string, error) { return t.src.AliasOf(ctx, q.who, t.Name) })
	if standIn && fault.Of(err) == fault.Unavailable {
		q.warn("the source does not say where the link %s leads, so nodes may differ on it", text.Printable(v.origin))
		return t.Version, nil
	}
	return cmp.Or(other, t.Version), err
}

// fingerprint returns that of the listing which other nodes will find, rather than of the one that this node has.
func (q *request) fingerprint(ctx context.Context, it *item) (string, error) {
	q.Refresh = (it.Version == "" || it.Version == source.Latest) && it.fingerprint == ""
	if err := q.prepare(ctx, it); err != nil {
		return "", err
	}
	if it.next != nil {
		q.replace(it, it.next) // the path switches at the next stage
	}
	if err := cmp.Or(it.v.index(ctx, q.who, it.fingerprint), q.check(it)); err != nil {
		return "", err
	}
	return it.v.Fingerprint()
}

// index lists all of an open generation, as its source has it now. A publication with the fingerprint given will do.
func (v *capture) index(ctx context.Context, who source.Identity, fingerprint string) error {
	if v.Gen.Summary() != nil {
		return nil
	}
	err := v.fill(ctx, order{who: who, job: true, listing: true, walk: !v.Source.Versioned() && fingerprint == "", fingerprint: fingerprint})
	if fault.Of(err) == fault.NoSpace && v.Listed() {
		return nil
	}
	return v.missed(err)
}
