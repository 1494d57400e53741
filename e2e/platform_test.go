package e2e

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

func TestWarmFilesKeepTheirSizesAndEndInZeros(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\n")
	page := os.Getpagesize()
	sizes := []int{1, page - 1, page, page + 1, 3*page + 100}
	for _, size := range sizes {
		n.write(filepath.Join(n.datasetsDir, "edges/v1", strconv.Itoa(size)), strings.Repeat("x", size))
	}
	n.Stage("edges@v1", "--warm")
	for _, size := range sizes {
		f, err := openUnpolled(filepath.Join(n.mounted("edges"), strconv.Itoa(size)))
		n.must(err)
		defer f.Close()
		pages := (size + page - 1) / page
		resident, reclaimed, err := pageHistory(f.Name())
		n.must(err)
		info, err := f.Stat()
		n.must(err)
		if warmed := resident + reclaimed; warmed != pages || info.Size() != int64(size) {
			t.Fatalf("a file of %d bytes has the size %d, and %d of %d pages were warmed", size, info.Size(), warmed, pages)
		}
		mapped, err := unix.Mmap(int(f.Fd()), 0, pages*page, unix.PROT_READ, unix.MAP_SHARED)
		n.must(err)
		if want := append(bytes.Repeat([]byte("x"), size), make([]byte, pages*page-size)...); !bytes.Equal(mapped, want) {
			t.Errorf("the pages of a file of %d bytes are not its content and then zeros", size)
		}
		n.must(unix.Munmap(mapped))
	}
}

func TestJobsAndUsersThatMatchNothing(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t)
	n := startMixedNode(t, "")
	n.write("sets/set/v1/file", "data")
	stage := n.Command("stage", "set@v1")
	stage.Env = append(stage.Env, "SLURM_JOB_ID=15")
	harness.Run(t, stage).Want(t, 0)

	n.Run("release", "--job", "15_1").Want(t, 2, "squeue")
	n.Run("release", "--job", "15+1").Want(t, 2, "--job 15")
	n.Run("release", "--job", "16").Want(t, 0, "no lease")
	if released := n.OK("release", "--job", "15"); !strings.HasPrefix(released, "released set@v1") {
		t.Errorf("the job's own ID gave %q", released)
	}

	n.Run("stage", "set@v1", "--user", "3999999").Want(t, 0, "supplementary groups")
	if r := n.Run("stage", "set@v1", "--user", "0").Want(t, 0); strings.Contains(r.Stderr, "groups") {
		t.Errorf("a user who has an account was warned of: %v", r)
	}
}
