package catalog

import (
	"context"
	"io"

	"stagefs/internal/api"
	"stagefs/internal/pathlist"
)

// This file keeps the lists of --files-from for as long as a request, a run or a lease names them.

const (
	// A user's lists may take a share of the capacity, but no less than leastListRoom.
	listShare     = 32
	leastListRoom = 16 << 20
)

// AddList stores a list of paths for the caller's stage requests.
func (c *Catalog) AddList(ctx context.Context, caller Caller, want pathlist.Summary, content io.Reader) (api.StoredList, error) {
	room := max(c.store.Usage().Capacity/listShare, leastListRoom)
	id, err := c.lists.Add(ctx, caller.UID, want, content, room)
	return api.StoredList{ID: string(id)}, err
}

// holdList narrows the request's filter to its list, if it names one. The list stays until releaseList is called.
func (q *request) holdList(caller Caller) error {
	q.releaseList = func() {}
	if q.List == "" {
		return nil
	}
	list, release, err := q.c.lists.Hold(caller.UID, pathlist.ID(q.List))
	if err != nil {
		return err
	}
	q.filter, q.releaseList = q.filter.From(list), release
	return nil
}

func (c *Catalog) neededLists() map[pathlist.ID]bool {
	needed, all := map[pathlist.ID]bool{}, c.generations()
	c.mu.Lock()
	defer c.mu.Unlock()
	for l := range c.leases.All {
		for _, h := range l.Holds {
			for _, scope := range h.Scopes {
				needed[scope.List] = true
			}
		}
	}
	for _, g := range all {
		if g.rec.Wanted {
			needed[g.rec.List] = true
		}
		for _, e := range g.rec.Requests {
			needed[e.Scope.List] = true
		}
		if g.run != nil {
			needed[g.run.filter.List().ID()] = true
		}
		for _, t := range g.tasks {
			needed[t.filter.List().ID()] = true
		}
	}
	return needed
}
