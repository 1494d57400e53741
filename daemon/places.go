package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/fusefs"
	"stagefs/internal/config"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

// checkPlaces resolves the links in the daemon's own paths, and refuses those that cannot work.
func checkPlaces(cfg *config.Config, single *config.Source) (err error) {
	for _, path := range []*string{&cfg.Mount, &cfg.CacheDir} {
		if *path, err = fusefs.RealPath(*path); err != nil {
			return fault.Usage.Errorf("%w", err)
		}
	}
	if config.Within(cfg.Mount, cfg.CacheDir) || config.Within(cfg.CacheDir, cfg.Mount) {
		return fault.Usage.Errorf("the mount %s and the cache %s overlap; give each a directory of its own", text.Printable(cfg.Mount), text.Printable(cfg.CacheDir))
	}
	if cfg.RequireMount != "" {
		if needed, err := fusefs.RealPath(cfg.RequireMount); err != nil || !fusefs.IsMountPoint(needed) || !config.Within(cfg.CacheDir, needed) {
			return fault.Usage.Errorf("nothing that holds the cache is mounted at %s (require_mount); mount the cache disk first", text.Printable(cfg.RequireMount))
		}
	}
	sources := slices.Concat(cfg.Sources, cfg.Roots)
	var dirs []string
	for _, s := range sources {
		dirs = append(dirs, config.TemplateDir(s.Path))
	}
	if single != nil {
		dirs = []string{single.Path}
	}
	for _, dir := range append(dirs, resolveBriefly(dirs, cfg.Mount)...) {
		for what, path := range map[string]string{"mountpoint": cfg.Mount, "cache directory": cfg.CacheDir} {
			if config.Within(path, dir) {
				return fault.Usage.Errorf("the %s %s lies inside the source %s; choose a directory outside it", what, text.Printable(path), text.Printable(dir))
			} else if config.Within(dir, path) {
				return fault.Usage.Errorf("the source %s lies inside the %s %s; choose another directory for that", text.Printable(dir), what, text.Printable(path))
			}
		}
	}
	return nil
}

// resolveBriefly resolves the links in those sources that answer at once. The
// daemon must start without its NAS, and checks each version's path again later.
func resolveBriefly(dirs []string, mount string) (resolved []string) {
	sources := source.NewSet()
	sources.Avoid = []string{mount} // which, in a takeover, nobody serves yet
	answers := make(chan string, len(dirs))
	for _, dir := range dirs {
		go func() {
			resolved, _ := sources.Resolve(dir)
			answers <- resolved
		}()
	}
	limit := time.After(200 * time.Millisecond)
	for range dirs {
		select {
		case dir := <-answers:
			if dir != "" {
				resolved = append(resolved, dir)
			}
		case <-limit:
			return resolved
		}
	}
	return resolved
}

// inherit takes over the state that the keeper holds, and returns the main mount's
// descriptor. If there is none that this process can serve, it returns -1 with a new state.
func (d *daemon) inherit() (device int, err error) {
	k, cfg := d.opt.Keeper, d.cfg()
	device, hasDevice := k.Take(fusefs.MainName)
	stale := ""
	if fd, ok := k.Take(fusefs.StateName); ok {
		if d.state, err = fusefs.InheritState(fd); err == nil {
			mount, cacheDir := d.state.Paths()
			stale = mount
			if hasDevice && mount == cfg.Mount && cacheDir == cfg.CacheDir {
				return device, nil
			}
			err = fmt.Errorf("it is at %s, from the cache %s", text.Printable(mount), text.Printable(cacheDir))
			d.state.Close()
		}
	}
	if hasDevice {
		d.log.Warn("cannot take over the last mount; its readers get errors", "reason", err)
		_ = unix.Close(device)
		err = errors.Join(k.Remove(fusefs.MainName), fusefs.ClearDead(cmp.Or(stale, cfg.Mount), true))
		if err != nil {
			return -1, err
		}
	}
	d.state, err = fusefs.NewState(cfg.Mount, cfg.CacheDir)
	return -1, err
}

// stackDepth is how many file systems lie under a passthrough file. More than 1 forbids an overlay on the mount.
func (d *daemon) stackDepth() int {
	if disk, err := d.store.DiskStat(); err == nil && disk.Type == unix.OVERLAYFS_SUPER_MAGIC {
		return 2
	}
	return 1
}

// ClearMount removes a stagefs mount that nobody serves any more.
func ClearMount(mountpoint string) error {
	path, err := fusefs.RealPath(mountpoint)
	if err != nil {
		return err
	}
	return fusefs.ClearDead(path, true)
}

// RunHelper must be called first in main. It returns at once, unless the process is one of the daemon's own helpers.
func RunHelper() { fusefs.RunHelper() }

// Features says what this user can have on this kernel. Each field is nil, or why not.
type Features struct{ FUSE, Uring, Passthrough, Resend error }

// Probe tries each feature.
func Probe() (f Features) {
	f.FUSE, f.Passthrough, f.Resend = fusefs.Probe()
	f.Uring = stager.ProbeUring()
	return f
}
