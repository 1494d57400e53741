package main

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/mountns"
	"stagefs/internal/scratch"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

// placement is where run's command finds its data, as --in-place and --writable have it.
type placement struct {
	inPlace, writable bool
	timeout           time.Duration // for each answer of the NAS; 0 is no limit

	covered []string // the paths that checkSources has found for --in-place
	plan    mountns.Plan
	scratch *mountns.Scratch
}

// arrange plans the mounts for staged versions, and returns the command's path for each.
// The caller calls discard, also after an error.
func (p *placement) arrange(ctx context.Context, versions []api.Status) (paths []text.Raw, err error) {
	arrange := p.arrangeAside
	if p.inPlace {
		arrange = p.arrangeInPlace
	}
	paths, err = arrange(ctx, versions)
	if err != nil || !p.writable {
		return paths, err
	}
	return paths, p.protectLinkTargets(ctx, versions)
}

// protectLinkTargets keeps a write that follows a link out of an overlay from the NAS, and says where it cannot.
func (p *placement) protectLinkTargets(ctx context.Context, versions []api.Status) error {
	var sources []string
	for _, v := range versions {
		sources = append(sources, string(v.Source))
	}
	plan := p.plan
	outside, err := askNAS(ctx, p.timeout, "--writable", "what links in the data lead to", func() (mountns.Outside, error) {
		return plan.FollowLinks(ctx, sources)
	})
	if err != nil {
		return err
	}
	p.plan.ReadOnly = outside.ReadOnly
	if len(outside.ReadOnly) > 0 {
		say("warning: --writable: links lead out of the data, so the command cannot write to %s; "+
			"for writes there to be discarded, name that directory too, with --in-place", firstPaths(outside.ReadOnly))
	}
	if len(outside.Writable) > 0 {
		say("warning: --writable: a write through a link to %s reaches the NAS; such a target cannot be made read-only "+
			"if it does not exist, or holds the data, the scratch or the working directory: remove the link, or point it at what is needed", firstPaths(outside.Writable))
	}
	return nil
}

func firstPaths(paths []text.Raw) string {
	const most = 3
	var words []string
	for _, path := range paths[:min(most, len(paths))] {
		words = append(words, text.Printable(path))
	}
	if len(paths) > most {
		return strings.Join(words, ", ") + " and " + units.Count(int64(len(paths)-most)) + " more"
	}
	return strings.Join(words, ", ")
}

// arrangeAside leaves the NAS paths as they are.
func (p *placement) arrangeAside(ctx context.Context, versions []api.Status) (paths []text.Raw, err error) {
	if err := p.makeScratch(nil); err != nil {
		return nil, err
	}
	for _, v := range versions {
		path := v.Path
		if p.writable {
			if path, err = p.arrangeInScratch(ctx, v); err != nil {
				return nil, err
			}
		}
		paths = append(paths, path)
	}
	return paths, nil
}

func (p *placement) arrangeInPlace(ctx context.Context, versions []api.Status) (paths []text.Raw, err error) {
	var covering []api.Status
	for _, v := range versions {
		if !v.Relinked {
			covering, paths = append(covering, v), append(paths, v.Source)
			continue
		}
		if err := p.leaveUncovered(v); err != nil {
			return nil, err
		}
		paths = append(paths, v.Path)
	}
	targets, err := p.targets(ctx, covering)
	if err != nil {
		return nil, err
	}
	if err := p.makeScratch(targets); err != nil {
		return nil, err
	}
	for i, v := range covering {
		if repeated := slices.Contains(targets[:i], targets[i]); repeated {
			continue
		}
		m := mountns.Mount{Staged: v.Path, Target: text.Raw(targets[i])}
		if p.writable {
			if m.Layer, err = p.newLayer(ctx, string(v.Path), ""); err != nil {
				return nil, err
			}
		}
		p.plan.Add(m)
	}
	return paths, nil
}

// leaveUncovered is for a leased copy whose link has moved. If stable led to v2 and now leads to v1, covering that would show v2's bytes as v1.
func (p *placement) leaveUncovered(v api.Status) error {
	moved := text.Printable(v.Source) + " leads to another directory by now, and a lease keeps the earlier copy"
	if p.writable {
		return fault.Differs.Errorf("--in-place --writable: %s: name the version itself, or leave out --in-place", moved)
	}
	say("warning: --in-place: %s, so only $STAGEFS_PATH shows that, and the path on the NAS is read from there", moved)
	return nil
}

// arrangeInScratch mounts an overlay beside its layer. On the staged path itself it would be
// detached whenever the daemon had the kernel forget that name. The overlay has the whole version,
// so that a link such as val/1.jpg -> ../all/1.jpg still leads to its file.
func (p *placement) arrangeInScratch(ctx context.Context, v api.Status) (text.Raw, error) {
	top, inside, err := splitAtVersion(v)
	if err != nil {
		return "", err
	}
	layer, err := p.newLayer(ctx, top, inside)
	if err != nil {
		return "", err
	}
	p.plan.Add(mountns.Mount{Staged: text.Raw(top), Target: text.Raw(layer.Mountpoint()), Layer: layer})
	return text.Raw(filepath.Join(layer.Mountpoint(), inside)), nil
}

// splitAtVersion divides a staged path into its version's directory, and the rest.
func splitAtVersion(v api.Status) (top, inside string, err error) {
	path := string(v.Path)
	name := "/" + string(v.Dataset) + "/" + string(v.Version) + "/"
	if at := strings.LastIndex(path+"/", name); at >= 0 {
		top = filepath.Join(path[:at], name)
		return top, strings.TrimPrefix(path[len(top):], "/"), nil
	}
	info, err := os.Stat(path)
	if err != nil {
		return "", "", err
	}
	if info.IsDir() {
		return path, "", nil
	}
	return filepath.Dir(path), filepath.Base(path), nil // a single file on a private mount
}

// makeScratch makes the directory for the layers, if there are to be any.
func (p *placement) makeScratch(covered []string) (err error) {
	if !p.writable {
		return nil
	}
	if p.scratch, err = mountns.NewScratch(scratch.Candidates(), covered); err != nil {
		return err
	}
	if p.scratch.InMemory {
		say("warning: what the command writes under --writable takes memory, in %s; set TMPDIR to a local disk", text.Printable(p.scratch.Dir))
	}
	p.plan.Scratch = text.Raw(p.scratch.Dir)
	return nil
}

func (p *placement) newLayer(ctx context.Context, staged, inside string) (*mountns.Layer, error) {
	layer, err := p.scratch.NewLayer()
	if err != nil {
		return nil, err
	}
	return layer, layer.Mirror(ctx, staged, inside)
}

// discard removes what the command wrote. It says so, since that may have been meant to last.
func (p *placement) discard(quiet bool) {
	if p.scratch == nil {
		return
	}
	for _, m := range p.plan.Mounts {
		if files := m.Layer.Written(); files > 0 && !quiet {
			say("discarding %s that the command wrote under %s", units.Plural(files, "file"), text.Printable(m.Target))
		}
	}
	if err := p.scratch.Remove(); err != nil {
		say("warning: %s", harmless(err.Error()))
	}
}
