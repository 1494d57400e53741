package access

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"stagefs/fusefs"
	"stagefs/internal/source"
	"stagefs/internal/testkit/testenv"
)

// imagedVersion is DATASET/between/v1 of bob's group, with the dataset's gate above it and an image that is only a flag.
type imagedVersion struct {
	*Guard
	t        *testing.T
	clock    *testClock
	above    *Gate
	dataset  string
	attached atomic.Bool
	stuck    atomic.Bool // the image cannot be dropped
}

func newImagedVersion(t *testing.T, topMode, fileMode os.FileMode) *imagedVersion {
	testenv.NeedRoot(t)
	nas := testenv.TempDir(t)
	v := &imagedVersion{t: t, dataset: nas + "/set"}
	top := v.dataset + "/between/v1"
	check(t, os.MkdirAll(top, 0o755), os.WriteFile(top+"/file", []byte("data"), fileMode))
	for _, path := range []string{v.dataset, v.dataset + "/between", top, top + "/file"} {
		check(t, os.Chown(path, owner, team))
	}
	check(t, os.Chmod(top, topMode))

	var authority *Authority
	authority, v.clock = newAuthority(t)
	v.above = authority.Gate(GateOptions{Judge: v.judgeDataset, Expire: func() {}, Below: func() []*Guard { return []*Guard{v.Guard} }})
	v.Guard = authority.Guard(stageDirectory(t, nas, top), top, Stored{}, Hooks{
		Expire: func() {}, Changed: func() {}, Image: ImageHooks{Above: func() *Gate { return v.above }, Drop: v.drop},
	})
	return v
}

// judgeDataset does as the catalog does: any grant for a version will do.
func (v *imagedVersion) judgeDataset(_ context.Context, who source.Identity) (fusefs.Rights, error) {
	if v.HasGrant(who.UID) || mayOpen(who, v.dataset+"/.", unix.O_PATH) {
		return AllRights, nil
	}
	return 0, nil
}

func mayOpen(who source.Identity, path string, flags int) bool {
	return nil == who.Do(func() error {
		fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		return unix.Close(fd)
	})
}

func (v *imagedVersion) drop(uint32, string) error {
	if v.stuck.Load() {
		return errors.New("stuck")
	}
	v.attached.Store(false)
	return nil
}

func (v *imagedVersion) attach() string {
	why := v.AdmitImage(v.t.Context())
	v.attached.Store(why == "")
	return why
}

// passes goes through the dataset's gate as the kernel does.
func (v *imagedVersion) passes(who source.Identity) bool {
	if !v.above.Knows(who.UID) {
		_, _ = v.above.rights(v.t.Context(), who)
	}
	return slices.Contains(v.above.Grants(), fusefs.Grant{UID: who.UID, Rights: AllRights})
}

func (v *imagedVersion) outliveGrants() {
	now := v.clock.advance(2 * life)
	v.above.Sweep(now)
	v.gate.Sweep(now)
}

func (v *imagedVersion) want(who source.Identity, passes, attached bool) {
	v.t.Helper()
	if got := v.passes(who); got != passes || v.attached.Load() != attached {
		v.t.Fatalf("user %d passes: %v, and the image is attached: %v (%s)", who.UID, got, v.attached.Load(), v.WhyNoImage())
	}
}

func TestImageStaysForAStrangerWhomItsModeRefuses(t *testing.T) {
	v := newImagedVersion(t, 0o750, 0o640)
	v.attach()
	v.want(bob, true, true)
	v.want(alice, true, true)
	if !v.HasGrant(bob.UID) {
		t.Error("a reader of the image has no grant that could stand in an outage")
	}
}

func TestImageIsRuledOutByAnOpenFileBelowAGroupsTop(t *testing.T) {
	v := newImagedVersion(t, 0o750, 0o644)
	if why := v.attach(); why != whyGroupOnly {
		t.Errorf("got %q", why)
	}
	v.EndObjection()
	if why := v.WhyNoImage(); why != whyGroupOnly {
		t.Errorf("after a recheck, got %q", why)
	}
}

func TestImageStaysWhenTheWholeDatasetIsClosed(t *testing.T) {
	v := newImagedVersion(t, 0o755, 0o644)
	v.attach()
	v.want(alice, true, true)
	check(t, os.Chmod(v.dataset, 0o750))
	v.outliveGrants()
	v.want(alice, false, true)
	v.want(bob, true, true)
}

func TestImageGoesBeforeARevokedUserPassesAndComesBack(t *testing.T) {
	v := newImagedVersion(t, 0o755, 0o644)
	v.attach()
	v.want(alice, true, true)
	check(t, os.Chmod(v.path, 0o750))
	v.outliveGrants()
	v.want(bob, true, true)

	v.stuck.Store(true)
	v.want(alice, false, true)
	v.stuck.Store(false)
	v.want(alice, true, false)

	v.EndObjection()
	if why := v.attach(); why != whyTooOpen {
		t.Errorf("with the user still in the dataset's gate, got %q", why)
	}
	check(t, os.Chmod(v.path, 0o755))
	v.authority.opt.Spawn = func(work func(context.Context)) bool {
		work(t.Context())
		return true
	}
	v.Sweep(v.clock.advance(life / 2))
	if v.WhyNoImage() == "" {
		t.Error("the source was asked again early")
	}
	v.Sweep(v.clock.advance(life))
	if why := v.attach(); why != "" {
		t.Errorf("once the NAS admits the user again, got %q", why)
	}
}

// The kernel reads the ACL a moment after the gate has let a reader go on, and refuses one who has left it in between.
func TestImageLeavesThoseWhomItAdmitsInTheDatasetsGate(t *testing.T) {
	v := newImagedVersion(t, 0o755, 0o644)
	v.want(alice, true, false)
	if why := v.attach(); why != "" || !v.above.Knows(alice.UID) {
		t.Errorf("the dataset's gate has %v after an image came (%s)", v.above.Grants(), why)
	}
}

func TestRefusalToACommandEndsTheGrantForTheDataset(t *testing.T) {
	v := newImagedVersion(t, 0o755, 0o644)
	v.attach()
	v.want(alice, true, true)
	check(t, os.Chmod(v.path, 0o750))
	_, _ = v.gate.rights(t.Context(), alice)
	v.want(alice, true, false)
}

// The mode refuses the process that asks, but would admit another of its user, which has the group.
func TestImageGoesWhenAProcessWithoutGroupsMeetsAChangedTop(t *testing.T) {
	for _, closed := range []string{"/between", "/between/v1"} {
		v := newImagedVersion(t, 0o750, 0o640)
		v.attach()
		check(t, os.Chmod(v.dataset+closed, 0o700))
		v.want(source.Identity{UID: bob.UID, GID: bob.GID}, true, false)
	}
}

// Such a user may come by a bind mount, and so pass no gate.
func TestImageYieldsToAGrantThatItsModeLacks(t *testing.T) {
	for _, grantComesFirst := range []bool{true, false} {
		v := newImagedVersion(t, 0o700, 0o644)
		check(t, os.Chmod(v.path, 0o755))
		if !grantComesFirst {
			v.attach()
		}
		check(t, v.Admit(t.Context(), alice))
		if grantComesFirst {
			v.attach()
		}
		if why := v.WhyNoImage(); why != whyTooClosed {
			t.Errorf("with the grant first: %v, got %q", grantComesFirst, why)
		}
	}
}

func TestAdmissionThatIsCalledOffCostsNoLaterImage(t *testing.T) {
	for _, topMode := range []os.FileMode{0o755, 0o750} {
		v := newImagedVersion(t, topMode, topMode&0o644)
		v.want(bob, true, false)
		calledOff, cancel := context.WithCancel(t.Context())
		cancel()
		if v.AdmitImage(calledOff) == "" {
			t.Errorf("mode %o: the image was admitted unchecked", topMode)
		}
		if why := v.attach(); why != "" {
			t.Errorf("mode %o: the next image got %q", topMode, why)
		}
	}
}

func TestInheritedImageIsGuarded(t *testing.T) {
	v := newImagedVersion(t, 0o755, 0o644)
	v.attached.Store(true)
	v.InheritImage(v.attached.Load)
	check(t, os.Chmod(v.path, 0o750))
	v.want(alice, true, false)
}

// The source's own directories are the oracle.
func TestImageAdmitsWhomTheSourceDoesInRandomHistories(t *testing.T) {
	modes := []os.FileMode{0o755, 0o755, 0o750, 0o700, 0o711, 0o705}
	users := []source.Identity{alice, bob, {UID: owner, GID: owner}}
	reads := map[bool]int{}
	for seed, topMode := range modes[1:] {
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		v := newImagedVersion(t, topMode, 0o444&topMode|0o400)
		staged := v.version.Root
		for step := range 200 {
			who := users[random.IntN(len(users))]
			switch random.IntN(5) {
			case 0:
				dir := []string{v.dataset, v.dataset + "/between", v.path}[random.IntN(3)]
				check(t, os.Chmod(dir, modes[random.IntN(len(modes))]))
				v.outliveGrants()
			case 1:
				if !v.attached.Load() {
					v.EndObjection()
					v.attach()
				}
			}
			passes := v.passes(who)
			if !v.attached.Load() {
				continue
			}
			got, want := passes && permits(&staged, who, fusefs.Search), mayOpen(who, v.path+"/.", unix.O_PATH)
			reads[got]++
			if got != want {
				t.Fatalf("seed %d, step %d: the image admits user %d: %v, but the source: %v", seed, step, who.UID, got, want)
			}
		}
	}
	if reads[true] < 20 || reads[false] < 20 {
		t.Errorf("the images admitted and refused too few to show anything: %v", reads)
	}
}
