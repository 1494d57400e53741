package daemon

import (
	"log/slog"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
)

// injectedFault returns the hook for testing faults of the cache and of checkpoints, or nil unless
// STAGEFS_FAULT names a file. Whenever that file holds "ACTION N [STEP...]", the Nth step from
// then on, not counting those that are named, is hit, and the file is renamed to FILE.hit.
// The actions are fail (EIO), full (ENOSPC), kill, panic, and stop, after which SIGCONT lets the step go on.
func injectedFault(log *slog.Logger) func(step string) error {
	trigger := os.Getenv("STAGEFS_FAULT")
	if trigger == "" {
		return nil
	}
	var steps atomic.Int64
	inject := func(step string) error {
		order, err := os.ReadFile(trigger)
		if err != nil {
			steps.Store(0)
			return nil
		}
		words := strings.Fields(string(order))
		if len(words) < 2 || slices.Contains(words[2:], step) {
			return nil
		}
		action := words[0]
		if n, _ := strconv.ParseInt(words[1], 10, 64); steps.Add(1) != n || os.Rename(trigger, trigger+".hit") != nil {
			return nil
		}
		steps.Store(0)
		log.Warn("injecting a fault", "action", action, "step", step)
		switch action {
		case "kill":
			_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		case "stop":
			stopProcess()
			return nil
		case "panic":
			go func() { panic("injected at the step: " + step) }()
			select {}
		case "full":
			return syscall.ENOSPC
		}
		return syscall.EIO
	}
	// The step's own thread may have a user's identity, to which the file is closed.
	return func(step string) error {
		result := make(chan error)
		go func() { result <- inject(step) }()
		return <-result
	}
}

// stopProcess signals its own thread, so that it cannot return before the process has stopped.
func stopProcess() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = syscall.Tgkill(os.Getpid(), syscall.Gettid(), syscall.SIGSTOP)
}

// injectedPoolFault returns the pool's hook for testing faults, or nil unless STAGEFS_POOL_FAULT
// is "alter". Every piece that is sent to a peer then has one byte wrong.
func injectedPoolFault(log *slog.Logger) func(data []byte) {
	if os.Getenv("STAGEFS_POOL_FAULT") != "alter" {
		return nil
	}
	log.Warn("injecting a fault: all that is sent to peers is altered")
	return func(data []byte) {
		if len(data) > 0 {
			data[0] ^= 0xff
		}
	}
}

// injectedGenerationLimit lets a test reach the limit with a few versions. It is 0 if there is none.
func injectedGenerationLimit() uint16 {
	limit, _ := strconv.ParseUint(os.Getenv("STAGEFS_FAULT_GENERATIONS"), 10, 16)
	return uint16(limit)
}
