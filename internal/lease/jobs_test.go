package lease

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// fakeProc is a directory in the form of /proc, with a clock that stands still.
type fakeProc struct {
	*testing.T
	dir     string
	elapsed atomic.Int64
	jobs    *Jobs
}

func newFakeProc(t *testing.T) *fakeProc {
	f := &fakeProc{T: t, dir: t.TempDir()}
	f.jobs = newJobs(func() time.Time { return time.Unix(0, f.elapsed.Load()) }, f.dir, time.Minute)
	return f
}

func (f *fakeProc) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fakeProc) start(pid, uid int, name, title, env string) (dir string) {
	dir = filepath.Join(f.dir, strconv.Itoa(pid))
	f.must(os.Mkdir(dir, 0o755))
	for file, content := range map[string]string{
		"comm": name + "\n", "cmdline": title + "\x00", "environ": "A=b\x00" + env + "\x00",
		"status": fmt.Sprintf("Uid:\t%d\t0\t0\t0\n", uid),
	} {
		f.must(os.WriteFile(filepath.Join(dir, file), []byte(content), 0o644))
	}
	return dir
}

func (f *fakeProc) expect(job string, wantStep, wantClaimed bool) {
	f.Helper()
	if step, claimed := f.jobs.Running(job); step != wantStep || claimed != wantClaimed {
		f.Errorf("job %s: step %t, claimed %t; want %t, %t", job, step, claimed, wantStep, wantClaimed)
	}
}

func TestOnlyRootsSlurmstepdIsAStep(t *testing.T) {
	f := newFakeProc(t)
	f.start(1, 0, "slurmstepd", "slurmstepd: [41.batch]", "")
	f.start(2, 1000, "slurmstepd", "slurmstepd: [42.batch]", "SLURM_JOB_ID=42")
	f.start(3, 0, "sh", "slurmstepd: [43.0]", "OLD_SLURM_JOB_ID=43")
	f.must(os.Mkdir(filepath.Join(f.dir, "4"), 0o755)) // it ended after the listing
	f.expect("41", true, true)
	f.expect("42", false, true)
	f.expect("43", false, false)
	f.expect("4", false, false)
}

func TestOneScanAnswersForASecond(t *testing.T) {
	f := newFakeProc(t)
	dir := f.start(1, 1000, "sh", "sh", "SLURM_JOB_ID=7")
	f.expect("8", false, false)
	f.must(os.RemoveAll(dir))
	f.expect("7", false, true)
	f.elapsed.Add(int64(scanReuse))
	f.expect("7", false, false)
}

func TestAFailedScanEndsNoJob(t *testing.T) {
	f := newFakeProc(t)
	environ := filepath.Join(f.start(1, 1000, "sh", "sh", ""), "environ")
	f.must(os.Remove(environ))
	f.must(os.Mkdir(environ, 0o755))
	f.expect("7", false, true)
}

func TestAHungScanEndsNoJobAndIsNotRepeated(t *testing.T) {
	f := newFakeProc(t)
	f.jobs.claims.patience = time.Millisecond
	environ := filepath.Join(f.start(1, 1000, "sh", "sh", ""), "environ")
	f.must(os.Remove(environ))
	f.must(syscall.Mkfifo(environ, 0o600))
	f.expect("7", false, true)
	hung := f.jobs.claims.current()
	writer, err := os.OpenFile(environ, os.O_WRONLY, 0) // returns once the scan is there
	f.must(err)

	f.start(2, 1000, "sh", "sh", "SLURM_JOB_ID=8")
	f.elapsed.Add(int64(time.Hour))
	f.expect("7", false, true)
	if f.jobs.claims.current() != hung {
		t.Fatal("a second scan began beside the hung one")
	}

	f.must(writer.Close())
	<-hung.done
	f.expect("7", false, false)
	f.expect("8", false, true)
}
