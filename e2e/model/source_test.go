package model

import (
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
)

// A moment orders events. No two calls of now return the same.
type moment int64

const (
	theStart moment = 0
	forever  moment = math.MaxInt64
)

var clock atomic.Int64

func now() moment { return moment(clock.Add(1)) }

// timeline records the values of something at the source. A value counts from before the
// change that brings it until after the change that ends it, so that during a change both do.
type timeline[T tree | *origin] struct {
	mu    sync.Mutex
	spans []span[T]
}

type span[T tree | *origin] struct {
	value       T
	from, until moment
}

// change records that apply brings about value. Changes of one timeline do not overlap.
func (l *timeline[T]) change(value T, apply func() error) error {
	l.mu.Lock()
	previous := len(l.spans) - 1
	l.spans = append(l.spans, span[T]{value, now(), forever})
	l.mu.Unlock()
	err := apply()
	l.mu.Lock()
	defer l.mu.Unlock()
	if previous >= 0 {
		l.spans[previous].until = now()
	}
	return err
}

// between returns every value that may have been seen from one moment to another, oldest first.
func (l *timeline[T]) between(from, to moment) (values []T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.spans {
		if s.from <= to && s.until >= from {
			values = append(values, s.value)
		}
	}
	return values
}

func (l *timeline[T]) present() T {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.spans[len(l.spans)-1].value
}

// origin is a real directory or archive at the source.
type origin struct {
	path    string
	archive bool
	states  timeline[tree]
}

// dataset groups versions that a change to one can disturb: replacing a file that two
// versions share by hard link moves the change time of the other's too.
type dataset struct {
	name     string
	versions []string // none if it is unversioned
	changed  atomic.Bool
	// replaced says that a version has become another directory or archive, which a leased split of it cannot be completed from.
	replaced atomic.Bool
	// interruptions counts this burst's evictions and refreshes, which may call off another's staging.
	interruptions atomic.Int32
}

// version is what a reference names. Unversioned data is one version with an empty name.
type version struct {
	*dataset
	label    string
	source   string    // its path at the source, which may be a link
	origins  []*origin // more than one if it is a link: all that it may lead to
	leadsTo  timeline[*origin]
	stagings stagings
}

func (v *version) String() string {
	if v.unversioned() {
		return v.name
	}
	return v.name + "@" + v.label
}

func (v *version) unversioned() bool { return v.label == "" }
func (v *version) isLink() bool      { return len(v.origins) > 1 }
func (v *version) isArchive() bool   { return v.origins[0].archive }
func (v *version) present() tree     { return v.leadsTo.present().states.present() }

// between returns the states that a reader may have met from one moment to another.
func (v *version) between(from, to moment) (states []tree) {
	for _, o := range v.leadsTo.between(from, to) {
		states = append(states, o.states.between(from, to)...)
	}
	return states
}

// had reports whether a file had that content at some time from one moment to another.
func (v *version) had(name string, c content, from, to moment) bool {
	return slices.ContainsFunc(v.between(from, to), func(t tree) bool { return t[name] == c })
}

// library is the datasets of one history.
type library struct {
	versions []*version
	latest   *version // a link beside the versions of the first dataset, which only a probe moves
}

func newLibrary(t *testing.T, n *node, seed uint64) library {
	dir := n.dir
	name := func(word string) string { return fmt.Sprintf("%s%d", word, seed) }
	set := &dataset{name: name("set"), versions: []string{"stable", "v1", "v2"}}
	other := &dataset{name: name("other"), versions: []string{"v1"}}
	pack := &dataset{name: name("pack"), versions: []string{"v1"}}
	notes, daily := &dataset{name: name("notes")}, &dataset{name: name("daily")}
	in := func(d *dataset, entry string) string { return filepath.Join(dir, "sets", d.name, entry) }

	v1 := newOrigin(t, in(set, "v1"), newTree(n.largeBytes))
	v2 := newLinkedCopy(t, in(set, "v2"), v1)
	monday := newOrigin(t, filepath.Join(dir, "days", name("monday"), "data"), newTree(n.largeBytes))
	tuesday := newLinkedCopy(t, filepath.Join(dir, "days", name("tuesday"), "data"), monday)
	archive := "v1" + []string{".tar", ".tar.gz", ".zip"}[seed%3]
	return library{
		versions: []*version{
			newVersion(set, "v1", v1),
			newVersion(set, "v2", v2),
			newLink(t, set, "stable", in(set, "stable"), v1, v2),
			newVersion(other, "v1", newOrigin(t, in(other, "v1"), newTree(n.largeBytes))),
			newVersion(pack, "v1", newOrigin(t, in(pack, archive), newTree(n.largeBytes))),
			newVersion(notes, "", newOrigin(t, filepath.Join(dir, "flat", notes.name), newTree(n.largeBytes))),
			newLink(t, daily, "", filepath.Join(dir, "flat", daily.name), monday, tuesday),
		},
		latest: newLink(t, set, "latest", in(set, "latest"), v1, v2),
	}
}

// newOversize makes a version of which not even the split fits a tight cache.
func newOversize(t *testing.T, n *node) *version {
	files := newTree(n.largeBytes)
	for i := range tightCapacity(n.largeBytes) / int64(n.largeBytes) {
		files[fmt.Sprintf("%s/large%d", splitDir, i)] = newContent(n.largeBytes)
	}
	huge := &dataset{name: "huge", versions: []string{"v1"}}
	return newVersion(huge, "v1", newOrigin(t, filepath.Join(n.dir, "sets/huge/v1"), files))
}

func newVersion(d *dataset, label string, o *origin) *version {
	v := &version{dataset: d, label: label, source: o.path, origins: []*origin{o}}
	v.leadsTo.spans = []span[*origin]{{o, theStart, forever}}
	return v
}

func newLink(t *testing.T, d *dataset, label, path string, targets ...*origin) *version {
	v := &version{dataset: d, label: label, source: path, origins: targets}
	must(t, v.pointTo(targets[0]))
	return v
}
