package keeper

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/testkit/testenv"
)

func TestHundredKills(t *testing.T) {
	r := newRig(t).start()
	pid, _ := r.child("ready")
	held := r.storePipe("fuse.main")
	descriptors := func() int {
		entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", r.cmd.Process.Pid))
		check(t, err)
		return len(entries)
	}
	before := descriptors()
	for range 20 {
		r.set("hold")
		for range 4 {
			r.kill(pid)
			pid, _ = r.child("start")
		}
		r.unset("hold")
		r.child("ready")
		r.kill(pid)
		var names string
		pid, names = r.child("ready")
		if names != "fuse.main" || !held() {
			t.Fatalf("inherited %q, held %v", names, held())
		}
	}
	if log := r.log(); strings.Count(log, "restarting it") != 100 || strings.Contains(log, "trying again") {
		t.Error("want 100 restarts and no back-off")
	}
	if after := descriptors(); after > before+5 {
		t.Errorf("the supervisor went from %d to %d descriptors", before, after)
	}
	r.signal(syscall.SIGTERM)
	r.expect("unmount")
	r.expectExit(0)
}

func TestStoreJustBeforeKill(t *testing.T) {
	r := newRig(t).start()
	r.set("file")
	r.child("ready")
	for i := range 30 {
		name := fmt.Sprintf("fuse.%02d", i)
		r.tell("store-and-die " + name + " file")
		if _, names := r.child("ready"); !strings.HasSuffix(names, name) || strings.Count(names, ",") != i {
			t.Fatalf("after storing %s, inherited %q", name, names)
		}
	}
}

func TestDescriptorsArriveAsStored(t *testing.T) {
	r := newRig(t).start()
	r.child("ready")
	for _, store := range []string{"a old", "a new", "b quick nonblocking"} {
		r.set(strings.Fields(store)[1])
		r.tell("store " + store)
		r.expect("stored")
	}
	held := r.storePipe("c")
	r.tell("panic")
	r.child("ready")
	r.tell("remove c")
	r.expect("removed")
	r.tell("bequeath")
	got := r.expect("bequeathed")
	for _, leak := range []string{"/new", "/quick", "NOTIFY_SOCKET", "LISTEN_", "WATCHDOG_USEC", supervisorVar} {
		if strings.Contains(got, leak) {
			t.Errorf("a grandchild inherits %s", leak)
		}
	}
	r.signal(syscall.SIGUSR2)
	if _, names := r.child("ready"); names != "a,b" || held() {
		t.Fatalf("inherited %q; the removed descriptor is held: %v", names, held())
	}
	for name, want := range map[string]string{"a": "new nonblocking: false", "b": "quick nonblocking: true"} {
		r.tell("inspect " + name)
		if got := r.expect("inspected"); got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
}

func TestRestarts(t *testing.T) {
	for _, command := range []string{"panic", "exit 1", "exit 75", "stop 75", "stuck 75", "zombie", "hang"} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			if command == "hang" {
				r = newRig(t, watchdogVar+"=1s")
			}
			r.start().child("ready")
			r.storePipe("state")
			r.tell(command)
			if _, names := r.child("ready"); names != "state" {
				t.Errorf("inherited %q", names)
			}
		})
	}
}

func TestEnds(t *testing.T) {
	for command, code := range map[string]int{"stop 0": 0, "stop 4": 4, "stop-stuck 0": 0, "exit 0": 0} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			r := newRig(t).start()
			r.child("ready")
			r.tell(command)
			if code != 0 || command == "exit 0" {
				r.expect("abandon")
			}
			r.expectExit(code)
		})
	}
}

func TestFirstChildFails(t *testing.T) {
	r := newRig(t)
	r.set("fail")
	r.start().expectExit(3) // and no Abandon: the mount point may be another daemon's
}

func TestBadLimit(t *testing.T) {
	r := newRig(t, limitVar+"=soon").start()
	r.expectExit(2)
	r.awaitLog(limitVar, 1)
}

func TestGivesUp(t *testing.T) {
	for _, trouble := range []string{"fail", "hold"} {
		t.Run(trouble, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, limitVar+"=1s").start()
			pid, _ := r.child("ready")
			held := r.storePipe("fuse.main")
			r.set(trouble)
			r.kill(pid)
			r.expect("abandon")
			if held() {
				t.Error("the descriptor is still held")
			}
			r.expectExit(1)
			if tries := strings.Count(r.log(), "trying again"); tries > 5 {
				t.Errorf("%d tries in a second", tries)
			}
		})
	}
}

func TestRecoversFromFailedStarts(t *testing.T) {
	r := newRig(t).start()
	pid, _ := r.child("ready")
	r.storePipe("state")
	r.set("fail")
	r.kill(pid)
	r.awaitLog("trying again", 2)
	r.signal(syscall.SIGHUP)
	r.unset("fail")
	if _, names := r.child("ready"); names != "state" {
		t.Errorf("inherited %q", names)
	}
	r.expect("reload")
}

func TestStopWhileNoChildCanStart(t *testing.T) {
	r := newRig(t).start()
	pid, _ := r.child("ready")
	r.set("fail")
	r.kill(pid)
	r.awaitLog("after=800ms", 1)
	r.signal(syscall.SIGTERM)
	r.expect("abandon")
	r.expect("")
	<-r.ended
	if r.cmd.ProcessState.ExitCode() <= 0 {
		t.Errorf("ended with %v", r.cmd.ProcessState)
	}
}

func TestSignalsWaitForASuccessor(t *testing.T) {
	for sig, effect := range map[syscall.Signal]string{syscall.SIGHUP: "reload", syscall.SIGUSR2: "ready", syscall.SIGTERM: "unmount"} {
		t.Run(sig.String(), func(t *testing.T) {
			r := newRig(t).start()
			pid, _ := r.child("ready")
			r.set("hold")
			r.kill(pid)
			starting, _ := r.child("start")
			r.signal(sig)
			time.Sleep(tick) // time for a wrongly forwarded signal to kill it
			r.unset("hold")
			if pid, _ := r.child("ready"); pid != starting {
				t.Error("the starting child was replaced")
			}
			r.expect(effect)
		})
	}
}

func TestCtrlC(t *testing.T) {
	t.Run("serving", func(t *testing.T) {
		r := newRig(t).start()
		r.child("ready")
		r.signalGroup(syscall.SIGINT)
		r.expect("unmount")
		r.expectExit(0)
	})
	t.Run("first start", func(t *testing.T) {
		r := newRig(t)
		r.set("hold")
		r.start().child("start")
		r.signalGroup(syscall.SIGINT)
		r.expectExit(0)
	})
	t.Run("takeover", func(t *testing.T) {
		r := newRig(t).start()
		pid, _ := r.child("ready")
		r.set("hold")
		r.kill(pid)
		r.child("start")
		r.signalGroup(syscall.SIGINT)
		r.expect("abandon")
		r.expectExit(0)
	})
}

func TestChildDiesWithSupervisor(t *testing.T) {
	t.Run("plain", func(t *testing.T) {
		r := newRig(t).start()
		r.child("ready")
		r.signal(syscall.SIGKILL)
		r.expectExit(-1)
	})
	t.Run("after acting as a user", func(t *testing.T) {
		testenv.NeedRoot(t)
		r := newRig(t).start()
		pid, _ := r.child("ready")
		defer func() {
			if t.Failed() {
				r.kill(pid)
			}
		}()
		r.tell("setfsuid")
		r.expect("changed")
		r.signal(syscall.SIGKILL)
		r.expectExit(-1)
	})
}

func TestOnlyTheChildIsHeard(t *testing.T) {
	r := newRig(t).start()
	pid, _ := r.child("ready")
	r.storePipe("state")
	r.tell("address")
	other, err := newClient(r.expect("address"), 0)
	check(t, err)
	check(t, other.Store("foreign", 0))
	check(t, other.Remove("state"))
	other.Stopping()
	r.kill(pid)
	if _, names := r.child("ready"); names != "state" {
		t.Errorf("inherited %q", names)
	}
}

func TestSuspensionIsNotSilence(t *testing.T) {
	t.Parallel()
	r := newRig(t, watchdogVar+"=2s").start()
	r.child("ready")
	r.signalGroup(syscall.SIGSTOP)
	time.Sleep(3 * time.Second)
	r.signal(syscall.SIGCONT) // the supervisor looks first
	time.Sleep(2 * tick)
	r.signalGroup(syscall.SIGCONT)
	r.signal(syscall.SIGTERM)
	r.expect("unmount")
	r.expectExit(0)
}

func TestUpgrade(t *testing.T) {
	r := newRig(t)
	program, err := os.ReadFile(r.cmd.Path)
	check(t, err)
	at := func(name string) string { return filepath.Join(r.dir, name) }
	install := func(version string) {
		check(t, os.WriteFile(at(version), program, 0o700))
		check(t, os.Symlink(version, at("next")))
		check(t, os.Rename(at("next"), at("program")))
	}
	restartInto := func(want string) {
		t.Helper()
		r.signal(syscall.SIGUSR2)
		r.child("ready")
		r.tell("binary")
		if got := r.expect("binary"); got != want {
			t.Fatalf("runs %q, want %q", got, want)
		}
	}
	install("v1")
	r.cmd.Path, r.cmd.Args = at("program"), []string{"./program"}
	r.start().child("ready")
	install("v2")
	restartInto("v2")
	r.unset("program")
	r.unset("v1")
	restartInto("v1 (deleted)")
}

// A tick may find a child dying before it is reaped. That says nothing of why it ends, as an announced code does.
func TestFirstChildGetsASecondTryAfterAPanic(t *testing.T) {
	for name, c := range map[string]struct {
		before  func(*supervisor)
		retried bool
	}{
		"reaped at once":     {func(*supervisor) {}, true},
		"seen dying":         {func(s *supervisor) { s.expectEnd(killedBy(syscall.SIGKILL)) }, true},
		"its code announced": {func(s *supervisor) { s.expectEnd(outcome{code: panicCode}) }, false},
		"panicked before":    {func(s *supervisor) { s.retried = true }, false},
	} {
		t.Run(name, func(t *testing.T) {
			inbox, err := openInbox()
			if err != nil {
				t.Fatal(err)
			}
			defer inbox.close()
			s := &supervisor{Supervision: Supervision{Log: slog.New(slog.DiscardHandler)}, inbox: inbox, child: &child{process: &os.Process{}}}
			c.before(s)
			s.onExit(outcome{code: panicCode})
			if retried := !s.done; retried != c.retried {
				t.Errorf("retried is %t, want %t", retried, c.retried)
			}
		})
	}
}
