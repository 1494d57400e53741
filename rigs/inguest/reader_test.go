//go:build rigs

package inguest

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// The reader is a process of its own, run by an ordinary user, as a training job is.
const readerCommand = "reader"

// tally is what the reader has seen so far.
type tally struct {
	Good      []int // for each worker, the passes that read everything right
	Failed    []int // and those that ended in an error
	Wrong     int   // passes that read wrong bytes
	LastError string
}

var errWrongBytes = errors.New("wrong bytes")

// runReader reads versions until its input ends, and answers each line of input with its tally.
func runReader(versions []string) {
	var workers []func() error
	for _, version := range versions {
		workers = append(workers, versionWorkers(version)...)
	}
	var mu sync.Mutex
	seen := tally{Good: make([]int, len(workers)), Failed: make([]int, len(workers))}
	for n, pass := range workers {
		go func() {
			for {
				start := time.Now()
				err := pass()
				mu.Lock()
				switch {
				case err == nil:
					seen.Good[n]++
				case errors.Is(err, errWrongBytes):
					seen.Wrong++
				default:
					seen.Failed[n]++
					seen.LastError = err.Error()
				}
				mu.Unlock()
				// Workers that never rest starve dpkg on the emulated CPUs.
				time.Sleep(min(20*time.Millisecond+8*time.Since(start), time.Second))
			}
		}()
	}
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		mu.Lock()
		_ = json.NewEncoder(os.Stdout).Encode(seen)
		mu.Unlock()
	}
}

func orDie[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// versionWorkers returns three ways to read a version: by path, through a file that
// stays open, and through a mapping. Each drops the kernel's copy first, so that
// its reads reach the daemon.
func versionWorkers(version string) []func() error {
	oracle := os.DirFS(filepath.Join(export, version))
	var names []string
	want := map[string][]byte{}
	orDie(0, fs.WalkDir(oracle, ".", func(name string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			names = append(names, name)
			want[name], err = fs.ReadFile(oracle, name)
		}
		return err
	}))
	open := func(name string) (*os.File, error) { return os.Open(filepath.Join(mount, version, name)) }
	check := func(f *os.File, name string) error {
		_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
		got := make([]byte, len(want[name])+1)
		n, err := f.ReadAt(got, 0)
		if err != nil && err != io.EOF {
			return err
		}
		if !bytes.Equal(got[:n], want[name]) {
			return errWrongBytes
		}
		return nil
	}

	byPath := func() error {
		for _, name := range names {
			f, err := open(name)
			if err == nil {
				err = errors.Join(check(f, name), f.Close())
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	first, last := names[0], names[len(names)-1]
	held, mapped := orDie(open(first)), orDie(open(last))
	memory := orDie(unix.Mmap(int(mapped.Fd()), 0, len(want[last]), unix.PROT_READ, unix.MAP_SHARED))
	byMapping := func() (err error) {
		debug.SetPanicOnFault(true)
		defer func() {
			if fault := recover(); fault != nil {
				err = fmt.Errorf("mapping: %v", fault)
			}
		}()
		_ = unix.Madvise(memory, unix.MADV_DONTNEED)
		_ = unix.Fadvise(int(mapped.Fd()), 0, 0, unix.FADV_DONTNEED)
		if !bytes.Equal(memory, want[last]) {
			return errWrongBytes
		}
		return nil
	}
	return []func() error{byPath, func() error { return check(held, first) }, byMapping}
}

type reader struct {
	ask     io.Writer
	answers *os.File
	decoder *json.Decoder
}

// startReader reads until the test ends: two ready versions and, through the main mount, one that was never staged.
func startReader(t *testing.T) *reader {
	t.Helper()
	return startReaderOf(t, "small/v1", "shards/v1", "through/v1")
}

func startReaderOf(t *testing.T, versions ...string) *reader {
	t.Helper()
	answers, out, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer out.Close()
	cmd := exec.Command("nice", "setpriv", "--reuid", "stranger", "--regid", "stranger", "--init-groups",
		orDie(os.Executable()), readerCommand)
	cmd.Args = append(cmd.Args, versions...)
	cmd.Stdout, cmd.Stderr = out, os.Stderr
	ask := orDie(cmd.StdinPipe())
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		answers.Close()
		kill(t, cmd)
	})
	r := &reader{ask, answers, json.NewDecoder(answers)}
	r.goesOn(t)
	return r
}

// tally fails the test if the reader ever read wrong bytes.
func (r *reader) tally(t *testing.T) tally {
	t.Helper()
	fmt.Fprintln(r.ask)
	_ = r.answers.SetReadDeadline(time.Now().Add(patience))
	var seen tally
	if err := r.decoder.Decode(&seen); err != nil {
		t.Fatalf("the reader does not answer: %v", err)
	}
	if seen.Wrong > 0 {
		t.Fatalf("the reader got wrong bytes: %+v", seen)
	}
	return seen
}

// advance waits until every worker's count has grown by two, so by a whole pass begun after the call.
func (r *reader) advance(t *testing.T, what string, counts func(tally) []int) tally {
	t.Helper()
	before := r.tally(t)
	seen := before
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(200 * time.Millisecond) {
		seen = r.tally(t)
		behind := false
		for n, count := range counts(seen) {
			behind = behind || count < counts(before)[n]+2
		}
		if !behind {
			return seen
		}
	}
	t.Fatalf("not every worker %s: from %+v to %+v", what, before, seen)
	return seen
}

func (r *reader) goesOn(t *testing.T) tally {
	t.Helper()
	return r.advance(t, "reads on", func(s tally) []int { return s.Good })
}

func (r *reader) lostNothing(t *testing.T) {
	t.Helper()
	if seen := r.goesOn(t); slices.Max(seen.Failed) > 0 {
		t.Fatalf("reads failed: %+v", seen)
	}
}
