package catalog

import (
	"context"
	"fmt"
	"slices"

	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// preparation is a stage request that has no tasks yet. Comparing a large version with its source first can take minutes.
type preparation struct {
	uid        uint32
	takesLease bool
	names      []source.Name
	callOff    context.CancelCauseFunc
}

// prepare returns a context that Cancel can end, until the request's endPreparation.
func (q *request) prepare(ctx context.Context, targets []target) (context.Context, context.CancelCauseFunc) {
	p := &preparation{uid: q.wish.who.UID, takesLease: q.leasing != nil}
	ctx, p.callOff = context.WithCancelCause(ctx)
	for _, t := range targets {
		p.names = append(p.names, t.Name)
	}
	q.c.mu.Lock()
	defer q.c.mu.Unlock()
	q.c.preparations[q] = p
	return ctx, p.callOff
}

func (q *request) endPreparation() {
	q.c.mu.Lock()
	defer q.c.mu.Unlock()
	delete(q.c.preparations, q)
}

// cancelPreparations stops the requests for a group that who may stop. The error is about any other.
func (c *Catalog) cancelPreparations(group victimGroup, who source.Identity, asker uint32) (cancelled bool, err error) {
	inGroup := func(name source.Name) bool {
		return name == group.name || group.wholeDataset && name.Dataset == group.name.Dataset
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.preparations {
		switch {
		case !slices.ContainsFunc(p.names, inGroup):
		case p.uid == who.UID || isOperator(who) && !p.takesLease:
			p.callOff(c.cancelledBy(asker, group.name))
			cancelled = true
		case isOperator(who):
			err = fault.NoSpace.Errorf("it is being staged for a lease; add --user %d", p.uid)
		default:
			err = fault.NoSpace.Errorf("%s", forAnotherUser)
		}
	}
	return cancelled, err
}

// cancelledBy is what a command that waited is told.
func (c *Catalog) cancelledBy(asker uint32, name source.Name) error {
	return &calledOffError{fmt.Sprintf("staging of %s was cancelled by user %s; its path still works, and `stagefs stage` goes on from there",
		refOf(name), text.Printable(c.userNames.Label(asker)))}
}
