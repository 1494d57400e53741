package stager

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stagefs/cache"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/spread"
	"stagefs/internal/text"
)

// Counters is a version's traffic with its source.
type Counters struct {
	Ops                        source.OpCounts
	PrefetchBytes, DemandBytes atomic.Int64
	PeerBytes                  atomic.Int64 // that came from other nodes
	DemandPeerBytes            atomic.Int64 // those of them for which a reader waited
	StagedBytes                atomic.Int64 // all that became local, also from other versions
	ReusedBytes                atomic.Int64 // those of them that another version had
}

// Origin is where a generation comes from.
type Origin struct {
	source.Name
	Source *source.Source
	Real   string
	// File, if set, is the one name in Real that the version has.
	File string
	// Root is the directory, or the archive file, as it was when the generation began.
	Root manifest.Attr
	// ExpandNested is as the source had it when the generation began, since it changes the tree.
	ExpandNested bool
	// UsualNestedOnly and ZipEncoding change the tree too. They are as in archive.Options.
	UsualNestedOnly bool
	ZipEncoding     string
	// Path is Real as the template gives it, and Parts are the files of a split archive.
	Path  string
	Parts []source.Part

	Counters  *Counters
	Staleness Staleness
	// Bases returns the generations that may hold some of the same files, best first.
	Bases func() []*Version
	// Sharing, if set, lets the generation take part in the stager's pool.
	Sharing Sharing
	// Shares, if set, returns this node's shares of the version, the newest first.
	Shares func() []spread.Share
}

// Version joins a generation to its origin.
type Version struct {
	Origin
	Gen *cache.Generation

	stager  *Stager
	tree    *source.Tree
	flights flights
	pub     published
	pooled  shareState
	running atomic.Int32
	listed  atomic.Bool // the last run saw every directory

	mu       sync.Mutex
	checked  map[uint64]time.Time // when each directory was last compared with the source
	warnings []string
	dropped  int // warnings
}

// Version returns the means to fill gen from its origin.
func (s *Stager) Version(gen *cache.Generation, o Origin) *Version {
	return &Version{Origin: o, Gen: gen, stager: s, tree: &source.Tree{Source: o.Source, Real: o.Real, File: o.File, Ops: &o.Counters.Ops}}
}

// Tree returns the version's source.
func (v *Version) Tree() *source.Tree { return v.tree }

// IsArchive reports whether the origin is one file that holds the tree.
func (v *Version) IsArchive() bool { return v.Root.IsFile() }

// Listed reports whether the generation's totals are final.
func (v *Version) Listed() bool { return v.listed.Load() || v.Gen.Summary() != nil }

const maxWarnings = 50

func (v *Version) warn(format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	v.mu.Lock()
	defer v.mu.Unlock()
	if len(v.warnings) == maxWarnings {
		v.dropped++
	} else if !slices.Contains(v.warnings, message) {
		v.warnings = append(v.warnings, message)
		v.stager.log.Warn(message, "dataset", v.Dataset, "version", v.Version)
	}
}

// Warnings returns what the user should know of this capture.
func (v *Version) Warnings() []string {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.dropped > 0 {
		return append(slices.Clone(v.warnings), fmt.Sprintf("and %d more warnings", v.dropped))
	}
	return slices.Clone(v.warnings)
}

// Where returns a node's place in the version and at the source.
func (v *Version) Where(serial uint64) (source.Where, error) {
	w := v.tree.Top()
	lineage, err := v.Gen.Lineage(serial)
	for i := 1; i < len(lineage); i++ {
		w = w.Child(lineage[i].Name, lineage[i].Via)
	}
	return w, err
}

func (v *Version) countRead(r source.Request, bytes int) {
	v.Counters.Ops[source.OpRead].Add(1)
	if r.Priority == source.Demand {
		v.Counters.DemandBytes.Add(int64(bytes))
	} else {
		v.Counters.PrefetchBytes.Add(int64(bytes))
	}
}

// moved reports whether a request failed because its path no longer leads to the recorded file.
func moved(err error) bool {
	return errors.Is(err, source.ErrChanged) || fault.Of(err) == fault.NotFound && !errors.Is(err, source.ErrReplaced)
}

func changedError(path string) error {
	return fault.Differs.Errorf("%s %w", text.Printable(path), source.ErrChanged)
}

// stillHas reports whether the source has a path in the given state.
func (v *Version) stillHas(path string, state *manifest.Attr) (bool, error) {
	now, err := v.tree.Stat(path)
	if fault.Of(err) == fault.NotFound {
		return false, v.tree.Replaced(&v.Root) // the NAS may have gone just now
	}
	return now.Same(state), err
}

// settle follows up a node that was not found as recorded. It waits out an
// outage and then returns nil, for another try. Otherwise it brings an open
// generation's index up to date, and returns ErrChanged.
func (v *Version) settle(ctx context.Context, r source.Request, n *cache.Node) error {
	r.Op, r.Count, r.Bytes = source.OpStat, 1, 0
	w, err := v.Where(n.Serial)
	if err != nil {
		return err
	}
	back, err := call(ctx, v, r, func() (bool, error) {
		if err := v.tree.Replaced(&v.Root); err != nil {
			return false, err
		}
		return v.stillHas(w.Real, &n.Attr)
	})
	if err != nil || back {
		return err
	}
	v.outdated()
	if v.Gen.Summary() != nil || n.Serial == cache.Root {
		return changedError(w.Real)
	}
	parent, err := v.Gen.Node(n.Parent)
	if err != nil {
		return err
	}
	now, err := v.describe(ctx, r, &parent, n.Name)
	switch {
	case err == nil && now.Serial == n.Serial:
	case err == nil || errors.Is(err, cache.ErrAbsent) || errors.Is(err, cache.ErrStale) || moved(err):
		if err := v.Gen.Retire(n.Serial); err != nil && !errors.Is(err, cache.ErrFrozen) {
			return err
		}
	default:
		return err
	}
	return changedError(w.Real)
}

// steadily runs a request about a node, and again if it failed only because the NAS was missing.
func (v *Version) steadily(ctx context.Context, r source.Request, n *cache.Node, request func() error) error {
	for tries := 1; ; tries++ {
		err := request()
		if !moved(err) {
			return err
		}
		if err := v.settle(ctx, r, n); err != nil {
			return err
		} else if tries == 3 {
			w, _ := v.Where(n.Serial)
			return changedError(w.Real)
		}
	}
}

// flightKey is a piece of a file, or one of the other things that only one goroutine does at a time.
type flightKey struct {
	serial uint64
	piece  int64
}

const (
	listing     = -1
	importing   = -2
	revalidated = -3
	openingPack = -4
	listingNow  = -5 // for a reader
)

// flight is work that several may wait for. Its result is set before done is closed.
type flight struct {
	key      flightKey
	done     chan struct{}
	err      error
	data     []byte      // the piece, if the fetcher could spare it
	wanted   atomic.Bool // a reader waits, so the rest goes in the fast lane
	progress atomic.Int64
	patience atomic.Int64 // if it comes in a span, how long a reader waits for that
}

type flights struct {
	mu     sync.Mutex
	active map[flightKey]*flight
}

// join returns the flight for a key, and whether the caller must carry it out and land it.
func (fs *flights) join(k flightKey) (*flight, bool) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return fs.joinLocked(k)
}

func (fs *flights) joinLocked(k flightKey) (*flight, bool) {
	if f := fs.active[k]; f != nil {
		return f, false
	}
	if fs.active == nil {
		fs.active = map[flightKey]*flight{}
	}
	f := &flight{key: k, done: make(chan struct{})}
	fs.active[k] = f
	return f, true
}

func (fs *flights) find(k flightKey) *flight {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return fs.active[k]
}

func (fs *flights) land(f *flight, err error) {
	fs.mu.Lock()
	delete(fs.active, f.key)
	fs.mu.Unlock()
	f.err = err
	close(f.done)
}

// launch carries out a flight apart from its caller, so that it survives a reader who is killed.
func (v *Version) launch(f *flight, work func(context.Context, *flight) error) {
	if !v.stager.spawn(func() { v.flights.land(f, work(v.stager.ctx, f)) }) {
		v.flights.land(f, context.Canceled)
	}
}

// share does work once for all who ask at the same time. Another's failure is not
// the caller's, who may be someone else, and so it then tries for itself.
func (v *Version) share(ctx context.Context, r source.Request, k flightKey, work func(context.Context, *flight) error) (*flight, error) {
	for began := time.Now(); ; {
		f, mine := v.flights.join(k)
		if r.Priority == source.Demand {
			f.wanted.Store(true)
		}
		if mine && r.Priority == source.Demand {
			v.launch(f, work)
		} else if mine {
			v.flights.land(f, work(ctx, f))
		}
		var impatience <-chan time.Time
		if patience := time.Duration(f.patience.Load()); r.Priority == source.Demand && patience > 0 {
			impatience = time.After(patience)
		}
		select {
		case <-impatience:
			return nil, errInSpan
		case <-f.done:
			if f.err == nil || mine || fault.Of(f.err) == fault.Unavailable && time.Since(began) > v.stager.Patience()/2 {
				return f, f.err
			}
		case <-ctx.Done():
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				return nil, fault.Unavailable.Errorf("%s does not answer; check that the NAS is up", text.Printable(v.Real))
			}
			return nil, ctx.Err()
		}
	}
}
