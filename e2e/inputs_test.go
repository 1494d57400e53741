package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"stagefs/internal/testkit/testtree"
)

// shortOr chooses a size for a run with or without -short.
func shortOr(short, full int) int {
	if testing.Short() {
		return short
	}
	return full
}

// noise is n bytes that do not compress.
func noise(seed uint64, n int) string {
	data := make([]byte, n)
	testtree.Flat{Seed: seed}.Fill(data, 0, 0)
	return string(data)
}

func layFiles(t testing.TB, root string, files map[string]string) {
	t.Helper()
	for name, content := range files {
		path := filepath.Join(root, name)
		succeed(t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644))
	}
}
