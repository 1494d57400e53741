package main

import (
	"github.com/urfave/cli/v2"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/text"
)

func diffCommand() *cli.Command {
	return &cli.Command{
		Name:      "diff",
		Usage:     "list the files that were added, removed or changed between two versions",
		ArgsUsage: "REF REF",
		Description: `A path on the NAS means the source as it is now.

Examples:
  stagefs diff imagenet@v2 imagenet@v3
  stagefs diff imagenet@v3 /nas/datasets/imagenet/v3
  stagefs diff imagenet@v2 imagenet@v3 --json | jq '.changed | length'`,
		Flags:  clientFlags(toggle("exit-code", "exit 9 if the versions differ"), userFlag()),
		Action: runDiff,
	}
}

func runDiff(c *cli.Context) error {
	if err := expectArgs(c, 2, 2); err != nil {
		return err
	}
	refs, err := references(c.Args().Slice())
	if err != nil {
		return err
	}
	d, err := connect(c).Diff(c.Context, api.DiffRequest{Actor: actor(c), A: refs[0], B: refs[1]})
	if err != nil {
		return err
	}
	d.Added, d.Removed, d.Changed = listed(d.Added), listed(d.Removed), listed(d.Changed)
	err = report(c, d, func(p *page) {
		section := func(change string, paths []text.Raw) {
			for _, path := range paths {
				p.line("%-7s  %s", change, text.Printable(path))
			}
		}
		section("added", d.Added)
		section("removed", d.Removed)
		section("changed", d.Changed)
	})
	if err == nil && c.Bool("exit-code") && len(d.Added)+len(d.Removed)+len(d.Changed) > 0 {
		return exitStatus(fault.Differs)
	}
	return err
}
