//go:build rigs

package inguest

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// userMount runs the README's first command as an ordinary user, on an automount that root cannot enter.
func userMount(t *testing.T, nfsVersion string) {
	const data = "/home/owner/data"
	expire(t)
	messages := filepath.Join(t.TempDir(), "messages")
	stderr := orDie(os.Create(messages))
	defer stderr.Close()
	said := func() string { return string(orDie(os.ReadFile(messages))) }

	cmd := exec.Command("setpriv", "--reuid", "owner", "--regid", "owner", "--init-groups", "--reset-env",
		"sh", "-c", "exec stagefs mount "+direct+"/top"+nfsVersion+"/v1 ~/data")
	cmd.Stderr = stderr
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	defer func() {
		_ = cmd.Process.Signal(os.Interrupt)
		select {
		case err := <-ended:
			if err != nil {
				t.Errorf("the command ended with %v", err)
			}
		case <-time.After(patience):
			_ = cmd.Process.Kill()
			t.Error("the command ignores Ctrl-C")
		}
		if strings.Contains(string(orDie(os.ReadFile("/proc/mounts"))), data) {
			t.Error("mounted after Ctrl-C")
		}
		t.Log(said())
	}()

	eventually(t, "staging has ended", func() bool { return strings.Contains(said(), "all is local") || len(ended) > 0 })
	if strings.Contains(said(), "not all is local") {
		t.Fatal("staging failed")
	}
	expire(t)
	must(t, "owner", "diff", "-r", export+"/top/v1", data)
	if try(t, "member", "cat", data+"/plain").code == 0 {
		t.Error("another user can read the mount")
	}
}
