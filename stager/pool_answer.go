package stager

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"stagefs/cache"
	"stagefs/internal/manifest"
	"stagefs/internal/pool"
	"stagefs/internal/publish"
	"stagefs/internal/source"
)

var errNoAnswer = errors.New("this node cannot answer that")

// Answer asks the NAS as the peer's user, or gives what is on record if the NAS lets that user list it.
func (l local) Answer(ctx context.Context, asked pool.Question) (answer []byte, err error) {
	v := l.Version
	q, err := decodeQuestion(asked.Text)
	if err != nil || v.pool() == nil {
		return nil, errNoAnswer
	}
	r := v.requestFor(asked.Who, asked.Urgent)
	if q.topic == aboutRecord {
		return v.answerRecord(ctx, r, q.where.Rel)
	}
	if v.IsArchive() || !v.isOwnPlace(q.where) {
		return nil, errNoAnswer
	}
	ctx, stop := v.whileSourceAnswers(ctx)
	defer stop()
	switch q.topic {
	case aboutListing:
		answer, err = v.answerListing(ctx, r, &q)
	case aboutDir:
		answer, err = v.answerDir(ctx, r, &q)
	case aboutManifest:
		answer, err = v.answerManifest(ctx, r, &q)
	default:
		err = errNoAnswer
	}
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return answer, nil
}

// isOwnPlace reports whether a place is in the version, or where this node too would follow a link.
func (v *Version) isOwnPlace(w source.Where) bool {
	if len(w.Grafts) == 0 || w.Grafts[0] != v.tree.Top().Grafts[0] || filepath.Clean(w.Real) != w.Real {
		return false
	}
	last := w.Grafts[len(w.Grafts)-1]
	_, inside := source.Below(last.Real, w.Real)
	return inside && (len(w.Grafts) == 1 || v.Source.Covers(last.Real))
}

// whileSourceAnswers returns a context that ends with pool.ErrSourceDown, so that a peer need not wait for a mount that hangs only here.
func (v *Version) whileSourceAnswers(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for sleep(ctx, 10*supplyPoll) == nil {
			if !v.Source.Up() {
				cancel(pool.ErrSourceDown)
			}
		}
	})
	return ctx, func() {
		cancel(nil)
		watcher.Wait()
	}
}

func (v *Version) answerDir(ctx context.Context, r source.Request, q *question) ([]byte, error) {
	r.Op, r.Count = source.OpStat, 1
	now, err := call(ctx, v, r, func() (manifest.Attr, error) { return v.tree.Stat(q.where.Real) })
	state := stateOf(&now)
	return state[:], err
}

func (v *Version) answerListing(ctx context.Context, r source.Request, q *question) ([]byte, error) {
	if last := v.pooled.forgotten.Load(); last == nil || time.Since(*last) > missSlack {
		v.pooled.forgotten.Store(new(time.Now()))
		v.tree.Forget()
	}
	a, dir := askerFor(r), &cache.Node{Attr: q.file}
	a.uncached = q.uncached
	o, err := v.openDirAt(ctx, a, q.where, dir, v.knownIn(ctx, r, q.where.Rel))
	if err != nil {
		return nil, err
	}
	defer o.Close()
	answer := startListing(&o.Attr, nil)
	for names := range slices.Chunk(o.names, namesPerBatch) {
		items, _, err := v.describeAll(ctx, a, dir, o, names)
		if err != nil {
			return nil, err
		}
		answer = v.stager.pooling.Load().codec.appendPage(answer, items)
		if len(answer) > pool.MaxAnswer {
			return nil, errNoAnswer
		}
	}
	return endListing(answer), nil
}

// knownIn returns the means to look up what this node, or else a holder, has recorded of a directory's entries. It is nil if neither has any.
func (v *Version) knownIn(ctx context.Context, r source.Request, rel string) func([]string) []cache.Item {
	if v.checksFully() {
		return nil
	}
	if dir, err := v.findDir(rel, v.Gen.Lookup); err == nil && dir.Listed {
		return func(names []string) []cache.Item {
			items := make([]cache.Item, len(names))
			for i, name := range names {
				n, _ := v.Gen.Lookup(dir.Serial, name) // one that is absent is described in full
				items[i].Attr = n.Attr
			}
			return items
		}
	}
	swarm := v.listersForMiss(ctx).swarm
	if swarm == nil {
		return nil
	}
	recorded := v.recordedByHolder(ctx, swarm, r, rel)
	if recorded == nil {
		return nil
	}
	var mu sync.Mutex // a request that was given up may still be looking
	return func(names []string) []cache.Item {
		mu.Lock()
		defer mu.Unlock()
		items, _ := recorded.describe(names) // without them, all are described in full
		return items
	}
}

// answerRecord adds an archive's hashes, since a peer cannot have those from anywhere else without reading it.
func (v *Version) answerRecord(ctx context.Context, r source.Request, rel string) ([]byte, error) {
	dir, err := v.findDir(rel, v.Gen.Lookup)
	if err != nil || !dir.Listed {
		return nil, errNoAnswer
	}
	at, err := v.placeOf(dir.Serial)
	if err != nil {
		return nil, errNoAnswer
	}
	if permitted, err := v.permittedToPeer(ctx, r, at, &dir, at.Real); !permitted {
		return nil, cmp.Or(err, errNoAnswer)
	}
	var warnings []string
	if v.IsArchive() && rel == "" {
		warnings = v.Warnings()
	}
	answer := startListing(&dir.Attr, warnings)
	for last := ""; len(answer) <= pool.MaxAnswer; {
		entries, err := v.Gen.Entries(dir.Serial, last, namesPerBatch)
		if err != nil || len(entries) == 0 {
			return endListing(answer), err
		}
		items, err := v.recordedItems(dir.Serial, entries)
		if err != nil {
			return nil, err
		}
		answer, last = v.stager.pooling.Load().codec.appendPage(answer, items), entries[len(entries)-1].Name
	}
	return nil, errNoAnswer
}

func (v *Version) recordedItems(dir uint64, entries []cache.Entry) ([]cache.Item, error) {
	items := make([]cache.Item, len(entries))
	for i := range entries {
		items[i] = cache.Item{Name: entries[i].Name, Attr: entries[i].Node.Attr}
		if !v.IsArchive() {
			continue
		}
		described, err := v.Gen.Describe(dir, &entries[i])
		if err != nil {
			return nil, err
		}
		items[i].Pieces = described.Pieces
	}
	return items, nil
}

func (v *Version) answerManifest(ctx context.Context, r source.Request, q *question) ([]byte, error) {
	if v.Source.Settings().Published == "" || q.chunk > q.file.Size/manifestChunk {
		return nil, errNoAnswer
	}
	r.Op, r.Count = source.OpOpen, 6
	f, err := source.Call(ctx, v.Source, r, func() (*source.File, error) {
		p, err := publish.Find(v.publicationDir(), v.tree, v.Root)
		if err != nil {
			return nil, err
		}
		return p.Manifest()
	})
	if err != nil {
		return nil, err
	}
	defer func() { go f.Close() }()
	if !f.Attr.Same(&q.file) {
		return nil, errNoAnswer
	}
	f.ForgoReadAhead()
	chunk := make([]byte, min(f.Attr.Size-q.chunk*manifestChunk, manifestChunk))
	_, err = fileReader{ctx, v, r, f}.ReadAt(chunk, q.chunk*manifestChunk)
	return chunk, err
}
