package fault

import (
	"errors"
	"fmt"
	"io"
	"testing"
)

func TestExitCodesAndNamesAreFixed(t *testing.T) {
	classes := []Class{Other, Usage, NotFound, NoSpace, Timeout, Permission, Unreachable, Unavailable, Differs}
	names := []string{"other", "usage", "not_found", "no_space", "timeout", "permission", "unreachable", "unavailable", "differs"}
	for i, c := range classes {
		if int(c) != i+1 || c.String() != names[i] {
			t.Errorf("class %d is %q, want %d and %q", c, c, i+1, names[i])
		}
	}
	if Class(0).String() != "other" || Class(99).String() != "other" {
		t.Error("an unknown class must be named other")
	}
}

func TestOf(t *testing.T) {
	inner := NotFound.Errorf("reading: %w", io.EOF)
	for _, c := range []struct {
		err  error
		want Class
	}{
		{nil, 0},
		{io.EOF, Other},
		{inner, NotFound},
		{fmt.Errorf("staging: %w", inner), NotFound},
		{errors.Join(io.EOF, inner), NotFound},
		{Unavailable.Errorf("outer: %w", inner), Unavailable},
	} {
		if got := Of(c.err); got != c.want {
			t.Errorf("Of(%v) = %v, want %v", c.err, got, c.want)
		}
	}
	if !errors.Is(inner, io.EOF) || inner.Error() != "reading: EOF" {
		t.Errorf("a class must hide neither the cause nor the message: %v", inner)
	}
}
