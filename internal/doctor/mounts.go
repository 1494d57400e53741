package doctor

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"

	"stagefs/internal/config"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

// mountOf returns the mount that shows a resolved path. Of two at one place, the later covers the earlier.
func mountOf(mounts []*mountinfo.Info, path string) mountinfo.Info {
	var found mountinfo.Info
	for _, m := range mounts {
		if config.Within(path, m.Mountpoint) && len(m.Mountpoint) >= len(found.Mountpoint) {
			found = *m
		}
	}
	return found
}

func hasOption(options, name string) bool { return slices.Contains(strings.Split(options, ","), name) }

// isIndirectMap reports whether dir is the top of a map that mounts each name when it is used.
func isIndirectMap(mounts []*mountinfo.Info, dir string) bool {
	m := mountOf(mounts, dir)
	return m.Mountpoint == dir && m.FSType == "autofs" && hasOption(m.VFSOptions, "indirect")
}

// idleTimeout returns the time after which an automount expires, or 0.
func idleTimeout(m *mountinfo.Info) time.Duration {
	if m.FSType != "autofs" {
		return 0
	}
	for option := range strings.SplitSeq(m.VFSOptions, ",") {
		if value, ok := strings.CutPrefix(option, "timeout="); ok {
			seconds, _ := strconv.ParseUint(value, 10, 32)
			return time.Duration(seconds) * time.Second
		}
	}
	return 0
}

// expiryFindings names an automount, above the source or inside it, that expires.
func expiryFindings(mounts []*mountinfo.Info, dir string) []Finding {
	for _, m := range mounts {
		related := config.Within(dir, m.Mountpoint) || config.Within(m.Mountpoint, dir)
		if timeout := idleTimeout(m); related && timeout > 0 {
			return []Finding{{"automount", Warn,
				"the automount " + text.Printable(m.Mountpoint) + " expires after " + units.Duration(timeout) +
					", and reading staged data does not keep it; a user's next admission then depends on mounting it again",
				"to keep it mounted, give the map --timeout=0 in auto.master, or remove x-systemd.idle-timeout or TimeoutIdleSec"}}
		}
	}
	return nil
}
