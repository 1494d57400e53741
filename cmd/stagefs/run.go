package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/lease"
	"stagefs/internal/mountns"
	"stagefs/internal/text"
)

const releasePatience = 10 * time.Second

func runCommand() *cli.Command {
	return &cli.Command{
		Name:      "run",
		Usage:     "stage versions, and hold them for the life of a command",
		ArgsUsage: "REF... -- COMMAND [ARGUMENT...]",
		Description: `The command finds the first path in STAGEFS_PATH and, with several references, each
in STAGEFS_PATH_1, STAGEFS_PATH_2 and so on. Signals and the exit code pass through.
The versions stay held until the command ends, even if stagefs itself is killed.
Then a line for each says whether the command used it, and where its data came from.
With no daemon, a directory or archive gets a private mount for the time being.

--in-place shows the command the staged copy at the NAS path itself, read-only, so
that absolute paths and Python environments hit the cache. --writable lets it create
files beside the data; they go to local scratch, and are discarded when it ends.
Both need user namespaces, and change nothing for other processes.

Examples:
  stagefs run imagenet@v3 -- sh -c 'python train.py --data "$STAGEFS_PATH"'
  stagefs run /nas/me/train /nas/me/val --no-wait -- ./train.sh
  stagefs run /nas/me/images /nas/me/venv --in-place -- python train.py
  stagefs run wiki@v2 --in-place --writable -- python tokenize.py`,
		Flags: append(stagingFlags(),
			toggle("in-place", "show the command the staged copy at its path on the NAS"),
			toggle("writable", "let the command write beside the data, into scratch that is discarded"),
			option("cache-dir", "with no daemon, keep local data in `DIR`; for one reference"),
			zipEncodingFlag(),
			socketFlag(),
		),
		Action: runRun,
	}
}

// holding is one lease, on the node's daemon or on a private mount.
type holding struct {
	client *api.Client
	staging
}

func runRun(c *cli.Context) error {
	args := c.Args().Slice()
	split := slices.Index(args, "--")
	if split < 1 || split == len(args)-1 {
		return fault.Usage.Errorf("the usage is `stagefs run REF... -- COMMAND`, with -- before the command")
	}
	words, argv := args[:split], args[split+1:]
	s, err := readStaging(c, words)
	if err != nil {
		return err
	}
	s.Lease, s.WhileAlive = text.Raw(lease.RunPrefix+strings.ToLower(rand.Text()[:16])), true
	command := exec.Command(argv[0], argv[1:]...)
	if command.Err != nil { // known before hours of staging
		return cannotRun(command.Err)
	}
	place := &placement{inPlace: c.Bool("in-place"), writable: c.Bool("writable"), timeout: s.timeout}
	s.InPlace, s.Writable = place.inPlace, place.writable
	if err := place.checkKernel(); err != nil {
		return err
	}

	signals := make(chan os.Signal, 16)
	for _, sig := range []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2} {
		if !signal.Ignored(sig) { // under nohup the command must go on ignoring it too
			signal.Notify(signals, sig)
		}
	}
	// A standard error that was closed must not skip the cleaning up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	var (
		held   []holding
		mounts []*privateMount
		paths  []text.Raw
		ran    bool
	)
	defer func() {
		report, err := releaseAll(held)
		if ran && err != nil {
			say("warning: cannot release the lease, which will lapse by itself: %s", harmless(err.Error()))
		}
		if ran && !s.quiet {
			report.print(place.inPlace)
		}
		for _, m := range mounts {
			m.stop()
		}
		place.discard(s.quiet)
	}()
	err = untilSignal(c.Context, signals, func(ctx context.Context) (err error) {
		client := connect(c)
		_, absent := client.Info(ctx)
		// A daemon that drops the connection is restarting, or crowded, but it is there.
		if fault.Of(absent) != fault.Unreachable || errors.Is(absent, api.ErrBroken) {
			if c.IsSet("zip-encoding") {
				return fault.Usage.Errorf("--zip-encoding is for a run with no daemon; set zip_encoding for the daemon's source, or use `stagefs mount`")
			}
			held = []holding{{client, s}}
		} else if mounts, held, err = mountPrivately(ctx, c, words, s, absent); err != nil {
			return err
		}
		for _, h := range held {
			if err := place.checkSources(ctx, h); err != nil {
				return err
			}
		}
		if err := place.checkProgram(ctx, command.Path); err != nil {
			return err
		}
		var versions []api.Status
		for _, h := range held {
			list, err := h.send(ctx, h.client)
			if err != nil {
				return err
			}
			versions = append(versions, list.Versions...)
		}
		paths, err = place.arrange(ctx, versions)
		return err
	})
	if err != nil {
		return err
	}
	child, err := launcher(command, s.Lease, held, place.plan)
	if err != nil {
		return err
	}
	child.Env = withPaths(os.Environ(), paths)
	err = runToEnd(child, signals)
	ran = child.ProcessState != nil
	return err
}

// untilSignal runs work, and cancels it at the first signal.
func untilSignal(ctx context.Context, signals <-chan os.Signal, work func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- work(ctx) }()
	select {
	case err := <-done:
		return err
	case sig := <-signals:
		cancel()
		select {
		case <-done: //nolint:errcheck // the signal is the outcome
		case <-time.After(releasePatience): // stuck on a hung NAS; the lease and the mounts end with this process
			os.Exit(int(killedBy(sig)))
		}
		return killedBy(sig)
	}
}

func killedBy(sig os.Signal) exitStatus {
	number, _ := sig.(syscall.Signal)
	return exitStatus(128 + int(number))
}

// withPaths also drops the paths of an outer run, which would be taken for this one's.
func withPaths(env []string, paths []text.Raw) []string {
	env = slices.DeleteFunc(env, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name == "STAGEFS_PATH" || strings.TrimRight(name, "0123456789") == "STAGEFS_PATH_"
	})
	env = append(env, "STAGEFS_PATH="+string(paths[0]))
	if len(paths) > 1 {
		for i, path := range paths {
			env = append(env, fmt.Sprintf("STAGEFS_PATH_%d=%s", i+1, path))
		}
	}
	return env
}

// cannotRun uses the shell's exit codes.
func cannotRun(err error) error {
	say("cannot run the command: %s", harmless(err.Error()))
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitStatus(127)
	}
	return exitStatus(126)
}

func runToEnd(command *exec.Cmd, signals <-chan os.Signal) error {
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	err := command.Start()
	if inNamespace := command.SysProcAttr != nil; err != nil && inNamespace {
		return mountns.Explain(err)
	}
	if err != nil {
		return cannotRun(err)
	}
	done := make(chan error, 1)
	go func() { done <- command.Wait() }()
	for {
		select {
		case sig := <-signals:
			// The terminal sends these to the command too, and a second Ctrl-C often means "quit without saving".
			typed := (sig == syscall.SIGINT || sig == syscall.SIGQUIT) &&
				slices.ContainsFunc([]*os.File{os.Stdin, os.Stdout, os.Stderr}, inForeground)
			if !typed {
				_ = command.Process.Signal(sig) // it may have just ended
			}
		case err := <-done:
			if command.ProcessState == nil {
				return err
			}
			if status, ok := command.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
				return killedBy(status.Signal())
			}
			return exitStatus(command.ProcessState.ExitCode())
		}
	}
}
