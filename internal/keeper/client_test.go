package keeper

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stagefs/internal/testkit/testenv"
)

func TestWhoIsManaged(t *testing.T) {
	const socket = "NOTIFY_SOCKET=/run/systemd/notify "
	for _, c := range []struct {
		name, env     string
		service, want bool
	}{
		{"no socket", "SYSTEMD_EXEC_PID=7", true, false},
		{"supervised", socket + supervisorVar + "=5", false, true},
		{"below a supervised process", socket + supervisorVar + "=4", false, false},
		{"systemd 252", socket + "SYSTEMD_EXEC_PID=7", false, true},
		{"orphan of a job on systemd 252", socket + "SYSTEMD_EXEC_PID=3", true, false},
		{"systemd 239 with a watchdog", socket + "WATCHDOG_PID=7", false, true},
		{"systemd 239", socket, true, true},
		{"job on systemd 239", socket, false, false},
	} {
		env := map[string]string{}
		for entry := range strings.FieldsSeq(c.env) {
			name, value, _ := strings.Cut(entry, "=")
			env[name] = value
		}
		self := lineage{pid: 7, parent: 5, looksLikeService: func() bool { return c.service }}
		if got := self.managed(func(name string) string { return env[name] }); got != c.want {
			t.Errorf("%s: managed = %v", c.name, got)
		}
	}
}

// listen stands in for systemd's socket.
func listen(t *testing.T) (address string, next func() (text string, hasFD bool)) {
	address = filepath.Join(testenv.TempDir(t), "notify")
	conn, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: address})
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	check(t, conn.SetReadDeadline(time.Now().Add(patience)))
	return address, func() (string, bool) {
		body := make([]byte, maxMessage)
		n, control, _, _, err := conn.ReadMsgUnix(body, make([]byte, 64))
		check(t, err)
		return string(body[:n]), control > 0
	}
}

func TestInertClients(t *testing.T) {
	address, _ := listen(t)
	t.Setenv("NOTIFY_SOCKET", address)
	t.Setenv("SYSTEMD_EXEC_PID", "-1")
	inert, err := FromEnv()
	check(t, err)
	if os.Getenv("NOTIFY_SOCKET") != "" {
		t.Error("NOTIFY_SOCKET is still set")
	}
	for _, c := range []*Client{nil, inert} {
		c.Ready()
		c.Reloading()
		c.Status("idle")
		c.Watchdog()
		c.Stopping()
		c.Exiting(0)
		check(t, c.Store("state", 0))
		check(t, c.Remove("state"))
		if _, ok := c.Take("state"); ok || c.Managed() || c.Names() != nil || c.WatchdogInterval() != 0 {
			t.Errorf("%+v is not inert", c)
		}
	}
}

func TestMessages(t *testing.T) {
	address, next := listen(t)
	c, err := newClient(address, time.Minute)
	check(t, err)
	expect := func(want string, wantFD bool) {
		t.Helper()
		if got, hasFD := next(); got != want || hasFD != wantFD {
			t.Fatalf("got %q (descriptor: %v), want %q", got, hasFD, want)
		}
	}
	const store, remove = "FDSTORE=1\nFDPOLL=0\nFDNAME=fuse.17", "FDSTOREREMOVE=1\nFDNAME=fuse.17"
	var files [2]int
	for i := range files {
		f, err := os.Open(os.DevNull)
		check(t, err)
		defer f.Close()
		files[i] = int(f.Fd())
	}
	check(t, c.Store("fuse.17", files[0]))
	expect(store, true)
	if sameOpenFile(files[0], files[0]) { // some sandboxes allow no way to tell
		check(t, c.Store("fuse.17", files[0]))
		expect(store, true)
	}
	check(t, c.Store("fuse.17", files[1]))
	expect(remove, false)
	expect(store, true)
	if c.Store("a:b", files[0]) == nil || c.Remove("a\nREADY=1") == nil || c.Store("fuse.17", -1) == nil {
		t.Error("a bad name or descriptor was accepted")
	}
	c.Status("staging a\nSTOPPING=1")
	expect(`STATUS="staging a\nSTOPPING=1"`, false)
}

func TestStartedAsBySystemd(t *testing.T) {
	address, next := listen(t)
	r := newRig(t, "NOTIFY_SOCKET="+address, "LISTEN_FDS=2", "LISTEN_FDNAMES=state:control", "WATCHDOG_USEC=300000")
	for _, name := range []string{"first", "second"} {
		f, err := os.Create(filepath.Join(r.dir, name))
		check(t, err)
		defer f.Close()
		r.cmd.ExtraFiles = append(r.cmd.ExtraFiles, f)
	}
	shell := exec.Command(testenv.NeedProgram(t, "sh"), "-c", `LISTEN_PID=$$ WATCHDOG_PID=$$ exec "$0"`, r.cmd.Path)
	r.cmd.Path, r.cmd.Args = shell.Path, shell.Args
	if pid, names := r.start().child("ready"); pid != r.cmd.Process.Pid || names != "control,state" {
		t.Fatalf("process %d of %d inherited %q", pid, r.cmd.Process.Pid, names)
	}
	r.tell("inspect control")
	if got := r.expect("inspected"); !strings.HasPrefix(got, "second ") {
		t.Errorf("control is %q", got)
	}
	for _, want := range []string{"READY=1", "WATCHDOG=1"} {
		if got, _ := next(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
