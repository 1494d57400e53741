package e2e

import (
	"os"
	"testing"
	"time"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

func TestAccessUnderAllSquashWithoutTheSource(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startAccessNode(t, noPrefetchConfig)
	n.nas.SetAllSquash(labOwner.UID)
	const dir = "sets/lab/v1/"
	for _, file := range []string{"private", "removed", "replaced", "sub/open"} {
		n.write(dir+file, file)
		n.own(dir+file, 0o644)
	}
	n.own(dir+"private", 0o600)
	n.RunAs(labGuest, "stage", "lab@v1", "--lease", "job").Want(t, 0, `access = "server"`)

	n.write(dir+"new", "new")
	n.own(dir+"new", 0o644)
	n.must(os.Rename(n.nas.BackingPath(dir+"new"), n.nas.BackingPath(dir+"replaced")), os.Remove(n.nas.BackingPath(dir+"removed")))
	n.wantRead(labGuest, n.Path("lab/v1/removed"), "removed")
	n.wantRead(labGuest, n.Path("lab/v1/replaced"), "replaced")

	n.nas.Unmount()
	n.wantRead(labGuest, n.Path("lab/v1/sub/open"), "sub/open")
	n.wantRead(labGuest, n.Path("lab/v1/private"), labRefused)
}

func TestAccessEndsWithAFormerPrimaryGroup(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startAccessNode(t, "recheck_after = \"100ms\"\n")
	// The user has no account, so the groups of the grant count only while a process has them.
	member, former := harness.User{UID: 4107, GID: labGroup, Groups: []uint32{labGroup}}, harness.User{UID: 4107, GID: 4107}
	// The old grant rightly stands in for an answer that takes this long, so such a read proves nothing.
	const standInAfter = time.Second
	for _, dataset := range []string{"first", "second", "third"} {
		n.write("sets/"+dataset+"/v1/file", "secret")
		n.own("sets/"+dataset+"/v1", 0o750)
		n.RunAs(member, "stage", dataset+"@v1").Want(t, 0)
		time.Sleep(1500 * time.Millisecond) // a grant stays in the ACL for a second at least
		began := time.Now()
		got := labTry(former, "read", n.mounted(dataset, "file"))
		if got == labRefused || time.Since(began) < standInAfter {
			wantSame(t, "a former member's first read", got, labRefused)
			return
		}
	}
	t.Fatal("every read was admitted after a long wait")
}
