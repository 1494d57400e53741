package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const pinPrefix = "pin-"

// pin holds a version, or with no version whichever generation of unversioned data is the newest.
type pin struct {
	Format  int             `json:"format"`
	Dataset text.Raw        `json:"dataset"`
	Version text.Raw        `json:"version"`
	Who     source.Identity `json:"who"`
}

// loadHolds reads the leases and pins. One that is damaged is reported, and left where it is.
func (c *Catalog) loadHolds() error {
	leases, err := c.store.Notes(leasePrefix)
	pins, failed := c.store.Notes(pinPrefix)
	if err = errors.Join(err, failed); err != nil {
		return err
	}
	for i, name := range append(leases, pins...) {
		var l lease
		var p pin
		data, err := c.store.Note(name)
		if err == nil {
			err = errors.Join(json.Unmarshal(data, &l), json.Unmarshal(data, &p))
		}
		if err := checkFormat(l.Format, name); err != nil {
			return err
		}
		switch {
		case err != nil:
			c.log.Error("ignoring a damaged lease or pin", "file", name, "error", err)
		case i < len(leases):
			c.leases[l.leaseKey] = &l
		default:
			c.pins[source.Name{Dataset: string(p.Dataset), Version: string(p.Version)}] = p.Who
		}
	}
	return nil
}

// standsFor reports whether a name without a version means v: it is the newest
// generation of unversioned data, or the newest that is complete. The caller holds mu.
func (c *Catalog) standsFor(v *capture) bool {
	for name, other := range c.current {
		if name.Dataset == v.Dataset && other.Gen.Summary() != nil && source.CompareVersions(name.Version, v.Name.Version) > 0 {
			return false
		}
	}
	return !v.Source.Versioned()
}

func (c *Catalog) pinnedLocked(v *capture) bool {
	_, named := c.pins[v.Name]
	_, whole := c.pins[source.Name{Dataset: v.Dataset}]
	return named || whole && c.standsFor(v)
}

// Pin keeps a version from eviction, and has it staged if it is not.
func (c *Catalog) Pin(ctx context.Context, caller Caller, req api.RefRequest) (api.Status, error) {
	if err := caller.Operator("pin"); err != nil {
		return api.Status{}, err
	}
	who, t, err := c.begin(ctx, caller, req)
	if err != nil {
		return api.Status{}, err
	}
	v, err := c.acquire(ctx, who, t)
	if err != nil {
		return api.Status{}, err
	}
	defer v.unhold()
	if t.fingerprint != "" {
		t.Name = v.Name
	}
	data, err := json.Marshal(pin{recordFormat, text.Raw(t.Dataset), text.Raw(t.Version), who})
	c.saving.Lock()
	defer c.saving.Unlock()
	if err == nil {
		err = c.store.SaveNote(noteName(pinPrefix, t.Dataset, t.Version), data)
	}
	if err != nil {
		return api.Status{}, err
	}
	c.mu.Lock()
	c.pins[t.Name] = who
	c.mu.Unlock()
	if !v.Gen.Ready() {
		v.start(order{who: who, why: "pinned", job: true})
	}
	return v.status(who), nil
}

// Unpin lets a version be evicted again. One that is not pinned is no error.
func (c *Catalog) Unpin(ctx context.Context, caller Caller, req api.RefRequest) (api.Status, error) {
	if err := caller.Operator("unpin"); err != nil {
		return api.Status{}, err
	}
	who, t, err := c.begin(ctx, caller, req)
	if err != nil {
		return api.Status{}, err
	}
	v, names := c.local(t), []source.Name{t.Name}
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mu.Lock()
	if v != nil && c.standsFor(v) {
		names = []source.Name{v.Name, {Dataset: v.Dataset}}
	}
	c.mu.Unlock()
	for _, name := range names {
		if err := c.store.DeleteNote(noteName(pinPrefix, name.Dataset, name.Version)); err != nil {
			return api.Status{}, err
		}
		c.mu.Lock()
		delete(c.pins, name)
		c.mu.Unlock()
	}
	return c.describe(ctx, who, t)
}

// restorePins stages pinned versions that have no generation, as after the loss of an unfinished one.
func (c *Catalog) restorePins() {
	c.mu.Lock()
	pins := make(map[source.Name]source.Identity, len(c.pins))
	for name, who := range c.pins {
		pins[name] = who
	}
	c.mu.Unlock()
	for name, who := range pins {
		t := target{Name: name}
		v := c.local(t)
		if v == nil {
			ctx, cancel := context.WithTimeout(c.ctx, askLimit)
			var err error
			if t.src, t.path, err = c.sourceOf(ctx, who, name.Dataset); err == nil {
				v, err = c.ensure(ctx, who, t)
			}
			if cancel(); err != nil {
				c.log.Warn("cannot stage a pinned version", "version", refOf(name), "error", err)
				continue
			}
		}
		if !v.Gen.Ready() && v.due(time.Now()) {
			v.start(order{who: who, why: "pinned"})
		}
	}
}
