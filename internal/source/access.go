package source

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stagefs/internal/fault"
	"stagefs/internal/manifest"
)

const (
	posixACL = "system.posix_acl_access"
	nfs4ACL  = "system.nfs4_acl"
)

// xattr calls get with a buffer that is large enough.
func xattr(get func(buf []byte) (int, error)) (value []byte, err error) {
	for _, size := range []int{256, 64 << 10} {
		value = make([]byte, size)
		err = retry(func() error {
			n, err := get(value)
			if err == nil {
				value = value[:n]
			}
			return err
		})
		if !errors.Is(err, unix.ERANGE) {
			break
		}
	}
	return value, err
}

// readACL records a POSIX ACL, which the kernel can apply in the mount, and
// gives a class to a file with an ACL of another kind, which only the server can.
func (t *Tree) readACL(dirfd int, file, path string, dev uint64, a *manifest.Attr) error {
	if t.Source.Settings().ServerACL {
		a.Class = classOf(a, []byte(path))
		return nil
	}
	if t.noXattrs.Load() == dev+1 {
		return nil
	}
	list, err := t.listXattrs(dirfd, file, dev)
	unlisted := errors.Is(err, unix.EOPNOTSUPP)
	// A server may list a file's attributes only for those who may read it, and yet give its ACL to anyone who names it.
	listRefused := isRefusal(err)
	if unlisted || listRefused {
		list = []byte(posixACL + "\x00" + nfs4ACL)
	} else if err != nil {
		return err
	}
	supported := false
	for name := range strings.SplitSeq(string(list), "\x00") {
		if name != posixACL && (!strings.HasPrefix(name, "system.") || !strings.HasSuffix(name, "acl")) ||
			name == "system.nfs4_sacl" || name == "system.nfs4_dacl" {
			continue
		}
		value, err := t.getXattr(dirfd, file, name)
		if !errors.Is(err, unix.EOPNOTSUPP) {
			supported = true
			t.Ops[OpXattr].Add(1)
		}
		switch {
		case errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EOPNOTSUPP):
		case isRefusal(err):
			a.Class = classOf(a, []byte(path))
		case err != nil:
			return err
		case name == posixACL:
			const header, entry = 4, 8
			if len(value) > header+3*entry {
				a.ACL = string(value)
			}
		case name != nfs4ACL || !modeSaysAll(value, a):
			a.Class = classOf(a, value)
		}
	}
	// An NFS server may give no ACL for one file and yet for the next. If it has none at all, the client knows and asks nothing.
	if unlisted && !supported && !t.Source.set.onNFS(dev) {
		t.noXattrs.Store(dev + 1)
	}
	if listRefused && !supported {
		a.Class = classOf(a, []byte(path)) // the list may have named an ACL of a third kind
	}
	return nil
}

// listXattrs answers EOPNOTSUPP if the ACLs should be asked for by name. So it does on NFS, whose
// client knows only two kinds, and where the list would cost NFS 4.2 one more request.
func (t *Tree) listXattrs(dirfd int, name string, dev uint64) ([]byte, error) {
	if t.Source.set.onNFS(dev) {
		return nil, unix.EOPNOTSUPP
	}
	t.Ops[OpXattr].Add(1)
	defer t.Source.timed(time.Now())
	return xattr(func(buf []byte) (int, error) { return listxattr(dirfd, name, buf) })
}

func (t *Tree) getXattr(dirfd int, file, name string) ([]byte, error) {
	defer t.Source.timed(time.Now())
	return xattr(func(buf []byte) (int, error) { return unix.Lgetxattr(inProc(dirfd, file), name, buf) })
}

func isRefusal(err error) bool { return errors.Is(err, unix.EACCES) || errors.Is(err, unix.EPERM) }

func classOf(a *manifest.Attr, acl []byte) uint64 {
	sum := sha256.Sum256(append(manifest.AppendUints(nil, uint64(a.Mode), uint64(a.UID), uint64(a.GID)), acl...))
	return binary.LittleEndian.Uint64(sum[:]) | 1
}

// modeSaysAll reports whether an NFSv4 ACL (RFC 7530, section 6.2.1) lets
// everyone read and search exactly as the mode does.
func modeSaysAll(acl []byte, a *manifest.Attr) bool {
	const deny, inheritOnly, readData, execute = 1, 8, 1, 0x20
	if len(acl) < 4 {
		return false
	}
	// The four cases are an owner in the group and outside it, a member, and anyone else.
	applies := map[string][]int{"OWNER@": {0, 1}, "GROUP@": {0, 2}, "EVERYONE@": {0, 1, 2, 3}}
	var allowed, decided [4]uint32
	count, rest := binary.BigEndian.Uint32(acl), acl[4:]
	for range count {
		if len(rest) < 16 {
			return false
		}
		kind, flags, mask := binary.BigEndian.Uint32(rest), binary.BigEndian.Uint32(rest[4:]), binary.BigEndian.Uint32(rest[8:])
		padded := (int(binary.BigEndian.Uint32(rest[12:])) + 3) &^ 3
		if padded > len(rest)-16 {
			return false
		}
		cases, special := applies[string(bytes.TrimRight(rest[16:16+padded], "\x00"))]
		rest = rest[16+padded:]
		if flags&inheritOnly != 0 || kind > deny {
			continue
		}
		if !special {
			return false
		}
		for _, c := range cases {
			if kind != deny {
				allowed[c] |= mask &^ decided[c]
			}
			decided[c] |= mask
		}
	}
	for c, shift := range []int{6, 6, 3, 0} {
		bits := a.Mode >> shift
		if (allowed[c]&readData != 0) != (bits&unix.R_OK != 0) || a.IsDir() && (allowed[c]&execute != 0) != (bits&unix.X_OK != 0) {
			return false
		}
	}
	return true
}

// search returns nil if the thread's identity may look names up in the directory name of dirfd.
func search(dirfd int, name, path string) error {
	_, err := statx(dirfd, name+"/.", unix.AT_STATX_FORCE_SYNC)
	if err == nil {
		// A FUSE client leaves the verdict to its server, which sees no request for ".".
		if _, probe := statx(dirfd, name+"/.stagefs-absent", 0); errors.Is(probe, unix.EACCES) {
			err = probe
		}
	}
	return Error("enter", path, err)
}

// Rights are unix.R_OK and unix.X_OK as a source grants them, and Visible.
type Rights uint32

// Visible is the right to stat a file.
const Visible Rights = 8

// Judge returns what the thread's identity may do with a file or directory, and the attributes that it has now.
// A refusal is no error.
func (t *Tree) Judge(path string) (Rights, manifest.Attr, error) {
	rights, now, err := t.judgeOnce(path)
	if !errors.Is(err, unix.ESTALE) {
		return rights, now, err
	}
	// The client has cached a name whose file is gone. The kernel looks it up again for a call with a path, but not with a descriptor.
	if _, err := t.Stat(path); fault.Of(err) == fault.NotFound {
		return 0, manifest.Attr{}, err
	}
	return t.judgeOnce(path)
}

func (t *Tree) judgeOnce(path string) (Rights, manifest.Attr, error) {
	refusal := func(err error) error {
		if fault.Of(err) == fault.Permission {
			return nil
		}
		return err
	}
	// All questions go through one descriptor, so that the answers are about one file.
	t.Ops[OpStat].Add(1)
	fd, err := t.OpenMounted(path)
	if err != nil {
		return 0, manifest.Attr{}, refusal(Error("find", path, err))
	}
	defer unix.Close(fd)
	st, err := t.timedStatx(fd, "", RecheckFlags)
	rights, now := Visible, AttrOf(&st)
	if err != nil {
		return 0, now, refusal(Error("stat", path, err))
	}
	if !now.IsDir() && !now.IsFile() {
		return rights, now, nil
	}
	t.Ops[OpOpen].Add(1)
	file, err := openFile("/proc/self/fd/"+strconv.Itoa(fd), unix.O_RDONLY)
	if err == nil {
		rights |= unix.R_OK
		_ = file.Close()
	} else if err := refusal(Error("open", path, err)); err != nil {
		return 0, now, err
	}
	if now.IsDir() {
		if err = search(fd, ".", path); err == nil {
			rights |= unix.X_OK
		}
		return rights, now, refusal(err)
	}
	return rights, now, nil
}

// Reach returns nil if the thread's identity can follow a path, links and all.
func (t *Tree) Reach(path string) error {
	if path == t.Real {
		return nil
	}
	_, err := (&resolver{set: t.Source.set}).resolve("/", path)
	return err
}

// Above returns the attributes of the directories that a path leads through.
func (t *Tree) Above(path string) ([]manifest.Attr, error) {
	r := resolver{set: t.Source.set}
	if _, err := r.resolve("/", path); err != nil {
		return nil, err
	}
	var attrs []manifest.Attr
	for _, dir := range slices.Compact(slices.Sorted(slices.Values(r.searched))) {
		a, err := t.Restat(dir)
		if err != nil {
			return nil, err
		}
		attrs = append(attrs, a)
	}
	return attrs, nil
}
