package e2e

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"pgregory.net/rapid"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testtree"
	"stagefs/internal/text"
)

// modelCapacity holds two or three of the model's four datasets.
const modelCapacity = 12 << 20

var (
	modelFiles = []string{"a", "dir/b", "dir/c", "large"}
	modelSizes = []int{700, 300 << 10, 900 << 10, 2<<20 + 5}
	modelRefs  = []string{"set@v1", "set@v2", "other@v1", "notes"}
)

// cacheModel knows what each path may hold. Every state of a file has a serial number, from which its bytes follow.
type cacheModel struct {
	*node
	serial   int
	source   map[string][][]int // by reference and file: its states so far, the present one last
	promised map[string][]int   // by path of a ready version: the state of each file, or 0 until it is known
	paths    map[string]string  // every path that stage has printed, and its reference
	leases   map[[2]string]bool // a lease and a path that it holds
	counts   map[string]int
}

func modelBytes(file, serial int) []byte {
	data := make([]byte, modelSizes[file]+serial%2)
	testtree.Flat{Seed: 1}.Fill(data, serial, 0)
	return data
}

func modelDir(ref string) string {
	if dataset, version, ok := strings.Cut(ref, "@"); ok {
		return "sets/" + dataset + "/" + version + "/"
	}
	return "flat/" + ref + "/"
}

func (m *cacheModel) status(t *rapid.T, ref string) api.Status {
	list, err := m.Client.Status(t.Context(), api.RefRequest{Ref: text.Raw(ref)})
	if err != nil {
		t.Fatalf("status %s: %v", ref, err)
	}
	return list.Versions[0]
}

func (m *cacheModel) leased(path, except string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(m.leases)), func(l [2]string) bool { return l[1] == path && l[0] != except })
}

func (m *cacheModel) change(t *rapid.T) {
	ref, file := rapid.SampledFrom(modelRefs).Draw(t, "ref"), rapid.IntRange(0, len(modelFiles)-1).Draw(t, "file")
	m.serial += rapid.IntRange(1, 2).Draw(t, "step")
	path, content := modelDir(ref)+modelFiles[file], string(modelBytes(file, m.serial))
	if strings.HasPrefix(ref, "set@") { // its versions share files by hard link
		m.replace(path, content)
	} else {
		m.rewrite(path, content)
	}
	m.source[ref][file] = append(m.source[ref][file], m.serial)
}

func (m *cacheModel) stage(t *rapid.T, refresh bool, lease string) {
	ref := rapid.SampledFrom(modelRefs).Draw(t, "ref")
	var progress []api.Status
	list, err := m.Client.Stage(t.Context(), api.StageRequest{Refs: []text.Raw{text.Raw(ref)}, Refresh: refresh, Lease: text.Raw(lease)},
		func(s []api.Status) { progress = s })
	t.Logf("stage %s: %v", ref, err)
	if m.counts["stages"]++; err != nil && fault.Of(err) != fault.NoSpace {
		t.Fatalf("stage %s: %v", ref, err)
	} else if err == nil {
		progress = list.Versions
	} else {
		m.counts["stages refused"]++
	}
	if len(progress) == 0 {
		return
	}
	path := string(progress[0].Path)
	if m.paths[path] = ref; lease != "" {
		m.leases[[2]string{lease, path}] = true
	}
	if err != nil {
		return
	}
	if m.promised[path] == nil {
		m.promised[path] = make([]int, len(modelFiles))
	}
	// A named version is trusted until it is refreshed. Unversioned data is looked at again, but once for a lease.
	if refresh || ref == "notes" && lease == "" {
		for file, states := range m.source[ref] {
			now := states[len(states)-1]
			if was := m.promised[path][file]; was != 0 && was != now && m.leased(path, lease) {
				t.Fatalf("%s was refreshed under a lease", path)
			}
			m.promised[path][file] = now
		}
	}
	for file := range modelFiles {
		m.read(t, path, file)
	}
}

// read requires exactly the promised state of a ready version's file. Any other
// must be one whole state of its source, or stale if the source has had several.
func (m *cacheModel) read(t *rapid.T, path string, file int) {
	states, promise := m.source[m.paths[path]][file], m.promised[path]
	got, err := os.ReadFile(path + "/" + modelFiles[file])
	if m.counts["reads"]++; promise == nil && len(states) > 1 && errors.Is(err, syscall.ESTALE) {
		m.counts["stale reads"]++
		return
	}
	if promise != nil && promise[file] != 0 {
		states = promise[file : file+1]
	}
	i := slices.IndexFunc(states, func(serial int) bool { return bytes.Equal(got, modelBytes(file, serial)) })
	if err != nil || i < 0 {
		t.Fatalf("%s/%s: read %d bytes (%v), which are none of the states %v", path, modelFiles[file], len(got), err, states)
	}
	if promise != nil {
		promise[file] = states[i]
	}
}

func (m *cacheModel) pick(t *rapid.T) string {
	if len(m.paths) == 0 {
		t.Skip("nothing has been staged")
	}
	paths := slices.Sorted(maps.Keys(m.paths))
	return paths[rapid.IntRange(0, 15).Draw(t, "path")%len(paths)]
}

func (m *cacheModel) invariants(t *rapid.T) {
	if disk := m.onDisk(); disk > modelCapacity {
		t.Fatalf("the cache takes %d bytes, above its capacity of %d", disk, modelCapacity)
	}
	for l := range m.leases {
		if s := m.status(t, l[1]); !slices.ContainsFunc(s.Leases, func(have api.Lease) bool { return string(have.ID) == l[0] }) {
			t.Fatalf("the lease %s on %s is lost: %+v", l[0], l[1], s)
		}
	}
	for path := range m.promised {
		if s := m.status(t, path); s.State != api.Ready && m.leased(path, "") {
			t.Fatalf("%s is leased, and no longer ready: %+v", path, s)
		} else if s.State != api.Ready {
			m.counts["evictions"]++
			delete(m.promised, path)
		}
	}
}

func (m *cacheModel) actions() map[string]func(*rapid.T) {
	lease := rapid.SampledFrom([]string{"one", "two"})
	return map[string]func(*rapid.T){
		"":        m.invariants,
		"change":  m.change,
		"stage":   func(t *rapid.T) { m.stage(t, false, "") },
		"refresh": func(t *rapid.T) { m.stage(t, true, "") },
		"lease":   func(t *rapid.T) { m.stage(t, false, lease.Draw(t, "lease")) },
		"read":    func(t *rapid.T) { m.read(t, m.pick(t), rapid.IntRange(0, len(modelFiles)-1).Draw(t, "file")) },
		"release": func(t *rapid.T) {
			id, before := lease.Draw(t, "lease"), len(m.leases)
			maps.DeleteFunc(m.leases, func(l [2]string, _ bool) bool { return l[0] == id })
			if _, err := m.Client.Release(t.Context(), api.ReleaseRequest{Lease: text.Raw(id)}); (err == nil) != (len(m.leases) < before) {
				t.Fatalf("releasing %s, which held %d versions: %v", id, before-len(m.leases), err)
			}
		},
		"evict": func(t *rapid.T) {
			path := m.pick(t)
			_, err := m.Client.Evict(t.Context(), api.EvictRequest{RefRequest: api.RefRequest{Ref: text.Raw(path)}})
			if t.Logf("evict %s: %v", path, err); err != nil && fault.Of(err) != fault.NoSpace || err == nil && m.leased(path, "") {
				t.Fatalf("evicting %s (leased: %v): %v", path, m.leased(path, ""), err)
			}
		},
		"restart": func(t *rapid.T) {
			m.counts["restarts"]++
			switch how := rapid.SampledFrom([]string{"takeover", "crash", "stop", "kill"}).Draw(t, "how"); how {
			case "takeover":
				m.Replace(syscall.SIGUSR2)
			case "crash":
				m.Replace(syscall.SIGKILL)
			case "stop":
				m.Restart()
			default:
				m.Kill()
				m.Start()
			}
		},
	}
}

func newCacheModel(n *node, counts map[string]int) *cacheModel {
	m := &cacheModel{n, 0, map[string][][]int{}, map[string][]int{}, map[string]string{}, map[[2]string]bool{}, counts}
	for _, ref := range modelRefs {
		for file, name := range modelFiles {
			if ref == "set@v2" {
				m.source[ref] = append(m.source[ref], slices.Clone(m.source["set@v1"][file]))
				continue
			}
			m.serial++
			m.source[ref] = append(m.source[ref], []int{m.serial})
			n.write(modelDir(ref)+name, string(modelBytes(file, m.serial)))
		}
	}
	n.linkCopy("sets/set/v1", "sets/set/v2")
	return m
}

// TestModelOfTheCache takes the flags of rapid, such as -rapid.seed and -rapid.checks, for a longer search.
func TestModelOfTheCache(t *testing.T) {
	defaults := map[string]string{"rapid.seed": "1", "rapid.checks": "5", "rapid.steps": "40", "rapid.shrinktime": "1ms", "rapid.nofailfile": "true"}
	if testing.Short() {
		defaults["rapid.checks"] = "10" // rapid then runs a fifth of them
	}
	flag.Visit(func(f *flag.Flag) { delete(defaults, f.Name) })
	for name, value := range defaults {
		before := flag.Lookup(name).Value.String()
		if err := flag.Set(name, value); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = flag.Set(name, before) })
	}
	counts := map[string]int{}
	rapid.Check(t, func(rt *rapid.T) {
		config := fmt.Sprintf("capacity = \"%d\"\nengine = %q\nseal = %v\n",
			modelCapacity, rapid.SampledFrom([]string{"auto", "threads"}).Draw(rt, "engine"), rapid.Bool().Draw(rt, "seal"))
		n := newMixedNode(t, harness.Options{Config: config})
		m := newCacheModel(n, counts)
		n.Start()
		defer n.Stop()
		rt.Repeat(m.actions())
	})
	if t.Log(counts); counts["reads"] == 0 {
		t.Error("the histories read nothing")
	}
}
