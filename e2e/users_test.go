package e2e

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
)

func TestUsersShareOneDaemon(t *testing.T) {
	testenv.NeedRoot(t)
	t.Parallel()
	s := startShelf(t, "[users]\nmax_leased = \"1MiB\"\nmax_lease = \"1h\"\nmax_queued = 2\n")
	s.in(t, "ls and status show what a user may see", func(t *testing.T, s *shelf) {
		for _, version := range []string{"open/v1", "open/v2", "open/v3", "closed/v1", "closed/v2"} {
			s.write("sets/"+version+"/file", "data")
		}
		s.own("sets/open/v2", 0o700)
		s.own("sets/open/v3", 0o700)
		s.own("sets/closed", 0o700)
		s.RunAs(labOwner, "stage", "open@v1", "open@v2", "closed@v1", "--lease", "private-name").Want(t, 0)
		for _, c := range []struct {
			user          harness.User
			command, want string
		}{
			{labOwner, "ls", "closed@v1 closed@v2 open@v1 open@v2 open@v3"},
			{labOwner, "status", "closed@v1 open@v1 open@v2"},
			{labStranger, "ls", "open@v1"},
			{labStranger, "status", "open@v1"},
		} {
			r := s.RunAs(c.user, c.command, "--json")
			if got := s.listedRefs(r); got != c.want || strings.Contains(r.Stdout, "private-name") != (c.user.UID == labOwner.UID) {
				t.Errorf("want %s, and the lease for its user alone: user %d: %v", c.want, c.user.UID, r)
			}
		}
		for _, args := range [][]string{{"status", "open@v2"}, {"status", "closed@v1"}, {"verify", "open@v2"}, {"diff", "open@v1", "open@v2"}, {"evict", "open@v2"}} {
			if r := s.RunAs(labStranger, args...); r.Code != 6 || r.Stdout != "" {
				t.Errorf("want a refusal: %v", r)
			}
		}
		if r := s.RunAs(labStranger, "ls", "closed"); strings.Contains(r.Stdout+r.Stderr, "v1") {
			t.Errorf("want no private version: %v", r)
		}
		if r := s.RunAs(labStranger, "stage", "closed@v3"); r.Code == 0 || strings.Contains(r.Stderr, "v2") {
			t.Errorf("want no hint at a private version: %v", r)
		}
		s.RunAs(labOwner, "release", "private-name").Want(t, 0)
	})
	s.in(t, "a directory that can only be searched keeps its names", func(t *testing.T, s *shelf) {
		s.write("sets/unlisted/told/file", "data")
		s.write("sets/unlisted/untold/file", "data")
		s.own("sets/unlisted", 0o711)
		s.OK("stage", "unlisted@told", "unlisted@untold")
		s.wantRead(labGuest, s.Path("unlisted/told/file"), "data")
		seen := labTry(labGuest, "list", s.Path("unlisted")) + s.RunAs(labGuest, "ls").Stdout + s.RunAs(labGuest, "status").Stdout
		if strings.Contains(seen, "untold") {
			t.Errorf("a user who was never told a version's name sees it:\n%s", seen)
		}
	})
	s.in(t, "leases and pins", func(t *testing.T, s *shelf) {
		s.write("sets/held/v1/file", "data")
		s.RunAs(labOwner, "stage", "held@v1", "--lease", "job").Want(t, 0)
		s.RunAs(labMember, "release", "job").Want(t, 6, "another user's")
		s.RunAs(labMember, "evict", "held@v1").Want(t, 4, "lease")
		s.RunAs(labMember, "stage", "held@v1", "--lease", "job").Want(t, 0)
		s.RunAs(labMember, "release", "job").Want(t, 0)
		if leases := s.Status("held@v1").Leases; len(leases) != 1 || leases[0].UID != labOwner.UID {
			t.Fatalf("after another user released a lease of the same name: %+v", leases)
		}
		s.OK("release", "job", "--user", fmt.Sprint(labOwner.UID))
		s.RunAs(labOwner, "pin", "held@v1").Want(t, 6, "operator")
		s.OK("pin", "held@v1")
		s.RunAs(labOwner, "unpin", "held@v1").Want(t, 6, "operator")
		s.RunAs(labOwner, "evict", "held@v1").Want(t, 4, "pinned")
		s.wantState(api.Ready, "held@v1")
	})
	s.in(t, "limits on leases", func(t *testing.T, s *shelf) {
		s.fill("sets/quota/v1", 6, 100<<10)
		s.fill("sets/quota/v2", 6, 100<<10)
		s.RunAs(labGuest, "stage", "quota@v1", "--lease", "a", "--ttl", "2h").Want(t, 4, "at most 1h")
		s.RunAs(labGuest, "stage", "quota@v1", "--lease", "a").Want(t, 0)
		s.RunAs(labGuest, "stage", "quota@v2", "--lease", "b").Want(t, 4, "the limit is 1")
		s.RunAs(labMember, "stage", "quota@v2", "--lease", "b").Want(t, 0)
		s.RunAs(labGuest, "stage", "quota@v2", "--lease", "b").Want(t, 4, "the limit is 1")
		s.OK("stage", "quota@v1", "quota@v2", "--lease", "operator", "--ttl", "7d")
		s.RunAs(labGuest, "release", "a").Want(t, 0)
		s.RunAs(labGuest, "stage", "quota@v2", "--lease", "b").Want(t, 0)
	})
	s.in(t, "a lease that proves too large after its user stopped waiting", func(t *testing.T, s *shelf) {
		s.fill("sets/late/v1", 12, 100<<10)
		s.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Readdir}, Prefix: "sets/late/v1"})
		defer s.nas.ClearFault()
		s.RunAs(labOwner, "stage", "late@v1", "--lease", "late", "--no-wait").Want(t, 0)
		s.nas.ClearFault()
		harness.Eventually(t, "status to tell of it", func() bool {
			return strings.Contains(s.RunAs(labOwner, "status", "late@v1").Stdout, "it is not leased")
		})
		awaitLogLine(t, s.Daemon, "taken off a lease", 1)
		if r := s.RunAs(labMember, "status", "late@v1", "--json").Want(t, 0); strings.Contains(r.Stdout, "unleased") {
			t.Errorf("another user hears of it: %v", r)
		}
	})
	s.in(t, "limit on queued requests", func(t *testing.T, s *shelf) {
		for i := range 3 {
			s.write(fmt.Sprintf("sets/queue/v%d/file", i), "data")
		}
		s.nas.SetFault(testnas.Fault{Hang: true, Ops: []testnas.Op{testnas.Read}, Prefix: "sets/queue"})
		defer s.nas.ClearFault()
		s.RunAs(labPrimary, "stage", "queue@v0", "--no-wait").Want(t, 0)
		s.RunAs(labPrimary, "stage", "queue@v1", "--no-wait").Want(t, 0)
		s.RunAs(labPrimary, "stage", "queue@v2", "--no-wait").Want(t, 4, "in progress")
		s.RunAs(labStranger, "stage", "queue@v2", "--no-wait").Want(t, 0)
		s.nas.ClearFault()
		harness.Eventually(t, "the queue to drain", func() bool { return s.RunAs(labPrimary, "stage", "queue@v2").Code == 0 })
	})
	s.in(t, "the cache is private and the mounts give no privilege", func(t *testing.T, s *shelf) {
		s.write("sets/plain/v1/file", "data")
		for _, mount := range []string{s.Mount, s.Stage("plain@v1")} {
			const want = unix.ST_NOSUID | unix.ST_NODEV | unix.ST_RDONLY
			var st unix.Statfs_t
			if err := unix.Statfs(mount, &st); err != nil || st.Flags&want != want {
				t.Errorf("%s has the flags %#x (%v), want nosuid, nodev and ro", mount, st.Flags, err)
			}
		}
		for _, dir := range []string{s.CacheDir, s.CacheDir + "/gen", s.CacheDir + "/index"} {
			if labTry(harness.User{}, "list", dir) == labRefused || labTry(labOwner, "list", dir) != labRefused {
				t.Errorf("%s is not for root alone", dir)
			}
		}
	})
}
