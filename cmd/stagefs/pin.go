package main

import (
	"context"

	"github.com/urfave/cli/v2"

	"stagefs/internal/api"
)

func pinCommand() *cli.Command {
	return &cli.Command{
		Name:      "pin",
		Usage:     "keep a version from eviction until it is unpinned",
		ArgsUsage: "REF",
		Description: `Pins are for the daemon's own user. Others hold a version with a lease.

Examples:
  stagefs pin imagenet@v3`,
		Flags:  clientFlags(userFlag()),
		Action: pinAction("pinned", (*api.Client).Pin),
	}
}

func unpinCommand() *cli.Command {
	return &cli.Command{
		Name:      "unpin",
		Usage:     "let a pinned version be evicted again",
		ArgsUsage: "REF",
		Description: `Examples:
  stagefs unpin imagenet@v3`,
		Flags:  clientFlags(userFlag()),
		Action: pinAction("unpinned", (*api.Client).Unpin),
	}
}

func pinAction(done string, send func(*api.Client, context.Context, api.RefRequest) (api.Status, error)) cli.ActionFunc {
	return func(c *cli.Context) error {
		req, err := refRequest(c, 1)
		if err != nil {
			return err
		}
		v, err := send(connect(c), c.Context, req)
		if err != nil {
			return err
		}
		return report(c, v, func(p *page) { p.line("%s %s (%s)", done, title(v.Dataset, v.Version), v.State) })
	}
}
