//go:build rigs

package inguest

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/api"
)

// Under automounts, each NFS version N has these datasets:
//
//	direct/topN/v1        a direct map's mount point, which is world-readable while idle
//	direct/keyN/v1        a key of an indirect map, which does not exist while idle
//	indirect/aboveN/v1    an open directory in a closed one, which is a key of an indirect map
//	indirect/squashedN/v1 a private directory of an all_squash export
const (
	automounts = "/auto"
	direct     = automounts + "/direct"
	indirect   = automounts + "/indirect"
	squashed   = "/srv/squashed"
)

var nfsVersions = []string{"3", "4.1", "4.2"}

// Mounting is slow in the emulator, so the engines share the datasets: each has every layout and every NFS version.
var engineDatasets = map[string][]string{
	"uring":   {direct + "/top3", direct + "/top4.2", direct + "/key4.1", indirect + "/above3", indirect + "/above4.2"},
	"threads": {direct + "/top4.1", direct + "/key3", direct + "/key4.2", indirect + "/above4.1"},
}

// fillTable writes tableTree, in which the owner reads 8 files and another member of the group 4.
func fillTable(t *testing.T, dir string) {
	t.Helper()
	for _, name := range tableTree {
		if !strings.HasSuffix(name, "/") {
			writeFile(t, filepath.Join(dir, name), []byte("the content of "+name))
		}
	}
	shell(t, `
		cd `+dir+`
		chown -R owner:lab .
		chmod 600 secret granted
		chmod 640 for-group
		chmod 604 not-for-group
		chmod 700 closed
		setfacl -m u:member:r,u:new-member:r granted
		setfacl -m u:member:-,u:new-member:- denied`)
}

// startAutofs exports the datasets above, and has autofs mount them on demand.
func startAutofs(t *testing.T) {
	t.Helper()
	shell(t, "useradd -U -G lab new-member; useradd -U new-stranger")
	for _, dir := range []string{export + "/top", export + "/above", squashed} {
		fillTable(t, dir+"/v1")
	}
	master := "/- /etc/auto.direct nobind\n" + indirect + " /etc/auto.indirect nobind nobrowse\n"
	var directMap, indirectMap string
	for _, version := range nfsVersions {
		// Without nosharecache a mount that has expired would live on in another of the same export.
		// Without nobind autofs would bind a local export, and not use NFS.
		server := " -nosharecache,nobind,nolock,timeo=20,vers=" + version + " 127.0.0.1:"
		directMap += direct + "/top" + version + "/v1" + server + export + "/top/v1\n"
		indirectMap += "above" + version + server + export + "/above\n"
		indirectMap += "squashed" + version + server + squashed + "\n"
		master += direct + "/key" + version + " /etc/auto.key" + version + " nobind nobrowse\n"
		writeFile(t, "/etc/auto.key"+version, []byte("v1"+server+export+"/top/v1\n"))
	}
	writeFile(t, "/etc/auto.master", []byte(master))
	writeFile(t, "/etc/auto.direct", []byte(directMap))
	writeFile(t, "/etc/auto.indirect", []byte(indirectMap))
	shell(t, `
		chown root:lab `+export+`/top/v1 `+export+`/above
		chmod 750 `+export+`/top/v1 `+export+`/above
		chmod -R go= `+squashed+`/v1
		echo "`+squashed+` 127.0.0.1(ro,all_squash,anonuid=$(id -u owner),no_subtree_check,fsid=2)" >>/etc/exports
		exportfs -ra
		systemctl start autofs`)
}

// automounted returns the NFS mounts that autofs has made.
func automounted() []string {
	var points []string
	for line := range strings.Lines(string(orDie(os.ReadFile("/proc/mounts")))) {
		fields := strings.Fields(line)
		if strings.HasPrefix(fields[1], automounts) && strings.HasPrefix(fields[2], "nfs") {
			points = append(points, fields[1])
		}
	}
	return points
}

// expire has autofs expire what is idle, as its timeout would, and requires that this is everything.
func expire(t *testing.T) {
	t.Helper()
	autofs := orDie(strconv.Atoi(property(t, "autofs", "MainPID")))
	var signalled time.Time
	eventually(t, "every automount has expired", func() bool {
		if len(automounted()) == 0 {
			return true
		}
		// A mount may have been busy at the last signal.
		if time.Since(signalled) > 3*time.Second {
			orDie(0, syscall.Kill(autofs, syscall.SIGUSR1))
			signalled = time.Now()
		}
		return false
	})
}

// automountedAccess runs the access table so that each user comes upon mounts that have expired.
func automountedAccess(t *testing.T, engine string) {
	expire(t)
	var table accessTable
	for _, dataset := range engineDatasets[engine] {
		table.add(filepath.Split(dataset))
	}
	for user, reads := range map[string]int{"owner": 8, "member": 4, "new-member": 4, "stranger": 0, "new-stranger": 0} {
		table.askServer(t, user, reads)
	}
	if points := automounted(); len(points) != len(table.datasets) {
		t.Fatalf("autofs has mounted only %q", points)
	}
	afterExpiry := func(phase string, users ...string) {
		t.Helper()
		expire(t)
		for _, user := range users {
			table.compare(t, phase, user)
		}
	}

	expire(t)
	startAfresh(t, "engine = \""+engine+"\"\n"+source(direct)+source(indirect))
	afterExpiry("unstaged", "stranger")
	afterExpiry("unstaged", "member", "stranger")
	expire(t)
	table.stage(t, "owner")

	// The daemon has no verdict on the new users yet.
	afterExpiry("ready", "new-stranger")
	afterExpiry("ready", "new-member", "owner", "member", "stranger")

	expire(t)
	must(t, "root", "stagefs", "recheck")
	shell(t, "systemctl restart stagefs")
	afterExpiry("rechecked and restarted", "stranger", "member")
}

// allSquash reads an export where the server lets in everyone, whatever the owners and modes say.
func allSquash(t *testing.T) {
	var table accessTable
	for _, version := range nfsVersions {
		table.add(indirect, "squashed"+version)
	}
	table.askServer(t, "member", 8)
	table.askServer(t, "stranger", 8)
	startAfresh(t, source(indirect))
	table.stage(t, "member")
	expire(t)
	table.compare(t, "ready", "member")
	table.compare(t, "ready", "stranger")
}

// idleMap mistypes names in an indirect map, which is as empty while idle as a NAS that is not mounted.
func idleMap(t *testing.T) {
	startAfresh(t, source(indirect)+source(direct))
	expire(t)
	eventually(t, "the idle map is empty", func() bool { return len(orDie(os.ReadDir(indirect))) == 0 })
	// What takes the map for an outage waits for miss_timeout, which is longer than patience.
	for _, typo := range []struct{ dataset, version string }{{"abvoe3", "v1"}, {"key3", "v11"}} {
		ref := typo.dataset + "@" + typo.version
		if o := try(t, "member", "stagefs", "stage", ref); o.code != 3 {
			t.Errorf("staging %s: want exit 3, got %+v", ref, o)
		}
		path := filepath.Join(mount, typo.dataset, typo.version)
		if o := try(t, "member", "ls", path); !strings.Contains(o.stderr, "No such file") {
			t.Errorf("listing %s: %+v", path, o)
		}
	}
	must(t, "member", "ls", mount)
	for _, s := range info(t).Sources {
		if !s.Up {
			t.Errorf("%s counts as down", s.Name)
		}
	}
	healthy(t)

	must(t, "owner", "stagefs", "stage", "above3@v1")
	if state := status(t, "owner", "above3@v1").State; state != api.Ready {
		t.Errorf("the version is %s", state)
	}
}
