package e2e

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/imagemount"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testtree"
)

// These tests run alone: a namespace or a child of another test would hold their images.

const imagesOn = "image = true\n"

func needImageSupport(t testing.TB) {
	t.Helper()
	testenv.NeedRoot(t)
	if _, err := imagemount.Probe(testenv.TempDir(t)); err != nil {
		testenv.Missing(t, "this node mounts no image: %v", err)
	}
}

func startImageNode(t testing.TB, config string) *node {
	t.Helper()
	needImageSupport(t)
	return startRootNode(t, imagesOn+config)
}

// wantImage requires that both the daemon and the kernel say that an image serves the version.
func (n *node) wantImage(dataset string) {
	n.t.Helper()
	var st unix.Statfs_t
	n.must(unix.Statfs(n.mounted(dataset), &st))
	if s := n.Status(dataset + "@v1"); s.Served != "image" || s.WhyNoImage != "" || uint32(st.Type) != unix.EROFS_SUPER_MAGIC_V1 {
		n.t.Fatalf("%s is served as %q (%s) by a file system of type %#x, want an image", dataset, s.Served, s.WhyNoImage, st.Type)
	}
}

func (n *node) waitServed(dataset, want, whyNoImage string) {
	n.t.Helper()
	n.until(func() error {
		if s := n.Status(dataset + "@v1"); s.Served != want || !strings.Contains(string(s.WhyNoImage), whyNoImage) {
			return fmt.Errorf("%s is served as %q (%s), want %q (%s)", dataset, s.Served, s.WhyNoImage, want, whyNoImage)
		}
		return nil
	})
}

func (n *node) imageFiles() []string {
	paths, _ := filepath.Glob(filepath.Join(n.CacheDir, "gen", "*", "image"))
	return paths
}

func (n *node) deviceOf(path string) uint64 {
	n.t.Helper()
	var st unix.Stat_t
	n.must(unix.Stat(path, &st))
	return st.Dev
}

func TestImageServesAReadyVersion(t *testing.T) {
	n := startImageNode(t, "")
	path := n.offer("data", smallFiles)
	wantSame(t, "served when stage returns", n.stage("data", "--warm").Served, "image")
	n.wantImage("data")
	n.nas.Reset()
	n.wantSameAsSource("data")
	wantBytesRead(t, n.nas, 0)
	wantSame(t, "the metric", n.Metric("stagefs_version_image"), 1)

	device := n.deviceOf(path)
	n.stage("data")
	wantSame(t, "the device after a second stage", n.deviceOf(path), device)

	if n.Info().Passthrough {
		n.ready("large", largeFiles)
		n.waitServed("large", "main", "large files")
		if r := n.Run("status", "large@v1").Want(t, 0); !strings.Contains(r.Stdout, "large files") {
			t.Errorf("status does not say why there is no image: %v", r)
		}
		n.evict("large@v1")
	}

	n.evict("data@v1")
	n.waitOnlyData(nil)
	wantSame(t, "images left", len(n.imageFiles()), 0)
	n.wantSameAsSource("data")
}

func TestImageFlags(t *testing.T) {
	needImageSupport(t)
	n := newRootNode(t, harness.Options{Args: []string{"--image"}, Config: "seal = false\n"})
	n.Start()
	n.ready("data", smallFiles)
	n.wantImage("data")
	n.Run("mount", n.nas.Path("data"), testenv.TempDir(t), "--image").Want(t, 2, "stagefs daemon --image")
}

func TestImageFallsBackAndSaysWhy(t *testing.T) {
	needImageSupport(t)
	n := startRootNode(t, "")
	n.ready("data", smallFiles)
	n.waitServed("data", "sealed", "")
	obstacle := filepath.Join(filepath.Dir(n.dataFiles()[0]), "image")
	n.must(os.MkdirAll(filepath.Join(obstacle, "in the way"), 0o700))
	reloadAndWait(t, n.Daemon, noPrefetchConfig+imagesOn)
	status := n.stage("data")
	if status.Served != "sealed" || status.WhyNoImage == "" || strings.Contains(string(status.WhyNoImage), "prepared") {
		t.Fatalf("the version is served as %q, for the reason %q", status.Served, status.WhyNoImage)
	}
	n.wantSameAsSource("data")

	n.must(os.RemoveAll(obstacle))
	harness.Eventually(t, "a stage to try again", func() bool { return n.stage("data").Served == "image" })
	n.wantImage("data")
}

func TestImageInUseIsNotEvicted(t *testing.T) {
	n := startImageNode(t, "warm = false\n")
	path := n.ready("data", smallFiles)
	device, file := n.deviceOf(path), filepath.Join(path, smallFiles.Path(0))
	sleepIn := func(script string) (stop func()) {
		_, stop = n.startSleeper(harness.Command{
			Program: testenv.NeedProgram(t, "unshare"),
			Args:    []string{"--mount", "--propagation", "private", "sh", "-ec", script + "; exec sleep 600", "sh", path, file, testenv.TempDir(t)},
		})
		return stop
	}
	for name, hold := range map[string]func() (letGo func()){
		"an open file":                 func() func() { f := n.open(file); return func() { _ = f.Close() } },
		"a file open in a namespace":   func() func() { return sleepIn(`exec 3<"$2"`) },
		"a working directory":          func() func() { return sleepIn(`cd "$1"`) },
		"an idle bind mount":           func() func() { return sleepIn(`mount --bind "$1" "$3"`) },
		"an idle bind mount of a file": func() func() { return sleepIn(`touch "$3/f"; mount --bind "$2" "$3/f"`) },
		"an idle overlay": func() func() {
			return sleepIn(`mkdir "$3/empty" "$3/top"; mount -t overlay -o "lowerdir=$1:$3/empty" overlay "$3/top"`)
		},
	} {
		letGo := hold()
		for _, flags := range [][]string{{"--dry-run"}, nil} {
			if r := n.Run(append([]string{"evict", "data@v1"}, flags...)...); r.Code != 4 {
				t.Fatalf("with %s: %v", name, r)
			}
		}
		n.wantImage("data")
		wantSame(t, "the device after an eviction was refused for "+name, n.deviceOf(path), device)
		letGo()
	}

	sleepIn("true") // a namespace that only has a copy of all mounts holds nothing
	n.evict("data@v1")
	n.waitOnlyData(nil)
}

func TestImageOfARefreshedVersionLivesOnForItsReader(t *testing.T) {
	n := startImageNode(t, "")
	n.write("data/v1/changed", "old")
	path := n.ready("data", smallFiles)
	old := n.open(path)
	n.write("data/v1/changed", "newer")
	n.stage("data", "--refresh")
	n.wantImage("data")
	n.wantSameAsSource("data")

	n.Replace(syscall.SIGKILL)
	n.evict("data@v1")
	n.stage("data")
	wantSame(t, "images while the old one is open", len(n.imageFiles()), 2)
	n.wantFile(fmt.Sprintf("/proc/self/fd/%d/changed", old.Fd()), "old")
	n.must(old.Close())
	harness.Eventually(t, "the old generation to go", func() bool { return len(n.imageFiles()) == 1 })
	n.wantSameAsSource("data")
}

func TestImageIsReadWhileTheDaemonIsDead(t *testing.T) {
	n := startImageNode(t, "warm = false\n")
	path := n.ready("data", smallFiles)
	device := n.deviceOf(path)
	read := func(i int) {
		got := harness.Run(t, harness.Command{Program: "cat", Args: []string{filepath.Join(path, smallFiles.Path(i))}, User: &labStranger}).Want(t, 0)
		n.wantFile(n.source("data", smallFiles.Path(i)), got.Stdout)
	}
	// The first read lets the user through the gates above, and with the second the kernel keeps those again.
	read(0)
	read(0)
	killed := n.whileUnserved(func() {
		for i := range smallFiles.Files {
			read(i)
		}
	})
	n.waitSuccessor(killed)
	n.wantImage("data")
	n.stage("data", "--warm")
	wantSame(t, "the device after a takeover", n.deviceOf(path), device)

	// A clean stop leaves an open file readable, and the next daemon knows that it is open.
	open := n.open(filepath.Join(path, smallFiles.Path(1)))
	n.Stop()
	mounts, err := testenv.Mounts(n.Mount)
	n.must(err)
	wantSame(t, "mounts after a stop", len(mounts), 0)
	content, err := io.ReadAll(open)
	n.must(err)
	n.wantFile(n.source("data", smallFiles.Path(1)), string(content))
	n.Start()
	n.waitServed("data", "image", "")
	n.Run("evict", "data@v1").Want(t, 4, "elsewhere")
	n.waitServed("data", "image", "")
	n.wantSameAsSource("data")
}

func TestImageFollowsTheSetting(t *testing.T) {
	n := startImageNode(t, "warm = false\n")
	path := n.ready("data", smallFiles)
	n.must(unix.Unmount(path, unix.MNT_DETACH))
	n.waitServed("data", "image", "")

	open := n.open(filepath.Join(path, smallFiles.Path(0)))
	reloadAndWait(t, n.Daemon, noPrefetchConfig)
	wantSame(t, "served while a file is open", n.stage("data").Served, "image")
	n.must(open.Close())
	harness.Eventually(t, "the version to be sealed", func() bool { return n.stage("data").Served == "sealed" })
	harness.Eventually(t, "the image to be removed", func() bool { return len(n.imageFiles()) == 0 })
	n.wantSameAsSource("data")

	n.Reload(noPrefetchConfig + imagesOn)
	n.waitServed("data", "image", "")
	n.wantSameAsSource("data")
}

func TestImageServesNoDamageThatWasFound(t *testing.T) {
	n := startImageNode(t, "warm = false\n")
	path := n.ready("data", smallFiles)
	n.linkCopy("data/v1", "data/v2")
	sibling := n.Stage("data@v2")
	old := fmt.Sprintf("/proc/self/fd/%d/.", n.open(path).Fd())
	for _, file := range n.dataFiles() {
		if info, err := os.Stat(file); err == nil && info.Size() > 0 {
			n.must(spoilFile(file))
			break
		}
	}
	for _, root := range []string{path, sibling} {
		if testtree.Compare(n.source("data"), root, testtree.SkipRoot) == nil {
			t.Fatalf("%s has not read the damaged segment", root)
		}
	}

	n.Run("verify", "data@v1").Want(t, 9)
	if served := n.Status("data@v1").Served; served == "image" {
		t.Fatal("an image serves a version that is known to be damaged")
	}
	n.wantSameAsSource("data")

	n.OK("verify", "data@v1", "--repair")
	for _, root := range []string{path, old, sibling} {
		n.must(testtree.Compare(n.source("data"), root, testtree.SkipRoot))
	}
	n.waitServed("data", "image", "")
	n.wantSameAsSource("data")
}

func TestImageWithACutSegmentIsRepaired(t *testing.T) {
	n := startImageNode(t, "warm = false\n")
	path := n.ready("data", smallFiles)
	n.must(cutFile(n.dataFiles()[0]))
	last := smallFiles.Path(smallFiles.Files - 1)
	if content, err := os.ReadFile(filepath.Join(path, last)); err == nil {
		n.wantFile(n.source("data", last), string(content))
	} else if !errors.Is(err, unix.EIO) {
		t.Fatal(err)
	}
	n.until(func() error { return testtree.Compare(n.source("data"), path, testtree.SkipRoot) })
	n.waitServed("data", "image", "")
	n.wantSameAsSource("data")
}

func TestImageReadersCountAsUse(t *testing.T) {
	n := startImageNode(t, "")
	path := n.offer("data", smallFiles)
	n.stage("data", "--warm", "--lease", "idle")
	n.wantImage("data")
	n.stage("data", "--warm")
	useOf := func(lease string) api.Use {
		return harness.JSON[api.Released](t, n.Run("release", lease, "--json").Want(t, 0)).Versions[0].Use
	}
	wantSame(t, "the use by a lease under which it was only warmed", useOf("idle"), api.Unused)

	for _, lease := range []string{"first", "right-after-another-reader"} {
		n.stage("data", "--lease", lease)
		n.must(n.open(filepath.Join(path, smallFiles.Path(0))).Close())
		wantSame(t, "the use by the lease "+lease, useOf(lease), api.Used)
	}

	n.Replace(syscall.SIGUSR2)
	before := n.Status("data@v1").LastUsed
	harness.Eventually(t, "a read to count as use after a takeover", func() bool {
		n.wantSameAsSource("data")
		return n.Status("data@v1").LastUsed.After(before)
	})
}
