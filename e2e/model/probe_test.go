package model

import (
	"maps"
	"slices"
)

// A probe has the daemon to itself, in whatever state the burst has left it.
type probe struct {
	name      string
	run       func(*history)
	needsFull bool // it means nothing on a node with room for everything
}

var probes = []probe{
	{"a lease against others", (*history).probeLeaseAgainstOthers, false},
	{"a request that fails", (*history).probeFailedRequest, true},
	{"a repointed link", (*history).probeLink, false},
	{"a wrong digest", (*history).probeWrongDigest, false},
	{"a killed run", (*history).probeKilledRun, false},
	{"looking", (*history).probeLooking, true},
	{"a ready version", (*history).probeReady, false},
	{"fingerprints", (*history).probeFingerprint, false},
	{"an oversize version", (*history).probeOversize, true},
	{"a first lease", (*history).probeFirstLease, false},
	{"diff", (*history).probeDiff, false},
	{"a cache that is all held", (*history).probeAllHeld, true},
	{"leases of one name", (*history).probeLeaseNames, false},
	{"many jobs", (*history).probeManyJobs, false},
	{"a restart", (*history).probeRestart, false},
}

// probe takes the probes in turn, so that a short run has them all.
func (h *history) probe() {
	p := probes[int(h.seed)%len(probes)]
	if p.needsFull && h.node.roomy() {
		p = probes[0]
	}
	h.logf("", "a probe: %s", p.name)
	p.run(h)
}

// some returns a version that passes the test.
func (h *history) some(test func(*version) bool) *version {
	return pick(h.dice, slices.DeleteFunc(slices.Clone(h.versions), func(v *version) bool { return !test(v) }))
}

func named(v *version) bool { return !v.unversioned() }

// twoActors returns two different actors.
func (h *history) twoActors() (*actor, *actor) {
	order := h.dice.Perm(len(h.actors))
	return h.actors[order[0]], h.actors[order[1]]
}

// mustStage requires exit 0 of a request that nothing stands in the way of, and returns its first path.
func (a *actor) mustStage(r request) (path string, ok bool) {
	paths, err := a.stage(r)
	for _, v := range r.versions {
		v.interruptions.Store(0)
	}
	if a.cannotBeAdmitted(err) || !a.h.check(exitCodeFits, err == nil, "%s: stage %s, with nothing in its way: %s", a.name, r, outcome(err)) {
		return "", false
	}
	return paths[0], true
}

// stagePresent ends all leases, and makes a version ready as its source is now.
func (h *history) stagePresent(v *version) (path string, ok bool) {
	h.releaseAll()
	path, ok = h.root.mustStage(request{versions: []*version{v}, refresh: true})
	return path, ok && h.checkShows(stagedIsPresent, v, path, v.present())
}

func (h *history) checkShows(inv invariant, v *version, path string, want tree) bool {
	got := h.root.readTree(v, path)
	return h.check(inv, maps.Equal(got, want), "%s shows %v, not %v", path, got, want)
}
