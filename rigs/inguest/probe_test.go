//go:build rigs

package inguest

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// The prober is a process of its own, so that it has a user's real groups.
const proberCommand = "prober"

// tableTree is what the prober tries in each version. Directories end in a slash.
var tableTree = []string{
	"./", "plain", "secret", "for-group", "not-for-group", "granted", "denied",
	"open/", "open/inner", "closed/", "closed/inner",
}

// runProber prints a line for each attempt in each version, in an order that is always the same.
func runProber(versions []string) {
	for _, version := range versions {
		for _, name := range tableTree {
			path := filepath.Join(version, name)
			if strings.HasSuffix(name, "/") {
				fmt.Printf("list %s: %s\n", name, verdict(tryList(path)))
				continue
			}
			fmt.Printf("stat %s: %s\n", name, verdict(tryStat(path)))
			fmt.Printf("read %s: %s\n", name, verdict(tryRead(path)))
		}
	}
}

func tryList(path string) (string, error) {
	entries, err := os.ReadDir(path)
	return fmt.Sprint(entries), err
}

func tryStat(path string) (string, error) {
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	return fmt.Sprint(info.Size(), " bytes"), nil
}

func tryRead(path string) (string, error) {
	data, err := os.ReadFile(path)
	return fmt.Sprintf("content %.8x", sha256.Sum256(data)), err
}

// verdict counts a missing name as a refusal, since the mount hides what a user may not enter.
func verdict(seen string, err error) string {
	switch {
	case err == nil:
		return seen
	case errors.Is(err, fs.ErrPermission), errors.Is(err, fs.ErrNotExist):
		return "refused"
	default:
		return err.Error()
	}
}

// probe returns, for each version's directory, what a user's attempts in it gave.
func probe(t *testing.T, user string, dirs []string) [][]string {
	t.Helper()
	output := must(t, user, append([]string{orDie(os.Executable()), proberCommand}, dirs...)...)
	lines := strings.Split(output, "\n")
	each := len(lines) / len(dirs)
	results := make([][]string, len(dirs))
	for i := range results {
		results[i] = lines[i*each : (i+1)*each]
	}
	return results
}

// accessTable compares the version v1 of some datasets with the server itself.
type accessTable struct {
	datasets []string
	onNAS    []string
	oracle   map[string][][]string // by user, as probe returns it
}

func (a *accessTable) add(parent, dataset string) {
	a.datasets = append(a.datasets, dataset)
	a.onNAS = append(a.onNAS, filepath.Join(parent, dataset, "v1"))
}

// askServer records what the NFS mounts give a user, and requires that they read so many files of each version.
func (a *accessTable) askServer(t *testing.T, user string, reads int) {
	t.Helper()
	if a.oracle == nil {
		a.oracle = map[string][][]string{}
	}
	a.oracle[user] = probe(t, user, a.onNAS)
	for i, lines := range a.oracle[user] {
		all := strings.Join(lines, "\n")
		if n := strings.Count(all, ": content "); n != reads {
			t.Fatalf("the NAS lets %s read %d files of %s, not %d:\n%s", user, n, a.onNAS[i], reads, all)
		}
	}
}

func (a *accessTable) stage(t *testing.T, user string) {
	t.Helper()
	argv := []string{"stagefs", "stage"}
	for _, dataset := range a.datasets {
		argv = append(argv, dataset+"@v1")
	}
	must(t, user, argv...)
}

// compare requires that stagefs gives a user what the server gave them.
func (a *accessTable) compare(t *testing.T, phase, user string) {
	t.Helper()
	var dirs []string
	for _, dataset := range a.datasets {
		dirs = append(dirs, filepath.Join(mount, dataset, "v1"))
	}
	for i, lines := range probe(t, user, dirs) {
		var wrong []string
		for n, want := range a.oracle[user][i] {
			if lines[n] != want {
				wrong = append(wrong, fmt.Sprintf("%q, but on the NAS %q", lines[n], want))
			}
		}
		if len(wrong) > 0 {
			t.Errorf("%s: %d attempts of %s in %s differ:\n%s", phase, len(wrong), user, a.datasets[i], strings.Join(wrong[:min(len(wrong), 3)], "\n"))
		}
	}
}
