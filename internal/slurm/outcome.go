package slurm

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"unicode"

	"stagefs/internal/api"
	"stagefs/internal/text"
)

// outcome is what became of one request.
type outcome struct {
	Ref     text.Raw  `json:"ref"`
	Path    text.Raw  `json:"path,omitempty"`
	State   api.State `json:"state,omitempty"`
	Problem text.Raw  `json:"problem,omitempty"`
}

// maxLine keeps a line within Slurm's buffer of 4 KiB. The rest of a longer one would be read as a line of its own.
const maxLine = 4000

// exportable reports whether Slurm would hand the path to the task unchanged.
func exportable(path text.Raw) bool {
	s := string(path)
	return filepath.IsAbs(s) && len(s) < maxLine-64 && !strings.ContainsFunc(s, unicode.IsControl) && s == strings.TrimSpace(s)
}

// exports numbers the paths by their place in the request, so that one failure does not shift the others.
func exports(outcomes []outcome) string {
	var lines []byte
	for i, o := range outcomes {
		if !exportable(o.Path) {
			continue
		}
		if i == 0 {
			lines = fmt.Appendf(lines, "export STAGEFS_PATH=%s\n", o.Path)
		}
		if len(outcomes) > 1 {
			lines = fmt.Appendf(lines, "export STAGEFS_PATH_%d=%s\n", i+1, o.Path)
		}
	}
	return string(lines)
}

func complaints(outcomes []outcome) string {
	var lines strings.Builder
	for _, o := range outcomes {
		problem := o.Problem
		if problem == "" && !exportable(o.Path) {
			problem = "its path cannot be passed in a variable: take it from `stagefs stage`"
		}
		if problem == "" {
			continue
		}
		line := "print stagefs: " + text.Printable(o.Ref) + ": " + text.Printable(problem)
		lines.WriteString(strings.ToValidUTF8(line[:min(len(line), maxLine)], "") + "\n")
	}
	return lines.String()
}

// store is a directory with a file per job. Users can open their own files, and can neither list nor add any.
type store string

func storeBeside(socket string) store { return store(filepath.Join(filepath.Dir(socket), "jobs")) }

func (s store) file(job string) string { return filepath.Join(string(s), job) }

// check refuses a directory that another user could have planted or could write.
func (s store) check() error {
	info, err := os.Lstat(string(s))
	if err != nil {
		return err
	}
	st, ok := info.Sys().(*syscall.Stat_t)
	if !ok || !info.IsDir() || st.Uid != 0 && int(st.Uid) != os.Geteuid() || info.Mode().Perm()&0o022 != 0 {
		return fmt.Errorf("%s is not a directory that only root can write: remove it", text.Printable(s))
	}
	return nil
}

// mkdir makes dir, if it is missing, with this very mode whatever the umask.
func mkdir(dir string, mode fs.FileMode) error {
	err := os.Mkdir(dir, mode)
	if err == nil {
		return os.Chmod(dir, mode)
	}
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

func (s store) write(job string, uid uint32, outcomes []outcome) error {
	// Without a daemon the socket's directory is missing too, and the user must still hear of it.
	if err := errors.Join(mkdir(filepath.Dir(string(s)), 0o755), mkdir(string(s), 0o711), s.check()); err != nil {
		return err
	}
	f, err := os.CreateTemp(string(s), ".new-")
	if err != nil {
		return err
	}
	err = errors.Join(json.NewEncoder(f).Encode(outcomes), f.Chmod(0o400), f.Chown(int(uid), -1), f.Close())
	if err == nil {
		err = os.Rename(f.Name(), s.file(job))
	}
	if err != nil {
		_ = os.Remove(f.Name())
	}
	return err
}

// read returns nothing for a job that asked for nothing.
func (s store) read(job string) ([]outcome, error) {
	if err := s.check(); err != nil {
		return nil, unlessMissing(err)
	}
	f, err := os.Open(s.file(job))
	if err != nil {
		return nil, unlessMissing(err)
	}
	defer f.Close()
	var outcomes []outcome
	if err := json.NewDecoder(io.LimitReader(f, 1<<20)).Decode(&outcomes); err != nil {
		return nil, fmt.Errorf("%s: %w", text.Printable(f.Name()), err)
	}
	return outcomes, nil
}

func (s store) remove(job string) error {
	if err := s.check(); err != nil {
		return unlessMissing(err)
	}
	return unlessMissing(os.Remove(s.file(job)))
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
