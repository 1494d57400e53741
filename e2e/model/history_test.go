package model

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/fault"
)

const (
	// patience bounds a wait, and historyLimit a history. They are there to catch hangs.
	patience     = 20 * time.Second
	historyLimit = 2 * time.Minute
)

// history is one seed's run. If its burst breaks an invariant, its probe is left out.
type history struct {
	library
	t       *testing.T
	node    *node
	results *tally
	seed    uint64
	dice    *rand.Rand // for the history's own goroutine
	actors  []*actor
	root    *actor
	began   time.Time

	mu         sync.Mutex
	events     []string
	violations map[invariant]string // the first of each
}

func newHistory(t *testing.T, n *node, results *tally, seed uint64) *history {
	h := &history{
		library: newLibrary(t, n, seed), t: t, node: n, results: results, seed: seed,
		dice: rand.New(rand.NewPCG(seed, 0)), violations: map[invariant]string{},
	}
	h.root = newActor(h, "root", 0, byClient)
	// A command costs several times what the client does, so the second user takes turns.
	h.actors = []*actor{
		h.root,
		newActor(h, "ann", 61001, byCommand),
		newActor(h, "bob", 61002, pick(h.dice, []channel{byCommand, byClient})),
		newActor(h, "cy", 61003, byClient),
	}
	return h
}

func (h *history) run() {
	h.began = time.Now()
	watchdog := time.AfterFunc(historyLimit, func() {
		h.violate(daemonResponds, "the history has not ended after %v", historyLimit)
		if err := h.node.abort(); err != nil {
			h.violate(daemonResponds, "%v", err)
		}
	})
	defer watchdog.Stop()
	defer h.releaseAll() // its data stays, so that the next history starts with a full cache
	for _, phase := range []func(){h.burst, h.probe} {
		phase()
		h.settle()
		h.checkAtRest()
		if h.broken() {
			return
		}
	}
}

func (h *history) logf(who, format string, args ...any) {
	line := fmt.Sprintf("%8.1f ms  %-7s %s", time.Since(h.began).Seconds()*1000, who, fmt.Sprintf(format, args...))
	h.mu.Lock()
	defer h.mu.Unlock()
	h.events = append(h.events, strings.ReplaceAll(line, h.node.dir+"/", ""))
}

// check exercises an invariant, and returns whether it holds.
func (h *history) check(inv invariant, holds bool, format string, args ...any) bool {
	h.results.exercise(inv)
	if !holds {
		h.violate(inv, format, args...)
	}
	return holds
}

func (h *history) violate(inv invariant, format string, args ...any) {
	detail := fmt.Sprintf(format, args...)
	h.logf("BROKEN", "%s: %s", inv, detail)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.violations[inv] == "" {
		h.violations[inv] = detail
	}
}

func (h *history) broken() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.violations) > 0
}

// spoiledNode reports whether the history has left something that the next would trip over.
func (h *history) spoiledNode() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.violations[leaseEnds] != "" || h.violations[daemonResponds] != ""
}

// report fails the test for each violation. It prints the history if no earlier one broke the same invariants.
func (h *history) report() {
	h.mu.Lock()
	defer h.mu.Unlock()
	news := false
	for inv, detail := range h.violations {
		h.t.Errorf("seed %d breaks %q: %s", h.seed, inv, detail)
		if h.results.recordBroken(inv, h.seed) {
			news = true
		}
	}
	if news {
		earlier := h.seed % historiesPerNode
		h.t.Logf("seed %d, with %q; STAGEFS_MODEL=%d@%d repeats it after those that share its daemon:\n%s",
			h.seed, h.node.config, earlier+1, h.seed-earlier, strings.Join(h.events, "\n"))
	}
}

// eventually polls a condition, and reports whether it came true.
func (h *history) eventually(holds func() bool) bool {
	for start := time.Now(); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > patience || !h.node.Running() {
			return false
		}
	}
	return true
}

// settle ends the pins, which would have their versions staged again and again, and waits until nothing is being staged.
func (h *history) settle() {
	h.root.unpinAll()
	atRest := h.eventually(func() bool {
		return !slices.ContainsFunc(h.onNode(), func(s api.Status) bool { return s.State == api.Staging })
	})
	h.check(daemonResponds, atRest, "staging does not end")
	for _, v := range h.withOversize() {
		v.interruptions.Store(0)
		v.stagings.reset()
	}
}

func (h *history) checkAtRest() {
	for _, a := range h.actors {
		for _, held := range a.holds() {
			held.checkStatus()
			held.checkAll()
		}
	}
	used := h.node.bytesOnDisk()
	h.check(withinCapacity, used <= h.node.capacity, "the cache takes %d bytes of %d", used, h.node.capacity)
}

func (h *history) withOversize() []*version { return append(slices.Clone(h.versions), h.node.oversize) }

func (h *history) releaseAll() {
	for _, a := range h.actors {
		a.releaseAll()
	}
	// The daemon takes a moment to notice the end of a command whose `run` was killed.
	released := h.eventually(func() bool {
		return !slices.ContainsFunc(h.onNode(), func(s api.Status) bool { return len(s.Leases) > 0 })
	})
	h.check(leaseEnds, released, "leases remain after all were released")
}

// drop evicts a version that nobody holds.
func (h *history) drop(ref string) {
	var err error
	evicted := h.eventually(func() bool {
		err = h.root.evict(ref)
		return err == nil || fault.Of(err) == fault.NotFound
	})
	h.check(leaseEnds, evicted, "evict %s: %v", ref, err)
}

// clear leaves the cache empty, and without leases or pins.
func (h *history) clear() {
	h.releaseAll()
	h.settle()
	var evictions sync.WaitGroup
	for _, s := range h.onNode() {
		if s.LocalBytes > 0 {
			evictions.Go(func() { h.drop(string(s.Path)) })
		}
	}
	evictions.Wait()
}

func (h *history) restart(how restart) {
	h.logf("node", "%s", how)
	err := h.node.restart(how)
	h.logf("node", "is back")
	h.check(daemonResponds, err == nil, "%s: %v", how, err)
}
