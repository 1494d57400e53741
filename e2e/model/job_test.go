package model

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
)

// job is a command under `stagefs run`. It prints its path, and then echoes its input until that ends.
// The actor reads the data on its behalf.
type job struct {
	run    *exec.Cmd
	killed bool // `run` was, and the command lives on
	input  *os.File
	output *os.File
	lines  *bufio.Scanner
	errors *os.File // a file, so that waiting for `run` does not wait for its command
	hold   *hold
}

func (a *actor) spawnJob(r request) (*job, error) {
	args := slices.Concat([]string{"run", "--quiet"}, r.args(), []string{"--", "sh", "-c", `echo "$STAGEFS_PATH"; exec cat`})
	run, err := a.command(args...).Cmd(a.h.ctx())
	if err != nil {
		return nil, err
	}
	stdin, input, inErr := os.Pipe()
	output, stdout, outErr := os.Pipe()
	stderr, fileErr := os.CreateTemp(a.h.node.dir, "stderr")
	run.Stdin, run.Stdout, run.Stderr = stdin, stdout, stderr
	err = errors.Join(inErr, outErr, fileErr)
	if err == nil {
		err = run.Start()
	}
	// These ends are the command's now.
	_ = stdin.Close()
	_ = stdout.Close()
	if err != nil {
		return nil, errors.Join(err, input.Close(), output.Close(), stderr.Close())
	}
	return &job{run: run, input: input, output: output, lines: bufio.NewScanner(output), errors: stderr}, nil
}

// finish ends the command, and returns how `run` exited, unless that was killed.
func (j *job) finish() error {
	defer j.output.Close()
	defer j.errors.Close()
	_ = j.input.Close()
	for j.lines.Scan() {
	}
	if j.killed {
		return nil
	}
	_ = j.run.Wait() // the exit code says it all
	stderr, err := os.ReadFile(j.errors.Name())
	if err != nil {
		return err
	}
	return exitError(j.run.ProcessState.ExitCode(), string(stderr))
}

func (a *actor) startJob(r request) {
	try := a.begin(r)
	a.logf("run %s ...", r)
	j, err := a.spawnJob(r)
	if err != nil {
		a.h.t.Errorf("seed %d: cannot start run: %v", a.h.seed, err)
		return
	}
	if !j.lines.Scan() {
		err := j.finish()
		a.logf("... %s", outcome(err))
		a.checkStageExit(try, err)
		return
	}
	path := strings.TrimSpace(j.lines.Text())
	a.logf("... its command has %s", path)
	try.succeeded()
	j.hold = a.newHold(try, r.versions[0], path)
	a.job = j
}

// killRun kills `run` alone. A command that dies with it needs no lease any more.
func (a *actor) killRun() {
	j := a.job
	if j.killed {
		return
	}
	j.killed = true
	_ = j.run.Process.Kill() // the echo below tells what came of it
	_ = j.run.Wait()
	_, _ = fmt.Fprintln(j.input, "still there?")
	alive := j.lines.Scan()
	a.logf("kill run; its command lives on: %v", alive)
	if !alive {
		a.endJob()
	}
}

func (a *actor) endJob() {
	j := a.job
	a.job = nil
	a.logf("the command under run ends")
	err := j.finish()
	a.h.check(exitCodeFits, err == nil, "%s: run of a command that exits 0: %s", a.name, outcome(err))
}
