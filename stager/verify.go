package stager

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"stagefs/cache"
	"stagefs/internal/buffer"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

const maxProblems = 1000

// Checks says how to verify a generation.
type Checks struct {
	Who      source.Identity
	Priority source.Priority
	// Source also compares the listing and the content with the source.
	Source bool
	// Repair fetches damaged pieces again.
	Repair bool
	// Pace, if set, bounds the bytes read each second. Its burst is at least a piece.
	Pace *rate.Limiter
}

// Problem is a file that is not as it should be.
type Problem struct {
	Path, What string
	Repaired   bool
}

// Report is the outcome of Verify.
type Report struct {
	Files, Bytes, Bad, Repaired int64
	Problems                    []Problem // the first thousand
}

// checkPiece reads a local piece from the disk, and compares it with both its checksums.
func (v *Version) checkPiece(w *want) error {
	buf := buffer.Take(w.length())
	defer buffer.Give(buf)
	data := (*buf)[:w.length()]
	if err := v.Gen.ReadPiece(w.node, w.index, data, 0); err != nil {
		return err
	}
	if _, ok := w.matches(data, 0); !ok {
		v.Gen.SetDamaged()
		return fmt.Errorf("%w: wrong hash", cache.ErrDamaged)
	}
	return nil
}

type verifier struct {
	*Version
	Checks
	mu       sync.Mutex
	report   Report
	unhealed int // damaged locally, and not repaired
}

// Verify checks all local data. If none is left damaged, the generation is no longer Damaged.
func (v *Version) Verify(ctx context.Context, checks Checks) (Report, error) {
	c := &verifier{Version: v, Checks: checks}
	if v.IsArchive() && checks.Repair {
		return c.repairArchive(ctx)
	}
	report, err := c.pass(ctx)
	// Only a pass during which nobody saw damage shows that all is good.
	for tries := 0; tries < 2 && err == nil && c.unhealed == 0 && v.Gen.Damaged(); tries++ {
		checks.Source = false
		c = &verifier{Version: v, Checks: checks}
		_, err = c.pass(ctx)
	}
	return report, err
}

func (c *verifier) pass(ctx context.Context) (Report, error) {
	v, checks, sightings := c.Version, c.Checks, c.Gen.Sightings()
	v.Gen.Reopen()
	group, gctx := errgroup.WithContext(ctx)
	group.SetLimit(32)
	if checks.Pace != nil {
		group.SetLimit(1)
	}
	err := v.Gen.Walk(func(path string, _ uint64, e *cache.Entry) error {
		if n := e.Node; n.IsFile() && !n.Stale && (e.Cookie == n.Serial || v.IsArchive()) {
			group.Go(func() error { return c.checkFile(gctx, path, &n) })
		}
		return gctx.Err()
	})
	if failed := group.Wait(); failed != nil {
		err = failed
	}
	if err == nil && checks.Source {
		err = v.Survey(ctx, checks.Who, checks.Priority, func(path string, change Change) error {
			path = cmp.Or(path, ".")
			if change != Touched && !slices.ContainsFunc(c.report.Problems, func(p Problem) bool { return p.Path == path }) {
				c.note(Problem{Path: path, What: string(change)})
			}
			return nil
		})
	}
	if err == nil && c.unhealed == 0 {
		if err = v.Gen.Checkpoint(); err == nil {
			v.Gen.SetSound(sightings)
		}
	}
	slices.SortFunc(c.report.Problems, func(a, b Problem) int { return strings.Compare(a.Path, b.Path) })
	return c.report, err
}

// repairArchive mends all damage in one pass over the stream.
func (c *verifier) repairArchive(ctx context.Context) (Report, error) {
	c.Repair = false
	before, err := c.Verify(ctx, c.Checks)
	if err != nil || !c.Gen.Damaged() {
		return before, err
	}
	r := &run{Version: c.Version, Plan: Plan{Who: c.Who, Priority: func() source.Priority { return c.Priority }}}
	stream, abort := context.WithCancelCause(ctx)
	r.abort = abort
	defer abort(nil)
	if err := r.unpack(stream, true); fault.Of(err) == fault.Unavailable {
		return before, err
	}
	after, err := c.Verify(ctx, c.Checks)
	before.Repaired = before.Bad - after.Bad
	for i := range before.Problems {
		p := &before.Problems[i]
		p.Repaired = !slices.Contains(after.Problems, *p)
	}
	return before, err
}

func (c *verifier) note(p Problem) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.report.Bad++
	if p.Repaired {
		c.report.Repaired++
	}
	if len(c.report.Problems) < maxProblems {
		c.report.Problems = append(c.report.Problems, p)
	}
}

func (c *verifier) checkFile(ctx context.Context, path string, n *cache.Node) error {
	var damage, unhealed, differs error
	var bytes int64
	r := source.Request{Who: c.Who, Priority: c.Priority}
	// First, so that the pieces are checked in the file that will be on the disk.
	if n.Large() && !c.Gen.SizeIsRight(n) {
		damage = fmt.Errorf("%w: its file is missing or has the wrong size", cache.ErrDamaged)
		if !c.Repair || c.Gen.RestoreSize(n) != nil {
			unhealed = damage
		}
	}
	for i := range manifest.Pieces(n.Size) {
		w, err := c.want(n, i)
		if err == nil && c.Pace != nil && w.piece.Local && !w.piece.Zero {
			err = c.Pace.WaitN(ctx, max(w.length(), manifest.BlockSize))
		}
		if err = errors.Join(err, ctx.Err()); err != nil {
			return err
		} else if !w.piece.Local {
			continue
		}
		bytes += int64(w.length())
		if err = c.checkPiece(&w); errors.Is(err, cache.ErrDamaged) {
			damage = err
			if c.Repair {
				if err = c.heal(ctx, r, &w); fault.Of(err) == fault.Unavailable {
					return err
				}
			}
			if err != nil {
				unhealed = err
			}
		} else if err != nil && !errors.Is(err, cache.ErrNotLocal) { // it was shed just now
			return err
		}
		if c.Source && differs == nil && !c.IsArchive() {
			differs = c.compare(ctx, r, &w)
			if differs != nil && !moved(differs) {
				return differs
			}
		}
	}
	c.mu.Lock()
	c.report.Files, c.report.Bytes = c.report.Files+1, c.report.Bytes+bytes
	if unhealed != nil {
		c.unhealed++
	}
	c.mu.Unlock()
	switch {
	case unhealed != nil:
		c.note(Problem{Path: path, What: unhealed.Error()})
	case differs != nil:
		c.note(Problem{Path: path, What: string(Modified)})
	case damage != nil:
		c.note(Problem{Path: path, What: damage.Error(), Repaired: true})
	}
	return nil
}

// heal fetches a damaged piece again, and reads it back.
func (c *verifier) heal(ctx context.Context, r source.Request, w *want) error {
	_, err := c.share(ctx, r, w.flightKey(), func(ctx context.Context, f *flight) error {
		return c.fetch(ctx, r, f, w.node, true)
	})
	if err != nil {
		return err
	}
	return c.checkPiece(w)
}

// compare reads a piece from the source's own file, and compares it with the recorded checksum.
func (c *verifier) compare(ctx context.Context, r source.Request, w *want) error {
	where, err := c.Where(w.node.Serial)
	if err != nil {
		return err
	}
	s := c.checkingSink(*w, 0, w.length())
	err = c.readFile(ctx, r, s, where.Real)
	if !moved(err) {
		return err
	}
	// A NAS that is not mounted looks like a deletion.
	down := c.do(ctx, r, func() error { return c.tree.Replaced(&c.Root) })
	if fault.Of(down) == fault.Unavailable {
		return down
	}
	return c.readFile(ctx, r, s, where.Real)
}
