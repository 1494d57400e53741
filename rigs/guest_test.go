//go:build rigs

package rigs

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/testkit/testenv"
)

// TestGuest builds the package twice and runs package inguest on it, in an emulated machine without a network.
func TestGuest(t *testing.T) {
	t.Parallel() // with Slurm's jobs, which mostly wait but have deadlines: hence nice
	testenv.NeedRoot(t)
	qemu := testenv.NeedProgram(t, "qemu-system-x86_64")
	image := output(t, "nice", "./guest-image")
	share := testenv.TempDir(t)
	for _, version := range []string{"1.0.0", "1.0.1"} {
		output(t, "nice", "env", "GOARCH=amd64", "VERSION="+version, "../deploy/build-packages", filepath.Join(share, version))
	}
	sameFilesInBothFormats(t, filepath.Join(share, "1.0.0"))
	output(t, "nice", "env", "GOARCH=amd64", "CGO_ENABLED=0", "go", "test", "-c", "-tags", "rigs", "-o", share+"/inguest", "./inguest")
	// GUEST_STEPS picks steps by a regular expression, such as Install|Outage.
	writeFile(t, share+"/steps", "TestNode/("+os.Getenv("GUEST_STEPS")+")", 0o644)
	writeFile(t, share+"/main", "#!/bin/sh\ninstall /rig/inguest /usr/local/bin && exec inguest -test.v -test.timeout 20m -test.run \"$(cat /rig/steps)\"\n", 0o755)

	ctx, cancel := context.WithTimeout(t.Context(), 22*time.Minute)
	defer cancel()
	// The emulator is slow at wide instructions, and translates a library again at each new address: hence qemu64 and norandmaps.
	guest := exec.CommandContext(ctx, "nice", qemu,
		"-accel", "tcg,thread=multi", "-cpu", "qemu64", "-smp", "2", "-m", "2048",
		"-nodefaults", "-nic", "none", "-no-reboot", "-display", "none", "-serial", "file:"+share+"/console",
		"-kernel", image+"/vmlinuz", "-initrd", image+"/initrd",
		"-append", "console=ttyS0 panic=-1 quiet mitigations=off norandmaps init_on_alloc=0 stagefs.rig",
		"-drive", "file="+image+"/root.img,format=raw,if=virtio,snapshot=on",
		"-virtfs", "local,path="+share+",mount_tag=rig,security_model=none")
	guest.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if out, err := guest.CombinedOutput(); err != nil {
		t.Errorf("qemu: %v\n%s", err, out)
	}

	// QEMU exits 0 whatever happened inside. A file that is missing reads as a failure.
	report, _ := os.ReadFile(share + "/output")
	exit, _ := os.ReadFile(share + "/exit")
	t.Logf("in the guest:\n%s", report)
	if string(exit) != "0\n" || !strings.Contains(string(report), "--- PASS: TestNode ") {
		console, _ := os.ReadFile(share + "/console")
		t.Errorf("the guest's tests failed, with exit code %q; its console:\n%s", exit, console)
	}
}

// sameFilesInBothFormats stands in for installing the .rpm, which the guest cannot do.
func sameFilesInBothFormats(t *testing.T, dir string) {
	t.Helper()
	testenv.NeedProgram(t, "bsdtar")
	const sums = `set -o pipefail; cd "$1"; mkdir deb rpm
		dpkg-deb -x *.deb deb; bsdtar -xf *.rpm -C rpm
		for format in deb rpm; do
			find $format -type f ! -name 'changelog*' -printf '%f %m ' -exec sh -c 'sha256sum <"$0"' {} \; | sort >$format.sums
		done
		grep -q '^stagefs 755 ' rpm.sums; diff deb.sums rpm.sums >&2`
	output(t, "bash", "-ec", sums, "bash", dir)
}
