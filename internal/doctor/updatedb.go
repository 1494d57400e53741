package doctor

import (
	"io/fs"
	"regexp"
	"slices"
	"strings"

	"stagefs/internal/config"
)

var updatedbSetting = regexp.MustCompile(`(?m)^[ \t]*(?:export[ \t]+)?(PRUNE[A-Z]+)[ \t]*=[ \t]*["']([^"']*)["']`)

// updatedbFindings tells whether updatedb would enter the mount. Without a known mount, only PRUNEFS can keep it out.
func updatedbFindings(root fs.FS, mount string) []Finding {
	if _, err := fs.Stat(root, "usr/bin/updatedb"); err != nil {
		return nil // a removed package leaves its settings behind
	}
	content, err := fs.ReadFile(root, "etc/updatedb.conf")
	if err != nil {
		return nil
	}
	settings := map[string][]string{}
	for _, match := range updatedbSetting.FindAllStringSubmatch(string(content), -1) {
		settings[match[1]] = strings.Fields(match[2])
	}
	byType := slices.ContainsFunc(settings["PRUNEFS"], func(name string) bool { return strings.EqualFold(name, mountType) })
	// updatedb compares paths as text, so one with a final slash prunes nothing.
	byPath := mount != "" && slices.ContainsFunc(settings["PRUNEPATHS"], func(dir string) bool { return config.Within(mount, dir) })
	if byType || byPath {
		return []Finding{{Check: "updatedb", Level: OK, Detail: "it skips the mount"}}
	}
	return []Finding{{"updatedb", Warn, "it would crawl the NAS through the mount, and stage archives",
		"as root, add " + mountType + " to PRUNEFS in /etc/updatedb.conf, or run `/usr/lib/stagefs/prune-updatedb add`"}}
}
