package e2e

import (
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testtree"
	"stagefs/internal/text"
)

func TestLimitsAreRefused(t *testing.T) {
	t.Parallel()
	plain := testenv.TempDir(t)
	n := newRootNode(t, harness.Options{Roots: []string{plain}})
	n.Start()
	root := n.ready("data", smallFiles)
	refused := func(err error, phrase string, classes ...fault.Class) {
		t.Helper()
		if !slices.Contains(classes, fault.Of(err)) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %.300v (%s), want a refusal that says %q", err, fault.Of(err), phrase)
		}
	}

	_, err := n.Client.Status(t.Context(), api.RefRequest{Ref: text.Raw(strings.Repeat("x", 1<<20))})
	refused(err, "request", fault.Usage, fault.NoSpace)
	_, err = n.Client.Stage(t.Context(), api.StageRequest{Refs: slices.Repeat([]text.Raw{"data@v1"}, 257)}, nil)
	refused(err, "256", fault.Usage, fault.NoSpace)

	// Deep trees work for as long as their paths are legal.
	nest := func(name string, depth int) {
		dir, err := unix.Open(plain, unix.O_PATH|unix.O_CLOEXEC, 0)
		for ; err == nil && depth > 0; depth, name = depth-1, "directory" {
			parent := dir
			if err = unix.Mkdirat(parent, name, 0o755); err == nil {
				dir, err = unix.Openat(parent, name, unix.O_PATH|unix.O_CLOEXEC, 0)
			}
			_ = unix.Close(parent)
		}
		n.must(errors.Join(err, unix.Close(dir)))
	}
	nest("deep", 200)
	nest("endless", 600)
	n.must(testtree.Compare(plain+"/deep", n.Stage(plain+"/deep"), testtree.SkipRoot))
	_, err = n.Client.Stage(t.Context(), api.StageRequest{Refs: []text.Raw{text.Raw(plain + "/endless")}}, nil)
	refused(err, "long", fault.Other, fault.Usage, fault.NoSpace)
	n.must(os.RemoveAll(plain + "/endless"))

	var idle []net.Conn
	for range 1100 {
		n.until(func() error { // the backlog may be full for a moment
			conn, err := net.Dial("unix", n.Socket)
			if err == nil {
				idle = append(idle, conn)
			}
			return err
		})
	}
	_, err = n.Client.Info(t.Context())
	refused(err, "too many connections", fault.NoSpace)
	n.must(checkColdTree(root, smallFiles))
	for _, conn := range idle {
		_ = conn.Close()
	}
	n.until(func() error { _, err := n.Client.Info(t.Context()); return err })
	n.waitMetric(0, "stagefs_takeovers")
}

func TestLimitsChangeAtRunTime(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\n")
	source := string(n.Info().Sources[0].Name)
	files := testtree.Flat{Files: 160, Size: 10_000, Seed: 8}
	for dataset, c := range map[string]struct {
		flags, scope []string
		want         api.Limits
		filesASecond float64 // the most that the limit can let through
	}{
		"node-bytes":      {[]string{"--bwlimit", "50KB/s"}, nil, api.Limits{BytesPerSecond: 50_000}, 5},
		"source-bytes":    {[]string{"--bwlimit", "50KB/s"}, []string{"--source", source}, api.Limits{BytesPerSecond: 50_000}, 5},
		"node-requests":   {[]string{"--request-limit", "200"}, nil, api.Limits{RequestsPerSecond: 200}, 100},
		"source-requests": {[]string{"--request-limit", "200"}, []string{"--source", source}, api.Limits{RequestsPerSecond: 200}, 100},
	} {
		n.offer(dataset, files)
		n.OK(slices.Concat([]string{"limit"}, c.flags, c.scope)...)
		info := n.Info()
		got := info.Limits
		if c.scope != nil {
			got = info.Sources[0].Limits
		}
		if got != c.want {
			t.Errorf("%s: the limits are %+v, want %+v", dataset, got, c.want)
		}
		began := time.Now()
		n.must(n.tryStage(t.Context(), dataset, api.StageRequest{NoWait: true}))
		harness.Eventually(t, "staging to begin", func() bool { return n.nas.Opens(dataset) > 0 })
		time.Sleep(200 * time.Millisecond)
		// A slow machine only makes this easier to meet.
		if opens := float64(n.nas.Opens(dataset)); opens > 6+1.1*c.filesASecond*time.Since(began).Seconds() {
			t.Errorf("%s: %v files were fetched in %v", dataset, opens, time.Since(began))
		}
		// At 50 KB a second the rest would outlast the wait.
		n.OK(slices.Concat([]string{"limit", c.flags[0], "off"}, c.scope)...)
		n.WaitState(dataset+"@v1", api.Ready)
	}
	n.Reload(n.Config + "request_limit = 777\n")
	harness.Eventually(t, "the reloaded limit", func() bool { return n.Info().Limits.RequestsPerSecond == 777 })
}

func TestLimitsServeMissesThenJobsThenRules(t *testing.T) {
	t.Parallel()
	n := newRootNode(t, harness.Options{Config: plainConfig + "bwlimit = \"600KB/s\"\nsettle_time = \"0s\"\npoll_interval = \"1s\"\n[[rule]]\ndataset = \"rule\"\nversions = [\"v1\"]\n"})
	many, few := testtree.Flat{Files: 1200, Size: 20_000, PerDir: 100, Seed: 9}, testtree.Flat{Files: 30, Size: 20_000, Seed: 10}
	n.offer("rule", many)
	n.offer("job-a", few)
	n.offer("job-b", few)
	missed := n.offer("missed", few)
	var mu sync.Mutex
	var order []string // the datasets of the NAS's reads
	n.nas.BeforeRead(func(path string, offset int64) {
		mu.Lock()
		defer mu.Unlock()
		if dataset, _, _ := strings.Cut(path, "/"); offset == 0 {
			order = append(order, dataset)
		}
	})
	reads := func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(order)
	}
	n.Start()
	harness.Eventually(t, "the rule's staging", func() bool { return len(reads()) > 2 })

	// At least 16 prefetches wait at any time. A miss that queued behind them would see that many pass,
	// at every try. The pace is slow enough that few pass while a busy machine carries the request.
	n.OK("limit", "--bwlimit", "100KB/s")
	passed := make([]int, 3)
	for i := range passed {
		file, before := n.open(missed+"/"+few.Path(i)), len(reads())
		n.must(checkColdFile(file, few, i))
		passed[i] = slices.Index(reads()[before:], "missed")
	}
	slices.Sort(passed)
	if passed[0] < 0 || passed[0] > 8 {
		t.Errorf("misses waited behind %v prefetches", passed)
	}

	jobs := []<-chan error{
		inBackground(func() error { return n.tryStage(t.Context(), "job-a", api.StageRequest{}) }),
		inBackground(func() error { return n.tryStage(t.Context(), "job-b", api.StageRequest{}) }),
	}
	// The pace stays slow until both have begun, so that neither can be done before the other asks.
	harness.Eventually(t, "both jobs to begin", func() bool { return slices.Contains(reads(), "job-a") && slices.Contains(reads(), "job-b") })
	n.OK("limit", "--bwlimit", "600KB/s")
	n.must(errors.Join(n.await("a job", jobs[0]), n.await("a job", jobs[1])))
	n.wantState(api.Staging, "rule@v1")
	all := reads()
	all = all[slices.IndexFunc(all, func(dataset string) bool { return strings.HasPrefix(dataset, "job") }):]
	counts := map[string]int{}
	for i := 0; counts["job-a"]+counts["job-b"] < 2*few.Files; i++ {
		counts[all[i]]++
	}
	if counts["rule"] >= few.Files/2 {
		t.Errorf("while jobs waited, the NAS served %v in the order %v", counts, all)
	}

	// From when both jobs have begun until one is done, they take turns.
	both := all[max(slices.Index(all, "job-a"), slices.Index(all, "job-b")):]
	turns := map[string]int{}
	for i := 0; slices.Contains(both[i:], "job-a") && slices.Contains(both[i:], "job-b"); i++ {
		turns[both[i]]++
	}
	if lead := turns["job-a"] - turns["job-b"]; max(lead, -lead) > few.Files/2 {
		t.Errorf("the jobs were served unevenly: %v", all)
	}
}
