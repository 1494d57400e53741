package e2e

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

func (n *node) needEngine(engine string) {
	n.t.Helper()
	if got := n.Info().Engine; got != engine {
		testenv.Missing(n.t, "the daemon uses the %s engine, not %s", got, engine)
	}
}

func TestAccessUnderRootSquash(t *testing.T) {
	testenv.NeedRoot(t)
	for engine, setting := range map[string]string{"uring": "auto", "threads": "threads"} {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			n := startAccessNode(t, fmt.Sprintf("engine = %q\npoll_interval = \"200ms\"\nsettle_time = 0\n[[rule]]\ndataset = \"ruled\"\nuser = \"%d\"\n", setting, labOwner.UID))
			n.needEngine(engine)
			n.nas.SetRootSquash(true)
			large := strings.Repeat("large", 1<<19)
			for _, name := range []string{"own", "group", "acted", "through", "ruled"} {
				n.write("new/v1/dir/file", name)
				n.write("new/v1/large", large)
				for path, mode := range map[string]uint32{"": 0o750, "v1": 0o750, "v1/dir": 0o750, "v1/dir/file": 0o640, "v1/large": 0o640} {
					n.own("new/"+path, mode)
				}
				n.must(os.Rename(n.nas.BackingPath("new"), n.nas.BackingPath("sets", name)))
			}
			n.Run("stage", "own@v1").Want(t, 6)
			n.RunAs(labStranger, "stage", "own@v1").Want(t, 6)
			n.RunAs(labStranger, "stage", "own@v1", "--user", fmt.Sprint(labOwner.UID)).Want(t, 6, "only root")
			n.RunAs(labOwner, "stage", "own@v1").Want(t, 0)
			n.RunAs(labMember, "stage", "group@v1").Want(t, 0)
			n.Stage("acted@v1", "--user", fmt.Sprint(labOwner.UID))
			harness.Eventually(t, "the rule to stage as its user", func() bool {
				return strings.Contains(n.RunAs(labOwner, "status", "ruled@v1", "--json").Stdout, `"ready"`)
			})
			n.wantRead(labMember, n.Path("through/v1/dir/file"), "through")

			n.nas.Reset()
			for _, name := range []string{"own", "group", "acted", "ruled"} {
				for _, u := range []harness.User{labOwner, labMember, labPrimary} {
					n.wantRead(u, n.Path(name, "v1/dir/file"), name)
					n.wantRead(u, n.Path(name, "v1/large"), large)
				}
				n.wantRead(labStranger, n.Path(name, "v1/dir/file"), labRefused)
				n.RunAs(labStranger, "stage", name+"@v1").Want(t, 6)
			}
			if read := n.nas.Counts().BytesRead; read != 0 {
				t.Errorf("users who share a copy read %d bytes from the NAS", read)
			}
		})
	}
}

// Root stages a user's tree, whose owner meanwhile puts a link to a private directory in the place of one that was listed.
func TestAccessWhenAPathIsSwappedDuringAWalk(t *testing.T) {
	testenv.NeedRoot(t)
	for engine, setting := range map[string]string{"uring": "auto", "threads": "threads"} {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			n := startAccessNode(t, fmt.Sprintf("engine = %q\n", setting))
			n.needEngine(engine)
			n.write("scratch/private/dir/file", "SECRET")
			n.write("scratch/private/dir/SECRET", "SECRET")
			n.must(os.Chmod(n.nas.BackingPath("scratch/private"), 0o700))
			for i, hang := range []testnas.Fault{
				{Ops: []testnas.Op{testnas.Readdir}, Prefix: "sub"},
				{Ops: []testnas.Op{testnas.Opendir}, Prefix: "sub/dir"},
				{Ops: []testnas.Op{testnas.Readdir}, Prefix: "sub/dir"},
				{Ops: []testnas.Op{testnas.Lookup}, Prefix: "sub/dir/file"},
				{Ops: []testnas.Op{testnas.Open}, Prefix: "sub/dir/file"},
			} {
				version := fmt.Sprint("v", i)
				dir := "sets/swapped/" + version
				n.write(dir+"/sub/dir/file", "public")
				hang.Hang, hang.Prefix = true, dir+"/"+hang.Prefix
				n.nas.SetFault(hang)
				n.Stage("swapped@"+version, "--no-wait")
				harness.Eventually(t, "the walk to get to "+hang.Prefix, func() bool { return n.nas.Counts().Hung > 0 })
				n.must(os.Rename(n.nas.BackingPath(dir, "sub"), n.nas.BackingPath(dir, "moved")))
				n.symlink("../../../scratch/private", dir+"/sub")
				n.nas.ClearFault()
				n.Run("stage", "swapped@"+version) // it may fail, or take either state
				for _, try := range [][2]string{{"read", "sub/dir/file"}, {"read", "sub/dir/SECRET"}, {"list", "sub/dir"}, {"read", "moved/dir/file"}} {
					if got := labTry(labStranger, try[0], n.Path("swapped", version, try[1])); strings.Contains(got, "SECRET") {
						t.Errorf("swapped during %s of %s: %s %s shows %q", hang.Ops, hang.Prefix, try[0], try[1], got)
					}
				}
				n.Stage("swapped@"+version, "--refresh")
				n.wantRead(labStranger, n.Path("swapped", version, "moved/dir/file"), "public")
				n.wantRead(labStranger, n.Path("swapped", version, "sub/dir/file"), labRefused)
			}
		})
	}
}

// While one user's grant is being renewed, another's path walk makes the kernel read the gate's ACL again.
func TestAccessIsNeverRefusedWhileGrantsAreRenewed(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startAccessNode(t, "recheck_after = \"100ms\"\n")
	n.write("sets/busy/v1/file", "data")
	file := n.Stage("busy@v1") + "/file"
	n.nas.SetLatency(10 * time.Millisecond)
	var readers sync.WaitGroup
	for _, user := range []harness.User{labOwner, labMember} {
		readers.Go(func() {
			for began := time.Now(); time.Since(began) < 3*time.Second; {
				if got := labTry(user, "read", file); got != "data" {
					t.Errorf("user %d got %q", user.UID, got)
					return
				}
			}
		})
	}
	readers.Wait()
}

func TestAccessIsRevoked(t *testing.T) {
	testenv.NeedRoot(t)
	for name, config := range map[string]string{
		"by time":              "recheck_after = \"500ms\"\n",
		"by time, unsealed":    "recheck_after = \"500ms\"\n" + unsealedConfig,
		"by recheck":           "",
		"by recheck, unsealed": unsealedConfig,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n, timed := startAccessNode(t, config), strings.Contains(name, "time")
			revocations := map[string]func(dir string){
				"above":  func(dir string) { n.own(dir, 0o700) },
				"root":   func(dir string) { n.own(dir+"/v1", 0o700) },
				"server": func(dir string) { n.nas.Deny(dir+"/v1", labMember.UID) },
				"nfs4":   func(dir string) { n.nas.Deny(dir+"/v1/dir/file", labMember.UID) },
			}
			if !timed { // modes inside a ready version are part of it, until a recheck or a refresh
				revocations["dir"] = func(dir string) { n.own(dir+"/v1/dir", 0o700) }
				revocations["file"] = func(dir string) { n.own(dir+"/v1/dir/file", 0o600) }
			}
			for dataset, revoke := range revocations {
				n.write("sets/"+dataset+"/v1/dir/file", "data")
				if dataset == "nfs4" {
					n.denyByNFS4("sets/nfs4/v1/dir/file", labGuest)
				}
				n.wantRead(labMember, n.Stage(dataset+"@v1")+"/dir/file", "data")
				revoke("sets/" + dataset)
			}
			if !timed {
				n.RunAs(labMember, "recheck").Want(t, 6, "operator")
				n.OK("recheck")
			}
			for dataset := range revocations {
				file := n.Path(dataset, "v1/dir/file")
				harness.Eventually(t, "the grant for "+dataset+" to run out", func() bool { return !timed || labTry(labMember, "read", file) == labRefused })
				n.wantRead(labOwner, file, "data")
				n.wantRead(labMember, file, labRefused)
			}
			n.own("sets/root/v1", 0o750)
			n.wantRead(labMember, n.Path("root/v1/dir/file"), "data")
		})
	}
}

func TestAccessIsWidenedByARecheck(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startAccessNode(t, "")
	for _, name := range []string{"file", "dir/file", "acl", "closed", "redacted", "cleaned/secret"} {
		n.write("sets/set/v1/"+name, "data")
	}
	n.own("sets/set/v1/file", 0o600)
	n.own("sets/set/v1/closed", 0o600)
	n.own("sets/set/v1/redacted", 0o600)
	n.own("sets/set/v1/cleaned", 0o700)
	n.own("sets/set/v1/dir", 0o700)
	n.setACL("sets/set/v1/acl", 0o644, labACL{id: labStranger.UID, mask: 4})
	path, widened := n.Stage("set@v1"), []string{"file", "dir/file", "acl"}
	for _, name := range widened {
		n.wantRead(labStranger, path+"/"+name, labRefused)
	}
	n.own("sets/set/v1/file", 0o644)
	n.own("sets/set/v1/dir", 0o755)
	n.setACL("sets/set/v1/acl", 0o644, labACL{id: labStranger.UID, bits: 4, mask: 4})
	n.write("sets/set/v1/redacted", "****")
	n.own("sets/set/v1/redacted", 0o644)
	n.must(os.Remove(n.nas.BackingPath("sets/set/v1/cleaned/secret")))
	n.own("sets/set/v1/cleaned", 0o755)
	n.OK("recheck")
	for _, name := range widened {
		n.wantRead(labStranger, path+"/"+name, "data")
	}
	n.wantRead(labStranger, path+"/closed", labRefused)
	// What was opened is not what the node has.
	n.wantRead(labStranger, path+"/redacted", labRefused)
	wantSame(t, "a stranger's listing", labTry(labStranger, "list", path+"/cleaned"), labRefused)
	n.wantRead(labOwner, path+"/redacted", "data")
}

func TestAccessWhileTheNASFails(t *testing.T) {
	t.Parallel()
	accessInAnOutage(t, testnas.Fault{Errno: syscall.EIO})
}

// accessInAnOutage shows that grants stand, and that new users are refused.
func accessInAnOutage(t *testing.T, outage testnas.Fault) {
	t.Helper()
	testenv.NeedRoot(t)
	n := startAccessNode(t, "recheck_after = \"300ms\"\n")
	n.write("sets/lab/v1/file", "data")
	n.own("sets/lab/v1", 0o750)
	n.RunAs(labOwner, "stage", "lab@v1").Want(t, 0)
	file := n.Path("lab/v1/file")
	n.wantRead(labMember, file, "data")
	n.nas.SetFault(outage)
	defer n.nas.ClearFault()
	n.Restart() // the grants are on disk, and no cache of the kernel's helps
	var newcomers sync.WaitGroup
	for _, u := range []harness.User{labPrimary, labStranger} {
		newcomers.Go(func() {
			if got := labTry(u, "read", file); got != labRefused {
				t.Errorf("user %d, whom the NAS never judged, got %q", u.UID, got)
			}
		})
	}
	newcomers.Wait()
	n.wantRead(labOwner, file, "data")
	n.wantRead(labMember, file, "data")
	n.RunAs(labOwner, "stage", "lab@v1").Want(t, 0)
	n.RunAs(labPrimary, "stage", "lab@v1").Want(t, 8)
	n.nas.ClearFault()
	harness.Eventually(t, "the NAS to admit a member", func() bool { return labTry(labPrimary, "read", file) == "data" })
	n.wantRead(labStranger, file, labRefused)
}
