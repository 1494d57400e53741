package archive

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/testkit/testenv"
)

// run returns what a shell line, run in dir, wrote to the file $OUT.
func run(t *testing.T, dir, line string) []byte {
	t.Helper()
	for _, program := range []string{"tar", "bsdtar", "python3", "zip", "zstd", "xz", "bzip2", "7z"} {
		if strings.Contains(" "+line, " "+program+" ") {
			testenv.NeedProgram(t, program)
		}
	}
	out := filepath.Join(t.TempDir(), "out.archive")
	cmd := exec.Command("bash", "-o", "pipefail", "-ec", line)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "OUT="+out, "LC_ALL=C.UTF-8", "TZ=UTC")
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", line, err, output)
	}
	data, err := os.ReadFile(out)
	check(t, err)
	return data
}

func python(code string) string {
	return "python3 - <<'END'\nimport io, os, shutil, struct, tarfile, zipfile, zlib\nout = os.environ['OUT']\n" + code + "\nEND"
}

func TestRealWriters(t *testing.T) {
	dir, long := t.TempDir(), strings.Repeat("d", 120)+"/"+strings.Repeat("n", 255)
	at := func(name string) string { return filepath.Join(dir, name) }
	mtime := time.Date(2021, 3, 4, 5, 6, 8, 0, time.UTC)
	files := map[string]string{"a/b/text": "hello", "empty": "", "noise": noise(100_001), "größe 日本\\x": "wide", long: "long", "sparse": "head"}
	for name, data := range files {
		check(t, errors.Join(os.MkdirAll(filepath.Dir(at(name)), 0o755), os.WriteFile(at(name), []byte(data), 0o600)))
	}
	sparse, err := os.OpenFile(at("sparse"), os.O_WRONLY, 0)
	check(t, err)
	_, err = sparse.WriteAt([]byte("middle"), 1<<20)
	check(t, errors.Join(err, sparse.Truncate(2<<20), sparse.Close()))
	files["sparse"] += strings.Repeat("\x00", 1<<20-4) + "middle" + strings.Repeat("\x00", 1<<20-6)
	check(t, errors.Join(os.Link(at("noise"), at("twin")), os.Symlink(long, at("link")), os.Mkdir(at("void"), 0o755)))
	files["twin"] = files["noise"]
	for name := range files {
		check(t, errors.Join(os.Chmod(at(name), 0o750), os.Chtimes(at(name), mtime, mtime)))
	}

	for name, line := range map[string]string{
		"gnu":              `tar -cf "$OUT" .`,
		"gnu sparse":       `tar -cSf "$OUT" .`,
		"gnu labelled":     `tar -cf "$OUT" -V label -g "$OUT.snar" .`,
		"pax sparse 0.0":   `tar -cSf "$OUT" -H pax --sparse-version=0.0 .`,
		"pax sparse 0.1":   `tar -cSf "$OUT" -H pax --sparse-version=0.1 .`,
		"pax sparse 1.0":   `tar -cSf "$OUT" -H pax --pax-option=comment=global .`,
		"gnu gzip":         `tar -czf "$OUT" *`,
		"gnu zstd":         `tar -cf - . | zstd --long >"$OUT"`,
		"gnu xz":           `tar -cf - . | xz -1 >"$OUT"`,
		"xz blocks":        `tar -cf - . | xz -T2 --block-size=300k --x86 --lzma2=preset=0 >"$OUT"`,
		"gnu bzip2":        `tar -cjf "$OUT" .`,
		"7z":               `7z a -t7z -snl -mx1 "$OUT" .`,
		"7z not solid":     `7z a -t7z -snl -mx1 -ms=off -mhc=off "$OUT" .`,
		"7z stored":        `7z a -t7z -snl -mx0 "$OUT" .`,
		"7z lzma bcj2":     `7z a -t7z -snl -mx1 -m0=lzma -mf=bcj2 "$OUT" .`,
		"7z ppmd delta":    `7z a -t7z -snl -mx1 -m0=ppmd -mf=delta:2 "$OUT" .`,
		"7z deflate64":     `7z a -t7z -snl -m0=deflate64 -mx1 "$OUT" .`,
		"bsdtar 7z":        `bsdtar --format 7zip -cf "$OUT" .`,
		"zip deflate64":    `7z a -tzip -snl -mm=deflate64 -mx1 "$OUT" .`,
		"zip lzma":         `7z a -tzip -snl -mm=lzma -mx1 "$OUT" .`,
		"bsdtar":           `bsdtar -cf "$OUT" .`,
		"bsdtar gzip pipe": `bsdtar -czf - . | cat >"$OUT"`,
		"bsdtar zstd pipe": `bsdtar --zstd -cf - . | cat >"$OUT"`,
		"bsdtar zip":       `bsdtar --format zip -cf "$OUT" .`,
		"bsdtar zip pipe":  `bsdtar --format zip -cf - . | cat >"$OUT"`,
		"zip":              `zip -qry "$OUT" .`,
		"zip stored":       `zip -qry0 "$OUT" .`,
		"zip pipe":         `zip -qr - . | cat >"$OUT"`, // Info-ZIP cannot write a link to a pipe
		"zip64":            `zip -qry -fz "$OUT" .`,
		"python tar":       python(`with tarfile.open(out, 'w') as t: t.add('.')`),
		"python gnu gzip":  python(`with tarfile.open(out, 'w:gz', format=tarfile.GNU_FORMAT) as t: t.add('.')`),
		"python zip":       python(`os.rename(shutil.make_archive(out, 'zip'), out)`),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			all, err := collect(t, run(t, dir, line), Options{Warn: func(s string) {
				// Info-ZIP marks names as UTF-8 only where the locale en_US.UTF-8 is installed.
				if unmarked := strings.HasPrefix(line, "zip ") && strings.Contains(s, "zip_encoding"); !unmarked {
					t.Error(s)
				}
			}})
			check(t, err)
			byPath := map[string]entry{}
			for _, e := range all {
				byPath[e.Path] = e
				if e.LinkTo != "" {
					byPath[e.Path] = byPath[e.LinkTo]
				}
			}
			for path, data := range files {
				if e := byPath[path]; e.data != data || e.Mode != unix.S_IFREG|0o750 || !e.Mtime.Equal(mtime) {
					t.Errorf("%q: %d bytes, %+v", path, len(e.data), e.Member)
				}
			}
			if e := byPath["link"]; name == "python zip" || name == "zip pipe" {
				if e.data != files[long] {
					t.Errorf("the followed link has %q", e.data)
				}
			} else if e.Target != long || e.Mode&unix.S_IFMT != unix.S_IFLNK {
				t.Errorf("link: %+v", e.Member)
			}
			delete(byPath, "")
			if byPath["void"].Mode&unix.S_IFMT != unix.S_IFDIR || len(byPath) != len(files)+5 {
				t.Errorf("wrong members: %v", all)
			}
			if direct := byPath["a/b/text"].Offset >= 0; !direct && (name == "gnu" || name == "bsdtar" || name == "zip stored") {
				t.Error("no offset for content that lies verbatim")
			}
		})
	}
}

func TestUnusualArchives(t *testing.T) {
	for name, c := range map[string]struct{ line, want string }{
		"v7":             {`printf x >f; tar -H v7 -cf "$OUT" f`, `f "x"`},
		"appended":       {`printf 1 >f; tar -cf "$OUT" f; printf 2 >f; tar -rf "$OUT" f`, `f "1"; f "2"`},
		"empty tar":      {`tar -cf "$OUT" -T /dev/null`, ``},
		"empty zip":      {python(`zipfile.ZipFile(out, 'w').close()`), ``},
		"zip stdin":      {`printf x | zip -q "$OUT" -`, `- "x"`},
		"comment":        {`printf x >f; echo about | zip -qz "$OUT" f`, `f "x"`},
		"lzma zip":       {python(`with zipfile.ZipFile(out, 'w', zipfile.ZIP_LZMA) as z: z.writestr('f', 'x')`), `f "x"`},
		"prefix":         {`printf x >f; zip -q z f; cat /bin/true z.zip >"$OUT"`, `f "x"`},
		"prefix zip64":   {`printf x >f; zip -q -fz z f; cat /bin/true z.zip >"$OUT"`, `f "x"`},
		"prefix counted": {`printf x >f; zip -q z f; cat /bin/true z.zip >"$OUT"; zip -qA "$OUT"`, `f "x"`},
		"empty 7z":       {`printf x >f; 7z a z.7z f; 7z d z.7z f; mv z.7z "$OUT"`, ``},
		"bzip2 zip":      {python(`with zipfile.ZipFile(out, 'w', zipfile.ZIP_BZIP2) as z: z.writestr('f', 'x')`), `f "x"`},
		"directory out of order": {python(`with zipfile.ZipFile(out, 'w') as z:
    z.writestr('b', '1'); z.writestr('a', '2'); z.filelist.reverse()`), `b "1"; a "2"`},
		"unicode extra": {python(`i = zipfile.ZipInfo('_'); n = '日'.encode()
i.extra = struct.pack('<HHBI', 0x7075, 5 + len(n), 1, zlib.crc32(b'_')) + n
with zipfile.ZipFile(out, 'w') as z: z.writestr(i, 'x')`), `日 "x"`},
	} {
		t.Run(name, func(t *testing.T) { expectMembers(t, run(t, t.TempDir(), c.line), Options{}, c.want) })
	}
}

func TestGlobalHeadersAndDevices(t *testing.T) {
	all, err := collect(t, run(t, t.TempDir(), python(`
with tarfile.open(out, 'w', pax_headers={'uid': '7', 'mtime': '100.5'}) as t:
    i = tarfile.TarInfo('null'); i.type = tarfile.CHRTYPE; i.devmajor, i.devminor = 1, 3; t.addfile(i)
    i = tarfile.TarInfo('fifo'); i.type = tarfile.FIFOTYPE; i.uid = 1 << 30; t.addfile(i)`)), Options{})
	check(t, err)
	if e := all[0]; e.UID != 7 || e.Mtime.UnixMilli() != 100_500 || e.Mode != unix.S_IFCHR|0o644 || e.Rdev != unix.Mkdev(1, 3) {
		t.Errorf("%+v", e.Member)
	}
	if e := all[1]; e.UID != 1<<30 || e.Mode != unix.S_IFIFO|0o644 {
		t.Errorf("%+v", e.Member)
	}
}

func TestRefusedArchives(t *testing.T) {
	for name, c := range map[string]struct{ line, want string }{
		"encrypted":       {`printf x >f; zip -qP secret "$OUT" f`, `"f" is encrypted`},
		"ppmd zip":        {`seq 999 >f; 7z a -tzip -mm=PPMd "$OUT" f`, "PPMd"},
		"locked 7z":       {`printf x >f; 7z a -t7z -psecret "$OUT" f`, "is encrypted"},
		"locked 7z names": {`printf x >f; 7z a -t7z -psecret -mhe "$OUT" f`, "is encrypted"},
		"wide zstd":       {`tar -c -T /dev/null | zstd --long=30 >"$OUT"`, "--long=29 or less"},
		"overlap":         {python(`with zipfile.ZipFile(out, 'w') as z: z.writestr('f', 'x'); z.filelist *= 2`), "overlaps"},
		"lzma":            {`tar -c -T /dev/null | xz -0 -F lzma >"$OUT"`, "compressed with lzma"},
		"rar":             {`printf 'Rar!\x1a\x07\x01' >"$OUT"`, "a RAR archive"},
		"split zip":       {`seq 20000 >f; zip -q0 -s 64k s.zip f; mv s.zip "$OUT"`, "one part of several"},
		"gzip no tar":     {`seq 1000 | gzip >"$OUT"`, "not a tar"},
		"sparse":          {`truncate -s 2G f; tar -cSf "$OUT" f`, "expands to more than"},
		"sparse tar":      {`truncate -s 2G f.tar; tar -cSf "$OUT" f.tar`, "expands to more than"},
		"padding":         {`head -c 64M /dev/zero | zstd >z; for i in $(seq 17); do cat z; done >"$OUT"`, "expands to more than"},
	} {
		t.Run(name, func(t *testing.T) {
			expectError(t, run(t, t.TempDir(), c.line), Options{MaxExpansion: 100, ExpandNested: true}, c.want)
		})
	}
}
