package present

import (
	"context"
	"errors"
	"os"
	"time"

	"stagefs/cache"
	"stagefs/internal/imagemount"
)

// draft is an image on its way to the version's directory. It is written, mounted and admitted
// in the background, since that takes seconds and asks the source. The reconciler then attaches it.
type draft struct {
	cancel    context.CancelFunc
	done      chan struct{}
	sightings int64 // of damage, when it began

	// These are set when done is closed.
	image cache.Image
	mount *os.File
	err   error
	took  time.Duration
	// wouldEvict says that it lacked only room, and was not allowed to make any.
	wouldEvict bool
}

func (d *draft) finished() bool {
	select {
	case <-d.done:
		return true
	default:
		return false
	}
}

// startDraft needs v.mu.
func (v *View) startDraft(fill func(context.Context, *draft) error) {
	stopped, stop := context.WithCancel(context.Background())
	d := &draft{cancel: stop, done: make(chan struct{}), sightings: v.data.Sightings()}
	v.draft.Store(d)
	tooMany := v.p.images.count.Add(1) > maxImages
	spawned := v.p.opt.Spawn(func(ctx context.Context) {
		defer v.Changed(false)
		defer close(d.done)
		defer context.AfterFunc(ctx, stop)()
		d.err = errTooManyImages
		if !tooMany {
			d.err = fill(stopped, d)
		}
		if d.err == nil && v.subject.AdmitImage(stopped) != "" {
			d.err = errNotAdmitted
		}
	})
	if !spawned {
		d.err = context.Canceled
		close(d.done)
	}
}

var (
	errNotAdmitted  = errors.New("the subject refuses an image")
	errDataMissing  = errors.New("some of its local data is missing")
	errBadImageHeld = errors.New("its image is damaged, and can be replaced only when no container or process has it any more")
)

func (v *View) fillDraft(ctx context.Context, d *draft) error {
	support, err := v.p.ImageSupport()
	if err != nil {
		return err
	}
	select {
	case v.p.images.writers <- struct{}{}:
		defer func() { <-v.p.images.writers }()
	case <-ctx.Done():
		return ctx.Err()
	}
	began := time.Now()
	defer func() { d.took = time.Since(began) }()
	if present, err := v.data.CheckPresence(ctx); err != nil {
		return err
	} else if !present {
		return errDataMissing
	}
	if d.image, err = v.obtainImage(ctx, d); err != nil {
		return err
	}
	sum := v.data.Summary()
	if sum == nil {
		return errDataMissing
	}
	d.mount, err = support.Mount(ctx, imagemount.Image{
		Generation: uint64(v.data.ID()), Path: d.image.Path, Devices: d.image.Devices,
		Segments: d.image.Segments, Files: sum.Files - sum.Large, DirectOpens: v.p.opt.ImageLoops(),
	})
	return err
}

// obtainImage never replaces an image that is held, since nothing would then tell that its mount needs the data.
func (v *View) obtainImage(ctx context.Context, d *draft) (cache.Image, error) {
	if v.imageHeld() {
		image, err := v.data.StoredImage(ctx)
		if errors.Is(err, cache.ErrBadImage) {
			err = errBadImageHeld
		}
		return image, err
	}
	image, err := v.data.Image(ctx)
	short, isShort := errors.AsType[*cache.ImageRoomError](err)
	if !isShort || !v.mayEvict.Swap(false) {
		d.wouldEvict = isShort
		return image, err
	}
	if err := v.subject.MakeRoomForImage(ctx, short.Bytes); err != nil {
		return image, err
	}
	return v.data.Image(ctx)
}

// dropDraft ends the draft, if there is one. It needs v.mu.
func (v *View) dropDraft() {
	d := v.draft.Swap(nil)
	if d == nil {
		return
	}
	d.cancel()
	<-d.done
	if d.mount != nil {
		_ = d.mount.Close()
	}
	v.p.images.count.Add(-1)
}

func (d *draft) await(ctx context.Context) error {
	select {
	case <-d.done:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
