package catalog

import (
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

const (
	// recordFormat is the version of the records, leases and pins that this release writes, and the newest that it reads.
	recordFormat = 1
	maxCaptures  = 8192
	maxBases     = 4
)

// record is what is stored of a generation beside its data.
type record struct {
	Format  int      `json:"format"`
	Dataset text.Raw `json:"dataset"`
	Version text.Raw `json:"version"`

	Source text.Raw    `json:"source"`
	Kind   source.Kind `json:"kind"`
	Path   text.Raw    `json:"path"`
	Real   text.Raw    `json:"real"`
	Root   []byte      `json:"root"`
	Shared bool        `json:"shared"` // ACLs were recorded
	Nested bool        `json:"expand_nested,omitempty"`

	Pending bool `json:"pending,omitempty"` // a refresh that no path means yet
	Retired bool `json:"retired,omitempty"` // no path means it any more

	StagedBy source.Identity `json:"staged_by"`
	Why      text.Raw        `json:"why,omitempty"`
	Wanted   bool            `json:"wanted,omitempty"`  // a run is to be resumed
	Insists  bool            `json:"insists,omitempty"` // for a job
	Partial  bool            `json:"partial,omitempty"`
	Include  []text.Raw      `json:"include,omitempty"`
	Exclude  []text.Raw      `json:"exclude,omitempty"`
	PerUser  bool            `json:"per_user,omitempty"`

	Publication string `json:"publication,omitempty"` // the stamp of the one that it came from

	Validated time.Time `json:"validated,omitzero"` // zero until it has been ready
	Scrubbed  time.Time `json:"scrubbed,omitzero"`
	LastUsed  time.Time `json:"last_used"`

	Tags     map[string]string `json:"tags,omitempty"`
	Warnings []text.Raw        `json:"warnings,omitempty"`
	Grants   []grant           `json:"grants,omitempty"`
	Verdicts []verdict         `json:"verdicts,omitempty"`
}

func (rec *record) filtered() bool { return len(rec.Include)+len(rec.Exclude) > 0 }

// order is the one that was last carried out.
func (rec *record) order() order {
	filter, _ := stager.NewFilter(rec.Include, rec.Exclude) // it took them before
	return order{who: rec.StagedBy, why: string(rec.Why), partial: rec.Partial, filter: filter}
}

// Tally counts for one version, through all its generations.
type Tally struct {
	fusefs.Traffic
	stager.Counters
}

// capture is one generation of a version.
type capture struct {
	*stager.Version
	c        *Catalog
	origin   string // the path at the source, as the template gives it
	tally    *Tally
	gate     *gate
	verdicts verdicts
	heat     heat

	lastUsed, lastRead         atomic.Int64
	perUser, unsaved           atomic.Bool
	saving, telling, switching sync.Mutex

	// The rest is guarded by Catalog.mu.
	rec       record
	run       *run
	failure   error               // of the last run
	notBefore time.Time           // for a run that nobody asked for
	pause     time.Duration       // that led to notBefore
	roomThen  int64               // what could be had when the last run failed
	mendPause time.Duration       // that led to mendAfter
	mendAfter time.Time           // the next attempt to repair it while it is unfinished
	holds     int                 // requests in progress
	unleased  map[uint32]text.Raw // why a user's lease was refused, perhaps after the user stopped waiting
	wantSeal  bool
	warming   *warming
	forgotten bool // the kernel has been told that its path means something else
}

func checkFormat(format int, what string) error {
	if format > recordFormat {
		return fault.Usage.Errorf("a newer stagefs wrote %s in the cache directory (format %d, and this release reads up to %d); upgrade, or choose an empty directory", what, format, recordFormat)
	}
	return nil
}

func (c *Catalog) loadCaptures() error {
	for _, g := range c.store.Generations() {
		var rec record
		err := json.Unmarshal(g.Record(), &rec)
		if err := checkFormat(rec.Format, fmt.Sprintf("generation %d", g.ID())); err != nil {
			return err
		}
		d := manifest.NewDecoder(rec.Root)
		root := d.Attr()
		if err = errors.Join(err, d.Err()); err != nil {
			c.log.Error("dropping a generation whose record is damaged", "generation", g.ID(), "error", errors.Join(err, g.Drop()))
			continue
		}
		// One that has been ready, and is not frozen, has lost its manifest.
		rec.Wanted = rec.Wanted || g.Summary() == nil && !rec.Validated.IsZero() && !rec.Retired
		v := c.register(g, rec, root)
		// What another kind of mount left in this directory is kept, but not served.
		if rec.Pending || rec.Retired || g.Evicted() || rec.Shared != c.shared || (rec.Kind == source.Single) != (c.opt.Single != nil) {
			continue
		}
		if old := c.current[v.Name]; old != nil {
			old.rec.Retired = true
			old.save()
		}
		c.current[v.Name] = v
	}
	return nil
}

func (c *Catalog) register(g *cache.Generation, rec record, root manifest.Attr) *capture {
	name := source.Name{Dataset: string(rec.Dataset), Version: string(rec.Version)}
	v := &capture{c: c, rec: rec, origin: string(rec.Path), unleased: map[uint32]text.Raw{}}
	src := c.opt.Sources.Get(rec.Kind, string(rec.Source))
	src.Seen()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tallies[name] == nil {
		c.tallies[name] = &Tally{}
	}
	v.tally = c.tallies[name]
	v.Version = c.opt.Stager.Version(g, stager.Origin{
		Name: name, Source: src, Real: string(rec.Real), Root: root, ExpandNested: rec.Nested,
		Counters: &v.tally.Counters, Bases: v.bases, Staleness: v,
	})
	v.SetPublication(rec.Publication)
	v.perUser.Store(rec.PerUser)
	v.lastUsed.Store(rec.LastUsed.UnixNano())
	v.gate = c.newVersionGate(v, rec.Grants)
	v.verdicts.restore(rec.Verdicts)
	c.byID.Store(g.ID(), v)
	return v
}

// generationName is the directory of a generation of unversioned data.
func generationName(id uint32) string { return "g" + strconv.FormatUint(uint64(id), 10) }

// create starts a generation of a place. Unversioned data without a name is called after its generation.
// The caller holds creating.
func (c *Catalog) create(p source.Place, pending bool) (*capture, error) {
	if len(c.store.Generations()) >= maxCaptures {
		return nil, fault.NoSpace.Errorf("this node has %d versions, the limit; evict some", maxCaptures)
	}
	rec := record{
		Format: recordFormat, Dataset: text.Raw(p.Dataset), Version: text.Raw(p.Version), Pending: pending,
		Source: text.Raw(p.Source.Settings().Path), Kind: p.Source.Kind, Path: text.Raw(p.Path), Real: text.Raw(p.Real),
		Root: p.Attr.Append(nil), Shared: c.shared, Nested: p.Source.Settings().ExpandNested,
		LastUsed: c.now(), Scrubbed: c.now(), StagedBy: source.Self(),
	}
	root := p.Attr
	if root.IsFile() {
		root = stager.ArchiveRoot(root)
	}
	g, err := c.store.Create(root, func(id uint32) ([]byte, error) {
		if p.Version == "" {
			rec.Version = text.Raw(generationName(id))
		}
		return json.Marshal(&rec)
	})
	if err != nil {
		return nil, err
	}
	if p.Source.Kind == source.Root {
		c.rememberPath(p)
	}
	if p.Version == "" && p.Source.Kind != source.Single {
		c.rememberGeneration(p.Dataset, string(rec.Version))
	}
	v := c.register(g, rec, p.Attr)
	if !pending {
		c.install(v)
	}
	return v, nil
}

// install makes v what its path means.
func (c *Catalog) install(v *capture) {
	c.mu.Lock()
	old := c.current[v.Name]
	c.current[v.Name] = v
	c.mu.Unlock()
	if old != nil && old != v {
		c.retire(old)
	}
}

// retire takes a generation's path from it. The next sweep tells the kernel, and drops it once that has let go.
func (c *Catalog) retire(v *capture) {
	c.mu.Lock()
	if c.current[v.Name] == v {
		delete(c.current, v.Name)
	}
	if v.run != nil {
		v.run.cancel()
	}
	v.rec.Retired, v.rec.Wanted = true, false
	c.mu.Unlock()
	v.save()
}

// lookup returns the generation that a name means now, or nil.
func (c *Catalog) lookup(name source.Name) *capture {
	c.mu.Lock()
	defer c.mu.Unlock()
	if v := c.current[name]; v != nil && !v.Gen.Lost() {
		return v
	}
	return nil
}

// hold keeps a generation from eviction until unhold, and reports false if it is too late.
func (v *capture) hold() bool {
	v.c.mu.Lock()
	defer v.c.mu.Unlock()
	if v.rec.Retired || v.Gen.Lost() {
		return false
	}
	v.holds++
	return true
}

func (v *capture) unhold() {
	v.c.mu.Lock()
	defer v.c.mu.Unlock()
	v.holds--
}

// update changes the record and stores it.
func (v *capture) update(change func(*record)) error {
	v.saving.Lock()
	defer v.saving.Unlock()
	v.unsaved.Store(false)
	grants, verdicts, warnings := v.gate.recorded(), v.verdicts.recorded(), v.Warnings()
	v.c.mu.Lock()
	rec := &v.rec
	rec.LastUsed, rec.Publication, rec.PerUser = time.Unix(0, v.lastUsed.Load()), v.Publication(), v.perUser.Load()
	if rec.Grants, rec.Verdicts = grants, verdicts; len(warnings) > 0 {
		rec.Warnings = raw(warnings)
	}
	change(rec)
	data, err := json.Marshal(rec)
	v.c.mu.Unlock()
	if err == nil {
		err = v.Gen.SaveRecord(data)
	}
	if err != nil && !v.unsaved.Swap(true) {
		v.c.log.Debug("cannot save a version's record yet", "version", v.String(), "error", err)
	}
	return err
}

// save stores the record. If that fails, each sweep tries again.
func (v *capture) save() { _ = v.update(func(*record) {}) }

// saveIfChanged stores a record that is unsaved, or whose time of last use is behind by more than slack.
func (v *capture) saveIfChanged(slack time.Duration) {
	rec := v.record()
	if v.unsaved.Load() || v.lastUsed.Load()-rec.LastUsed.UnixNano() > int64(slack) || rec.Publication != v.Publication() {
		v.save()
	}
}

func (v *capture) record() record {
	v.c.mu.Lock()
	defer v.c.mu.Unlock()
	return v.rec
}

// bases returns the dataset's other generations that have data: the same version's, then the newest.
func (v *capture) bases() (bases []*stager.Version) {
	others := v.c.captures(func(o *capture) bool {
		return o != v && o.Dataset == v.Dataset && o.Source == v.Source && !o.Gen.Evicted() && !o.Gen.Lost() && o.Gen.Totals().LocalBytes > 0
	})
	slices.Reverse(others)
	for _, same := range []bool{true, false} {
		for _, o := range others {
			if (o.Name == v.Name) == same && len(bases) < maxBases {
				bases = append(bases, o.Version)
			}
		}
	}
	return bases
}

func refOf(n source.Name) string {
	if n.Version == "" {
		return text.Printable(n.Dataset)
	}
	return text.Printable(n.Dataset + "@" + n.Version)
}

func (v *capture) String() string { return refOf(v.Name) }

// pathOf returns where a version lies in the mount.
func (c *Catalog) pathOf(n source.Name) string {
	if c.opt.Single != nil {
		return c.cfg().Mount
	} else if n.Version == "" {
		n.Version = currentLink
	}
	return filepath.Join(c.cfg().Mount, n.Dataset, n.Version)
}

func raw(list []string) (out []text.Raw) {
	for _, s := range list {
		out = append(out, text.Raw(s))
	}
	return out
}
