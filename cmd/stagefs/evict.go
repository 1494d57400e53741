package main

import (
	"github.com/urfave/cli/v2"

	"stagefs/internal/api"
	"stagefs/internal/units"
)

func evictCommand() *cli.Command {
	return &cli.Command{
		Name:      "evict",
		Usage:     "drop a version's local data",
		ArgsUsage: "REF",
		Description: `The path goes on working, by reading from the source. A version that is pinned,
leased or open stays, with exit code 4.

Examples:
  stagefs evict imagenet@v2 --dry-run
  stagefs evict imagenet@v2`,
		Flags:  clientFlags(toggle("dry-run", "only say how much would be freed"), userFlag()),
		Action: runEvict,
	}
}

func runEvict(c *cli.Context) error {
	req, err := refRequest(c, 1)
	if err != nil {
		return err
	}
	evicted, err := connect(c).Evict(c.Context, api.EvictRequest{RefRequest: req, DryRun: c.Bool("dry-run")})
	if err != nil {
		return err
	}
	return report(c, evicted, func(p *page) {
		name, size := title(evicted.Dataset, evicted.Version), units.Size(evicted.FreedBytes)
		if evicted.DryRun {
			p.line("evicting %s would free %s", name, size)
		} else {
			p.line("evicted %s, which freed %s", name, size)
		}
	})
}
