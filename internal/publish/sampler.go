package publish

import (
	"path"
	"slices"
	"strings"

	"stagefs/internal/manifest"
	"stagefs/internal/text"
)

// sampler chooses the probes: directories from the top down, since their times
// show files being added, removed or replaced, and then the newest files in
// those directories. A probe's parent is a probe, so each costs one lookup.
type sampler struct {
	dirs, files []candidate
	foreign     []string // links' targets, whose paths at the source are others
}

type candidate struct {
	path string
	rank int64 // the least is best
	attr manifest.Attr
}

func keepBest(list []candidate, c candidate) []candidate {
	at, _ := slices.BinarySearchFunc(list, c.rank, func(have candidate, rank int64) int {
		if have.rank <= rank {
			return -1
		}
		return 1
	})
	if at == maxProbes {
		return list
	}
	list = slices.Insert(list, at, c)
	return list[:min(len(list), maxProbes)]
}

func (s *sampler) offer(at string, e *manifest.Entry) {
	if e.Via != "" && e.IsDir() {
		s.foreign = append(s.foreign, at+"/")
	}
	switch {
	case e.Via != "" || slices.ContainsFunc(s.foreign, func(dir string) bool { return strings.HasPrefix(at, dir) }):
	case e.IsDir():
		s.dirs = keepBest(s.dirs, candidate{at, int64(strings.Count(at, "/")), e.Attr})
	case e.IsFile():
		s.files = keepBest(s.files, candidate{at, -e.Ctime.Sec, e.Attr})
	}
}

func (s *sampler) chosen() (probes []Probe) {
	probed := map[string]bool{".": true}
	for _, c := range append(s.dirs[:min(len(s.dirs), maxProbes-min(len(s.files), maxProbes/8))], s.files...) {
		if len(probes) < maxProbes && probed[path.Dir(c.path)] {
			probed[c.path] = true
			probes = append(probes, Probe{text.Raw(c.path), c.attr.Append(nil)})
		}
	}
	return probes
}
