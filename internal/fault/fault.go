// Package fault gives an error its class once, where it arises. The edges
// translate the class: the command line into an exit code, the mount into an
// errno, the metrics into a label.
package fault

import (
	"errors"
	"fmt"
)

// Class is the kind of a failure. Its value is the exit code.
type Class int

// The classes, in the order of their exit codes.
const (
	Other       Class = iota + 1 // any other failure
	Usage                        // bad arguments or configuration
	NotFound                     // no such dataset, version or lease
	NoSpace                      // no space, a limit reached, or in use
	Timeout                      // not ready in time
	Permission                   // refused by the source or by the daemon
	Unreachable                  // no daemon
	Unavailable                  // the source does not answer
	Differs                      // the data is not what was expected
)

var names = [...]string{
	Other: "other", Usage: "usage", NotFound: "not_found", NoSpace: "no_space", Timeout: "timeout",
	Permission: "permission", Unreachable: "unreachable", Unavailable: "unavailable", Differs: "differs",
}

// String is the class's name in JSON and in metrics.
func (c Class) String() string {
	if c < Other || c > Differs {
		return names[Other]
	}
	return names[c]
}

type classed struct {
	class Class
	error
}

func (e *classed) Unwrap() error { return e.error }

// Errorf formats an error, as fmt.Errorf does, and gives it a class.
func (c Class) Errorf(format string, args ...any) error {
	return &classed{c, fmt.Errorf(format, args...)}
}

// Of returns the outermost class in err's chain, Other if it has none, and 0 for nil.
func Of(err error) Class {
	if err == nil {
		return 0
	}
	if e, ok := errors.AsType[*classed](err); ok {
		return e.class
	}
	return Other
}
