package fusefs

import (
	"encoding/binary"
	"errors"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// wantLink checks that a dataset and its link are not mistaken for others.
func (r *rig) wantLink(dir int, path, dataset string) {
	r.t.Helper()
	buf := make([]byte, 256)
	n, err := unix.Readlinkat(dir, path, buf)
	r.must(err)
	if got := string(buf[:n]); got != "to-"+dataset {
		r.t.Fatalf("%s leads to %s", path, got)
	}
}

func (r *rig) lookAt(datasets []string) {
	r.t.Helper()
	for _, dataset := range datasets {
		r.wantLink(unix.AT_FDCWD, r.path(dataset, "latest"), dataset)
	}
}

// makeRoom waits until the server has had the kernel forget enough.
func (r *rig) makeRoom() {
	r.t.Helper()
	r.eventually("room in the tables", func() bool {
		r.state.mu.Lock()
		defer r.state.mu.Unlock()
		r.state.signalIfFilling()
		return !r.state.needsRoomLocked()
	})
}

func TestEveryPathWorksAfterMoreNamesThanTheTableHas(t *testing.T) {
	r := newRig(t).start()
	datasets := numbered("d", 400)
	inode := r.inode(r.path(datasets[0]))
	r.lookAt(datasets)
	r.takeOver()
	r.lookAt(datasets)
	if again := r.inode(r.path(datasets[0])); again != inode {
		t.Errorf("a dataset's inode number went from %d to %d", inode, again)
	}
}

func TestReclaimingSparesWhatIsInUse(t *testing.T) {
	r := newRig(t).start()
	sealed, opened, replaced := r.version("f"), r.version("f"), r.version("f")
	// Its entry, which is among the oldest, becomes that of the sealed mount.
	pin, err := unix.Open(r.bind("sealed", "v1", replaced), unix.O_PATH|unix.O_CLOEXEC, 0)
	r.must(err)
	defer unix.Close(pin)
	r.bind("sealed", "v1", sealed)
	r.must(r.Forget("sealed", "v1"))
	r.seal(sealed, r.path("sealed", "v1"))
	inVersion, inDataset := r.open(r.bind("opened", "v1", opened)), r.open(r.path("entered"))

	for _, dataset := range numbered("d", 70) {
		r.inode(r.bind(dataset, "v1", r.version()))
		r.lookAt([]string{dataset})
		r.makeRoom()
	}
	if !IsMountPoint(r.path("sealed", "v1")) {
		t.Error("the sealed mount was detached")
	}
	r.wantLink(inDataset, "latest", "entered")
	for fd, want := range map[int]string{inVersion: r.path("opened", "v1"), inDataset: r.path("entered")} {
		r.eventually("the path "+want, func() bool {
			path, _ := os.Readlink("/proc/self/fd/" + strconv.Itoa(fd))
			return path == want
		})
	}
}

func TestANodeIsNotMistakenForTheNextInItsSlot(t *testing.T) {
	s, err := NewState("/mount", "/cache")
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	s.permanentLimit, s.nameLimit = 0, 2
	refer := func(text string) uint64 {
		node, err := s.referName(nodeName{text: text})
		if err != nil {
			t.Fatal(err)
		}
		return node
	}
	held, old := refer("held"), refer("old")
	if err := s.referRoot(7, held, "v1"); err != nil {
		t.Fatal(err)
	}
	next := refer("next")
	s.forgetName(old, 1)

	fd, _ := unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	successor, err := InheritState(fd)
	if err != nil {
		t.Fatal(err)
	}
	defer successor.Close()
	for node, want := range map[uint64]string{held: "held", old: "", next: "next"} {
		if name, ok := successor.nameOf(node); name.text != want || ok != (want != "") {
			t.Errorf("node %d is %q (%v), want %q", node, name.text, ok, want)
		}
	}
	if cold := successor.coldNames(2); len(cold) != 1 || successor.nodeAt(cold[0]) != next {
		t.Errorf("the slots %v could be given up, want only that without a version", cold)
	}
	if last := nameNode(maxNames-1, maxAge, true); last >= aliasRootNode {
		t.Errorf("the last name's node is %d", last)
	}
}

const format1Bytes = 68165944

// stateIn makes shared memory of format 1's size, in which every name is taken and generation 9 is known.
func stateIn(t *testing.T, format uint64) int {
	const namesUsedAt, knownUsedAt, knownAt, namesAt = 40, 44, 8504, 1057080
	fd, err := unix.MemfdCreate("state", unix.MFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	err = unix.Ftruncate(fd, format1Bytes)
	for at, value := range map[int64][]byte{
		0:               binary.NativeEndian.AppendUint64(nil, format),
		namesUsedAt:     binary.NativeEndian.AppendUint32(nil, 1<<17),
		knownUsedAt:     binary.NativeEndian.AppendUint32(nil, 1),
		knownAt:         binary.NativeEndian.AppendUint32(nil, 9),
		knownAt + 8:     binary.NativeEndian.AppendUint64(nil, 1),
		namesAt + 5*256: []byte("\x04data"),
	} {
		_, failed := unix.Pwrite(fd, value, at)
		err = errors.Join(err, failed)
	}
	if err != nil {
		t.Fatal(err)
	}
	return fd
}

func TestAMountWithFewNamesStaysInFormat1(t *testing.T) {
	r := newRig(t)
	r.opt.State.permanentLimit = 5
	r.start()
	wantFormat := func(format uint64, size int) {
		t.Helper()
		var st unix.Stat_t
		r.must(unix.Fstat(r.state.fd, &st))
		r.state.mu.Lock()
		defer r.state.mu.Unlock()
		if r.state.format != format || st.Size != int64(size) {
			t.Errorf("the state is in format %d with %d bytes, want %d with %d", r.state.format, st.Size, format, size)
		}
	}
	v := r.version("f")
	r.seal(v, r.bind("data", "v1", v))
	r.lookAt([]string{"a", "b"})
	wantFormat(1, format1Bytes)
	r.lookAt(numbered("d", 100))
	wantFormat(2, stateSize)
	r.lookAt([]string{"a", "b"})
	if !IsMountPoint(r.path("data", "v1")) {
		t.Error("the sealed mount was detached")
	}
}

func TestAFullStateOfFormat1IsTakenOver(t *testing.T) {
	s, err := InheritState(stateIn(t, 1))
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	const dataNode = 12
	s.forgetName(dataNode, 1)
	if node, err := s.referName(nodeName{text: "data"}); node != dataNode || err != nil || !s.knows(9) {
		t.Errorf("the old name is node %d (%v), and generation 9 is known: %v", node, err, s.knows(9))
	}
	if name, _ := s.nameOf(dataNode + 1); name != (nodeName{"data", true}) {
		t.Errorf("the old link is %v", name)
	}
	node, err := s.referName(nodeName{text: "new"})
	if name, _ := s.nameOf(node); err != nil || name.text != "new" {
		t.Errorf("a new name is %q (%v)", name.text, err)
	}
	if _, err := InheritState(stateIn(t, 3)); err == nil || !strings.Contains(err.Error(), "format 3") {
		t.Errorf("a newer format gives %v", err)
	}
}
