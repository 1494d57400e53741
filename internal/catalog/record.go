package catalog

import (
	"encoding/json"
	"time"

	"stagefs/internal/access"
	"stagefs/internal/lease"
	"stagefs/internal/pathlist"
	"stagefs/internal/source"
	"stagefs/internal/spread"
	"stagefs/internal/text"
)

// recordFormat is the version of the records and pins that this release writes, but see partsFormat.
const recordFormat = 1

// record is what is stored of a generation beside its data.
type record struct {
	Format   int      `json:"format"`
	Dataset  text.Raw `json:"dataset"`
	Version  text.Raw `json:"version"`
	Sequence uint64   `json:"sequence,omitempty"` // the generation's number, where it is missing

	Source text.Raw    `json:"source"`
	Kind   source.Kind `json:"kind"`
	Path   text.Raw    `json:"path"`
	Real   text.Raw    `json:"real"`
	File   text.Raw    `json:"file,omitempty"` // the one name in Real that the version has
	Root   []byte      `json:"root"`
	Shared bool        `json:"shared"` // ACLs were recorded
	Nested bool        `json:"expand_nested,omitempty"`

	AllNested   bool         `json:"expand_all_nested,omitempty"` // Nested covers every extension of a tar, and not only the usual ones
	ZipEncoding string       `json:"zip_encoding,omitempty"`
	Parts       []partRecord `json:"parts,omitempty"`

	Attempts int   `json:"attempts,omitempty"` // runs in a row that began and never ended
	Progress int64 `json:"progress,omitempty"` // when the last of them began

	Pending bool `json:"pending,omitempty"` // no path has ever meant it
	Retired bool `json:"retired,omitempty"` // no path will again

	// The last order, and whether a restart is to resume it although no request is behind it.
	StagedBy source.Identity `json:"staged_by"`
	Why      text.Raw        `json:"why,omitempty"`
	Wanted   bool            `json:"wanted,omitempty"`
	Insists  bool            `json:"insists,omitempty"` // for a job
	Partial  bool            `json:"partial,omitempty"`
	Include  []text.Raw      `json:"include,omitempty"`
	Exclude  []text.Raw      `json:"exclude,omitempty"`
	Under    []text.Raw      `json:"under,omitempty"`
	List     pathlist.ID     `json:"list,omitempty"`
	Share    spread.Share    `json:"share,omitzero"`

	Cancelled bool `json:"cancelled,omitempty"` // that order was, so the version does not turn hot

	Requests []requestEntry `json:"requests,omitempty"` // that have no verdict yet, the oldest first

	Splits []splitRecord `json:"splits,omitempty"` // the newest last
	// Sheds counts those that are over. The index and the leases refer to it.
	Sheds int64 `json:"sheds,omitempty"`
	// ReadBy is the first user for whom a read fetched some of it.
	ReadBy *uint32 `json:"read_by,omitempty"`

	Oversize bool `json:"oversize,omitempty"`  // it has data from an order that was not given room
	LookedAt bool `json:"looked_at,omitempty"` // an archive that was unpacked to be listed, and never read
	Outdated bool `json:"outdated,omitempty"`  // it was frozen while a lease kept changes at the source out

	Publication        string `json:"publication,omitempty"`         // the stamp of the one that it came from
	PublicationChecked bool   `json:"publication_checked,omitempty"` // in full, and not by a sample
	PublicationDiffers int64  `json:"publication_differs,omitempty"` // in so many files

	Validated time.Time `json:"validated,omitzero"` // zero until it has been ready
	Scrubbed  time.Time `json:"scrubbed,omitzero"`
	LastUsed  time.Time `json:"last_used"`

	// These are kept up only while there is a max_age or a drain.
	Held     bool      `json:"held,omitempty"`     // by a lease, a pin or a rule
	LastHeld time.Time `json:"last_held,omitzero"` // when that last changed, or a file in it was found open

	Tags     map[string]string `json:"tags,omitempty"`
	Warnings []text.Raw        `json:"warnings,omitempty"`
	PerUser  bool              `json:"per_user,omitempty"`
	Grants   []access.Grant    `json:"grants,omitempty"`
	Verdicts []access.Verdict  `json:"verdicts,omitempty"`

	ModesMislead bool `json:"modes_mislead,omitempty"` // the source allows more than they say
}

func (rec *record) name() source.Name {
	return source.Name{Dataset: string(rec.Dataset), Version: string(rec.Version)}
}

// scope returns the files of the last order.
func (rec *record) scope() lease.Scope {
	return lease.Scope{Include: rec.Include, Exclude: rec.Exclude, Under: rec.Under, List: rec.List, Share: rec.Share}
}

func (rec *record) filtered() bool { return !rec.scope().All() }

func (g *generation) record() record {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	return g.rec
}

// edit changes the record in memory. The next save or sweep stores it.
func (g *generation) edit(change func(*record)) {
	g.c.mu.Lock()
	defer g.c.mu.Unlock()
	change(&g.rec)
	g.unsaved.Store(true)
}

// save makes the record durable. If that fails, each sweep tries again.
func (g *generation) save() error {
	g.saving.Lock()
	defer g.saving.Unlock()
	return g.write()
}

// flush returns once all edits so far are durable, or have failed to be.
func (g *generation) flush() {
	g.saving.Lock()
	defer g.saving.Unlock()
	if g.unsaved.Load() || !g.durable.Load() {
		_ = g.write() // a sweep tries again
	}
}

func (g *generation) write() error {
	g.unsaved.Store(false)
	stored, warnings := g.guard.Stored(), g.fetcher.Warnings()
	g.c.mu.Lock()
	g.rec.LastUsed = g.LastUsed()
	g.rec.setPublicationUse(g.fetcher.PublicationUse())
	g.rec.PerUser, g.rec.Grants, g.rec.Verdicts = stored.PerUser, stored.Grants, stored.Verdicts
	g.rec.ModesMislead = stored.ModesMislead
	if len(warnings) > 0 {
		g.rec.Warnings = raw(warnings)
	}
	rec := g.rec
	g.c.mu.Unlock()
	data, err := json.Marshal(&rec)
	if err == nil {
		err = g.data.SaveRecord(data)
	}
	g.durable.Store(true)
	if err != nil {
		g.unsaved.Store(true)
		g.c.log.Debug("cannot save a version's record yet", "version", g.String(), "error", err)
	}
	return err
}

// saveIfChanged stores a record that is unsaved, or whose time of last use is behind by more
// than slack. A generation that was only listed is not worth a sync: a power cut may have it.
func (g *generation) saveIfChanged(slack time.Duration) {
	if !g.durable.Load() && g.onlyListed() {
		return
	}
	rec := g.record()
	if g.unsaved.Load() || g.LastUsed().Sub(rec.LastUsed) > slack || rec.publicationUse() != g.fetcher.PublicationUse() {
		_ = g.save() // the next sweep tries again
	}
}

func raw(list []string) (out []text.Raw) {
	for _, s := range list {
		out = append(out, text.Raw(s))
	}
	return out
}
