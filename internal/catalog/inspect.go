package catalog

import (
	"context"
	"fmt"
	"time"

	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// This file finds out what a generation holds, for the commands that check or compare it.

// checkContent returns a MismatchError unless g has the fingerprint and the digest, each
// of which may be empty. g must be listed, and for a digest frozen.
func (g *generation) checkContent(fingerprint, digest string) error {
	if digest != "" {
		if err := g.checkDigest(g.data.Summary().Digest(), digest); err != nil {
			return err
		}
	}
	if fingerprint == "" {
		return nil
	}
	have, err := g.fetcher.Fingerprint()
	if err != nil || have == fingerprint {
		return err
	}
	return &MismatchError{fmt.Sprintf("%s has changed since it was resolved: its fingerprint is %s, not %s; run `stagefs resolve` again",
		text.Printable(g.origin), have, fingerprint)}
}

func (g *generation) checkDigest(have, want string) error {
	if have == want {
		return nil
	}
	hint := ""
	if g.frozen() && g.Current() {
		hint = "; if the source has changed since it was staged, add --refresh"
	}
	return &MismatchError{fmt.Sprintf("%s has the digest %s, not %s%s", g, have, want, hint)}
}

// list makes the index of an open generation complete, and checks the target's fingerprint.
// A publication stands in for the walk, unless fresh is set or the data is unversioned and has no fingerprint.
func (ch *choice) list(ctx context.Context, who source.Identity, fresh bool) error {
	g := ch.gen
	if ch.matches {
		return nil
	}
	if !g.frozen() {
		walk := ch.fingerprint == "" && (fresh || !g.source.Versioned())
		o := order{who: who, job: true, looking: true, walk: walk, fingerprint: ch.fingerprint, verified: ch.verified}
		if err := g.c.fill(ctx, nil, &task{order: o, g: g}); err != nil {
			return overtakenIf(g.retireIfReplaced(err), err)
		}
		ch.listed, ch.verified = true, true
	}
	return g.checkContent(ch.fingerprint, "")
}

// inspect returns a target's generation with all of it listed, and changes what no path means.
func (c *Catalog) inspect(ctx context.Context, who source.Identity, t target, freshness lifecycle.Freshness) (ch *choice, err error) {
	err = untilSettled(ctx, func() (err error) {
		ch, err = c.choose(ctx, wish{who: who, purpose: lifecycle.Inspect, freshness: freshness}, t)
		if err != nil {
			return err
		}
		if err = ch.list(ctx, who, freshness == lifecycle.Fresh); err != nil {
			ch.release()
		}
		return err
	})
	return ch, err
}

// find returns, held, the generation that a target's path serves, or nil, for a command that only acts on what is here.
// A fingerprint is checked as by any other command. The warning says if the reference leads elsewhere by now.
func (c *Catalog) find(ctx context.Context, who source.Identity, t target) (g *generation, warning string, err error) {
	if t.fingerprint != "" {
		ch, err := c.inspect(ctx, who, t, lifecycle.AsStaged)
		if err != nil {
			return nil, "", err
		}
		defer ch.release()
		if ch.gen.Current() && ch.gen.hold() {
			return ch.gen, "", nil
		}
		return nil, "", nil
	}
	g = c.holdLocal(t)
	if g == nil {
		return nil, "", nil
	}
	if err := g.guard.Admit(ctx, who); err != nil {
		g.release()
		return nil, "", err
	}
	return g, g.relinkWarning(ctx, who, t), nil
}

func (g *generation) relinkWarning(ctx context.Context, who source.Identity, t target) string {
	throughLink := g.origin != g.fetcher.Real
	if t.kind() == lifecycle.Exact || !throughLink || !g.source.Up() {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	p, err := t.locate(ctx, who)
	if err != nil || p.Real == g.fetcher.Real {
		return ""
	}
	return fmt.Sprintf("%s leads to %s by now; this is the copy of its earlier target, which the next stage replaces",
		text.Printable(g.origin), text.Printable(p.Real))
}

// take returns the generation that a stage of the target would use, with its name, and with any fingerprint checked.
// With the purpose Keep, one that is to follow a complete version is still a candidate.
func (c *Catalog) take(ctx context.Context, w wish, t target) (ch *choice, err error) {
	err = untilSettled(ctx, func() (err error) {
		if ch, err = c.choose(ctx, w, t); err != nil {
			return err
		}
		if t.fingerprint != "" {
			err = ch.list(ctx, w.who, false)
		}
		if err == nil && (ch.timing == lifecycle.AtOnce || ch.timing == lifecycle.OnceListed) {
			err = c.commit(w.who, nil, commitment{gen: ch.gen, switches: true})
		}
		if err != nil {
			ch.release()
		}
		return overtakenIf(is[*LeasedError](err), err)
	})
	return ch, err
}
