package catalog

import (
	"fmt"
	"slices"

	"stagefs/internal/lease"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// This file keeps on a generation's record what a restart is to resume. Each request has an entry there, from its first
// turn until its verdict, whatever runs come and go. An order that no request is behind, such as a rule's, is the record's last order.

// maxRequestEntries is how many requests a generation remembers.
const maxRequestEntries = lease.MaxSplits

// requestEntry is what one request wants of a generation. Copies of a record are read without a lock, so each change makes a new slice of them.
type requestEntry struct {
	Request     string          `json:"request"`
	StagedBy    source.Identity `json:"staged_by"`
	Why         text.Raw        `json:"why,omitempty"`
	Scope       lease.Scope     `json:"scope"`
	Lease       text.Raw        `json:"lease,omitempty"`
	Fingerprint string          `json:"fingerprint,omitempty"`
}

func (o *order) entry() requestEntry {
	return requestEntry{
		Request: o.request, StagedBy: o.who, Why: text.Raw(o.why), Scope: scopeOf(o.filter, o.partial),
		Lease: text.Raw(o.leaseID), Fingerprint: o.fingerprint,
	}
}

func (c *Catalog) orderOf(e requestEntry) order {
	return order{
		request: e.Request, who: e.StagedBy, why: string(e.Why), job: true, partial: e.Scope.Partial,
		filter: c.filterOf(e.Scope), leaseID: string(e.Lease), fingerprint: e.Fingerprint,
	}
}

// lastOrder returns the one that was last carried out.
func (c *Catalog) lastOrder(rec *record) order {
	return order{who: rec.StagedBy, why: string(rec.Why), job: rec.Wanted && rec.Insists, partial: rec.Partial, filter: c.filterOf(rec.scope())}
}

// ordered reports whether there is anything to resume.
func (rec record) ordered() bool { return rec.Wanted || len(rec.Requests) > 0 }

func (rec *record) hasRequest(id string) bool {
	return slices.ContainsFunc(rec.Requests, func(e requestEntry) bool { return e.Request == id })
}

// adoptJobOrder gives an entry to a job's order that was stored without one, as earlier releases did, so that no other order displaces it.
func (rec *record) adoptJobOrder(generation uint32) {
	if !rec.Wanted || !rec.Insists {
		return
	}
	e := requestEntry{Request: fmt.Sprint("generation-", generation), StagedBy: rec.StagedBy, Why: rec.Why, Scope: rec.scope()}
	e.Scope.Partial = rec.Partial
	rec.Wanted = false
	rec.addRequest(e)
}

// addRequest reports whether the entry is new.
func (rec *record) addRequest(e requestEntry) bool {
	if rec.hasRequest(e.Request) {
		return false
	}
	newest := rec.Requests[max(len(rec.Requests)+1-maxRequestEntries, 0):]
	rec.Requests = append(slices.Clone(newest), e)
	return true
}

// removeRequestLocked reports whether the request had an entry.
func (g *generation) removeRequestLocked(id string) bool {
	if !g.rec.hasRequest(id) {
		return false
	}
	g.rec.Requests = slices.DeleteFunc(slices.Clone(g.rec.Requests), func(e requestEntry) bool { return e.Request == id })
	g.unsaved.Store(true)
	return true
}

// recordLocked notes a task's order, and reports whether that must be durable before the order is confirmed. first says that it starts a run.
func (g *generation) recordLocked(t *task, first bool) bool {
	rec, o := &g.rec, &t.order
	switch {
	case g.frozen() || t.filling.failed:
		return false
	case o.looking && g.fetcher.IsArchive() && rec.Why == "":
		rec.StagedBy, rec.Why, rec.LookedAt = o.who, whyRead, true
		g.readsAtLook = g.tally.reads()
		g.unsaved.Store(true)
		return false
	case o.looking:
		return false
	}
	resumable := o.resumable(g) && !rec.Retired
	served := g.run != nil && g.run.serves(o)
	if first || served && !rec.ordered() {
		rec.setLastOrder(o)
		rec.Wanted = resumable && o.request == ""
		g.unsaved.Store(true)
	}
	if resumable && o.request != "" && rec.addRequest(o.entry()) {
		g.unsaved.Store(true)
	}
	return true
}

func (rec *record) setLastOrder(o *order) {
	files := scopeOf(o.filter, false)
	rec.StagedBy, rec.Why = o.who, text.Raw(o.why)
	rec.LookedAt, rec.Cancelled = false, false
	rec.Include, rec.Exclude = files.Include, files.Exclude
	rec.Under, rec.List, rec.Share = files.Under, files.List, files.Share
	rec.Insists, rec.Partial = o.job, o.partial
}

// endLastOrder is for a run that has ended. Another order may have become the last while it waited for room.
func (g *generation) endLastOrder(o *order) {
	files, frozen := scopeOf(o.filter, false), g.frozen()
	g.edit(func(rec *record) {
		isLast := rec.scope().SameFiles(files)
		rec.Wanted = rec.Wanted && !isLast && !frozen
	})
}
