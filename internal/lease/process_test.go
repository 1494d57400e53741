package lease

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAProcessIsAliveUntilItIsAZombie(t *testing.T) {
	child := exec.CommandContext(t.Context(), "sleep", "60")
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	pid := child.Process.Pid
	p := ProcessOf(pid)

	// Stored leases hold this form.
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	want := Process{pid, strings.Fields(string(stat))[21] + "@" + strings.TrimSpace(string(boot))}
	if p != want || !p.Alive() {
		t.Errorf("got %v, alive %t; want %v, alive", p, p.Alive(), want)
	}
	if (Process{pid, "1" + p.Start}).Alive() || (Process{}).Alive() {
		t.Error("another process with the same number, or none, is alive")
	}

	_ = child.Process.Kill()
	if err := unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil); err != nil {
		t.Fatal(err)
	}
	if p.Alive() || ProcessOf(pid) != (Process{}) {
		t.Error("a zombie is alive")
	}
	_ = child.Wait()
	if p.Alive() {
		t.Error("a reaped process is alive")
	}
}
