package cache

// Links counts links to data files that several generations have, by inode.
type Links map[uint64]linkCount

type linkCount struct{ bytes, all, counted int64 }

// Freed returns the size of the files of which every link has been counted.
func (l Links) Freed() (bytes int64) {
	for _, file := range l {
		if file.counted >= file.all {
			bytes += file.bytes
		}
	}
	return bytes
}

// CountLinks adds the links to shared files that Shed would remove, which Surplus leaves out, and
// reports whether there are any. With a nil Picker those are also the ones that Evict would remove.
func (g *Generation) CountLinks(links Links, wanted Picker) (found bool, err error) {
	rest := g.newRemainder()
	if wanted != nil && g.sharesData() {
		if rest, err = g.divide(wanted, func([]Node) error { return nil }); err != nil {
			return false, err
		}
	}
	eachFile(g.dir(), func(f diskFile) {
		if _, stays := rest.files[f.name]; isData(f.name) && f.links > 1 && !stays {
			links[f.inode] = linkCount{bytes: f.bytes, all: f.links, counted: links[f.inode].counted + 1}
			found = true
		}
	})
	return found, nil
}
