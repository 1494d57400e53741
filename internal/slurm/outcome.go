package slurm

import (
	"fmt"
	"path/filepath"
	"strings"
	"unicode"

	"stagefs/internal/api"
	"stagefs/internal/text"
)

// outcome is what became of one request.
type outcome struct {
	Ref     text.Raw  `json:"ref"`
	Path    text.Raw  `json:"path,omitempty"`
	State   api.State `json:"state,omitempty"`
	Problem text.Raw  `json:"problem,omitempty"`
	// Warning is about the whole job, and so only its first request has one.
	Warning text.Raw `json:"warning,omitempty"`
}

// maxLine keeps a line within Slurm's buffer of 4 KiB. The rest of a longer one would be read as a line of its own.
const maxLine = 4000

// exportable reports whether Slurm would hand the path to the task unchanged.
func exportable(path text.Raw) bool {
	s := string(path)
	return filepath.IsAbs(s) && len(s) < maxLine-64 && !strings.ContainsFunc(s, unicode.IsControl) && s == strings.TrimSpace(s)
}

// exports numbers the paths by their place in the request, so that one failure does not shift the others.
func exports(outcomes []outcome) string {
	var lines []byte
	for i, o := range outcomes {
		if !exportable(o.Path) {
			continue
		}
		if i == 0 {
			lines = fmt.Appendf(lines, "export STAGEFS_PATH=%s\n", o.Path)
		}
		if len(outcomes) > 1 {
			lines = fmt.Appendf(lines, "export STAGEFS_PATH_%d=%s\n", i+1, o.Path)
		}
	}
	return string(lines)
}

func complaints(outcomes []outcome) string {
	var lines strings.Builder
	for _, o := range outcomes {
		if o.Warning != "" {
			lines.WriteString(printLine("warning: " + text.Printable(o.Warning)))
		}
		problem := o.Problem
		if problem == "" && !exportable(o.Path) {
			problem = "its path cannot be passed in a variable: take it from `stagefs stage`"
		}
		if problem == "" {
			continue
		}
		lines.WriteString(printLine(text.Printable(o.Ref) + ": " + text.Printable(problem)))
	}
	return lines.String()
}

func printLine(message string) string {
	line := "print stagefs: " + message
	return strings.ToValidUTF8(line[:min(len(line), maxLine)], "") + "\n"
}
