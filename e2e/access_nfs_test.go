package e2e

import (
	"os"
	"testing"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

func TestAccessToAReplacedVersion(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startMixedNode(t, "recheck_after = \"100ms\"\n")
	for name, vacate := range map[string]func(dir string) error{
		"moved": func(dir string) error { return os.Rename(dir, dir+".old") },
		// This is what the node sees when rm -r and mkdir give the same inode number again.
		"emptied": func(dir string) error { return os.Remove(dir + "/file") },
	} {
		n.subtest(t, name, func(t *testing.T, n *node) {
			dir, ref, file := "sets/"+name+"/v1", name+"@v1", n.Path(name, "v1/file")
			n.write(dir+"/file", "secret")
			n.own(dir, 0o750)
			n.RunAs(labMember, "stage", ref, "--lease", "job").Want(t, 0)
			n.must(vacate(n.nas.BackingPath(dir)))
			n.write(dir+"/file", "public")
			n.own(dir, 0o755)

			n.wantRead(labStranger, file, labRefused)
			n.RunAs(labStranger, "stage", ref).Want(t, 6, "--refresh")
			n.RunAs(labStranger, "stage", ref, "--refresh").Want(t, 4, "lease")
			n.wantRead(labMember, file, "secret")

			n.RunAs(labMember, "release", "job").Want(t, 0)
			n.RunAs(labStranger, "stage", ref, "--refresh").Want(t, 0)
			n.wantRead(labStranger, file, "public")
		})
	}
}

func TestAccessWhenTheVersionIsAMountPoint(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	sets := testenv.TempDir(t)
	nas := testnas.New(t, testnas.Options{Dir: sets + "/lab/v1"})
	n := &node{nas: nas, t: t, Daemon: harness.New(t, harness.Options{
		Sources: []string{sets + "/{dataset}/{version}"}, Config: "recheck_after = \"100ms\"\n",
	})}
	n.write("file", "secret")
	n.must(os.Chown(nas.Backing, 0, labGroup), os.Chmod(nas.Backing, 0o750))
	n.Start()
	n.RunAs(labMember, "stage", "lab@v1").Want(t, 0)
	nas.Unmount()
	for _, state := range []string{"empty", "written to"} {
		if got := labTry(labStranger, "read", n.Path("lab/v1/file")); got != labRefused {
			t.Errorf("with the bare mount point %s, a stranger read %q", state, got)
		}
		n.wantRead(labMember, n.Path("lab/v1/file"), "secret")
		n.must(os.WriteFile(nas.Path("stray"), nil, 0o644))
	}
}

func TestAccessWhereAttributesNeedReadPermission(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startMixedNode(t, noPrefetchConfig)
	for name, rule := range map[string]testnas.XattrRule{"list": testnas.ListNeedsRead, "all": testnas.XattrsNeedRead} {
		n.nas.SetXattrRule(rule)
		dir := "sets/" + name + "/v1/"
		for _, file := range []string{"open", "private", "shared", "closed/file"} {
			n.write(dir+file, file)
		}
		n.own(dir+"private", 0o600)
		n.own(dir+"closed", 0o700)
		n.setACL(dir+"shared", 0o600, labACL{id: labGuest.UID, bits: 4, mask: 4})
		var probes []accessProbe
		for _, u := range []harness.User{labStranger, labGuest, labMember, labOwner} {
			probes = append(probes, accessProbe{u, "list", name + "/v1", "closed open private shared"})
			for _, file := range []string{"open", "private", "shared", "closed/file"} {
				for _, op := range []string{"stat", "read"} {
					probes = append(probes, accessProbe{u, op, name + "/v1/" + file, labTry(u, op, n.nas.Path(dir, file))})
				}
			}
		}
		n.compareAccess(name, probes)
	}
}
