package source

import "regexp"

var fingerprintSuffix = regexp.MustCompile(`@fp-([0-9a-f]{20})$`)

// CutFingerprint takes the fingerprint off the end of a reference, if it has one.
func CutFingerprint(ref string) (rest, fingerprint string) {
	m := fingerprintSuffix.FindStringSubmatch(ref)
	if m == nil {
		return ref, ""
	}
	return ref[:len(ref)-len(m[0])], m[1]
}
