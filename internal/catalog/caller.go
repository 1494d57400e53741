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

// isOperator reports whether a request acts as the daemon's own user, which on a shared node is root.
func isOperator(who source.Identity) bool { return who.UID == source.Self().UID }

// actor returns whom a request acts as.
func (c *Catalog) actor(ctx context.Context, caller Caller, a api.Actor) (source.Identity, error) {
	who := caller.Identity
	if a.User != "" {
		named, err := c.lookUpUser(ctx, caller, a.User)
		mayActForOthers := who.UID == 0 && c.shared
		switch {
		case err != nil:
			return who, err
		case named.UID != who.UID && !mayActForOthers:
			return who, fault.Permission.Errorf("only root may act for another user, and only on a daemon that root runs")
		case who.UID == 0:
			who = named
			if len(who.Groups) == 0 { // an account has at least its primary group
				c.log.Warn("acting without supplementary groups for a user whom the name service does not know; check `id UID`", "uid", who.UID)
			}
			if a.GID != nil {
				who.GID = *a.GID
			}
		}
	}
	if !c.shared {
		return source.Self(), nil
	}
	return who, nil
}

// lookUpUser starts a program, so users other than root take turns.
func (c *Catalog) lookUpUser(ctx context.Context, caller Caller, name string) (source.Identity, error) {
	if caller.UID != 0 {
		if err := c.userLookups.Acquire(ctx, 1); err != nil {
			return source.Identity{}, err
		}
		defer c.userLookups.Release(1)
	}
	return source.UserIdentity(ctx, name)
}

// begin returns whom a request acts as, and what it is about.
func (c *Catalog) begin(ctx context.Context, caller Caller, req api.RefRequest) (source.Identity, target, error) {
	who, err := c.actor(ctx, caller, req.Actor)
	if err != nil {
		return who, target{}, err
	}
	t, err := c.resolveChecked(ctx, who, req.Ref)
	return who, t, err
}
