package archive

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type entry struct {
	Member
	data string
}

func (e entry) String() string {
	switch {
	case e.LinkTo != "":
		return e.Path + " => " + e.LinkTo
	case e.Mode&unix.S_IFMT == unix.S_IFDIR:
		return e.Path + "/"
	case e.Mode&unix.S_IFMT == unix.S_IFLNK:
		return e.Path + " -> " + e.Target
	}
	return fmt.Sprintf("%s %.20q", e.Path, e.data)
}

// collect walks an archive and holds each member to the package's promises.
func collect(t testing.TB, file []byte, opt Options) (all []entry, err error) {
	t.Helper()
	err = Walk(t.Context(), bytes.NewReader(file), int64(len(file)), opt, func(m *Member, content io.Reader) error {
		if m.Size > 64<<20 {
			return nil
		}
		data, err := io.ReadAll(content)
		if err != nil {
			return err
		}
		for _, name := range []string{m.Path, m.LinkTo} {
			for part := range strings.SplitSeq(name, "/") {
				if name != "" && (part == "" || part == "." || part == ".." || len(part) > 255 || strings.Contains(part, "\x00")) {
					t.Errorf("unclean path %q", name)
				}
			}
		}
		if int64(len(data)) != m.Size || len(all) > 0 && m.Ordinal <= all[len(all)-1].Ordinal {
			t.Errorf("%+v has %d bytes and follows %d members", m, len(data), len(all))
		}
		if m.Offset >= 0 && !bytes.HasPrefix(file[m.Offset:], data) {
			t.Errorf("%q does not lie at offset %d", m.Path, m.Offset)
		}
		all = append(all, entry{*m, string(data)})
		return nil
	})
	if err != nil && !errors.Is(err, ErrInvalid) {
		t.Errorf("%v is not an ErrInvalid", err)
	}
	return all, err
}

func expectMembers(t *testing.T, file []byte, opt Options, want string) []entry {
	t.Helper()
	all, err := collect(t, file, opt)
	check(t, err)
	var got []string
	for i, e := range all {
		got = append(got, e.String())
		if e.Ordinal != int64(i+1) {
			t.Errorf("member %d has ordinal %d", i+1, e.Ordinal)
		}
	}
	if got := strings.Join(got, "; "); got != want {
		t.Fatalf("got  %s\nwant %s", got, want)
	}
	return all
}

func expectError(t *testing.T, file []byte, opt Options, want string) {
	t.Helper()
	if _, err := collect(t, file, opt); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %.300v, want an error with %q", err, want)
	}
}

// tarOf takes names and contents in turn. A content of "=>NAME" makes a hard link.
func tarOf(t testing.TB, pairs ...string) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for ; len(pairs) > 0; pairs = pairs[2:] {
		h, data := &tar.Header{Name: pairs[0], Mode: 0o644}, pairs[1]
		if to, ok := strings.CutPrefix(data, "=>"); ok {
			h.Typeflag, h.Linkname, data = tar.TypeLink, to, ""
		}
		h.Size = int64(len(data))
		check(t, w.WriteHeader(h))
		_, err := io.WriteString(w, data)
		check(t, err)
	}
	check(t, w.Close())
	return out.Bytes()
}

// zipOf takes names and contents in turn, and writes as Windows does: with no Unix modes.
func zipOf(t testing.TB, method uint16, pairs ...string) []byte {
	var out bytes.Buffer
	w := zip.NewWriter(&out)
	for ; len(pairs) > 0; pairs = pairs[2:] {
		f, err := w.CreateHeader(&zip.FileHeader{Name: pairs[0], Method: method})
		check(t, err)
		_, err = io.WriteString(f, pairs[1])
		check(t, err)
	}
	check(t, w.Close())
	return out.Bytes()
}

func gzipOf(t testing.TB, data []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := w.Write(data)
	check(t, errors.Join(err, w.Close()))
	return out.Bytes()
}

func zstdOf(t testing.TB, data []byte) []byte {
	w, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1))
	check(t, err)
	return w.EncodeAll(data, nil)
}

// everyFormat packs the same files in each format.
func everyFormat(t testing.TB, pairs ...string) map[string][]byte {
	plain := tarOf(t, pairs...)
	return map[string][]byte{
		"tar": plain, "gzip": gzipOf(t, plain), "zstd": zstdOf(t, plain),
		"stored zip": zipOf(t, zip.Store, pairs...), "deflated zip": zipOf(t, zip.Deflate, pairs...),
	}
}

func noise(n int) string {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return string(data)
}
