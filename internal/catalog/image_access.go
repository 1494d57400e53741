package catalog

import (
	"context"
	"fmt"

	"stagefs/internal/access"
	"stagefs/internal/present"
)

// WhyNoImage returns why an image would not keep the permissions of the generation's top directory, or "".
func (g *generation) WhyNoImage() string { return g.guard.WhyNoImage() }

// AdmitImage is WhyNoImage for an image that is ready to be attached. It may wait a few seconds for the source.
func (g *generation) AdmitImage(ctx context.Context) string {
	g.imagesBegun.Add(1)
	why := g.guard.AdmitImage(ctx)
	if why != "" && g.WhyNoImage() != "" { // or else it was only called off
		g.c.log.Warn("an image would not keep a version's permissions; a FUSE mount serves it", "version", g.String(), "reason", why)
	}
	return why
}

func (g *generation) imageHooks() access.ImageHooks {
	return access.ImageHooks{
		Above: func() *access.Gate { return g.c.layout.gateOf(g.name.Dataset) },
		Drop:  g.dropImageFor,
	}
}

// dropImageFor takes away an image that does not keep the permissions.
func (g *generation) dropImageFor(uid uint32, why string) error {
	wasAttached := g.view.Mode() == present.Image
	err := g.view.DropImage()
	if err != nil {
		g.c.log.Error("cannot take a version's image away, so a user may be refused its dataset", "version", g.String(), "uid", uid, "reason", why, "error", err)
	} else if wasAttached {
		g.c.log.Warn("detached a version's image; a FUSE mount serves it", "version", g.String(), "uid", uid, "reason", why)
	}
	return err
}

// recheckImage returns nil if the source's present permissions hold for all who can reach an image of the generation.
// An image that only its path leads to stays, since the dataset's gate asks about each user again.
func (g *generation) recheckImage() error {
	var err error
	switch {
	case !g.inherited && g.imagesBegun.Load() == 0:
	case g.view.Mode() != present.Image || g.guard.JudgesAll():
		err = g.view.WithdrawImage()
	default:
		mayHaveEarlier := g.inherited || g.imagesBegun.Load() > 1
		err = g.view.CheckImageGated(mayHaveEarlier)
	}
	if err != nil {
		return fmt.Errorf("the earlier permissions of %s may still apply: %w; end the containers and processes that use it, and run recheck again", g, err)
	}
	return nil
}

// guardsOf returns the guards of a dataset's generations in every state, since a retired one's image stays at its
// path for a moment.
func (c *Catalog) guardsOf(dataset string) (guards []*access.Guard) {
	for _, g := range c.generationsOf(dataset) {
		guards = append(guards, g.guard)
	}
	return guards
}
