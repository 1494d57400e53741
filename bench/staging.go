package main

import (
	"fmt"
	"time"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testtree"
)

// staging measures a new daemon on a new NAS, so that nothing is cached. It also returns the daemon's CPU time.
func (r *rig) staging(data testtree.Flat, engine string, latency time.Duration) (rate, cpu *series) {
	rate, cpu = &series{name: engine, unit: "files/s"}, &series{name: engine, unit: "CPU s"}
	rate.take = func() float64 {
		nas := r.syntheticNAS(data)
		nas.SetLatency(latency)
		n := r.daemon(fmt.Sprint(engine, "-", latency), harness.Options{Args: []string{"--engine", engine}}, nas)
		rate.name = n.info().Engine
		cpu.name = rate.name
		before := n.cpuSeconds()
		took := n.timeStage(data)
		cpu.add(n.cpuSeconds() - before)
		return float64(data.Files) / took
	}
	return rate, cpu
}

func (r *rig) copying(name string, data testtree.Flat, copier func(from, to string) []string) *series {
	return &series{name: name, unit: "files/s", take: func() float64 {
		return float64(data.Files) / r.timeCopy(data, r.syntheticNAS(data).Path(versionPath), copier)
	}}
}

func stageFiles(r *rig, data testtree.Flat) {
	ours, oursCPU := r.staging(data, "auto", time.Millisecond)
	threaded, threadedCPU := r.staging(data, "threads", time.Millisecond)
	distant, _ := r.staging(data, "auto", 10*time.Millisecond)
	// rsync takes one file at a time, so a part shows its rate.
	part := data
	part.Files = data.FilesPerDir()
	serial := r.copying("rsync -a, on "+number(float64(part.Files))+" of the files,", part, rsync)
	rclone, cp := r.copying("rclone copy", data, rcloneCopy), r.copying("64 cp", data, parallelCp)
	r.interleave(ours, threaded, distant, serial, rclone, cp)

	work := "stage and sync " + describe(data)
	r.compare(work, ours, serial, atLeast(10))
	r.compare(work, ours, rclone, atLeast(2))
	r.compare(work, ours, cp, above(1))
	r.compare("the same at 10 ms, against 1 ms", distant, ours, atLeast(0.7))
	require(ours.name != "threads", "io_uring is not available, so the engines cannot be compared")
	r.compare("engines: rate", ours, threaded, atLeast(1))
	r.compare("engines: CPU time", oursCPU, threadedCPU, atMost(1))
}

func stageShards(r *rig) {
	data := r.shards()
	ours := &series{unit: "MB/s", take: func() float64 {
		return float64(data.Bytes()) / 1e6 / r.daemon("default", harness.Options{}, r.syntheticNAS(data)).timeStage(data)
	}}
	nas := &series{name: "fio reading the NAS", unit: "MB/s", take: func() float64 {
		nas := r.syntheticNAS(data)
		args := []string{"--readonly", "--rw=read", "--numjobs=4", fmt.Sprint("--size=", data.Size/4), fmt.Sprint("--offset_increment=", data.Size/4)}
		for i := range data.Files {
			args = append(args, fmt.Sprint("--name=shard", i), "--filename="+nas.Path(versionPath, data.Path(i)))
		}
		return r.fio(args...)
	}}
	disk := &series{name: "fio writing the disk", unit: "MB/s", take: func() float64 {
		r.settle()
		return r.fio("--name=disk", "--directory="+r.scratch(), "--rw=write", "--end_fsync=1", "--numjobs=8", fmt.Sprint("--size=", data.Bytes()/8))
	}}
	r.interleave(ours, nas, disk)
	check(nas.err)
	check(disk.err)
	slower, faster := nas, disk
	if disk.median() < nas.median() {
		slower, faster = disk, nas
	}
	r.compare("stage and sync "+describe(data), ours, slower, atLeast(0.9))
	r.compare("the same, against the faster end", ours, faster, target{})
}

type scaleResult struct {
	stage, read, again, start, first *series
	peak, peakAll                    *series
}

// scaleRun stages and samples a made-up tree, once.
func (r *rig) scaleRun(files int) (result scaleResult) {
	if known, ok := r.scaled[files]; ok {
		return known
	}
	data := testtree.Flat{Files: sized(r, files, files/1000), Size: 512}
	r.scoped(func() {
		n := r.daemon(fmt.Sprint(files), harness.Options{}, r.syntheticNAS(data))
		var path string
		result.peak = single("MiB", n.peakMiB(func() {
			result.stage = single("µs a file", n.timeStage(data)*1e6/float64(data.Files))
			result.again = r.restage(n)
			path = n.stage(ref, "--warm") // which would otherwise go on in the background
			r.dropCaches()
			// A tenth of the files, so that each size finds as much already cached.
			o := r.read(load{Root: path, Data: data, Sample: data.Files / 10, Verify: true})
			result.read = single("µs a file", 1e6/o.filesPerSecond())
		}))
		result.peakAll = single("MiB", n.memoryMiB(peakResident))
		result.first = &series{unit: "ms"}
		result.start = &series{unit: "ms", take: func() float64 {
			check(n.Stop())
			r.dropCaches()
			started := 1e3 * timed(func() { check(n.Start()) })
			result.first.add(started + 1e3*timed(func() { check(data.CheckFile(path, data.Files-1)) }))
			return started
		}}
		r.interleave(result.start)
	})
	for _, s := range []*series{result.stage, result.read, result.start, result.first} {
		s.name = describe(data) + ":"
	}
	if r.scaled == nil {
		r.scaled = map[int]scaleResult{}
	}
	r.scaled[files] = result
	return result
}

func scale(r *rig, files int) {
	tenth, whole := r.scaleRun(files/10), r.scaleRun(files)
	r.report("peak resident memory, mapped files aside", whole.peak, atMost(512))
	r.report("peak resident memory, mapped files included", whole.peakAll, target{})
	r.compare("time to stage", whole.stage, tenth.stage, atMost(1.3))
	r.compare("time to read a random tenth, cold", whole.read, tenth.read, atMost(1.3))
	r.compare("time for the daemon to start, cold", whole.start, tenth.start, target{})
	r.compare("the same until a file has been read", whole.first, tenth.first, target{})
	r.report("`stage` when it is ready", whole.again, below(50))
}

func (r *rig) restage(n node) *series {
	s := &series{unit: "ms", take: func() float64 { return 1e3 * timed(func() { n.stage(ref) }) }}
	r.interleave(s)
	return s
}
