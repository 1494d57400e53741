package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

// Apart from the table, these tests run alone: a namespace of another test would hold their images.

func startImageAccessNode(t *testing.T, config string) *node {
	t.Helper()
	needImageSupport(t)
	return startAccessNode(t, imagesOn+"hot_files = 0\n"+config)
}

// stageImage stages a dataset whose v1 has dir/file, and returns that file's path in the image.
func (n *node) stageImage(dataset string) string {
	n.t.Helper()
	n.write("sets/"+dataset+"/v1/dir/file", "data")
	path := n.Stage(dataset + "@v1")
	n.wantImage(dataset)
	return path + "/dir/file"
}

func TestAccessMatchesTheSourceWithImages(t *testing.T) {
	t.Parallel()
	// The slow suite has every case.
	imageAccessTable(t, "^(above|root|tree)-750$|archive-640|file-acl-denies-user|root-unmarked")
}

// imageAccessTable is accessTable with images on. It also requires an image wherever one can keep the permissions.
func imageAccessTable(t *testing.T, pattern string) {
	t.Helper()
	testenv.NeedProgram(t, "tar")
	n := startImageAccessNode(t, "")
	chosen := regexp.MustCompile(pattern)
	qualifies := regexp.MustCompile(`^above-|^(root|dir|file|target|tree)-(\d|acl)`)
	needsGroupAtTopOnly := regexp.MustCompile(`^root-(750|acl-grants-group)$`)
	for _, c := range accessCases() {
		if !chosen.MatchString(c.name) || c.unmarked {
			continue
		}
		if qualifies.MatchString(c.name) && !needsGroupAtTopOnly.MatchString(c.name) {
			c.run(n, "image")
			n.wantImage(c.name)
			continue
		}
		c.run(n, servedAnyhow)
		if s := n.Status(c.name + "@v1"); s.Served == "image" || s.WhyNoImage == "" {
			t.Errorf("%s is served as %q, for the reason %q", c.name, s.Served, s.WhyNoImage)
		}
	}
}

func TestAccessToAnImageIsRevokedByRecheck(t *testing.T) { revokeAccessToImages(t, "") }

// revokeAccessToImages runs recheck, unless the configuration shortens the grants.
func revokeAccessToImages(t *testing.T, config string) {
	t.Helper()
	n, timed := startImageAccessNode(t, config), config != ""
	revocations := map[string]func(dir string){
		"above":  func(dir string) { n.own(dir, 0o700) },
		"root":   func(dir string) { n.own(dir+"/v1", 0o700) },
		"server": func(dir string) { n.nas.Deny(dir+"/v1", labMember.UID) },
	}
	if !timed {
		revocations["file"] = func(dir string) { n.own(dir+"/v1/dir/file", 0o600) }
	}
	files := map[string]string{}
	for dataset := range revocations {
		files[dataset] = n.stageImage(dataset)
		n.wantRead(labMember, files[dataset], "data")
	}
	for dataset, revoke := range revocations {
		revoke("sets/" + dataset)
	}
	if !timed {
		n.OK("recheck")
	}
	for dataset, file := range files {
		harness.Eventually(t, "the grant for "+dataset+" to run out", func() bool { return !timed || labTry(labMember, "read", file) == labRefused })
		n.wantRead(labMember, file, labRefused)
		n.wantRead(labOwner, file, "data")
	}
	n.wantImage("above")
	n.waitServed("server", "sealed", "would admit a user whom the NAS refuses")
	if timed {
		n.own("sets/root/v1", 0o755)
		n.waitServed("root", "image", "")
		n.wantRead(labMember, files["root"], "data")
	}
}

// The new process has no grant for the dataset, and must know that its gate has an image to guard.
func TestAccessToAnImageIsGuardedAfterATakeover(t *testing.T) {
	n := startImageAccessNode(t, "")
	file := n.stageImage("set")
	n.nas.Deny("sets/set/v1", labStranger.UID)
	n.must(os.Remove(n.imageFiles()[0])) // the mount is then the only sign of it
	n.Replace(syscall.SIGKILL)
	n.wantRead(labMember, file, "data")
	n.wantImage("set")
	n.wantRead(labStranger, file, labRefused)
	n.wantRead(labMember, file, "data")
}

// The new process does not know those generations as frozen, or not at all, so no gate could ask for their images.
func TestAccessToAnImageOfALostGenerationAfterATakeover(t *testing.T) {
	n := startImageAccessNode(t, "")
	files := map[string]string{}
	for dataset, lost := range map[string]string{"unfrozen": "manifest", "unknown": "record.json"} {
		before := n.imageFiles()
		files[dataset] = n.stageImage(dataset)
		n.nas.Deny("sets/"+dataset+"/v1", labStranger.UID)
		added := slices.DeleteFunc(n.imageFiles(), func(image string) bool { return slices.Contains(before, image) })
		n.must(os.Truncate(filepath.Join(filepath.Dir(added[0]), lost), 1))
	}
	n.Replace(syscall.SIGKILL)
	for dataset, file := range files {
		if got := labTry(labStranger, "read", file); got != labRefused {
			t.Errorf("the stranger's read of %s gave %q", dataset, got)
		}
		n.wantRead(labMember, file, "data")
	}
}

func TestAccessToAnImageWhileTheNASFails(t *testing.T) {
	n := startImageAccessNode(t, "")
	n.write("sets/set/v2/file", "other")
	other := n.Stage("set@v2") + "/file"
	n.wantRead(labGuest, other, "other")
	n.Restart() // so that the guest is not in the dataset's gate when the image of v1 comes
	file := n.stageImage("set")
	n.wantRead(labMember, file, "data")

	n.nas.SetFault(testnas.Fault{Errno: syscall.EIO})
	defer n.nas.ClearFault()
	n.Restart()
	n.waitServed("set", "image", "")
	n.wantRead(labMember, file, "data")
	n.wantRead(labStranger, file, labRefused)
	n.wantImage("set")
	// The guest's grant for v2 opens the dataset, and says nothing of v1.
	n.wantRead(labGuest, other, "other")
	n.wantRead(labGuest, file, labRefused)
	n.wantRead(labMember, file, "data")
}

func TestAccessWithImagesFromAContainerWithoutGroups(t *testing.T) {
	testenv.NeedProgram(t, "unshare")
	testenv.NeedProgram(t, "setpriv")
	n := startImageAccessNode(t, "")
	// Linux systems have an account with the user and group 1.
	member := harness.User{UID: 1, GID: 4106, Groups: []uint32{1}}
	for dataset, restricted := range map[string]string{"above": "", "top": "v1"} {
		n.write("sets/"+dataset+"/v1/file", "data")
		dir := n.nas.BackingPath("sets", dataset, restricted)
		n.must(os.Chown(dir, 0, 1), os.Chmod(dir, 0o750))
		n.RunAs(member, "stage", dataset+"@v1").Want(t, 0)
		wantSame(t, "a member's read of "+dataset, n.readInContainer(member, n.Path(dataset, "v1"), "file"), "data")
		n.wantRead(harness.User{UID: member.UID, GID: member.GID}, n.Path(dataset, "v1/file"), "data")
	}
	n.wantImage("above")
	n.waitServed("top", "sealed", "restrict the dataset's directory instead")
}

// The node has no account for the user, so only the job's other process shows that the image's mode would admit them.
func TestAccessToAnImageWhenAProcessWithoutGroupsComesFirst(t *testing.T) {
	n := startImageAccessNode(t, "")
	files := map[string]string{}
	for _, dataset := range []string{"denied", "allowed"} {
		n.write("sets/"+dataset+"/v1/file", "data")
		n.own("sets/"+dataset+"/v1/file", 0o640)
		n.own("sets/"+dataset+"/v1", 0o750)
		n.RunAs(labOwner, "stage", dataset+"@v1").Want(t, 0)
		n.wantImage(dataset)
		files[dataset] = n.Path(dataset, "v1/file")
	}
	n.nas.Deny("sets/denied/v1", labMember.UID)
	n.startSleeper(harness.Command{Program: "sleep", Args: []string{"600"}, User: &labMember})
	for _, file := range files {
		n.wantRead(harness.User{UID: labMember.UID, GID: labMember.GID}, file, labRefused)
	}
	n.wantRead(labMember, files["denied"], labRefused)
	n.wantRead(labMember, files["allowed"], "data")
	n.wantImage("allowed")
}

func TestRecheckFailsWhileAnImageIsOutOfItsReach(t *testing.T) {
	n := startImageAccessNode(t, "")
	file := n.stageImage("set")
	top := n.Path("set", "v1")
	n.stageImage("other")
	wantFailure := func(when string) {
		t.Helper()
		r := n.Run("recheck")
		if r.Code == 0 || !strings.Contains(r.Stderr, "set@v1") || strings.Contains(r.Stderr, "other@v1") {
			t.Fatalf("%s, recheck exits %d and says %q", when, r.Code, r.Stderr)
		}
	}

	// A job that only has files open, or a namespace of its own, passes the gates and loses nothing.
	open, device := n.open(file), n.deviceOf(top)
	unbound := n.startContainer()
	n.OK("recheck")
	wantSame(t, "the image's device", n.deviceOf(top), device)
	n.must(open.Close())

	c := n.startContainer(top)
	wantFailure("with the image bound")
	n.OK("recheck", "other@v1")

	n.nas.Deny("sets/set/v1", labMember.UID)
	n.wantRead(labMember, unbound.root+file, labRefused)
	n.wantRead(labMember, file, labRefused)
	wantFailure("with the image detached")
	n.waitServed("set", "image", "")
	wantFailure("with an earlier image bound")

	n.own("sets/set/v1/dir/file", 0o600)
	wantFailure("with a file closed")
	n.wantRead(labStranger, file, labRefused)
	c.run("umount", c.binds[0])
	n.OK("recheck")
}
