package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"syscall"

	"stagefs/internal/api"
	"stagefs/internal/scratch"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

const nasFix = "check the NAS and this node's mount of it; versions that are ready keep working meanwhile"

// placeChecks looks at the paths that the daemon uses, or would use by its file.
func (n Node) placeChecks(info *api.Info) []check {
	var checks []check
	add := func(name, path, fix string, run func() Finding) {
		checks = append(checks, check{func() []Finding {
			f := run()
			f.Check, f.Detail = name, text.Printable(path)+": "+f.Detail
			return []Finding{f}
		}, Finding{Check: name, Detail: text.Printable(path) + ": ", Fix: fix}})
	}
	cache := func(dir string) {
		add("cache", dir, "look for the disk's errors in dmesg", func() Finding { return cacheFinding(dir) })
	}
	switch {
	case info != nil:
		add("mount", string(info.Mount), "run `"+killCommand+"`", func() Finding { return mountFinding(string(info.Mount)) })
		cache(string(info.CacheDir))
		for _, s := range info.Sources {
			checks = append(checks, runningSource(s).check(string(info.Mount), n.Patience))
		}
	case n.Config != nil:
		cache(n.Config.CacheDir)
		for _, s := range slices.Concat(n.Config.Sources, n.Config.Roots) {
			checks = append(checks, configuredSource(n.Config, s).check(n.Config.Mount, n.Patience))
		}
	default:
		checks = append(checks, check{scratchFindings, Finding{Check: "cache", Fix: "a scratch or home directory hangs: give `stagefs mount` a --cache-dir"}})
	}
	if n.Config != nil && n.Config.RequireMount != "" {
		dir := n.Config.RequireMount
		add("require_mount", dir, "look for the disk's errors in dmesg", func() Finding { return requiredFinding(dir) })
	}
	return checks
}

func cause(err error) string {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	return err.Error()
}

func mountFinding(dir string) Finding {
	disk, err := scratch.Inspect(dir)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return Finding{Level: Fail, Detail: cause(err), Fix: "let users search the directories above it, and run the daemon as root"}
	case errors.Is(err, syscall.ENOTCONN), errors.Is(err, syscall.ECONNABORTED):
		return Finding{Level: Fail, Detail: "the mount is dead", Fix: "run `" + handOverCommand + "`; the new process clears it"}
	case err != nil || disk.Type != "FUSE":
		return Finding{Level: Fail, Detail: "the daemon's mount is not visible here",
			Fix: "take ProtectSystem, PrivateTmp and their kin out of its unit; in a container, bind the mount with rslave propagation"}
	}
	return Finding{Level: OK, Detail: "mounted"}
}

func cacheFinding(dir string) Finding {
	disk, err := scratch.Inspect(dir)
	for at := dir; (errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission)) && at != filepath.Dir(at); {
		at = filepath.Dir(at) // the cache is private, or yet to be made
		disk, err = scratch.Inspect(at)
	}
	if err != nil {
		return Finding{Level: Fail, Detail: cause(err), Fix: "set cache_dir to a directory on a working local disk"}
	}
	return diskFinding(disk)
}

func diskFinding(disk scratch.FileSystem) Finding {
	const move = "set cache_dir to a directory on a local NVMe"
	room := fmt.Sprintf("%s free of %s", units.Size(disk.FreeBytes), units.Size(disk.Bytes))
	switch {
	case disk.Medium == scratch.Remote:
		return Finding{Level: Fail, Detail: "it is on " + disk.Type + ", not on a local disk", Fix: move}
	case disk.Medium == scratch.Memory:
		return Finding{Level: Warn, Detail: "it is in memory, which jobs need, and is lost at a reboot", Fix: move}
	case disk.Inodes > 0 && disk.FreeInodes < 1000:
		return Finding{Level: Warn, Detail: fmt.Sprintf("only %d inodes are free", disk.FreeInodes), Fix: "remove other files from that disk"}
	case disk.FreeBytes < min(1<<30, disk.Bytes/20):
		return Finding{Level: Warn, Detail: "only " + room, Fix: "remove other files from that disk, or lower capacity"}
	}
	return Finding{Level: OK, Detail: "a local disk, " + room}
}

func scratchFindings() []Finding {
	for _, dir := range scratch.Candidates() {
		if disk, err := scratch.Inspect(dir); err == nil && disk.Medium == scratch.Disk {
			f := diskFinding(disk)
			f.Check, f.Detail = "cache", text.Printable(dir)+": "+f.Detail
			return []Finding{f}
		}
	}
	return []Finding{{"cache", Warn, "found no local disk for `stagefs mount`", "name one with --cache-dir, or set TMPDIR to it"}}
}

func requiredFinding(dir string) Finding {
	var here, above syscall.Stat_t
	err := errors.Join(syscall.Stat(dir, &here), syscall.Stat(dir+"/..", &above))
	if err != nil || here.Dev == above.Dev && here.Ino != above.Ino {
		return Finding{Level: Fail, Detail: "no other disk is mounted there", Fix: "mount the cache disk"}
	}
	return Finding{Level: OK, Detail: "mounted"}
}
