package archive

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestSplit(t *testing.T) {
	for name, want := range map[string]string{
		"v3.tar.gz": "v3", "v1.2.tar": "v1.2", "a/b.tzst": "a/b", "v.zip": "v",
		"V.TAR.GZ": "V", "v.Tar.Xz": "v", "v.7z.001": "v", "v.z01": "v", "v.tar.gz.part-aa": "v", "v.tgz.ab": "v", "v.rar": "v", "v.part02.rar": "v",
		"v.tar.gz.part": "", "v.zip.partial": "", "v.tar.1": "", "v.tar.2024": "", "v.tar.md5": "", "v.tar.sh": "", "v.001": "",
		"v3": "", "v.gz": "", ".tar": "", "a/.tgz": "", "..tar": "", "a/...tar": "",
	} {
		if stem, ok := Split(name); stem != want || ok != (want != "") {
			t.Errorf("Split(%q) = %q, %v", name, stem, ok)
		}
	}
}

func TestNames(t *testing.T) {
	for format, file := range everyFormat(t, "PK\x03\x04", "0", "./", "", "/abs//f", "1", "./x/../y", "2", "abs/", "", "__MACOSX/._y", "3") {
		t.Run(format, func(t *testing.T) {
			expectMembers(t, file, Options{}, "PK\x03\x04"+` "0"; /; abs/f "1"; y "2"; abs/; __MACOSX/._y "3"`)
		})
	}
	for name, want := range map[string]string{
		"../f": `"../f" lies outside`, "/a/../../f": "lies outside", ".": "no name", "a/" + strings.Repeat("n", 256): "over 255 bytes",
	} {
		for _, file := range everyFormat(t, name, "x") {
			expectError(t, file, Options{}, want)
		}
	}
	expectError(t, zipOf(t, zip.Store, "a\x00b", ""), Options{}, "NUL")
	expectError(t, zipOf(t, zip.Store, `a\..\..\b`, ""), Options{}, "lies outside")
	expectError(t, tarOf(t, "f", "=>../g"), Options{}, `hard link "f"`)
}

func TestWindowsZip(t *testing.T) {
	all := expectMembers(t, zipOf(t, zip.Deflate, `dir\`, "", "dir\\gr\x94\xe1e\xfe", "1", "größe", "2"), Options{}, `dir/; dir/größe■ "1"; größe "2"`)
	if all[0].Mode != unix.S_IFDIR|0o755 || all[1].Mode != unix.S_IFREG|0o644 {
		t.Errorf("modes %o, %o", all[0].Mode, all[1].Mode)
	}
}

func TestConcatenated(t *testing.T) {
	a, b := tarOf(t, "a", "1"), tarOf(t, "b", "2")
	both := slices.Concat(a, make([]byte, 3*blockSize), b)
	expectMembers(t, both, Options{}, `a "1"; b "2"`)
	for _, pack := range []func(testing.TB, []byte) []byte{gzipOf, zstdOf, xzOf, bzip2Of} {
		first, second := pack(t, both[:700]), pack(t, both[700:])
		for _, padding := range []int{0, 1, 2, 3, 4, 5, 999} {
			file := slices.Concat(first, second, make([]byte, padding))
			if detect(file) == xzTar && padding%4 != 0 { // its format asks for padding in fours
				expectError(t, file, Options{}, "damaged")
				continue
			}
			expectMembers(t, file, Options{Warn: func(s string) { t.Error(s) }}, `a "1"; b "2"`)
		}
		for _, cut := range []int{1, 3, 4, 5, 12} {
			expectError(t, slices.Concat(pack(t, a), pack(t, b)[:cut]), Options{}, "truncated")
		}
		expectError(t, append(first, "something else entirely"...), Options{}, "truncated")
	}
	skippable := []byte("\x50\x2a\x4d\x18\x01\x00\x00\x00!")
	expectMembers(t, append(skippable, zstdOf(t, a)...), Options{}, `a "1"`)
	expectError(t, slices.Concat(a, []byte(noise(blockSize)), b), Options{}, "damaged")
	expectError(t, slices.Concat(zipOf(t, zip.Store, "a", "1"), zipOf(t, zip.Store, "b", "2")), Options{}, "joined")
}

func TestEveryTruncation(t *testing.T) {
	inner := string(zipOf(t, zip.Store, "inner", "x"))
	for format, file := range everyFormat(t, "a", noise(600), strings.Repeat("n", 200), "x", "b.zip", inner, "c", "") {
		for size := range len(file) {
			if _, err := collect(t, file[:size], Options{}); err == nil || size > 0 && !strings.Contains(err.Error(), "truncated") {
				t.Fatalf("%s cut to %d of %d bytes: %v", format, size, len(file), err)
			}
		}
	}
}

func TestDamageNeverPasses(t *testing.T) {
	for format, file := range everyFormat(t, "a", noise(100), "b", strings.Repeat("text ", 40)) {
		if format == "tar" { // has no checksum of content
			continue
		}
		want, err := collect(t, file, Options{})
		check(t, err)
		for i := range file {
			damaged := slices.Clone(file)
			damaged[i] ^= 4
			got, err := collect(t, damaged, Options{})
			if err == nil && !slices.EqualFunc(got, want, func(a, b entry) bool { return a.Path == b.Path && a.data == b.data }) {
				t.Errorf("%s with byte %d damaged reads as %v", format, i, got)
			}
			unread := Walk(t.Context(), bytes.NewReader(damaged), int64(len(file)), Options{}, func(*Member, io.Reader) error { return nil })
			if (unread == nil) != (err == nil) {
				t.Errorf("%s with byte %d damaged: %v when read, %v when skipped", format, i, err, unread)
			}
		}
	}
}

func TestZeroFilledTailWarns(t *testing.T) {
	var warnings []string
	file := append(tarOf(t, "a", "1"), make([]byte, 2*maxPadding)...)
	expectMembers(t, file, Options{Warn: func(s string) { warnings = append(warnings, s) }}, `a "1"`)
	if len(warnings) != 1 || !strings.Contains(warnings[0], "copied in full") {
		t.Errorf("warnings: %q", warnings)
	}
}

func TestMemberLimit(t *testing.T) {
	for _, file := range everyFormat(t, "a", "1", "b", "2") {
		expectMembers(t, file, Options{MaxMembers: 2, MaxExpansion: 1}, `a "1"; b "2"`)
		expectError(t, file, Options{MaxMembers: 1}, "more than 1 members")
	}
}

func TestNested(t *testing.T) {
	inner := tarOf(t, "f", "1", "g", "=>f", "deep.tar", string(tarOf(t, "h", "2")))
	outer := tarOf(t, "d/n1.tar", string(inner), "n2.tgz", string(gzipOf(t, tarOf(t, "./", "", "f", "3"))),
		"e/n3.tar", "=>d/n1.tar", "._n1.tar", "attributes", "note.tar", "text")
	want := `d/n1/; d/n1/f "1"; d/n1/g => d/n1/f; d/n1/deep.tar "h` + strings.Repeat(`\x00`, 19) + `"; n2/; n2/; n2/f "3"; ` +
		`e/n3 -> ../d/n1; ._n1.tar "attributes"; note.tar "text"`
	var warnings []string
	nested := Options{ExpandNested: true, Warn: func(s string) { warnings = append(warnings, s) }}
	all := expectMembers(t, outer, nested, want)
	if all[0].Mode != unix.S_IFDIR|0o755 || all[1].Offset < 0 || len(warnings) != 1 {
		t.Errorf("%+v, %+v, warnings %q", all[0].Member, all[1].Member, warnings)
	}
	expectMembers(t, zstdOf(t, outer), nested, want)
	expectMembers(t, zipOf(t, zip.Store, "n.tar", string(tarOf(t, "f", "1"))), nested, `n/; n/f "1"`)
	if all, err := collect(t, outer, Options{}); err != nil || len(all) != 5 {
		t.Errorf("without ExpandNested: %v, %v", all, err)
	}
	expectError(t, tarOf(t, "n.tar", string(inner[:1024])), nested, `in "n.tar"`)
	expectError(t, tarOf(t, "n.tar", string(tarOf(t, "../f", "1"))), nested, "lies outside")
}

type readerAt func(p []byte, offset int64) (int, error)

func (f readerAt) ReadAt(p []byte, offset int64) (int, error) { return f(p, offset) }

func discard(_ *Member, content io.Reader) error {
	_, err := io.Copy(io.Discard, content)
	return err
}

func TestOthersErrorsPassThrough(t *testing.T) {
	failure := fmt.Errorf("connection lost: %w", io.EOF)
	inner := gzipOf(t, tarOf(t, "big", noise(fileChunk+1000)))
	for format, file := range everyFormat(t, "n.tgz", string(inner), "last", "x") {
		for _, cause := range []error{failure, io.EOF} {
			for failing := 1; ; failing++ {
				reads := 0
				err := Walk(t.Context(), readerAt(func(p []byte, offset int64) (int, error) {
					reads++
					if reads == failing {
						return 0, cause
					}
					return bytes.NewReader(file).ReadAt(p, offset)
				}), int64(len(file)), Options{ExpandNested: true}, discard)
				if reads < failing {
					check(t, err)
					break
				}
				if err == nil || errors.Is(err, ErrInvalid) || cause == failure && !errors.Is(err, failure) {
					t.Fatalf("%s, read %d fails with %q: %v", format, failing, cause, err)
				}
			}
		}
		err := Walk(t.Context(), bytes.NewReader(file), int64(len(file)), Options{}, func(*Member, io.Reader) error { return failure })
		if !errors.Is(err, failure) || errors.Is(err, ErrInvalid) {
			t.Errorf("%s, the visitor fails: %v", format, err)
		}
	}
}

func manyFiles(count, size int) (pairs []string) {
	data := noise(count * size)
	for i := range count {
		pairs = append(pairs, fmt.Sprintf("train/n%04d/%08d.jpg", i/1000, i), data[i*size:][:size])
	}
	return pairs
}

func TestManyMembersFewReads(t *testing.T) {
	const count = 70_000 // more than a zip holds without zip64
	pairs := manyFiles(count, 10)
	for format, file := range map[string][]byte{"tar": tarOf(t, pairs...), "zip": zipOf(t, zip.Store, pairs...)} {
		reads, members := 0, 0
		check(t, Walk(t.Context(), readerAt(func(p []byte, offset int64) (int, error) {
			reads++
			return bytes.NewReader(file).ReadAt(p, offset)
		}), int64(len(file)), Options{}, func(*Member, io.Reader) error { members++; return nil }))
		if members != count || reads > len(file)/fileChunk+5 {
			t.Errorf("%s: %d members in %d reads of %d bytes in all", format, members, reads, len(file))
		}
	}
}

func TestZipWithWrappedOffsets(t *testing.T) {
	// The directory lies 4 GiB further on than the zip says.
	const gap = 1 << 32
	file := zipOf(t, zip.Store, "a", "1", "b", "2")
	cut := int64(bytes.Index(file, []byte(centralMagic)))
	end, err := zipLayout{size: int64(len(file)) + gap, startsAsZip: true, r: readerAt(func(p []byte, offset int64) (int, error) {
		clear(p)
		copy(p[cut+gap-offset:], file[cut:])
		return len(p), nil
	})}.findEnd()
	if err != nil || !end.wrapped || end.start != cut+gap {
		t.Fatalf("%+v, %v", end, err)
	}
	copy(file[cut+42:], "\x00\x00\x00\xf0") // the first member's offset
	end.start = cut
	directory, err := newWalker(t.Context(), 1, Options{}, nil).readZipDirectory(bytes.NewReader(file), end)
	check(t, err)
	if got, want := directory.index[1].offset, gap+int64(bytes.LastIndex(file, []byte(localMagic))); got != want {
		t.Errorf("the second member lies at %d, want %d", got, want)
	}
}

func FuzzWalk(f *testing.F) {
	inner := tarOf(f, "f", "1", "g", "=>f")
	for _, file := range everyFormat(f, "d/", "", "d/f", "text", strings.Repeat("n", 200), "", "n.tar", string(inner)) {
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		_, _ = collect(t, file, Options{ExpandNested: true, MaxExpansion: 1, MaxMembers: 1000}) // collect does the checks
	})
}

func BenchmarkWalk(b *testing.B) {
	const count, size = 20_000, 2000
	buffer := make([]byte, size)
	for format, file := range everyFormat(b, manyFiles(count, size)...) {
		b.Run(format, func(b *testing.B) {
			b.SetBytes(count * size)
			b.ReportAllocs()
			for b.Loop() {
				check(b, Walk(b.Context(), bytes.NewReader(file), int64(len(file)), Options{}, func(_ *Member, content io.Reader) error {
					_, err := io.ReadFull(content, buffer)
					return err
				}))
			}
			b.ReportMetric(float64(b.N)*count/b.Elapsed().Seconds(), "members/s")
		})
	}
}
