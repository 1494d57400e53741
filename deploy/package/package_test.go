// Package package_test tests what the packages install beside the binary.
package package_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"stagefs/internal/testkit/testenv"
)

const (
	addedWord = "# The stagefs package added fuse.stagefs to the next line.\n"
	addedLine = "# The stagefs package added the next line.\n"
)

func succeed(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func prune(t *testing.T, action, file string) error {
	return exec.CommandContext(t.Context(), "./prune-updatedb", action, file).Run()
}

func wantContent(t *testing.T, file, want string) {
	t.Helper()
	got, err := os.ReadFile(file)
	if err != nil || string(got) != want {
		t.Fatalf("got %q (%v), want %q", got, err, want)
	}
}

func TestPruneAddsOnceAndUndoes(t *testing.T) {
	for name, c := range map[string]struct{ before, after string }{
		"Debian":        {"# PRUNENAMES=\".git\"\nPRUNEFS=\"NFS afs\"\nPRUNEPATHS=\"/tmp\"\n", "# PRUNENAMES=\".git\"\n" + addedWord + "PRUNEFS=\"fuse.stagefs NFS afs\"\nPRUNEPATHS=\"/tmp\"\n"},
		"RHEL":          {"PRUNEFS = \"9p afs\"\n", addedWord + "PRUNEFS = \"fuse.stagefs 9p afs\"\n"},
		"empty list":    {"PRUNEFS=\"\"\n", addedWord + "PRUNEFS=\"fuse.stagefs \"\n"},
		"in a comment":  {"\tPRUNEFS=\"nfs\" # fuse.stagefs \"\r\n", addedWord + "\tPRUNEFS=\"fuse.stagefs nfs\" # fuse.stagefs \"\r\n"},
		"a longer name": {"PRUNEFS=\"fuse.stagefs2\"\n", addedWord + "PRUNEFS=\"fuse.stagefs fuse.stagefs2\"\n"},
		"shell":         {"PRUNEFS=a\nexport PRUNEFS='b\nc'\n", "PRUNEFS=a\n" + addedWord + "export PRUNEFS='fuse.stagefs b\nc'\n"},
		"commented out": {"#PRUNEFS=\"nfs\"\n", "#PRUNEFS=\"nfs\"\n" + addedLine + "PRUNEFS=\"fuse.stagefs\"\n"},
		"empty file":    {"", addedLine + "PRUNEFS=\"fuse.stagefs\"\n"},
		"listed":        {"PRUNEFS=\"nfs\tFUSE.stagefs\"", "PRUNEFS=\"nfs\tFUSE.stagefs\""},
		"listed first":  {"PRUNEFS=\"fuse.stagefs nfs\"\n", "PRUNEFS=\"fuse.stagefs nfs\"\n"},
		"listed below":  {"PRUNEFS=\"nfs\nfuse.stagefs\"\n", "PRUNEFS=\"nfs\nfuse.stagefs\"\n"},
	} {
		t.Run(name, func(t *testing.T) {
			file := filepath.Join(t.TempDir(), "updatedb.conf")
			succeed(t, os.WriteFile(file, []byte(c.before), 0o644), prune(t, "add", file), prune(t, "add", file))
			wantContent(t, file, c.after)
			succeed(t, prune(t, "remove", file))
			wantContent(t, file, c.before)
		})
	}
}

func TestPruneKeepsWhatIsNotItsOwn(t *testing.T) {
	dir := t.TempDir()
	file, link := dir+"/file", dir+"/link"
	succeed(t, prune(t, "add", file))
	if _, err := os.Stat(file); err == nil {
		t.Fatal("it made a file that belongs to another package")
	}

	succeed(t, os.WriteFile(file, []byte("PRUNEFS=nfs\n"), 0o640), os.Symlink("file", link))
	if prune(t, "add", file) == nil {
		t.Error("it reported success on a form that it cannot edit")
	}
	wantContent(t, file, "PRUNEFS=nfs\n")

	extended := addedLine + "PRUNEFS=\"fuse.stagefs nfs\"\n"
	succeed(t, os.WriteFile(file, []byte(extended), 0), prune(t, "remove", file))
	wantContent(t, file, extended)

	succeed(t, os.WriteFile(file, []byte("# no final newline"), 0), prune(t, "add", link))
	wantContent(t, file, "# no final newline\n"+addedLine+"PRUNEFS=\"fuse.stagefs\"\n")
	info, err := os.Stat(file)
	succeed(t, err)
	left, err := os.ReadDir(dir)
	succeed(t, err)
	if info.Mode() != 0o640 || len(left) != 2 {
		t.Errorf("the mode is %v, and the directory holds %v", info.Mode(), left)
	}
}

// basePolicy is the least that secilc compiles, with the classes that the module names.
const basePolicy = `(class fd (use)) (class file (getattr ioctl read write)) (class chr_file (getattr ioctl read write))
(class unix_stream_socket (getattr getopt ioctl read write)) (class tcp_socket (getattr getopt ioctl read write))
(classorder (fd file chr_file unix_stream_socket tcp_socket))
(sid kernel) (sidorder (kernel)) (sensitivity s0) (sensitivityorder (s0))
(user u) (role r) (type init_t) (userrole u r) (roletype r init_t) (userlevel u (s0)) (userrange u ((s0) (s0)))
(sidcontext kernel (u r init_t ((s0) (s0)))) (allow init_t self (fd (use)))
`

// A block with a misspelt name is dropped in silence, so each grant is shown by a rule that forbids it.
func TestSELinuxModuleGrantsWhatTheStoreNeeds(t *testing.T) {
	secilc := testenv.NeedProgram(t, "secilc")
	dir := t.TempDir()
	compile := func(extra string) (string, error) {
		succeed(t, os.WriteFile(dir+"/base.cil", []byte(basePolicy+extra), 0o644))
		out, err := exec.CommandContext(t.Context(), secilc, "-o", dir+"/policy", "-f", dir+"/contexts", dir+"/base.cil", "../selinux/stagefs.cil").CombinedOutput()
		return string(out), err
	}
	const types = "(type fuse_device_t) (type tmpfs_t) (type unconfined_service_t)"
	for _, extra := range []string{"", types} {
		if out, err := compile(extra); err != nil {
			t.Fatalf("with %q: %v\n%s", extra, err, out)
		}
	}
	for _, grant := range []string{
		"fuse_device_t (chr_file (write))", "tmpfs_t (file (write))",
		"unconfined_service_t (fd (use))", "unconfined_service_t (unix_stream_socket (write))", "unconfined_service_t (tcp_socket (write))",
	} {
		if out, _ := compile(types + "(neverallow init_t " + grant + ")"); !strings.Contains(out, "neverallow check failed") {
			t.Errorf("%s is not granted: %s", grant, out)
		}
	}
}
