package model

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync"

	"stagefs/internal/source"
)

// asUser runs file operations with the actor's identity.
func (a *actor) asUser(do func() error) error {
	if a.uid == 0 {
		return do()
	}
	return source.Identity{UID: a.uid, GID: a.uid}.Do(do)
}

// pathTo returns a path in the mount that shows a version, leased or not. It may have been evicted long ago.
func (a *actor) pathTo(v *version) string {
	if !v.unversioned() {
		return filepath.Join(a.h.node.Mount, v.name, v.label)
	}
	return pick(a.dice, append([]string{filepath.Join(a.h.node.Mount, v.name, "current")}, a.paths[v]...))
}

var buffers = sync.Pool{New: func() any { return new([maxFileSize + 1]byte) }}

var errGarbled = errors.New("the bytes are no state of any file")

func readContent(path string) (content, error) {
	f, err := os.Open(path)
	if err != nil {
		return content{}, err
	}
	defer f.Close()
	buffer := buffers.Get().(*[maxFileSize + 1]byte)
	defer buffers.Put(buffer)
	n, err := io.ReadFull(f, buffer[:])
	if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, io.EOF) {
		return content{}, err
	}
	c, whole := parseContent(buffer[:n])
	if !whole {
		return c, fmt.Errorf("%w: there are %d, which start as %s of size %d", errGarbled, n, c, c.size)
	}
	return c, nil
}

// read reads a file of v under top, and checks what holds for any read.
func (a *actor) read(v *version, top, name string) (c content, err error) {
	epoch := a.h.node.epoch.Load()
	err = a.asUser(func() error {
		c, err = readContent(filepath.Join(top, name))
		return err
	})
	if err != nil {
		a.logf("read %s/%s: %v", top, name, err)
	}
	right := !errors.Is(err, errGarbled) && (err != nil || v.had(name, c, theStart, now()))
	a.h.check(rightBytes, right, "%s/%s gives %s (%v)", top, name, c, err)
	a.checkWorks(v, epoch, err)
	return c, err
}

// checkWorks allows an error only once the source has changed. An eviction or a refresh is no excuse.
func (a *actor) checkWorks(v *version, epoch int64, err error) {
	if !v.changed.Load() && !a.h.node.mayHaveLostRequests(epoch) {
		a.h.check(pathWorks, err == nil, "%s: %v", a.name, err)
	}
}

func (n *node) mayHaveLostRequests(epoch int64) bool { return !n.resends && n.restartedSince(epoch) }

func (a *actor) readDir(dir string) (names []string, err error) {
	err = a.asUser(func() error {
		entries, err := os.ReadDir(dir)
		for _, entry := range entries {
			names = append(names, entry.Name())
		}
		return err
	})
	if err != nil {
		a.logf("list %s: %v", dir, err)
	}
	return names, err
}

// list returns the files in one of v's directories, as paths below top, and checks what holds for any listing:
// it has every name that the source always had, and none that it never had.
func (a *actor) list(v *version, top, dir string) (files []string, err error) {
	epoch := a.h.node.epoch.Load()
	names, err := a.readDir(filepath.Join(top, dir))
	a.checkWorks(v, epoch, err)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		files = append(files, path.Join(dir, name))
	}
	states := v.between(theStart, now())
	always := states[0].in(dir)
	var ever []string
	for _, state := range states {
		always = slices.DeleteFunc(always, func(name string) bool { return state[name] == content{} })
		ever = append(ever, state.in(dir)...)
	}
	if dir == "." {
		always = append(always, treeDirs[1:]...)
	}
	missing := without(always, files)
	files = without(files, treeDirs)
	invented := without(files, ever)
	a.h.check(listingComplete, len(missing)+len(invented) == 0, "%s/%s lacks %v and invents %v", top, dir, missing, invented)
	return files, nil
}

func without(names, others []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(others, name) })
}

// readTree returns all that can be read under top.
func (a *actor) readTree(v *version, top string) tree {
	files := tree{}
	for _, dir := range treeDirs {
		names, _ := a.list(v, top, dir) // what fails is missing from the result
		for _, name := range names {
			if c, err := a.read(v, top, name); err == nil {
				files[name] = c
			}
		}
	}
	a.logf("%s shows %v", top, files)
	return files
}

// look is `ls` of the mount and the dataset, and `find -ls` of the version.
func (a *actor) look(v *version) {
	top := a.pathTo(v)
	a.logf("look at %s", top)
	var datasets []string
	for _, other := range a.h.withOversize() {
		datasets = append(datasets, other.name)
	}
	a.checkOffers(a.h.node.Mount, datasets)
	a.checkOffers(filepath.Dir(top), v.versions)
	for _, dir := range treeDirs {
		names, _ := a.list(v, top, dir) // list has judged the error
		for _, name := range names {
			a.stat(v, top, name)
		}
	}
}

func (a *actor) checkOffers(dir string, offered []string) {
	if names, err := a.readDir(dir); err == nil {
		missing := without(offered, names)
		a.h.check(listingComplete, len(missing) == 0, "%s lacks %v", dir, missing)
	}
}

func (a *actor) stat(v *version, top, name string) {
	epoch := a.h.node.epoch.Load()
	var info fs.FileInfo
	err := a.asUser(func() (err error) {
		info, err = os.Lstat(filepath.Join(top, name))
		return err
	})
	a.checkWorks(v, epoch, err)
	if err == nil {
		known := slices.ContainsFunc(v.between(theStart, now()), func(t tree) bool { return int64(t[name].size) == info.Size() })
		a.h.check(rightBytes, known, "%s/%s never had the size %d", top, name, info.Size())
	}
}
