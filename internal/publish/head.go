// Package publish writes a version's manifest, and perhaps its packed data, to
// the NAS, and opens what was written there for other nodes.
//
// A node believes a publication about as much as it would believe the source:
// it must be writable only by someone who can write the source. Whether it is
// still current is judged by default from a bounded sample, so a change to a file
// that was not sampled goes unnoticed until a refresh. The stager has the full check.
package publish

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"time"

	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// Format is the version of the publications that this release writes, and the newest that it reads.
const Format = 1

const (
	headName     = "publication.json"
	manifestName = "manifest"
	maxHeadSize  = 4 << 20
	// maxProbes bounds the requests with which a node checks that a publication is current.
	maxProbes = 64
)

// Head describes a publication.
type Head struct {
	Format      int      `json:"format"`
	Source      text.Raw `json:"source"`
	Digest      string   `json:"digest"`
	Fingerprint string   `json:"fingerprint"`
	Packs       int      `json:"packs"`
	// Access says how the manifest records permissions: "modes", "acls" or "server".
	Access string  `json:"access"`
	Probes []Probe `json:"probes"`
}

// Probe is a path whose state shows whether the source has changed. The first is the root.
type Probe struct {
	Path text.Raw `json:"path"`
	Attr []byte   `json:"attr"`
}

func access(src *source.Source) string {
	switch {
	case !src.Shared():
		return "modes"
	case src.Settings().ServerACL:
		return "server"
	}
	return "acls"
}

// Dir returns where a version is published under a published directory.
func Dir(published string, n source.Name, versioned bool) string {
	if !versioned {
		n.Version = "current"
	}
	return filepath.Join(published, n.Dataset, n.Version)
}

func packName(number uint32) string { return fmt.Sprintf("pack-%06d", number) }

// Publication is one that was found. Its methods block on the NAS, so they are called inside source.Call.
type Publication struct {
	Head
	Dir string
	// Stamp tells it from any other that is published in its place.
	Stamp string
	tree  *source.Tree
	root  manifest.Attr
}

// Date returns when the publication with this stamp was written: the modification
// time of its head, which is written last. It is zero for a malformed stamp.
func Date(stamp string) time.Time {
	var ino uint64
	var sec int64
	if _, err := fmt.Sscanf(stamp, "%d@%d.", &ino, &sec); err != nil {
		return time.Time{}
	}
	return time.Unix(sec, 0).UTC()
}

// ErrNone means that there is no publication, or none that this user may read.
var ErrNone = errors.New("no publication")

// Find opens the publication in dir for the version with this root, and checks
// who could have written it. Current checks the rest.
func Find(dir string, tree *source.Tree, root manifest.Attr) (*Publication, error) {
	p := &Publication{Dir: dir, tree: tree, root: root}
	f, err := p.open(headName)
	if class := fault.Of(err); class == fault.NotFound || class == fault.Permission {
		return nil, ErrNone
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	p.Stamp = fmt.Sprintf("%d@%d.%09d", f.Attr.Ino, f.Attr.Mtime.Sec, f.Attr.Mtime.Nsec)
	folder, err := tree.Restat(dir)
	if err == nil {
		err = p.trust(dir, &folder)
	}
	data := make([]byte, min(f.Attr.Size, maxHeadSize))
	if err == nil {
		err = f.ReadAt(data, 0)
	}
	if err != nil {
		return nil, err
	}
	switch err := json.Unmarshal(data, &p.Head); {
	case p.Format > Format:
		return nil, fmt.Errorf("it was %w (format %d, and this release reads up to %d)", manifest.ErrNewer, p.Format, Format)
	case err != nil || p.Format < 1 || len(p.Probes) == 0 || len(p.Probes) > maxProbes:
		return nil, fmt.Errorf("its %s is %w", headName, manifest.ErrDamaged)
	case tree.Source.Shared() && p.Access != access(tree.Source):
		return nil, fmt.Errorf("it records permissions as %q, and this node needs %q", p.Access, access(tree.Source))
	}
	return p, nil
}

func (p *Publication) open(name string) (*source.File, error) {
	path := filepath.Join(p.Dir, name)
	p.tree.Ops[source.OpOpen].Add(1)
	f, err := p.tree.Source.OpenFile(path)
	if err != nil {
		return nil, err
	}
	if err := p.trust(path, &f.Attr); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// trust returns nil if all who can write a file of the publication can write the source's root too.
func (p *Publication) trust(path string, a *manifest.Attr) error {
	const groupWrite, otherWrite = 0o020, 0o002
	root := &p.root
	everyone := root.Mode&otherWrite != 0 && root.Mode&groupWrite != 0 && root.ACL == "" && root.Class == 0
	group := root.Mode&groupWrite != 0 && root.ACL == "" && root.Class == 0
	owner := everyone || a.UID == 0 || a.UID == root.UID
	if !owner && group {
		id, err := source.UserIdentity(context.Background(), strconv.FormatUint(uint64(a.UID), 10))
		owner = err == nil && id.In(root.GID)
	}
	switch {
	case !owner:
		return fmt.Errorf("%s belongs to user %d, who cannot write the source", text.Printable(path), a.UID)
	case !everyone && (a.Mode&otherWrite != 0 || a.Mode&groupWrite != 0 && (!group || a.GID != root.GID || a.ACL != "")):
		return fmt.Errorf("%s is writable by users who cannot write the source", text.Printable(path))
	}
	return nil
}

// Current returns nil if the source still has a probe in the published state.
func (p *Publication) Current(probe Probe) error {
	d := manifest.NewDecoder(probe.Attr)
	want, path := d.Attr(), filepath.Join(p.tree.Real, string(probe.Path))
	if _, inside := source.Below(p.tree.Real, path); d.Err() != nil || !inside {
		return fmt.Errorf("its %s is %w", headName, manifest.ErrDamaged)
	}
	now, err := p.tree.Stat(path)
	if class := fault.Of(err); class == fault.NotFound || err == nil && !now.Same(&want) {
		return fmt.Errorf("it is stale: %s has changed since", text.Printable(path))
	}
	return err
}

// Manifest opens the manifest.
func (p *Publication) Manifest() (*source.File, error) { return p.open(manifestName) }

// Pack opens a pack.
func (p *Publication) Pack(number uint32) (*source.File, error) { return p.open(packName(number)) }
