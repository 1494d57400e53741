package stager

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/testkit/testenv"
)

const mib = 1 << 20

func TestASecondRunFetchesJustTheShortfall(t *testing.T) {
	members := []tarMember{{"a/large", 5 * mib}, {"a/small", 700}, {"b/empty", 0}, {"b/medium", 100_000}, {"z", 3 * mib}}
	for _, kind := range []string{"tree", "archive"} {
		t.Run(kind, func(t *testing.T) {
			r := newRig(t)
			if kind == "archive" {
				r.archive(members...)
			} else {
				for _, m := range members {
					r.write(m.name, m.size)
				}
				check(t, os.Link(r.path("z"), r.path("b/twin")))
			}
			v := r.version()
			r.limit(6 * mib)
			if err := r.run(v, Plan{}); !errors.Is(err, cache.ErrNoRoom) || !v.Listed() {
				t.Fatalf("%v; listed %v", err, v.Listed())
			}
			totals, charge := v.Gen.Totals(), v.Gen.Charge()
			short, err := v.Shortfall(t.Context(), Filter{})
			check(t, err)
			check(t, v.Rehearse(t.Context(), source.Self(), Filter{}))
			digest, need, err := v.Examine(t.Context(), source.Self(), Filter{})
			check(t, err)
			if short.Bytes != totals.Bytes-totals.LocalBytes || short.Least != short.Most || v.Gen.Totals() != totals {
				t.Fatalf("%+v of %+v", short, totals)
			}

			r.limit(64 * mib)
			lists := v.Counters.Ops[source.OpList].Load()
			check(t, r.run(v, Plan{Listed: true}))
			if got := v.Gen.Summary().Digest(); got != digest || v.Counters.Ops[source.OpList].Load() != lists {
				t.Fatalf("it listed again, or froze as %s and not %s", got, digest)
			}
			for _, predicted := range []int64{need, short.Most} {
				if took := v.Gen.Charge() - charge; max(took-predicted, predicted-took) >= 4096 {
					t.Fatalf("took %d, predicted %d", took, predicted)
				}
			}
		})
	}
}

func TestOnlyExamineKnowsWhatASparseFileNeeds(t *testing.T) {
	r := newRig(t)
	r.write("sparse", 4096)
	check(t, os.Truncate(r.path("sparse"), 8*mib))
	v := r.version()
	check(t, r.run(v, Plan{ListOnly: true}))
	short, err := v.Shortfall(t.Context(), Filter{})
	check(t, err)
	_, need, err := v.Examine(t.Context(), source.Self(), Filter{})
	check(t, err)
	if short.Files != 1 || short.Most != 8*mib || need != manifest.PieceSize || short.Least > need {
		t.Fatalf("%+v, and needs %d", short, need)
	}
}

func TestAFullRunStillFollowsLinksAndTakesFromBases(t *testing.T) {
	r := newRig(t)
	r.write("pool/a", 3*mib)
	r.write("pool/b", 3*mib)
	r.write("pool/c", 3*mib)
	r.write("split/own", 3*mib)
	check(t, errors.Join(os.Symlink("../pool/a", r.path("split/a")), os.Symlink("../pool/b", r.path("split/b"))))
	base := r.version()
	check(t, r.run(base, Plan{Filter: r.only("pool/b")}))
	v := r.version(base)
	r.limit(mib)
	if err := r.run(v, Plan{Filter: r.only("split")}); !errors.Is(err, cache.ErrNoRoom) {
		t.Fatal(err)
	}
	short, err := v.Shortfall(t.Context(), r.only("split"))
	check(t, err)
	if short != (Shortfall{2, 6 * mib, 6 * mib, 6 * mib}) {
		t.Fatalf("own and a are missing, and b is shared; got %+v", short)
	}
	r.limit(64 * mib)
	lists := v.Counters.Ops[source.OpList].Load()
	check(t, r.run(v, Plan{Filter: r.only("split"), Listed: true}))
	if got := v.Gen.Totals().LocalBytes; got != 9*mib || v.Counters.Ops[source.OpList].Load() != lists {
		t.Fatalf("it listed again, or has %d bytes", got)
	}
}

func TestRehearseFindsTheOneClosedFile(t *testing.T) {
	testenv.NeedRoot(t)
	r := newRig(t)
	for i := range 20 {
		r.write(fmt.Sprint("open/", i), 10)
	}
	r.write("secret", 10)
	check(t, os.Chmod(r.path("secret"), 0o600))
	base := filepath.Dir(r.cacheDir)
	check(t, errors.Join(os.Chmod(base, 0o755), os.Chmod(filepath.Dir(base), 0o755)))
	v, user := r.version(), source.Identity{UID: 1001, GID: 1001}
	check(t, r.run(v, Plan{ListOnly: true}))
	opens := v.Counters.Ops[source.OpOpen].Load()
	check(t, v.Rehearse(t.Context(), user, r.only("open")))
	if v.Counters.Ops[source.OpOpen].Load() != opens+1 {
		t.Fatal("twenty files of one class should cost one open")
	}
	if err := v.Rehearse(t.Context(), user, Filter{}); fault.Of(err) != fault.Permission {
		t.Fatalf("got %v", err)
	}
}

func TestShedKeepsASplitWithItsLinksTargets(t *testing.T) {
	r := newRig(t)
	for _, rel := range []string{"pool/a", "pool/b", "split/own", "rest"} {
		r.write(rel, mib)
	}
	check(t, errors.Join(os.Symlink("../pool/a", r.path("split/a")), os.Link(r.path("rest"), r.path("split/twin"))))
	v, keep := r.version(), []Filter{r.only("split")}
	check(t, r.run(v, Plan{Filter: r.only("**")}))
	surplus, err := v.Surplus(keep)
	check(t, err)
	freed, err := v.Shed(keep)
	check(t, err)
	short, err := v.Shortfall(t.Context(), keep[0])
	check(t, err)
	if short.Files != 0 || v.Gen.Totals().LocalBytes != 3*mib || surplus > freed || surplus < mib*9/10 {
		t.Fatalf("freed %d of a surplus of %d; lacks %+v, has %+v", freed, surplus, short, v.Gen.Totals())
	}
	check(t, errors.Join(r.readPiece(v, "pool/b", mib, 0), r.run(v, Plan{})))
}

func TestARunRepairsWhatPresenceMisses(t *testing.T) {
	for _, kind := range []string{"frozen", "split", "partial", "archive split"} {
		t.Run(kind, func(t *testing.T) {
			r, plan := newRig(t), Plan{}
			members := []tarMember{{"a/large", 3 * mib}, {"a/small", 1000}, {"z/rest", 8 * mib}}
			if kind == "archive split" {
				r.archive(members...)
			} else {
				for _, m := range members {
					r.write(m.name, m.size)
				}
			}
			v := r.version()
			if kind != "frozen" {
				plan.Filter = r.only("a")
			}
			check(t, r.run(v, plan))
			var want error
			if kind == "partial" {
				r.limit(8 * mib)
				plan, want = Plan{}, cache.ErrNoRoom
			}
			files, _ := filepath.Glob(r.cacheDir + "/gen/*/[sf]*-*")
			for _, file := range files {
				check(t, os.Remove(file))
			}
			if present, err := v.Gen.CheckPresence(t.Context()); present || err != nil {
				t.Fatalf("present %v: %v", present, err)
			}
			if err := r.run(v, plan); !errors.Is(err, want) {
				t.Fatal(err)
			}
			if present, err := v.Gen.CheckPresence(t.Context()); !present || err != nil || v.Gen.Damaged() {
				t.Fatalf("after the run: present %v, damaged %v: %v", present, v.Gen.Damaged(), err)
			}
			v.Gen.Protect(true)
			check(t, os.Rename(r.root, r.root+".old"))
			check(t, errors.Join(r.readPiece(v, "a/large", 3*mib, 1), r.readPiece(v, "a/small", 1000, 0)))
		})
	}
}

func TestDiffersComparesOnlyWhatTheIndexHas(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*rig)
		want   bool
	}{
		"an unknown file":            {func(r *rig) { r.write("wide/unknown", 5) }, false},
		"a new name where unlisted":  {func(r *rig) { r.write("wide/new", 5) }, false},
		"a new name where listed":    {func(r *rig) { r.write("listed/new", 5) }, true},
		"a known file":               {func(r *rig) { r.write("wide/known", 5) }, true},
		"a known file that has gone": {func(r *rig) { check(r.T, os.Remove(r.path("wide/known"))) }, true},
	} {
		r := newRig(t)
		for _, rel := range []string{"wide/known", "wide/unknown", "listed/f"} {
			r.write(rel, 1)
		}
		v := r.version()
		listed, err := r.find(v, "listed")
		check(t, errors.Join(err, v.List(t.Context(), source.Self(), listed.Serial), r.readPiece(v, "wide/known", 1, 0)))
		c.change(r)
		lists := v.Counters.Ops[source.OpList].Load()
		got, err := v.Differs(t.Context(), source.Self(), source.Job)
		lists = v.Counters.Ops[source.OpList].Load() - lists
		if err != nil || got != c.want || lists > 1 {
			t.Errorf("%s: %v after %d listings: %v", name, got, lists, err)
		}
	}
}

func TestRehearseForeseesWhatProtectionCannotComplete(t *testing.T) {
	for name, change := range changes {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.write("0", 10)
			r.write("a/f", 3*mib)
			v := r.version()
			check(t, errors.Join(r.run(v, Plan{ListOnly: true}), r.readPiece(v, "a/f", 3*mib, 0), change(r)))
			v.Gen.Protect(true)
			r.limit(mib)
			if err := r.run(v, Plan{}); !errors.Is(err, cache.ErrNoRoom) {
				t.Fatal(err)
			}
			if err := v.Rehearse(t.Context(), source.Self(), Filter{}); !errors.Is(err, ErrProtected) {
				t.Fatalf("got %v", err)
			}
		})
	}
}

func TestAFetchOutlivesAFreezeThatLackedItsPiece(t *testing.T) {
	r := newRig(t)
	r.write("f", 10)
	v := r.version()
	check(t, r.run(v, Plan{ListOnly: true}))
	n, err := r.find(v, "f")
	check(t, err)
	w, err := v.want(&n, 0)
	check(t, err)
	s := v.keepingSink(w)
	check(t, s.reserve())
	if _, incomplete := errors.AsType[*cache.IncompleteError](v.Gen.Freeze(t.Context())); !incomplete {
		t.Fatal("the freeze must lack the file")
	}
	check(t, v.pipeline().fetch(t.Context(), demand(source.Self()), s))
	check(t, errors.Join(v.Gen.Freeze(t.Context()), r.readPiece(v, "f", 10, 0)))
}
