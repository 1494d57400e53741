package fusefs

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"stagefs/cache"
)

func (r *rig) wantVersion(path string, v *fakeVersion) {
	r.t.Helper()
	if got := generationOf(r.inode(path)); got != v.gen.ID() {
		r.t.Errorf("%q is generation %d, want %d", path, got, v.gen.ID())
	}
}

func TestALookupThatLosesToASwitchAsksAgain(t *testing.T) {
	r := newRig(t).start()
	old, next := r.version(), r.version()
	old.current = func() bool {
		if !r.Knows(old.gen.ID()) {
			t.Error("the version is asked before the reference is taken")
		}
		r.bind("data", "v1", next)
		return false
	}
	r.wantVersion(r.bind("data", "v1", old), next)
	if r.Knows(old.gen.ID()) {
		t.Error("the reference was not given back")
	}
}

func TestForgetReachesALookupThatIsNotAnsweredYet(t *testing.T) {
	r := newRig(t).start()
	old, next := r.version(), r.version()
	forgotten := make(chan error, 1)
	old.current = func() bool {
		r.bind("data", "v1", next)
		go func() { forgotten <- r.Forget("data", "v1") }()
		time.Sleep(300 * time.Millisecond) // for the notification to overtake the answer, if it can
		return true
	}
	r.inode(r.bind("data", "v1", old))
	r.must(<-forgotten)
	r.wantVersion(r.path("data", "v1"), next)
}

func TestForgetAll(t *testing.T) {
	r := newRig(t).start()
	entries := []Entry{{"a", "v1"}, {"a", "v2"}, {"b", "v1"}}
	var next []*fakeVersion
	for _, e := range entries {
		r.inode(r.bind(e.Dataset, e.Name, r.version()))
		next = append(next, r.version())
		r.bind(e.Dataset, e.Name, next[len(next)-1])
	}
	r.must(r.ForgetAll([]Entry{{"unknown", "v1"}, {"a", "absent"}, entries[0], entries[1], {Name: "b"}}))
	for i, e := range entries {
		r.wantVersion(r.path(e.Dataset, e.Name), next[i])
	}
}

func TestReaches(t *testing.T) {
	for name, c := range map[string]struct{ shared, single, sealed bool }{
		"shared": {shared: true}, "sealed": {shared: true, sealed: true}, "private": {},
		"single": {single: true, sealed: true}, "single and shared": {single: true, shared: true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			v, other := r.version("f"), r.version()
			path := r.bind("data", "v1", v)
			if c.single {
				path = r.path()
			}
			r.opt.Shared, r.opt.Single, r.ns.single = c.shared, c.single, v
			r.start()
			if c.sealed {
				r.seal(v, path)
			}
			r.ExpireVersion(v.gen)
			r.must(r.Reaches(t.Context(), v.gen, path))
			if uses := v.touches.Load() + v.traffic.Metadata[Hit].Load(); uses != 0 {
				t.Errorf("it counted as %d uses", uses)
			}
			if err := r.Reaches(t.Context(), other.gen, path); !errors.Is(err, ErrElsewhere) {
				t.Errorf("another generation gives %v", err)
			}
			if err := r.Reaches(t.Context(), v.gen, r.path("data", "v2")); !errors.Is(err, unix.ENOENT) {
				t.Errorf("an absent path gives %v", err)
			}
			r.Server.opt.Path += "-of-another-daemon"
			if err := r.Reaches(t.Context(), v.gen, path); !errors.Is(err, ErrElsewhere) {
				t.Errorf("the same inode number on another mount gives %v", err)
			}
			r.Server.opt.Path = r.opt.Path
		})
	}
}

func TestSealGivesWayToAWaitingLookup(t *testing.T) {
	r := newRig(t).start()
	v, answer := r.version("f"), make(chan struct{})
	release := sync.OnceFunc(func() { close(answer) })
	defer release()
	v.onMiss = func() { <-answer }
	path := r.bind("data", "v1", v)
	var reader sync.WaitGroup
	reader.Go(func() { _ = unix.Stat(path+"/slow", new(unix.Stat_t)) })
	r.eventually("the lookup", func() bool { return r.dirLocks.held(nodeID(v.gen, cache.Root)) })
	if err := r.Seal(v.gen, path); !errors.Is(err, ErrBusy) {
		t.Fatalf("sealing gives %v", err)
	}
	r.inode(path + "/f")
	release()
	reader.Wait()
	r.seal(v, path)
}

func TestForgettingGivesUpOnAStuckLookup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, root := &Server{ctx: t.Context(), state: &State{}}, []Entry{{Name: "data"}}
		defer s.dirLocks.hold(fuse.FUSE_ROOT_ID)()
		began := time.Now()
		for range 3 {
			if err := s.ForgetUnlessStuck(root); !errors.Is(err, ErrLookupWaits) {
				t.Errorf("got %v", err)
			}
		}
		if waited := time.Since(began); waited >= helperLimit || !s.LookupHangs("") {
			t.Errorf("three tries waited for %v of the test's own clock", waited)
		}
	})
}

func TestAStuckSealHoldsUpNeitherOthersNorPause(t *testing.T) {
	r := newRig(t).start()
	stuck, other := r.version(), r.version()
	var asked, ended atomic.Bool
	stuck.current = func() bool {
		asked.Store(true)
		<-r.ctx.Done()
		return true
	}
	sealed := make(chan error, 1)
	go func() {
		err := r.Seal(stuck.gen, r.bind("slow", "v1", stuck))
		ended.Store(true)
		sealed <- err
	}()
	r.eventually("the helper's lookup", asked.Load)
	r.seal(other, r.bind("data", "v1", other))
	if ended.Load() {
		t.Error("the second version waited for the first")
	}
	r.Pause(0)
	if err := <-sealed; !errors.Is(err, context.Canceled) {
		t.Errorf("the stuck seal ended with %v", err)
	}
}
