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
	path, err := absolute(path)
	if err != nil {
		return true
	}
	for isAbsent(path) {
		path = filepath.Dir(path)
	}
	var disk unix.Statfs_t
	if path, err = filepath.EvalSymlinks(path); err != nil || unix.Statfs(path, &disk) != nil {
		return true
	}
	// A container may have the mount under any name.
	mayBeMount := disk.Type == unix.FUSE_SUPER_MAGIC || disk.Type == unix.EROFS_SUPER_MAGIC_V1
	return mayBeMount || slices.ContainsFunc(covered, func(dir string) bool { return config.Within(path, dir) })
}

func isAbsent(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}
