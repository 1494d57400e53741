// Package memory tells how much memory this process can count on.
package memory

import (
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
)

// Available returns the bytes that the machine has available, or this process's
// cgroup limit if that is less. It returns 0 if /proc does not tell.
func Available() int64 { return available(procfs.DefaultMountPoint, "/sys/fs/cgroup") }

func available(procDir, cgroupDir string) int64 {
	procs, err := procfs.NewFS(procDir)
	if err != nil {
		return 0
	}
	info, err := procs.Meminfo()
	if err != nil || info.MemAvailableBytes == nil {
		return 0
	}
	bytes := int64(*info.MemAvailableBytes)
	self, err := procs.Self()
	if err != nil {
		return bytes
	}
	groups, _ := self.Cgroups() // a kernel without cgroups sets no limit
	for _, group := range groups {
		switch {
		case len(group.Controllers) == 0: // version 2
			bytes = min(bytes, lowestLimit(cgroupDir, group.Path, "memory.max"))
		case slices.Contains(group.Controllers, "memory"):
			bytes = min(bytes, lowestLimit(path.Join(cgroupDir, "memory"), group.Path, "memory.limit_in_bytes"))
		}
	}
	return bytes
}

// lowestLimit returns the least of the limits of a cgroup and its ancestors.
func lowestLimit(hierarchy, group, file string) int64 {
	lowest := int64(math.MaxInt64)
	for dir := path.Join("/", group); ; dir = path.Dir(dir) {
		value, _ := os.ReadFile(path.Join(hierarchy, dir, file)) // a missing file, like "max", is no limit
		if limit, err := strconv.ParseInt(strings.TrimSpace(string(value)), 10, 64); err == nil {
			lowest = min(lowest, limit)
		}
		if dir == "/" {
			return lowest
		}
	}
}
