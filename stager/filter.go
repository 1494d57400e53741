package stager

import (
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"stagefs/internal/fault"
	"stagefs/internal/text"
)

// Filter picks the files to stage. A pattern that matches a directory covers
// all below it, and one without a slash matches a name at any depth.
// The zero value picks all.
type Filter struct {
	given            [2][]text.Raw
	include, exclude []string
	linked           map[string]bool // what picked links lead to, and as false the directories above it
}

// NewFilter checks the patterns.
func NewFilter(include, exclude []text.Raw) (f Filter, err error) {
	clean := func(patterns []text.Raw) (list []string) {
		for _, raw := range patterns {
			pattern := strings.TrimRight(string(raw), "/")
			if !strings.Contains(pattern, "/") {
				pattern = "**/" + pattern
			}
			pattern = strings.TrimPrefix(path.Clean(pattern), "/")
			if strings.Trim(string(raw), "/") == "" || !doublestar.ValidatePattern(pattern) {
				err = fault.Usage.Errorf("%q is not a valid pattern; write it like train/** or *.jpg", string(raw))
			}
			list = append(list, pattern)
		}
		return list
	}
	f.given, f.include, f.exclude = [2][]text.Raw{include, exclude}, clean(include), clean(exclude)
	return f, err
}

// Patterns returns what NewFilter was given.
func (f Filter) Patterns() (include, exclude []text.Raw) { return f.given[0], f.given[1] }

// All reports whether the filter picks every file.
func (f Filter) All() bool { return len(f.include)+len(f.exclude) == 0 }

// Equal reports whether two filters have the same patterns.
func (f Filter) Equal(g Filter) bool {
	return slices.Equal(f.include, g.include) && slices.Equal(f.exclude, g.exclude)
}

func covers(patterns []string, rel string) bool {
	for ; rel != "." && rel != ""; rel = path.Dir(rel) {
		if slices.ContainsFunc(patterns, func(p string) bool { return doublestar.MatchUnvalidated(p, rel) }) {
			return true
		}
	}
	return false
}

func (f Filter) picks(rel string) bool {
	return f.All() || f.linked[rel] || (len(f.include) == 0 || covers(f.include, rel) || f.belowLinked(rel)) && !covers(f.exclude, rel)
}

func (f Filter) belowLinked(rel string) bool {
	for ; len(f.linked) > 0 && rel != "." && rel != ""; rel = path.Dir(rel) {
		if f.linked[rel] {
			return true
		}
	}
	return false
}

// maxLinked bounds the memory for the targets of a split's links. The rest is read through.
const maxLinked = 1 << 21

// add picks a link's target too, and reports whether that is news.
func (f *Filter) add(rel string) bool {
	if f.picks(rel) || len(f.linked) >= maxLinked {
		return false
	} else if f.linked == nil {
		f.linked = map[string]bool{}
	}
	for dir := path.Dir(rel); dir != "." && !f.linked[dir]; dir = path.Dir(dir) {
		f.linked[dir] = false
	}
	f.linked[rel] = true
	return true
}

// enters reports whether a directory can hold a file that is picked.
func (f Filter) enters(rel string) bool {
	if _, linked := f.linked[rel]; f.All() || linked {
		return true
	} else if covers(f.exclude, rel) {
		return false
	}
	return len(f.include) == 0 || f.belowLinked(rel) || slices.ContainsFunc(f.include, func(p string) bool {
		fixed, _ := doublestar.SplitPattern(p)
		return fixed == "." || strings.HasPrefix(rel+"/", fixed+"/") || strings.HasPrefix(fixed+"/", rel+"/")
	})
}
