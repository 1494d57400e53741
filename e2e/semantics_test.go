package e2e

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testnas"
	"stagefs/internal/testkit/testtree"
)

var semanticsFiles = map[string]string{"small": noise(1, 70_001), "large": noise(2, 3<<20+17), "empty": "", "dir/inner": "x"}

func TestSemanticsOfALocalFileSystem(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"unstaged", "main", "sealed"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			config := unsealedConfig
			if how == "sealed" {
				testenv.NeedRoot(t)
				config = sealedConfig + "warm = false\n"
			}
			checkSemantics(t, config, how, checkDirectReads)
		})
	}
}

func TestSemanticsOfAnImage(t *testing.T) {
	needImageSupport(t)
	const config = imagesOn + sealedConfig + "warm = false\n"
	t.Run("files", func(t *testing.T) { checkSemantics(t, config, "image", checkDirectReadsUnlessRefused) })
	t.Run("loops", func(t *testing.T) {
		testenv.NeedLoop(t)
		checkSemantics(t, config+"image_loops = true\n", "image", checkDirectReads)
	})
}

func checkSemantics(t *testing.T, config, how string, checkDirect func(*testing.T, string)) {
	n := startNode(t, config)
	checks := map[string]func(*testing.T, string){
		"mmap": checkMmap, "direct": checkDirect, "locks": checkFileLocks,
		"erofs": checkReadOnly, "exec": checkExec, "statfs": checkStatfs,
	}
	program, err := os.ReadFile(testenv.NeedProgram(t, "echo"))
	succeed(t, err)
	for name := range checks { // a copy each, so that each is the first to read
		layFiles(t, n.source("d", name), semanticsFiles)
	}
	layFiles(t, n.source("d", "exec"), map[string]string{"echo": string(program)})
	succeed(t, os.Chmod(n.source("d", "exec", "echo"), 0o755))
	if how != "unstaged" {
		wantSame(t, "served", n.stage("d").Served, how)
	}
	for name, check := range checks {
		t.Run(name, func(t *testing.T) { check(t, n.mounted("d", name)) })
	}
}

func openUntilTheEnd(t *testing.T, path string, flags int) *os.File {
	t.Helper()
	f, err := os.OpenFile(path, os.O_RDONLY|flags, 0)
	succeed(t, err)
	t.Cleanup(func() { f.Close() })
	return f
}

func wantRefusal(t *testing.T, what string, err error, want unix.Errno) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func checkMmap(t *testing.T, root string) {
	for _, name := range []string{"small", "large"} {
		for _, mode := range []int{unix.MAP_SHARED, unix.MAP_PRIVATE} {
			want := semanticsFiles[name]
			data, err := unix.Mmap(int(openUntilTheEnd(t, root+"/"+name, 0).Fd()), 0, len(want), unix.PROT_READ, mode)
			succeed(t, err)
			// The faults are taken in a system call, where they cannot stall the runtime that the test NAS reports to.
			succeed(t, unix.Madvise(data, unix.MADV_POPULATE_READ))
			wantSame(t, name+" is mapped right", string(data) == want, true)
			succeed(t, unix.Munmap(data))
		}
	}
}

func checkDirectReads(t *testing.T, root string) {
	buf, err := unix.Mmap(-1, 0, 4<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	succeed(t, err)
	for _, name := range []string{"small", "large", "empty"} {
		f, want := openUntilTheEnd(t, root+"/"+name, unix.O_DIRECT), semanticsFiles[name]
		for _, off := range []int{8192, 0} {
			n, err := unix.Pread(int(f.Fd()), buf, int64(off))
			succeed(t, err)
			wantSame(t, fmt.Sprintf("%s from %d is right", name, off), string(buf[:n]) == want[min(off, len(want)):], true)
		}
	}
	succeed(t, unix.Munmap(buf))
}

// checkDirectReadsUnlessRefused allows the limit of an image that is mounted from files: EINVAL from the open.
func checkDirectReadsUnlessRefused(t *testing.T, root string) {
	f, err := os.OpenFile(root+"/small", os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		wantRefusal(t, "an open with O_DIRECT", err, unix.EINVAL)
		return
	}
	succeed(t, f.Close())
	checkDirectReads(t, root)
}

func checkFileLocks(t *testing.T, root string) {
	for _, name := range []string{"small", "large"} {
		a, b := openUntilTheEnd(t, root+"/"+name, 0), openUntilTheEnd(t, root+"/"+name, 0)
		succeed(t, unix.Flock(int(a.Fd()), unix.LOCK_EX))
		wantRefusal(t, "a second flock", unix.Flock(int(b.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
		succeed(t, unix.Flock(int(a.Fd()), unix.LOCK_UN), unix.Flock(int(b.Fd()), unix.LOCK_SH|unix.LOCK_NB))
		probe := unix.Flock_t{Type: unix.F_WRLCK}
		succeed(t, unix.FcntlFlock(a.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK, Len: 10}), unix.FcntlFlock(b.Fd(), unix.F_OFD_GETLK, &probe))
		wantSame(t, "the lock that is seen", probe.Type, unix.F_RDLCK)
	}
}

func checkReadOnly(t *testing.T, root string) {
	file, fresh := root+"/small", root+"/new"
	_, writing := os.OpenFile(file, os.O_RDWR, 0)
	for what, err := range map[string]error{
		"open": writing, "create": os.WriteFile(fresh, nil, 0o644), "mkdir": os.Mkdir(fresh, 0o755),
		"unlink": unix.Unlink(file), "rmdir": unix.Rmdir(root + "/dir"), "rename": os.Rename(file, fresh),
		"link": os.Link(file, fresh), "symlink": os.Symlink("small", fresh), "mkfifo": unix.Mkfifo(fresh, 0o644),
		"chmod": os.Chmod(file, 0o600), "chown": os.Chown(file, 1, 1), "truncate": os.Truncate(file, 0),
		"utimes": unix.Utimes(file, nil), "setxattr": unix.Setxattr(file, "user.a", []byte("b"), 0), "access": unix.Access(file, unix.W_OK),
	} {
		wantRefusal(t, what, err, unix.EROFS)
	}
	wantOnlyFiles(t, root, semanticsFiles)
}

func checkExec(t *testing.T, root string) {
	// A shell does the exec, which would otherwise hold up this process until the NAS answers.
	run := func(program string) harness.Result {
		return harness.Run(t, harness.Command{Program: "sh", Args: []string{"-c", `"$0" hello`, root + "/" + program}})
	}
	wantSame(t, "output", run("echo").Want(t, 0).Stdout, "hello\n")
	run("small").Want(t, 126)
}

func checkStatfs(t *testing.T, root string) {
	var st unix.Statfs_t
	succeed(t, unix.Statfs(root, &st))
	if st.Blocks == 0 || st.Bavail > st.Blocks || st.Bsize < 512 || st.Namelen != 255 || st.Flags&unix.ST_RDONLY == 0 {
		t.Errorf("statfs gives %+v", st)
	}
}

type listedEntry struct {
	name        string
	inode, next uint64
}

// listFrom reads a directory from an offset to its end.
func listFrom(t *testing.T, dir string, offset uint64) (entries []listedEntry) {
	t.Helper()
	f, err := os.Open(dir)
	succeed(t, err)
	defer f.Close()
	_, err = unix.Seek(int(f.Fd()), int64(offset), io.SeekStart)
	succeed(t, err)
	for buf := make([]byte, 8192); ; {
		n, err := unix.Getdents(int(f.Fd()), buf)
		succeed(t, err)
		if n == 0 {
			return entries
		}
		for rest := buf[:n]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[16:]):] {
			entries = append(entries, listedEntry{unix.ByteSliceToString(rest[19:]), binary.NativeEndian.Uint64(rest), binary.NativeEndian.Uint64(rest[8:])})
		}
	}
}

// checkWideDirectory lists one directory of empty files before staging, after it, and after a restart.
func checkWideDirectory(t *testing.T, files int) {
	flat := testtree.Flat{Files: files, PerDir: files}
	n := startNodeOn(t, testnas.New(t, testnas.Options{Synthetic: &flat, SyntheticAt: "sets/d/v1", Timeout: time.Minute}), "warm = false\nhot_files = 0\n")
	dir := n.mounted("d", flat.DirName(0))
	var early unix.Stat_t
	succeed(t, unix.Stat(filepath.Join(dir, flat.FileName(files/2)), &early))
	wantSame(t, "listings for one name", n.nas.Counts().Ops[testnas.Readdir], 0)

	began := time.Now()
	first := listFrom(t, dir, 0)
	t.Logf("listed after %v", time.Since(began))
	inodes, seen := map[string]uint64{}, map[uint64]bool{}
	for _, e := range first {
		inodes[e.name], seen[e.inode] = e.inode, true
	}
	if len(first) != files+2 || len(inodes) != files+2 || len(seen) != files+2 {
		t.Fatalf("%d entries, %d names and %d inode numbers for %d files", len(first), len(inodes), len(seen), files)
	}
	wantSame(t, "the inode number of a name that was looked up first", inodes[flat.FileName(files/2)], early.Ino)
	again := func(when string) {
		t.Helper()
		for _, at := range []int{files - 700, files - 1, files + 1} {
			wantSame(t, fmt.Sprintf("%s, the listing after entry %d is the same", when, at), slices.Equal(listFrom(t, dir, first[at].next), first[at+1:]), true)
		}
		wantSame(t, when+", the listing is the same", slices.Equal(listFrom(t, dir, 0), first), true)
		t.Logf("%s, listed after %v", when, time.Since(began))
	}
	stage := n.Command("stage", "d@v1")
	stage.Timeout = 10 * time.Minute // a million entries take one on a busy machine
	harness.Run(t, stage).Want(t, 0)
	wantSame(t, "files", n.status("d").Files, int64(files))
	t.Logf("staged after %v", time.Since(began))
	again("after stage")
	n.Restart()
	again("after a restart")
}

func TestSemanticsOfAWideDirectory(t *testing.T) {
	t.Parallel()
	checkWideDirectory(t, shortOr(1500, 3000))
}

func TestSemanticsOfAWideDirectoryInAnImage(t *testing.T) {
	needImageSupport(t)
	const files = 1500
	flat := testtree.Flat{Files: files, PerDir: files, Size: 1}
	n := startNodeOn(t, testnas.New(t, testnas.Options{Synthetic: &flat, SyntheticAt: "sets/d/v1"}), imagesOn+sealedConfig)
	wantSame(t, "served", n.stage("d").Served, "image")
	dir := n.mounted("d", flat.DirName(0))
	first := listFrom(t, dir, 0)
	inodes := map[uint64]bool{}
	for _, e := range first {
		var st unix.Stat_t
		succeed(t, unix.Stat(filepath.Join(dir, e.name), &st))
		wantSame(t, "the inode number of "+e.name, st.Ino, e.inode)
		inodes[e.inode] = true
	}
	wantSame(t, "entries", len(first), files+2)
	wantSame(t, "inode numbers", len(inodes), files+2)

	n.Restart()
	wantSame(t, "served after a restart", n.stage("d").Served, "image")
	for _, at := range []int{0, files - 700, files + 1} {
		wantSame(t, fmt.Sprint("the listing is the same after entry ", at), slices.Equal(listFrom(t, dir, first[at].next), first[at+1:]), true)
	}
}

// checkSparseFile stages a local file that has data only at its start, middle and end.
func checkSparseFile(t *testing.T, config, served, engine string, size int64) {
	root := testenv.TempDir(t)
	layFiles(t, root, map[string]string{"d/v1/sparse": ""})
	f, err := os.OpenFile(root+"/d/v1/sparse", os.O_RDWR, 0)
	succeed(t, err)
	defer f.Close()
	marks := []int64{0, size / 2, min(4<<30, size/4*3) - 4, size - 8}
	for _, off := range marks {
		_, err := f.WriteAt([]byte(noise(uint64(off), 8)), off)
		succeed(t, err)
	}
	d := harness.Start(t, harness.Options{Sources: []string{root + "/{dataset}/{version}"}, Config: config, Args: []string{"--engine", engine, "--capacity", "128MiB"}})
	check := func() {
		t.Helper()
		mounted, err := os.Open(d.Path("d/v1/sparse"))
		succeed(t, err)
		defer mounted.Close()
		for _, off := range append(marks, size/3, size) {
			got, want := make([]byte, 64), make([]byte, 64)
			n, _ := mounted.ReadAt(got, off)
			m, _ := f.ReadAt(want, off)
			wantSame(t, fmt.Sprint("the bytes at ", off), fmt.Sprintf("%x", got[:n]), fmt.Sprintf("%x", want[:m]))
		}
	}
	check()
	d.Stage("d@v1") // it fits only if its holes take no room
	wantSame(t, "bytes", d.Status("d@v1").Bytes, size)
	wantSame(t, "served", d.Status("d@v1").Served, served)
	check()
	d.Restart()
	check()
}

func TestSemanticsOfASparseFile(t *testing.T) {
	t.Parallel()
	eachStagingEngine(t, func(t *testing.T, engine string) { checkSparseFile(t, unsealedConfig, "main", engine, 200<<20+5) })
}

func TestSemanticsOfASparseFileInAnImage(t *testing.T) {
	needImageSupport(t)
	checkSparseFile(t, imagesOn+sealedConfig, "image", "auto", 200<<20+5)
}

func TestSemanticsOfPassthrough(t *testing.T) {
	t.Parallel()
	n := startNode(t, unsealedConfig)
	if !n.Info().Passthrough {
		testenv.Missing(t, "needs FUSE passthrough: root, and Linux 6.9")
	}
	content := noise(5, 9<<20)
	layFiles(t, n.source("d"), map[string]string{"early": content, "late": content})
	reached, release := n.holdReads(func(_ string, offset int64) bool { return offset >= 8<<20 })
	n.stage("d", "--no-wait")
	harness.Eventually(t, "the fetch to be under way", reached)
	early := openUntilTheEnd(t, n.mounted("d", "early"), 0)
	head := make([]byte, 4096)
	_, err := io.ReadFull(early, head)
	succeed(t, err)
	release()
	n.stage("d")

	// The kernel refuses to open one file in both ways at once.
	wantFileContent(t, n.mounted("d", "early"), content)
	tail, err := io.ReadAll(early)
	succeed(t, err, early.Close())
	wantSame(t, "the early descriptor reads right", string(head)+string(tail) == content, true)
	wantSame(t, "passthrough opens", n.Metric("stagefs_passthrough_opens_total"), 0)
	harness.Eventually(t, "the release", func() bool { return n.Metric("stagefs_open_handles") == 0 })

	served := n.Metric("stagefs_read_bytes_total")
	openUntilTheEnd(t, n.mounted("d", "late"), 0)
	wantFileContent(t, n.mounted("d", "late"), content)
	wantFileContent(t, n.mounted("d", "early"), content)
	wantSame(t, "passthrough opens", n.Metric("stagefs_passthrough_opens_total"), 3)
	wantSame(t, "bytes served by the daemon", n.Metric("stagefs_read_bytes_total"), served)
}

func TestSemanticsOfSpecialFiles(t *testing.T) {
	t.Parallel()
	eachStagingEngine(t, func(t *testing.T, engine string) {
		source := testenv.TempDir(t)
		layFiles(t, source, map[string]string{"file": "x"})
		succeed(t, unix.Mkfifo(source+"/fifo", 0o644), unix.Mknod(source+"/socket", unix.S_IFSOCK|0o644, 0))
		if os.Geteuid() == 0 {
			succeed(t, unix.Mknod(source+"/zero", unix.S_IFCHR|0o644, int(unix.Mkdev(1, 5))))
		}
		watch, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
		succeed(t, err)
		defer unix.Close(watch)
		_, err = unix.InotifyAddWatch(watch, source+"/fifo", unix.IN_OPEN)
		succeed(t, err)
		d := harness.Start(t, harness.Options{Single: source, Args: []string{"--engine", engine}})
		d.Stage(source)
		wantSame(t, "bytes", d.Status(source).Bytes, 1)
		succeed(t, testtree.Compare(source, d.Mount))
		_, err = unix.Read(watch, make([]byte, 4096))
		wantRefusal(t, "news of an open of the FIFO", err, unix.EAGAIN)
	})
}
