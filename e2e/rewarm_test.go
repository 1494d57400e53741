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

// A page that is pushed is read without a request, and the archive would then still count as only looked at.
func TestRewarmingPushesNoDataOfAnUnreadArchive(t *testing.T) {
	t.Parallel()
	const files, enough = 1200, 260
	n := startRootNode(t, "image = false\n")
	members := make([]tarMember, files)
	for i := range members {
		members[i] = tarMember{name: "dir/" + strconv.Itoa(i), text: "data"}
	}
	n.write(filepath.Join(n.datasetsDir, "packed/v1.tar"), tarText(t, members...))
	_, err := os.ReadDir(n.mounted("packed"))
	n.must(err)
	harness.Eventually(t, "a sealed mount", func() bool { return n.Status("packed@v1").Served == "sealed" })

	next := 0
	lookupsFor := func(count int) float64 {
		before := n.Metric("stagefs_metadata_ops_total")
		for range count {
			n.must(unix.Stat(n.mounted("packed", members[next].name), new(unix.Stat_t)))
			next++
		}
		return n.Metric("stagefs_metadata_ops_total") - before
	}
	lookupsFor(enough)
	harness.Eventually(t, "a new file that takes no lookup", func() bool { return lookupsFor(1) == 0 })
	time.Sleep(severalSweeps) // for any data to follow the names
	n.wantFile(n.mounted("packed", members[0].name), "data")
	harness.Eventually(t, "the first read to be counted", func() bool { return n.Status("packed@v1").Traffic.HitBytes > 0 })
}

func TestColdLookupsRewarmAVersion(t *testing.T) {
	t.Parallel()
	const files, enough = 1200, 260
	n := startRootNode(t, "image = false\n")
	for i := range files {
		n.write(filepath.Join(n.datasetsDir, "many/v1/dir", strconv.Itoa(i)), "content of "+strconv.Itoa(i))
	}
	n.Stage("many@v1")
	n.Restart() // its new mount is cold
	harness.Eventually(t, "a sealed mount", func() bool { return n.Status("many@v1").Served == "sealed" })

	next := 0
	lookupsFor := func(count int) float64 {
		before := n.Metric("stagefs_metadata_ops_total")
		for range count {
			n.must(unix.Stat(filepath.Join(n.mounted("many"), "dir", strconv.Itoa(next)), new(unix.Stat_t)))
			next++
		}
		return n.Metric("stagefs_metadata_ops_total") - before
	}
	if lookups := lookupsFor(enough); lookups < 250 {
		t.Fatalf("%d cold files took %v lookups", enough, lookups)
	}
	harness.Eventually(t, "a new file that takes no lookup", func() bool { return lookupsFor(1) == 0 })
	for i := range files { // some while their pages are being pushed
		content, err := os.ReadFile(filepath.Join(n.mounted("many"), "dir", strconv.Itoa(i)))
		if err != nil || string(content) != "content of "+strconv.Itoa(i) {
			t.Fatalf("file %d has %q (%v)", i, content, err)
		}
	}
}
