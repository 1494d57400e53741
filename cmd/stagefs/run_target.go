package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/mountns"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

const withoutInPlace = "leave the flag out, and have the command read $STAGEFS_PATH"

// target is what --in-place covers on the NAS.
type target struct {
	path  string // without links
	isDir bool
}

// checkSources refuses, before hours of staging, what cannot be shown in place.
func (p *placement) checkSources(ctx context.Context, h holding) error {
	if !p.inPlace {
		return nil
	}
	for _, ref := range h.Refs {
		list, err := askNAS(ctx, p.timeout, "--in-place", ref, func() (api.StatusList, error) {
			return h.client.Status(ctx, api.RefRequest{Ref: ref})
		})
		if fault.Of(err) == fault.Timeout {
			return err
		}
		// Any other error is for staging to report, or to wait out.
		for _, v := range list.Versions {
			t, err := p.findTarget(ctx, v)
			if err != nil {
				return err
			}
			p.covered = append(p.covered, t.path)
		}
	}
	return nil
}

// targets returns the path that each staged version is to cover.
func (p *placement) targets(ctx context.Context, versions []api.Status) (paths []string, err error) {
	for _, v := range versions {
		if err := checkSourceHasRest(v); err != nil {
			return nil, err
		}
		t, err := p.findTarget(ctx, v)
		if err != nil {
			return nil, err
		}
		staged, err := os.Stat(string(v.Path))
		if err != nil {
			return nil, err
		}
		if staged.IsDir() && !t.isDir {
			return nil, isArchive(v)
		}
		if first := slices.Index(paths, t.path); first >= 0 && knownToDiffer(versions[first], v) {
			return nil, fault.Differs.Errorf("--in-place: two references have different copies of %s: name one, or add --refresh", text.Printable(t.path))
		}
		paths = append(paths, t.path)
	}
	return paths, nil
}

// checkSourceHasRest refuses an older daemon's answer for v3/val, whose source is v3. That would show val at v3.
func checkSourceHasRest(v api.Status) error {
	_, inside, err := splitAtVersion(v)
	if err == nil && inside != "" && !strings.HasSuffix(string(v.Source), "/"+inside) {
		return fmt.Errorf("--in-place: the daemon does not say where %s is on the NAS: %w", text.Printable(inside), api.ErrUnknownRoute)
	}
	return err
}

func knownToDiffer(a, b api.Status) bool {
	return a.Digest != "" && b.Digest != "" && a.Digest != b.Digest
}

func (p *placement) findTarget(ctx context.Context, v api.Status) (target, error) {
	t, err := askNAS(ctx, p.timeout, "--in-place", v.Source, func() (target, error) { return resolveTarget(string(v.Source)) })
	if err != nil || t.isDir {
		return t, err
	}
	// A single file keeps its name in the mount, and an archive's tree has the version's.
	if filepath.Base(string(v.Path)) != filepath.Base(string(v.Source)) {
		return t, isArchive(v)
	}
	if p.writable {
		return t, fault.Usage.Errorf("--in-place --writable: what is written beside the single file %s would reach the NAS: "+
			"name its directory and pick the file with --include, or leave out --in-place", text.Printable(v.Source))
	}
	return t, nil
}

func isArchive(v api.Status) error {
	return fault.Usage.Errorf("--in-place: %s is an archive, so its files have no paths on the NAS: %s", text.Printable(v.Source), withoutInPlace)
}

func resolveTarget(source string) (target, error) {
	_, _ = os.Stat(source + "/.") // mounts it, if it is an automount
	path, err := filepath.EvalSymlinks(source)
	if err != nil {
		return target{}, noTarget(source, err)
	}
	info, err := os.Stat(path)
	if err != nil {
		return target{}, noTarget(source, err)
	}
	return target{path, info.IsDir()}, nil
}

func noTarget(source string, cause error) error {
	class := fault.Unavailable
	if errors.Is(cause, fs.ErrPermission) {
		class = fault.Permission
	}
	return class.Errorf("--in-place needs the path %s on the NAS (%w): %s", text.Printable(source), cause, withoutInPlace)
}

// askNAS bounds the wait for a question about name, which a flag needs answered. A call that hangs on the NAS cannot be cancelled, and ends with the process.
func askNAS[T api.StatusList | target | mountns.Outside](ctx context.Context, timeout time.Duration, flag string, name text.Raw, ask func() (T, error)) (T, error) {
	var (
		answer, none T
		expired      <-chan time.Time
	)
	if timeout > 0 {
		expired = time.After(timeout)
	}
	done := make(chan error, 1)
	go func() {
		var err error
		answer, err = ask()
		done <- err
	}()
	select {
	case err := <-done:
		return answer, err
	case <-ctx.Done():
		return none, ctx.Err()
	case <-expired:
		return none, fault.Timeout.Errorf("not ready after %s: %s needs the NAS, which did not answer about %s in time", units.Duration(timeout), flag, text.Printable(name))
	}
}
