package model

import (
	"maps"
	"path"
	"slices"
	"strings"

	"stagefs/internal/api"
)

// hold is what one request's lease promises about one path. It learns the names and
// bytes by looking, and from then on requires the same.
type hold struct {
	attempt
	actor    *actor
	version  *version
	path     string
	returned moment
	// asOf is when the request began, or the staging that it may have joined.
	asOf moment

	files    tree                // the staged files, as first read
	listings map[string][]string // by directory, as first listed
	// learnedIn is the epoch in which what was only read through was learned. A crash may lose that.
	learnedIn int64
}

func (a *actor) newHold(try attempt, v *version, path string) *hold {
	return &hold{
		attempt: try, actor: a, version: v, path: path, returned: now(), asOf: v.stagings.earliest(try.began),
		files: tree{}, listings: map[string][]string{}, learnedIn: a.h.node.epoch.Load(),
	}
}

func (l *hold) picks(dir string) bool { return !l.split || dir == splitDir }

// durable reports whether the request waited until a directory's files were on the disk.
func (l *hold) durable(dir string) bool { return l.waitsForAll() && l.picks(dir) }

// wantsPresent reports whether the request had to look at the source.
func (l *hold) wantsPresent() bool { return l.refresh || l.version.unversioned() && l.newLease }

// forgetWhatACrashMayLose is called between an observation and its verdict.
func (l *hold) forgetWhatACrashMayLose() {
	n := l.actor.h.node
	if !n.restartedSince(l.learnedIn) {
		return
	}
	l.learnedIn = n.epoch.Load()
	maps.DeleteFunc(l.files, func(name string, _ content) bool { return !l.durable(path.Dir(name)) })
	maps.DeleteFunc(l.listings, func(dir string, _ []string) bool { return !l.durable(dir) })
}

// verdict exercises an invariant only if the source has changed, since otherwise the lease had nothing to withstand.
func (l *hold) verdict(inv invariant, holds bool, format string, args ...any) {
	if !holds || l.version.changed.Load() {
		l.actor.h.check(inv, holds, "%s, under `%s`: "+format, append([]any{l.actor.name, l.request}, args...)...)
	}
}

func (l *hold) checkAll() {
	for _, dir := range treeDirs {
		for _, name := range l.checkListing(dir) {
			l.checkFile(name)
		}
	}
}

// checkListing returns the files that are worth reading.
func (l *hold) checkListing(dir string) []string {
	n := l.actor.h.node
	epoch := n.epoch.Load()
	names, err := l.actor.list(l.version, l.path, dir)
	l.forgetWhatACrashMayLose()
	if err != nil {
		if l.durable(dir) && !n.mayHaveLostRequests(epoch) {
			l.verdict(leasedNames, false, "%v", err)
		}
		return l.files.in(dir)
	}
	first, listed := l.listings[dir]
	if !listed {
		if l.durable(dir) || !n.restartedSince(epoch) {
			l.listings[dir] = names
		}
		return names
	}
	staged := l.files.in(dir)
	if l.durable(dir) {
		staged = first
	}
	gained, lost := without(names, first), without(staged, names)
	l.verdict(leasedNames, len(gained)+len(lost) == 0, "%s/%s has gained %v and lost %v", l.path, dir, gained, lost)
	return names
}

func (l *hold) checkFile(name string) {
	n, dir := l.actor.h.node, path.Dir(name)
	epoch := n.epoch.Load()
	got, err := l.actor.read(l.version, l.path, name)
	l.forgetWhatACrashMayLose()
	want, known := l.files[name]
	switch {
	case err != nil && n.mayHaveLostRequests(epoch):
	case known:
		l.verdict(leasedBytes, err == nil && got == want, "%s/%s was %s, and is %s (%v)", l.path, name, want, got, err)
	case l.durable(dir):
		// Even the first read must show something from before the command returned.
		stagedThen := err == nil && l.version.had(name, got, theStart, l.returned)
		l.verdict(leasedBytes, stagedThen, "%s/%s is %s (%v), which is not what was staged", l.path, name, got, err)
		l.learn(name, got, err)
	case l.picks(dir) && n.roomy() && !n.restartedSince(epoch):
		l.learn(name, got, err) // with room, a file that was read whole is local
	}
}

func (l *hold) learn(name string, got content, err error) {
	if err != nil {
		return
	}
	l.files[name] = got
	if l.wantsPresent() {
		present := l.version.had(name, got, l.asOf, now())
		l.verdict(stagedIsPresent, present, "%s/%s is %s, which had gone before the command began", l.path, name, got)
	}
}

// checkStatus requires that the daemon, which is at rest, knows of the lease and has its data.
func (l *hold) checkStatus() {
	h := l.actor.h
	s := h.status(l.path)
	inv := leaseLasts
	if l.lease == "" && l.actor.job.killed {
		inv = leaseOutlivesRun
	}
	listed := slices.ContainsFunc(s.Leases, func(have api.Lease) bool {
		named := string(have.ID) == l.lease || l.lease == "" && strings.HasPrefix(string(have.ID), "run-")
		return named && have.UID == l.actor.uid
	})
	h.check(inv, listed, "%s's lease from `%s` is not among those on %s: %v", l.actor.name, l.request, l.path, s.Leases)
	if listed && l.durable(".") {
		h.check(leaseLasts, s.State == api.Ready && isLocal(s), "%s is leased by `%s`, and %s", l.path, l.request, s.State)
	}
}
