package main

import "github.com/urfave/cli/v2"

func resolveCommand() *cli.Command {
	return &cli.Command{
		Name:      "resolve",
		Usage:     "print a reference that means the same data on every node",
		ArgsUsage: "REF",
		Description: `Run it once for a job. Unversioned data gets a fingerprint of its listing, and a
node that finds other data exits 9.

Examples:
  REF=$(stagefs resolve imagenet)
  srun --ntasks-per-node=1 stagefs stage "$REF"`,
		Flags: clientFlags(userFlag()),
		Action: func(c *cli.Context) error {
			req, err := refRequest(c, 1)
			if err != nil {
				return err
			}
			resolved, err := connect(c).Resolve(c.Context, req)
			if err != nil {
				return err
			}
			warn(resolved.Warnings)
			return report(c, resolved, func(p *page) { p.line("%s", resolved.Ref) })
		},
	}
}
