package catalog

import (
	"context"
	"testing"

	"stagefs/internal/lifecycle"
	"stagefs/internal/source"
)

// A sweep that resumed the request before the eviction would fail that.
func TestEvictionLeavesNoEntryOfTheRequestThatItCallsOff(t *testing.T) {
	g := &generation{c: &Catalog{table: lifecycle.NewTable()}, id: 1}
	g.c.table.Add(lifecycle.Generation{ID: g.id, State: lifecycle.Candidate})
	g.c.table.BeginWork(g.id)
	ctx, callOff := context.WithCancelCause(t.Context())
	defer callOff(nil)
	staging := &task{order: order{who: source.Self(), request: "stage"}, g: g, filling: &filling{callOff: callOff}}
	g.tasks = []*task{staging}
	g.rec.addRequest(staging.entry())

	g.stopStaging(ctx, staging.who)
	if !is[*calledOffError](context.Cause(ctx)) || g.rec.ordered() {
		t.Errorf("the request ended with %v, and left the entries %v", context.Cause(ctx), g.rec.Requests)
	}
}
