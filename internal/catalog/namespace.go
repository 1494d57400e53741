package catalog

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/fault"
	"stagefs/internal/source"
)

// This file is the catalog as the mount sees it.

func (c *Catalog) capture(id uint32) *capture {
	value, _ := c.byID.Load(id)
	v, _ := value.(*capture)
	return v
}

// Version implements fusefs.Namespace.
func (c *Catalog) Version(id uint32) fusefs.Version {
	if v := c.capture(id); v != nil {
		return v
	}
	return nil
}

// Single implements fusefs.Namespace.
func (c *Catalog) Single() fusefs.Version { return c.theSingle() }

// offers asks all sources at once for what who can see, and returns the errors of those that did not say.
func (c *Catalog) offers(ctx context.Context, who source.Identity, dataset string, limit time.Duration) (found []target, failures []error) {
	var mu sync.Mutex
	var group sync.WaitGroup
	ctx, enough := context.WithCancel(ctx)
	defer enough()
	for _, src := range c.opt.Sources.All() {
		group.Go(func() {
			wait := limit
			if !src.Up() {
				wait = glanceLimit / 4
			}
			ctx, cancel := context.WithTimeout(ctx, wait)
			defer cancel()
			names, err := src.Offers(ctx, who, dataset)
			mu.Lock()
			defer mu.Unlock()
			for _, name := range names {
				found = append(found, target{Name: name, src: src})
			}
			if dataset != "" && len(names) > 0 {
				time.AfterFunc(glanceLimit, enough) // a dataset has one source, so a slow other is not waited for
			} else if err != nil && !errors.Is(err, context.Canceled) {
				failures = append(failures, err)
			}
		})
	}
	group.Wait()
	slices.SortStableFunc(found, func(a, b target) int { return source.CompareNames(a.Name, b.Name) })
	return found, failures
}

// visible returns the local versions of a dataset, or of all, that who may read
// and knows of: from having been there, or because the source lists them.
func (c *Catalog) visible(ctx context.Context, who source.Identity, dataset string) []*capture {
	ctx, cancel := context.WithTimeout(ctx, 2*glanceLimit)
	defer cancel()
	versions := c.versionsOf(dataset)
	offers := sync.OnceValue(func() []target {
		found, _ := c.offers(ctx, who, dataset, glanceLimit)
		return found
	})
	var group sync.WaitGroup
	for i, v := range versions {
		group.Go(func() {
			known := v.knownTo(who) ||
				slices.ContainsFunc(offers(), func(t target) bool { return t.Dataset == v.Dataset && (t.Version == "" || t.Name == v.Name) })
			if !known || v.admit(ctx, who) != nil {
				versions[i] = nil
			}
		})
	}
	group.Wait()
	return slices.DeleteFunc(versions, func(v *capture) bool { return v == nil })
}

func (c *Catalog) datasets(ctx context.Context, who source.Identity) (names []string, err error) {
	offers, _ := c.offers(ctx, who, "", askLimit)
	for _, t := range offers {
		names = append(names, t.Dataset)
	}
	for _, v := range c.visible(ctx, who, "") {
		names = append(names, v.Dataset)
	}
	slices.Sort(names)
	return slices.Compact(names), ctx.Err()
}

// Datasets implements fusefs.Namespace.
func (c *Catalog) Datasets(ctx context.Context, caller fusefs.Caller) ([]string, error) {
	return c.datasets(ctx, c.identity(caller, nil))
}

// errHidden spares the source, and a reader while it is down, the names that tools look for in every parent directory.
var errHidden = fault.NotFound.Errorf("a name that starts with a dot")

// Dataset implements fusefs.Namespace.
func (c *Catalog) Dataset(ctx context.Context, caller fusefs.Caller, name string) (bool, error) {
	if len(c.versionsOf(name)) > 0 {
		return true, nil
	} else if strings.HasPrefix(name, ".") {
		return false, errHidden
	}
	who := c.identity(caller, nil)
	return awaitSource(ctx, c, func(ctx context.Context) (bool, error) {
		_, _, err := c.sourceOf(ctx, who, name)
		return false, err
	})
}

// awaitSource is patiently for a reader.
func awaitSource[T any](ctx context.Context, c *Catalog, question func(context.Context) (T, error)) (T, error) {
	limit := c.cfg().MissTimeout
	return patiently(ctx, limit, limit, func(ctx context.Context) (T, error) {
		value, err := question(ctx)
		if _, never := errors.AsType[source.NeverSeenError](err); never {
			err = fault.NotFound.Errorf("%w", err)
		}
		return value, err
	})
}

// Names implements fusefs.Namespace.
func (c *Catalog) Names(ctx context.Context, caller fusefs.Caller, dataset string) (names []fusefs.Name, err error) {
	who := c.identity(caller, nil)
	offers, _ := c.offers(ctx, who, dataset, askLimit)
	for _, v := range c.visible(ctx, who, dataset) {
		offers = append(offers, target{Name: v.Name, src: v.Source})
	}
	for _, t := range offers {
		link := source.Latest
		if !t.src.Versioned() {
			link = currentLink
		}
		if n := (fusefs.Name{Name: t.Version}); t.Version != "" {
			if v := c.lookup(t.Name); v != nil {
				n.Version = v
			}
			names = append(names, n)
		}
		names = append(names, fusefs.Name{Name: link, Link: link})
	}
	slices.SortFunc(names, func(a, b fusefs.Name) int {
		return cmp.Or(source.CompareVersions(a.Name, b.Name), strings.Compare(a.Link, b.Link))
	})
	return slices.CompactFunc(names, func(a, b fusefs.Name) bool { return a.Name == b.Name }), ctx.Err()
}

// Find implements fusefs.Namespace. It starts a generation for a version that has none.
func (c *Catalog) Find(ctx context.Context, caller fusefs.Caller, dataset, name string) (fusefs.Name, error) {
	wanted := source.Name{Dataset: dataset, Version: name}
	if v := c.lookup(wanted); v != nil {
		return fusefs.Name{Version: v}, nil
	} else if strings.HasPrefix(name, ".") {
		return fusefs.Name{}, errHidden
	}
	c.mu.Lock()
	latest := c.latest[dataset]
	c.mu.Unlock()
	if name == source.Latest && time.Since(latest.at) < latestFor && latest.version != source.Latest {
		return fusefs.Name{Link: latest.version}, nil
	}
	who := c.identity(caller, nil)
	return awaitSource(ctx, c, func(ctx context.Context) (found fusefs.Name, err error) {
		t := target{Name: wanted}
		if t.src, t.path, err = c.sourceOf(ctx, who, dataset); err == nil {
			err = c.pickVersion(ctx, who, &t)
		}
		if err != nil || t.Version != name && t.Version != "" {
			return fusefs.Name{Link: t.Version}, err
		}
		v, err := c.ensure(ctx, who, t)
		if err != nil {
			return found, err
		} else if t.Version != "" {
			return fusefs.Name{Version: v}, nil
		}
		for _, other := range c.versionsOf(dataset) {
			if other.Gen.Summary() != nil || other.Listed() && !other.staging() {
				v = other // a newer generation takes the link once it has been staged
			}
		}
		return fusefs.Name{Link: v.Name.Version}, nil
	})
}

func (v *capture) Generation() *cache.Generation                 { return v.Gen }
func (v *capture) Traffic() *fusefs.Traffic                      { return &v.tally.Traffic }
func (v *capture) Knows(uid uint32) bool                         { return v.gate.Knows(uid) }
func (v *capture) Ask(ctx context.Context, caller fusefs.Caller) { v.gate.Ask(ctx, caller) }
func (v *capture) Grants() []fusefs.Grant                        { return v.gate.Grants() }

// Touch writes only when the coarse clock has moved, so readers on many cores do not contend.
func (v *capture) Touch() {
	if now := v.c.clock.Load(); v.lastRead.Load() != now {
		v.lastRead.Store(now)
		v.lastUsed.Store(max(time.Now().UnixNano(), now))
	}
}

// missed ends a reader's miss. A version that its source no longer has loses its
// path, so that the kernel's next lookup finds what is there now.
func (v *capture) missed(err error) error {
	if errors.Is(err, source.ErrReplaced) && v.Gen.Summary() == nil && v.c.opt.Single == nil {
		v.c.retire(v)
	}
	return err
}

// unpacked waits until an archive has been read to its end, since a later member may replace any earlier one.
func (v *capture) unpacked(ctx context.Context, who source.Identity) error {
	root, err := v.Gen.Node(cache.Root)
	if err != nil || root.Listed {
		return err
	}
	v.c.mu.Lock()
	failure, paused := v.failure, time.Now().Before(v.notBefore)
	v.c.mu.Unlock()
	// An archive that is no good is not read again for each lookup, unless it is another by now.
	if paused && fault.Of(failure) == fault.Other {
		changed, err := v.Changed(ctx, who, source.Demand)
		if changed {
			return v.missed(fault.Differs.Errorf("%s %w", v, source.ErrReplaced))
		}
		return cmp.Or(err, failure)
	}
	err = v.fill(ctx, order{who: who, why: "read through the mount", job: true, polite: true, listing: true})
	if root, _ = v.Gen.Node(cache.Root); root.Listed {
		return nil
	}
	return v.missed(err)
}

func (v *capture) Stall() (end func()) { return v.Source.Stall() }

func (v *capture) Lookup(ctx context.Context, caller fusefs.Caller, dir uint64, name string) (cache.Node, error) {
	who := v.c.identity(caller, v.gate)
	if v.IsArchive() {
		if err := v.unpacked(ctx, who); err != nil {
			return cache.Node{}, err
		}
		return v.Gen.Lookup(dir, name)
	}
	n, err := v.Version.Lookup(ctx, who, dir, name)
	return n, v.missed(err)
}

func (v *capture) List(ctx context.Context, caller fusefs.Caller, dir uint64) error {
	who := v.c.identity(caller, v.gate)
	if v.IsArchive() {
		return v.unpacked(ctx, who)
	}
	return v.missed(v.Version.List(ctx, who, dir))
}

func (v *capture) Open(ctx context.Context, caller fusefs.Caller, n *cache.Node) error {
	return v.missed(v.Check(ctx, v.c.identity(caller, v.gate), n))
}

func (v *capture) Read(ctx context.Context, caller fusefs.Caller, n *cache.Node, piece int64, dst []byte, off int) error {
	who := v.c.identity(caller, v.gate)
	err := v.Version.Read(ctx, who, n, piece, dst, off)
	if err == nil {
		v.warmUp(who, n)
	}
	return v.missed(err)
}
