package stager

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/publish"
	"stagefs/internal/source"
)

// changes are what a source may do to the directory a, which has the file f.
var changes = map[string]func(*rig) error{
	"a file rewritten": func(r *rig) error { return os.WriteFile(r.path("a/f"), []byte("other"), 0o644) },
	"a file removed":   func(r *rig) error { return os.Remove(r.path("a/f")) },
	"a directory gone": func(r *rig) error { return os.RemoveAll(r.path("a")) },
	"a directory replaced": func(r *rig) error {
		return errors.Join(os.Rename(r.path("a"), r.root+".old"), os.Mkdir(r.path("a"), 0o755), os.WriteFile(r.path("a/f"), nil, 0o644))
	},
	"the root gone": func(r *rig) error { return os.Rename(r.root, r.root+".old") },
}

func TestAProtectedSplitOutlivesItsSource(t *testing.T) {
	for name, change := range changes {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.write("a/f", 1000)
			r.write("a/empty", 0)
			check(t, errors.Join(os.Symlink("f", r.path("a/link")), os.Link(r.path("a/f"), r.path("twin"))))
			v := r.version()
			check(t, r.run(v, Plan{Filter: r.only("a")}))
			before := names(t, v)
			v.Gen.Protect(true)
			r.write("a/new", 1)
			check(t, change(r))

			asked := v.Counters.Ops[source.OpStat].Load()
			check(t, r.readPiece(v, "a/f", 1000, 0))
			if _, err := r.find(v, "a/new"); !errors.Is(err, cache.ErrAbsent) || v.Counters.Ops[source.OpStat].Load() != asked {
				t.Fatalf("a reader asked the source, or found a new name: %v", err)
			}
			check(t, r.run(v, Plan{}))
			if got := names(t, v); got != before || !v.Gen.Ready() || !v.Gen.Withheld() {
				t.Fatalf("has %q, want %q; ready %v, withheld %v", got, before, v.Gen.Ready(), v.Gen.Withheld())
			}
			check(t, r.readPiece(v, "a/f", 1000, 0))
		})
	}
}

func TestAProtectedRunFailsOnWhatItCannotComplete(t *testing.T) {
	const size = manifest.PieceSize + 100
	for name, change := range changes {
		for _, split := range []bool{false, true} {
			t.Run(fmt.Sprint(name, " ", split), func(t *testing.T) {
				r := newRig(t)
				r.write("a/f", size)
				v := r.version()
				check(t, r.run(v, Plan{ListOnly: true}))
				check(t, r.readPiece(v, "a/f", size, 0))
				v.Gen.Protect(true)
				check(t, change(r))
				var plan Plan
				if split {
					plan.Filter = r.only("a")
				}
				err := r.run(v, plan)
				if !errors.Is(err, ErrProtected) || fault.Of(err) != fault.Differs || !strings.Contains(err.Error(), "a/f") || !v.Gen.Withheld() {
					t.Fatalf("got %v", err)
				}
				if err := r.readPiece(v, "a/f", size, 1); !errors.Is(err, source.ErrChanged) && !errors.Is(err, source.ErrReplaced) {
					t.Fatalf("the piece that was never local: %v", err)
				}
				check(t, r.readPiece(v, "a/f", size, 0))
			})
		}
	}
}

func TestAProtectedRunFailsOnAReplacedDirectoryThatLacksFiles(t *testing.T) {
	for _, listed := range []bool{false, true} {
		r := newRig(t)
		r.write("a/f", 10)
		r.write("a/g", 10)
		v := r.version()
		if listed {
			check(t, r.run(v, Plan{ListOnly: true}))
		}
		check(t, r.readPiece(v, "a/f", 10, 0))
		v.Gen.Protect(true)
		check(t, changes["a directory replaced"](r))
		for range 2 { // the second run finds g stale already
			if err := r.run(v, Plan{Filter: r.only("a")}); !errors.Is(err, ErrProtected) {
				t.Fatalf("listed %v: %v", listed, err)
			}
		}
		check(t, r.readPiece(v, "a/f", 10, 0))
		v.Gen.Protect(false)
		check(t, r.run(v, Plan{}))
		if names(t, v) != "a a/f" || v.Gen.Totals().Bytes != 0 {
			t.Fatalf("after the lease it has %q", names(t, v))
		}
	}
}

func TestWhatIsNotLocalFollowsTheSourceUnderProtection(t *testing.T) {
	r := newRig(t)
	for _, rel := range []string{"kept", "gone", "grown"} {
		r.write(rel, 10)
	}
	v := r.version()
	check(t, r.run(v, Plan{Filter: r.only("kept")}))
	v.Gen.Protect(true)
	r.write("grown", 20)
	check(t, os.Remove(r.path("gone")))
	if err := r.readPiece(v, "grown", 10, 0); !errors.Is(err, source.ErrChanged) {
		t.Fatalf("the first open: %v", err)
	}
	check(t, r.readPiece(v, "grown", 20, 0))
	check(t, r.run(v, Plan{}))
	if names(t, v) != "grown kept" {
		t.Fatalf("has %q", names(t, v))
	}
}

func TestWithheldChangesAreAppliedOnceProtectionEnds(t *testing.T) {
	r := newRig(t)
	r.write("f", 10)
	r.write("g", 10)
	v := r.version()
	check(t, r.readPiece(v, "f", 10, 0))
	v.Gen.Protect(true)
	check(t, os.Remove(r.path("f")))
	// The root is first listed now, so it gets the source's attributes and keeps a name too many.
	check(t, r.run(v, Plan{ListOnly: true}))
	if names(t, v) != "f g" {
		t.Fatalf("has %q", names(t, v))
	}
	v.Gen.Protect(false)
	check(t, r.run(v, Plan{Listed: true}))
	if names(t, v) != "g" {
		t.Fatalf("has %q", names(t, v))
	}
}

func TestALaterMemberReplacesAnEarlierOneUnderProtection(t *testing.T) {
	r := newRig(t)
	r.archive(tarMember{"a/f", 10}, tarMember{"a/f", 20})
	v := r.version()
	v.Gen.Protect(true)
	check(t, errors.Join(r.run(v, Plan{}), r.readPiece(v, "a/f", 20, 0)))
}

func TestProtectionDoesNotFixAStalePublicationInPlace(t *testing.T) {
	r := newRig(t)
	for i := range 200 { // more than the probes cover
		r.write(fmt.Sprintf("%03d/f", i), 1)
	}
	first := r.version()
	check(t, r.run(first, Plan{}))
	dir := publish.Dir(r.published, first.Name, true)
	_, err := publish.Write(t.Context(), source.Self(), first.Gen, first.Tree(), r.root, dir, false)
	check(t, err)

	v := r.version()
	v.Gen.Protect(true)
	check(t, r.run(v, Plan{}))
	if v.Counters.Ops[source.OpList].Load() != 0 {
		t.Fatalf("a current publication did not spare the walk: %q", v.Warnings())
	}
	unprobed := map[string]bool{}
	for i := range 200 {
		unprobed[fmt.Sprintf("%03d", i)] = true
	}
	for _, probe := range v.pub.found.Probes {
		delete(unprobed, string(probe.Path))
	}
	r.write(slices.Min(slices.Collect(maps.Keys(unprobed)))+"/new", 1)
	v = r.version()
	v.Gen.Protect(true)
	check(t, r.run(v, Plan{}))
	if v.Gen.Totals().Files != 201 || v.Gen.Withheld() {
		t.Fatalf("has %d of 201 files", v.Gen.Totals().Files)
	}
}
