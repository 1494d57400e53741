package main

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"stagefs/internal/config"
	"stagefs/internal/text"
)

// checkProgram refuses a program that cannot run, before anything is staged or evicted for it. It comes after checkSources.
func (p *placement) checkProgram(ctx context.Context, program string) error {
	covered := p.covered
	_, err := askNAS(ctx, p.timeout, "the command", text.Raw(program), func() (target, error) {
		if _, err := exec.LookPath(program); err != nil && !mayComeWithStaging(program, covered) {
			return target{}, err
		}
		return target{path: program}, nil
	})
	if _, isRefusal := errors.AsType[*exec.Error](err); isRefusal {
		return cannotRun(err)
	}
	return err
}

// mayComeWithStaging is false only if a path is known to end outside stagefs's mounts, and outside what --in-place covers.
func mayComeWithStaging(path string, covered []string) bool {
	const maxLinks = 40
	for range maxLinks {
		last, err := lastReachable(path)
		if err != nil {
			return true
		}
		if resolved, err := filepath.EvalSymlinks(last); err == nil {
			return mayBeStaged(resolved, covered)
		}
		// It is a link that leads nowhere so far.
		dir, err := filepath.EvalSymlinks(filepath.Dir(last))
		if err != nil || mayBeStaged(dir, covered) {
			return true
		}
		if path, err = os.Readlink(last); err != nil {
			return true
		}
		if !filepath.IsAbs(path) {
			path = dir + "/" + path
		}
	}
	return true
}

// lastReachable returns as much of a path as exists, and is open to the user.
func lastReachable(path string) (string, error) {
	path, err := absolute(path)
	if err != nil {
		return "", err
	}
	for ; ; path = filepath.Dir(path) {
		_, err := os.Lstat(path)
		isOutOfReach := errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, unix.ENOTDIR)
		if !isOutOfReach || path == "/" {
			return path, err
		}
	}
}

// mayBeStaged is for a path without links.
func mayBeStaged(path string, covered []string) bool {
	var disk unix.Statfs_t
	if unix.Statfs(path, &disk) != nil {
		return true
	}
	// A container may have the mount under any name.
	mayBeMount := disk.Type == unix.FUSE_SUPER_MAGIC || disk.Type == unix.EROFS_SUPER_MAGIC_V1
	return mayBeMount || slices.ContainsFunc(covered, func(dir string) bool { return config.Within(path, dir) })
}
