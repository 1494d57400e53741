package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const (
	currentLink = "current"
	// askLimit is how long a command waits to hear what a source offers.
	askLimit = 15 * time.Second
	// glanceLimit is how long it waits when what is local can stand in for the answer.
	glanceLimit = time.Second
	latestFor   = 5 * time.Second
)

// target is the version that a reference means. Its Version is empty for the present state of unversioned data.
type target struct {
	source.Name
	src         *source.Source
	path        string // under a root
	rest        string // of a path that leads into the version
	fingerprint string
	warning     string
}

// patiently repeats a question for a moment while the source fails, within limit.
func patiently[T any](ctx context.Context, limit, retryFor time.Duration, ask func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for began, pause := time.Now(), 50*time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
		value, err := ask(ctx)
		if fault.Of(err) != fault.Unavailable || time.Since(began) > retryFor || !sleep(ctx, pause) {
			return value, err
		}
	}
}

// ask is patiently for a command.
func ask[T any](ctx context.Context, c *Catalog, question func(context.Context) (T, error)) (T, error) {
	return patiently(ctx, min(askLimit, c.cfg().MissTimeout), time.Second, question)
}

func (c *Catalog) resolve(ctx context.Context, who source.Identity, ref text.Raw) (target, error) {
	r, err := parseReference(string(ref))
	if err != nil {
		return target{}, err
	}
	t, err := ask(ctx, c, func(ctx context.Context) (target, error) {
		t := target{Name: r.Name, fingerprint: r.fingerprint}
		var err error
		if r.path != "" {
			err = c.placePath(ctx, who, &t, r.path)
		}
		if c.opt.Single != nil {
			if v := c.theSingle(); err == nil && t.Dataset == v.Dataset {
				return target{Name: v.Name, src: v.Source, path: v.origin, rest: t.rest}, nil
			}
			return t, fault.NotFound.Errorf("this mount serves only %s", text.Printable(c.theSingle().origin))
		}
		if err == nil && t.src == nil {
			t.src, t.path, err = c.sourceOf(ctx, who, t.Dataset)
		}
		if err == nil {
			err = c.pickVersion(ctx, who, &t)
		}
		return t, err
	})
	return t, c.explain(ctx, who, t, err)
}

// placePath fills t in from a path in the mount, under a template or under a root.
func (c *Catalog) placePath(ctx context.Context, who source.Identity, t *target, path string) error {
	if rel, ok := source.Below(c.cfg().Mount, path); ok && c.opt.Single != nil {
		t.Name, t.rest = c.theSingle().Name, rel
		return nil
	} else if ok && rel != "" {
		t.Dataset, rel, _ = strings.Cut(rel, "/")
		t.Version, t.rest, _ = strings.Cut(rel, "/")
		return nil
	}
	sources := c.opt.Sources.All()
	match := func(path string) bool {
		for _, src := range sources {
			if name, rest, ok := src.Match(path); ok && src.Kind == source.Template {
				t.src, t.Name, t.rest = src, name, rest
				return true
			} else if ok && src.Kind == source.Single {
				t.src, t.Dataset, t.rest = src, source.DerivedName(src.Base()), rest
				return true
			} else if ok {
				t.src, t.path = src, filepath.Join(src.Base(), rest)
				t.Dataset = source.DerivedName(t.path)
				return true
			}
		}
		return false
	}
	if match(path) {
		return nil
	}
	var bases []string
	for _, src := range sources {
		if bases = append(bases, text.Printable(src.Settings().Path)); src.Up() {
			if resolved, err := src.Canonical(ctx, who, path); err == nil && match(resolved) {
				return nil
			}
		}
	}
	return fault.NotFound.Errorf("%s is no version of a source and lies under no root (configured: %s); ask for a --root that covers it",
		text.Printable(path), cmp.Or(strings.Join(bases, ", "), "none"))
}

func pathNote(dataset string) string { return "path-" + dataset }

// rememberPath lets a directory's derived name be found again after its eviction.
func (c *Catalog) rememberPath(p source.Place) {
	if _, err := c.store.Note(pathNote(p.Dataset)); err != nil {
		if err := c.store.SaveNote(pathNote(p.Dataset), []byte(p.Path)); err != nil {
			c.log.Warn("cannot record a directory's name; after an eviction it must be staged again", "error", err)
		}
	}
}

// generationsOf returns the last names that a dataset's generations have had, whose paths must go on working.
func (c *Catalog) generationsOf(dataset string) []string {
	names, _ := c.store.Note(noteName("generations-", dataset))
	return strings.Fields(string(names))
}

// rememberGeneration adds to those. The caller holds creating.
func (c *Catalog) rememberGeneration(dataset, name string) {
	names := append(c.generationsOf(dataset), name)
	if err := c.store.SaveNote(noteName("generations-", dataset), []byte(strings.Join(names[max(len(names)-256, 0):], "\n"))); err != nil {
		c.log.Warn("cannot record a generation's name; its path will end with its eviction", "error", err)
	}
}

// errNoDataset is completed by explain.
var errNoDataset = errors.New("no such dataset")

// sourceOf returns the source that has a dataset and, under a root, its path.
func (c *Catalog) sourceOf(ctx context.Context, who source.Identity, dataset string) (*source.Source, string, error) {
	sources := c.opt.Sources.All()
	local := c.versionsOf(dataset)
	for _, v := range local {
		if slices.Contains(sources, v.Source) {
			return v.Source, v.rootPath(), nil
		}
	}
	if path, err := c.store.Note(pathNote(dataset)); err == nil {
		for _, src := range sources {
			if _, _, ok := src.Match(string(path)); ok && src.Kind == source.Root {
				return src, string(path), nil
			}
		}
	}
	found, err := offering(ctx, who, sources, dataset)
	switch {
	case len(found) > 1:
		return nil, "", fault.Usage.Errorf("both %s and %s offer the dataset %s; rename one, or remove a source",
			text.Printable(found[0].Settings().Path), text.Printable(found[1].Settings().Path), text.Printable(dataset))
	case len(found) == 1:
		return found[0], "", nil
	case len(local) > 0: // of a source that is no longer configured
		return local[0].Source, local[0].rootPath(), nil
	}
	return nil, "", cmp.Or(err, fault.NotFound.Errorf("%w", errNoDataset))
}

func (v *capture) rootPath() string {
	if v.Source.Kind == source.Template {
		return ""
	}
	return v.origin
}

// offering asks all templates at once. Once one has the dataset, a slow one is not waited for.
func offering(ctx context.Context, who source.Identity, sources []*source.Source, dataset string) (found []*source.Source, failure error) {
	type answer struct {
		src *source.Source
		err error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers, asked := make(chan answer, len(sources)), 0
	for _, src := range sources {
		if src.Kind == source.Template {
			asked++
			go func() { answers <- answer{src, src.Enter(ctx, who, dataset)} }()
		}
	}
	for range asked {
		switch a := <-answers; {
		case a.err == nil:
			found = append(found, a.src)
			defer time.AfterFunc(glanceLimit, cancel).Stop()
		case weight(a.err) > weight(failure):
			failure = a.err
		}
	}
	slices.SortFunc(found, func(a, b *source.Source) int { return slices.Index(sources, a) - slices.Index(sources, b) })
	return found, failure
}

// weight says how much one source's failure tells about a dataset that none has offered.
func weight(err error) int {
	if _, never := errors.AsType[source.NeverSeenError](err); never {
		return 1
	}
	return map[fault.Class]int{fault.Other: 2, fault.Usage: 2, fault.Unavailable: 3, fault.Permission: 4}[fault.Of(err)]
}

// pickVersion replaces "latest", or no version, by the one that it means now.
func (c *Catalog) pickVersion(ctx context.Context, who source.Identity, t *target) error {
	if !t.src.Versioned() {
		if t.Version == currentLink || t.Version == source.Latest {
			t.Version = ""
		}
		if t.Version != "" && c.lookup(t.Name) == nil && !slices.Contains(c.generationsOf(t.Dataset), t.Version) {
			return fault.NotFound.Errorf("%s has no versions, and no generation %s; leave out the @", text.Printable(t.Dataset), text.Printable(t.Version))
		}
		return nil
	}
	if t.Version != "" && t.Version != source.Latest {
		return nil
	}
	var ready *capture
	for _, v := range c.versionsOf(t.Dataset) {
		if v.Gen.Ready() && v.knownTo(who) {
			ready = v
		}
	}
	if ready != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, fallbackAfter(t.src))
		defer cancel()
	}
	found, err := t.src.Newest(ctx, who, t.Dataset)
	newest := found.Version
	if found.Dangling != "" {
		t.warning = fmt.Sprintf("the link %s leads nowhere that you can reach; using the greatest version, %s", text.Printable(found.Dangling), text.Printable(newest))
	}
	if ready != nil && (fault.Of(err) == fault.Unavailable || err == nil && newest == "") {
		c.mu.Lock()
		last := c.latest[t.Dataset].version
		c.mu.Unlock()
		ready = cmp.Or(c.lookup(source.Name{Dataset: t.Dataset, Version: last}), ready)
		c.mu.Lock()
		c.latest[t.Dataset] = latestVersion{ready.Name.Version, time.Now()}
		c.mu.Unlock()
		t.Version, t.warning = ready.Name.Version, fmt.Sprintf("the source does not say which version is the latest; using %s, which is local", ready)
		return nil
	} else if err == nil && newest == "" {
		if err = t.src.Enter(ctx, who, t.Dataset); err == nil {
			err = fault.NotFound.Errorf("the dataset %s has no version that you can see", text.Printable(t.Dataset))
		}
	} else if err == nil {
		c.mu.Lock()
		c.latest[t.Dataset] = latestVersion{newest, time.Now()}
		// What was staged under the link's own name, while it led to no version, would hide the link.
		hider := c.current[source.Name{Dataset: t.Dataset, Version: source.Latest}]
		hides := hider != nil && found.Linked && hider.heldBy() == ""
		if hides {
			hider.rec.Retired = true // from here on nobody can hold it
		}
		if c.mu.Unlock(); hides {
			c.retire(hider)
		}
	}
	t.Version = newest
	return err
}

// fallbackAfter is how long to wait to hear where a name leads, if a local version can stand in for the answer.
// A busy NAS is waited for, since nodes that fell back would disagree with those that did not.
func fallbackAfter(src *source.Source) time.Duration {
	if src.Up() {
		return askLimit / 3
	}
	return glanceLimit / 4
}

type latestVersion struct {
	version string
	at      time.Time
}

// locate asks the source where a target lies.
func (t *target) locate(ctx context.Context, who source.Identity) (p source.Place, err error) {
	if t.src.Kind == source.Template {
		p, err = t.src.Locate(ctx, who, t.Name)
	} else {
		p, err = t.src.LocatePath(ctx, who, t.path)
	}
	p.Name = t.Name
	return p, err
}

// explain adds the nearest name that who can see to an error about one that does not exist.
func (c *Catalog) explain(ctx context.Context, who source.Identity, t target, err error) error {
	noDataset := errors.Is(err, errNoDataset)
	if !noDataset && (fault.Of(err) != fault.NotFound || t.src == nil || !t.src.Versioned() || t.Version == "") {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*glanceLimit)
	defer cancel()
	var names []string
	if noDataset {
		names, _ = c.datasets(ctx, who)
		err = fault.NotFound.Errorf("no dataset %s", text.Printable(t.Dataset))
	} else {
		offers, _ := t.src.Offers(ctx, who, t.Dataset)
		for _, n := range slices.Backward(offers) {
			names = append(names, n.Version)
		}
		err = fault.NotFound.Errorf("no version %s of %s (%v)", text.Printable(t.Version), text.Printable(t.Dataset), err)
	}
	if wrong := t.Version; len(names) > 0 {
		if noDataset {
			wrong = t.Dataset
		}
		return fmt.Errorf("%w; did you mean %s? `stagefs ls` lists all", err, text.Printable(text.Nearest(wrong, names)))
	}
	return fmt.Errorf("%w; `stagefs ls` lists what the sources offer", err)
}

// local returns the generation that a target means now, or nil.
func (c *Catalog) local(t target) *capture {
	if t.Version != "" {
		return c.lookup(t.Name)
	}
	all := c.versionsOf(t.Dataset)
	for _, v := range slices.Backward(all) {
		if sum := v.Gen.Summary(); t.fingerprint != "" && sum != nil && sum.Fingerprint() == t.fingerprint {
			return v
		}
	}
	if len(all) == 0 {
		return nil
	}
	return all[len(all)-1]
}

// ensure returns the generation that a target means, starting one if there is none.
func (c *Catalog) ensure(ctx context.Context, who source.Identity, t target) (*capture, error) {
	if v := c.local(t); v != nil {
		return v, nil
	}
	p, err := t.locate(ctx, who)
	if err != nil {
		return nil, err
	}
	c.creating.Lock()
	defer c.creating.Unlock()
	if v := c.local(t); v != nil {
		return v, nil
	}
	return c.create(p, false)
}

// acquire returns the generation that a target means, held, if who may read it.
func (c *Catalog) acquire(ctx context.Context, who source.Identity, t target) (*capture, error) {
	for ctx.Err() == nil {
		v, err := ask(ctx, c, func(ctx context.Context) (*capture, error) { return c.ensure(ctx, who, t) })
		if err != nil {
			return nil, c.explain(ctx, who, t, err)
		}
		if err := v.admit(ctx, who); errors.Is(err, source.ErrReplaced) && v.Gen.Summary() == nil {
			c.retire(v)
		} else if err != nil {
			return nil, err
		} else if v.hold() {
			return v, nil
		}
	}
	return nil, ctx.Err()
}
