package present

import (
	"context"
	"errors"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
)

// stuckSubject waits wherever a real one could have to wait for the source.
type stuckSubject struct {
	Subject
	retired bool
	answer  chan string
}

func (s *stuckSubject) Current() bool { return !s.retired }

// Predecessors stands for the wait until the kernel has forgotten those.
func (s *stuckSubject) Predecessors() []*View {
	<-s.answer
	s.retired = true
	return nil
}

func (s *stuckSubject) AdmitImage(ctx context.Context) string {
	select {
	case why := <-s.answer:
		return why
	case <-ctx.Done():
		return "called off"
	}
}

func newStuckView(t *testing.T) (*View, chan<- string) {
	subject := &stuckSubject{answer: make(chan string)}
	p := New(Options{Spawn: func(work func(context.Context)) bool {
		go work(t.Context())
		return true
	}})
	return p.Add(&cache.Generation{}, fusefs.Entry{}, "", subject), subject.answer
}

func wantUnlocked(t *testing.T, v *View) {
	t.Helper()
	synctest.Wait()
	if !v.mu.TryLock() {
		t.Error("the view is locked while it waits for the source")
		return
	}
	v.mu.Unlock()
}

func TestPathIsTakenWithoutTheLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		v, answer := newStuckView(t)
		go func() { _ = v.reconcile() }()
		wantUnlocked(t, v)
		answer <- ""
	})
}

func TestDraftIsAdmittedWithoutTheLock(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(v *View, answer chan<- string)
		want error
	}{
		"admitted": {func(_ *View, answer chan<- string) { answer <- "" }, nil},
		"refused":  {func(_ *View, answer chan<- string) { answer <- "no" }, errNotAdmitted},
		"dropped":  {func(v *View, _ chan<- string) { v.leaveImage() }, errNotAdmitted},
	} {
		synctest.Test(t, func(t *testing.T) {
			v, answer := newStuckView(t)
			v.mu.Lock()
			v.startDraft(func(context.Context, *draft) error { return nil })
			v.mu.Unlock()
			wantUnlocked(t, v)
			d := v.draft.Load()
			if d.finished() {
				t.Fatalf("%s: the draft could be attached before it is admitted", name)
			}
			c.end(v, answer)
			<-d.done
			if !errors.Is(d.err, c.want) {
				t.Errorf("%s: got %v, want %v", name, d.err, c.want)
			}
		})
	}
}

func TestEvictionWaitsForTheLockUnlessItsHolderIsStuck(t *testing.T) {
	for _, c := range []struct{ forgetting, hangs, locks bool }{{false, true, true}, {true, false, true}, {true, true, false}} {
		synctest.Test(t, func(t *testing.T) {
			v, _ := newStuckView(t)
			v.mu.Lock()
			v.forgetting.Store(c.forgetting)
			defer time.AfterFunc(time.Second, v.mu.Unlock).Stop()
			if locks := v.lockUnlessStuck(func(string) bool { return c.hangs }); locks != c.locks {
				t.Errorf("%+v: got the lock: %v", c, locks)
			}
		})
	}
}

func TestCallerOfAProcess(t *testing.T) {
	caller, known := callerOf(os.Getpid())
	if !known || int(caller.UID) != os.Geteuid() || int(caller.GID) != os.Getegid() || int(caller.PID) != os.Getpid() {
		t.Errorf("got %+v, %v", caller, known)
	}
	const beyondAnyPID = 1 << 23
	if caller, known := callerOf(beyondAnyPID); known {
		t.Errorf("a process that does not exist is %+v", caller)
	}
}
