package stager

import (
	"context"
	"path"
	"path/filepath"
	"strings"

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
		if n.Target != "" {
			if target := r.throughLinks(path.Join(path.Dir(at), n.Target)); !n.Leaves && filepath.IsLocal(target) && target != "." && !covers(r.Filter.exclude, target) {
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

// throughLinks replaces the links among a path's directories by their targets, as far as the index knows them.
func (r *run) throughLinks(rel string) string {
	const maxHops = 40
	dir, done := uint64(cache.Root), ""
	for hops := 0; hops < maxHops; {
		name, rest, more := strings.Cut(rel, "/")
		n, err := r.Gen.Lookup(dir, name)
		if !more || err != nil || n.Leaves || !n.IsDir() && n.Target == "" {
			break
		} else if n.IsDir() {
			dir, done, rel = n.Serial, path.Join(done, name), rest
		} else {
			dir, done, rel, hops = cache.Root, "", path.Join(done, n.Target, rest), hops+1
		}
	}
	return path.Join(done, rel)
}
