//go:build rigs

package rigs

import (
	"math"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testpool"
	"stagefs/internal/testkit/testtree"
)

func TestPrometheusAlertRules(t *testing.T) {
	output(t, testenv.NeedProgram(t, "promtool"), "test", "rules", "../deploy/prometheus/alerts_test.yml")
}

// TestPrometheus sends the committed dashboard's own queries to a Prometheus that scrapes a daemon.
func TestPrometheus(t *testing.T) {
	testenv.NeedRoot(t)
	nas := testnas.New(t, testnas.Options{Client: testnas.Uncached})
	nas.SetLatency(time.Millisecond)
	// A file of one page is read in one request, so the mix of hits and misses is exact.
	local, remote := testtree.Flat{Files: 60, Size: 4096, Seed: 1}, testtree.Flat{Files: 20, Size: 4096, Seed: 2}
	shards := testtree.Flat{Files: 2, Size: 16 << 20}
	for version, tree := range map[string]testtree.Flat{"mix/v1": local, "mix/v2": remote, "cold/v1": remote, "shards/v1": shards, "slow/v1": shards} {
		check(t, tree.Write(nas.BackingPath(version)))
	}
	d := harness.Start(t, harness.Options{
		Sources: []string{nas.Path("{dataset}", "{version}")},
		Config:  "metrics_addr = \"127.0.0.1:0\"\nwarm = false\n",
		// A pool of one exports all the pool's series. No other test uses this address.
		Args: []string{"--pool-key", testpool.NewKey(t), "--pool-listen", "127.0.97.81:7946", "--checkpoint-root", testenv.TempDir(t)},
	})
	// The node that is down gives the summary something to list.
	p := startPrometheus(t, target{"stagefs", "node1", d.Info().MetricsAddr}, target{"stagefs", "node2", closedAddress(t)})
	board := loadDashboard(t)
	byNode, byDataset := board.panel(t, "Hit ratio by node (lowest 10)"), board.panel(t, "Hit ratio by dataset (lowest 10)")
	// ratio requires what both hit ratio panels show over a load.
	ratio := func(t *testing.T, dataset string, want float64, load func()) {
		t.Helper()
		start := p.scraped(t, "node1")
		load()
		v, end := spanning(dataset, start, p.scraped(t, "node1"))
		for _, panel := range []panel{byNode, byDataset} {
			got := values(p.instant(t, v.fill(panel.Targets[0].Expr), end))
			t.Logf("%s: %v", panel.Title, got)
			if len(got) != 1 || !(math.Abs(got[0]-want) < 0.005) {
				t.Errorf("%s shows %v, want %v", panel.Title, got, want)
			}
			if want == 1 && !strings.Contains(string(panel.FieldConfig), `"no misses"`) {
				t.Errorf("%s does not show 1 as no misses", panel.Title)
			}
		}
	}

	start := p.scraped(t, "node1")
	d.Stage("mix@v1", "--lease", "experiment")
	p.scraped(t, "node1")
	d.Stage("shards@v1")
	for _, version := range []string{"mix/v2", "cold/v1"} {
		_, err := os.ReadDir(d.Path(version))
		check(t, err)
	}
	d.Run("stage", "nothing@v1").Want(t, 3)

	t.Run("ThreeHitsToOneMiss", func(t *testing.T) {
		ratio(t, "mix", 0.75, func() {
			check(t, local.CheckAll(d.Path("mix/v1")))
			check(t, remote.CheckAll(d.Path("mix/v2")))
		})
	})
	t.Run("OnlyMisses", func(t *testing.T) {
		ratio(t, "cold", 0, func() { check(t, remote.CheckAll(d.Path("cold/v1"))) })
	})
	for _, load := range []struct {
		name, dataset string
		tree          testtree.Flat
	}{{"FullyWarm", "mix", local}, {"Passthrough", "shards", shards}} {
		t.Run(load.name, func(t *testing.T) {
			if load.name == "Passthrough" && !d.Info().Passthrough {
				testenv.Missing(t, "this kernel has no FUSE passthrough")
			}
			counted := func() float64 { return d.Metric("stagefs_read_bytes_total", "dataset="+load.dataset) }
			// The kernel may reclaim cached pages at any time. A pass that lost some has read them again for the next.
			var reached float64
			for range 3 {
				before := counted()
				ratio(t, load.dataset, 1, func() { check(t, load.tree.CheckAll(d.Path(load.dataset, "v1"))) })
				reached = counted() - before
				if reached == 0 {
					return
				}
			}
			t.Errorf("%v bytes reached the daemon, so the panel was not tested without requests", reached)
		})
	}
	t.Run("EveryQueryHasData", func(t *testing.T) {
		// Progress is shown only while a version is being staged.
		d.OK("limit", "--bwlimit", "64K")
		d.Stage("slow@v1", "--no-wait")
		harness.Eventually(t, "the version to be listed", func() bool { return d.Status("slow@v1").Bytes > 0 })
		p.scraped(t, "node1")
		p.scraped(t, "node1")
		d.Run("drain").Want(t, 4) // the lease keeps a version
		p.scraped(t, "node1")
		v, end := spanning(".*", start, p.scraped(t, "node1"))
		for _, panel := range board.Panels {
			for _, target := range panel.Targets {
				got := values(p.graph(t, v.fill(target.Expr), start, end, v.step))
				if !slices.ContainsFunc(got, func(v float64) bool { return !math.IsNaN(v) && !math.IsInf(v, 0) }) {
					t.Errorf("%s: %v from %s", panel.Title, got, target.Expr)
				}
			}
		}
	})
	t.Run("AlertsAndDocsNameRealMetrics", func(t *testing.T) { sameMetrics(t, d) })
}

func sameMetrics(t *testing.T, d *harness.Daemon) {
	_, page, err := d.Get("/metrics")
	check(t, err)
	exported := matches(`# TYPE stagefs_(\w+)`, page)
	for _, name := range matches(`stagefs_(\w+)`, readFile(t, "../deploy/prometheus/alerts.yml")) {
		if !slices.Contains(exported, name) {
			t.Errorf("an alert uses %s, which is not exported", name)
		}
	}
	if documented := matches("(?m)^\\| `stagefs_(\\w+)`", readFile(t, "../docs/monitoring.md")); !slices.Equal(documented, exported) {
		t.Errorf("docs/monitoring.md lists\n%s\nbut the daemon exports\n%s", documented, exported)
	}
}

// matches returns the sorted set of what the pattern's group matches.
func matches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	slices.Sort(found)
	return slices.Compact(found)
}
