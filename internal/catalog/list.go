package catalog

import (
	"context"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"stagefs/internal/api"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// List describes what the sources offer beside what is local.
func (c *Catalog) List(ctx context.Context, caller Caller, req api.ListRequest) (api.StatusList, error) {
	list, dataset := api.StatusList{Versions: []api.Status{}}, strings.TrimRight(string(req.Dataset), "/")
	who, err := c.actor(ctx, caller, req.Actor)
	if err != nil {
		return list, err
	}
	offers, failures := c.offers(ctx, who, dataset)
	local, unjudged := c.visible(ctx, who, dataset, offers)
	if unjudged != nil {
		failures = append(failures, unjudged)
	}
	if dataset != "" && len(offers)+len(local) == 0 {
		t, err := c.resolve(ctx, who, req.Dataset)
		if err != nil {
			return list, err
		}
		s, err := c.describe(ctx, who, c.asMounted(t))
		list.Versions = []api.Status{s}
		return withTags(list, req.Tags), err
	}
	for _, g := range local {
		list.Versions = append(list.Versions, g.status(who, withLeases))
	}
	absent, more := c.describeOffers(ctx, who, offers)
	for _, err := range append(failures, more...) {
		list.Warnings = append(list.Warnings, text.Raw(err.Error()))
	}
	for _, s := range absent {
		// A version that is only partly local has its tags from the source.
		if i := slices.Index(local, c.local(target{Name: nameOf(&s)})); i >= 0 {
			list.Versions[i].Tags = s.Tags
		} else {
			list.Versions = append(list.Versions, s)
		}
	}
	slices.SortFunc(list.Versions, func(a, b api.Status) int { return source.CompareNames(nameOf(&a), nameOf(&b)) })
	c.markLatest(ctx, who, offers, list.Versions)
	return withTags(list, req.Tags), nil
}

// withTags keeps the versions that have all the tags. It warns of those whose tags cannot be read, since they may have been meant.
func withTags(list api.StatusList, tags []string) api.StatusList {
	for _, s := range list.Versions {
		if problem, bad := s.Tags[tagsError]; bad && len(tags) > 0 {
			list.Warnings = append(list.Warnings, text.Raw("cannot read the tags of "+text.Printable(s.Source)+": "+problem))
		}
	}
	list.Versions = slices.DeleteFunc(list.Versions, func(s api.Status) bool {
		return slices.ContainsFunc(tags, func(want string) bool {
			key, value, compare := strings.Cut(want, "=")
			have, ok := s.Tags[strings.TrimSpace(key)]
			return !ok || compare && have != strings.TrimSpace(value)
		})
	})
	return list
}

func nameOf(s *api.Status) source.Name {
	return source.Name{Dataset: string(s.Dataset), Version: string(s.Version)}
}

// describeOffers describes the offers that are not local, and that who may read.
func (c *Catalog) describeOffers(ctx context.Context, who source.Identity, offers []target) (found []api.Status, failures []error) {
	ctx, cancel := context.WithTimeout(ctx, 4*askLimit)
	defer cancel()
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(32)
	first := map[string]*source.Source{}
	for _, t := range offers {
		if other, ok := first[t.Dataset]; !ok {
			first[t.Dataset] = t.src
		} else if other != t.src && other != nil {
			mu.Lock()
			failures = append(failures, offeredTwice(other, t.src, t.Dataset))
			mu.Unlock()
			first[t.Dataset] = nil
		}
		if g := c.local(t); g != nil && (g.frozen() || g.guard.Admit(ctx, who) != nil) {
			continue
		}
		group.Go(func() error {
			s, err := c.describeAtSource(ctx, who, t)
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				found = append(found, s)
			} else if unavailable(err) && len(failures) < 8 {
				failures = append(failures, err)
			}
			return nil
		})
	}
	_ = group.Wait()
	return found, failures
}

// markLatest marks the version that each dataset's name alone means.
func (c *Catalog) markLatest(ctx context.Context, who source.Identity, offers []target, versions []api.Status) {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	var group errgroup.Group
	group.SetLimit(32)
	var latest sync.Map
	for _, t := range slices.CompactFunc(slices.Clone(offers), func(a, b target) bool { return a.Dataset == b.Dataset }) {
		group.Go(func() error {
			t.Version = ""
			if t.src.Versioned() && c.pickVersion(ctx, who, &t) == nil {
				latest.Store(t.Name, true)
			}
			return nil
		})
	}
	_ = group.Wait()
	for i := range versions {
		_, versions[i].Latest = latest.Load(nameOf(&versions[i]))
	}
}
