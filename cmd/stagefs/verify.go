package main

import (
	"github.com/urfave/cli/v2"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

func verifyCommand() *cli.Command {
	return &cli.Command{
		Name:      "verify",
		Usage:     "check a version's local data against its checksums",
		ArgsUsage: "REF",
		Description: `Exits 9 if a file is bad and was not repaired.

Examples:
  stagefs verify imagenet@v3 --repair
  stagefs verify imagenet@v3 --source`,
		Flags: clientFlags(
			toggle("source", "also compare it with the source, which reads all of it from the NAS"),
			toggle("repair", "fetch damaged files again"),
			userFlag(),
		),
		Action: runVerify,
	}
}

func runVerify(c *cli.Context) error {
	ref, err := refRequest(c, 1)
	if err != nil {
		return err
	}
	req := api.VerifyRequest{RefRequest: ref, Source: c.Bool("source"), Repair: c.Bool("repair")}
	v, err := connect(c).Verify(c.Context, req)
	if err != nil {
		return err
	}
	name := title(v.Dataset, v.Version)
	v.Problems = listed(v.Problems)
	err = report(c, v, func(p *page) {
		for _, problem := range v.Problems {
			outcome := ""
			if problem.Repaired {
				outcome = " (repaired)"
			}
			p.line("%s: %s%s", text.Printable(problem.Path), harmless(problem.Problem), outcome)
		}
		if more := v.Bad - int64(len(v.Problems)); more > 0 {
			p.line("and %s more", units.Count(more))
		}
		p.line("%s: checked %s, %s; %s bad, %s repaired",
			name, units.Plural(v.Files, "file"), units.Size(v.Bytes), units.Count(v.Bad), units.Count(v.Repaired))
	})
	if err != nil || v.Bad <= v.Repaired {
		return err
	}
	fix := "`stagefs verify --repair` fetches damaged files again"
	if req.Source || req.Repair {
		fix = "if the source has changed, `stagefs stage --refresh` takes its present state"
	}
	return fault.Differs.Errorf("%s has %s; %s", name, units.Plural(v.Bad-v.Repaired, "bad file"), fix)
}
