package catalog

import (
	"strings"
	"testing"

	"stagefs/internal/fault"
)

func TestDiffOfLongPathsIsBoundedByBytes(t *testing.T) {
	d := &differ{ctx: t.Context(), a: &generation{}, b: &generation{}}
	path := strings.Repeat("x", 4096)
	for range maxDiffBytes / len(path) {
		if err := d.note(&d.Added, path); err != nil {
			t.Fatal(err)
		}
	}
	if err := d.note(&d.Removed, "y"); fault.Of(Classify(err)) != fault.NoSpace {
		t.Errorf("one byte more gave %v", err)
	}
}
