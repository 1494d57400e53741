package doctor

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/config"
	"stagefs/internal/scratch"
	"stagefs/internal/testkit/apitest"
	"stagefs/internal/text"
)

// expect takes findings as "LEVEL CHECK PART-OF-DETAIL".
func expect(t *testing.T, findings []Finding, wanted ...string) {
	t.Helper()
	for _, f := range findings {
		if strings.Contains(f.Fix, "systemctl restart") {
			t.Errorf("a fix that unmounts on an old systemd: %+v", f)
		}
		if (f.Level == OK) != (f.Fix == "") {
			t.Errorf("a finding needs a fix exactly when it is not ok: %+v", f)
		}
	}
	for _, want := range wanted {
		w := strings.SplitN(want, " ", 3)
		if !slices.ContainsFunc(findings, func(f Finding) bool {
			return string(f.Level) == w[0] && f.Check == w[1] && strings.Contains(f.Detail, w[2])
		}) {
			t.Errorf("no %q in %+v", want, findings)
		}
	}
}

func TestASickDaemon(t *testing.T) {
	dir := t.TempDir()
	empty := filepath.Join(dir, "empty")
	if err := os.Mkdir(empty, 0o700); err != nil {
		t.Fatal(err)
	}
	d := apitest.New(t)
	apitest.Answer(d, api.RouteInfo, api.Info{
		Version: "1", Mount: text.Raw(t.TempDir()), CacheDir: text.Raw(dir), Passthrough: true, Problems: []text.Raw{"the disk is full"},
		Sources: []api.SourceInfo{
			{Path: text.Raw(dir + "/x-{dataset}"), Up: true}, {Path: text.Raw(dir)},
			{Path: text.Raw(empty + "/{dataset}"), Up: true}, {Path: text.Raw(dir + "/gone/{dataset}")},
		},
	})
	refused := errors.New("refused")
	probe := func() Kernel { return Kernel{Uring: refused, Passthrough: refused} }
	expect(t, Examine(t.Context(), Node{Version: "2", Client: api.NewClient(d.Socket), Probe: probe, Patience: time.Minute}),
		"ok fuse available", "warn io_uring thread engine", "ok passthrough available", "warn daemon this program is 2",
		"fail cache the disk is full", "fail mount not visible",
		"ok source it answers", "fail source finds it down", "warn source it is empty", "fail source does not exist")
}

func TestWithoutADaemon(t *testing.T) {
	dir := t.TempDir()
	n := Node{
		Client: api.NewClient(apitest.Socket(t)), Patience: time.Minute, Probe: func() Kernel { return Kernel{FUSE: os.ErrNotExist} },
		Config: &config.Config{CacheDir: dir + "/not/yet", RequireMount: dir, Roots: []config.Source{{Path: dir + "/nas"}}},
	}
	expect(t, Examine(t.Context(), n), "fail fuse nothing can be mounted", "warn daemon none answers",
		"fail require_mount no other disk", "fail source does not exist")
	n.WantDaemon, n.ConfigErr = true, errors.New("line 3")
	expect(t, Examine(t.Context(), n), "fail daemon none answers", "fail config line 3")
}

func TestAHungCheckIsReportedBesideTheOthers(t *testing.T) {
	stuck := make(chan struct{})
	defer close(stuck)
	expect(t, gather([]check{
		{func() []Finding { <-stuck; return nil }, Finding{Check: "source", Detail: "/nas: ", Fix: nasFix}},
		{run: func() []Finding { return []Finding{{Check: "cache", Level: OK, Detail: "fine"}} }},
	}, 200*time.Millisecond), "fail source /nas: no answer", "ok cache fine")
}

func TestDisks(t *testing.T) {
	for want, disk := range map[string]scratch.FileSystem{
		"fail  on NFS":    {Type: "NFS", Medium: scratch.Remote},
		"warn  in memory": {Medium: scratch.Memory},
		"warn  3 inodes":  {Inodes: 1e6, FreeInodes: 3},
		"warn  only 1.0":  {Bytes: 1 << 40, FreeBytes: 1 << 20},
		"ok  local disk":  {Bytes: 1 << 40, FreeBytes: 1 << 39},
	} {
		expect(t, []Finding{diskFinding(disk)}, want)
	}
}
