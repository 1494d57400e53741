//go:build slow

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

func TestSlowManySmallVersionsKeepNobodyOut(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	const limit, crowdedAbove, reservedFrom = 64, 56, 60
	n := newRootNode(t, harness.Options{Config: "seal = false\n", Env: []string{fmt.Sprint("STAGEFS_FAULT_GENERATIONS=", limit)}})
	n.Start()
	n.ready("oldest", smallFiles)
	content := map[string]string{"file": "data"}
	stageTiny := func(i int, flags ...string) harness.Result {
		layFiles(t, n.source(fmt.Sprint("tiny", i)), content)
		return n.RunAs(labOwner, append([]string{"stage", fmt.Sprintf("tiny%d@v1", i)}, flags...)...)
	}
	const staged = reservedFrom
	for i := 1; i < staged; i++ {
		stageTiny(i, "--lease", "loop").Want(t, 0)
	}
	stageTiny(staged).Want(t, 4, "is kept for others")
	_, err := os.ReadDir(n.mounted(fmt.Sprint("tiny", staged)))
	n.must(err)
	stageTiny(staged).Want(t, 4, "is kept for others") // a look has given it a generation, and no place

	n.offer("other", smallFiles)
	n.RunAs(labGuest, "stage", "other@v1").Want(t, 0)
	layFiles(t, n.source("read"), content)
	wantSame(t, "a read of a new version", labTry(labOwner, "read", n.mounted("read", "file")), "data")

	n.RunAs(labOwner, "release", "loop").Want(t, 0)
	awaitLogLine(t, n.Daemon, "too many versions", staged+1-crowdedAbove)
	if !strings.Contains(n.Log(), "msg=evicted version=tiny1@v1") {
		t.Error("the least recently used has stayed")
	}
	harness.Eventually(t, "a place for another", func() bool { return stageTiny(staged).Code == 0 })
	n.wantStates(api.Ready, "oldest@v1", "other@v1", fmt.Sprintf("tiny%d@v1", staged-1))
}
