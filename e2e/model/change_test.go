package model

import (
	"fmt"
	"math/rand/v2"
	"path"
	"path/filepath"
	"slices"
)

// change makes one change to what a version shows at the source. No two run at once.
func (h *history) change(dice *rand.Rand, v *version) {
	o := v.leadsTo.present()
	files := o.states.present()
	name := pick(dice, files.names())
	newName := path.Join(pick(dice, treeDirs), fmt.Sprintf("new%d", now()))
	// No directory is left empty, since an archive would then lack it.
	spare := name != largeFile && len(files.in(path.Dir(name))) > 1
	switch roll := dice.IntN(8); {
	case v.isLink() && roll < 4:
		h.repoint(v)
	case o.archive || roll == 0:
		h.replaceWhole(v)
	case roll == 1:
		c := newContent(900)
		h.applyChange(v, fmt.Sprintf("add %s as %s", newName, c), func() error { return o.put(newName, c) })
	case roll == 2 && spare:
		h.applyChange(v, "remove "+name, func() error { return o.remove(name) })
	case roll == 3 && spare:
		h.applyChange(v, "rename "+name+" to "+newName, func() error { return o.rename(name, newName) })
	case roll < 6:
		h.applyChange(v, "rewrite "+name, func() error { return o.rewrite(name) })
	default:
		c := newContent(min(files[name].size+1, maxFileSize))
		h.applyChange(v, fmt.Sprintf("replace %s by %s", name, c), func() error { return o.put(name, c) })
	}
}

// changeSplit makes a change that even a holder of the split alone would see, and returns a file that it affects.
func (h *history) changeSplit(v *version) string {
	o := v.leadsTo.present()
	name := pick(h.dice, v.present().in(splitDir))
	if o.archive || h.dice.IntN(3) == 0 {
		h.replaceWhole(v)
	} else {
		h.applyChange(v, "rewrite "+name, func() error { return o.rewrite(name) })
	}
	return name
}

func (h *history) replaceWhole(v *version) {
	files := newTree(h.node.largeBytes)
	v.replaced.Store(true)
	h.applyChange(v, "replace all", func() error { return v.leadsTo.present().replaceWhole(files) })
}

// repoint moves a link to its next target.
func (h *history) repoint(v *version) {
	next := v.origins[(slices.Index(v.origins, v.leadsTo.present())+1)%len(v.origins)]
	target, _ := filepath.Rel(h.node.dir, next.path) // both are absolute
	h.applyChange(v, "point to "+target, func() error { return v.pointTo(next) })
}

func (h *history) applyChange(v *version, what string, apply func() error) {
	v.changed.Store(true)
	if err := apply(); err != nil {
		h.t.Errorf("seed %d: cannot %s in %s: %v", h.seed, what, v, err)
	}
	h.logf("source", "%s: %s, giving %v", v, what, v.present())
}

func pick[T any](dice *rand.Rand, choices []T) T { return choices[dice.IntN(len(choices))] }
