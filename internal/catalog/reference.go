package catalog

import (
	"path/filepath"
	"strings"

	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

// reference is what a user wrote, taken apart.
type reference struct {
	source.Name
	path        string // instead of a name
	fingerprint string
}

func parseReference(ref string) (r reference, err error) {
	bad := func(why string) (reference, error) {
		return reference{}, fault.Usage.Errorf("%q cannot name a version: %s; write DATASET, DATASET@VERSION or an absolute path", ref, why)
	}
	rest, fingerprint := source.CutFingerprint(ref)
	r.fingerprint = fingerprint
	if len(rest) > manifest.MaxPath || strings.Contains(rest, "\x00") {
		return bad("it is too long, or holds a NUL")
	} else if filepath.IsAbs(rest) {
		r.path = filepath.Clean(rest)
		return r, nil
	}
	var versioned bool
	r.Dataset, r.Version, versioned = strings.Cut(strings.TrimRight(rest, "/"), "@")
	if !manifest.ValidName(r.Dataset) || versioned && !manifest.ValidName(r.Version) {
		return bad("a name cannot be empty, . or .., hold a slash or be longer than 255 bytes")
	}
	return r, nil
}
