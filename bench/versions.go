package main

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
	"stagefs/internal/text"
)

func versions(r *rig) {
	r.scoped(func() { delta(r) })
	r.scoped(func() { tooBig(r) })
}

// delta stages a hard-linked copy in which every hundredth file is new.
func delta(r *rig) {
	data := r.medium()
	data.Files = sized(r, 2000, 100)
	changed := data
	changed.Seed++
	backing := r.kept(key("delta", data), func(dir string) {
		v1, v2 := filepath.Join(dir, "data/v1"), filepath.Join(dir, "data/v2")
		check(data.Write(v1))
		r.execute(command("cp", "-al", v1, v2))
		content := make([]byte, data.Size)
		for i := 0; i < data.Files; i += 100 {
			changed.Fill(content, i, 0)
			check(os.Remove(filepath.Join(v2, data.Path(i))))
			check(os.WriteFile(filepath.Join(v2, data.Path(i)), content, 0o644))
		}
	})
	nas := r.nas(testnas.Options{Backing: backing})
	n := r.daemon("delta", harness.Options{}, nas)
	n.stage(ref)
	nas.Reset()
	path := n.stage("data@v2")
	share := 100 * float64(nas.Counts().BytesRead) / float64(data.Bytes())
	check(changed.CheckFile(path, 0))
	check(data.CheckFile(path, 1))
	r.report("bytes read for a version with 1% of "+describe(data)+" changed", single("%", share), atMost(2))
	r.report("`stage` when it is ready", r.restage(n), below(50))
}

// tooBig drops the kernel's caches between the epochs, so that every hit is the disk's.
func tooBig(r *rig) {
	data := r.medium()
	nas := r.syntheticNAS(data)
	n := r.daemon("partial", harness.Options{Config: fmt.Sprint("capacity = ", data.Bytes()*10/12)}, nas)
	path := n.stage(ref, "--partial")
	r.read(load{Root: path, Data: data, Verify: true})
	r.dropCaches()
	nas.Reset()
	r.read(load{Root: path, Data: data, Verify: true, Seed: 1})
	hits := 100 - 100*float64(nas.Counts().BytesRead)/float64(data.Bytes())
	r.report("byte hit ratio in the second epoch, at 120% of capacity", single("%", hits), atLeast(70))
}

// publication keeps the packs on a second NAS, since a made-up tree has no room for them. Requests to both count.
func publication(r *rig) {
	data := testtree.Flat{Files: sized(r, 100_000, 500), Size: r.tiny().Size}
	tree, packDir := r.syntheticNAS(data), r.scratch()
	r.scoped(func() {
		n := r.daemon("publisher", harness.Options{}, tree)
		n.stage(ref)
		r.execute(n.Command("publish", ref, "--data", "--to", packDir))
	})
	packs := r.nas(testnas.Options{Backing: packDir})
	published := harness.Options{Args: []string{"--published", packs.Dir}}
	coldNAS := func() {
		for _, nas := range []*testnas.NAS{tree, packs} {
			nas.Remount()
			nas.Reset()
		}
	}
	metadata := func() float64 { return float64(tree.Counts().Metadata() + packs.Counts().Metadata()) }
	reads := func() float64 { return float64(tree.Counts().Ops[testnas.Read] + packs.Counts().Ops[testnas.Read]) }
	megabytes := func() float64 { return float64(tree.Counts().BytesRead+packs.Counts().BytesRead) / 1e6 }

	type counted struct{ rate, metadata, reads, megabytes *series }
	from := func(origin string, opts harness.Options) counted {
		c := counted{
			&series{name: origin, unit: "files/s"}, &series{name: origin, unit: "requests"},
			&series{name: origin, unit: "requests"}, &series{name: origin, unit: "MB"},
		}
		c.rate.take = func() float64 {
			coldNAS()
			n := r.daemon(origin, opts, tree)
			took := n.timeStage(data)
			c.metadata.add(metadata())
			c.reads.add(reads())
			c.megabytes.add(megabytes())
			got := n.status(ref).Origin
			require(got == origin, "staged from the %s, not the %s:\n%s", got, origin, n.Log())
			return float64(data.Files) / took
		}
		return c
	}
	packed, walked := from("publication", published), from("tree", harness.Options{})
	r.interleave(packed.rate, walked.rate)
	r.compare("stage "+describe(data), packed.rate, walked.rate, atLeast(5))
	r.report("metadata requests", packed.metadata, below(200))
	r.report("metadata requests", walked.metadata, target{})
	r.compare("read requests", packed.reads, walked.reads, target{})
	r.compare("bytes read", packed.megabytes, walked.megabytes, target{})

	const nodes, bandwidth = 8, 200e6
	coldNAS()
	packs.SetBandwidth(bandwidth)
	var fleet []node
	for i := range nodes {
		fleet = append(fleet, r.daemon(fmt.Sprint("node", i), published, tree))
	}
	took := timed(func() {
		var all errgroup.Group
		for _, n := range fleet {
			all.Go(func() error {
				_, err := n.Client.Stage(r.ctx, api.StageRequest{Refs: []text.Raw{ref}}, nil)
				return err
			})
		}
		check(all.Wait())
	})
	for _, n := range fleet {
		require(n.status(ref).State == api.Ready, "a daemon is not ready after stage")
	}
	work := fmt.Sprintf("%d daemons at once, from the publication, at %s MB/s in all: ", nodes, number(bandwidth/1e6))
	r.report(work+"time until all are ready", single("s", took), target{})
	r.report(work+"metadata requests", single("requests", metadata()), target{})
	r.report(work+"read requests", single("requests", reads()), target{})
	r.report(work+"bytes read", single("MB", megabytes()), target{})
}

func archives(r *rig) {
	const archive = versionPath + ".tar"
	for _, data := range []testtree.Flat{r.medium(), r.tiny()} {
		backing := r.kept(key("tar", data), func(dir string) {
			check(os.MkdirAll(filepath.Dir(filepath.Join(dir, archive)), 0o755))
			r.execute(command("tar", "-cf", filepath.Join(dir, archive), "-C", r.localCopy(data), "."))
		})
		// Puts the archive in the server's memory, so that the disk only writes.
		r.execute(command("cksum", filepath.Join(backing, archive)))
		ours := &series{unit: "files/s", take: func() float64 {
			return float64(data.Files) / r.daemon(fmt.Sprint(data.Size), harness.Options{}, r.nas(testnas.Options{Backing: backing})).timeStage(data)
		}}
		tar := &series{name: "tar x and sync", unit: "files/s", take: func() float64 {
			extract := func(from, to string) []string { return []string{"tar", "-b", "2048", "-xf", from, "-C", to} }
			return float64(data.Files) / r.timeCopy(data, r.nas(testnas.Options{Backing: backing}).Path(archive), extract)
		}}
		r.interleave(ours, tar)
		r.compare("stage a .tar of "+describe(data), ours, tar, atLeast(1))
	}
}
