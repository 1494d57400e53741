package main

import (
	"context"
	"os"

	"github.com/urfave/cli/v2"

	"stagefs/internal/api"
	"stagefs/internal/source"
)

// actor returns whom --user names. Anyone but root can name only themselves, and then has their own groups.
func actor(c *cli.Context) api.Actor {
	user := c.String("user")
	if user != "" && os.Geteuid() == 0 && groupsUnknown(c.Context, user) {
		say("warning: this node cannot look up user %s, so this acts without supplementary groups: "+
			"if the data needs one, run the command as that user, or fix the name service so that `id %[1]s` works", user)
	}
	return api.Actor{User: user}
}

// groupsUnknown reports whether user is a number that has no account. A lookup that fails
// outright does so in the daemon too, which then refuses the request.
func groupsUnknown(ctx context.Context, user string) bool {
	who, err := source.UserIdentity(ctx, user)
	return err == nil && len(who.Groups) == 0
}
