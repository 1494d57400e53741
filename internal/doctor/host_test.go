package doctor

import (
	"errors"
	"io/fs"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"stagefs/internal/source"
)

// wantOne takes "LEVEL PART-OF-FIX", "ok", or "" for no finding at all.
func wantOne(t *testing.T, name string, findings []Finding, want string) {
	t.Helper()
	expect(t, findings)
	level, fix, _ := strings.Cut(want, " ")
	if want == "" && len(findings) == 0 {
		return
	}
	if len(findings) != 1 || string(findings[0].Level) != level || !strings.Contains(findings[0].Fix, fix) {
		t.Errorf("%s: got %+v, want %q", name, findings, want)
	}
}

func files(contents map[string]string) fs.FS {
	root := fstest.MapFS{}
	for name, content := range contents {
		root[name] = &fstest.MapFile{Data: []byte(content)}
	}
	return root
}

func TestEachCauseOfAFailedMountHasItsFix(t *testing.T) {
	for _, c := range []struct {
		setup fuseSetup
		want  string
	}{
		{fuseSetup{openErr: syscall.EACCES, mode: 0o600, moduleLoaded: true}, "mode 0600: as root, run `chmod 0666"},
		{fuseSetup{openErr: syscall.EPERM, mode: 0o666, moduleLoaded: true}, "device cgroup"},
		{fuseSetup{openErr: syscall.EPERM, mode: 0o600, root: true}, "device cgroup"},
		{fuseSetup{openErr: syscall.ENOENT}, "modprobe"},
		{fuseSetup{openErr: syscall.ENODEV, mode: 0o666}, "modprobe"},
		{fuseSetup{openErr: syscall.ENOENT, moduleLoaded: true}, "mknod"},
		{fuseSetup{mode: 0o666, root: true}, "CAP_SYS_ADMIN"},
		{fuseSetup{mode: 0o666}, "install the package fuse3"},
		{fuseSetup{mode: 0o666, hasHelper: true}, "setuid"},
	} {
		if got := c.setup.fix(); !strings.Contains(got, c.want) {
			t.Errorf("%+v: got %q, want %q", c.setup, got, c.want)
		}
	}
}

func TestSystemdVersions(t *testing.T) {
	for banner, want := range map[string]string{
		"systemd 239 (239-78.el8)\n+PAM": "warn -s USR2",
		"systemd 243":                    "warn -s USR2",
		"systemd 244":                    "warn repairs",
		"systemd 245 (245.4-4ubuntu3)":   "warn repairs",
		"systemd 246":                    "ok",
		"":                               "",
	} {
		wantOne(t, banner, systemdFindings(banner), want)
	}
}

func TestSELinux(t *testing.T) {
	const enforce, store = "sys/fs/selinux/enforce", "var/lib/selinux/targeted/active/modules/"
	for name, c := range map[string]struct {
		files map[string]string
		want  string
	}{
		"absent":     {nil, ""},
		"permissive": {map[string]string{enforce: "0"}, ""},
		"no module":  {map[string]string{enforce: "1", store + "100/init/cil": ""}, "warn -i /usr/share/selinux/packages/stagefs.cil"},
		"loaded":     {map[string]string{enforce: "1", store + "200/stagefs/cil": ""}, "ok"},
		"disabled":   {map[string]string{enforce: "1", store + "200/stagefs/cil": "", store + "disabled/stagefs": ""}, "warn semodule -e"},
		"in another policy": {
			map[string]string{enforce: "1", store + "200/stagefs/cil": "", "etc/selinux/config": "# SELINUXTYPE=x\nSELINUXTYPE=mls\n"}, "warn semodule -X",
		},
	} {
		wantOne(t, name, selinuxFindings(files(c.files)), c.want)
	}
}

func TestUpdatedb(t *testing.T) {
	for settings, want := range map[string]string{
		`PRUNEFS="nfs fuse.rclone"`:       "warn PRUNEFS",
		`# PRUNEFS="fuse.stagefs"`:        "warn PRUNEFS",
		`PRUNEFS="fuse" # "fuse.stagefs"`: "warn PRUNEFS",
		`PRUNEPATHS="/mnt/stage /mnt/"`:   "warn PRUNEFS",
		`PRUNEFS = "nfs FUSE.STAGEFS"`:    "ok",
		`PRUNEPATHS = "/tmp /mnt"`:        "ok",
	} {
		root := files(map[string]string{"usr/bin/updatedb": "", "etc/updatedb.conf": settings})
		wantOne(t, settings, updatedbFindings(root, "/mnt/stagefs"), want)
	}
	wantOne(t, "not installed", updatedbFindings(files(map[string]string{"etc/updatedb.conf": ""}), "/mnt/stagefs"), "")
}

func TestNameService(t *testing.T) {
	for switches, want := range map[string]string{
		"passwd: slurm files\ngroup: slurm files systemd # sss": "warn add sss",
		"group: files [SUCCESS=merge] slurm":                    "warn add sss",
		"group: slurm files sss":                                "",
		"group: files\nnetgroup: slurm":                         "",
	} {
		wantOne(t, switches, nsswitchFindings(switches), want)
	}
	wantOne(t, "known", userFindings("ann", source.Identity{Groups: []int{7}}, nil), "")
	wantOne(t, "no account", userFindings("4000", source.Identity{UID: 4000}, nil), "warn id USER")
	wantOne(t, "down", userFindings("ann", source.Identity{}, errors.New("timed out")), "warn id USER")
}
