package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

func TestUpkeepScripts(t *testing.T) {
	t.Parallel()
	runUpkeepScripts(t, "testdata/upkeep")
}

// runUpkeepScripts gives each script a NAS that serves its directory nas, and a daemon to start,
// which mounts nas/{dataset}/{version} at $MNT. The methods of upkeepRig are its further commands.
func runUpkeepScripts(t *testing.T, dir string) {
	testenv.NeedFUSE(t)
	harness.Binary(t)
	work := testenv.TempDir(t)
	command := func(run func(*upkeepRig, *testscript.TestScript, []string)) func(*testscript.TestScript, bool, []string) {
		return func(ts *testscript.TestScript, negated bool, args []string) {
			if negated {
				ts.Fatalf("this command cannot be negated")
			}
			run(ts.Value(upkeepRigKey{}).(*upkeepRig), ts, args)
		}
	}
	testscript.Run(t, testscript.Params{
		Dir: dir,
		Setup: func(env *testscript.Env) error {
			return setUpUpkeepRig(env, filepath.Join(work, filepath.Base(env.WorkDir)))
		},
		Condition: func(name string) (bool, error) {
			if name != "root" {
				return false, errors.New("unknown condition " + name)
			}
			return os.Geteuid() == 0, nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"daemon": command((*upkeepRig).daemon), "nas": command((*upkeepRig).setNAS), "dataset": command((*upkeepRig).dataset),
			"exits": command((*upkeepRig).exits), "await": command((*upkeepRig).await), "metric": command((*upkeepRig).metric),
			"logged": command((*upkeepRig).logged), "unlogged": command((*upkeepRig).unlogged),
		},
	})
}

type upkeepRigKey struct{}

type upkeepRig struct {
	options harness.Options
	nas     *testnas.NAS
	process *harness.Process // nil until the script starts it
}

func setUpUpkeepRig(env *testscript.Env, dir string) error {
	backing := filepath.Join(env.WorkDir, "nas")
	if err := errors.Join(os.MkdirAll(backing, 0o755), os.MkdirAll(dir, 0o755)); err != nil {
		return err
	}
	nas, err := testnas.Start(testnas.Options{Dir: filepath.Join(dir, "nas"), Backing: backing, Client: testnas.Uncached})
	if err != nil {
		return err
	}
	r := &upkeepRig{nas: nas, options: harness.Options{
		Dir: dir, Mount: filepath.Join(dir, "mnt"), Socket: filepath.Join(dir, "sock"), Sources: []string{nas.Path("{dataset}", "{version}")},
	}}
	env.Defer(func() {
		if err := r.close(); err != nil {
			env.T().Fatal(err)
		}
	})
	binary, err := harness.Build()
	env.Values[upkeepRigKey{}] = r
	setScriptEnv(env, binary, r.options)
	env.Setenv("NAS", nas.Dir)
	env.Setenv("CACHE", filepath.Join(dir, "cache"))
	env.Setenv("UID", strconv.Itoa(os.Geteuid()))
	return err
}

func (r *upkeepRig) close() (err error) {
	r.nas.ClearFault()
	if r.process != nil {
		err = r.process.Close()
	}
	return errors.Join(err, r.nas.Close())
}

// daemon start CONFIG [FLAG...] | reload CONFIG | stop | restart | crash. The first passes on STAGEFS_STRICT_RELOAD.
func (r *upkeepRig) daemon(ts *testscript.TestScript, args []string) {
	var err error
	switch args[0] {
	case "start":
		r.options.Config, r.options.Args = ts.ReadFile(args[1]), args[2:]
		r.options.Env = []string{"STAGEFS_STRICT_RELOAD=" + ts.Getenv("STAGEFS_STRICT_RELOAD")}
		r.process, err = harness.Launch(r.options)
	case "reload":
		r.process.Config = ts.ReadFile(args[1])
		ts.Check(os.WriteFile(r.process.ConfigPath(), []byte(r.process.Config), 0o644))
		err = r.process.Signal(syscall.SIGHUP)
	case "stop":
		err = r.process.Stop()
	case "restart":
		ts.Check(r.process.Stop())
		err = r.process.Start()
	case "crash":
		var old int
		old, err = r.process.WaitServing(0)
		ts.Check(err)
		ts.Check(syscall.Kill(old, syscall.SIGKILL))
		_, err = r.process.WaitServing(old)
	default:
		ts.Fatalf("a daemon cannot %s", args[0])
	}
	ts.Check(err)
}

// nas hangs | hangs-statfs | hangs-listing DIR | fails | works | unmounted | mounted
func (r *upkeepRig) setNAS(ts *testscript.TestScript, args []string) {
	if change, ok := map[string]func(){"unmounted": r.nas.Unmount, "mounted": r.nas.Remount}[args[0]]; ok {
		change()
		return
	}
	if args[0] == "hangs-listing" {
		r.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Readdir}, Prefix: args[1]})
		return
	}
	fault, ok := map[string]testnas.Fault{
		"hangs": {Hang: true}, "hangs-statfs": {Hang: true, Ops: []testnas.Op{testnas.Statfs}}, "fails": {Errno: syscall.EIO}, "works": {},
	}[args[0]]
	if !ok {
		ts.Fatalf("a NAS has no state %s", args[0])
	}
	r.nas.SetFault(fault)
}

// dataset FILES DIR... fills each directory of the NAS with the files f0, f1 and so on, of 64 KiB each.
func (r *upkeepRig) dataset(ts *testscript.TestScript, args []string) {
	files, err := strconv.Atoi(args[0])
	ts.Check(err)
	for _, dir := range args[1:] {
		ts.Check(os.MkdirAll(r.nas.BackingPath(dir), 0o755))
		for i := range files {
			name := "f" + strconv.Itoa(i)
			content := strings.Repeat(dir+name, 64<<10)[:64<<10]
			ts.Check(os.WriteFile(r.nas.BackingPath(dir, name), []byte(content), 0o644))
		}
	}
}

// run takes [uid=N] stagefs ARG...
func (r *upkeepRig) run(ts *testscript.TestScript, args []string) harness.Result {
	var user *harness.User
	if number, ok := strings.CutPrefix(args[0], "uid="); ok {
		uid, err := strconv.ParseUint(number, 10, 32)
		ts.Check(err)
		user, args = &harness.User{UID: uint32(uid), GID: uint32(uid)}, args[1:]
	}
	command := r.process.Command(args[1:]...)
	command.User = user
	result, err := command.Run()
	ts.Check(err)
	return result
}

// exits CODE [uid=N] stagefs ARG...
func (r *upkeepRig) exits(ts *testscript.TestScript, args []string) {
	result := r.run(ts, args[1:])
	_, err := ts.Stdout().Write([]byte(result.Stdout))
	ts.Check(err)
	_, err = ts.Stderr().Write([]byte(result.Stderr))
	ts.Check(err)
	if strconv.Itoa(result.Code) != args[0] {
		ts.Fatalf("want exit code %s: %v", args[0], result)
	}
}

// await PATTERN stagefs ARG... repeats the command until its output matches.
func (r *upkeepRig) await(ts *testscript.TestScript, args []string) {
	r.awaitMatch(ts, args[0], func() string { return r.run(ts, args[1:]).Stdout })
}

// metric NAME VALUE waits until the series has the value.
func (r *upkeepRig) metric(ts *testscript.TestScript, args []string) {
	r.awaitMatch(ts, `^`+args[0]+`(\{.*\})? `+args[1]+`$`, func() string {
		_, body, err := r.process.Get("/metrics")
		ts.Check(err)
		return body
	})
}

// logged PATTERN waits until the daemon's log matches.
func (r *upkeepRig) logged(ts *testscript.TestScript, args []string) {
	r.awaitMatch(ts, args[0], r.process.Log)
}

// unlogged PATTERN fails if the log so far matches.
func (r *upkeepRig) unlogged(ts *testscript.TestScript, args []string) {
	if log := r.process.Log(); regexp.MustCompile("(?m)" + args[0]).MatchString(log) {
		ts.Fatalf("the log matches %s:\n%s", args[0], log)
	}
}

func (r *upkeepRig) awaitMatch(ts *testscript.TestScript, pattern string, read func() string) {
	wanted := regexp.MustCompile("(?m)" + pattern)
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		text := read()
		if line := wanted.FindString(text); line != "" {
			ts.Logf("%s", line)
			return
		}
		if time.Now().After(deadline) {
			ts.Fatalf("no match for %s in:\n%s\nThe daemon's log:\n%s", pattern, text, r.process.Log())
		}
	}
}
