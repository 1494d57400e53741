package plan

import (
	"testing"

	"stagefs/internal/api"
)

func TestRequiredThroughput(t *testing.T) {
	p := Make(Inputs{Job: Job{GPUs: 16, Nodes: 2, Epochs: 1, SamplesPerSecond: 200, BytesPerSample: 1e6, Amplification: 1.25, Headroom: 1.25}})
	if p.RequiredBytesPerSecond != 5e9 || p.NodeRequiredBytesPerSecond != 2.5e9 || p.RequiredOpensPerSecond != 4000 {
		t.Errorf("got %+v", p)
	}
	if p.Fits != nil || p.Timing != nil || p.Load != nil || p.Publish != nil {
		t.Errorf("concluded something from nothing: %+v", p)
	}
}

// example has 100 GB of 100 kB files, which 4 nodes could train on in 100 s an epoch.
func example() Inputs {
	return Inputs{
		Job:       Job{GPUs: 10, Nodes: 4, Epochs: 10, SamplesPerSecond: 1000, BytesPerSample: 1e5, Amplification: 1, Headroom: 1},
		Data:      &Data{Files: 1e6, Bytes: 1e11},
		NAS:       &api.Sample{BytesPerSecond: 1e8},
		Disk:      &api.Sample{BytesPerSecond: 1e9, WriteBytesPerSecond: 1e9},
		RoomBytes: new(int64(1e12)),
	}
}

func TestTiming(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*Inputs)
		want   Timing
	}{
		"each epoch saves 150 s":  {func(*Inputs) {}, Timing{1000, 100, 250, 100, 7}},
		"the nodes share the NAS": {func(in *Inputs) { in.NASBytesPerSecond = 2e8 }, Timing{2000, 100, 500, 100, 5}},
		"the NAS keeps up":        {func(in *Inputs) { in.NAS.BytesPerSecond = 2e9 }, Timing{100, 100, 100, 100, 0}},
		"bytes are limited":       {func(in *Inputs) { in.Limits.BytesPerSecond = 5e7 }, Timing{2000, 100, 250, 100, 14}},
		"requests are limited":    {func(in *Inputs) { in.Limits.RequestsPerSecond = 500 }, Timing{10000, 100, 250, 100, 67}},
		"it is local already":     {func(in *Inputs) { in.Data.LocalBytes = 1e11 }, Timing{0, 100, 250, 100, 1}},
		"half of it fits":         {func(in *Inputs) { *in.RoomBytes = 5e10 }, Timing{500, 100, 250, 137.5, 5}},
	} {
		in := example()
		c.change(&in)
		if got := *Make(in).Timing; got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestLoadAndFit(t *testing.T) {
	in := example()
	if p := Make(in); !*p.Fits || *p.Load != (Load{1e12, 1e7, 4e11, 4e6}) {
		t.Errorf("fits %v with load %+v", *p.Fits, *p.Load)
	}
	*in.RoomBytes = 5e10
	if p := Make(in); *p.Fits || *p.Load != (Load{1e12, 1e7, 7e11, 7e6}) {
		t.Errorf("with half the room, fits %v with load %+v", *p.Fits, *p.Load)
	}
}

func TestShardsNeedFewOpens(t *testing.T) {
	in := example()
	in.Data.Files = 100
	if got := Make(in).RequiredOpensPerSecond; got != 1 {
		t.Errorf("got %v", got)
	}
}

func TestPublishOnlyAgainstAStormOfOpens(t *testing.T) {
	if !Make(example()).Publish.Advised {
		t.Error("not advised for 4 nodes and a million small files")
	}
	for name, change := range map[string]func(*Inputs){
		"one node":    func(in *Inputs) { in.Job.Nodes = 1 },
		"few files":   func(in *Inputs) { *in.Data = Data{Files: 1000, Bytes: 1e6} },
		"large files": func(in *Inputs) { in.Data.Bytes = 1e14 },
		"an archive":  func(in *Inputs) { in.Data.Origin = "archive" },
		"published":   func(in *Inputs) { in.Data.Origin = "publication" },
	} {
		in := example()
		change(&in)
		if Make(in).Publish.Advised {
			t.Errorf("advised for %s", name)
		}
	}
}
