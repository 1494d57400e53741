package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stagefs/internal/testkit/testnas"
)

func succeed(t testing.TB, errs ...error) {
	t.Helper()
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

func wantSame[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// wantBytesRead allows for the two bytes with which the ring probes a FUSE source.
func wantBytesRead(t testing.TB, nas *testnas.NAS, want int64) {
	t.Helper()
	if got := nas.Counts().BytesRead; got < want || got > want+2 {
		t.Errorf("%d bytes were read from the NAS, want %d", got, want)
	}
}

func wantFileContent(t testing.TB, path, want string) {
	t.Helper()
	data, err := os.ReadFile(path)
	succeed(t, err)
	if string(data) != want {
		t.Errorf("%q holds %d bytes, %.40q; want %d bytes, %.40q", path, len(data), data, len(want), want)
	}
}

// wantOnlyFiles requires that root holds these files, and nothing else but directories.
func wantOnlyFiles(t testing.TB, root string, files map[string]string) {
	t.Helper()
	found := 0
	succeed(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		if want, ok := files[strings.TrimPrefix(path, root+"/")]; ok {
			found++
			wantFileContent(t, path, want)
		} else {
			t.Errorf("%q should not exist", path)
		}
		return nil
	}))
	wantSame(t, "files found", found, len(files))
}
