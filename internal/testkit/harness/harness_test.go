package harness_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

func TestPowerCutKeepsOnlyWhatWasSynced(t *testing.T) {
	disk := harness.NewDisk(t, 32<<20)
	synced, unsynced := filepath.Join(disk.Dir, "synced"), filepath.Join(disk.Dir, "unsynced")
	file, err := os.Create(synced)
	if err != nil {
		t.Fatal(err)
	}
	_, err = file.WriteString("kept")
	if err := errors.Join(err, file.Sync(), file.Close(), os.WriteFile(unsynced, []byte("lost"), 0o644)); err != nil {
		t.Fatal(err)
	}
	disk.PowerCut()
	disk.Remount()
	if data, err := os.ReadFile(synced); string(data) != "kept" {
		t.Errorf("the synced file holds %q: %v", data, err)
	}
	if data, _ := os.ReadFile(unsynced); string(data) == "lost" {
		t.Error("the unsynced file survived")
	}
}

func TestCommandRunsAsAnotherUser(t *testing.T) {
	testenv.NeedRoot(t)
	user := harness.User{UID: 4001, GID: 4002, Groups: []uint32{4003}}
	r := harness.Run(t, harness.Command{Program: "sh", Args: []string{"-c", "id -u; id -G; exit 3"}, User: &user})
	if r.Code != 3 || r.Stdout != "4001\n4002 4003\n" {
		t.Error(r)
	}
}

func TestCommandTimesOut(t *testing.T) {
	if r, err := (harness.Command{Program: "sleep", Args: []string{"60"}, Timeout: 50 * time.Millisecond}).Run(); err == nil {
		t.Errorf("no error: %v", r)
	}
}
