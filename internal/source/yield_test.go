package source

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"stagefs/internal/config"
)

func TestPrefetchLeavesABusyNodeToItsReaders(t *testing.T) {
	for name, c := range map[string]struct {
		cpus                      int
		staging, serving, readers float64 // the CPUs that each wants
		unread, stalled           bool
		priority                  Priority
		least, most               float64 // of the time in which requests are admitted
	}{
		"idle CPUs":            {cpus: 4, staging: 1, readers: 2, priority: Job, least: 1, most: 1},
		"no ready version":     {cpus: 4, staging: 1, readers: 4, unread: true, priority: Job, least: 1, most: 1},
		"a miss":               {cpus: 4, staging: 1, readers: 4, priority: Demand, least: 1, most: 1},
		"a reader waits":       {cpus: 4, staging: 1, readers: 4, stalled: true, priority: Job, least: 1, most: 1},
		"within its share":     {cpus: 64, staging: 3, readers: 64, priority: Job, least: 1, most: 1},
		"above its share":      {cpus: 4, staging: 1, readers: 4, priority: Job, least: 0.15, most: 0.3},
		"serving takes it all": {cpus: 4, staging: 1, serving: 1, readers: 4, priority: Background, least: 0.08, most: 0.15},
		"busy with itself":     {cpus: 2, staging: 2, priority: Job, least: 0.7, most: 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				set, start, worked := NewSet(), time.Now(), time.Duration(0)
				set.yielder.measure = func() cpuTimes {
					all, work := float64(time.Since(start)), float64(worked)
					spare := float64(c.cpus) - c.serving - c.readers
					return cpuTimes{
						at: time.Now(), cpus: c.cpus, own: time.Duration(work*c.staging + all*c.serving),
						idle: time.Duration(work*max(spare-c.staging, 0) + (all-work)*max(spare, 0)),
					}
				}
				set.SetReaders(!c.unread)
				src := newSource(set, Root, config.Source{Path: "/nas"})
				if end := src.Stall(); !c.stalled {
					end()
				}
				for time.Since(start) < 10*time.Second {
					if err := src.Do(t.Context(), Request{Who: Self(), Priority: c.priority}, func() error {
						time.Sleep(time.Millisecond)
						return nil
					}); err != nil {
						t.Fatal(err)
					}
					worked += time.Millisecond
				}
				if duty := float64(worked) / float64(time.Since(start)); duty < c.least || duty > c.most {
					t.Fatalf("requests ran %.2f of the time, want %v to %v", duty, c.least, c.most)
				}
			})
		})
	}
}

func TestTheKernelsCPUTimesAreUnderstood(t *testing.T) {
	if now := measureCPU(); now.cpus < runtime.NumCPU() || now.own <= 0 || now.idle <= 0 {
		t.Fatalf("%+v on %d CPUs", now, runtime.NumCPU())
	}
}
