package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

const crampedCapacity = 24 << 20

var wrongDigest = "sha256:" + strings.Repeat("0", 64)

// startCrampedNode has a cache that a few megabytes fill.
func startCrampedNode(t testing.TB, config string, args ...string) *node {
	t.Helper()
	return startNode(t, fmt.Sprintf("%scapacity = \"%d\"\n%s", unsealedConfig, crampedCapacity, config), args...)
}

// settleResidents stages four versions that nothing holds, each with a share of the room.
func (n *node) settleResidents(percent int64) (refs []string) {
	n.t.Helper()
	for dataset := range n.fillShare(percent, "r1", "r2", "r3", "r4") {
		refs = append(refs, dataset+"@v1")
	}
	n.OK(append([]string{"stage"}, refs...)...)
	return refs
}

// tarOfShare returns a tar, which compresses well, whose members take a share of the room.
func (n *node) tarOfShare(t *testing.T, percent int64) (archive string, members int) {
	content := strings.Repeat(noise(1, 8<<10), 16)
	list := make([]tarMember, n.Info().RoomBytes*percent/100/int64(len(content)))
	for i := range list {
		list[i] = tarMember{name: fmt.Sprint("member", i), text: content}
	}
	return tarText(t, list...), len(list)
}

func gzipped(t *testing.T, content string) string {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := w.Write([]byte(content))
	succeed(t, err, w.Close())
	return out.String()
}

func TestRequestThatFailsEvictsNothing(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	// The residents leave a fifth of the room, so "fits" can be staged only by evicting some of them.
	fits := func(_ *testing.T, n *node) { n.fillShare(50, "fits") }
	huge := func(_ *testing.T, n *node) { n.fillShare(120, "huge") }
	archive := func(name string, percent int64, finish func(*testing.T, string) string) func(*testing.T, *node) {
		return func(t *testing.T, n *node) {
			content, _ := n.tarOfShare(t, percent)
			n.write("sets/packed/"+name, finish(t, content))
		}
	}
	whole := func(_ *testing.T, content string) string { return content }
	cut := func(_ *testing.T, content string) string { return content[:len(content)*9/10+1] }
	cutGzip := func(t *testing.T, content string) string { return cut(t, gzipped(t, content)) }
	slowListing := func(_ *testing.T, n *node) {
		n.fillShare(100, "fits/v1/slow")
		n.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Readdir}, Prefix: "sets/fits/v1/slow"})
	}
	unreadable := func(_ *testing.T, n *node) {
		n.write("sets/fits/v1/z/z/z/secret", "root's alone")
		n.must(os.Chmod(n.source("fits", "z/z/z/secret"), 0o600))
	}
	type steps = []func(*testing.T, *node)
	for name, c := range map[string]struct {
		config  string
		prepare steps
		args    string
		code    int
	}{
		"oversize version":     {"", steps{huge}, "huge@v1", 4},
		"oversize split":       {"", steps{huge}, "huge@v1 --exclude nothing", 4},
		"slow listing":         {"", steps{fits, slowListing}, "fits@v1", 4},
		"oversize tar":         {"", steps{archive("v1.tar", 120, whole)}, "packed@v1", 4},
		"oversize tar.gz":      {"", steps{archive("v1.tar.gz", 120, gzipped)}, "packed@v1", 4},
		"truncated tar":        {"", steps{archive("v1.tar", 60, cut)}, "packed@v1", 1},
		"truncated tar.gz":     {"", steps{archive("v1.tar.gz", 60, cutGzip)}, "packed@v1", 1},
		"second is too large":  {"", steps{fits, huge}, "fits@v1 huge@v1", 4},
		"second is missing":    {"", steps{fits}, "fits@v1 absent@v1", 3},
		"too large together":   {"", steps{func(_ *testing.T, n *node) { n.fillShare(60, "a", "b") }}, "a@v1 b@v1", 4},
		"wrong digest":         {"", steps{fits}, "fits@v1 --expect " + wrongDigest, 9},
		"unreadable file":      {"", steps{fits, unreadable}, "fits@v1", 6},
		"over the lease limit": {quarterLeased, steps{fits}, "fits@v1 --lease job", 4},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startCrampedNode(t, c.config)
			residents := n.settleResidents(20)
			for _, step := range c.prepare {
				step(t, n)
			}
			// A listing that hangs goes on only after the daemon might have tired of waiting for it.
			defer time.AfterFunc(3*time.Second, n.nas.ClearFault).Stop()
			n.RunAs(labOwner, append([]string{"stage"}, strings.Fields(c.args)...)...).Want(t, c.code)
			n.wantNothingToResume()
			n.wantStates(api.Ready, residents...)
			n.wantWithin(crampedCapacity)
		})
	}
}

func TestOfTwoRequestsThatFitOnlyAloneOneSucceeds(t *testing.T) {
	t.Parallel()
	n := startCrampedNode(t, "")
	residents := n.settleResidents(20)
	data := n.fillShare(55, "a", "b")
	n.nas.SetBandwidth(data["a"].Bytes()) // so that the two overlap
	var results [2]harness.Result
	var done []<-chan error
	for i, dataset := range []string{"a", "b"} {
		done = append(done, inBackground(func() (err error) {
			results[i], err = n.Command("stage", dataset+"@v1", "--lease", dataset).Run()
			return err
		}))
	}
	n.must(n.await("the first stage", done[0]), n.await("the second stage", done[1]))
	if codes := []int{results[0].Code, results[1].Code}; !slices.Contains(codes, 0) || !slices.Contains(codes, 4) {
		t.Fatalf("want one to succeed and one to be refused:\n%v\n%v", results[0], results[1])
	}
	left := slices.DeleteFunc(residents, func(ref string) bool { return n.Status(ref).State != api.Ready })
	if len(left) < 2 {
		t.Errorf("only %v are left, and evicting two made room for the request that succeeded", left)
	}
}

func TestOversizeLeasedVersionYieldsItsRoom(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	prolog := func(n *node) { harness.Run(n.t, n.prologOf(1, labOwner, "huge@v1")).Want(n.t, 0) }
	noWait := func(n *node) { n.RunAs(labOwner, "stage", "huge@v1", "--no-wait", "--lease", "job") }
	partial := func(n *node) { n.stageAs(labOwner, "huge@v1", "--partial", "--lease", "job") }
	for name, c := range map[string]struct {
		lease func(*node)
		split bool // another job leases a split of it
		code  int  // of the next stage
	}{
		"prolog":                {lease: prolog},
		"no wait":               {lease: noWait},
		"beside a leased split": {lease: prolog, split: true},
		"unless it is partial":  {lease: partial, code: 4},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startCrampedNode(t, "")
			huge, small := n.fillShare(120, "huge")["huge"], n.fillShare(50, "small")["small"]
			n.must(smallFiles.Write(n.source("huge", "val")))
			if c.split {
				n.stageAs(labMember, "huge@v1", "--include", "val", "--lease", "eval")
			}
			c.lease(n)
			harness.Eventually(t, "staging to stop", func() bool { return n.Status("huge@v1").State != api.Staging })
			n.must(huge.CheckAll(n.mounted("huge"))) // the job's misses take what room is left

			n.RunAs(labStranger, "stage", "small@v1").Want(t, c.code)
			if c.split {
				n.nas.Reset()
				n.must(smallFiles.CheckAll(n.mounted("huge", "val")))
				wantBytesRead(t, n.nas, 0)
			}
			n.must(small.CheckAll(n.mounted("small")), huge.CheckAll(n.mounted("huge")))
			n.wantWithin(crampedCapacity)
		})
	}
}

func TestErrorAboutRoomNamesWhatTheAskerMayKnow(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	n := startCrampedNode(t, "")
	n.fillShare(25, "their-set", "my-set", "pinned-set")
	n.fillShare(50, "wanted")
	n.own("sets/their-set", 0o700)
	n.stageAs(labOwner, "their-set@v1", "--lease", "their-lease")
	n.stageAs(labStranger, "my-set@v1", "--lease", "my-lease")
	n.Stage("pinned-set@v1")
	n.OK("pin", "pinned-set@v1")

	r := n.RunAs(labStranger, "stage", "wanted@v1").Want(t, 4, "my-set", "my-lease")
	if strings.Contains(r.Stderr, "their-") {
		t.Errorf("a user is told of another's lease or dataset: %v", r)
	}
	n.Run("stage", "wanted@v1").Want(t, 4, "their-set", "their-lease", "my-set", "my-lease", "pinned-set")
	if r := n.RunAs(labStranger, "status", "wanted@v1", "--json").Want(t, 0); strings.Contains(r.Stdout, "their-") {
		t.Errorf("the status shows a user what root was told: %v", r)
	}
}
