package lease

import (
	"strings"
	"sync"
	"time"

	"github.com/prometheus/procfs"
)

const (
	// scanReuse is how long a finished scan answers for all jobs.
	scanReuse = time.Second
	// scanPatience is how long after its start callers wait for a scan.
	scanPatience = time.Second
)

// Jobs tells which Slurm jobs run on this node. It is safe for concurrent use.
//
// Reading a process's environment or title takes the lock of its memory, and so hangs for as long as
// that process faults on a hung file system. Steps are looked for apart from claims, so that a
// user's stuck process leaves the answer about steps exact.
type Jobs struct {
	steps, claims scanner
}

// NewJobs returns Jobs that ages its scans by this clock.
func NewJobs(now func() time.Time) *Jobs { return newJobs(now, procfs.DefaultMountPoint, scanPatience) }

func newJobs(now func() time.Time, procDir string, patience time.Duration) *Jobs {
	return &Jobs{
		steps:  scanner{now: now, procDir: procDir, patience: patience, jobOf: stepOf},
		claims: scanner{now: now, procDir: procDir, patience: patience, jobOf: claimOf},
	}
}

// Running reports whether Slurm has a step of the job here, and whether a process at least says
// that it belongs to the job, as anyone's can. The answer may be a second old. What cannot be told,
// because a scan hangs or fails, is reported as true.
func (j *Jobs) Running(job string) (step, claimed bool) {
	if j.steps.mayRun(job) {
		return true, true
	}
	return false, j.claims.mayRun(job)
}

// HasStep is the first half of Running.
func (j *Jobs) HasStep(job string) bool { return j.steps.mayRun(job) }

// stepOf returns the job of a slurmstepd of root's, whose title is like "slurmstepd: [42.batch]".
func stepOf(p procfs.Proc) (job string, err error) {
	name, err := p.Comm()
	if err != nil || name != "slurmstepd" {
		return "", err
	}
	status, err := p.NewStatus()
	if err != nil || status.UIDs[0] != 0 {
		return "", err
	}
	title, err := p.CmdLine()
	if err != nil || len(title) == 0 {
		return "", err
	}
	step, titled := strings.CutPrefix(title[0], "slurmstepd: [")
	if !titled {
		return "", nil
	}
	job, _, _ = strings.Cut(step, ".")
	return job, nil
}

// claimOf returns the job that a process's environment names.
func claimOf(p procfs.Proc) (job string, err error) {
	env, err := p.Environ()
	for _, entry := range env {
		if job, found := strings.CutPrefix(entry, "SLURM_JOB_ID="); found {
			return strings.Clone(job), nil // or it would keep the whole environment in memory
		}
	}
	return "", err
}

// scanner asks every process for its job, with at most one scan under way.
type scanner struct {
	now      func() time.Time
	procDir  string
	patience time.Duration
	jobOf    func(procfs.Proc) (string, error) // "" for none

	mu     sync.Mutex
	latest *scan
}

// scan is one reading of all processes. The fields after done are set when that is closed.
type scan struct {
	giveUp time.Time // on the real clock
	done   chan struct{}
	ended  time.Time
	jobs   map[string]bool
	err    error
}

func (s *scan) finished() bool {
	select {
	case <-s.done:
		return true
	default:
		return false
	}
}

func (s *scanner) mayRun(job string) bool {
	current := s.current()
	if !current.finished() {
		select {
		case <-current.done:
		case <-time.After(time.Until(current.giveUp)):
			return true
		}
	}
	return current.err != nil || current.jobs[job]
}

// current returns the scan that is under way or recent, and else starts one.
func (s *scanner) current() *scan {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := s.latest; last != nil && (!last.finished() || s.now().Sub(last.ended).Abs() < scanReuse) {
		return last
	}
	next := &scan{giveUp: time.Now().Add(s.patience), done: make(chan struct{})}
	s.latest = next
	go func() { // nobody waits for it: it may be stuck in the kernel
		defer close(next.done)
		next.jobs, next.err = s.readAll()
		next.ended = s.now()
	}()
	return next
}

// readAll lists the processes again until a round over the new ones is quick. Otherwise it would
// miss a job that began while a round hung, or whose only process forked and ended meanwhile.
func (s *scanner) readAll() (map[string]bool, error) {
	procs, err := procfs.NewFS(s.procDir)
	if err != nil {
		return nil, err
	}
	jobs, seen := map[string]bool{}, map[int]bool{}
	for round := 0; ; round++ {
		began := s.now()
		all, err := procs.AllProcs()
		if err != nil {
			return nil, err
		}
		for _, p := range all {
			if seen[p.PID] {
				continue
			}
			seen[p.PID] = true
			job, err := s.jobOf(p)
			if err != nil && !outOfSight(err) {
				return nil, err
			}
			if job != "" {
				jobs[job] = true
			}
		}
		if round > 0 && s.now().Sub(began) < scanReuse {
			return jobs, nil
		}
	}
}
