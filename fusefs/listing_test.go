package fusefs

import (
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
	"stagefs/internal/fault"
)

func TestListingAsksOnceAndTakesNoNames(t *testing.T) {
	r := newRig(t).start()
	want := numbered("d", 3000)
	r.ns.set(func() { r.ns.listed = want })
	for _, dir := range []string{r.path(), r.path("data")} {
		fd := r.open(dir)
		for range 2 {
			got, err := readRest(fd)
			r.must(err)
			wantOnce(t, got, want)
			_, err = unix.Seek(fd, 0, io.SeekStart)
			r.must(err)
		}
	}
	r.ns.set(func() {
		if r.ns.listings != 4 {
			t.Errorf("two opens and two rewinds asked %d times", r.ns.listings)
		}
	})
	if used := r.state.namesUsed.Load(); used != 1 {
		t.Errorf("%d names are taken, want that of the one dataset that was entered", used)
	}
}

func TestListingGoesOnAfterATakeoverAmongChangedNames(t *testing.T) {
	r := newRig(t).start()
	lasting := numbered("m", 1000)
	r.ns.set(func() { r.ns.listed = slices.Concat(numbered("a", 500), lasting) })
	fd := r.open(r.path())
	first, _, err := readSome(fd)
	r.must(err)
	r.ns.set(func() { r.ns.listed = slices.Concat(lasting, numbered("z", 70)) })
	r.takeOver()
	rest, err := readRest(fd)
	r.must(err)
	wantOnce(t, append(first, rest...), lasting)
}

func TestAListingThatCannotGoOnFails(t *testing.T) {
	r := newRig(t).start()
	r.ns.set(func() { r.ns.listed = numbered("v", 500) })
	for failure, want := range map[error]unix.Errno{
		fault.NotFound.Errorf("gone"):      unix.ESTALE,
		fault.Usage.Errorf("bad"):          unix.ESTALE,
		cache.ErrAbsent:                    unix.ESTALE,
		fault.Permission.Errorf("refused"): unix.EACCES,
		fault.Unavailable.Errorf("down"):   unix.EIO,
	} {
		r.ns.set(func() { r.ns.failure = failure })
		if names, err := readRest(r.open(r.path("data"))); !errors.Is(err, want) {
			t.Errorf("%q gives %d names and %v, want %v", failure, len(names), err, want)
		}
	}
	r.ns.set(func() { r.ns.failure = nil })
	fd := r.open(r.path())
	_, err := unix.Seek(fd, 40, io.SeekStart)
	r.must(err)
	if _, err := readRest(fd); !errors.Is(err, unix.ESTALE) {
		t.Errorf("an offset that counts entries gives %v", err)
	}
}

func TestListingInAVersionIsCompleteOrFails(t *testing.T) {
	r := newRig(t).start()
	files := numbered("f", 400)
	v := r.version(files...)
	fd := r.open(r.bind("data", "v1", v))
	var got []string
	for range 5 { // each goes on from a name that has been removed
		some, _, err := readSome(fd)
		r.must(err)
		r.must(v.gen.Remove(cache.Root, some))
		got = append(got, some...)
	}
	r.must(v.gen.Evict())
	rest, err := readRest(fd)
	r.must(err)
	wantOnce(t, append(got, rest...), files)

	fd = r.open(r.path("data", "v1"))
	_, _, err = readSome(fd)
	r.must(err)
	r.must(v.gen.Drop())
	if _, err := readRest(fd); !errors.Is(err, unix.ESTALE) {
		t.Errorf("the listing of a dropped generation ends with %v", err)
	}
}

func TestListingOfASingleMountDoesNotGoOnInAnotherGeneration(t *testing.T) {
	r := newRig(t)
	r.opt.Single, r.ns.single = true, r.version(numbered("m", 300)...)
	next := r.version(slices.Concat(numbered("a", 100), numbered("m", 300))...)
	fd := r.start().open(r.path())
	_, _, err := readSome(fd)
	r.must(err)
	r.ns.set(func() { r.ns.single = next })
	if _, err := readRest(fd); !errors.Is(err, unix.ESTALE) {
		t.Errorf("the listing ends with %v", err)
	}
}

func TestSnapshotsKeepToTheirBudget(t *testing.T) {
	var s snapshots
	large := snapshot{fuse.DirEntry{Name: strings.Repeat("n", snapshotBudget/4)}}
	for handle := range uint64(20) {
		s.keep(handle, large)
		if _, kept := s.get(0); !kept {
			t.Fatal("the snapshot that is being read was dropped")
		}
	}
	if s.bytes > snapshotBudget+large.bytes() {
		t.Errorf("%d bytes are kept", s.bytes)
	}
	for handle := range uint64(20) {
		s.drop(handle)
	}
	if s.bytes != 0 {
		t.Errorf("%d bytes are left when all is closed", s.bytes)
	}
}
