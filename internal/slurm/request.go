// Package slurm is the work of the prolog, the task prolog and the epilog.
//
// A job asks for data with words like stagefs:imagenet@v3 in its comment. That
// is the user's own text, handled by root: it only ever becomes a reference in a
// request made as that user. The task prolog gets no comment, so the prolog
// leaves it the outcome in a file.
//
// The hooks return errors and respect their context, but a blocked system call
// can still hold them. Exiting 0 in time is the caller's job.
package slurm

import (
	"slices"
	"strings"
	"unicode"
)

const (
	prefix = "stagefs:"
	// maxRequests bounds the connections that one job opens.
	maxRequests = 16
)

// Requests returns the references that the fields ask for, in order and once each.
// Words are set apart by spaces, commas and semicolons, and may be in quotes or brackets.
func Requests(fields ...string) []string {
	separates := func(c rune) bool { return unicode.IsSpace(c) || c == ',' || c == ';' || c == 0 }
	var refs []string
	for _, field := range fields {
		for word := range strings.FieldsFuncSeq(field, separates) {
			bare := strings.TrimLeft(word, `"'([`)
			if len(bare) < len(prefix) || !strings.EqualFold(bare[:len(prefix)], prefix) {
				continue
			}
			if ref := strings.Trim(bare[len(prefix):], `"')]`); !slices.Contains(refs, ref) {
				refs = append(refs, ref)
			}
		}
	}
	return refs
}
