package e2e

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
)

// tarMember is a regular file unless it has a kind. The text of a link is its target.
type tarMember struct {
	name, text string
	kind       byte
}

func tarText(t *testing.T, members ...tarMember) string {
	t.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, m := range members {
		header, content := tar.Header{Name: m.name, Typeflag: m.kind, Mode: 0o755, Linkname: m.text}, ""
		if m.kind == 0 {
			header.Typeflag, header.Linkname, header.Size, content = tar.TypeReg, "", int64(len(m.text)), m.text
		}
		succeed(t, w.WriteHeader(&header))
		_, err := w.Write([]byte(content))
		succeed(t, err)
	}
	succeed(t, w.Close())
	return out.String()
}

// archivePath is where a test writes version v1 of a dataset as an archive.
func (n *node) archivePath(dataset, extension string) string {
	n.t.Helper()
	succeed(n.t, os.MkdirAll(filepath.Dir(n.source(dataset)), 0o755))
	return n.source(dataset) + extension
}

func (n *node) layArchive(dataset, extension, content string) {
	n.t.Helper()
	succeed(n.t, os.WriteFile(n.archivePath(dataset, extension), []byte(content), 0o644))
}

// packWith runs a shell line in dir, with the archive to write as $0.
func packWith(t testing.TB, line, dir, archive string) {
	t.Helper()
	testenv.NeedProgram(t, strings.Fields(line)[0])
	if strings.Contains(line, "zstd") {
		testenv.NeedProgram(t, "zstd")
	}
	harness.Run(t, harness.Command{Program: "sh", Args: []string{"-c", line, archive}, Dir: dir}).Want(t, 0)
}

func TestArchiveOfEachToolHasTheTreesDigest(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	tree := n.source("tree")
	files := map[string]string{
		"a": "1", "empty": "", "large": noise(1, 2<<20+9), "é ü/" + strings.Repeat("long", 50): "2",
		"sparse": "start", "shard.tar": tarText(t, tarMember{name: "inner", text: "3"}),
	}
	layFiles(t, tree, files)
	succeed(t, os.Truncate(tree+"/sparse", 3<<20), os.Link(tree+"/a", tree+"/hard"), os.Symlink("a", tree+"/soft"), os.Mkdir(tree+"/hollow", 0o755))
	files["sparse"] += strings.Repeat("\x00", 3<<20-5)
	files["hard"], files["soft"] = "1", "1"
	digest := n.stage("tree").Digest
	for _, c := range []struct{ name, extension, line string }{
		{"gnu", ".tar", `tar --format=gnu --sparse -cf "$0" .`},
		{"pax", ".tar.gz", `tar --format=pax --sparse -czf "$0" *`},
		{"zstd", ".tar.zst", `tar -c . | zstd -q >"$0"`},
		{"streams", ".tar.gz", `tar -c . | split -b 1M --filter=gzip >"$0"`},
		{"bsdtar", ".tgz", `bsdtar -czf "$0" .`},
		{"zip", ".zip", `zip -qry "$0" .`},
		{"zip64", ".zip", `zip -qry0 -fz "$0" .`},
	} {
		t.Run(c.name, func(t *testing.T) {
			n := n.in(t)
			packWith(t, c.line, tree, n.archivePath(c.name, c.extension))
			status := n.stage(c.name, "--expect", digest)
			wantSame(t, "origin", status.Origin, "archive")
			wantSame(t, "path", string(status.Path), n.mounted(c.name))
			n.nas.Reset()
			wantOnlyFiles(t, n.mounted(c.name), files)
			wantSame(t, "requests after stage", n.nas.Counts().Total(), 0)
		})
	}
}

func TestArchiveAsTheSourceOfMount(t *testing.T) {
	t.Parallel()
	dir := testenv.TempDir(t)
	succeed(t, testtree.Random{Seed: 11, Entries: 30, NoSpecial: true}.Write(dir+"/tree"))
	for extension, line := range map[string]string{
		".tar": `tar --format=pax -Scf "$0" .`, ".tar.gz": `tar --format=pax -Sc . | gzip -1 >"$0"`, ".tar.zst": `tar --format=pax -Sc . | zstd -q >"$0"`,
	} {
		t.Run(extension, func(t *testing.T) {
			packWith(t, line, dir+"/tree", dir+"/a"+extension)
			d := harness.Start(t, harness.Options{Single: dir + "/a" + extension})
			// The root is shown before any member is read, so it has the archive file's time.
			file, err := os.Stat(dir + "/a" + extension)
			succeed(t, err)
			succeed(t, os.Chtimes(dir+"/tree", file.ModTime(), file.ModTime()), testtree.Compare(dir+"/tree", d.Mount))
			awaitLogLine(t, d, "all is local", 1)
		})
	}
	t.Run(".zip", func(t *testing.T) {
		files := map[string]string{"a/b": "1", "c": noise(1, 100_000)}
		layFiles(t, dir+"/plain", files)
		packWith(t, `zip -qr "$0" .`, dir+"/plain", dir+"/a.zip")
		wantOnlyFiles(t, harness.Start(t, harness.Options{Single: dir + "/a.zip"}).Mount, files)
	})
}

func TestArchiveOddForms(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	large := noise(1, 2<<20+1)
	for name, c := range map[string]struct {
		members []tarMember
		want    map[string]string
	}{
		"repeated": {
			[]tarMember{{name: "a", text: "old"}, {name: "b", text: large}, {name: "c", text: "old"}, {name: "./a", text: "newer"}, {name: "b", text: "small"}, {name: "c", text: large}},
			map[string]string{"a": "newer", "b": "small", "c": large},
		},
		"parents": {
			[]tarMember{{name: "x/y/z", text: "1"}, {name: "x/", kind: tar.TypeDir}, {name: "/rooted//f", text: "2"}},
			map[string]string{"x/y/z": "1", "rooted/f": "2"},
		},
		"relinked": {
			[]tarMember{{name: "a", text: "old"}, {"d/b", "a", tar.TypeLink}, {name: "a", text: "new"}, {"c", "./a", tar.TypeLink}},
			map[string]string{"a": "new", "d/b": "old", "c": "new"},
		},
		"retyped": {
			[]tarMember{{name: "a", text: "file"}, {name: "a/", kind: tar.TypeDir}, {name: "a/b", text: "1"}, {name: "c/", kind: tar.TypeDir}, {name: "c", text: "2"}},
			map[string]string{"a/b": "1", "c": "2"},
		},
		"empty": {},
	} {
		t.Run(name, func(t *testing.T) {
			n := n.in(t)
			n.layArchive(name, ".tar", tarText(t, c.members...))
			layFiles(t, n.source(name+"-tree"), c.want)
			succeed(t, os.MkdirAll(n.source(name+"-tree"), 0o755))
			status, tree := n.stage(name), n.stage(name+"-tree")
			wantOnlyFiles(t, n.mounted(name), c.want)
			wantSame(t, "digest", status.Digest, tree.Digest)
			wantSame(t, "local bytes", status.LocalBytes, status.Bytes)
		})
	}
	a, errA := os.Stat(n.mounted("relinked", "a"))
	c, errC := os.Stat(n.mounted("relinked", "c"))
	succeed(t, errA, errC)
	wantSame(t, "a hard link is the same file", os.SameFile(a, c), true)
}

func TestArchiveNestedTarsAreExpandedOnRequest(t *testing.T) {
	t.Parallel()
	nas := testnas.New(t, testnas.Options{Client: testnas.Uncached})
	deep := tarText(t, tarMember{name: "deep", text: "3"})
	class := tarText(t, tarMember{name: "1.jpg", text: "1"}, tarMember{name: "deeper.tar", text: deep})
	layFiles(t, nas.Backing, map[string]string{"d/v1.tar": tarText(t, tarMember{name: "n01.tar", text: class}, tarMember{name: "labels", text: "2"})})
	want := map[string]string{"n01/1.jpg": "1", "n01/deeper.tar": deep, "labels": "2"}
	d := harness.Start(t, harness.Options{Config: fmt.Sprintf("[[source]]\npath = %q\nexpand_nested = true\n", nas.Path("{dataset}/{version}"))})
	wantOnlyFiles(t, d.Stage("d@v1"), want)

	single := harness.Start(t, harness.Options{Single: nas.Path("d/v1.tar")})
	wantOnlyFiles(t, single.Mount, map[string]string{"n01.tar": class, "labels": "2"})
	awaitLogLine(t, single, "all is local", 1)
	single.Args = []string{"--expand-nested"}
	single.Restart()
	wantOnlyFiles(t, single.Mount, want)
}

func TestArchiveThatIsInvalidIsNeverReady(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	plain := testenv.TempDir(t)
	layFiles(t, plain, map[string]string{"a": noise(1, 50_000), "b": noise(2, 50_000)})
	whole := tarText(t, tarMember{name: "a", text: "1"}, tarMember{name: "b", text: noise(1, 5000)})
	for _, c := range []struct{ name, extension, content, line, phrase string }{
		{"cut", ".tar", whole[:3000], "", "truncated"},
		{"cut-between", ".tar", whole[:1024], "", "truncated"},
		{"cut-gzip", ".tar.gz", "", `tar -cz . | head -c 70000 >"$0"`, "truncated"},
		{"cut-zstd", ".tar.zst", "", `tar -c . | zstd | head -c 70000 >"$0"`, "truncated"},
		{"cut-zip", ".zip", "", `zip -qr - . | head -c 70000 >"$0"`, "truncated"},
		{"locked", ".zip", "", `zip -qr -P word "$0" .`, "encrypted"},
		{"climbs", ".tar", tarText(t, tarMember{name: "a"}, tarMember{name: "../out", text: "x"}), "", "outside"},
		{"through", ".tar", tarText(t, tarMember{name: "a"}, tarMember{"l", plain, tar.TypeSymlink}, tarMember{name: "l/out", text: "x"}), "", "no directory"},
		{"dangling", ".tar", tarText(t, tarMember{name: "a"}, tarMember{"b", "absent", tar.TypeLink}), "", "hard link"},
		{"huge", ".tar", "", `truncate -s 100G huge && tar -Scf "$0" huge && rm huge`, "limit"},
	} {
		t.Run(c.name, func(t *testing.T) {
			n := n.in(t)
			n.layArchive(c.name, c.extension, c.content)
			if c.line != "" {
				succeed(t, os.Remove(n.archivePath(c.name, c.extension)))
				packWith(t, c.line, plain, n.archivePath(c.name, c.extension))
			}
			n.Run("stage", c.name+"@v1").Want(t, 1, c.phrase, n.nas.Path("sets", c.name, "v1"+c.extension))
			wantSame(t, "state", n.status(c.name).State, api.Failed)
			if entries, err := os.ReadDir(n.mounted(c.name)); err == nil {
				t.Errorf("a reader is shown %d entries, and no error", len(entries))
			}
		})
	}
	wantOnlyFiles(t, plain, map[string]string{"a": noise(1, 50_000), "b": noise(2, 50_000)})
	n.layArchive("cut", ".tar", whole)
	wantSame(t, "state once it is copied whole", n.stage("cut").State, api.Ready)
}

// A later member can replace an earlier one, so a reader waits for the archive's end.
func TestArchiveReaderWaitsForTheLastMember(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	n.layArchive("d", ".tar", tarText(t, tarMember{name: "a", text: "old"}, tarMember{name: "pad", text: noise(1, 20<<20)}, tarMember{name: "a", text: "new"}))
	reached, release := n.holdReads(func(_ string, offset int64) bool { return offset > 19<<20 })
	n.stage("d", "--no-wait")
	harness.Eventually(t, "the archive's end to be asked for", reached)
	read := make(chan string, 1)
	go func() {
		data, err := os.ReadFile(n.mounted("d", "a"))
		read <- fmt.Sprint(string(data), " ", err)
	}()
	n.Run("stage", "d@v1", "--timeout", "300ms").Want(t, 5)
	release()
	wantSame(t, "what the reader got", <-read, "new <nil>")
	n.stage("d")
	if bytes := n.nas.Counts().BytesRead; bytes > 21<<20 {
		t.Errorf("%d bytes were read from an archive of 20 MiB", bytes)
	}
}

func TestArchiveTooBigForTheCacheReadsThrough(t *testing.T) {
	t.Parallel()
	for extension, line := range map[string]string{".tar": `tar -cf "$0" .`, ".tar.zst": `tar -c . | zstd -q >"$0"`} {
		n, tree := startNode(t, unsealedConfig, "--capacity", "8MiB"), testenv.TempDir(t)
		flat := testtree.Flat{Files: 12, Size: 1 << 20}
		succeed(t, flat.Write(tree))
		packWith(t, line, tree, n.archivePath("d", extension))
		n.Run("stage", "d@v1").Want(t, 4, "does not fit")
		status := n.stage("d", "--partial")
		wantSame(t, "state", status.State, api.Partial)
		wantSame(t, "bytes", status.Bytes, flat.Bytes())
		succeed(t, flat.CheckFile(n.mounted("d"), 0), flat.CheckAll(n.mounted("d")))
	}
}

// flipByteIn damages a file in place.
func flipByteIn(t *testing.T, path string, offset int64) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	succeed(t, err)
	b := make([]byte, 1)
	_, err = f.ReadAt(b, offset)
	succeed(t, err)
	_, err = f.WriteAt([]byte{^b[0]}, offset)
	succeed(t, err, f.Close())
}

func TestArchiveRepairsADamagedCache(t *testing.T) {
	t.Parallel()
	n, tree := startNode(t, unsealedConfig), testenv.TempDir(t)
	flat := testtree.Flat{Files: 5, Size: 40_000}
	succeed(t, flat.Write(tree))
	for _, c := range [][3]string{{"read-tar", ".tar", ""}, {"read-gz", ".tar.gz", "z"}, {"verify-gz", ".tar.gz", "z"}} {
		packWith(t, `tar -c`+c[2]+`f "$0" .`, tree, n.archivePath(c[0], c[1]))
		n.stage(c[0])
	}
	segments, err := fs.Glob(os.DirFS(n.CacheDir), "gen/*/seg-*")
	succeed(t, err)
	for _, segment := range segments {
		flipByteIn(t, filepath.Join(n.CacheDir, segment), 100)
	}
	succeed(t, flat.CheckAll(n.mounted("read-tar")), flat.CheckAll(n.mounted("read-gz")))
	if damaged := n.Metric("stagefs_damaged_reads_total"); damaged < 2 {
		t.Errorf("%v reads met the damage", damaged)
	}
	repaired := harness.JSON[api.Verified](t, n.Run("verify", "verify-gz@v1", "--repair", "--json").Want(t, 0))
	if repaired.Repaired == 0 {
		t.Errorf("nothing was repaired: %+v", repaired)
	}
	for _, name := range []string{"read-tar", "read-gz", "verify-gz"} {
		n.stage(name)
		n.Run("verify", name+"@v1").Want(t, 0)
	}
}

func TestArchiveAccessFollowsTheFile(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t)
	n := startNode(t, "")
	n.layArchive("d", ".tar", tarText(t, tarMember{name: "a", text: "1"}))
	succeed(t, os.Chown(n.archivePath("d", ".tar"), 4101, 4200), os.Chmod(n.archivePath("d", ".tar"), 0o640))
	member, outsider := harness.User{UID: 4102, GID: 4200}, harness.User{UID: 4103, GID: 4103}
	n.RunAs(outsider, "stage", "d@v1").Want(t, 6)
	n.RunAs(member, "stage", "d@v1").Want(t, 0)
	cat := func(user harness.User) harness.Result {
		return harness.Run(t, harness.Command{Program: "cat", Args: []string{n.mounted("d", "a")}, User: &user})
	}
	wantSame(t, "content", cat(member).Want(t, 0).Stdout, "1")
	cat(outsider).Want(t, 1)
}
