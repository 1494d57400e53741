package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
)

// Each script asks a user's question of a daemon of its own, mounted at $MNT with room for 64 MiB. $NAS has the
// datasets small (100 files of 10 kB), other (the same), large (20 MB) and huge (80 MB), each in a version v1.
func TestJobScripts(t *testing.T) {
	t.Parallel()
	scripts, err := filepath.Glob("testdata/job/*.txtar")
	if err != nil || len(scripts) == 0 {
		t.Fatal("no scripts", err)
	}
	for _, script := range scripts {
		t.Run(filepath.Base(script), func(t *testing.T) {
			t.Parallel()
			n := startNode(t, noPrefetchConfig+"capacity = \"64MiB\"\n")
			n.fill("sets/small/v1", 100, 10_000)
			n.fill("sets/other/v1", 100, 10_000)
			n.fill("sets/large/v1", 200, 100_000)
			if strings.Contains(script, "room") {
				n.fill("sets/huge/v1", 640, 125_000)
			}
			testscript.Run(t, n.scriptParams(script))
		})
	}
}

func (n *node) scriptParams(script string) testscript.Params {
	binary := harness.Binary(n.t)
	nas := &scriptNAS{n: n, resume: func() {}}
	return testscript.Params{
		Files: []string{script},
		Setup: func(env *testscript.Env) error {
			setScriptEnv(env, binary, n.Options)
			env.Setenv("NAS", n.nas.Path("sets"))
			env.Setenv("LOG", filepath.Join(n.Dir, "log"))
			env.Defer(n.nas.ClearFault)
			return nil
		},
		Condition: func(condition string) (bool, error) { return condition == "root" && os.Geteuid() == 0, nil },
		Cmds:      map[string]func(*testscript.TestScript, bool, []string){"until": scriptUntil, "nas": nas.set, "daemon": n.scriptDaemon},
	}
}

// scriptUntil is `until REGEXP COMMAND...`, which repeats a command until its output matches.
func scriptUntil(ts *testscript.TestScript, _ bool, args []string) {
	wanted := regexp.MustCompile("(?m)" + args[0])
	for start := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		err := ts.Exec(args[1], args[2:]...)
		if err == nil && wanted.MatchString(ts.ReadFile("stdout")) {
			return
		}
		if time.Since(start) > 30*time.Second {
			ts.Fatalf("the output never matched %s (%v)", args[0], err)
		}
	}
}

type scriptNAS struct {
	n      *node
	resume func()
}

// set is `nas slow`, `nas hung` or `nas well`. A slow NAS takes longer for large, or for the rest of huge, than `until` waits.
func (s *scriptNAS) set(ts *testscript.TestScript, _ bool, args []string) {
	switch args[0] {
	case "slow":
		_, s.resume = s.n.crawl("sets/", 0, 250*time.Millisecond)
	case "hung":
		s.n.nas.SetFault(testnas.Fault{Hang: true})
	case "well":
		s.resume()
		s.n.nas.ClearFault()
	default:
		ts.Fatalf("no such state of the NAS: %s", args[0])
	}
}

// scriptDaemon is `daemon restart`, `daemon upgrade` or `daemon crash`.
func (n *node) scriptDaemon(ts *testscript.TestScript, _ bool, args []string) {
	if args[0] == "restart" {
		ts.Check(n.Process.Stop())
		ts.Check(n.Process.Start())
		return
	}
	old, err := n.WaitServing(0)
	ts.Check(err)
	ts.Check(syscall.Kill(old, map[string]syscall.Signal{"upgrade": syscall.SIGUSR2, "crash": syscall.SIGKILL}[args[0]]))
	_, err = n.WaitServing(old)
	ts.Check(err)
}
