package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/text"
)

func TestLinksThatLeaveAVersion(t *testing.T) {
	t.Parallel()
	s := startShelf(t, "")
	s.in(t, "a Hugging Face cache", func(t *testing.T, s *shelf) {
		const repo = "scratch/hub/datasets--org--name/"
		weights := strings.Repeat("w", 3<<20)
		s.write(repo+"blobs/aa", "config")
		s.write(repo+"blobs/bb", weights)
		s.write(repo+"blobs/unused", "of another snapshot")
		s.write("flat/extra/dir/file", "in a linked directory")
		s.symlink("../../blobs/aa", repo+"snapshots/rev/config.json")
		s.symlink("../../../blobs/bb", repo+"snapshots/rev/data/weights")
		s.symlink(s.nas.Path("flat/extra"), repo+"snapshots/rev/extra")
		s.symlink(s.nas.Path(repo, "snapshots/rev/config.json"), repo+"snapshots/rev/absolute")
		s.symlink("data/weights", repo+"snapshots/rev/inside")
		r := s.Run("stage", s.nas.Path(repo, "snapshots/rev")).Want(t, 0)
		if strings.Contains(r.Stderr, "warning") || s.nas.Opens(repo+"blobs/unused") != 0 {
			t.Errorf("want no warning, and no blob but those linked: %v", r)
		}
		path := strings.TrimSpace(r.Stdout)
		s.nas.SetFault(testnas.Fault{Errno: syscall.EIO})
		defer s.nas.ClearFault()
		for file, want := range map[string]string{
			"config.json": "config", "absolute": "config", "data/weights": weights, "inside": weights, "extra/dir/file": "in a linked directory",
		} {
			s.wantFile(path+"/"+file, want)
		}
		if target, err := os.Readlink(path + "/inside"); target != "data/weights" {
			t.Errorf("a link inside the version became %q, %v", target, err)
		}
	})
	s.in(t, "a link that leaves through another", func(_ *testing.T, s *shelf) {
		s.write("sets/through/blob", "beside the version")
		s.symlink("..", "sets/through/v1/up") // kept, since it leads to a directory that holds the version
		s.symlink("up/blob", "sets/through/v1/file")
		path := s.Stage("through@v1")
		s.nas.SetFault(testnas.Fault{Errno: syscall.EIO})
		defer s.nas.ClearFault()
		s.wantFile(path+"/file", "beside the version")
	})
	s.in(t, "links under no source are kept and named", func(t *testing.T, s *shelf) {
		s.write("elsewhere/file", "not staged")
		links := map[string]string{"foreign": s.nas.Path("elsewhere/file"), "dangling": "../../nowhere"}
		for name, target := range links {
			s.symlink(target, "sets/leaving/v1/"+name)
		}
		for range 2 {
			s.Run("stage", "leaving@v1").Want(t, 0, "foreign", "dangling")
		}
		for name, want := range links {
			if got, err := os.Readlink(s.Path("leaving/v1", name)); got != want {
				t.Errorf("%s leads to %q (%v), want %q", name, got, err, want)
			}
		}
		if s.nas.Opens("elsewhere") != 0 {
			t.Error("a file under no source was opened")
		}
	})
	s.in(t, "loops end", func(t *testing.T, s *shelf) {
		s.write("sets/loops/v1/file", "data")
		s.write("scratch/ring/a/file", "a")
		for link, target := range map[string]string{
			"sets/loops/v1/self": "self", "sets/loops/v1/here": ".", "sets/loops/v1/up": "..", "sets/loops/v1/mount": s.Path("loops/v1"),
			"sets/loops/v1/out": "../../../scratch/back", "scratch/back": "../sets/loops/v1/out",
			"sets/loops/v1/ring": "../../../scratch/ring/a", "scratch/ring/a/next": "../b", "scratch/ring/b/next": "../a",
		} {
			s.symlink(target, link)
		}
		path := s.Stage("loops@v1")
		s.wantFile(path+"/here/here/file", "data")
		s.wantFile(path+"/ring/next/next/next/next/file", "a")
		if _, err := os.Stat(path + "/self"); !errors.Is(err, syscall.ELOOP) {
			t.Errorf("a link to itself gives %v", err)
		}
		if files := s.Status("loops@v1").Files; files != 2 {
			t.Errorf("staged %d files, want 2", files)
		}
	})
}

// relink gives a link on the NAS another target.
func (s *shelf) relink(target, path string) {
	s.t.Helper()
	s.symlink(target, "incoming")
	s.check(os.Rename(s.nas.BackingPath("incoming"), s.nas.BackingPath(path)))
}

func TestLinksThatAreVersions(t *testing.T) {
	t.Parallel()
	s := startShelf(t, "")
	for _, dir := range []string{"sets/set/v1", "sets/set/v2", "sets/far/v1", "scratch/monday", "scratch/tuesday"} {
		s.write(dir+"/file", filepath.Base(dir))
	}
	s.write("sets/set/v2/only-v2", "")
	s.in(t, "to another version", func(t *testing.T, s *shelf) {
		s.symlink("v1", "sets/set/stable")
		wantSame(t, "resolved", s.OK("resolve", "set@stable"), "set@v1")
		path := s.Stage("set@stable", "--lease", "job")
		s.relink("v2", "sets/set/stable")
		wantSame(t, "resolved after the change", s.OK("resolve", "set@stable"), "set@v2")
		for _, flags := range [][]string{nil, {"--lease", "job"}} {
			s.Run(append([]string{"stage", "set@stable"}, flags...)...).Want(t, 0, "used as it was staged", "the lease job")
			s.wantFile(path+"/file", "v1")
		}
		s.OK("release", "job")
		s.Stage("set@stable", "--expect", s.Status("set@stable").Digest)
		s.wantFile(path+"/file", "v1")

		// A job that does not wait must not see the old data first.
		s.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Read}})
		s.Stage("set@stable", "--lease", "next", "--no-wait")
		_, err := os.Stat(path + "/only-v2")
		s.nas.ClearFault()
		s.check(err)
		s.WaitState("set@stable", api.Ready)
		s.wantFile(path+"/file", "v2")

		s.nas.SetFault(testnas.Fault{Errno: syscall.EIO})
		defer s.nas.ClearFault()
		s.Run("resolve", "set@stable").Want(t, 0, "does not say where the link")
	})
	s.in(t, "to a copy, which is fetched as a delta", func(t *testing.T, s *shelf) {
		s.fill("sets/delta/v1", 10, 10<<10)
		s.linkCopy("sets/delta/v1", "sets/delta/v2")
		s.write("sets/delta/v2/added", "added")
		s.symlink("v1", "sets/delta/stable")
		s.Stage("delta@stable")
		s.relink("v2", "sets/delta/stable")
		s.nas.Reset()
		s.wantFile(s.Stage("delta@stable")+"/added", "added")
		wantBytesRead(t, s.nas, int64(len("added")))
	})
	s.in(t, "that many tasks stage at once", func(t *testing.T, s *shelf) {
		s.write("sets/many/v1/file", "v1")
		s.fill("sets/many/v2", 50, 100)
		s.symlink("v1", "sets/many/stable")
		s.Stage("many@stable")
		s.relink("v2", "sets/many/stable")
		s.nas.SetLatency(time.Millisecond)
		defer s.nas.SetLatency(0)
		var tasks sync.WaitGroup
		for range 8 {
			tasks.Go(func() {
				list, err := s.Client.Stage(t.Context(), api.StageRequest{Refs: []text.Raw{"many@stable"}, Lease: "job"}, func([]api.Status) {})
				if err != nil || list.Versions[0].Files != 50 || len(list.Warnings) > 0 {
					t.Errorf("a task got %+v, %v", list, err)
				}
			})
		}
		tasks.Wait()
	})
	s.in(t, "whose old target is gone", func(t *testing.T, s *shelf) {
		testenv.NeedRoot(t)
		s.write("sets/gone/v1/file", "v1")
		s.write("sets/gone/v2/file", "v2")
		s.symlink("v1", "sets/gone/stable")
		s.Stage("gone@stable")
		s.relink("v2", "sets/gone/stable")
		s.check(os.RemoveAll(s.nas.BackingPath("sets/gone/v1")))
		wantSame(t, "resolved", s.RunAs(labStranger, "resolve", "gone@stable").Want(t, 0).Stdout, "gone@v2\n")
		s.RunAs(labStranger, "stage", "gone@stable").Want(t, 0)
		s.wantRead(labStranger, s.Path("gone/stable/file"), "v2")
	})
	s.in(t, "latest, as a directory that changes", func(t *testing.T, s *shelf) {
		s.write("sets/inplace/latest/file", "old")
		before := s.OK("resolve", "inplace")
		s.Stage(before)
		s.write("sets/inplace/latest/file", "newer")
		after := s.OK("resolve", "inplace")
		s.wantFile(s.Stage(before)+"/file", "old")
		s.wantFile(s.Stage(after)+"/file", "newer")
		s.Run("stage", before).Want(t, 9)
		s.nas.SetFault(testnas.Fault{Errno: syscall.EIO})
		defer s.nas.ClearFault()
		wantSame(t, "resolved in an outage", s.OK("resolve", "inplace"), after)
	})
	s.in(t, "latest, to where another user cannot follow", func(t *testing.T, s *shelf) {
		testenv.NeedRoot(t)
		s.write("sets/hers/v1/file", "v1")
		s.write("scratch/private/run/file", "run")
		s.own("scratch/private", 0o700)
		s.symlink("../../scratch/private/run", "sets/hers/latest")
		s.RunAs(labOwner, "stage", "hers").Want(t, 0)
		s.RunAs(labStranger, "resolve", "hers").Want(t, 0, "leads nowhere")
		s.wantState(api.Ready, "hers")
	})
	s.in(t, "latest, to nothing", func(t *testing.T, s *shelf) {
		s.symlink("v3", "sets/set/latest")
		for _, command := range []string{"resolve", "stage"} {
			s.Run(command, "set").Want(t, 0, "sets/set/latest leads nowhere", "v2")
		}
	})
	s.in(t, "latest, to a directory that is no version", func(t *testing.T, s *shelf) {
		s.symlink("../../scratch/monday", "sets/far/latest")
		fixed := s.OK("resolve", "far")
		s.wantFile(s.Stage(fixed)+"/file", "monday")
		s.relink("../../scratch/tuesday", "sets/far/latest")
		s.wantFile(s.Stage("far")+"/file", "tuesday")
		s.Run("stage", fixed).Want(t, 9)

		s.relink("v1", "sets/far/latest")
		s.wantPath(s.Stage("far"), "far/v1")
		harness.Eventually(t, "the path to follow", func() bool {
			data, _ := os.ReadFile(s.Path("far/latest/file"))
			return string(data) == "v1"
		})
	})
}
