package testnas_test

import (
	"context"
	"errors"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
)

func TestErrnoStrikesOnlyWhatMatches(t *testing.T) {
	nas := flatNAS(t)
	nas.SetFault(testnas.Fault{Errno: syscall.ETIMEDOUT, Ops: []testnas.Op{testnas.Open}, Prefix: flat.DirName(1), Nth: 2})
	for i := range flat.Files {
		var want error
		if i == 4 {
			want = syscall.ETIMEDOUT
		}
		if err := flat.CheckFile(nas.Dir, i); !errors.Is(err, want) {
			t.Errorf("file %d: %v, want %v", i, err, want)
		}
	}
	if n := nas.Counts().Faulted; n != 1 {
		t.Errorf("%d requests were struck, want 1", n)
	}
}

func TestShortReadsAreNotTheEnd(t *testing.T) {
	nas := flatNAS(t)
	nas.SetFault(testnas.Fault{Short: true})
	file, err := os.Open(nas.Path(flat.Path(0)))
	must(t, err)
	defer file.Close()
	if n, err := file.Read(make([]byte, flat.Size)); err != nil || int64(n) != flat.Size/2 {
		t.Errorf("read %d bytes, %v", n, err)
	}
	must(t, flat.CheckAll(nas.Dir))
}

func TestHundredsOfRequestsHangAndGoOn(t *testing.T) {
	const callers = 600
	nas := flatNAS(t)
	nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Open}})
	var readers sync.WaitGroup
	defer readers.Wait()
	defer nas.ClearFault()
	for i := range callers {
		readers.Go(func() {
			if err := flat.CheckFile(nas.Dir, i%flat.Files); err != nil {
				t.Error(err)
			}
		})
	}
	harness.Eventually(t, "all opens to hang", func() bool { return nas.Counts().Hung == callers })
}

func TestHangEndsForSIGKILLAlone(t *testing.T) {
	nas := flatNAS(t)
	nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Open}})
	cmd, err := harness.Command{Program: "sh", Args: []string{"-c", `trap : URG; read x <"$0"`, nas.Path(flat.Path(0))}}.Cmd(context.Background())
	must(t, err)
	must(t, cmd.Start())
	defer func() { _ = cmd.Wait() }()
	defer nas.ClearFault()
	harness.Eventually(t, "the open to hang", func() bool { return nas.Counts().Hung == 1 })

	must(t, cmd.Process.Signal(syscall.SIGURG))
	time.Sleep(300 * time.Millisecond)
	if c := nas.Counts(); c.Hung != 1 || c.Ops[testnas.Open] != 1 {
		t.Errorf("SIGURG ended the request: %+v", c)
	}
	must(t, cmd.Process.Kill())
	harness.Eventually(t, "the killed reader to be let go", func() bool { return nas.Counts().Hung == 0 })
}

func TestReplacedFileStaysReadableWhileOpen(t *testing.T) {
	nas := flatNAS(t)
	file, err := os.Open(nas.Path(flat.Path(0)))
	must(t, err)
	defer file.Close()
	must(t, os.Rename(nas.BackingPath(flat.Path(1)), nas.BackingPath(flat.Path(0))))
	now, err := os.ReadFile(nas.Path(flat.Path(0)))
	must(t, errors.Join(err, flat.Check(now, 1, 0)))
	old := make([]byte, flat.Size)
	_, err = file.ReadAt(old, 0)
	must(t, errors.Join(err, flat.Check(old, 0, 0)))
	_, err = file.Stat()
	must(t, err)
}
