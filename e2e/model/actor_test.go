package model

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/text"
)

// A channel is how an actor reaches the daemon.
type channel int

const (
	byCommand channel = iota // the binary, run as the user
	byClient                 // the Go client, as root, with --user for anyone else
)

// actor is one user. It is the only one to use its leases, and only one goroutine uses it at a time.
type actor struct {
	h       *history
	name    string
	uid     uint32
	channel channel
	dice    *rand.Rand

	// leases has a key for each lease that may exist, since a stage that fails may still have taken one.
	leases map[string][]*hold
	job    *job
	pins   []*version
	paths  map[*version][]string // all that were printed to it
}

func newActor(h *history, name string, uid uint32, c channel) *actor {
	return &actor{
		h: h, name: name, uid: uid, channel: c, dice: rand.New(rand.NewPCG(h.seed, uint64(uid)+1)),
		leases: map[string][]*hold{}, paths: map[*version][]string{},
	}
}

func (a *actor) logf(format string, args ...any) { a.h.logf(a.name, format, args...) }

func (a *actor) holds() (holds []*hold) {
	for _, name := range slices.Sorted(maps.Keys(a.leases)) {
		holds = append(holds, a.leases[name]...)
	}
	if a.job != nil {
		holds = append(holds, a.job.hold)
	}
	return holds
}

func (a *actor) onBehalf() api.Actor {
	if a.uid == 0 {
		return api.Actor{}
	}
	return api.Actor{User: strconv.Itoa(int(a.uid))}
}

func (a *actor) about(ref string) api.RefRequest {
	return api.RefRequest{Actor: a.onBehalf(), Ref: text.Raw(ref)}
}

func (a *actor) command(args ...string) harness.Command {
	c := a.h.node.Command(args...)
	c.User = &harness.User{UID: a.uid, GID: a.uid}
	return c
}

// execute runs a command as the user, and turns its exit code into an error of that class.
func (a *actor) execute(args ...string) (stdout string, err error) {
	result, err := a.command(args...).Run()
	if err != nil {
		return "", err
	}
	return result.Stdout, exitError(result.Code, result.Stderr)
}

func exitError(code int, stderr string) error {
	if code == 0 {
		return nil
	}
	return fault.Class(code).Errorf("%s", strings.TrimSpace(stderr))
}

func outcome(err error) string {
	if err == nil {
		return "exit 0"
	}
	return fmt.Sprintf("exit %d (%v)", fault.Of(err), err)
}

func (h *history) ctx() context.Context { return h.t.Context() }

func (a *actor) evict(ref string) error {
	_, err := a.h.node.Client.Evict(a.h.ctx(), api.EvictRequest{RefRequest: a.about(ref)})
	a.logf("evict %s: %s", ref, outcome(err))
	return err
}

func (a *actor) pin(v *version) error {
	a.pins = append(a.pins, v)
	v.stagings.add(now())
	_, err := a.h.node.Client.Pin(a.h.ctx(), a.about(v.String()))
	a.logf("pin %s: %s", v, outcome(err))
	return err
}

func (a *actor) unpinAll() {
	for _, v := range a.pins {
		_, err := a.h.node.Client.Unpin(a.h.ctx(), a.about(v.String()))
		a.logf("unpin %s: %s", v, outcome(err))
		a.h.check(exitCodeFits, err == nil, "unpin %s: %s", v, outcome(err))
	}
	a.pins = nil
}

// release ends a lease, whether or not the actor has one of that name.
func (a *actor) release(lease string) {
	holds, mayExist := a.leases[lease]
	delete(a.leases, lease)
	epoch := a.h.node.epoch.Load()
	var err error
	a.h.eventually(func() bool {
		err = a.sendRelease(lease)
		return fault.Of(err) != fault.Unreachable
	})
	a.logf("release %s: %s", lease, outcome(err))
	switch {
	case !mayExist:
		a.h.check(leasePerUser, err != nil, "%s has no lease %s, and yet released one", a.name, lease)
	case len(holds) > 0 && !a.h.node.restartedSince(epoch):
		a.h.check(leaseLasts, err == nil, "%s: release %s: %s", a.name, lease, outcome(err))
	}
}

func (a *actor) sendRelease(lease string) (err error) {
	if a.channel == byCommand {
		_, err = a.execute("release", lease)
	} else {
		_, err = a.h.node.Client.Release(a.h.ctx(), api.ReleaseRequest{Actor: a.onBehalf(), Lease: text.Raw(lease)})
	}
	return err
}

func (a *actor) releaseAll() {
	for _, lease := range slices.Sorted(maps.Keys(a.leases)) {
		a.release(lease)
	}
	if a.job != nil {
		a.endJob()
	}
}

// statuses is root's `status`, of one reference or of all that is on the node. It waits out a restart.
func (h *history) statuses(ref string) (list api.StatusList, err error) {
	h.eventually(func() bool {
		list, err = h.node.Client.Status(h.ctx(), h.root.about(ref))
		return fault.Of(err) != fault.Unreachable
	})
	return list, err
}

func (h *history) onNode() []api.Status {
	list, err := h.statuses("")
	if err != nil {
		h.violate(daemonResponds, "status: %s", outcome(err))
	}
	return list.Versions
}

func (h *history) status(ref string) api.Status {
	list, err := h.statuses(ref)
	if err != nil || len(list.Versions) != 1 {
		h.violate(exitCodeFits, "status %s: %s, with %d versions", ref, outcome(err), len(list.Versions))
		return api.Status{}
	}
	return list.Versions[0]
}
