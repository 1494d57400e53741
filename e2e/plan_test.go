package e2e

import (
	"math"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/plan"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testtree"
)

func TestPlanMeasuresAVersion(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	flat := testtree.Flat{Files: 100, Size: 50_000}
	succeed(t, flat.Write(n.source("d")))
	const latency = 5 * time.Millisecond
	n.nas.SetLatency(latency)
	p := harness.JSON[plan.Plan](t, n.Run("plan", "d@v1", "--gpus", "16", "--nodes", "2", "--epochs", "10", "--samples-per-sec", "200", "--duration", patience.String(), "--json").Want(t, 0))
	if p.Data == nil || p.NAS == nil || p.Disk == nil || p.Timing == nil || p.Load == nil || p.Fits == nil || p.Publish == nil {
		t.Fatalf("the plan lacks a part: %+v", p)
	}
	wantSame(t, "bytes a second", math.Round(p.RequiredBytesPerSecond), 16*200*50_000*1.25*1.25)
	wantSame(t, "opens a second", math.Round(p.RequiredOpensPerSecond), 16*200*1.25)
	wantSame(t, "files", p.Data.Files, int64(flat.Files))
	wantSame(t, "fits", *p.Fits, true)
	wantSame(t, "bytes that two nodes stage", p.Load.StagedBytes, float64(2*flat.Bytes()))
	if p.NAS.P99Seconds < latency.Seconds() || p.NAS.OpensPerSecond <= 0 || p.Disk.BytesPerSecond <= 0 || p.Timing.StageSeconds <= 0 {
		t.Errorf("the NAS gave %+v, the disk %+v, and so %+v", p.NAS, p.Disk, p.Timing)
	}
	wantSame(t, "state after a plan", n.status("d").State, api.Absent)
	n.Run("plan", "absent@v1", "--gpus", "1", "--samples-per-sec", "1").Want(t, 3, "absent")
}
