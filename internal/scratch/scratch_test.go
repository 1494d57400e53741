package scratch

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"stagefs/internal/config"
	"stagefs/internal/fault"
)

func choose(t *testing.T, candidates []string, source, mountpoint string) *Claim {
	t.Helper()
	claim, err := Choose(candidates, source, mountpoint)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(claim.Release)
	return claim
}

func TestEachLiveMountHasItsOwnCacheAndFindsItAgain(t *testing.T) {
	base := []string{t.TempDir()}
	first, second := choose(t, base, "/nas/a", "/m1"), choose(t, base, "/nas/a", "/m2")
	if other := choose(t, base, "/nas/b", "/m3"); first.Dir == second.Dir || other.Dir == first.Dir || other.Dir == second.Dir {
		t.Fatalf("caches are shared: %s, %s, %s", first.Dir, second.Dir, other.Dir)
	}
	if info, err := os.Stat(first.Dir); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the cache is %v, %v", info, err)
	}
	first.Release()
	second.Release()
	if got := choose(t, base, "/nas/a", "/m2").Dir; got != second.Dir {
		t.Errorf("the second mount came back to %s, not %s", got, second.Dir)
	}
	if got := choose(t, base, "/nas/a", "/elsewhere").Dir; got != first.Dir {
		t.Errorf("a new mount got %s, and not the idle %s", got, first.Dir)
	}
}

func TestACacheThatADaemonHoldsIsPassedOver(t *testing.T) {
	base := []string{t.TempDir()}
	first := choose(t, base, "/nas/a", "/m")
	first.Release()
	lock, err := os.Create(filepath.Join(first.Dir, "lock"))
	if err != nil || !tryLock(lock) {
		t.Fatal("cannot lock: ", err)
	}
	defer lock.Close()
	if choose(t, base, "/nas/a", "/m").Dir == first.Dir {
		t.Error("chose the locked cache")
	}
}

func TestUnfitPlaces(t *testing.T) {
	source, open, good := t.TempDir(), t.TempDir(), t.TempDir()
	link, planted := filepath.Join(t.TempDir(), "link"), filepath.Join(open, "stagefs-"+strconv.Itoa(os.Geteuid()))
	if os.Symlink(source, link) != nil || os.Mkdir(planted, 0o700) != nil || os.Chmod(planted, 0o777) != nil {
		t.Fatal("cannot set up")
	}
	unfit := []string{"", "relative", filepath.Join(good, "missing"), source, link, open}
	if got := choose(t, append(unfit, good), source, "/m").Dir; !config.Within(got, good) || strings.Contains(got, "missing") {
		t.Errorf("chose %s", got)
	}
	if entries, _ := os.ReadDir(source); len(entries) > 0 {
		t.Error("wrote into the source")
	}
	if _, err := Choose(unfit, source, "/m"); fault.Of(err) != fault.NoSpace || !strings.Contains(err.Error(), "--cache-dir") {
		t.Errorf("got %v", err)
	}
}

func TestMemoryComesLast(t *testing.T) {
	disk := t.TempDir()
	memory, err := os.MkdirTemp("/dev/shm", "scratch")
	if err != nil {
		t.Skip("no tmpfs: ", err)
	}
	defer os.RemoveAll(memory)
	if fs, _ := Inspect(disk); fs.Medium != Disk {
		t.Skip("the temporary directory is not on a disk")
	}
	if c := choose(t, []string{memory, disk}, "/nas/a", "/m"); c.InMemory || !config.Within(c.Dir, disk) {
		t.Errorf("chose %+v over a disk", c)
	}
	if c := choose(t, []string{memory}, "/nas/a", "/m"); !c.InMemory {
		t.Errorf("%+v is not known to be in memory", c)
	}
}
