package catalog

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"stagefs/cache"
	"stagefs/internal/config"
	"stagefs/internal/lifecycle"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// sighting is a new version's listing, and since when it has been so.
type sighting struct {
	fingerprint string
	since       time.Time
}

// poll is one pass over the rules.
type poll struct {
	c          *Catalog
	kept       map[lifecycle.Name]string
	seen, last map[source.Name]sighting
}

// ruleLoop polls the sources at uneven times, so that a fleet's nodes do not come together.
func (c *Catalog) ruleLoop(ctx context.Context) {
	var seen map[source.Name]sighting
	wait := rand.N(min(c.cfg().PollInterval, 30*time.Second)/10 + 1)
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.reload:
		case <-time.After(wait):
		}
		c.restorePins(ctx)
		seen = c.poll(ctx, seen)
		wait = c.cfg().PollInterval
		if len(seen) > 0 {
			wait = min(wait, max(c.cfg().SettleTime, 100*time.Millisecond))
		}
		wait = wait*3/4 + rand.N(wait/2+1)
	}
}

// poll applies each rule, and returns the versions that are still being written.
func (c *Catalog) poll(ctx context.Context, last map[source.Name]sighting) map[source.Name]sighting {
	p := poll{c: c, kept: map[lifecycle.Name]string{}, seen: map[source.Name]sighting{}, last: last}
	cfg, failed := c.cfg(), map[string]bool{}
	for _, rule := range cfg.Rules {
		if c.Draining() != nil {
			return nil
		}
		if err := p.apply(ctx, rule); err != nil {
			failed[rule.Dataset] = true
			p.keepAsBefore(rule.Dataset)
			c.noteRuleFailure(ctx, rule, err)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.Draining() != nil {
		return nil
	}
	c.table.SetRules(p.kept)
	for _, rule := range cfg.Rules {
		if !failed[rule.Dataset] {
			c.rulesApplied[rule.Dataset] = cfg
		}
	}
	return p.seen
}

func (c *Catalog) noteRuleFailure(ctx context.Context, rule config.Rule, err error) {
	if ctx.Err() == nil && c.Draining() == nil {
		c.opt.Failed(Classify(err))
		c.log.Warn("cannot apply a rule; what it kept stays", "dataset", rule.Dataset, "error", err)
	}
}

func (p *poll) keepAsBefore(dataset string) {
	p.c.mu.Lock()
	defer p.c.mu.Unlock()
	for name, rule := range p.c.table.Rules() {
		if name.Dataset == dataset {
			p.kept[name] = rule
		}
	}
}

// keepNow protects a name at once, and not only from the end of the poll.
func (p *poll) keepNow(name source.Name, rule string) {
	p.kept[lifecycle.Name(name)] = rule
	p.c.mu.Lock()
	defer p.c.mu.Unlock()
	if p.c.Draining() != nil {
		return
	}
	rules := maps.Clone(p.c.table.Rules())
	rules[lifecycle.Name(name)] = rule
	p.c.table.SetRules(rules)
}

func (p *poll) apply(ctx context.Context, rule config.Rule) (err error) {
	who := source.Self()
	if rule.User != "" && p.c.shared {
		if who, err = source.UserIdentity(ctx, rule.User); err != nil {
			return err
		}
	}
	why := fmt.Sprintf("rule: the newest %d of %s", rule.Newest, text.Printable(rule.Dataset))
	if len(rule.Versions) > 0 {
		why = "rule: named versions of " + text.Printable(rule.Dataset)
	}
	for _, version := range rule.Versions {
		t, failed := p.c.resolve(ctx, who, text.Raw(rule.Dataset+"@"+version))
		if failed == nil {
			_, failed = p.keep(ctx, who, t, why)
		}
		err = errors.Join(err, failed)
	}
	if rule.Newest > 0 {
		err = errors.Join(err, p.keepNewest(ctx, who, rule, why))
	}
	return err
}

// keepNewest keeps the newest versions of a dataset that have stopped changing.
func (p *poll) keepNewest(ctx context.Context, who source.Identity, rule config.Rule, why string) error {
	t, err := p.c.resolve(ctx, who, text.Raw(rule.Dataset))
	names := []source.Name{t.Name}
	if err == nil && t.src.Versioned() {
		names, err = ask(ctx, p.c, func(ctx context.Context) ([]source.Name, error) { return t.src.Offers(ctx, who, t.Dataset) })
	}
	left := rule.Newest
	for _, t.Name = range slices.Backward(names) {
		if err != nil || left == 0 {
			break
		}
		var kept bool
		if kept, err = p.keep(ctx, who, t, why); kept {
			left--
		}
	}
	return err
}

// keep has a version staged if it has stopped changing, and reports whether the rule keeps it.
func (p *poll) keep(ctx context.Context, who source.Identity, t target, why string) (bool, error) {
	ch, err := p.c.take(ctx, wish{who: who, purpose: lifecycle.Keep}, t)
	if err != nil {
		return false, err
	}
	g := ch.gen
	settled, err := p.settled(ctx, who, ch)
	ch.releaseBase() // which has its path still, or is an earlier generation with a path of its own
	g.release()
	// A link that leads elsewhere, and unversioned data, keep their earlier data until the new is staged.
	hasEarlierData := ch.timing == lifecycle.OnceStaged || t.Version == ""
	if err != nil || !settled && !hasEarlierData {
		return false, err
	}
	if g.frozen() { // an archive may have been unpacked for a listing
		g.markWanted()
	}
	p.keepNow(t.Name, why)
	p.c.uncoverLatest(t)
	if settled && !g.data.Ready() && g.due() && p.c.Draining() == nil {
		p.c.fillLater(g, order{who: who, why: why})
	}
	return true, nil
}

// settled reports whether nothing in a version has changed for the settle time:
// by its files' change times, or, should the NAS's clock be ahead, by watching it.
func (p *poll) settled(ctx context.Context, who source.Identity, ch *choice) (bool, error) {
	g, quiet := ch.gen, p.c.cfg().SettleTime
	if rec := g.record(); g.frozen() || rec.Why != "" && !rec.LookedAt {
		return true, nil
	}
	// Quiet is measured up to the start of the listing, which says nothing of the time after it.
	began := p.c.now()
	fingerprint, lastChange, err := g.survey(ctx, who)
	if err != nil {
		return false, err
	}
	now := sighting{fingerprint, p.c.now()}
	last, watched := p.last[g.name]
	if watched && last.fingerprint == fingerprint {
		now = last
	}
	quietWhileWatched := watched && began.Sub(now.since) >= quiet
	quietByItsTimes := !watched && began.Sub(lastChange) >= quiet
	if quiet == 0 || quietWhileWatched || quietByItsTimes {
		return true, nil
	}
	p.seen[g.name] = now
	return false, nil
}

// survey lists an open generation, and returns its fingerprint and its latest change time.
// An archive that has changed has a new generation by now, so its attributes are enough.
func (g *generation) survey(ctx context.Context, who source.Identity) (fingerprint string, lastChange time.Time, err error) {
	timeOf := func(t manifest.Time) time.Time { return time.Unix(t.Sec, int64(t.Nsec)) }
	lastChange = timeOf(g.fetcher.Root.Ctime)
	if g.fetcher.IsArchive() {
		var state []byte
		for _, file := range append([]source.Part{{Attr: g.fetcher.Root}}, g.fetcher.Parts...) {
			file.Attr.Atime = manifest.Time{}
			state = file.Attr.Append(state)
			if changed := timeOf(file.Attr.Ctime); changed.After(lastChange) {
				lastChange = changed
			}
		}
		return string(state), lastChange, nil
	}
	if err = g.c.fill(ctx, nil, &task{g: g, order: order{who: who, looking: true}}); err != nil {
		g.retireIfReplaced(err)
		return "", lastChange, err
	}
	err = g.data.Walk(func(_ string, _ uint64, e *cache.Entry) error {
		if changed := timeOf(e.Node.Ctime); changed.After(lastChange) {
			lastChange = changed
		}
		return nil
	})
	if err == nil {
		fingerprint, err = g.fetcher.Fingerprint()
	}
	return fingerprint, lastChange, err
}
