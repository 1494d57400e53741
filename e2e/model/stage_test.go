package model

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/text"
)

// request is the arguments of `stage` or `run`.
type request struct {
	versions                        []*version
	refs                            []string // in place of the versions' own names
	lease, expect                   string
	split, noWait, refresh, partial bool
}

func of(versions ...*version) request { return request{versions: versions} }

// waitsForAll reports whether exit 0 means that all picked files are local.
func (r request) waitsForAll() bool { return !r.noWait && !r.partial }

func (r request) references() []string {
	refs := slices.Clone(r.refs)
	for _, v := range r.versions[min(len(refs), len(r.versions)):] {
		refs = append(refs, v.String())
	}
	return refs
}

func (r request) args() []string {
	args := r.references()
	add := func(wanted bool, words ...string) {
		if wanted {
			args = append(args, words...)
		}
	}
	add(r.lease != "", "--lease", r.lease)
	add(r.expect != "", "--expect", r.expect)
	add(r.split, "--include", splitDir)
	add(r.noWait, "--no-wait")
	add(r.refresh, "--refresh")
	add(r.partial, "--partial")
	return args
}

func (r request) String() string { return strings.Join(r.args(), " ") }

// send carries out `stage`, and judges nothing.
func (a *actor) send(r request) (list api.StatusList, err error) {
	if _, known := a.leases[r.lease]; r.lease != "" && !known {
		a.leases[r.lease] = nil
	}
	a.logf("stage %s ...", r)
	if a.channel == byCommand {
		list, err = a.stageByCommand(r)
	} else {
		list, err = a.h.node.Client.Stage(a.h.ctx(), a.wireRequest(r), nil)
	}
	var paths []string
	for _, s := range list.Versions {
		paths = append(paths, fmt.Sprintf("%s (%s)", s.Path, s.State))
	}
	a.logf("... %s %s", outcome(err), strings.Join(paths, " "))
	return list, err
}

func (a *actor) stageByCommand(r request) (list api.StatusList, err error) {
	stdout, err := a.execute(append([]string{"stage", "--json", "--quiet"}, r.args()...)...)
	if err == nil {
		err = json.Unmarshal([]byte(stdout), &list)
	}
	return list, err
}

func (a *actor) wireRequest(r request) api.StageRequest {
	wire := api.StageRequest{
		Actor: a.onBehalf(), Lease: text.Raw(r.lease), Expect: r.expect, NoWait: r.noWait, Refresh: r.refresh, Partial: r.partial,
	}
	for _, ref := range r.references() {
		wire.Refs = append(wire.Refs, text.Raw(ref))
	}
	if r.split {
		wire.Include = []text.Raw{splitDir}
	}
	return wire
}

// attempt is a request in progress.
type attempt struct {
	request
	began    moment
	epoch    int64
	newLease bool
	ends     []func() // of its stagings
}

// succeeded is called on exit 0. After any other outcome, staging may go on.
func (try attempt) succeeded() {
	if try.noWait {
		return
	}
	for _, end := range try.ends {
		end()
	}
}

func (a *actor) begin(r request) attempt {
	_, known := a.leases[r.lease]
	if r.refresh {
		for _, v := range r.versions {
			v.interruptions.Add(1)
		}
	}
	if r.refresh && known {
		// The holder's own refresh moves the lease. If it fails, it may have moved it for some references.
		a.leases[r.lease] = slices.DeleteFunc(a.leases[r.lease], func(held *hold) bool { return slices.Contains(r.versions, held.version) })
	}
	try := attempt{request: r, began: now(), epoch: a.h.node.epoch.Load(), newLease: !known}
	for _, v := range r.versions {
		try.ends = append(try.ends, v.stagings.add(try.began))
	}
	return try
}

// stage carries out a request, judges its outcome, and records what its lease now promises.
func (a *actor) stage(r request) (paths []string, err error) {
	try := a.begin(r)
	list, err := a.send(r)
	a.checkStageExit(try, err)
	if err != nil {
		return nil, err
	}
	if !a.h.check(exitCodeFits, len(list.Versions) == len(r.versions), "stage %s describes %d versions", r, len(list.Versions)) {
		return nil, fmt.Errorf("stage %s describes the wrong versions", r)
	}
	try.succeeded()
	for i, v := range r.versions {
		s := list.Versions[i]
		a.h.check(stagedIsLocal, s.Path != "", "stage %s exits 0 with no path for %s", r, v)
		paths = append(paths, string(s.Path))
		if s.Served == "image" {
			a.h.node.imagesSeen.Add(1)
		}
		a.paths[v] = append(a.paths[v], string(s.Path))
		if r.waitsForAll() && !r.split {
			a.h.check(stagedIsLocal, isLocal(s), "stage %s exits 0 with %d of %d bytes of %s", r, s.LocalBytes, s.Bytes, v)
		}
		if r.lease != "" {
			a.leases[r.lease] = append(a.leases[r.lease], a.newHold(try, v, string(s.Path)))
		}
	}
	return paths, nil
}

func isLocal(s api.Status) bool { return s.Listed && s.Bytes > 0 && s.LocalBytes == s.Bytes }

func (a *actor) checkStageExit(try attempt, err error) {
	var excuses []fault.Class
	if try.refresh || !a.h.node.roomy() {
		excuses = append(excuses, fault.NoSpace)
	}
	for _, v := range try.versions {
		if v.changed.Load() {
			excuses = append(excuses, fault.Differs)
		}
		if v.replaced.Load() {
			excuses = append(excuses, fault.NoSpace)
		}
		byOthers := v.interruptions.Load()
		if try.refresh {
			byOthers--
		}
		if byOthers > 0 {
			excuses = append(excuses, fault.Other, fault.NoSpace)
		}
	}
	a.checkExit("stage "+try.String(), err, try.epoch, excuses...)
}
