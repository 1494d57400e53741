package model

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/text"
)

var (
	wrongDigest      = "sha256:" + strings.Repeat("0", 64)
	wrongFingerprint = "@fp-" + strings.Repeat("0", 20)
)

func (h *history) probeReady() {
	a := pick(h.dice, h.actors)
	v := h.some(func(v *version) bool { return !v.isLink() })
	path, ok := h.stagePresent(v)
	if !ok {
		return
	}
	staged := v.present()
	h.changeSplit(v)
	h.change(h.dice, v)
	if a.oneIn(2) {
		h.restart(pick(h.dice, []restart{takeover, crash, stopAll, killAll}))
	}
	h.checkShows(readyIsFixed, v, path, staged)
	again, ok := a.mustStage(of(v))
	switch {
	case !ok:
	case named(v):
		h.checkShows(readyIsFixed, v, again, staged)
	default:
		h.check(stagedIsPresent, again != path, "changed data has its old path, %s", path)
		h.checkShows(stagedIsPresent, v, again, v.present())
	}
}

func (h *history) probeLink() {
	a := pick(h.dice, h.actors)
	v := h.some((*version).isLink)
	if _, ok := h.stagePresent(v); !ok {
		return
	}
	h.repoint(v)
	if named(v) {
		h.checkResolves(v.String(), v)
	}
	if named(v) && a.oneIn(2) {
		err := h.root.pin(v)
		h.check(linksFollowed, err == nil, "pin %s: %s", v, outcome(err))
		h.settle()
		h.checkShows(linksFollowed, v, a.pathTo(v), v.present())
	} else if path, ok := a.mustStage(of(v)); ok {
		h.checkShows(linksFollowed, v, path, v.present())
	}
	for range 2 {
		h.repoint(h.latest)
		h.checkResolves(h.latest.name, h.latest)
	}
}

func (h *history) checkResolves(ref string, link *version) {
	resolved, err := h.node.Client.Resolve(h.ctx(), h.root.about(ref))
	want := filepath.Base(link.leadsTo.present().path)
	h.check(linksFollowed, string(resolved.Version) == want, "%s leads to %s, and resolves to %q: %s", ref, want, resolved.Version, outcome(err))
}

func (h *history) probeWrongDigest() {
	a := pick(h.dice, h.actors)
	v := pick(h.dice, h.versions)
	path, ok := h.stagePresent(v)
	if !ok {
		return
	}
	staged, digest := v.present(), h.status(path).Digest
	a.mustStage(request{versions: []*version{v}, expect: digest})
	h.checkMismatch(a, request{versions: []*version{v}, expect: wrongDigest, lease: "two"})
	h.changeSplit(v)
	h.checkMismatch(a, request{versions: []*version{v}, expect: digest, lease: "two", refresh: true})
	h.checkShows(mismatchHarmless, v, path, staged)
}

func (h *history) probeFingerprint() {
	a := pick(h.dice, h.actors)
	v := h.some((*version).unversioned)
	h.releaseAll()
	resolved, err := h.node.Client.Resolve(h.ctx(), a.about(v.String()))
	if !h.check(exitCodeFits, err == nil, "resolve %s: %s", v, outcome(err)) {
		return
	}
	path, ok := a.mustStage(request{versions: []*version{v}, refs: []string{string(resolved.Ref)}})
	staged := v.present()
	if !ok || !h.checkShows(stagedIsPresent, v, path, staged) {
		return
	}
	// The fingerprint may have named an older generation, and current leads to the newest.
	if _, ok := a.mustStage(of(v)); !ok {
		return
	}
	h.changeSplit(v)
	wrong := v.name + wrongFingerprint
	h.checkMismatch(a, request{refs: []string{wrong}, lease: "two", noWait: a.oneIn(2), refresh: a.oneIn(2)})

	client, about := h.node.Client, h.root.about(wrong)
	refusals := map[string]error{}
	_, refusals["status"] = client.Status(h.ctx(), about)
	_, refusals["verify"] = client.Verify(h.ctx(), api.VerifyRequest{RefRequest: about})
	_, refusals["evict"] = client.Evict(h.ctx(), api.EvictRequest{RefRequest: about})
	pinned, err := client.Pin(h.ctx(), about)
	refusals["pin"] = err
	if err == nil {
		_, _ = client.Unpin(h.ctx(), h.root.about(string(pinned.Path))) // so that later histories find no pin
	}
	for command, err := range refusals {
		h.check(mismatchRefused, fault.Of(err) == fault.Differs, "%s %s: %s", command, wrong, outcome(err))
	}
	h.checkShows(mismatchHarmless, v, path, staged)
	h.checkShows(mismatchHarmless, v, filepath.Join(h.node.Mount, v.name, "current"), staged)
}

// checkMismatch sends a request with a wrong digest or fingerprint, on a node without leases.
func (h *history) checkMismatch(a *actor, r request) {
	before := h.readyPaths()
	_, err := a.send(r)
	h.check(mismatchRefused, fault.Of(err) == fault.Differs, "stage %s: %s", r, outcome(err))
	h.settle()
	leased := slices.ContainsFunc(h.onNode(), func(s api.Status) bool { return len(s.Leases) > 0 })
	gone := without(before, h.readyPaths())
	h.check(mismatchHarmless, !leased && len(gone) == 0, "stage %s evicts %v, and takes a lease: %v", r, gone, leased)
}

func (h *history) probeDiff() {
	a := pick(h.dice, h.actors)
	v := h.some(func(v *version) bool { return !v.isArchive() })
	path, ok := h.stagePresent(v)
	if !ok {
		return
	}
	// The lease keeps the first side as it is, even if the version is a link.
	if _, ok := a.mustStage(request{versions: []*version{v}, lease: "one"}); !ok {
		return
	}
	staged := v.present()
	for range 3 {
		h.change(h.dice, v)
	}
	got, err := h.node.Client.Diff(h.ctx(), api.DiffRequest{Actor: a.onBehalf(), A: text.Raw(path), B: text.Raw(v.source)})
	want := difference(staged, v.present())
	same := slices.Equal(got.Added, want.Added) && slices.Equal(got.Removed, want.Removed) && slices.Equal(got.Changed, want.Changed)
	h.check(diffSeesSource, err == nil && same, "diff %s %s gives %+v, not %+v: %s", path, v.source, got, want, outcome(err))
}

func difference(a, b tree) (diff api.Diff) {
	both := maps.Clone(a)
	maps.Copy(both, b)
	for _, name := range both.names() {
		before, inA := a[name]
		after, inB := b[name]
		switch {
		case !inA:
			diff.Added = append(diff.Added, text.Raw(name))
		case !inB:
			diff.Removed = append(diff.Removed, text.Raw(name))
		case before != after:
			diff.Changed = append(diff.Changed, text.Raw(name))
		}
	}
	return diff
}
