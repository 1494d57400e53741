//go:build rigs

package inguest

import (
	"fmt"
	"strings"
	"testing"
)

// images has the packaged unit serve an image in each way that the kernel has, and fall back without EROFS.
func images(t *testing.T) {
	var major, minor int
	if _, err := fmt.Sscanf(shell(t, "uname -r"), "%d.%d", &major, &minor); err != nil {
		t.Fatal(err)
	}
	t.Run("NoEROFS", imageFallsBack)
	if major == 6 && minor < 12 {
		t.Run("Loops", func(t *testing.T) { imageServes(t, "", "loop devices") })
		return
	}
	t.Run("Files", func(t *testing.T) { imageServes(t, "", "files") })
	t.Run("Loops", func(t *testing.T) { imageServes(t, "image_loops = true\n", "loop devices") })
}

func stageWithImages(t *testing.T, settings string) {
	t.Helper()
	startAfresh(t, "image = true\npassthrough = false\n"+settings+source("/nfs3")) // which shows POSIX ACLs
	must(t, "stranger", "stagefs", "stage", "--warm", "small@v1")
	sameTree(t, "stranger", "small/v1")
}

func wantDiagnosis(t *testing.T, phrase string) {
	t.Helper()
	if report := must(t, "stranger", "stagefs", "doctor", "--timeout", patience.String()); !strings.Contains(report, phrase) {
		t.Errorf("doctor does not say %q:\n%s", phrase, report)
	}
}

func awaitNoLoops(t *testing.T) {
	t.Helper()
	eventually(t, "no loop device is in use", func() bool { return shell(t, "losetup --all") == "" })
}

func imageFallsBack(t *testing.T) {
	const why, rule = "the kernel has no EROFS", "/etc/modprobe.d/no-erofs.conf"
	writeFile(t, rule, []byte("install erofs /bin/false\n"))
	defer shell(t, "rm "+rule)
	stageWithImages(t, "")
	if s := status(t, "stranger", "small@v1"); s.Served != "sealed" || s.WhyNoImage != why {
		t.Errorf("it is served as %q because %q", s.Served, s.WhyNoImage)
	}
	wantDiagnosis(t, why)
}

func imageServes(t *testing.T, settings, backing string) {
	wantImage := func(ref string) {
		t.Helper()
		if s := status(t, "owner", ref); s.Served != "image" {
			t.Fatalf("%s is served as %q because %q", ref, s.Served, s.WhyNoImage)
		}
	}
	stageWithImages(t, settings)
	wantImage("small@v1")
	wantDiagnosis(t, "mounted from "+backing)

	must(t, "owner", "stagefs", "stage", "private@v1", "acl@v1")
	wantImage("private@v1")
	wantImage("acl@v1")
	sameTree(t, "owner", "private/v1") // which has a large file
	must(t, "member", "cat", mount+"/acl/v1/granted")
	for _, closed := range []string{"/private/v1/large", "/acl/v1/granted", "/acl/v1/denied"} {
		if try(t, "stranger", "cat", mount+closed).code == 0 {
			t.Errorf("a stranger can read %s", closed)
		}
	}

	device := func() string { return must(t, "stranger", "stat", "--format=%d", mount+"/small/v1") }
	before := device()
	for _, command := range []string{"systemctl restart stagefs", "systemctl kill --kill-who=main -s KILL stagefs"} {
		replace(t, command)
		wantImage("small@v1")
		sameTree(t, "stranger", "small/v1")
		if after := device(); after != before {
			t.Errorf("after %q the image is on device %s, not %s", command, after, before)
		}
	}

	// An image counts as in use if the kernel takes over a second to let go of it.
	var evicted outcome
	eventually(t, "the image is no longer in use", func() bool {
		evicted = try(t, "root", "stagefs", "evict", "small@v1")
		return evicted.code != 4
	})
	if evicted.code != 0 {
		t.Fatalf("evicting the version: %+v", evicted)
	}
	shell(t, "systemctl stop stagefs")
	if lines := mounts(t); len(lines) > 0 {
		t.Errorf("mounted after stop: %q", lines)
	}
	awaitNoLoops(t)
}
