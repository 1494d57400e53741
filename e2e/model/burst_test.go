package model

import (
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"stagefs/internal/fault"
)

const (
	stepsPerBurst   = 6
	changesPerBurst = 5
)

// burst has all actors work at once. Most of it goes to two versions, so that they meet.
func (h *history) burst() {
	focus := []*version{pick(h.dice, h.versions), pick(h.dice, h.versions)}
	h.logf("", "a burst, mostly on %v", focus)
	for _, v := range h.versions {
		if v.isArchive() {
			v.stagings.add(now()) // any reader may start that
		}
	}
	// The source changes at the actors' pace, whatever the speed of the machine.
	steps := make(chan struct{}, len(h.actors)*stepsPerBurst)
	var actors, others sync.WaitGroup
	for _, a := range h.actors {
		actors.Go(func() {
			for range stepsPerBurst {
				steps <- struct{}{}
				a.step(focus)
			}
		})
	}
	if h.dice.IntN(5) == 0 {
		how, delay := pick(h.dice, []restart{crash, crash, takeover}), time.Duration(h.dice.IntN(60))*time.Millisecond
		others.Go(func() {
			time.Sleep(delay)
			h.restart(how)
		})
	}
	// What is in focus stays unchanged in some bursts, and then no error has an excuse.
	targets, dice := focus[:h.dice.IntN(len(focus)+1)], rand.New(rand.NewPCG(h.seed, h.dice.Uint64()))
	others.Go(func() {
		for range steps {
			if len(targets) > 0 && dice.IntN(cap(steps)) < changesPerBurst {
				time.Sleep(time.Duration(dice.IntN(3000)) * time.Microsecond)
				h.change(dice, pick(dice, targets))
			}
		}
	})
	actors.Wait()
	close(steps)
	others.Wait()
}

// step does one thing at random, and then looks at something that the actor has leased. Each action judges its own errors.
func (a *actor) step(focus []*version) {
	v := a.choose(focus)
	switch roll := a.dice.IntN(20); {
	case roll < 8:
		_, _ = a.stage(a.randomRequest(v, focus))
	case roll < 10:
		a.runOrEndJob(v)
	case roll < 12:
		a.release(pick(a.dice, leaseNames))
	case roll < 14:
		a.evictIfFree(v)
	case roll < 16:
		a.look(v)
	case roll < 17 && a == a.h.root:
		a.pinIfPossible(v)
	default:
		_, _ = a.read(v, a.pathTo(v), pick(a.dice, v.present().names()))
	}
	if holds := a.holds(); len(holds) > 0 {
		pick(a.dice, holds).checkAll()
	}
}

func (a *actor) choose(focus []*version) *version {
	switch roll := a.dice.IntN(24); {
	case roll == 0:
		return a.h.node.oversize
	case roll < 7:
		return pick(a.dice, a.h.versions)
	default:
		return pick(a.dice, focus)
	}
}

// leaseNames are the same for all users, whose leases must stay apart all the same.
var leaseNames = []string{"one", "two"}

func (a *actor) oneIn(n int) bool { return a.dice.IntN(n) == 0 }

func (a *actor) randomFlags(v *version) request {
	return request{versions: []*version{v}, split: a.oneIn(4), noWait: a.oneIn(4), refresh: a.oneIn(4), partial: a.oneIn(8)}
}

func (a *actor) randomRequest(v *version, focus []*version) request {
	r := a.randomFlags(v)
	if !a.oneIn(3) {
		r.lease = pick(a.dice, leaseNames)
	}
	if second := a.choose(focus); a.oneIn(4) && second != v {
		r.versions = append(r.versions, second)
	}
	return r
}

func (a *actor) runOrEndJob(v *version) {
	switch {
	case a.job == nil:
		a.startJob(a.randomFlags(v))
	case a.oneIn(2):
		a.killRun()
	default:
		a.endJob()
	}
}

// evictIfFree needs no verdict on success: a holder would find that its data has gone.
func (a *actor) evictIfFree(v *version) {
	epoch := a.h.node.epoch.Load()
	v.interruptions.Add(1)
	err := a.evict(v.String())
	a.checkExit("evict "+v.String(), err, epoch, fault.NoSpace)
}

func (a *actor) pinIfPossible(v *version) {
	epoch := a.h.node.epoch.Load()
	excuses := []fault.Class{fault.NoSpace}
	err := a.pin(v)
	if v.changed.Load() {
		excuses = append(excuses, fault.Differs)
	}
	a.checkExit("pin "+v.String(), err, epoch, excuses...)
}

// checkExit requires success, one of the excuses, or a daemon that was away.
func (a *actor) checkExit(what string, err error, epoch int64, excuses ...fault.Class) {
	away := fault.Of(err) == fault.Unreachable && a.h.node.restartedSince(epoch)
	fits := err == nil || away || a.cannotBeAdmitted(err) || slices.Contains(excuses, fault.Of(err))
	a.h.check(exitCodeFits, fits, "%s: %s: %s", a.name, what, outcome(err))
}

// cannotBeAdmitted reports whether err refuses a user a copy whose directory really has been replaced.
// Only the directory that was staged can admit a newcomer.
func (a *actor) cannotBeAdmitted(err error) bool {
	return a != a.h.root && fault.Of(err) == fault.Permission && slices.ContainsFunc(a.h.versions, func(v *version) bool {
		return v.replaced.Load() && strings.Contains(err.Error(), "can no longer say who may read the local copy of "+v.name+"@")
	})
}
