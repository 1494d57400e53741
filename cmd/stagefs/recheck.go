package main

import (
	"github.com/urfave/cli/v2"

	"stagefs/internal/text"
	"stagefs/internal/units"
)

func recheckCommand() *cli.Command {
	return &cli.Command{
		Name:      "recheck",
		Usage:     "apply the source's present permissions now",
		ArgsUsage: "[REF]",
		Description: `Run it after revoking access on the NAS. Without REF it covers every version.
It reaches containers too, and fails with the name of any version that it could not reach.

Examples:
  stagefs recheck
  stagefs recheck clinical@2024`,
		Flags: clientFlags(),
		Action: func(c *cli.Context) error {
			req, err := refRequest(c, 0)
			if err != nil {
				return err
			}
			r, err := connect(c).Recheck(c.Context, req)
			if err != nil {
				return err
			}
			r.PerUser = listed(r.PerUser)
			return report(c, r, func(p *page) {
				p.line("rechecked %s", units.Plural(int64(r.Versions), "version"))
				for _, name := range r.PerUser {
					p.line("%s: its permissions have changed, so the source judges each access until `stagefs stage --refresh`", text.Printable(name))
				}
			})
		},
	}
}
