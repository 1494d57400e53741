package keeper

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// The test binary also plays a program that uses this package as stagefs does.
// It reports on stdout, takes commands on stdin, and starts as the files in its
// working directory tell it to.
const (
	roleVar     = "KEEPER_TEST_PROGRAM"
	watchdogVar = "KEEPER_TEST_WATCHDOG"
	patience    = 20 * time.Second
)

func init() {
	if os.Getenv(roleVar) != "" {
		runtime.LockOSThread() // keeps the program on the main thread
	}
}

func TestMain(m *testing.M) {
	if os.Getenv(roleVar) == "" {
		os.Exit(m.Run())
	}
	c, err := FromEnv()
	must(err)
	if c.Managed() {
		serve(c)
	}
	s := Supervision{Abandon: func() { fmt.Println("abandon") }}
	if watchdog, err := time.ParseDuration(os.Getenv(watchdogVar)); err == nil {
		os.Exit(supervise(s, watchdog))
	}
	os.Exit(Supervise(s))
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}

func serve(c *Client) {
	fmt.Println("start", os.Getpid())
	if exists("fail") {
		os.Exit(3)
	}
	for exists("hold") {
		time.Sleep(time.Millisecond)
	}
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGUSR2)
	commands := make(chan []string)
	go func() {
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			commands <- strings.Fields(lines.Text())
		}
	}()
	c.Ready()
	fmt.Println("ready", os.Getpid(), strings.Join(c.Names(), ","))
	for ping := time.Tick(c.WatchdogInterval()); ; {
		select {
		case <-ping:
			c.Watchdog()
		case command := <-commands:
			obey(c, command[0], command[1:])
		case sig := <-signals:
			switch sig {
			case syscall.SIGHUP:
				fmt.Println("reload")
			case syscall.SIGUSR2:
				os.Exit(RestartCode)
			default:
				c.Stopping()
				fmt.Println("unmount")
				os.Exit(0)
			}
		}
	}
}

func obey(c *Client, command string, args []string) {
	switch command {
	case "store", "store-and-die": // NAME PATH
		fd, err := unix.Open(args[1], unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
		must(err)
		must(unix.SetNonblock(fd, len(args) > 2))
		must(c.Store(args[0], fd))
		if command == "store-and-die" {
			must(unix.Kill(os.Getpid(), unix.SIGKILL))
		}
		must(unix.Close(fd))
		fmt.Println("stored")
	case "remove":
		must(c.Remove(args[0]))
		fmt.Println("removed")
	case "inspect":
		fd, _ := c.Take(args[0])
		path, _ := os.Readlink(fmt.Sprintf("/proc/self/fd/%d", fd))
		flags, _ := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
		fmt.Println("inspected", filepath.Base(path), "nonblocking:", flags&unix.O_NONBLOCK != 0)
	case "bequeath":
		out, err := exec.Command("sh", "-c", "env; ls -l /proc/self/fd").Output()
		must(err)
		fmt.Printf("bequeathed %q\n", out)
	case "address":
		fmt.Println("address", c.address)
	case "binary":
		path, _ := os.Readlink(runningBinary)
		fmt.Println("binary", filepath.Base(path))
	case "setfsuid":
		must(unix.Setfsuid(65534))
		fmt.Println("changed")
		time.Sleep(time.Hour)
	case "panic":
		panic("as told")
	case "exit", "stop", "stuck", "stop-stuck": // CODE
		code, _ := strconv.Atoi(args[0])
		if strings.HasPrefix(command, "stop") {
			c.Stopping()
		}
		c.Exiting(code)
		if strings.HasSuffix(command, "stuck") {
			time.Sleep(time.Hour)
		}
		os.Exit(code)
	case "zombie": // ends the main thread alone: how a killed process with a stuck thread looks
		_, _, _ = unix.Syscall(unix.SYS_EXIT, 0, 0, 0)
	case "hang":
		time.Sleep(time.Hour)
	}
}

// rig is a supervisor in a process group of its own.
type rig struct {
	t     *testing.T
	dir   string
	cmd   *exec.Cmd
	stdin io.Writer
	lines chan string
	ended chan struct{}
}

func newRig(t *testing.T, env ...string) *rig {
	t.Helper()
	self, err := os.Executable()
	check(t, err)
	r := &rig{t: t, dir: t.TempDir(), cmd: exec.Command(self), lines: make(chan string, 1000), ended: make(chan struct{})}
	r.cmd.Dir, r.cmd.Env = r.dir, append(append(os.Environ(), roleVar+"=1", "GORACE=atexit_sleep_ms=0"), env...)
	r.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return r
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (r *rig) start() *rig {
	r.t.Helper()
	out, outEnd, err := os.Pipe()
	check(r.t, err)
	log, err := os.Create(filepath.Join(r.dir, "log"))
	check(r.t, err)
	r.stdin, err = r.cmd.StdinPipe()
	check(r.t, err)
	r.cmd.Stdout, r.cmd.Stderr = outEnd, log
	check(r.t, errors.Join(r.cmd.Start(), outEnd.Close(), log.Close()))
	go func() {
		defer close(r.lines)
		defer out.Close()
		for lines := bufio.NewScanner(out); lines.Scan(); {
			r.lines <- lines.Text()
		}
	}()
	go func() {
		_ = r.cmd.Wait() // the tests look at ProcessState
		close(r.ended)
	}()
	r.t.Cleanup(func() {
		_ = r.cmd.Process.Kill()
		<-r.ended
		if r.t.Failed() {
			r.t.Log(r.log())
		}
	})
	return r
}

func (r *rig) log() string {
	data, _ := os.ReadFile(filepath.Join(r.dir, "log"))
	return string(data)
}

func (r *rig) awaitLog(text string, times int) {
	r.t.Helper()
	for start := time.Now(); strings.Count(r.log(), text) < times; time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > patience {
			r.t.Fatalf("the log lacks %d times %q", times, text)
		}
	}
}

func (r *rig) set(name string)   { check(r.t, os.WriteFile(filepath.Join(r.dir, name), nil, 0o600)) }
func (r *rig) unset(name string) { check(r.t, os.Remove(filepath.Join(r.dir, name))) }

func (r *rig) tell(command string) {
	_, err := fmt.Fprintln(r.stdin, command)
	check(r.t, err)
}

func (r *rig) signal(sig syscall.Signal)      { check(r.t, r.cmd.Process.Signal(sig)) }
func (r *rig) signalGroup(sig syscall.Signal) { check(r.t, syscall.Kill(-r.cmd.Process.Pid, sig)) }

// expect returns the rest of the next line, which must start with word. Lines
// of starting children are passed over. The word "" expects that all have ended.
func (r *rig) expect(word string) string {
	r.t.Helper()
	for timeout := time.After(patience); ; {
		select {
		case line := <-r.lines:
			first, rest, _ := strings.Cut(line, " ")
			if first == word {
				return rest
			}
			if first != "start" {
				r.t.Fatalf("got %q, want %q", line, word)
			}
		case <-timeout:
			r.t.Fatalf("timed out waiting for %q", word)
		}
	}
}

// child waits for a child to say word, and returns its pid and inherited names.
func (r *rig) child(word string) (pid int, names string) {
	r.t.Helper()
	number, names, _ := strings.Cut(r.expect(word), " ")
	pid, err := strconv.Atoi(number)
	check(r.t, err)
	return pid, names
}

func (r *rig) kill(pid int) { check(r.t, syscall.Kill(pid, syscall.SIGKILL)) }

func (r *rig) expectExit(code int) {
	r.t.Helper()
	r.expect("")
	<-r.ended
	if got := r.cmd.ProcessState.ExitCode(); got != code {
		r.t.Fatalf("exit code %d, want %d", got, code)
	}
}

// storePipe has the child store the writing end of a pipe, and returns a
// function that tells whether anybody still holds that.
func (r *rig) storePipe(name string) (held func() bool) {
	r.t.Helper()
	path := filepath.Join(r.dir, name)
	check(r.t, unix.Mkfifo(path, 0o600))
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	check(r.t, err)
	r.t.Cleanup(func() { _ = unix.Close(fd) })
	r.tell("store " + name + " " + name)
	r.expect("stored")
	return func() bool {
		_, err := unix.Read(fd, make([]byte, 1))
		return errors.Is(err, unix.EAGAIN)
	}
}
