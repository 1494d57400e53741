package e2e

import (
	"strings"
	"testing"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/units"
)

func TestErrorAboutRoomNamesAVersionThatTheAskerMayReadAndNeverHas(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startCrampedNode(t, "")
	n.fillShare(30, "public", "closed")
	n.fillShare(60, "wanted")
	n.own("sets/closed/v1", 0o700)
	n.stageAs(labOwner, "public@v1", "--lease", "their-lease")
	n.stageAs(labOwner, "closed@v1", "--lease", "their-lease")
	for range 2 { // the questions for the first error must not make a version known
		r := n.RunAs(labStranger, "stage", "wanted@v1").Want(t, 4, "public@v1", "another user's lease")
		if strings.Contains(r.Stderr, "closed") || strings.Contains(r.Stderr, "their-lease") {
			t.Errorf("a user is told of another's lease or version: %v", r)
		}
	}
}

func TestErrorAboutRoomBlamesNoLeaseThatHoldsNone(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	n.fillShare(60, "held", "refused", "wanted")
	n.Stage("held@v1", "--lease", "first")
	n.Run("stage", "refused@v1", "--lease", "second").Want(t, 4)
	if r := n.Run("stage", "wanted@v1").Want(t, 4, "held@v1"); strings.Contains(r.Stderr, "refused@v1") {
		t.Errorf("releasing that lease would not help: %v", r)
	}
}

func TestErrorAboutRoomCountsWhatIsPromisedToAStaging(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	slow := n.fillShare(70, "slow", "wanted")["slow"]
	n.fillShare(90, "cold")
	n.Stage("cold@v1")
	reached, release := n.holdReads(func(path string, _ int64) bool {
		return strings.Contains(path, "slow/") && strings.Contains(n.Log(), "to make room for slow@v1")
	})
	defer release()
	n.Stage("slow@v1", "--no-wait")
	harness.Eventually(t, "the copy into the promised room", reached)

	r := n.Run("stage", "wanted@v1").Want(t, 4, "slow@v1 (")
	_, rest, _ := strings.Cut(r.Stderr, "slow@v1 (")
	size, _, _ := strings.Cut(rest, ";")
	named, err := units.ParseSize(size)
	n.must(err)
	if named < int64(slow.Files)*slow.Size*3/4 {
		t.Errorf("want the room that slow@v1 has yet to fill: %v", r)
	}
}
