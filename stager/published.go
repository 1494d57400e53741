package stager

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"stagefs/cache"
	"stagefs/internal/buffer"
	"stagefs/internal/manifest"
	"stagefs/internal/publish"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const (
	// A reader's miss imports a manifest up to this size, and waits this long for it. A run imports any.
	briefImportSize = 64 << 20
	briefImportWait = 800 * time.Millisecond
)

// published is a version's use of its publication.
type published struct {
	imported atomic.Bool // the index is the publication's, and nothing has spoken against it
	packed   atomic.Bool // it has data, so that the source is asked nothing more
	verified atomic.Bool // every entry was compared with the source, and the packs serve those that are equal
	used     atomic.Pointer[PublicationUse]
	tried    atomic.Bool // by a miss
	compared atomic.Bool // its directories, with the source, since the present run began
	standsIn atomic.Bool // for the walk of the present or last run
	// walkedWithPeers says that the pool's walk compares it with the source. That also holds for a run that goes on after an eviction.
	walkedWithPeers atomic.Bool

	mu    sync.Mutex
	found *publish.Publication
	packs map[uint32]*source.File
}

// Staleness remembers which publication of a version was seen to differ from the source.
// Probes can miss that, and a later generation would bring back what has been revoked since.
type Staleness interface {
	IsStale(stamp string) bool
	SetStale(stamp string)
}

// outdated notes that the source no longer has all that the index has.
func (v *Version) outdated() {
	stamp := v.Publication()
	if stamp == "" {
		return
	}
	v.Staleness.SetStale(stamp)
	// After a full check each file stands for itself: one that changes gets a new node, with no place in a pack.
	if !v.pub.verified.Load() {
		v.distrust(errStalePublication)
	}
}

// trustsSample reports whether the publication stands for the source. A reload to a full check ends that at once.
func (v *Version) trustsSample() bool { return v.pub.imported.Load() && !v.checksFully() }

// readsPacks reports whether a piece that has a place in a pack may be read from there.
func (v *Version) readsPacks() bool { return v.trustsSample() || v.pub.verified.Load() }

// Release closes the files that the version holds open on the NAS. It opens them again if it needs to.
func (v *Version) Release() {
	v.pub.mu.Lock()
	packs := v.pub.packs
	v.pub.packs = nil
	v.pub.mu.Unlock()
	for _, f := range packs {
		go f.Close() // a close can hang with the NAS
	}
}

// distrust stops using a publication that turned out to be wrong.
func (v *Version) distrust(cause error) {
	if p := v.dropPublication(); p != nil {
		v.ignore(p.Dir, cause)
	}
}

// dropPublication sends all reads to the source, and returns the publication that was in use, if any.
func (v *Version) dropPublication() *publish.Publication {
	v.pub.mu.Lock()
	p := v.pub.found
	v.pub.found = nil
	v.pub.mu.Unlock()
	v.pub.imported.Store(false)
	v.pub.verified.Store(false)
	v.Release()
	return p
}

func (v *Version) ignore(dir string, cause error) {
	v.warn("ignoring the publication %s: %v; publish the version again", text.Printable(dir), cause)
}

// usePublication imports the version's publication, and reports whether that stands in for a walk.
func (r *run) usePublication(ctx context.Context) bool {
	if r.Source.Settings().Published == "" {
		return false
	}
	request := r.request()
	r.pub.compared.Store(false)
	for range 2 { // a miss may be about to decline a large one
		_, _ = r.share(ctx, request, flightKey{piece: importing}, func(ctx context.Context, _ *flight) error {
			r.importPublication(ctx, request, manifest.MaxSize)
			if ctx.Err() != nil {
				return ctx.Err()
			}
			r.pub.tried.Store(true)
			return nil
		})
		if r.pub.imported.Load() || len(r.Warnings()) > 0 {
			break
		}
	}
	r.pub.mu.Lock()
	p := r.pub.found
	r.pub.mu.Unlock()
	if p == nil || !r.pub.imported.Load() || r.Walk || !r.Source.Versioned() && r.Plan.Fingerprint != p.Fingerprint {
		return false
	} else if p.Packs == 0 && r.asker.peers.present() {
		// A peer's copy of a file is not compared with the source as it is copied. One shared walk does that for all.
		r.pub.walkedWithPeers.Store(true)
		return false
	} else if p.Packs > 0 || r.pub.compared.Load() {
		return true
	}
	// Each file is checked as it is copied, so checking each directory too costs little, and misses nothing.
	changed, err := treeLister{r}.changedDirs(ctx)
	if len(changed) > 0 {
		r.outdated()
	}
	return err == nil && len(changed) == 0 && r.pub.imported.Load()
}

// importBriefly lets the first miss of a version bring in its publication.
func (v *Version) importBriefly(ctx context.Context, r source.Request) {
	if v.pub.tried.Load() || v.Source.Settings().Published == "" || !v.Source.Versioned() || v.checksFully() {
		return
	}
	wait := briefImportWait
	if v.session() != nil { // or the readers of all nodes would list the tree while those gather
		wait += gatherPatience
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	_, _ = v.share(ctx, r, flightKey{piece: importing}, func(ctx context.Context, _ *flight) error {
		v.importPublication(ctx, r, briefImportSize)
		return nil
	})
	v.pub.tried.Store(true)
}

func (v *Version) publicationDir() string {
	return publish.Dir(v.Source.Settings().Published, v.Name, v.Source.Versioned())
}

func (v *Version) importPublication(ctx context.Context, r source.Request, limit int64) {
	if v.pub.imported.Load() {
		return
	}
	dir := v.publicationDir()
	r.Op, r.Count = source.OpOpen, 4
	p, err := source.Call(ctx, v.Source, r, func() (*publish.Publication, error) { return publish.Find(dir, v.tree, v.Root) })
	if err == nil && v.Staleness.IsStale(p.Stamp) {
		err = errStalePublication
	}
	var f *source.File
	if err == nil {
		f, err = source.Call(ctx, v.Source, r, p.Manifest)
	}
	if err == nil {
		defer func() { go f.Close() }()
		if f.Attr.Size > limit {
			return
		}
		err = v.probe(ctx, r, p)
	}
	if err == nil && p.Packs == 0 && v.Gen.Protected() {
		err = v.compareDirs(ctx, r, p, f)
	}
	if err == nil {
		v.SetPublication(p.Stamp)
		v.pub.verified.Store(false)
		v.pub.packed.Store(p.Packs > 0)
		v.pub.mu.Lock()
		v.pub.found = p
		v.pub.mu.Unlock()
		err = v.importManifest(ctx, r, p, f)
	}
	v.pub.imported.Store(err == nil)
	if err != nil && !errors.Is(err, publish.ErrNone) && !errors.Is(err, cache.ErrFrozen) && ctx.Err() == nil {
		v.ignore(dir, err)
		v.distrust(err)
	}
}

func (v *Version) probe(ctx context.Context, r source.Request, p *publish.Publication) error {
	r.Op, r.Count = source.OpStat, 1
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for _, probe := range p.Probes {
		group.Go(func() error { return v.do(ctx, r, func() error { return p.Current(probe) }) })
	}
	return group.Wait()
}

// fileReader reads a file of the source, within its limits and with retries.
type fileReader struct {
	ctx  context.Context
	v    *Version
	r    source.Request
	file *source.File
}

func (f fileReader) readRange(off int64, size int) (*[]byte, error) {
	r := f.r
	r.Op, r.Count, r.Bytes = source.OpRead, (size+1<<20-1)>>20, size
	buf, err := call(f.ctx, f.v, r, func() (*[]byte, error) {
		buf := buffer.Take(size)
		return buf, f.file.ReadAt((*buf)[:size], off)
	})
	if err == nil {
		f.v.countRead(r, size)
	}
	return buf, err
}

func (f fileReader) ReadAt(dst []byte, off int64) (int, error) {
	size := int(min(int64(len(dst)), f.file.Attr.Size-off))
	if size <= 0 {
		return 0, io.EOF
	}
	buf, err := f.readRange(off, size)
	if err != nil {
		return 0, err
	}
	defer buffer.Give(buf)
	if copy(dst, (*buf)[:size]) < len(dst) {
		return size, io.EOF
	}
	return size, nil
}

// importer puts a manifest's entries into the index, a directory at a time.
type importer struct {
	v       *Version
	dirs    map[uint64]cache.Node // by their serials in the manifest, until they are listed
	current uint64
	entries []*manifest.Entry
}

func (v *Version) importManifest(ctx context.Context, r source.Request, p *publish.Publication, f *source.File) error {
	im := &importer{v: v, dirs: map[uint64]cache.Node{}}
	sum, err := manifest.Read(v.manifestReader(ctx, r, f), func(e *manifest.Entry) error {
		if !v.Source.Shared() {
			e.ACL, e.Class, e.Hidden = "", 0, false
		}
		if e.Dir == 0 {
			root, err := v.Gen.Node(cache.Root)
			im.dirs[e.Serial] = root
			if err == nil && !root.Same(&e.Attr) {
				err = errStalePublication
			}
			return err
		}
		if e.Dir != im.current || len(im.entries) == 4*namesPerBatch {
			if err := im.flush(ctx, r, e.Dir); err != nil {
				return err
			}
		}
		im.entries = append(im.entries, e)
		return nil
	})
	if err == nil {
		err = im.flush(ctx, r, 0)
	}
	if err == nil && sum.Digest() != p.Digest {
		err = fmt.Errorf("its manifest is %w: it belongs to another publication", manifest.ErrDamaged)
	}
	for _, empty := range im.dirs {
		if err == nil {
			err = v.Gen.SetDir(empty.Serial, empty.Attr, true)
		}
	}
	return err
}

var errStalePublication = errors.New("it is stale: the source has changed since")

// flush records the entries so far, and goes on to the directory next.
func (im *importer) flush(ctx context.Context, r source.Request, next uint64) error {
	v, entries, serial := im.v, im.entries, im.current
	im.current, im.entries = next, im.entries[:0]
	if len(entries) == 0 {
		return nil
	}
	dir, ok := im.dirs[serial]
	if !ok {
		return fmt.Errorf("its manifest is %w: a directory is out of order", manifest.ErrDamaged)
	}
	items := make([]cache.Item, len(entries))
	for i, e := range entries {
		items[i] = cache.Item{Name: e.Name, Attr: e.Attr, Pieces: e.Pieces}
		// What the source itself has said outranks the publication. It alone may say where a link to a directory leads.
		// Without data it is also asked who may reach a link's target, which no other check covers.
		have, err := v.Gen.Lookup(dir.Serial, e.Name)
		asked := e.Via != "" && (e.IsDir() || v.Source.Shared() && !v.pub.packed.Load())
		if asked {
			have, err = v.describe(ctx, r, &dir, e.Name)
		}
		if err == nil && (!have.Same(&e.Attr) || !have.SameAccess(&e.Attr) || have.Via != e.Via) ||
			errors.Is(err, cache.ErrAbsent) && (dir.Listed || asked) {
			return errStalePublication
		} else if err != nil && !errors.Is(err, cache.ErrAbsent) {
			return err
		}
	}
	w, err := v.Where(dir.Serial)
	if err != nil {
		return err
	}
	nodes, err := v.record(&dir, w, items, nil)
	if err != nil {
		return err
	}
	for i, e := range entries {
		if !nodes[i].Same(&e.Attr) && v.Gen.Behind(dir.Serial) { // a reader listed the directory meanwhile, under protection
			return errStalePublication
		} else if e.IsDir() {
			im.dirs[e.Serial] = nodes[i]
		}
	}
	if next == serial {
		return nil
	}
	delete(im.dirs, serial)
	return v.Gen.SetDir(dir.Serial, dir.Attr, true)
}
