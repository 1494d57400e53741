package main

import (
	"errors"

	"github.com/urfave/cli/v2"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/text"
)

func releaseCommand() *cli.Command {
	return &cli.Command{
		Name:      "release",
		Usage:     "end a lease, so that its versions may be evicted",
		ArgsUsage: "LEASE",
		Description: `Prints each version's hits and misses during the lease. Lease names are per user, so
root ends another user's with --user.

Examples:
  stagefs release eval
  stagefs release --job 48213`,
		Flags:  clientFlags(option("job", "end every lease of the Slurm job `ID`, in place of LEASE"), userFlag()),
		Action: runRelease,
	}
}

func parseLease(id string) (text.Raw, error) {
	if id == "" {
		return "", errors.New("the lease's name is empty (is a variable unset?)")
	}
	return text.Raw(id), nil
}

func runRelease(c *cli.Context) error {
	req := api.ReleaseRequest{Actor: actor(c), Job: c.String("job")}
	want := 1
	if req.Job != "" {
		want = 0
	}
	err := expectArgs(c, want, want)
	if err != nil {
		return err
	}
	if want == 1 {
		if req.Lease, err = parseLease(c.Args().First()); err != nil {
			return fault.Usage.Errorf("%w", err)
		}
	}
	released, err := connect(c).Release(c.Context, req)
	if err != nil {
		return err
	}
	released.Versions = listed(released.Versions)
	return report(c, released, func(p *page) {
		for _, v := range released.Versions {
			p.line("released %s: %s", title(v.Dataset, v.Version), v.Summary())
		}
	})
}
