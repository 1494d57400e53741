package stager

import (
	"context"
	"path"
	"path/filepath"

	"stagefs/cache"
)

// followLinks has the filter pick what its links lead to within the version, as when a
// split is a directory of links. It reports whether it picks anything, and more than before.
func (r *run) followLinks(ctx context.Context) (matches, grew bool, err error) {
	err = r.Gen.Walk(func(at string, _ uint64, e *cache.Entry) error {
		n := &e.Node
		if n.IsDir() || !r.Filter.picks(at) {
			return ctx.Err()
		}
		matches = true
		if target := path.Join(path.Dir(at), n.Target); n.Target != "" {
			if !n.Leaves && filepath.IsLocal(target) && target != "." && !covers(r.Filter.exclude, target) {
				grew = r.Filter.add(target) || grew
			}
		} else if e.Cookie != n.Serial { // data is copied under a file's first name
			w, err := r.Where(n.Serial)
			if err != nil {
				return err
			}
			grew = r.Filter.add(w.Rel) || grew
		}
		return nil
	})
	return matches, grew, err
}
