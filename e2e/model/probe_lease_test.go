package model

import (
	"fmt"
	"slices"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/fault"
)

// leaseReview is longer than the daemon takes to notice that a lease's process has gone.
const leaseReview = 600 * time.Millisecond

func (h *history) probeLeaseAgainstOthers() {
	holder, other := h.twoActors()
	v := pick(h.dice, h.versions)
	h.releaseAll()
	path, ok := holder.mustStage(request{versions: []*version{v}, lease: "one", refresh: true, split: holder.oneIn(2)})
	if !ok {
		return
	}
	held := holder.leases["one"][0]
	held.checkAll()
	h.changeSplit(v)
	h.change(h.dice, v)
	h.checkOthersAreRefused(other, held)

	paths, err := other.stage(of(v))
	if v.unversioned() {
		h.check(leaseRefuses, err == nil && paths[0] != path, "changed data under the leased %s is staged as %v: %s", path, paths, outcome(err))
	} else {
		cannotBeFinished := fault.Of(err) == fault.Differs || v.replaced.Load() && fault.Of(err) == fault.NoSpace
		h.check(leaseRefuses, err == nil || other.cannotBeAdmitted(err) || held.split && cannotBeFinished, "stage of the leased %s: %s", v, outcome(err))
	}
}

// checkOthersAreRefused is for a hold whose source has changed.
func (h *history) checkOthersAreRefused(other *actor, held *hold) {
	err := other.evict(held.path)
	h.check(leaseRefuses, fault.Of(err) == fault.NoSpace || other.cannotBeAdmitted(err), "evict of the leased %s: %s", held.path, outcome(err))
	if named(held.version) {
		_, err = other.send(request{versions: []*version{held.version}, refresh: true, noWait: other.oneIn(3)})
		h.check(leaseRefuses, fault.Of(err) == fault.NoSpace || other.cannotBeAdmitted(err), "refresh of the leased %s: %s", held.version, outcome(err))
	}
}

func (h *history) probeKilledRun() {
	holder, other := h.twoActors()
	v := pick(h.dice, h.versions)
	h.releaseAll()
	holder.startJob(request{versions: []*version{v}, refresh: true})
	if !h.check(exitCodeFits, holder.job != nil, "run of %s fails with nothing in its way", v) {
		return
	}
	holder.job.hold.checkAll()
	holder.killRun()
	if holder.job == nil {
		h.results.exercise(leaseOutlivesRun) // the command has gone with it
		return
	}
	time.Sleep(leaseReview)
	holder.job.hold.checkStatus()
	if !h.broken() {
		h.changeSplit(v)
		h.checkOthersAreRefused(other, holder.job.hold)
	}
}

func (h *history) probeFirstLease() {
	holder, other := h.twoActors()
	v := h.some(func(v *version) bool { return !v.isArchive() }) // a look at an archive stages all of it
	h.releaseAll()
	h.drop(v.String())
	if other.oneIn(2) {
		other.mustStage(request{versions: []*version{v}, split: true})
	} else {
		for _, name := range v.present().in(splitDir) {
			_, _ = other.read(v, other.pathTo(v), name) // read has judged the error
		}
	}
	h.changeSplit(v)
	if path, ok := holder.mustStage(request{versions: []*version{v}, lease: "one", noWait: holder.oneIn(2)}); ok {
		h.checkShows(firstLeaseIsNew, v, path, v.present())
	}
}

func (h *history) probeLeaseNames() {
	v := pick(h.dice, h.versions)
	h.releaseAll()
	var path string
	for _, a := range h.actors {
		var leased bool
		path, leased = a.mustStage(request{versions: []*version{v}, lease: "one"})
		if !leased {
			return
		}
	}
	for done, i := range h.dice.Perm(len(h.actors)) {
		a := h.actors[i]
		a.release("one")
		left := h.status(path).Leases
		own := slices.ContainsFunc(left, func(l api.Lease) bool { return l.UID == a.uid })
		if !h.check(leasePerUser, !own && len(left) == len(h.actors)-done-1, "%s's release leaves %v", a.name, left) {
			return
		}
	}
}

// probeManyJobs takes more leases than a user may have requests in progress, while a limit keeps the version staging.
func (h *history) probeManyJobs() {
	user := h.actors[len(h.actors)-1]
	v := h.some(func(v *version) bool { return named(v) && !v.isArchive() })
	h.clear()
	h.limitBandwidth(8 << 10)
	for i := range maxQueued + 2 {
		_, err := user.send(request{versions: []*version{v}, lease: fmt.Sprint("job", i), noWait: true})
		if err != nil {
			h.violate(manyJobs, "lease %d on %s: %s", i+1, v, outcome(err))
			break
		}
	}
	if s := h.status(v.String()); s.State == api.Staging {
		h.check(manyJobs, len(s.Leases) == maxQueued+2, "%s has %d leases", v, len(s.Leases))
	}
	h.limitBandwidth(0)
	h.releaseAll()
}

func (h *history) limitBandwidth(bytesPerSecond int64) {
	_, err := h.node.Client.Limit(h.ctx(), api.LimitRequest{BytesPerSecond: &bytesPerSecond})
	h.check(exitCodeFits, err == nil, "limit: %s", outcome(err))
}

// probeRestart leaves the verdict to the check of all holds that follows every probe.
func (h *history) probeRestart() {
	for _, a := range h.actors {
		for _, held := range a.holds() {
			if held.version != h.node.oversize && a.oneIn(2) {
				h.changeSplit(held.version)
			}
		}
	}
	h.restart(pick(h.dice, []restart{stopAll, killAll}))
}
