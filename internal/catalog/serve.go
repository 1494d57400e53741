package catalog

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"stagefs/fusefs"
)

// sealedAtStart bounds the start-up time. The sweeps seal the others.
const sealedAtStart = 16

// sealable reports whether a version is better served without OPEN, and may be:
// a sealed mount has no passthrough, and can ask for no verdict.
func (v *capture) sealable() bool {
	sum := v.Gen.Summary()
	return v.c.cfg().Seal && sum != nil && !v.Gen.Evicted() && sum.Judged == 0 && !v.perUser.Load() && v.c.lookup(v.Name) == v &&
		(sum.LargeBytes <= sum.Bytes/10 || !v.c.mounts().Passthrough())
}

// seal lays a sealed mount over the version. While files are open in it, each sweep tries again.
func (v *capture) seal() {
	var err error
	if v.sealable() {
		err = v.c.mounts().Seal(v.Gen, v.c.pathOf(v.Name))
	}
	if err != nil && !errors.Is(err, fusefs.ErrBusy) && !errors.Is(err, context.Canceled) {
		v.c.log.Warn("cannot seal a version; the main mount serves it", "version", v.String(), "error", err)
	}
	v.c.mu.Lock()
	defer v.c.mu.Unlock()
	v.wantSeal = errors.Is(err, fusefs.ErrBusy)
}

// serve seals a ready version and, if it has just been staged, warms it in the background.
func (v *capture) serve(staged bool) {
	c := v.c
	if v.seal(); !staged || !c.cfg().Warm {
		return
	}
	ctx, cancel := context.WithCancel(c.ctx)
	w := &warming{cancel: cancel, done: make(chan struct{})}
	c.mu.Lock()
	defer c.mu.Unlock()
	if v.warming != nil || !c.spawnLocked(func() {
		defer close(w.done)
		if err := v.warm(ctx, fusefs.WarmSmallFiles, true); err != nil && ctx.Err() == nil {
			c.log.Debug("cannot warm a version", "version", v.String(), "error", err)
		}
	}) {
		cancel()
		return
	}
	v.warming = w
}

// warming is the background work of serve.
type warming struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// stopWarming ends that work, whose open directories would look like a reader's.
func (v *capture) stopWarming() {
	v.c.mu.Lock()
	w := v.warming
	v.warming = nil
	v.c.mu.Unlock()
	if w != nil {
		w.cancel()
		<-w.done
	}
}

func (v *capture) awaitWarming() {
	v.c.mu.Lock()
	w := v.warming
	v.c.mu.Unlock()
	if w != nil {
		<-w.done
	}
}

// errTooLarge says that warming would push out more than it brings in.
var errTooLarge = errors.New("it does not fit in half of the memory that is available")

// warm fills the kernel's caches with as much of the version as fits in half of the available memory.
func (v *capture) warm(ctx context.Context, warmth fusefs.Warmth, acls bool) error {
	const perEntry, page = 1400, 4096 // an inode with its entry, and the rounding of a file's size
	sum, room := v.Gen.Summary(), availableMemory()/2
	if sum == nil || v.perUser.Load() || v.c.lookup(v.Name) != v {
		return nil
	}
	needs := [...]int64{sum.Serials * perEntry, sum.Bytes - sum.LargeBytes + sum.Files*page/2, sum.LargeBytes}
	var short error
	for level := fusefs.WarmEntries; level <= warmth; level++ {
		if room -= needs[level]; room < 0 {
			warmth, short = level-1, fmt.Errorf("%s is not wholly warm: %w", v, errTooLarge)
		}
	}
	if warmth < fusefs.WarmEntries {
		return short
	}
	return errors.Join(v.c.mounts().Warm(ctx, v.Gen, v.c.pathOf(v.Name), warmth, acls), short)
}

// availableMemory returns what the machine has available, within this process's own cgroup limit.
func availableMemory() (available int64) {
	info, _ := os.ReadFile("/proc/meminfo")
	if _, rest, ok := bytes.Cut(info, []byte("MemAvailable:")); ok {
		_, _ = fmt.Sscan(string(rest), &available)
		available <<= 10
	}
	groups, _ := os.ReadFile("/proc/self/cgroup")
	for line := range strings.Lines(string(groups)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && fields[1] != "memory" {
			continue
		}
		for dir := fields[2]; strings.HasPrefix(dir, "/"); dir = dir[:strings.LastIndex(dir, "/")] {
			for _, file := range []string{"/sys/fs/cgroup" + dir + "/memory.max", "/sys/fs/cgroup/memory" + dir + "/memory.limit_in_bytes"} {
				value, _ := os.ReadFile(file)
				if limit, err := strconv.ParseInt(string(bytes.TrimSpace(value)), 10, 64); err == nil {
					available = min(available, limit)
				}
			}
		}
	}
	return available
}

// sealRecent seals the ready versions that were used last. After a takeover readers are waiting, so the sweeps do all of it.
func (c *Catalog) sealRecent(takenOver bool) {
	ready := slices.DeleteFunc(c.versionsOf(""), func(v *capture) bool {
		return !v.sealable() || c.opt.Single != nil && v != c.single.Load()
	})
	slices.SortFunc(ready, byLastUse)
	slices.Reverse(ready)
	for i, v := range ready[:min(len(ready), fusefs.MaxSealed)] {
		if i < sealedAtStart && !takenOver {
			v.seal()
		} else {
			c.mu.Lock()
			v.wantSeal = true
			c.mu.Unlock()
		}
	}
}
