package e2e

import (
	"fmt"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/text"
)

// accessCase restricts a dataset. Its function gets the dataset's directory, and a directory beside the sources' versions.
type accessCase struct {
	name     string
	restrict func(n *node, dataset, vault string)
	// unmarked says that no attribute shows the restriction, which therefore needs access = "server".
	unmarked bool
	archive  bool
}

// accessTree is in every dataset. Directories end in a slash; link and linked lead into the vault.
var accessTree = []string{"", "v1/", "v1/top", "v1/dir/", "v1/dir/file", "v1/dir/twin", "v1/dir/deep/", "v1/dir/deep/leaf", "v1/link", "v1/linked/", "v1/linked/inner"}

func accessCases() (cases []accessCase) {
	add := func(name string, restrict func(n *node, dataset, vault string)) *accessCase {
		cases = append(cases, accessCase{name: name, restrict: restrict})
		return &cases[len(cases)-1]
	}
	places := []struct {
		name, path string
		modes      []uint32
	}{
		{"above", "DATASET", []uint32{0o700, 0o750, 0o705, 0o711}},
		{"root", "DATASET/v1", []uint32{0o700, 0o750, 0o705, 0o711, 0o744}},
		{"dir", "DATASET/v1/dir", []uint32{0o700, 0o750, 0o711, 0o744}},
		{"file", "DATASET/v1/dir/file", []uint32{0o600, 0o640, 0o604, 0o044}},
		{"vault", "VAULT", []uint32{0o700, 0o750}},
		{"target", "VAULT/blob", []uint32{0o640}},
		{"archive", "DATASET/v1.tar", []uint32{0o600, 0o640}},
	}
	for _, p := range places {
		first := len(cases)
		at := func(dataset, vault string) string {
			return strings.NewReplacer("DATASET", dataset, "VAULT", vault).Replace(p.path)
		}
		for _, mode := range p.modes {
			add(fmt.Sprintf("%s-%03o", p.name, mode), func(n *node, d, v string) { n.own(at(d, v), mode) })
		}
		for name, acl := range map[string]struct {
			mode  uint32
			entry labACL
		}{
			"grants-user":  {0o700, labACL{id: labGuest.UID, bits: 5, mask: 5}},
			"grants-group": {0o700, labACL{group: true, id: guestGroup, bits: 5, mask: 5}},
			"denies-user":  {0o755, labACL{id: labMember.UID, mask: 5}},
			"denies-group": {0o755, labACL{group: true, id: guestGroup, mask: 5}},
			"masked":       {0o750, labACL{id: labGuest.UID, bits: 5, mask: 2}},
		} {
			add(p.name+"-acl-"+name, func(n *node, d, v string) { n.setACL(at(d, v), acl.mode, acl.entry) })
		}
		add(p.name+"-nfs4", func(n *node, d, v string) { n.denyByNFS4(at(d, v), labMember) })
		hidden := add(p.name+"-unmarked", func(n *node, d, v string) { n.nas.Deny(at(d, v), labMember.UID) })
		hidden.unmarked = !slices.Contains([]string{"above", "root", "archive"}, p.name)
		for i := first; i < len(cases); i++ {
			cases[i].archive = p.name == "archive"
		}
	}
	add("tree-750", func(n *node, d, _ string) {
		for _, rel := range []string{"v1", "v1/dir"} {
			n.own(d+"/"+rel, 0o750)
		}
		n.own(d+"/v1/top", 0o640)
	})
	add("files-nfs4-differ", func(n *node, d, _ string) {
		n.denyByNFS4(d+"/v1/dir/file", labMember)
		n.denyByNFS4(d+"/v1/dir/twin", labGuest)
	})
	return cases
}

func (c accessCase) build(n *node) {
	dataset, vault := "sets/"+c.name, "scratch/"+c.name
	for _, file := range []string{"top", "dir/file", "dir/twin", "dir/deep/leaf"} {
		n.write(dataset+"/v1/"+file, "the content of "+file)
	}
	if c.archive {
		harness.Run(n.t, harness.Command{Program: "tar", Args: []string{"-cf", "v1.tar", "-C", "v1", "."}, Dir: n.nas.BackingPath(dataset)}).Want(n.t, 0)
		n.must(os.Rename(n.nas.BackingPath(dataset, "v1"), n.nas.BackingPath(vault)))
	} else if strings.HasPrefix(c.name, "vault") || strings.HasPrefix(c.name, "target") {
		n.write(vault+"/blob", "a link's target")
		n.write(vault+"/tree/inner", "in a linked directory")
		n.symlink("../../../"+vault+"/blob", dataset+"/v1/link")
		n.symlink(n.nas.Path(vault, "tree"), dataset+"/v1/linked")
	}
	c.restrict(n, dataset, vault)
}

// accessProbe is one attempt, and what the source makes of it.
type accessProbe struct {
	user           harness.User
	op, path, want string
}

// probes asks the source. Whoever can read an archive can read all that is in it.
func (c accessCase) probes(n *node) (probes []accessProbe) {
	refusals := 0
	for _, u := range []harness.User{labStranger, labOwner, labMember, labGuest, labPrimary} {
		for _, rel := range accessTree {
			ops, source := []string{"stat", "read"}, n.nas.Path("sets", c.name, rel)
			if rel == "" || strings.HasSuffix(rel, "/") {
				ops = []string{"list", "stat"}
			}
			if rel == "" {
				ops = ops[:1] // the mount makes this directory up, so only its names are the source's
			}
			if c.archive {
				source = n.nas.BackingPath("scratch", c.name, strings.TrimPrefix(rel, "v1/"))
			}
			if _, err := os.Stat(source); err != nil || c.archive && rel == "" {
				continue
			}
			for _, op := range ops {
				want := labTry(u, op, source)
				if c.archive && (rel != "v1/" || op != "stat") && labTry(u, "read", n.nas.Path("sets", c.name, "v1.tar")) == labRefused {
					want = labRefused
				}
				if want == labRefused {
					refusals++
				}
				if rel == "" && want == labRefused && labTry(u, "stat", source+"/v1") != labRefused {
					continue // a user who has been in a version sees its name; TestUsersShareOneDaemon has those who have not
				}
				probes = append(probes, accessProbe{u, op, path.Join(c.name, rel), want})
			}
		}
	}
	if refusals == 0 || refusals == len(probes) {
		n.t.Fatalf("%s: the source refuses %d of %d attempts, so the case shows nothing", c.name, refusals, len(probes))
	}
	return probes
}

func (n *node) compareAccess(phase string, probes []accessProbe) {
	n.t.Helper()
	var wrong []string
	for _, p := range probes {
		got := strings.TrimPrefix(labTry(p.user, p.op, n.Path(p.path)), "latest ")
		// An empty listing gives away as little as a refusal.
		if got != p.want && (p.want != labRefused || p.op != "list" || got != "") {
			wrong = append(wrong, fmt.Sprintf("user %d, %s %s: %q, but at the source %q", p.user.UID, p.op, p.path, got, p.want))
		}
	}
	if len(wrong) > 0 {
		n.t.Errorf("%s, %d attempts differ:\n%s", phase, len(wrong), strings.Join(wrong[:min(len(wrong), 2)], "\n"))
	}
}

// The source is the oracle: each user tries each path there and through the mount, and must see the same.
func TestAccessMatchesTheSource(t *testing.T) {
	// The slow suite has every case.
	accessTable(t, "750$|640$|file-acl-denies-user|dir-nfs4", "root-750|file-nfs4", "file-unmarked")
}

// accessTable runs, on each kind of daemon, the cases whose names match its pattern.
func accessTable(t *testing.T, sealed, unsealed, server string) {
	t.Helper()
	testenv.NeedRoot(t)
	testenv.NeedProgram(t, "tar")
	for _, variant := range []struct{ name, pattern, config, keys string }{
		{"sealed", sealed, "hot_files = 0\n", ""},
		{"unsealed", unsealed, unsealedConfig, ""},
		{"server", server, "hot_files = 0\n", `access = "server"`},
	} {
		t.Run(variant.name, func(t *testing.T) {
			t.Parallel()
			n := newAccessNode(t, harness.Options{Args: []string{"--log-level", "warn"}})
			n.Config = n.mixedConfig(variant.config, variant.keys)
			n.Start()
			chosen, byModes := regexp.MustCompile(variant.pattern), regexp.MustCompile(`^(above|root|dir|file|archive)-(\d|acl)`)
			for _, c := range accessCases() {
				if !chosen.MatchString(c.name) || c.unmarked && variant.name != "server" {
					continue
				}
				switch {
				case variant.name == "unsealed":
					c.run(n, "main")
				case variant.name == "sealed" && byModes.MatchString(c.name):
					c.run(n, "sealed")
				default:
					c.run(n, servedAnyhow)
				}
			}
		})
	}
}

const servedAnyhow = ""

// run compares the mount with the source at each stage of a version's life, and requires the way in which
// that is served once it is ready. Root reads in between, to fill the kernel's caches.
func (c accessCase) run(n *node, served string) {
	c.build(n)
	probes := c.probes(n)
	warm := func() {
		for _, p := range probes {
			if p.user.UID == labOwner.UID {
				labTry(harness.User{}, p.op, n.Path(p.path))
			}
		}
	}
	if !strings.HasSuffix(c.name, "-744") { // indexing a directory takes the right to search it, too
		n.compareAccess("unstaged", probes)
	}
	warm()
	n.compareAccess("after root read it through", probes)
	staged, err := n.Client.Stage(n.t.Context(), api.StageRequest{Refs: []text.Raw{text.Raw(c.name + "@v1")}}, nil)
	n.must(err)
	// A version gets its own mount only once the kernel has told of the probes' closes.
	if served != servedAnyhow && staged.Versions[0].Served != served {
		n.waitServed(c.name, served, "")
	}
	n.compareAccess("ready", slices.DeleteFunc(slices.Clone(probes), func(p accessProbe) bool { return p.user.UID != labOwner.UID }))
	warm()
	n.compareAccess("ready and warm", probes)
}
