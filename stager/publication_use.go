package stager

// PublicationUse says which publication a generation drew on, and how that was checked.
type PublicationUse struct {
	Stamp string // "" if there was none
	// FullyChecked means that every entry was compared with the source, and not only a sample.
	FullyChecked bool
	// DifferingFiles are those that the full check found new or changed.
	DifferingFiles int64
}

// PublicationUse returns the zero value if the generation drew on no publication.
func (v *Version) PublicationUse() PublicationUse {
	if use := v.pub.used.Load(); use != nil {
		return *use
	}
	return PublicationUse{}
}

// SetPublicationUse restores what PublicationUse said in an earlier process.
func (v *Version) SetPublicationUse(use PublicationUse) { v.pub.used.Store(&use) }

// Publication returns the stamp of the publication that some of the index came from, or "".
func (v *Version) Publication() string { return v.PublicationUse().Stamp }

// SetPublication is SetPublicationUse for one that was checked by a sample.
func (v *Version) SetPublication(stamp string) { v.SetPublicationUse(PublicationUse{Stamp: stamp}) }

func (v *Version) checksFully() bool { return v.Source.Settings().FullCheck }

// AwaitsFullCheck reports whether the generation took a publication on a sample before its source asked for full checks.
func (v *Version) AwaitsFullCheck() bool {
	use := v.PublicationUse()
	return v.checksFully() && use.Stamp != "" && !use.FullyChecked
}

// PassedFullCheck records that Changed has found a frozen generation equal to its source.
func (v *Version) PassedFullCheck() {
	if v.AwaitsFullCheck() {
		v.SetPublicationUse(PublicationUse{Stamp: v.Publication(), FullyChecked: true})
	}
}
