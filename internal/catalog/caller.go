package catalog

import (
	"context"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/source"
)

// Caller is the process at the other end of the control socket.
type Caller struct {
	source.Identity
	PID int
}

// Operator returns nil if the caller is root or the daemon's own user.
func (c Caller) Operator(action string) error {
	if c.UID != 0 && c.UID != source.Self().UID {
		return fault.Permission.Errorf("only an operator may %s; ask one, or use sudo", action)
	}
	return nil
}

// actor returns whom a request acts as.
func (c *Catalog) actor(ctx context.Context, caller Caller, a api.Actor) (source.Identity, error) {
	who := caller.Identity
	if a.User != "" {
		named, err := source.UserIdentity(ctx, a.User)
		switch {
		case err != nil:
			return who, err
		case named.UID != who.UID && (who.UID != 0 || !c.shared):
			return who, fault.Permission.Errorf("only root may act for another user, and only on a daemon that root runs")
		case who.UID == 0:
			if who = named; a.GID != nil {
				who.GID = *a.GID
			}
		}
	}
	if !c.shared {
		return source.Self(), nil
	}
	return who, nil
}

// begin returns whom a request acts as, and what it is about.
func (c *Catalog) begin(ctx context.Context, caller Caller, req api.RefRequest) (source.Identity, target, error) {
	who, err := c.actor(ctx, caller, req.Actor)
	if err != nil {
		return who, target{}, err
	}
	t, err := c.resolve(ctx, who, req.Ref)
	return who, t, err
}
