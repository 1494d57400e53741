package access

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"stagefs/fusefs"
	"stagefs/internal/fault"
	"stagefs/internal/source"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const life = time.Minute

var (
	alice   = source.Identity{UID: 1001, GID: 1001}
	bob     = source.Identity{UID: 1002, GID: 1002, Groups: []int{2000}}
	errDown = fault.Unavailable.Errorf("down")
)

// testClock moves only when a test moves it.
type testClock struct{ elapsed atomic.Int64 }

func (c *testClock) now() time.Time {
	return time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC).Add(time.Duration(c.elapsed.Load()))
}

func (c *testClock) advance(d time.Duration) time.Time {
	c.elapsed.Add(int64(d))
	return c.now()
}

func newAuthority(t *testing.T) (*Authority, *testClock) {
	clock := &testClock{}
	var workers sync.WaitGroup
	t.Cleanup(workers.Wait)
	authority := New(Options{
		Shared:       true,
		RecheckAfter: func() time.Duration { return life },
		Now:          clock.now,
		Spawn: func(work func(context.Context)) bool {
			workers.Go(func() { work(t.Context()) })
			return true
		},
	})
	authority.accounts.lookUp = func(context.Context, uint32) ([]int, error) { return nil, nil }
	authority.accounts.running = func(source.Identity) bool { return false }
	return authority, clock
}

type answer struct {
	rights fusefs.Rights
	err    error
}

// scriptedGate is a gate whose source says what the test sends it.
type scriptedGate struct {
	*Gate
	clock          *testClock
	answers        chan answer
	asked, expired atomic.Int32
}

func newScriptedGate(t *testing.T) *scriptedGate {
	authority, clock := newAuthority(t)
	g := &scriptedGate{clock: clock, answers: make(chan answer, 1)}
	g.Gate = authority.Gate(GateOptions{
		Judge: func(ctx context.Context, _ source.Identity) (fusefs.Rights, error) {
			g.asked.Add(1)
			g.Idle() // it would deadlock if the gate's lock were held
			select {
			case a := <-g.answers:
				return a.rights, a.err
			case <-ctx.Done():
				return 0, ctx.Err()
			}
		},
		Expire: func() {
			g.expired.Add(1)
			g.Grants() // as the kernel does
		},
	})
	return g
}

func (g *scriptedGate) answer(t *testing.T, who source.Identity, a answer) (fusefs.Rights, error) {
	g.answers <- a
	return g.rights(t.Context(), who)
}

func (g *scriptedGate) admit(t *testing.T, who source.Identity, rights fusefs.Rights) {
	t.Helper()
	if got, err := g.answer(t, who, answer{rights: rights}); got != rights || err != nil {
		t.Fatalf("the source said %v, and the gate %v (%v)", rights, got, err)
	}
}

func TestGrantLifetime(t *testing.T) {
	for _, c := range []struct {
		name         string
		rights       fusefs.Rights
		age          time.Duration
		knows, inACL bool
	}{
		{"new", AllRights, 0, true, true},
		{"before renewal", AllRights, life - graceTime/4 - 1, true, true},
		{"due for renewal", AllRights, life - graceTime/4, false, true},
		{"run out", AllRights, life, false, false},
		{"partial and new", fusefs.Search, partialTime - 1, true, true},
		{"partial and perhaps wider by now", fusefs.Search, partialTime, false, true},
		{"refused", 0, 0, false, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			g := newScriptedGate(t)
			g.admit(t, alice, c.rights)
			g.clock.advance(c.age)
			if got := g.Knows(alice.UID); got != c.knows {
				t.Errorf("Knows is %v", got)
			}
			if got := slices.Contains(g.Grants(), fusefs.Grant{UID: alice.UID, Rights: c.rights}); got != c.inACL {
				t.Errorf("the ACL is %v", g.Grants())
			}
			if g.Knows(bob.UID) {
				t.Error("the gate knows a user who never asked")
			}
		})
	}
}

func TestShortGrantOutlastsTheKernelsCheck(t *testing.T) {
	g := newScriptedGate(t)
	g.authority.opt.RecheckAfter = func() time.Duration { return time.Millisecond }
	g.admit(t, alice, AllRights)
	g.clock.advance(confirmTime - 1)
	if len(g.Grants()) != 1 {
		t.Error("the grant left the ACL before the kernel could read it")
	}
	g.clock.advance(1)
	if len(g.Grants()) != 0 {
		t.Error("the grant is still in the ACL")
	}
}

func TestSweepExpiresEachLapseOnce(t *testing.T) {
	g := newScriptedGate(t)
	g.admit(t, alice, AllRights)
	g.clock.advance(life / 2)
	g.admit(t, bob, AllRights)
	for i, step := range []struct {
		advance time.Duration
		expires int32
		idle    bool
	}{{life/2 - 1, 0, false}, {1, 1, false}, {0, 0, false}, {life / 2, 1, true}, {life, 0, true}} {
		g.expired.Store(0)
		g.Sweep(g.clock.advance(step.advance))
		if g.expired.Load() != step.expires || g.Idle() != step.idle {
			t.Errorf("sweep %d: expired %d times, idle %v; want %+v", i, g.expired.Load(), g.Idle(), step)
		}
	}
	now := g.clock.now()
	if n := testing.AllocsPerRun(10, func() { g.Sweep(now) }); n != 0 {
		t.Errorf("the sweep of an idle gate allocates %v times", n)
	}
}

func TestOldGrantStandsUntilTheSourceRefuses(t *testing.T) {
	g := newScriptedGate(t)
	g.admit(t, alice, AllRights)
	g.Sweep(g.clock.advance(10 * life))
	if rights, err := g.answer(t, alice, answer{err: errDown}); rights != AllRights || err != nil {
		t.Errorf("a user with an old grant got %v (%v)", rights, err)
	}
	if rights, err := g.answer(t, bob, answer{AllRights, errDown}); rights != 0 || !errors.Is(err, errDown) {
		t.Errorf("a user without one got %v (%v)", rights, err)
	}
	g.expired.Store(0)
	g.Sweep(g.clock.advance(graceTime))
	if g.expired.Load() != 1 || len(g.Grants()) != 0 {
		t.Errorf("after the grace: expired %d times, and the ACL is %v", g.expired.Load(), g.Grants())
	}
	g.admit(t, alice, 0)
	if rights, _ := g.answer(t, alice, answer{err: errDown}); rights != 0 {
		t.Errorf("an outage gave %v to a user who had been refused", rights)
	}
}

func TestWaitingForASilentSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newScriptedGate(t)
		g.admit(t, alice, AllRights)
		g.clock.advance(2 * life)
		for _, c := range []struct {
			who    source.Identity
			up     bool
			wait   time.Duration
			rights fusefs.Rights
		}{{alice, true, shortWait, AllRights}, {bob, true, longWait, 0}, {bob, false, outageWait, 0}} {
			g.sourceUp = func() bool { return c.up }
			began := time.Now()
			rights, err := g.rights(t.Context(), c.who)
			if rights != c.rights || time.Since(began) != c.wait || (fault.Of(err) == fault.Unavailable) != (rights == 0) {
				t.Errorf("%+v: got %v (%v) after %v", c, rights, err, time.Since(began))
			}
		}
		if g.asked.Load() != 3 {
			t.Errorf("the source was asked %d times; a user's second attempt should join the first", g.asked.Load())
		}
		g.Sweep(g.clock.advance(2 * life))
		if g.Idle() {
			t.Error("the gate is idle with questions under way")
		}
	})
}

func TestAnswerFromBeforeARevocationIsDropped(t *testing.T) {
	for _, second := range []fusefs.Rights{0, AllRights} {
		synctest.Test(t, func(t *testing.T) {
			g := newScriptedGate(t)
			got := make(chan fusefs.Rights)
			go func() {
				rights, _ := g.rights(t.Context(), alice)
				got <- rights
			}()
			synctest.Wait()
			g.Revoke()
			g.answers <- answer{rights: AllRights}
			synctest.Wait()
			if len(g.Grants()) != 0 {
				t.Errorf("the old answer made the ACL %v", g.Grants())
			}
			g.answers <- answer{rights: second}
			if rights := <-got; rights != second {
				t.Errorf("the reader got %v, and the source now says %v", rights, second)
			}
		})
	}
}

func TestQuestionAfterShutdown(t *testing.T) {
	g := newScriptedGate(t)
	g.authority.opt.Spawn = func(func(context.Context)) bool { return false }
	if rights, err := g.rights(t.Context(), alice); rights != 0 || !errors.Is(err, context.Canceled) || !g.Idle() {
		t.Errorf("got %v (%v), idle %v", rights, err, g.Idle())
	}
}

func TestFullGateDropsTheOldestGrant(t *testing.T) {
	var clock testClock
	table := newGrantTable(nil, clock.now())
	for uid := range uint32(maxGrants + 1) {
		table.record(source.Identity{UID: uid}, AllRights, clock.advance(time.Millisecond), life)
	}
	if _, kept := table.get(0); kept || len(table.byUID) != maxGrants {
		t.Errorf("%d grants; the oldest was kept: %v", len(table.byUID), kept)
	}
}

func TestStoredFormat(t *testing.T) {
	var clock testClock
	got, err := json.Marshal(Stored{
		Grants: []Grant{{Who: bob, Rights: AllRights, Until: clock.now()}},
		Verdicts: []Verdict{
			{UID: 1, Class: 1 << 63, Rights: fusefs.Read, Until: clock.now()},
			{UID: 1, Serial: 7, Until: clock.now()},
		},
	})
	const want = `{"PerUser":false,` +
		`"Grants":[{"who":{"uid":1002,"gid":1002,"groups":[2000]},"rights":5,"until":"2026-01-01T00:00:00Z"}],` +
		`"Verdicts":[{"uid":1,"class":"9223372036854775808","rights":4,"until":"2026-01-01T00:00:00Z"},` +
		`{"uid":1,"serial":7,"rights":0,"until":"2026-01-01T00:00:00Z"}]}`
	if err != nil || string(got) != want {
		t.Errorf("got %s (%v)", got, err)
	}
}
