package fusefs

import (
	"context"
	"errors"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"stagefs/cache"
)

// Most kernels do not tell a connection's device, and a retired generation has no mount at which to find it.
func TestSealedFilesAreRecognizedWithAndWithoutTheirDevice(t *testing.T) {
	const generation, main, nas, sealed, detached = 7, 40, 41, 42, 43
	mounts := []*mountinfo.Info{
		{Minor: main, FSType: fsType, Mountpoint: "/mnt/stagefs"},
		{Minor: nas, FSType: "nfs", Mountpoint: "/nas"},
		{Minor: sealed, FSType: fsType, Mountpoint: "/bound"},
	}
	for name, c := range map[string]struct {
		major, minor      uint32
		generation        uint64
		byDevice, byInode bool
	}{
		"its own file":           {0, sealed, generation, true, true},
		"a mount in a container": {0, detached, generation, false, true},
		"another generation":     {0, detached, generation + 1, false, false},
		"the main mount":         {0, main, generation, false, false},
		"the NAS":                {0, nas, generation, false, false},
		"a disk":                 {8, sealed, generation, false, false},
	} {
		device, inode := unix.Mkdev(c.major, c.minor), c.generation<<cache.SerialBits|5
		if got := newSealedFiles(generation, unix.Mkdev(0, sealed), "/mnt/stagefs", mounts).include(device, inode); got != c.byDevice {
			t.Errorf("%s, with the device known: %t", name, got)
		}
		if got := newSealedFiles(generation, 0, "/mnt/stagefs", mounts).include(device, inode); got != c.byInode {
			t.Errorf("%s, with the device unknown: %t", name, got)
		}
	}
}

func TestASearchThatRunsOutOfTimeCountsAsUse(t *testing.T) {
	r := newRig(t).start()
	v := r.version("f")
	path := r.bind("data", "v1", v)
	r.seal(v, path)
	c, m := r.sealedConn(v.gen.ID()), mountAt(path)
	r.must(r.findUsers(t.Context(), c, v.gen, m))

	late, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	err := r.findUsers(late, c, v.gen, m)
	if _, unknown := errors.AsType[unknownUseError](err); !unknown || !errors.Is(err, ErrBusy) {
		t.Errorf("the search gives %v", err)
	}
}
