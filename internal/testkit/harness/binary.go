// Package harness runs the real stagefs binary for tests and benchmarks.
//
// Build, Launch, Process and Command return errors. Binary, Start, Daemon, Run and
// Disk are for tests: they fail the test instead, so they belong on its goroutine,
// and they clean up processes, mounts and loop devices when it ends.
package harness

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

var built = sync.OnceValues(build)

// Build returns the path of a stagefs binary that all users can run: STAGEFS_BIN,
// or else one built from this tree, with the race detector if the caller has it.
func Build() (string, error) { return built() }

// Binary is Build for a test.
func Binary(t testing.TB) string {
	t.Helper()
	path, err := Build()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

func build() (string, error) {
	if path := os.Getenv("STAGEFS_BIN"); path != "" {
		return filepath.Abs(path)
	}
	root, err := sourceRoot()
	if err != nil {
		return "", err
	}
	touchSources(root)

	// The directory outlives the run, so an unchanged tree is not linked again.
	key := sha256.Sum256(fmt.Append(nil, root, os.Geteuid(), race))
	dir := filepath.Join(os.TempDir(), fmt.Sprintf("stagefs-bin-%x", key[:6]))
	lock, err := lockOwnDir(dir)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	return compile(root, dir, race)
}

func sourceRoot() (string, error) {
	out, err := exec.Command("go", "env", "GOMOD").Output()
	goMod := strings.TrimSpace(string(out))
	if err != nil || filepath.Base(goMod) != "go.mod" {
		return "", errors.Join(errors.New("cannot find the stagefs source: run inside it, or set STAGEFS_BIN"), err)
	}
	return filepath.Dir(goMod), nil
}

// compile builds the source at root into dir, which the caller has locked.
func compile(root, dir string, withRace bool) (string, error) {
	output, link, binary := filepath.Join(dir, "output"), filepath.Join(dir, "link"), filepath.Join(dir, "stagefs")
	args, cgo := []string{"build", "-buildvcs=false", "-o", output}, "CGO_ENABLED=0"
	if withRace {
		args, cgo = append(args, "-race"), "CGO_ENABLED=1"
	}
	cmd := exec.Command("go", append(args, "./cmd/stagefs")...)
	cmd.Dir, cmd.Env = root, append(os.Environ(), cgo)
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building stagefs: %w\n%s", err, out)
	}
	// Another package's tests may be running the binary, so it is replaced in one step.
	_ = os.Remove(link)
	return binary, errors.Join(os.Chmod(output, 0o755), os.Link(output, link), os.Rename(link, binary))
}

func lockOwnDir(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	var st unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &st); err != nil || int(st.Uid) != os.Geteuid() {
		file.Close()
		return nil, fmt.Errorf("%s belongs to another user: remove it, or set TMPDIR", dir)
	}
	if err := errors.Join(file.Chmod(0o755), unix.Flock(int(file.Fd()), unix.LOCK_EX)); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// touchSources stats the binary's sources, which is how `go test` learns that a cached result depends on them.
func touchSources(root string) {
	_ = filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case d.IsDir() && path != root && strings.HasPrefix(d.Name(), "."):
			return fs.SkipDir
		case strings.HasSuffix(path, ".go"):
			_, _ = os.Stat(path)
		}
		return nil
	})
}
