package catalog

import (
	"context"
	"encoding/json"
	"maps"

	"stagefs/internal/api"
	"stagefs/internal/lifecycle"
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

// loadPins reads the pins. One that is damaged is reported, and left where it is.
func (c *Catalog) loadPins() error {
	files, err := c.store.Notes(pinPrefix)
	if err != nil {
		return err
	}
	for _, file := range files {
		var p pin
		data, err := c.store.Note(file)
		if err == nil {
			err = json.Unmarshal(data, &p)
		}
		switch {
		case p.Format > recordFormat:
			return newerFormat(file, p.Format, recordFormat)
		case err != nil:
			c.log.Error("ignoring a damaged pin", "file", file, "error", err)
		default:
			c.setPin(source.Name{Dataset: string(p.Dataset), Version: string(p.Version)}, &p.Who)
		}
	}
	return nil
}

// setPin pins a name, to be staged as who, or with nil unpins it.
func (c *Catalog) setPin(name source.Name, who *source.Identity) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.table.SetPin(lifecycle.Name(name), who != nil)
	if who != nil {
		c.pins[name] = *who
	} else {
		delete(c.pins, name)
	}
}

// storePin is setPin, once the change is durable.
func (c *Catalog) storePin(name source.Name, who *source.Identity) (err error) {
	c.noting.Lock()
	defer c.noting.Unlock()
	file := noteName(pinPrefix, name.Dataset, name.Version)
	if who == nil {
		err = c.store.DeleteNote(file)
	} else {
		var data []byte
		if data, err = json.Marshal(pin{recordFormat, text.Raw(name.Dataset), text.Raw(name.Version), *who}); err == nil {
			err = c.store.SaveNote(file, data)
		}
	}
	if err == nil {
		c.setPin(name, who)
	}
	return err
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
	ch, err := c.take(ctx, wish{who: who, purpose: lifecycle.Stage}, t)
	if err != nil {
		return api.Status{}, err
	}
	defer ch.release()
	g := ch.gen
	if t.fingerprint != "" {
		t.Name = g.name
	}
	if err := c.storePin(t.Name, &who); err != nil {
		return api.Status{}, err
	}
	c.uncoverLatest(t)
	g.markWanted()
	ready := g.data.Ready()
	if !ready {
		c.fillAfter(ch, order{who: who, why: "pinned", job: true})
	}
	s := g.status(who, withLeases)
	s.Warnings = append(raw(ch.warnings), s.Warnings...)
	if !ready && s.State != api.Ready {
		s.State, s.Error = api.Staging, nil
	}
	return s, nil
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
	t = c.asMounted(t)
	g, names := c.local(t), []source.Name{t.Name}
	if t.fingerprint != "" {
		if g, _, err = c.find(ctx, who, t); err != nil {
			return api.Status{}, err
		} else if g == nil {
			return c.describeAbsent(ctx, who, t)
		}
		defer g.release()
		names = []source.Name{g.name}
	}
	c.mu.Lock()
	if g != nil && c.table.StandsForDataset(g.id) {
		names = []source.Name{g.name, {Dataset: t.Dataset}}
	}
	c.mu.Unlock()
	// A directory called latest may have been pinned, and be a link to this version by now.
	latest := source.Name{Dataset: t.Dataset, Version: source.Latest}
	if t.byLatestLink && c.current(latest) != nil {
		names = append(names, latest)
	}
	for _, name := range names {
		if err := c.storePin(name, nil); err != nil {
			return api.Status{}, err
		}
	}
	return c.describe(ctx, who, t)
}

// restorePins stages pinned versions that are not ready, as after the loss of an unfinished one.
func (c *Catalog) restorePins(ctx context.Context) {
	c.mu.Lock()
	pins := maps.Clone(c.pins)
	c.mu.Unlock()
	for name, who := range pins {
		g, err := c.pinnedGeneration(ctx, who, name)
		if err != nil {
			c.log.Warn("cannot stage a pinned version", "version", refOf(name), "error", err)
		} else if !g.data.Ready() && g.due() {
			c.fillLater(g, order{who: who, why: "pinned"})
		}
	}
}

func (c *Catalog) pinnedGeneration(ctx context.Context, who source.Identity, name source.Name) (g *generation, err error) {
	t := target{Name: name}
	g = c.local(t)
	if g != nil {
		return g, nil
	}
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	if t.src, t.path, err = c.sourceOf(ctx, who, name.Dataset); err != nil {
		return nil, err
	}
	return c.lookAt(ctx, who, t)
}
