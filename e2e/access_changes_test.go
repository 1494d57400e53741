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

func (s *shelf) needEngine(engine string) {
	s.t.Helper()
	if got := s.Info().Engine; got != engine {
		testenv.Missing(s.t, "the daemon uses the %s engine, not %s", got, engine)
	}
}

func TestAccessUnderRootSquash(t *testing.T) {
	testenv.NeedRoot(t)
	for engine, setting := range map[string]string{"uring": "auto", "threads": "threads"} {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			s := startShelf(t, fmt.Sprintf("engine = %q\npoll_interval = \"200ms\"\nsettle_time = 0\n[[rule]]\ndataset = \"ruled\"\nuser = \"%d\"\n", setting, labOwner.UID))
			s.needEngine(engine)
			s.nas.SetRootSquash(true)
			large := strings.Repeat("large", 1<<19)
			for _, name := range []string{"own", "group", "acted", "through", "ruled"} {
				s.write("new/v1/dir/file", name)
				s.write("new/v1/large", large)
				for path, mode := range map[string]uint32{"": 0o750, "v1": 0o750, "v1/dir": 0o750, "v1/dir/file": 0o640, "v1/large": 0o640} {
					s.own("new/"+path, mode)
				}
				s.check(os.Rename(s.nas.BackingPath("new"), s.nas.BackingPath("sets", name)))
			}
			s.Run("stage", "own@v1").Want(t, 6)
			s.RunAs(labStranger, "stage", "own@v1").Want(t, 6)
			s.RunAs(labStranger, "stage", "own@v1", "--user", fmt.Sprint(labOwner.UID)).Want(t, 6, "only root")
			s.RunAs(labOwner, "stage", "own@v1").Want(t, 0)
			s.RunAs(labMember, "stage", "group@v1").Want(t, 0)
			s.Stage("acted@v1", "--user", fmt.Sprint(labOwner.UID))
			harness.Eventually(t, "the rule to stage as its user", func() bool {
				return strings.Contains(s.RunAs(labOwner, "status", "ruled@v1", "--json").Stdout, `"ready"`)
			})
			s.wantRead(labMember, s.Path("through/v1/dir/file"), "through")

			s.nas.Reset()
			for _, name := range []string{"own", "group", "acted", "ruled"} {
				for _, u := range []harness.User{labOwner, labMember, labPrimary} {
					s.wantRead(u, s.Path(name, "v1/dir/file"), name)
					s.wantRead(u, s.Path(name, "v1/large"), large)
				}
				s.wantRead(labStranger, s.Path(name, "v1/dir/file"), labRefused)
				s.RunAs(labStranger, "stage", name+"@v1").Want(t, 6)
			}
			if read := s.nas.Counts().BytesRead; read != 0 {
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
			s := startShelf(t, fmt.Sprintf("engine = %q\nmiss_timeout = \"2s\"\n", setting))
			s.needEngine(engine)
			s.write("scratch/private/dir/file", "SECRET")
			s.write("scratch/private/dir/SECRET", "SECRET")
			s.check(os.Chmod(s.nas.BackingPath("scratch/private"), 0o700))
			for i, hang := range []testnas.Fault{
				{Ops: []testnas.Op{testnas.Readdir}, Prefix: "sub"},
				{Ops: []testnas.Op{testnas.Opendir}, Prefix: "sub/dir"},
				{Ops: []testnas.Op{testnas.Readdir}, Prefix: "sub/dir"},
				{Ops: []testnas.Op{testnas.Lookup}, Prefix: "sub/dir/file"},
				{Ops: []testnas.Op{testnas.Open}, Prefix: "sub/dir/file"},
			} {
				version := fmt.Sprint("v", i)
				dir := "sets/swapped/" + version
				s.write(dir+"/sub/dir/file", "public")
				hang.Hang, hang.Prefix = true, dir+"/"+hang.Prefix
				s.nas.SetFault(hang)
				s.Stage("swapped@"+version, "--no-wait")
				harness.Eventually(t, "the walk to get to "+hang.Prefix, func() bool { return s.nas.Counts().Hung > 0 })
				s.check(os.Rename(s.nas.BackingPath(dir, "sub"), s.nas.BackingPath(dir, "moved")))
				s.symlink("../../../scratch/private", dir+"/sub")
				s.nas.ClearFault()
				s.Run("stage", "swapped@"+version) // it may fail, or take either state
				for _, try := range [][2]string{{"read", "sub/dir/file"}, {"read", "sub/dir/SECRET"}, {"list", "sub/dir"}, {"read", "moved/dir/file"}} {
					if got := labTry(labStranger, try[0], s.Path("swapped", version, try[1])); strings.Contains(got, "SECRET") {
						t.Errorf("swapped during %s of %s: %s %s shows %q", hang.Ops, hang.Prefix, try[0], try[1], got)
					}
				}
				s.Stage("swapped@"+version, "--refresh")
				s.wantRead(labStranger, s.Path("swapped", version, "moved/dir/file"), "public")
				s.wantRead(labStranger, s.Path("swapped", version, "sub/dir/file"), labRefused)
			}
		})
	}
}

// While one user's grant is being renewed, another's path walk makes the kernel read the gate's ACL again.
func TestAccessIsNeverRefusedWhileGrantsAreRenewed(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	s := startShelf(t, "recheck_after = \"100ms\"\n")
	s.write("sets/busy/v1/file", "data")
	file := s.Stage("busy@v1") + "/file"
	s.nas.SetLatency(10 * time.Millisecond)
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
		"by time, unsealed":    "recheck_after = \"500ms\"\n" + unsealedShelf,
		"by recheck":           "",
		"by recheck, unsealed": unsealedShelf,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, timed := startShelf(t, config), strings.Contains(name, "time")
			revocations := map[string]func(dir string){
				"above":  func(dir string) { s.own(dir, 0o700) },
				"root":   func(dir string) { s.own(dir+"/v1", 0o700) },
				"server": func(dir string) { s.nas.Deny(dir+"/v1", labMember.UID) },
				"nfs4":   func(dir string) { s.nas.Deny(dir+"/v1/dir/file", labMember.UID) },
			}
			if !timed { // modes inside a ready version are part of it, until a recheck or a refresh
				revocations["dir"] = func(dir string) { s.own(dir+"/v1/dir", 0o700) }
				revocations["file"] = func(dir string) { s.own(dir+"/v1/dir/file", 0o600) }
			}
			for dataset, revoke := range revocations {
				s.write("sets/"+dataset+"/v1/dir/file", "data")
				if dataset == "nfs4" {
					s.denyByNFS4("sets/nfs4/v1/dir/file", labGuest)
				}
				s.wantRead(labMember, s.Stage(dataset+"@v1")+"/dir/file", "data")
				revoke("sets/" + dataset)
			}
			if !timed {
				s.RunAs(labMember, "recheck").Want(t, 6, "operator")
				s.OK("recheck")
			}
			for dataset := range revocations {
				file := s.Path(dataset, "v1/dir/file")
				harness.Eventually(t, "the grant for "+dataset+" to run out", func() bool { return !timed || labTry(labMember, "read", file) == labRefused })
				s.wantRead(labOwner, file, "data")
				s.wantRead(labMember, file, labRefused)
			}
			s.own("sets/root/v1", 0o750)
			s.wantRead(labMember, s.Path("root/v1/dir/file"), "data")
		})
	}
}

func TestAccessIsWidenedByARecheck(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	s := startShelf(t, "")
	for _, name := range []string{"file", "dir/file", "acl", "closed", "redacted", "cleaned/secret"} {
		s.write("sets/set/v1/"+name, "data")
	}
	s.own("sets/set/v1/file", 0o600)
	s.own("sets/set/v1/closed", 0o600)
	s.own("sets/set/v1/redacted", 0o600)
	s.own("sets/set/v1/cleaned", 0o700)
	s.own("sets/set/v1/dir", 0o700)
	s.setACL("sets/set/v1/acl", 0o644, labACL{id: labStranger.UID, mask: 4})
	path, widened := s.Stage("set@v1"), []string{"file", "dir/file", "acl"}
	for _, name := range widened {
		s.wantRead(labStranger, path+"/"+name, labRefused)
	}
	s.own("sets/set/v1/file", 0o644)
	s.own("sets/set/v1/dir", 0o755)
	s.setACL("sets/set/v1/acl", 0o644, labACL{id: labStranger.UID, bits: 4, mask: 4})
	s.write("sets/set/v1/redacted", "****")
	s.own("sets/set/v1/redacted", 0o644)
	s.check(os.Remove(s.nas.BackingPath("sets/set/v1/cleaned/secret")))
	s.own("sets/set/v1/cleaned", 0o755)
	s.OK("recheck")
	for _, name := range widened {
		s.wantRead(labStranger, path+"/"+name, "data")
	}
	s.wantRead(labStranger, path+"/closed", labRefused)
	// What was opened is not what the node has.
	s.wantRead(labStranger, path+"/redacted", labRefused)
	wantSame(t, "a stranger's listing", labTry(labStranger, "list", path+"/cleaned"), labRefused)
	s.wantRead(labOwner, path+"/redacted", "data")
}

func TestAccessWhileTheNASFails(t *testing.T) {
	t.Parallel()
	accessInAnOutage(t, testnas.Fault{Errno: syscall.EIO})
}

// accessInAnOutage shows that grants stand, and that new users are refused.
func accessInAnOutage(t *testing.T, outage testnas.Fault) {
	t.Helper()
	testenv.NeedRoot(t)
	s := startShelf(t, "recheck_after = \"300ms\"\n")
	s.write("sets/lab/v1/file", "data")
	s.own("sets/lab/v1", 0o750)
	s.RunAs(labOwner, "stage", "lab@v1").Want(t, 0)
	file := s.Path("lab/v1/file")
	s.wantRead(labMember, file, "data")
	s.nas.SetFault(outage)
	defer s.nas.ClearFault()
	s.Restart() // the grants are on disk, and no cache of the kernel's helps
	var newcomers sync.WaitGroup
	for _, u := range []harness.User{labPrimary, labStranger} {
		newcomers.Go(func() {
			if got := labTry(u, "read", file); got != labRefused {
				t.Errorf("user %d, whom the NAS never judged, got %q", u.UID, got)
			}
		})
	}
	newcomers.Wait()
	s.wantRead(labOwner, file, "data")
	s.wantRead(labMember, file, "data")
	s.RunAs(labOwner, "stage", "lab@v1").Want(t, 0)
	s.RunAs(labPrimary, "stage", "lab@v1").Want(t, 8)
	s.nas.ClearFault()
	harness.Eventually(t, "the NAS to admit a member", func() bool { return labTry(labPrimary, "read", file) == "data" })
	s.wantRead(labStranger, file, labRefused)
}
