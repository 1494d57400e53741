package stager

import (
	"archive/tar"
	"bytes"
	"errors"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"stagefs/cache"
	"stagefs/internal/config"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

// rig is a source with the one version d@v1, and a cache.
type rig struct {
	*testing.T
	root, published, cacheDir string
	store                     *cache.Store
	stager                    *Stager
	source                    *source.Source
	stale                     sync.Map
}

func newRig(t *testing.T) *rig {
	t.Helper()
	base, err := filepath.EvalSymlinks(t.TempDir())
	check(t, err)
	r := &rig{T: t, root: base + "/nas/d/v1", published: base + "/published", cacheDir: base + "/cache"}
	check(t, errors.Join(os.MkdirAll(r.root, 0o755), os.Mkdir(base+"/nas/d/other", 0o755)))
	log := slog.New(slog.DiscardHandler)
	r.store, err = cache.Open(cache.Options{Dir: r.cacheDir, Capacity: config.Space{Bytes: 64 << 20}, Log: log})
	check(t, err)
	t.Cleanup(func() { check(t, r.store.Close()) })
	r.stager, err = New(Auto, log)
	check(t, err)
	t.Cleanup(r.stager.Close)
	r.stager.SetPatience(20 * time.Second)
	cfg, set := config.Default(), source.NewSet()
	cfg.Sources = []config.Source{{Path: base + "/nas/{dataset}/{version}", Published: r.published, MaxExpansion: 1000}}
	set.Configure(&cfg, nil)
	r.source = set.All()[0]
	return r
}

func (r *rig) IsStale(stamp string) bool {
	_, stale := r.stale.Load(stamp)
	return stale
}

func (r *rig) SetStale(stamp string) { r.stale.Store(stamp, true) }

func (r *rig) limit(bytes int64) { r.store.SetLimits(config.Space{Bytes: bytes}, config.Space{}) }

func (r *rig) path(rel string) string { return filepath.Join(r.root, rel) }

func noise(seed string, size int) []byte {
	var key [32]byte
	copy(key[:], seed)
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(data)
	return data
}

// write makes a file whose content follows from its name and size.
func (r *rig) write(rel string, size int) {
	r.Helper()
	check(r.T, errors.Join(os.MkdirAll(filepath.Dir(r.path(rel)), 0o755), os.WriteFile(r.path(rel), noise(rel, size), 0o644)))
}

// tick waits until a change would get a later time than all so far.
func tick() { time.Sleep(25 * time.Millisecond) }

type tarMember struct {
	name string
	size int
}

// archive puts a tar file in the version's place.
func (r *rig) archive(members ...tarMember) {
	r.Helper()
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, m := range members {
		check(r.T, w.WriteHeader(&tar.Header{Name: m.name, Size: int64(m.size), Mode: 0o644}))
		_, err := w.Write(noise(m.name, m.size))
		check(r.T, err)
	}
	check(r.T, errors.Join(w.Close(), os.Remove(r.root), os.WriteFile(r.root, b.Bytes(), 0o644)))
}

// version starts a generation of the source as it is now.
func (r *rig) version(bases ...*Version) *Version {
	r.Helper()
	tick()
	attr, err := (&source.Tree{Source: r.source, Ops: new(source.OpCounts)}).Restat(r.root)
	check(r.T, err)
	root := attr
	if attr.IsFile() {
		root = ArchiveRoot(attr)
	}
	g, err := r.store.Create(root, func(uint32) ([]byte, error) { return nil, nil })
	check(r.T, err)
	return r.stager.Version(g, Origin{
		Name: source.Name{Dataset: "d", Version: "v1"}, Source: r.source, Real: r.root, Root: attr,
		Counters: new(Counters), Staleness: r, Bases: func() []*Version { return bases },
	})
}

func (r *rig) run(v *Version, plan Plan) error {
	plan.Who, plan.Priority = source.Self(), func() source.Priority { return source.Job }
	return v.Run(r.Context(), plan)
}

func (r *rig) only(pattern string) Filter {
	f, err := NewFilter([]text.Raw{text.Raw(pattern)}, nil)
	check(r.T, err)
	return f
}

// find looks a path up as a reader would, long after the last comparison with the source.
func (r *rig) find(v *Version, rel string) (n cache.Node, err error) {
	v.mu.Lock()
	clear(v.checked)
	v.mu.Unlock()
	n.Serial = cache.Root
	for name := range strings.SplitSeq(rel, "/") {
		if n, err = v.Lookup(r.Context(), source.Self(), n.Serial, name); err != nil {
			break
		}
	}
	return n, err
}

// readPiece opens a file as a reader would, and compares one piece with what write gave a file of that size.
func (r *rig) readPiece(v *Version, rel string, size int, i int64) error {
	n, err := r.find(v, rel)
	if local, _ := v.Gen.Local(&n); err == nil && !local {
		err = v.Check(r.Context(), source.Self(), &n)
	}
	if err != nil {
		return err
	}
	got := make([]byte, manifest.PieceLen(int64(size), i))
	if n.Size != int64(size) {
		return errors.New("wrong size")
	} else if err := v.Read(r.Context(), source.Self(), &n, i, got, 0); err != nil {
		return err
	} else if !bytes.Equal(got, noise(rel, size)[i*manifest.PieceSize:][:len(got)]) {
		return errors.New("wrong bytes")
	}
	return nil
}

func names(t *testing.T, v *Version) string {
	t.Helper()
	var all []string
	check(t, v.Gen.Walk(func(path string, _ uint64, _ *cache.Entry) error {
		all = append(all, path)
		return nil
	}))
	return strings.Join(all[1:], " ")
}
