package e2e

import (
	"os"
	"strings"
	"testing"
)

func TestInPlaceShowsALeasedCopyAtNoOtherVersionsPath(t *testing.T) {
	n := startRootNode(t, plainConfig)
	user := newResearcher(n)
	n.write("data/v1/file", "one\n")
	n.write("data/v2/file", "two\n")
	n.symlink("v2", "data/stable")
	n.Stage("data@stable", "--lease", "job")
	n.must(os.Remove(n.nas.BackingPath("data/stable")))
	n.symlink("v1", "data/stable")

	script := `cat "$STAGEFS_PATH/file" ` + n.nas.Path("data/v1/file")
	r := user.run(script, "data@stable", "--in-place").Want(t, 0, "leads to another directory")
	wantSame(t, "the leased copy, and v1", r.Stdout, "two\none\n")
	user.run("true", "data@stable", "--in-place", "--writable").Want(t, 9, "leads to another directory")
}

func TestRunWithoutADaemonChecksAFingerprint(t *testing.T) {
	n := startRootNode(t, plainConfig)
	user := newResearcher(n).withoutDaemon()
	n.write("loose/file", "one\n")
	n.symlink("../loose", "data/latest")
	_, fingerprint, found := strings.Cut(n.OK("resolve", "data@latest"), "@fp-")
	if !found {
		t.Fatal("resolve printed no fingerprint")
	}
	ref := n.nas.Path("loose") + "@fp-" + fingerprint
	wantSame(t, "what was read", user.run(`cat "$STAGEFS_PATH/file"`, ref).Want(t, 0).Stdout, "one\n")
	n.write("loose/added", "two\n")
	user.run("true", ref).Want(t, 9, "fingerprint")
}
