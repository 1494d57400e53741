package doctor

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"

	"stagefs/internal/api"
	"stagefs/internal/config"
	"stagefs/internal/text"
)

// maxListed bounds the listing of a source's top level.
const maxListed = 4096

// sourceSetup is a source or a root, as the daemon or else its file describes it.
type sourceSetup struct {
	template     string
	up           bool
	serverAccess bool
	sampled      bool // it has a published directory, and published_check = "sample"
}

func runningSource(s api.SourceInfo) sourceSetup {
	return sourceSetup{template: string(s.Path), up: s.Up, serverAccess: s.ServerAccess, sampled: s.Published != "" && !s.FullCheck}
}

func configuredSource(cfg *config.Config, s config.Source) sourceSetup {
	published := s.Published != "" || cfg.Published != ""
	return sourceSetup{template: s.Path, up: true, serverAccess: s.ServerACL, sampled: published && !s.FullCheck}
}

// versionDepth is how far the versions lie below the template's directory.
func (s sourceSetup) versionDepth() int {
	return strings.Count(strings.TrimPrefix(s.template, strings.TrimSuffix(config.TemplateDir(s.template), "/")), "/")
}

func (s sourceSetup) check(mount string, patience time.Duration) check {
	dir := config.TemplateDir(s.template)
	prefix := text.Printable(dir) + ": "
	run := func() []Finding {
		// The walk is optional, and must not make a slow NAS look like a hung one.
		findings := s.examine(dir, mount, time.Now().Add(patience/3))
		for i := range findings {
			findings[i].Detail = prefix + findings[i].Detail
		}
		return findings
	}
	return check{run, Finding{Check: "source", Detail: prefix, Fix: nasFix}}
}

func (s sourceSetup) examine(dir, mount string, deadline time.Time) []Finding {
	if mount != "" {
		mount, _ = resolve(mount, "")
	}
	dir, inMount := resolve(dir, mount)
	if inMount {
		return []Finding{{"source", Fail, "it leads into the stagefs mount", "give the source's path on the NAS"}}
	}
	top, err := list(dir, maxListed)
	mounts, _ := mountinfo.GetMounts(nil) // after the listing, which may have mounted the source
	entries := sample(dir, mounts, s.versionDepth()+2, deadline)
	return slices.Concat(
		[]Finding{sourceFinding(err, s.up, isIndirectMap(mounts, dir))},
		expiryFindings(mounts, dir),
		linkFindings(linksInto(mount, dir, top, deadline)),
		s.accessFindings(entries),
		s.publishedFindings(entries))
}

// list returns up to limit entries, and io.EOF for an empty directory.
func list(dir string, limit int) ([]fs.DirEntry, error) {
	f, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return f.ReadDir(limit)
}

// sourceFinding judges the outcome of listing a source.
func sourceFinding(err error, up, indirectMap bool) Finding {
	const absent = "mount the NAS, or correct the path"
	empty := errors.Is(err, io.EOF)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return Finding{"source", Fail, "it does not exist", absent}
	case empty && !indirectMap:
		return Finding{"source", Warn, "it is empty, as the mount point of an unmounted NAS is", absent}
	case err != nil && !empty && !errors.Is(err, fs.ErrPermission) && !errors.Is(err, syscall.ENOTDIR):
		return Finding{"source", Fail, cause(err), nasFix}
	case !up:
		return Finding{"source", Fail, "the daemon finds it down", nasFix}
	case empty:
		return Finding{Check: "source", Level: OK, Detail: "an idle automount map, which shows a name once it is used"}
	case errors.Is(err, fs.ErrPermission):
		return Finding{"source", Warn, "it answers, but you may not list it",
			"none is needed if its users can, as with root_squash: the NAS is read as the user who asks"}
	}
	return Finding{Check: "source", Level: OK, Detail: "it answers"}
}

// resolve follows the links in an absolute path. It stops on reaching the mount, whose daemon may hang.
func resolve(path, mount string) (resolved string, inMount bool) {
	const maxLinks = 40
	resolved = "/"
	rest := strings.Split(path, "/")
	for links := 0; len(rest) > 0 && links <= maxLinks; {
		next := filepath.Join(resolved, rest[0])
		rest = rest[1:]
		if next == mount {
			return next, true
		}
		target, err := os.Readlink(next)
		if err != nil {
			resolved = next
			continue
		}
		links++
		rest = append(strings.Split(target, "/"), rest...)
		if filepath.IsAbs(target) {
			resolved = "/"
		}
	}
	if len(rest) > 0 {
		return path, false // a loop, which opening it reports
	}
	return resolved, false
}

func linksInto(mount, dir string, top []fs.DirEntry, deadline time.Time) (names []string) {
	for _, entry := range top {
		if entry.Type() != fs.ModeSymlink || time.Now().After(deadline) {
			continue
		}
		if _, inMount := resolve(filepath.Join(dir, entry.Name()), mount); inMount {
			names = append(names, entry.Name())
		}
	}
	return names
}

func linkFindings(names []string) (findings []Finding) {
	for _, name := range slices.Sorted(slices.Values(names)) {
		findings = append(findings, Finding{"link", Warn, text.Printable(name) + " leads into the stagefs mount, so it cannot be staged",
			"point the link at the data on the NAS, or move it out of the source"})
	}
	return findings
}

// accessFindings finds an export whose owners and modes say less than its server allows.
func (s sourceSetup) accessFindings(entries []entry) []Finding {
	if s.serverAccess {
		return nil
	}
	const fix = `set access = "server" for this source`
	if i := slices.IndexFunc(entries, func(e entry) bool { return e.opensDespiteMode }); i >= 0 {
		return []Finding{{"access", Warn, "the server opens " + text.Printable(entries[i].path) +
			" for a user whom its mode refuses, as with all_squash; the mount goes by the mode", fix}}
	}
	// One such owner proves nothing: root_squash gives root's own files to nobody.
	allUnmapped := !slices.ContainsFunc(entries, func(e entry) bool { return !e.unmappedOwner })
	somePrivate := slices.ContainsFunc(entries, func(e entry) bool { return e.mode&0o004 == 0 })
	if allUnmapped && somePrivate {
		return []Finding{{"access", Warn, "its files belong to nobody, as with all_squash or unmapped NFSv4 owners, and some modes refuse other users",
			fix + ", or for NFSv4 make Domain in /etc/idmapd.conf match the server's"}}
	}
	return nil
}

// publishedFindings finds versions that can change behind their publications.
func (s sourceSetup) publishedFindings(entries []entry) []Finding {
	canChange := func(e entry) bool { return e.depth >= s.versionDepth() && e.mode&0o222 != 0 && !e.readOnlyMount }
	i := slices.IndexFunc(entries, canChange)
	if !s.sampled || i < 0 {
		return nil
	}
	return []Finding{{"published", Warn,
		text.Printable(entries[i].path) + " can be written, and a publication is compared with its source only by samples, so a node may serve old content and permissions",
		`set published_check = "full" for this source, or publish only snapshots and read-only trees`}}
}
