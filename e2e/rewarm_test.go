package e2e

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/testkit/harness"
)

// rewarmedFiles is the number of files in a version of these tests, named dir/0, dir/1 and so on.
const rewarmedFiles = 1200

// rewarmByLookups looks up enough cold files to have a version listed anew, and waits until a further one needs no request.
func (n *node) rewarmByLookups(dataset string) {
	n.t.Helper()
	const enough = 260
	lookupsFor := func(first, count int) float64 {
		before := n.Metric("stagefs_metadata_ops_total")
		for i := range count {
			n.must(unix.Stat(n.mounted(dataset, "dir", strconv.Itoa(first+i)), new(unix.Stat_t)))
		}
		return n.Metric("stagefs_metadata_ops_total") - before
	}
	if lookups := lookupsFor(0, enough); lookups < 250 {
		n.t.Fatalf("%d cold files took %v lookups", enough, lookups)
	}
	// Each look uses a file up, so they are spread over the whole wait.
	for next := enough; next < rewarmedFiles; next++ {
		if lookupsFor(next, 1) == 0 {
			return
		}
		time.Sleep(patience / (rewarmedFiles - enough))
	}
	n.t.Fatalf("after %v, each new file still takes a lookup", patience)
}

// A page that is pushed is read without a request, and the archive would then still count as only looked at.
func TestRewarmingPushesNoDataOfAnUnreadArchive(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "image = false\n")
	members := make([]tarMember, rewarmedFiles)
	for i := range members {
		members[i] = tarMember{name: "dir/" + strconv.Itoa(i), text: "data"}
	}
	n.write(filepath.Join(n.datasetsDir, "packed/v1.tar"), tarText(t, members...))
	_, err := os.ReadDir(n.mounted("packed"))
	n.must(err)
	n.wantSealed("packed", true)
	n.rewarmByLookups("packed")
	time.Sleep(severalSweeps) // for any data to follow the names
	n.wantFile(n.mounted("packed", members[0].name), "data")
	harness.Eventually(t, "the first read to be counted", func() bool { return n.Status("packed@v1").Traffic.HitBytes > 0 })
}

func TestColdLookupsRewarmAVersion(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "image = false\n")
	for i := range rewarmedFiles {
		n.write(filepath.Join(n.datasetsDir, "many/v1/dir", strconv.Itoa(i)), "content of "+strconv.Itoa(i))
	}
	n.Stage("many@v1")
	n.Restart() // its new mount is cold
	n.wantSealed("many", true)
	n.rewarmByLookups("many")
	for i := range rewarmedFiles { // some while their pages are being pushed
		content, err := os.ReadFile(filepath.Join(n.mounted("many"), "dir", strconv.Itoa(i)))
		if err != nil || string(content) != "content of "+strconv.Itoa(i) {
			t.Fatalf("file %d has %q (%v)", i, content, err)
		}
	}
}
