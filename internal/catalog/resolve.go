package catalog

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// target is the version that a reference means. Its Version is empty for the present state of unversioned data.
type target struct {
	source.Name
	src           *source.Source
	path          string // under a root
	rest          string // of a path that leads into the version
	atSource      bool   // it was named by its path on the NAS
	byLatestLink  bool   // the source's own link "latest" led to it
	inMount       bool   // it was named by its path in the mount
	latestInMount bool   // that path was MOUNT/DATASET/latest
	asServed      bool   // it means what that path serves now, wherever a link at the source leads
	fingerprint   string
	warning       string
}

func (t *target) kind() lifecycle.Reference {
	switch {
	case t.Version == "":
		return lifecycle.Present
	case !t.src.Versioned() || t.asServed:
		return lifecycle.Exact
	case t.Version == source.Latest:
		return lifecycle.Moving
	}
	return lifecycle.Named
}

// locate asks the source where a target lies, following every link anew.
func (t *target) locate(ctx context.Context, who source.Identity) (p source.Place, err error) {
	if t.src.Kind == source.Template {
		p, err = t.src.Locate(ctx, who, t.Name)
	} else {
		p, err = t.src.LocatePath(ctx, who, t.path)
	}
	p.Name = t.Name
	return p, err
}

// resolve is the one way from what a user wrote to a target.
func (c *Catalog) resolve(ctx context.Context, who source.Identity, ref text.Raw) (target, error) {
	r, err := parseReference(string(ref))
	if err != nil {
		return target{}, err
	}
	t, err := ask(ctx, c, func(ctx context.Context) (target, error) { return c.layout.resolve(ctx, who, r) })
	return t, c.suggest(ctx, who, t, err)
}

func (l *datasetLayout) resolve(ctx context.Context, who source.Identity, r reference) (t target, err error) {
	c := l.c
	rel, inMount := source.Below(c.cfg().Mount, r.path)
	switch {
	case r.path == "":
		t.Name = r.Name
	case inMount && rel != "":
		t.inMount = true
		t.Dataset, rel, _ = strings.Cut(rel, "/")
		t.Version, t.rest, _ = strings.Cut(rel, "/")
		t.latestInMount = t.Version == source.Latest
	default:
		t, err = c.targetAtSource(ctx, who, r.path)
	}
	t.fingerprint = r.fingerprint
	if err == nil && t.src == nil {
		t.src, t.path, err = c.sourceOf(ctx, who, t.Dataset)
	}
	if err == nil {
		err = c.pickVersion(ctx, who, &t)
	}
	return t, err
}

// targetAtSource returns the target that a path under a template or a root names.
func (c *Catalog) targetAtSource(ctx context.Context, who source.Identity, path string) (target, error) {
	sources := c.opt.Sources.All()
	if t, ok := matchPath(sources, path); ok {
		return t, nil
	}
	var configured []string
	for _, src := range sources {
		configured = append(configured, text.Printable(src.Settings().Path))
		if !src.Up() {
			continue
		}
		canonical, err := src.Canonical(ctx, who, path)
		if t, ok := matchPath(sources, canonical); err == nil && ok {
			return t, nil
		}
	}
	return target{}, fault.NotFound.Errorf("%s is not a version that this node serves (its sources and roots: %s); "+
		"name one as DATASET@VERSION, or ask an operator for a --root that covers the path",
		text.Printable(path), cmp.Or(strings.Join(configured, ", "), "none"))
}

func matchPath(sources []*source.Source, path string) (target, bool) {
	for _, src := range sources {
		name, rest, ok := src.Match(path)
		if !ok {
			continue
		}
		t := target{src: src, atSource: true}
		switch src.Kind {
		case source.Template:
			t.Name, t.rest = name, rest
		case source.Single:
			t.Dataset, t.rest = source.DerivedName(src.Base()), rest
		case source.Root:
			t.path = filepath.Join(src.Base(), rest)
			t.Dataset = source.DerivedName(t.path)
		}
		return t, true
	}
	return target{}, false
}

// errNoDataset is completed by suggest.
var errNoDataset = errors.New("no such dataset")

// sourceOf returns the source that has a dataset and, under a root, its path.
func (c *Catalog) sourceOf(ctx context.Context, who source.Identity, dataset string) (*source.Source, string, error) {
	sources, local := c.opt.Sources.All(), c.versionsOf(dataset)
	for _, g := range local {
		if slices.Contains(sources, g.source) {
			return g.source, g.target().path, nil
		}
	}
	if path := c.pastPath(dataset); path != "" {
		for _, src := range sources {
			if _, _, ok := src.Match(path); ok && src.Kind == source.Root {
				return src, path, nil
			}
		}
	}
	found, err := offering(ctx, who, sources, dataset)
	switch {
	case len(found) > 1:
		return nil, "", offeredTwice(found[0], found[1], dataset)
	case len(found) == 1:
		return found[0], "", nil
	case len(local) > 0: // of a source that is no longer configured
		return local[0].source, local[0].target().path, nil
	}
	return nil, "", cmp.Or(err, fault.NotFound.Errorf("%w", errNoDataset))
}

func offeredTwice(a, b *source.Source, dataset string) error {
	return fault.Usage.Errorf("both %s and %s offer the dataset %s; rename one, or remove a source",
		text.Printable(a.Settings().Path), text.Printable(b.Settings().Path), text.Printable(dataset))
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
			defer time.AfterFunc(briefLimit, cancel).Stop()
		case weight(a.err) > weight(failure):
			failure = a.err
		}
	}
	slices.SortFunc(found, func(a, b *source.Source) int { return slices.Index(sources, a) - slices.Index(sources, b) })
	return found, failure
}

// weight says how much one source's failure tells about a dataset that none has offered.
func weight(err error) int {
	if neverSeen(err) {
		return 1
	}
	return map[fault.Class]int{fault.Other: 2, fault.Usage: 2, fault.Unavailable: 3, fault.Permission: 4}[fault.Of(err)]
}

// suggest adds the names that who can see, or a similar one, to an error about one that does not exist.
func (c *Catalog) suggest(ctx context.Context, who source.Identity, t target, err error) error {
	noDataset := errors.Is(err, errNoDataset)
	noVersion := fault.Of(err) == fault.NotFound && t.src != nil && t.src.Versioned() && t.Version != ""
	if !noDataset && !noVersion {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*briefLimit)
	defer cancel()
	if noDataset {
		names, _ := c.datasets(ctx, who)
		return missingDataset(t.Dataset, names)
	}
	offers, _ := t.src.Offers(ctx, who, t.Dataset)
	var newestFirst []string
	for _, n := range slices.Backward(offers) {
		newestFirst = append(newestFirst, n.Version)
	}
	return missingVersion(t.Name, newestFirst, err)
}
