package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/urfave/cli/v2"

	"stagefs/internal/text"
)

// page is output for a person. It is written in one piece, so that a failed write is noticed.
type page struct{ bytes.Buffer }

func (p *page) line(format string, args ...any) { fmt.Fprintf(&p.Buffer, format+"\n", args...) }

// table aligns rows whose cells are already printable.
func (p *page) table(rows [][]string) {
	var aligned strings.Builder
	w := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(w, strings.Join(row, "\t")) // a Builder cannot fail
	}
	_ = w.Flush()
	for line := range strings.Lines(aligned.String()) {
		p.line("%s", strings.TrimRight(line, " \n"))
	}
}

func (p *page) print() error {
	if _, err := p.WriteTo(os.Stdout); err != nil {
		return fmt.Errorf("cannot print the result: %w", err)
	}
	return nil
}

// report prints a result: as JSON with --json, and otherwise as plain writes it.
func report[T any](c *cli.Context, result T, plain func(*page)) error {
	var p page
	if !c.Bool("json") {
		plain(&p)
		return p.print()
	}
	encoder := json.NewEncoder(&p)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(result); err != nil {
		return err
	}
	return p.print()
}

// listed makes a missing list an empty one, so that JSON has [] and never null.
func listed[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}

func warn(warnings []text.Raw) {
	for _, w := range warnings {
		say("warning: %s", harmless(w))
	}
}

// harmless keeps a whole message on one line and free of escape sequences, without quoting it.
func harmless[S ~string](message S) string {
	var out strings.Builder
	for _, c := range strings.ToValidUTF8(string(message), "\ufffd") {
		if unicode.IsPrint(c) {
			out.WriteRune(c)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(c), "'"))
		}
	}
	return out.String()
}

// title names a version for a person.
func title(dataset, version text.Raw) string {
	if version == "" {
		return text.Printable(dataset)
	}
	return text.Printable(dataset + "@" + version)
}
