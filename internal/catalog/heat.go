package catalog

import (
	"sync"
	"time"

	"stagefs/cache"
	"stagefs/internal/config"
	"stagefs/internal/source"
)

const (
	heatWindow = 10 * time.Minute
	// hotByBytesFiles is how many files the missed bytes must span, so that one large file is not enough.
	hotByBytesFiles = 4
)

// heat is the content that readers have missed lately. Listings and stats do not count.
type heat struct {
	mu    sync.Mutex
	since time.Time
	files map[uint64]struct{}
	bytes int64 // the version's count of demanded bytes at since
}

// add notes a miss in a file, and reports whether the version is being read through.
func (h *heat) add(now time.Time, file uint64, demandedBytes int64, cfg *config.Config) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if now.Sub(h.since) > heatWindow {
		h.since, h.files, h.bytes = now, map[uint64]struct{}{}, demandedBytes
	}
	h.files[file] = struct{}{}
	files := int64(len(h.files))
	hotByBytes := files >= hotByBytesFiles && cfg.HotBytes > 0 && demandedBytes-h.bytes >= cfg.HotBytes
	if files < cfg.HotFiles && !hotByBytes {
		return false
	}
	h.since, h.files = time.Time{}, nil
	return true
}

// missed has a whole version fetched once it is being read through. An archive is
// at its first miss, since each further one may cost a pass over it.
func (l *datasetLayout) missed(g *generation, who source.Identity, n *cache.Node) {
	c, cfg := l.c, l.c.cfg()
	if g.frozen() || !g.Current() {
		return
	}
	o := order{who: who, why: whyRead}
	if !g.fetcher.IsArchive() {
		if cfg.HotFiles <= 0 || !g.heat.add(c.now(), n.Serial, g.tally.DemandBytes.Load(), cfg) {
			return
		}
		o.why = "hot: it was being read through"
	}
	if rec := g.record(); !rec.filtered() && g.due() {
		c.fillLater(g, o)
	}
}
