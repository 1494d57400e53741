package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
	"stagefs/internal/text"
	"stagefs/stager"
)

func eachStagingEngine(t *testing.T, test func(t *testing.T, engine string)) {
	for _, engine := range []string{"uring", "threads"} {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			if err := stager.ProbeUring(); err != nil && engine == "uring" {
				testenv.Missing(t, "needs io_uring: %v", err)
			}
			test(t, engine)
		})
	}
}

func TestStageRandomTreesMatchTheirSource(t *testing.T) {
	t.Parallel()
	eachStagingEngine(t, func(t *testing.T, engine string) {
		r := newEngineRig(t, unsealedConfig, engine)
		wantSame(t, "engine", r.Info().Engine, engine)
		for i, name := range []string{"unstaged", "staging", "unsealed"} {
			succeed(t, testtree.Random{Seed: uint64(10*len(engine) + i), Entries: shortOr(30, 120)}.Write(r.source(name)))
		}
		r.compare("unstaged")

		// The version cannot become ready while this file is held.
		layFiles(t, r.source("staging"), map[string]string{"held": "last"})
		reached, release := r.holdReads(func(path string, _ int64) bool { return path == "data/staging/v1/held" })
		r.stage("staging", "--no-wait")
		var readers errgroup.Group
		readers.Go(func() error { return testtree.Compare(r.source("staging"), r.mounted("staging"), testtree.SkipRoot) })
		harness.Eventually(t, "the held read", reached)
		succeed(t, testtree.Compare(r.source("staging"), r.mounted("staging"), testtree.SkipRoot, testtree.SkipContent))
		wantSame(t, "state", r.status("staging").State, api.Staging)
		release()
		succeed(t, readers.Wait())

		for _, name := range []string{"unstaged", "staging", "unsealed"} {
			status := r.stage(name)
			wantSame(t, name+" state", status.State, api.Ready)
			wantSame(t, name+" served", status.Served, "main")
			wantSame(t, name+" local bytes", status.LocalBytes, status.Bytes)
			r.compare(name)
		}
	})
}

func TestStageSealedTreesMatchTheirSource(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t)
	eachStagingEngine(t, func(t *testing.T, engine string) {
		r := newEngineRig(t, sealedConfig, engine)
		succeed(t, testtree.Random{Seed: uint64(len(engine)), Entries: shortOr(30, 120)}.Write(r.source("d")))
		wantSame(t, "served", r.stage("d").Served, "sealed")
		r.compare("d")
	})
}

// compareGoTree stages a part of the Go distribution with each engine.
func compareGoTree(t *testing.T, part string) {
	root := strings.TrimSpace(harness.Run(t, harness.Command{Program: "go", Args: []string{"env", "GOROOT"}, Dir: "."}).Want(t, 0).Stdout)
	source := filepath.Join(root, part)
	eachStagingEngine(t, func(t *testing.T, engine string) {
		d := harness.Start(t, harness.Options{Single: source, Args: []string{"--engine", engine}})
		wantSame(t, "path", d.Stage(source), d.Mount)
		succeed(t, testtree.Compare(source, d.Mount))
	})
}

func TestStageGoSourcesMatchTheirSource(t *testing.T) {
	t.Parallel()
	if testing.Short() {
		compareGoTree(t, "src/net")
	} else {
		compareGoTree(t, "src/runtime")
	}
}

func TestStageLeavesNothingToAskOfTheNAS(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]string{"default": "", "sealed": sealedConfig, "unsealed": unsealedConfig} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newStageRig(t, config)
			succeed(t, testtree.Random{Seed: 7, Entries: 40}.Write(r.source("d")))
			wantSame(t, "printed path", r.Stage("d@v1"), r.mounted("d"))
			digest := r.status("d").Digest
			walk := func(when string) {
				t.Helper()
				r.nas.Reset()
				r.compare("d")
				if _, err := os.Stat(r.mounted("d", "absent")); !os.IsNotExist(err) {
					t.Errorf("%s, an absent name gives %v", when, err)
				}
				if counts := r.nas.Counts(); counts.Total() != 0 {
					t.Errorf("%s, a walk asked the NAS for %v", when, counts.Ops)
				}
			}
			walk("after stage")
			r.Restart()
			walk("after a restart")
			r.Stop()
			r.nas.Unmount()
			r.Start()
			r.compare("d")
			status := r.stage("d")
			wantSame(t, "state without the NAS", status.State, api.Ready)
			wantSame(t, "digest", status.Digest, digest)
		})
	}
}

func TestStageOnDemandFetchesOnlyWhatIsAsked(t *testing.T) {
	t.Parallel()
	r := newStageRig(t, unsealedConfig)
	flat := testtree.Flat{Files: 200, Size: 5000, PerDir: 100}
	succeed(t, flat.Write(r.source("d")))
	big := noise(1, 24<<20)
	layFiles(t, r.source("d"), map[string]string{"big": big})

	succeed(t, flat.CheckFile(r.mounted("d"), 7))
	counts := r.nas.Counts()
	wantSame(t, "bytes read for one file", counts.BytesRead, flat.Size)
	wantSame(t, "listings for one file", counts.Ops[testnas.Readdir], 0)
	wantSame(t, "opens of other files", r.nas.Opens("data")-r.nas.Opens("data/d/v1/"+flat.Path(7)), 0)
	status := r.status("d")
	wantSame(t, "state", status.State, api.Partial)
	wantSame(t, "files indexed", status.Files, 1)

	r.nas.Reset()
	entries, err := os.ReadDir(r.mounted("d", flat.DirName(1)))
	succeed(t, err)
	wantSame(t, "entries", len(entries), 100)
	wantSame(t, "bytes read for a listing", r.nas.Counts().BytesRead, 0)
	wantSame(t, "files indexed", r.status("d").Files, 101)

	f, err := os.Open(r.mounted("d", "big"))
	succeed(t, err)
	defer f.Close()
	part := make([]byte, 100)
	_, err = f.ReadAt(part, 13<<20)
	succeed(t, err)
	wantSame(t, "a range", string(part), big[13<<20:][:100])
	if read := r.nas.Counts().BytesRead; read > 8<<20 {
		t.Errorf("100 bytes of a large file cost %d", read)
	}
}

func TestStageMissOvertakesThePrefetch(t *testing.T) {
	t.Parallel()
	r := newStageRig(t, unsealedConfig)
	flat := testtree.Flat{Files: 1000, Size: 100, PerDir: 500}
	succeed(t, flat.Write(r.source("d")))
	last := flat.Files - 1
	reached, release := r.holdReads(func(path string, _ int64) bool { return !strings.HasSuffix(path, flat.Path(last)) })
	r.stage("d", "--no-wait")
	harness.Eventually(t, "the prefetch to start", reached)
	result := harness.Run(t, harness.Command{Program: "cat", Args: []string{r.mounted("d", flat.Path(last))}, Timeout: 20 * time.Second}).Want(t, 0)
	wantSame(t, "size", int64(len(result.Stdout)), flat.Size)
	succeed(t, flat.Check([]byte(result.Stdout), last, 0))
	r.run("stage", "d@v1", "--timeout", "100ms").Want(t, 5)
	release()
	r.WaitState("d@v1", api.Ready)
}

func TestStageConcurrentRequestsShareOneRun(t *testing.T) {
	t.Parallel()
	r := newStageRig(t, unsealedConfig)
	flat := testtree.Flat{Files: 100, Size: 20_000}
	succeed(t, flat.Write(r.source("d")))
	_, release := r.holdReads(func(string, int64) bool { return true })
	var clients errgroup.Group
	waiting := make(chan struct{}, 8)
	for range cap(waiting) {
		clients.Go(func() error {
			told := false
			list, err := r.Client.Stage(t.Context(), api.StageRequest{Refs: []text.Raw{"d@v1"}}, func([]api.Status) {
				if !told {
					told = true
					waiting <- struct{}{}
				}
			})
			if err == nil && list.Versions[0].State != api.Ready {
				err = fmt.Errorf("a waiting stage ended in the state %s", list.Versions[0].State)
			}
			return err
		})
	}
	harness.Eventually(t, "all clients to wait", func() bool { return len(waiting) == cap(waiting) })
	release()
	succeed(t, clients.Wait())
	wantBytesRead(t, r.nas, flat.Bytes())
	wantSame(t, "opens", r.nas.Opens("data"), int64(flat.Files))
	wantSame(t, "runs", r.Metric("stagefs_staging_duration_seconds_count"), 1)
}

func TestStageResumesAfterAnInterruption(t *testing.T) {
	t.Parallel()
	eachStagingEngine(t, func(t *testing.T, engine string) {
		for _, how := range []string{"stop", "kill"} {
			r := newEngineRig(t, unsealedConfig, engine)
			flat := testtree.Flat{Files: 60, Size: 50_000}
			succeed(t, flat.Write(r.source("d")))
			layFiles(t, r.source("d"), map[string]string{"zz": "held"})
			r.stage("d", "--exclude", "zz", "--exclude", flat.FileName(59))
			r.nas.SetFault(testnas.Fault{Hang: true, Prefix: "data/d/v1/zz", Ops: []testnas.Op{testnas.Read}})
			r.stage("d", "--no-wait")
			harness.Eventually(t, "all but one file", func() bool { return r.status("d").LocalBytes == flat.Bytes() })
			unsynced := int64(0)
			if how == "stop" {
				r.Stop()
			} else {
				r.Kill()
				unsynced = flat.Size
			}
			r.nas.ClearFault()
			r.nas.Reset()
			r.Start()
			wantSame(t, "state", r.stage("d").State, api.Ready)
			if read := r.nas.Counts().BytesRead; read > unsynced+100 {
				t.Errorf("after a %s, %d of %d bytes were fetched again", how, read, flat.Bytes())
			}
			r.compare("d")
		}
	})
}

func TestStageCountsInMetrics(t *testing.T) {
	t.Parallel()
	r := newStageRig(t, unsealedConfig)
	layFiles(t, r.source("d"), map[string]string{"a": noise(1, 3000), "b": noise(2, 5000)})
	metric := func(name string, labels ...string) float64 {
		t.Helper()
		return r.Metric("stagefs_"+name, append(labels, "dataset=d", "version=v1")...)
	}
	wantFileContent(t, r.mounted("d", "a"), noise(1, 3000))
	wantSame(t, "missed opens", metric("opens_total", "result=miss"), 1)
	wantSame(t, "missed bytes", metric("read_bytes_total", "result=miss"), 3000)
	wantSame(t, "bytes on demand", metric("source_bytes_total", "reason=demand"), 3000)
	r.stage("d")
	waited := metric("miss_wait_seconds_total")
	wantFileContent(t, r.mounted("d", "b"), noise(2, 5000))
	wantSame(t, "hit opens", metric("opens_total", "result=hit"), 1)
	wantSame(t, "hit bytes", metric("read_bytes_total", "result=hit"), 5000)
	wantSame(t, "prefetched bytes", metric("source_bytes_total", "reason=prefetch"), 5000)
	wantSame(t, "opens of the source", metric("source_ops_total", "op=open"), float64(r.nas.Opens("data")))
	wantSame(t, "time waited", metric("miss_wait_seconds_total"), waited)
	wantSame(t, "local bytes", metric("version_local_bytes"), 8000)
	wantSame(t, "ready", metric("version_state", "state=ready"), 1)
	if waited <= 0 || metric("metadata_ops_total", "result=miss") == 0 || metric("metadata_ops_total", "result=hit") == 0 {
		t.Errorf("waited %v s; metadata: %v", waited, r.Metrics().Select("stagefs_metadata_ops_total"))
	}
}
