package harness

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

const raceReport = "WARNING: DATA RACE"

// User is an identity to run as. It needs no account.
type User struct {
	UID, GID uint32
	Groups   []uint32
}

// Command is a run of stagefs, or of another program.
type Command struct {
	Program string // stagefs if empty
	Args    []string
	Env     []string // added to the caller's, from which the settings of stagefs and Slurm are left out
	Dir     string   // "/" if empty
	Stdin   string
	User    *User         // the caller if nil
	Timeout time.Duration // for Run; 2 minutes if 0
}

// Result is how a command ended.
type Result struct {
	Args           []string
	Stdout, Stderr string
	Code           int // 128 + N after signal N
}

func (r Result) String() string {
	return fmt.Sprintf("%q exited %d\nstdout: %s\nstderr: %s", r.Args, r.Code, r.Stdout, r.Stderr)
}

// Cmd prepares the command, in a process group of its own that is killed when ctx ends.
func (c Command) Cmd(ctx context.Context) (*exec.Cmd, error) {
	program := c.Program
	if program == "" {
		var err error
		if program, err = Build(); err != nil {
			return nil, err
		}
	}
	cmd := exec.CommandContext(ctx, program, c.Args...)
	cmd.Dir = cmp.Or(c.Dir, "/")
	cmd.Env = slices.Concat(slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "STAGEFS_") || strings.HasPrefix(v, "SLURM_") || strings.HasPrefix(v, "NOTIFY_SOCKET=")
	}), []string{"GORACE=atexit_sleep_ms=0"}, c.Env)
	if c.Stdin != "" {
		cmd.Stdin = strings.NewReader(c.Stdin)
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if u := c.User; u != nil {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: u.UID, Gid: u.GID, Groups: u.Groups}
	}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 5 * time.Second
	return cmd, nil
}

// Run waits for the command. An exit code is no error; a timeout or a reported data race is.
func (c Command) Run() (Result, error) {
	timeout := cmp.Or(c.Timeout, 2*time.Minute)
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	cmd, err := c.Cmd(ctx)
	if err != nil {
		return Result{}, err
	}
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	done := make(chan error, 1)
	go func() { done <- cmd.Run() }()
	select {
	case err = <-done:
	case <-time.After(timeout + 2*cmd.WaitDelay):
		return Result{}, fmt.Errorf("%q did not end in %v, and SIGKILL did not end it", cmd.Args, timeout)
	}
	if cmd.ProcessState == nil {
		return Result{}, err
	}
	r := Result{cmd.Args, stdout.String(), stderr.String(), exitCode(cmd.ProcessState)}
	if ctx.Err() != nil {
		return r, fmt.Errorf("killed after %v: %v", timeout, r)
	}
	if strings.Contains(r.Stderr, raceReport) {
		return r, fmt.Errorf("data race: %v", r)
	}
	return r, nil
}

func exitCode(state *os.ProcessState) int {
	if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return 128 + int(status.Signal())
	}
	return state.ExitCode()
}

// Run is Command.Run for a test.
func Run(t testing.TB, c Command) Result {
	t.Helper()
	r, err := c.Run()
	if err != nil {
		t.Fatal(err)
	}
	return r
}

// Want requires an exit code, and that stderr holds each phrase.
func (r Result) Want(t testing.TB, code int, phrases ...string) Result {
	t.Helper()
	if r.Code != code {
		t.Fatalf("want exit code %d: %v", code, r)
	}
	for _, phrase := range phrases {
		if !strings.Contains(r.Stderr, phrase) {
			t.Fatalf("want %q in stderr: %v", phrase, r)
		}
	}
	return r
}

// JSON decodes a command's stdout, whatever its exit code.
func JSON[T any](t testing.TB, r Result) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(r.Stdout), &value); err != nil {
		t.Fatalf("stdout is no %T: %v: %v", value, err, r)
	}
	return value
}

// Eventually waits for a condition, and fails the test after 30 seconds.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("waited %v for %s", patience, what)
		}
	}
}
