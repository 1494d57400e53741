package e2e

import (
	"fmt"
	"io"
	"os"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

// A shell that stands in the archive, or a find on its way through, keeps a directory of it as this test does.
func TestStandingInAnArchiveThatWasOnlyListedCostsNobodyTheirData(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	for name, c := range map[string]struct {
		config, served string
		reads          bool
	}{
		"sealed":          {config: sealedConfig, served: "sealed"},
		"main":            {config: unsealedConfig, served: "main"},
		"unless one read": {config: sealedConfig, served: "sealed", reads: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startNode(t, fmt.Sprintf("%scapacity = \"%d\"\n", c.config, crampedCapacity))
			n.fillShare(40, "resident", "wanted")
			archive, members := n.tarOfShare(t, 40)
			n.write("sets/packed/v1.tar", archive)
			n.Stage("resident@v1")
			n.wantFound(n.mounted("packed"), members)
			harness.Eventually(t, "the archive to be ready", func() bool {
				s := n.Status("packed@v1")
				return s.State == api.Ready && s.Served == c.served
			})
			dir, err := os.OpenRoot(n.mounted("packed"))
			n.must(err)
			defer dir.Close()
			readMember := func() {
				t.Helper()
				f, err := dir.Open("member0")
				n.must(err)
				defer f.Close()
				content, err := io.ReadAll(f)
				n.must(err)
				wantSame(t, "the member's start", string(content[:min(len(content), 8<<10)]), noise(1, 8<<10))
			}
			stays := "resident@v1"
			if c.reads {
				readMember()
				stays = "packed@v1"
			}

			n.Stage("wanted@v1")
			n.wantState(api.Ready, stays)
			readMember()
			n.wantFound(n.mounted("packed"), members)
		})
	}
}

func TestListingAnArchiveFirstDoesNotCostItARulesProtection(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startCrampedNode(t, "")
	n.fillShare(40, "resident", "wanted")
	archive, members := n.tarOfShare(t, 40)
	n.write("sets/packed/v1.tar", archive)
	n.Stage("resident@v1")
	n.wantFound(n.mounted("packed"), members)
	harness.Eventually(t, "the archive to be ready", func() bool { return n.Status("packed@v1").State == api.Ready })
	n.Reload(fmt.Sprintf("%scapacity = \"%d\"\n[[rule]]\ndataset = \"packed\"\nnewest = 1\n", unsealedConfig, crampedCapacity))
	harness.Eventually(t, "the rule to keep it", func() bool { return n.RunAs(labStranger, "evict", "packed@v1", "--dry-run").Code == 6 })

	n.Stage("wanted@v1")
	n.wantState(api.Ready, "packed@v1")
}
