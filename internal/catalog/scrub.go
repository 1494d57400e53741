package catalog

import (
	"slices"
	"time"

	"golang.org/x/time/rate"

	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/stager"
)

// scrubLoop slowly reads back each version, one at a time. It is what finds damage in files that are read by passthrough.
func (c *Catalog) scrubLoop() {
	for c.sleep(time.Second) {
		cfg := c.cfg()
		due := slices.DeleteFunc(c.versionsOf(""), func(v *capture) bool {
			return cfg.ScrubRate <= 0 || time.Since(v.record().Scrubbed) < cfg.ScrubAfter || v.Gen.Damaged() || v.staging() || v.Gen.Totals().LocalBytes == 0
		})
		if len(due) > 0 {
			v := slices.MinFunc(due, func(a, b *capture) int { return a.record().Scrubbed.Compare(b.record().Scrubbed) })
			v.scrub(rate.NewLimiter(rate.Limit(cfg.ScrubRate), manifest.PieceSize))
		}
	}
}

func (v *capture) scrub(pace *rate.Limiter) {
	c := v.c
	report, err := v.Verify(c.ctx, stager.Checks{Who: v.record().StagedBy, Priority: source.Background, Repair: true, Pace: pace})
	if c.ctx.Err() != nil {
		return
	} else if report.Bad > 0 || err != nil && !v.Gen.Evicted() && !v.Gen.Lost() {
		c.log.Error("the scrub found damage", "version", v.String(), "bad", report.Bad, "repaired", report.Repaired, "error", err)
	}
	_ = v.update(func(rec *record) { rec.Scrubbed = time.Now() }) // a sweep saves it if this cannot
}

// mend repairs what is local of an unfinished version. A run would fetch the rest as well.
func (v *capture) mend(now time.Time) {
	c := v.c
	c.mu.Lock()
	defer c.mu.Unlock()
	if v.run != nil || v.holds > 0 || now.Before(v.mendAfter) || now.Before(v.notBefore) || !v.Source.Up() {
		return
	}
	v.holds++
	c.spawnLocked(func() {
		defer v.unhold()
		v.scrub(nil)
		c.mu.Lock()
		defer c.mu.Unlock()
		// Each attempt reads all that is local, so one that fails is repeated less and less often.
		if v.mendPause = min(max(4*v.mendPause, 10*time.Minute), 7*24*time.Hour); !v.Gen.Damaged() {
			v.mendPause = 0
		}
		v.mendAfter = time.Now().Add(v.mendPause)
	})
}
