package slurm

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"stagefs/internal/text"
)

// store is a directory with a file per job. Users can open their own files, and can neither list nor add any.
// A heterogeneous job has a directory there, with a file for each component that is on this node.
type store string

func storeBeside(socket string) store { return store(filepath.Join(filepath.Dir(socket), "jobs")) }

func (s store) components(leader string) string { return filepath.Join(string(s), leader+"+") }

func (s store) file(job jobID) string {
	if job.component != "" {
		return filepath.Join(s.components(job.leader), job.component)
	}
	return filepath.Join(string(s), job.leader)
}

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

func (s store) write(job jobID, uid uint32, outcomes []outcome) error {
	// Without a daemon the socket's directory is missing too, and the user must still hear of it.
	if err := errors.Join(mkdir(filepath.Dir(string(s)), 0o755), mkdir(string(s), 0o711), s.check()); err != nil {
		return err
	}
	if job.component != "" {
		if err := mkdir(s.components(job.leader), 0o755); err != nil {
			return err
		}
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

// readForTask returns the outcomes of a task's job, and nothing if that asked for nothing.
// step tells the task's component, which matters only where several share the node.
func (s store) readForTask(leader string, step func() string) ([]outcome, error) {
	if err := s.check(); err != nil {
		return nil, unlessMissing(err)
	}
	here, err := os.ReadDir(s.components(leader))
	switch {
	case unlessMissing(err) != nil:
		return nil, err
	case len(here) == 0:
		return s.read(jobID{leader: leader})
	case len(here) == 1:
		return s.read(jobID{leader, here[0].Name()})
	}
	own := step()
	if slices.ContainsFunc(here, func(e fs.DirEntry) bool { return e.Name() == own }) {
		return s.read(jobID{leader, own})
	}
	for _, component := range here {
		if asked, err := s.read(jobID{leader, component.Name()}); err != nil || len(asked) > 0 {
			const problem = "several components share this node, and /proc does not show which this is: take the path from `stagefs stage`"
			return []outcome{{Ref: text.Raw("job " + leader), Problem: problem}}, err
		}
	}
	return nil, nil
}

func (s store) read(job jobID) ([]outcome, error) {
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

// remove forgets a job or a component, and reports whether other components of the job are still on this node.
// Of two that end at once, at least one finds the directory empty.
func (s store) remove(job jobID) (othersRemain bool, err error) {
	if err := s.check(); err != nil {
		return false, unlessMissing(err)
	}
	if err := unlessMissing(os.Remove(s.file(job))); err != nil || job.component == "" {
		return false, err
	}
	err = os.Remove(s.components(job.leader))
	if errors.Is(err, syscall.ENOTEMPTY) {
		return true, nil
	}
	return false, unlessMissing(err)
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
