package publish

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const aclName = "system.posix_acl_access"

// draft is a publication that is being written beside its place, in a directory that only its user can enter.
// Its methods block on the NAS, and are called as that user.
type draft struct {
	source *source.Source
	place  string // the path that it will have
	parent *source.OutputDir
	name   string
	dir    *source.OutputDir
	files  []string
}

func newDraft(src *source.Source, place string) (*draft, error) {
	if err := src.CheckOutside(place); err != nil { // a link may have appeared while the version was staged
		return nil, err
	}
	parent, err := openOrMake(src, filepath.Dir(place))
	if err != nil {
		return nil, err
	}
	d := &draft{source: src, place: place, parent: parent, name: ".publishing-" + rand.Text()}
	if err = parent.Mkdir(d.name, 0o700); err == nil {
		d.dir, err = parent.Sub(d.name)
	}
	if err != nil {
		parent.Close()
		return nil, err
	}
	return d, nil
}

// openOrMake makes missing directories such that all can search them, whatever the daemon's umask, and none can list them.
func openOrMake(src *source.Source, path string) (*source.OutputDir, error) {
	if dir, err := src.OpenOutputDir(path); !errors.Is(err, fs.ErrNotExist) {
		return dir, err
	}
	parent, err := openOrMake(src, filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	name := filepath.Base(path)
	if err = parent.Mkdir(name, 0o711); err == nil {
		err = admitPublishers(parent, name)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	return src.OpenOutputDir(path)
}

// admitPublishers lets whoever may publish in parent do so in a new directory there.
func admitPublishers(parent *source.OutputDir, name string) error {
	above, err := parent.Stat()
	if err != nil {
		return err
	}
	mode := 0o711 | uint32(above.Mode)&(unix.S_ISVTX|unix.S_ISGID|0o022)
	return parent.With(name, func(dir *os.File) error {
		onlyGroupWrites := mode&0o022 == 0o020
		if onlyGroupWrites && dir.Chown(-1, int(above.Gid)) != nil {
			if _, noACL := unix.Fgetxattr(int(dir.Fd()), aclName, nil); noACL != nil {
				mode &^= 0o020 // which would admit another group
			}
		}
		return os.NewSyscallError("chmod "+dir.Name(), unix.Fchmod(int(dir.Fd()), mode))
	})
}

func (d *draft) create(name string) (*os.File, error) {
	d.files = append(d.files, name)
	return d.dir.Create(name)
}

// admit lets the audience read the finished draft, and returns the mode of its files.
func (d *draft) admit(readers audience) (fs.FileMode, error) {
	mode := fs.FileMode(0o600)
	if readers.everyone {
		mode = 0o644
	} else if readers.group && d.giveToGroup(readers.gid) == nil {
		mode = 0o640
	}
	for _, name := range d.files {
		if err := d.dir.With(name, func(f *os.File) error { return f.Chmod(mode) }); err != nil {
			return 0, err
		}
	}
	searchable := mode | mode&0o444>>2
	return mode, d.dir.With(".", func(dir *os.File) error { return dir.Chmod(searchable) })
}

func (d *draft) giveToGroup(gid int) error {
	for _, name := range append([]string{"."}, d.files...) {
		err := d.dir.With(name, func(f *os.File) error {
			// An ACL inherited from the published directory would let others in through the group's bits.
			_ = unix.Fremovexattr(int(f.Fd()), aclName)
			return f.Chown(-1, gid)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// install moves the draft to its place. Whatever was published there gets the draft's name, or is removed.
func (d *draft) install() error {
	if err := errors.Join(d.source.CheckOutside(d.place), d.checkName()); err != nil {
		return err
	}
	name := filepath.Base(d.place)
	if err := d.checkReplaceable(); errors.Is(err, fs.ErrNotExist) {
		return d.parent.Rename(d.name, name)
	} else if err != nil {
		return err
	}
	if d.parent.Exchange(d.name, name) == nil {
		return nil
	}
	// A node that looks between these two finds none, and walks the tree.
	old := d.name + ".old"
	if err := d.parent.Rename(name, old); err != nil {
		return err
	}
	if err := d.parent.Rename(d.name, name); err != nil {
		return errors.Join(err, d.parent.Rename(old, name))
	}
	_ = d.parent.Remove(old) // a colleague's files may have to stay, and the new publication is in place
	return nil
}

// checkName fails if the draft's name is no longer a directory's.
func (d *draft) checkName() error {
	dir, err := d.parent.Sub(d.name)
	if err == nil {
		dir.Close()
	}
	return err
}

// checkReplaceable returns nil if the place holds nothing but a publication.
func (d *draft) checkReplaceable() error {
	dir, err := d.parent.Sub(filepath.Base(d.place))
	if isLink := errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP); isLink {
		dir, err = d.source.OpenOutputDir(d.place)
	}
	if err != nil {
		return err
	}
	defer dir.Close()
	names, err := dir.Names()
	for _, name := range names {
		if name != headName && name != manifestName && !strings.HasPrefix(name, "pack-") {
			return fault.Usage.Errorf("%s holds %s and so is no publication; choose another directory", text.Printable(d.place), text.Printable(name))
		}
	}
	return err
}

// checkSticky fails if the place is another user's, in a directory that lets only owners rename.
func (d *draft) checkSticky() error {
	parent, err := d.parent.Stat()
	if err != nil || parent.Mode&unix.S_ISVTX == 0 {
		return err
	}
	own, err := d.dir.Stat() // its owner is the user as the NAS knows them
	if err != nil {
		return err
	}
	old, err := d.parent.StatEntry(filepath.Base(d.place))
	if mayRename := own.Uid == 0 || own.Uid == parent.Uid || own.Uid == old.Uid; err != nil || mayRename {
		return err
	}
	return &fs.PathError{Op: "replace", Path: d.place, Err: unix.EPERM}
}

// remove removes what has the draft's name: the draft, or the publication that it has replaced.
func (d *draft) remove() { _ = d.parent.Remove(d.name) }

func (d *draft) close() {
	d.dir.Close()
	d.parent.Close()
}
