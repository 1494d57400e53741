package catalog

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"strings"
	"time"

	"stagefs/internal/fault"
	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const (
	currentLink = "current"
	// latestFor is how long the mount's link "latest" stands before the source is asked again.
	latestFor = 5 * time.Second
)

// latestVersion is what a dataset's name alone, or DATASET/current, meant when it was last resolved.
type latestVersion struct {
	version string
	at      time.Time
}

func (c *Catalog) lastLatest(dataset string) latestVersion {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.latest[dataset]
}

func (c *Catalog) setLatest(dataset, version string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.latest[dataset] = latestVersion{version, c.opt.Now()}
}

// forgetLatest drops the answers that have run out and that no local version could use in an outage.
func (c *Catalog) forgetLatest() {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.latest, func(dataset string, l latestVersion) bool {
		return c.since(l.at) > latestFor && len(c.table.Of(dataset)) == 0
	})
}

// pickVersion replaces "latest", or no version, by the one that it means now.
func (c *Catalog) pickVersion(ctx context.Context, who source.Identity, t *target) error {
	switch {
	case t.src.Versioned() && (t.Version == "" || t.Version == source.Latest):
		return c.pickLatest(ctx, who, t)
	case t.src.Versioned():
	case t.Version == currentLink || t.Version == source.Latest:
		t.Version = ""
	case t.Version != "" && !c.hadName(t.Name):
		return fault.NotFound.Errorf("%s has no versions, and no generation %s; leave out the @", text.Printable(t.Dataset), text.Printable(t.Version))
	}
	return nil
}

func (c *Catalog) pickLatest(ctx context.Context, who source.Identity, t *target) error {
	standIn := c.standInForLatest(who, t.Dataset)
	if standIn != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, fallbackAfter(t.src))
		defer cancel()
	}
	found, err := t.src.Newest(ctx, who, t.Dataset)
	t.Version = found.Version
	noneVisible := err == nil && found.Version == ""
	switch {
	case standIn != nil && (unavailable(err) || noneVisible):
		t.Version = standIn.name.Version
		t.warning = fmt.Sprintf("the source does not say which version is the latest; using %s, which is local", standIn)
	case noneVisible:
		return cmp.Or(t.src.Enter(ctx, who, t.Dataset),
			fault.NotFound.Errorf("the dataset %s has no version that you can see", text.Printable(t.Dataset)))
	case err != nil:
		return err
	case found.Dangling != "":
		t.warning = fmt.Sprintf("the link %s leads nowhere that you can reach; using the greatest version, %s",
			text.Printable(found.Dangling), text.Printable(found.Version))
	case found.Linked:
		t.byLatestLink = true
	}
	if found.PassedOver != "" {
		passed := fmt.Sprintf("%s looks newer than %s, but is neither a directory nor an archive that can be staged; unpack it, or name the version",
			text.Printable(found.PassedOver), text.Printable(t.Version))
		t.warning = strings.TrimPrefix(t.warning+"; "+passed, "; ")
	}
	c.setLatest(t.Dataset, t.Version)
	return nil
}

// copyCalledLatest returns what was staged while "latest" led to no other version, or nil. It hides the mount's link of that name.
func (c *Catalog) copyCalledLatest(dataset string) *generation {
	return c.current(source.Name{Dataset: dataset, Version: source.Latest})
}

// uncoverLatest lets the mount follow the source's link "latest", once a request that came by that link has been met.
func (c *Catalog) uncoverLatest(t target) {
	if g := c.copyCalledLatest(t.Dataset); g != nil && t.byLatestLink && t.Name != g.name {
		_ = c.retire(lifecycle.Evicted, g) // if it is held, a later request finds it free
	}
}

// asMounted is for a command that acts on what is here: MOUNT/DATASET/latest then means what that path serves.
func (c *Catalog) asMounted(t target) target {
	if g := c.copyCalledLatest(t.Dataset); g != nil && t.latestInMount && t.fingerprint == "" {
		t.Name = g.name
	}
	return t
}

// standInForLatest returns the local version to use if the source does not say: the last answer, or else the greatest that is ready.
func (c *Catalog) standInForLatest(who source.Identity, dataset string) (standIn *generation) {
	last := c.lastLatest(dataset).version
	for _, g := range c.versionsOf(dataset) {
		if !g.data.Ready() || g.fetcher.File != "" || !g.guard.KnownTo(who) {
			continue
		}
		standIn = g
		if g.name.Version == last {
			break
		}
	}
	return standIn
}
