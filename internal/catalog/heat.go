package catalog

import (
	"sync"
	"time"

	"stagefs/cache"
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

// warmUp notes a missed read, and has the whole version fetched once it is being read through.
func (v *capture) warmUp(who source.Identity, n *cache.Node) {
	cfg, h, now := v.c.cfg(), &v.heat, time.Now()
	if cfg.HotFiles <= 0 || v.c.opt.Single != nil || v.Gen.Summary() != nil || v.Gen.Evicted() {
		return
	}
	demanded := v.Counters.DemandBytes.Load()
	h.mu.Lock()
	if now.Sub(h.since) > heatWindow {
		h.since, h.files, h.bytes = now, map[uint64]struct{}{}, demanded
	}
	h.files[n.Serial] = struct{}{}
	files := int64(len(h.files))
	hot := files >= cfg.HotFiles || files >= hotByBytesFiles && cfg.HotBytes > 0 && demanded-h.bytes >= cfg.HotBytes
	if hot {
		h.since, h.files = time.Time{}, nil
	}
	h.mu.Unlock()
	if hot && v.due(now) && !new(v.record()).filtered() {
		v.start(order{who: who, why: "hot: it was being read through"})
	}
}
