//go:build rigs

package inguest

import (
	"encoding/json"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"stagefs/internal/api"
)

func info(t *testing.T) api.Info {
	t.Helper()
	i, err := api.NewClient(api.DefaultSocket).Info(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return i
}

// servingPID names the process that serves the mounts, which is the child of the unit's main process.
func servingPID(t *testing.T) string {
	t.Helper()
	return strconv.Itoa(info(t).PID)
}

func status(t *testing.T, user, ref string) api.Status {
	t.Helper()
	var s api.Status
	if err := json.Unmarshal([]byte(must(t, user, "stagefs", "status", "--json", ref)), &s); err != nil {
		t.Fatal(err)
	}
	return s
}

// serveReadyVersions starts afresh and stages two of the reader's versions.
func serveReadyVersions(t *testing.T) {
	t.Helper()
	startAfresh(t, source("/nfs4"))
	must(t, "stranger", "stagefs", "stage", "--lease", "job", "small@v1", "shards@v1")
	if served := status(t, "stranger", "small@v1").Served; served != "sealed" {
		t.Fatalf("the small files are served by the %s mount", served)
	}
}

// replace runs a command that ends the serving process, and waits for the next.
func replace(t *testing.T, command string) {
	t.Helper()
	old := property(t, "stagefs", "MainPID")
	shell(t, command)
	eventually(t, "a new daemon is ready", func() bool {
		now := shell(t, "systemctl show --property MainPID,SubState stagefs") + "\n"
		return strings.Contains(now, "SubState=running\n") && !strings.Contains(now, "MainPID="+old+"\n")
	})
}

func plannedRestart(t *testing.T) {
	serveReadyVersions(t)
	if i := info(t); i.Resend || i.Passthrough {
		t.Fatalf("this kernel should test the fallbacks: %+v", i)
	}
	r := startReader(t)
	for range 3 {
		for _, command := range []string{"systemctl restart stagefs", "systemctl kill --kill-who=main -s USR2 stagefs"} {
			replace(t, command)
			r.lostNothing(t)
		}
	}
	must(t, "stranger", "stagefs", "release", "job")
}

func upgrade(t *testing.T) {
	serveReadyVersions(t)
	r := startReader(t)
	for _, version := range []string{newVersion, oldVersion} {
		installVersion(t, version)
		if got := info(t).Version; got != version {
			t.Errorf("version %s serves after installing %s", got, version)
		}
		r.lostNothing(t)
	}

	// A daemon that could not come back is not restarted.
	configure(t, "capcity = 1\n")
	installVersion(t, newVersion)
	if got := info(t).Version; got != oldVersion {
		t.Errorf("version %s serves after an upgrade with a bad configuration", got)
	}
	r.lostNothing(t)
}

// This kernel cannot resend, so a request that the dead process had taken may fail.
func crashes(t *testing.T) {
	serveReadyVersions(t)
	r := startReader(t)
	const kills = 8 // more than systemd's default start limit
	for range kills / 2 {
		replace(t, "systemctl kill --kill-who=main -s KILL stagefs")
		r.goesOn(t)
		replace(t, "kill -KILL "+servingPID(t))
		r.goesOn(t)
	}
	seen := r.tally(t)
	t.Logf("after %d kills: %+v", kills, seen)
	for worker, failed := range seen.Failed {
		if failed > kills {
			t.Errorf("worker %d lost more than one request to a kill: %+v", worker, seen)
		}
	}
}

func watchdog(t *testing.T) {
	serveReadyVersions(t)
	r := startReader(t)
	replace(t, "kill -STOP "+servingPID(t))
	r.goesOn(t)
}

func cannotComeBack(t *testing.T) {
	serveReadyVersions(t)
	r := startReader(t)

	// A bad configuration is not enough: systemd has kept the last good one.
	configure(t, "capcity = 1\n")
	replace(t, "systemctl kill --kill-who=main -s USR2 stagefs")
	r.lostNothing(t)

	shell(t, "chmod -x /usr/bin/stagefs")
	start := time.Now()
	shell(t, "systemctl kill --kill-who=main -s KILL stagefs")
	seen := r.advance(t, "gets errors", func(s tally) []int { return s.Failed })
	t.Logf("errors after %s: %s", time.Since(start).Round(time.Second), seen.LastError)
	if state := property(t, "stagefs", "ActiveState"); state != "failed" {
		t.Errorf("the unit is %s", state)
	}

	// The operator's repair needs no unmounting by hand, though the reader holds the dead mounts.
	configure(t, source("/nfs4"))
	shell(t, "chmod +x /usr/bin/stagefs; systemctl reset-failed stagefs; systemctl start stagefs")
	sameTree(t, "stranger", "small/v1")
}

func outage(t *testing.T) {
	serveReadyVersions(t)
	must(t, "owner", "stagefs", "stage", "private@v1")
	defer shell(t, "systemctl start nfs-server")
	// In this order, since dropping an NFSv4 inode waits for the server to take its delegation back.
	shell(t, "echo 3 >/proc/sys/vm/drop_caches; systemctl stop nfs-server")
	if o := try(t, "root", "timeout", "-s", "KILL", "3", "cat", "/nfs4/small/v1/class0/0.bin"); o.code == 0 {
		t.Fatal("the NAS still answers")
	}

	// A miss waits, and its reader can be killed.
	miss := exec.Command("cat", mount+"/unstaged/v1/class0/0.bin")
	miss.Stderr = os.Stderr
	if err := miss.Start(); err != nil {
		t.Fatal(err)
	}

	served := func() {
		t.Helper()
		sameTree(t, "stranger", "small/v1")
		sameTree(t, "stranger", "shards/v1")
		sameTree(t, "owner", "private/v1")
		if state := status(t, "stranger", "small@v1").State; state != api.Ready {
			t.Errorf("the version is %s", state)
		}
		healthy(t)
	}
	served()
	kill(t, miss)

	shell(t, "systemctl restart stagefs; echo 3 >/proc/sys/vm/drop_caches")
	served()
	shell(t, "systemctl stop stagefs; systemctl start stagefs")
	served()

	shell(t, "systemctl start nfs-server")
	eventually(t, "staging works again", func() bool {
		return try(t, "stranger", "stagefs", "stage", "--timeout", "20s", "unstaged@v1").code == 0
	})
	sameTree(t, "stranger", "unstaged/v1")
}
