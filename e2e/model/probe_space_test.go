package model

import (
	"slices"
	"strings"

	"stagefs/internal/api"
	"stagefs/internal/fault"
)

func (h *history) readyPaths() (paths []string) {
	for _, s := range h.onNode() {
		if s.State == api.Ready {
			paths = append(paths, string(s.Path))
		}
	}
	return paths
}

// fillWithout leaves v absent, and the cache so full of unleased versions that there is no room for v.
// It returns the paths of those that are ready.
func (h *history) fillWithout(v *version) []string {
	h.releaseAll()
	h.drop(h.node.oversize.String())
	// With another version of its dataset in the cache, v would share that one's files and need no room.
	for _, other := range h.versions {
		if other.dataset == v.dataset {
			h.drop(other.String())
		}
	}
	for _, other := range h.versions {
		if other.dataset != v.dataset {
			h.root.mustStage(of(other))
		}
	}
	h.settle()
	return h.readyPaths()
}

func (h *history) checkNoneEvicted(inv invariant, before []string, by string) bool {
	h.settle()
	gone := without(before, h.readyPaths())
	return len(before) > 0 && h.check(inv, len(gone) == 0, "%s evicts %v", by, gone)
}

func (h *history) probeFailedRequest() {
	a := pick(h.dice, h.actors)
	v, oversize := pick(h.dice, h.versions), h.node.oversize
	before := h.fillWithout(v)
	doomed := []request{
		of(oversize),
		{versions: []*version{oversize}, split: true},
		of(v, oversize),
		{refs: []string{v.String(), "no-such-dataset"}},
		{versions: []*version{v}, expect: wrongDigest},
	}
	for _, i := range h.dice.Perm(len(doomed)) {
		r := doomed[i]
		_, err := a.send(r)
		h.check(exitCodeFits, err != nil, "stage %s exits 0", r)
		if !h.checkNoneEvicted(failureIsFree, before, "the failed stage "+r.String()) {
			return
		}
	}
}

func (h *history) probeLooking() {
	before := h.fillWithout(h.some((*version).isArchive))
	for _, v := range h.withOversize() {
		pick(h.dice, h.actors).look(v)
	}
	h.checkNoneEvicted(lookingIsFree, before, "looking")
}

func (h *history) probeOversize() {
	greedy, other := h.twoActors()
	oversize := h.node.oversize
	h.clear()
	r := request{versions: []*version{oversize}, lease: "one", noWait: greedy.oneIn(2)}
	_, err := greedy.send(r)
	h.check(exitCodeFits, fault.Of(err) == fault.NoSpace || r.noWait && err == nil, "stage %s: %s", r, outcome(err))
	h.settle()
	// Reading takes whatever room staging has left.
	h.checkShows(pathWorks, oversize, greedy.pathTo(oversize), oversize.present())
	v := pick(h.dice, h.versions)
	_, err = other.stage(of(v))
	h.check(oversizeYields, err == nil, "stage %s: %s", v, outcome(err))
}

// probeAllHeld pins one version, and leases others until the cache is full.
func (h *history) probeAllHeld() {
	h.clear()
	pinned := h.some(func(v *version) bool { return !v.isLink() })
	path, ok := h.root.mustStage(of(pinned))
	err := h.root.pin(pinned)
	if !ok || !h.check(exitCodeFits, err == nil, "pin %s: %s", pinned, outcome(err)) {
		return
	}
	holders := []string{pinned.name}
	for _, v := range h.versions {
		_, err := h.root.stage(request{versions: []*version{v}, lease: "filler"})
		if fault.Of(err) == fault.NoSpace {
			others := append(without(holders, []string{v.name}), "filler")
			namesOne := slices.ContainsFunc(others, func(name string) bool { return strings.Contains(err.Error(), name) })
			h.check(holdersNamed, namesOne, "%q names none of %v", err, others)
			break
		}
		holders = append(holders, v.name)
	}
	h.root.release("filler")
	err = h.root.evict(path)
	h.check(pinHolds, fault.Of(err) == fault.NoSpace, "evict of the pinned %s: %s", path, outcome(err))
	for _, v := range h.versions {
		h.root.mustStage(of(v))
	}
	h.check(pinHolds, h.status(path).State == api.Ready, "the pinned %s has made room for others", path)
}
