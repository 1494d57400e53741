package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/loader"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

const maxWorkers = 1024

func benchCommand() *cli.Command {
	return &cli.Command{
		Name:      "bench",
		Usage:     "read a version as a dataloader does, from the source and from the mount",
		ArgsUsage: "REF",
		Description: `Both sides read the same files in the same order, as you, until the epochs are over
or the duration is. It stages nothing itself, so run "stagefs stage" first.

Examples:
  stagefs bench imagenet@v3
  stagefs bench imagenet@v3 --workers 16 --batch-size 256 --compute 120ms --cold`,
		Flags: clientFlags(
			preset("workers", "8", "read with `N` workers"),
			preset("batch-size", "32", "put `N` samples in a batch"),
			preset("compute", "0", "let the trainer spend `DURATION` on a batch"),
			preset("epochs", "1", "read the files `N` times"),
			preset("duration", "10s", "read each side for at most `DURATION`"),
			preset("files", "100000", "use at most `N` of the files"),
			preset("seed", "1", "shuffle by the seed `N`"),
			option("read-size", "take `SIZE` from a random place in a file as a sample (default: the whole file)"),
			&cli.BoolFlag{Name: "shuffle", Value: true, Usage: "read in random order; --shuffle=false reads by name"},
			toggle("cold", "drop each sample from this machine's page cache before reading it"),
		),
		Action: runBench,
	}
}

// countUpTo parses a whole number from 1 to most.
func countUpTo(most int64) func(string) (int, error) {
	return func(s string) (int, error) {
		n, err := units.ParseCount(s)
		if err == nil && (n < 1 || n > most) {
			err = fmt.Errorf("%q is not between 1 and %s", s, units.Count(most))
		}
		return int(n), err
	}
}

func someTime(s string) (time.Duration, error) {
	d, err := units.ParseDuration(s)
	if err == nil && d == 0 {
		err = errors.New("must be more than 0")
	}
	return d, err
}

// within gives f a context that ends after limit.
func within[T any](ctx context.Context, limit time.Duration, f func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return f(ctx)
}

// statusPatience bounds a question to the daemon that may need the NAS.
const statusPatience = 15 * time.Second

func statusOf(ctx context.Context, client *api.Client, req api.RefRequest) (api.Status, error) {
	list, err := within(ctx, statusPatience, func(ctx context.Context) (api.StatusList, error) { return client.Status(ctx, req) })
	if err != nil {
		return api.Status{}, err
	}
	if len(list.Versions) != 1 {
		return api.Status{}, fault.Other.Errorf("the daemon described %d versions for %s", len(list.Versions), text.Printable(req.Ref))
	}
	return list.Versions[0], nil
}

// benchSide is the measurement of one path.
type benchSide struct {
	Path text.Raw `json:"path"`
	loader.Reads
	StatsPerSecond float64 `json:"stats_per_second"`
}

type benchResult struct {
	Dataset text.Raw   `json:"dataset"`
	Version text.Raw   `json:"version"`
	State   api.State  `json:"state"`
	Files   int        `json:"files"`
	Source  *benchSide `json:"source"` // nil for an archive, and when the source fails
	Mount   *benchSide `json:"mount"`
}

func runBench(c *cli.Context) error {
	req, err := refRequest(c, 1)
	pattern := loader.Pattern{
		Workers:   parsed(c, "workers", countUpTo(maxWorkers), &err),
		BatchSize: parsed(c, "batch-size", countUpTo(1e6), &err),
		Compute:   parsed(c, "compute", units.ParseDuration, &err),
		Epochs:    parsed(c, "epochs", countUpTo(1e6), &err),
		Seed:      uint64(parsed(c, "seed", units.ParseCount, &err)),
		ReadBytes: parsed(c, "read-size", units.ParseSize, &err),
		Shuffle:   c.Bool("shuffle"), Cold: c.Bool("cold"),
	}
	limit, keep := parsed(c, "duration", someTime, &err), parsed(c, "files", countUpTo(1e7), &err)
	if err != nil {
		return err
	}
	v, err := statusOf(c.Context, connect(c), req)
	if err != nil {
		return err
	}
	if v.State != api.Ready {
		say("warning: %s is %s, so the mount's figures include misses", title(v.Dataset, v.Version), v.State)
	}
	listing, err := within(c.Context, max(limit/2, time.Second), func(ctx context.Context) (loader.Listing, error) {
		return loader.List(ctx, string(v.Path), keep)
	})
	if err != nil {
		return err
	}
	// That a version is an archive may be known only now.
	now, err := statusOf(c.Context, connect(c), req)
	if err != nil {
		return err
	}
	result := benchResult{Dataset: v.Dataset, Version: v.Version, State: v.State, Files: len(listing.Paths)}
	var sourceErr error
	if now.Origin == "archive" {
		say("the source is an archive, which a dataloader cannot read file by file: measuring the mount alone")
	} else {
		result.Source, sourceErr = measureSide(c.Context, v.Source, listing.Paths, pattern, limit)
	}
	if result.Mount, err = measureSide(c.Context, v.Path, listing.Paths, pattern, limit); err != nil {
		return err
	}
	return errors.Join(sourceErr, report(c, result, func(p *page) {
		p.line("%s: %s, %s, batches of %d, %s of compute a batch", title(v.Dataset, v.Version),
			units.Plural(int64(result.Files), "file"), units.Plural(int64(pattern.Workers), "worker"), pattern.BatchSize, units.Duration(pattern.Compute))
		p.line("")
		p.table(benchRows(result))
		if pattern.Compute == 0 {
			p.line("\nWithout --compute the trainer does nothing but wait.")
		}
	}))
}

func measureSide(ctx context.Context, root text.Raw, paths []string, pattern loader.Pattern, limit time.Duration) (*benchSide, error) {
	// The stats come first, while the reads have not yet cached the attributes.
	stats, err := within(ctx, max(limit/5, time.Second), func(ctx context.Context) (loader.Stats, error) {
		return loader.Stat(ctx, string(root), paths, pattern.Workers)
	})
	if err != nil {
		return nil, err
	}
	reads, err := within(ctx, limit, func(ctx context.Context) (loader.Reads, error) {
		return loader.Read(ctx, string(root), paths, pattern)
	})
	if err != nil {
		return nil, err
	}
	if reads.Errors > 0 {
		say("warning: %s under %s failed", units.Plural(reads.Errors, "read"), text.Printable(root))
	}
	return &benchSide{root, reads, stats.PerSecond}, nil
}

func benchRows(r benchResult) [][]string {
	count := func(n float64) string { return units.Count(int64(n + 0.5)) }
	rows := [][]string{{"", "SOURCE", "MOUNT", "MOUNT/SOURCE"}}
	add := func(name string, format func(float64) string, of func(*benchSide) float64) {
		row := []string{name, "-", format(of(r.Mount)), "-"}
		if r.Source != nil {
			row[1] = format(of(r.Source))
			if of(r.Source) > 0 {
				row[3] = fmt.Sprintf("%.2fx", of(r.Mount)/of(r.Source))
			}
		}
		rows = append(rows, row)
	}
	add("files/s", count, func(s *benchSide) float64 { return s.FilesPerSecond })
	add("MB/s", func(n float64) string { return fmt.Sprintf("%.1f", n/1e6) }, func(s *benchSide) float64 { return s.BytesPerSecond })
	add("stats/s", count, func(s *benchSide) float64 { return s.StatsPerSecond })
	add("p50", units.Seconds, func(s *benchSide) float64 { return s.P50Seconds })
	add("p95", units.Seconds, func(s *benchSide) float64 { return s.P95Seconds })
	add("p99", units.Seconds, func(s *benchSide) float64 { return s.P99Seconds })
	add("stalled", units.Percent, func(s *benchSide) float64 { return s.StalledShare })
	return rows
}
