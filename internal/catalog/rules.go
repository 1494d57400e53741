package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"stagefs/cache"
	"stagefs/internal/config"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// keptLocked returns the rule that keeps a version, or "". The caller holds mu.
func (c *Catalog) keptLocked(v *capture) string {
	if rule := c.kept[source.Name{Dataset: v.Dataset}]; rule != "" && c.standsFor(v) {
		return rule
	}
	return c.kept[v.Name]
}

// sighting is a new version's listing, and since when it has been so.
type sighting struct {
	fingerprint string
	since       time.Time
}

// poll is one pass over the rules.
type poll struct {
	c          *Catalog
	kept       map[source.Name]string
	seen, last map[source.Name]sighting
}

// ruleLoop polls the sources at uneven times, so that a fleet's nodes do not come together.
func (c *Catalog) ruleLoop() {
	var seen map[source.Name]sighting
	wait := rand.N(min(c.cfg().PollInterval, 30*time.Second)/10 + 1)
	for c.opt.Single == nil {
		select {
		case <-c.ctx.Done():
			return
		case <-c.reload:
		case <-time.After(wait):
		}
		c.restorePins()
		cfg := c.cfg()
		p := poll{c: c, kept: map[source.Name]string{}, seen: map[source.Name]sighting{}, last: seen}
		for _, rule := range cfg.Rules {
			if err := p.apply(c.ctx, rule); err != nil && c.ctx.Err() == nil {
				c.opt.Failed(err)
				c.log.Warn("cannot apply a rule; what it kept stays", "dataset", rule.Dataset, "error", err)
				p.keepAsBefore(rule.Dataset)
			}
		}
		c.mu.Lock()
		c.kept = p.kept
		c.mu.Unlock()
		if seen, wait = p.seen, cfg.PollInterval; len(seen) > 0 {
			wait = min(wait, max(cfg.SettleTime, 100*time.Millisecond))
		}
		wait = wait*3/4 + rand.N(wait/2+1)
	}
}

func (p *poll) keepAsBefore(dataset string) {
	p.c.mu.Lock()
	defer p.c.mu.Unlock()
	for name, rule := range p.c.kept {
		if name.Dataset == dataset {
			p.kept[name] = rule
		}
	}
}

// apply keeps the versions that a rule names, or the newest that have stopped changing.
func (p *poll) apply(ctx context.Context, rule config.Rule) (err error) {
	c, who := p.c, source.Self()
	if rule.User != "" && c.shared {
		if who, err = source.UserIdentity(ctx, rule.User); err != nil {
			return err
		}
	}
	why := fmt.Sprintf("rule: the newest %d of %s", rule.Newest, text.Printable(rule.Dataset))
	if len(rule.Versions) > 0 {
		why = "rule: named versions of " + text.Printable(rule.Dataset)
	}
	for _, version := range rule.Versions {
		t, failed := c.resolve(ctx, who, text.Raw(rule.Dataset+"@"+version))
		if failed == nil {
			_, failed = p.keep(ctx, who, t, why)
		}
		err = errors.Join(err, failed)
	}
	if rule.Newest == 0 {
		return err
	}
	t, failed := c.resolve(ctx, who, text.Raw(rule.Dataset))
	names := []source.Name{t.Name}
	if failed == nil && t.src.Versioned() {
		names, failed = ask(ctx, c, func(ctx context.Context) ([]source.Name, error) { return t.src.Offers(ctx, who, t.Dataset) })
	}
	left := rule.Newest
	for _, t.Name = range slices.Backward(names) {
		if failed != nil || left == 0 {
			break
		}
		var kept bool
		if kept, failed = p.keep(ctx, who, t, why); kept {
			left--
		}
	}
	return errors.Join(err, failed)
}

// keep has a version staged if it has stopped changing, and reports whether it has.
func (p *poll) keep(ctx context.Context, who source.Identity, t target, why string) (bool, error) {
	q, it := &request{c: p.c, who: who, resolving: true}, &item{target: t}
	err := q.prepare(ctx, it)
	// A version that is a link may lead elsewhere by now. It keeps its data until the new data is staged.
	v, relinked, settled := cmp.Or(it.next, it.v), it.next != nil, false
	if err == nil && (!relinked || q.alone(it.v) == nil) {
		settled, err = p.settled(ctx, who, &item{target: it.target, v: v})
	}
	if it.release(); err != nil || !settled && t.Version != "" && !relinked {
		return false, err
	}
	p.kept[t.Name] = why
	p.c.mu.Lock()
	p.c.kept[t.Name] = why
	p.c.mu.Unlock()
	if settled && !v.Gen.Ready() && v.due(time.Now()) {
		if o := (order{who: who, why: why}); relinked {
			p.c.finishRefresh(v, o)
		} else {
			v.start(o)
		}
	}
	return true, nil
}

// settled reports whether nothing in a version has changed for the settle time:
// by its files' change times, or, should the NAS's clock be ahead, by watching it.
func (p *poll) settled(ctx context.Context, who source.Identity, it *item) (bool, error) {
	v, quiet := it.v, p.c.cfg().SettleTime
	if v.Gen.Summary() != nil || v.record().Why != "" {
		return true, nil
	}
	newest, now := v.Root.Ctime, sighting{since: time.Now()}
	if v.IsArchive() {
		place, err := ask(ctx, p.c, func(ctx context.Context) (source.Place, error) { return it.locate(ctx, who) })
		if now.fingerprint = string(place.Attr.Append(nil)); err != nil {
			return false, err
		} else if !place.Attr.Same(&v.Root) {
			p.c.retire(v)
			p.seen[v.Name] = now
			return false, nil
		}
	} else {
		err := v.missed(v.fill(ctx, order{who: who, listing: true}))
		if err == nil {
			err = v.Gen.Walk(func(_ string, _ uint64, e *cache.Entry) error {
				if at := e.Node.Ctime; at.Sec > newest.Sec || at.Sec == newest.Sec && at.Nsec > newest.Nsec {
					newest = at
				}
				return nil
			})
		}
		if err == nil {
			now.fingerprint, err = v.Fingerprint()
		}
		if err != nil {
			return false, err
		}
	}
	last, watched := p.last[v.Name]
	if watched && last.fingerprint == now.fingerprint {
		now.since = last.since
	}
	if time.Since(now.since) >= quiet && (watched || quiet == 0) || !watched && time.Since(time.Unix(newest.Sec, int64(newest.Nsec))) >= quiet {
		return true, nil
	}
	p.seen[v.Name] = now
	return false, nil
}
