package stager

import (
	"log/slog"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"stagefs/internal/fault"
	"stagefs/internal/testkit/testenv"
)

// A filter cannot be lifted, so the test runs in a process of its own. It refuses io_uring as Docker's does.
func TestThreadsStandInWhereUringIsRefused(t *testing.T) {
	if os.Getenv("REFUSE_URING") == "" {
		args := append(testenv.Refusing(unix.SYS_IO_URING_SETUP), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
		cmd.Env = append(os.Environ(), "REFUSE_URING=1")
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	log := slog.New(slog.DiscardHandler)
	s, err := New(Auto, log)
	check(t, err)
	defer s.Close()
	if _, err := New(Uring, log); s.Engine() != Threads || fault.Of(err) != fault.Usage {
		t.Fatalf("auto chose %s, and asking for io_uring gave %v", s.Engine(), err)
	}
}
