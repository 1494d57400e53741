package stager

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"stagefs/cache"
	"stagefs/internal/config"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/text"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Jobs of several users go through one ring at once, and each must be judged as its own.
func TestEnginesAgree(t *testing.T) {
	testenv.NeedRoot(t)
	dir, data := testenv.TempDir(t), []byte("the content")
	for name, owner := range map[string][3]int{"mine": {1001, 0, 0o600}, "ours": {0, 2000, 0o640}} {
		path := filepath.Join(dir, name)
		check(t, errors.Join(os.WriteFile(path, data, os.FileMode(owner[2])), os.Chown(path, owner[0], owner[1])))
	}
	check(t, errors.Join(unix.Mkfifo(dir+"/fifo", 0o666), os.Symlink("mine", dir+"/link")))
	owner, member := source.Identity{UID: 1001, GID: 1001}, source.Identity{UID: 1002, GID: 1002, Groups: []int{2000}}
	cases := []struct {
		who  source.Identity
		name string
		size int
		want string
	}{
		{owner, "mine", len(data), "read"}, {member, "mine", len(data), "permission"},
		{member, "ours", len(data), "read"}, {owner, "ours", len(data), "permission"},
		{owner, "mine", len(data) + 1, "changed"}, {source.Self(), "fifo", 1, "changed"},
		{owner, "link", 1, "not_found"}, {owner, "absent", 1, "not_found"},
	}
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), Capacity: config.Space{Bytes: 64 << 20}, Log: slog.New(slog.DiscardHandler)})
	check(t, err)
	defer store.Close()
	gen, err := store.Create(manifest.Attr{Mode: unix.S_IFDIR}, func(uint32) ([]byte, error) { return nil, nil })
	check(t, err)
	src := source.NewSet().Get(source.Root, dir)
	agree := func(t *testing.T, e engine) {
		defer e.close()
		var group sync.WaitGroup
		for i := range 35 * len(cases) {
			c := cases[i%len(cases)]
			slot, err := gen.ReservePacked(c.size)
			check(t, err)
			j, got := &job{who: c.who, Range: source.Range{Source: src, Path: filepath.Join(dir, c.name), Buf: make([]byte, c.size, c.size+1)}, last: true, slot: slot}, ""
			j.inspect = func(now *manifest.Attr, err error) bool {
				got = fault.Of(err).String()
				if errors.Is(err, source.ErrChanged) {
					got = "changed"
				} else if err == nil && bytes.Equal(j.Buf, data) && now.Size == int64(len(data)) {
					got = "read"
				}
				if uid, _ := unix.SetfsuidRetUid(-1); uid != 0 {
					got = fmt.Sprint("a sink that runs as user ", uid)
				}
				return err == nil
			}
			j.done = func(err error) {
				defer group.Done()
				defer slot.Abort()
				written := make([]byte, c.size)
				fd, off, _ := slot.Target(j.Buf)
				_, _ = unix.Pread(fd, written, off)
				if err != nil || got != c.want || got == "read" && !bytes.Equal(written, data) {
					t.Errorf("%s as %d: %s (%v), wrote %q; want %s", c.name, c.who.UID, got, err, written, c.want)
				}
			}
			group.Add(1)
			e.submit(j)
		}
		group.Wait()
	}
	t.Run(Threads, func(t *testing.T) { agree(t, threadEngine{}) })
	t.Run(Uring, func(t *testing.T) {
		if err := ProbeUring(); err != nil {
			testenv.Missing(t, "needs io_uring: %v", err)
		}
		ring, err := newRingEngine()
		check(t, err)
		agree(t, ring)
	})
}

// A thread that waits in io_uring_enter shows in vmstat as a whole CPU of I/O wait.
func TestIdleRingsAreNotWaitingForIO(t *testing.T) {
	e, err := newRingEngine()
	if err != nil {
		testenv.Missing(t, "without io_uring: %v", err)
	}
	defer e.close()
	threadsIn := func(call int) (n int) {
		threads, _ := filepath.Glob("/proc/self/task/*/syscall")
		for _, thread := range threads {
			if state, _ := os.ReadFile(thread); bytes.HasPrefix(state, fmt.Append(nil, call, " ")) {
				n++
			}
		}
		return n
	}
	for deadline := time.Now().Add(30 * time.Second); threadsIn(unix.SYS_PPOLL) < len(e.rings); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%d of %d idle rings wait in io_uring_enter", threadsIn(unix.SYS_IO_URING_ENTER), len(e.rings))
		}
	}
}

func TestFilter(t *testing.T) {
	f, err := NewFilter([]text.Raw{"train/", "./meta/*.json", "*.txt"}, []text.Raw{"tmp"})
	check(t, err)
	for path, want := range map[string]bool{
		"train/a/b.jpg": true, "val/a.jpg": false, "meta/a.json": true, "meta/x/a.json": false, "val/deep/a.txt": true, "train/tmp/a.txt": false,
	} {
		if f.picks(path) != want {
			t.Errorf("%s: want %v", path, want)
		}
	}
	f, _ = NewFilter([]text.Raw{"data/train/**"}, nil)
	if fmt.Sprint(f.enters("data"), f.enters("data/train/a"), f.enters("data/val")) != "true true false" {
		t.Error("the walk should enter only what can match")
	}
	if _, err := NewFilter([]text.Raw{"[a"}, nil); fault.Of(err) != fault.Usage {
		t.Errorf("a bad pattern: %v", err)
	}
}
