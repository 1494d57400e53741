package main

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"path/filepath"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testnas"
)

//go:embed imagefolder.py
var imageFolder string

// python is Debian's own, which has python3-torchvision.
func python(args ...string) harness.Command {
	return command(append([]string{"/usr/bin/python3", "-c", imageFolder}, args...)...)
}

func torch(r *rig) {
	images := sized(r, 10_000, 100)
	backing := r.kept(fmt.Sprint("fashion-", images), func(dir string) {
		r.execute(python("make", filepath.Join(dir, versionPath), fmt.Sprint(images)))
	})
	nas := r.nas(testnas.Options{Backing: backing})
	staged := r.daemon("default", harness.Options{}, nas).stage(ref)

	type loaded struct {
		Images   int
		Seconds  float64
		Checksum int64
	}
	var first loaded
	from := func(name, root string) *series {
		return &series{name: name, unit: "images/s", take: func() float64 {
			var got loaded
			check(json.Unmarshal([]byte(r.execute(python("load", root))), &got))
			if first.Images == 0 {
				first = got
			}
			require(got.Images == images && got.Checksum == first.Checksum, "%s gave %+v, after %+v", root, got, first)
			return float64(images) / got.Seconds
		}}
	}
	ours, ext4, remote := from("", staged), from("ext4", filepath.Join(backing, versionPath)), from("NAS", nas.Path(versionPath))
	remote.once = true
	r.interleave(ours, ext4, remote)
	work := "ImageFolder scan and epoch after a copy or `stage`, " + number(float64(images)) + " Fashion-MNIST PNGs, 4 workers"
	r.compare(work, ours, ext4, target{})
	r.compare(work, ours, remote, target{})
}
