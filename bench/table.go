package main

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// series is one figure, over the runs. After a failure it takes no more part.
type series struct {
	name, unit string
	take       func() float64 // one run; nil if another series' run adds the value
	once       bool           // too slow to repeat
	given      bool           // a setting, not a measurement
	values     []float64
	err        error
}

func (s *series) add(value float64) { s.values = append(s.values, value) }

func single(unit string, value float64) *series { return &series{unit: unit, values: []float64{value}} }

func (s *series) median() float64 {
	sorted := slices.Sorted(slices.Values(s.values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func (s *series) failure() error {
	if s.err == nil && len(s.values) == 0 {
		return fmt.Errorf("no run gave a figure in %s", s.unit)
	}
	return s.err
}

func number(v float64) string {
	if v >= 100 || v == math.Trunc(v) {
		return humanize.Comma(int64(math.Round(v)))
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}

func (s *series) String() string {
	text := strings.TrimSpace(s.name + " " + number(s.median()) + " " + s.unit)
	if s.given {
		return text
	}
	if len(s.values) == 1 {
		return text + " (one run)"
	}
	return fmt.Sprintf("%s (%s to %s)", text, number(slices.Min(s.values)), number(slices.Max(s.values)))
}

// interleave runs each series in turn, each round starting one further on.
func (r *rig) interleave(all ...*series) {
	for round := range r.runs {
		r.seed++
		for i := range all {
			s := all[(i+round)%len(all)]
			if s.err == nil && (round == 0 || !s.once) {
				s.err = r.attempt(func() { r.scoped(func() { s.add(s.take()) }) })
			}
			check(r.ctx.Err())
		}
	}
}

// target is a bound on a figure or a ratio. The zero value only reports.
type target struct {
	text string
	met  func(float64) bool
}

func atLeast(n float64) target {
	return target{"at least " + number(n), func(v float64) bool { return v >= n }}
}
func atMost(n float64) target {
	return target{"at most " + number(n), func(v float64) bool { return v <= n }}
}
func above(n float64) target {
	return target{"above " + number(n), func(v float64) bool { return v > n }}
}
func below(n float64) target {
	return target{"under " + number(n), func(v float64) bool { return v < n }}
}
func within(percent float64) target {
	return target{"within " + number(percent) + "%", func(v float64) bool { return math.Abs(v-1)*100 <= percent }}
}

// table prints rows as they come, and keeps the score.
type table struct {
	met, missed, failed int
}

const smokeWarning = "**Smoke run with tiny sizes and no cache dropped: this is no measurement.**"

func (r *rig) printHeading() {
	if r.smoke {
		fmt.Print(smokeWarning, "\n\n")
	}
	fmt.Printf("%s, ext4. The NAS is simulated on the same cores, at 1 ms a request unless stated.\n", machine())
	fmt.Printf("Medians of %d interleaved runs, with their range. Readers have %d threads.\n\n", r.runs, threads)
	fmt.Println("| group | work | stagefs | against | ratio | target | result |\n|---|---|---|---|---|---|---|")
}

func (r *rig) printEnding(took time.Duration) {
	if r.smoke {
		fmt.Print("\n", smokeWarning, "\n")
		return
	}
	fmt.Printf("\n%d targets met, %d missed, %d rows not measured, in %v.\n", r.met, r.missed, r.failed, took.Round(time.Second))
}

func (r *rig) printRow(cells ...string) {
	fmt.Printf("| %s | %s |\n", r.group, strings.Join(cells, " | "))
}

func (r *rig) printFailure(work string, err error) {
	r.failed++
	r.printRow(work, "", "", "", "", "**not measured**")
	fmt.Fprintf(os.Stderr, "bench: %s: %s: %v\n", r.group, work, err)
}

func (r *rig) verdict(t target, value float64) string {
	switch {
	case t.met == nil:
		return ""
	case r.smoke:
		return "not judged"
	case t.met(value):
		r.met++
		return "met"
	}
	r.missed++
	return "**missed**"
}

// report prints a figure whose target is in its own unit.
func (r *rig) report(work string, ours *series, t target) {
	if err := ours.failure(); err != nil {
		r.printFailure(work, err)
		return
	}
	if t.met != nil {
		t.text += " " + ours.unit
	}
	r.printRow(work, ours.String(), "", "", t.text, r.verdict(t, ours.median()))
}

// compare prints two figures, with a target for the ratio of their medians.
func (r *rig) compare(work string, ours, other *series, t target) {
	for _, s := range []*series{ours, other} {
		if err := s.failure(); err != nil {
			r.printFailure(work+", against "+other.name, err)
			return
		}
	}
	ratio := ours.median() / other.median()
	r.printRow(work, ours.String(), other.String(), number(ratio)+"x", t.text, r.verdict(t, ratio))
}
