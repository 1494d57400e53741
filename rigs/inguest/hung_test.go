//go:build rigs

package inguest

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"stagefs/internal/api"
)

// slowMounts mounts a dataset of its own over each NFS version, as /slowN/slowN, and returns their names.
// The client caches attributes for long, so that a reader's next call on a stopped server is a read.
func slowMounts(t *testing.T) (datasets []string) {
	t.Helper()
	for _, version := range nfsVersions {
		dataset := "slow" + version
		fill(t, "for-"+dataset+"/v1", 20_000, numbered(3)...)
		fill(t, "for-"+dataset+"/v1", 8<<20, "large")
		point := filepath.Join("/", dataset, dataset)
		must(t, "root", "mount", "--mkdir", "-t", "nfs", "-o", "nosharecache,nolock,nocto,actimeo=600,timeo=20,vers="+version,
			"127.0.0.1:"+filepath.Join(export, "for-"+dataset), point)
		t.Cleanup(func() { must(t, "root", "umount", "--lazy", point) })
		datasets = append(datasets, dataset)
	}
	return datasets
}

// slowSources gives each of slowMounts a source, with some more keys.
func slowSources(datasets []string, keys string) (settings string) {
	for _, dataset := range datasets {
		settings += source("/"+dataset) + keys
	}
	return settings
}

// inKernel says whether some thread of a process is in a function of the kernel whose name has a prefix.
func inKernel(pid, prefix string) bool {
	return slices.ContainsFunc(orDie(filepath.Glob("/proc/"+pid+"/task/*/stack")), func(path string) bool {
		stack, _ := os.ReadFile(path) // the thread may have ended
		return strings.Contains(string(stack), "] "+prefix)
	})
}

// lockInode holds an NFS file's inode lock until the stopped server is back. A wait for the server
// itself can be killed, but a read's wait for this lock cannot. The server then refuses the
// change to squashed root, so the file stays as it was.
func lockInode(t *testing.T, f *os.File) (released func()) {
	t.Helper()
	answer := make(chan error, 1)
	go func() { answer <- f.Chmod(0o600) }()
	eventually(t, "chmod holds the inode's lock", func() bool { return inKernel("self", "nfs_setattr") })
	return func() {
		t.Helper()
		eventually(t, "chmod has returned", func() bool { return len(answer) > 0 })
		if err := <-answer; !errors.Is(err, fs.ErrPermission) {
			t.Fatalf("chmod by squashed root: %v", err)
		}
	}
}

// killedInOutage kills the serving process while the server is stopped and staging is in flight
// over each NFS version. With stuck, one of its threads outlives the kill until the server is back.
func killedInOutage(t *testing.T, engine string, stuck bool) {
	datasets := slowMounts(t)
	settings := "engine = \"" + engine + "\"\n"
	startAfresh(t, settings+slowSources(datasets, "bwlimit = \"200kB\"\n")+source("/nfs4"))
	must(t, "stranger", "stagefs", "stage", "--lease", "job", "small@v1", "shards@v1")
	r := startReaderOf(t, "small/v1", "shards/v1")
	large := orDie(os.Open("/slow3/slow3/v1/large"))
	defer large.Close()

	for _, dataset := range datasets {
		must(t, "stranger", "stagefs", "stage", "--no-wait", "--lease", "job", dataset+"@v1")
	}
	for _, dataset := range datasets {
		eventually(t, dataset+" has begun", func() bool { return status(t, "stranger", dataset+"@v1").LocalBytes > 0 })
	}
	configure(t, settings+slowSources(datasets, "")+source("/nfs4")) // the successor has no limit

	old := servingPID(t)
	defer shell(t, "systemctl start nfs-server")
	released := func() {}
	if stuck {
		// The daemon stands still meanwhile, or its own read might take the lock first.
		shell(t, "kill -STOP "+old+"; systemctl stop nfs-server")
		released = lockInode(t, large)
		shell(t, "kill -CONT "+old)
		eventually(t, "a read waits for the inode's lock", func() bool { return inKernel(old, "nfs_start_io") })
	} else {
		shell(t, "systemctl stop nfs-server")
		eventually(t, "a call waits for the server", func() bool { return inKernel(old, "nfs") })
	}
	r.lostNothing(t)

	replace(t, "kill -KILL "+old)
	seen := r.goesOn(t)
	if slices.Max(seen.Failed) > 1 { // this kernel cannot resend
		t.Errorf("a worker lost more than one request to the kill: %+v", seen)
	}
	if stuck && !inKernel(old, "nfs_start_io") {
		t.Error("no thread of the killed process is stuck")
	}
	for _, dataset := range datasets {
		if s := status(t, "root", dataset+"@v1"); s.LocalBytes == s.Bytes {
			t.Errorf("staging was not in flight: %+v", s)
		}
	}

	shell(t, "systemctl start nfs-server")
	released()
	eventually(t, "the killed process has ended", func() bool { return !inKernel(old, "") })
	for _, dataset := range datasets {
		eventually(t, dataset+" is ready", func() bool { return status(t, "stranger", dataset+"@v1").State == api.Ready })
		must(t, "stranger", "diff", "-r", filepath.Join(export, "for-"+dataset, "v1"), filepath.Join(mount, dataset, "v1"))
		must(t, "stranger", "stagefs", "verify", dataset+"@v1")
	}
	r.goesOn(t)
	healthy(t)
}
