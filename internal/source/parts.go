package source

import (
	"path/filepath"
	"slices"

	"stagefs/internal/archive"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/text"
)

// maxParts is the most files that one archive may be split into.
const maxParts = 10_000

// Part is one file of a split archive.
type Part struct {
	Path string // beside the other parts
	Real string // with links resolved
	Attr manifest.Attr
}

// SameParts reports whether two split sets are the same files in the same state.
func SameParts(a, b []Part) bool {
	return slices.EqualFunc(a, b, func(a, b Part) bool { return a.Real == b.Real && a.Attr.Same(&b.Attr) })
}

// withParts completes the place of any file of a split set. The place becomes that of the
// set's first part, or of its .zip, so that each name of the set leads to the same version.
func (s *Source) withParts(p Place) (Place, error) {
	parts, err := s.Parts(p.Path, p.Real)
	if err != nil || len(parts) == 0 {
		return p, err
	}
	head := parts[0]
	if last := parts[len(parts)-1]; archive.Whole(last.Path) == last.Path {
		head = last
	}
	p.Parts, p.Real, p.Attr = parts, head.Real, head.Attr
	return p, nil
}

// Parts returns, in order, the split set to which a file belongs, or nil if it is whole. It blocks on the NAS.
//
// The parts lie beside path, or else beside real: each part may be a link, as in a Hugging
// Face snapshot, or one link may stand for the set, as latest.zip does. The set ends at the
// first name that is missing, which the archive's own format then shows.
func (s *Source) Parts(path, real string) ([]Part, error) {
	parts, err := s.partsBeside(path)
	isLink := filepath.Base(path) != filepath.Base(real)
	if err != nil || len(parts) > 1 || !isLink {
		return parts, err
	}
	if beside, err := s.partsBeside(real); err != nil || len(beside) > 0 {
		return beside, err
	}
	return parts, nil
}

func (s *Source) partsBeside(path string) ([]Part, error) {
	name, isPart := archive.ParsePart(path)
	if !isPart {
		var isZip bool
		name, isZip = archive.FirstZipPart(path)
		if !isZip {
			return nil, nil
		}
	}
	parts, err := s.partsFrom(name.Firsts())
	if err != nil {
		return nil, err
	}
	if len(parts) == 0 && isPart {
		parts, err = s.partsFrom([]archive.PartName{name}) // staging says that the first is missing
	}
	if err != nil || len(parts) == 0 || !name.OfZip {
		return parts, err
	}
	last, err := s.part(name.Whole)
	if fault.Of(err) == fault.NotFound {
		return parts, nil
	}
	return append(parts, last), err
}

// partsFrom takes the first of the names that exists, and the parts that follow it.
func (s *Source) partsFrom(names []archive.PartName) (parts []Part, err error) {
	for len(names) > 0 {
		part, err := s.part(names[0].String())
		switch {
		case fault.Of(err) == fault.NotFound:
			names = names[1:]
		case err != nil:
			return nil, err
		case len(parts) == maxParts:
			return nil, fault.Usage.Errorf("%s has more than %d parts, the limit; join them with cat", text.Printable(names[0].Whole), maxParts)
		default:
			parts, names = append(parts, part), names[0].Nexts()
		}
	}
	return parts, nil
}

func (s *Source) part(path string) (part Part, err error) {
	part.Path = path
	if part.Real, err = s.set.Resolve(path); err != nil {
		return part, err
	}
	if s.Kind == Root && s.set.covering(part.Real) == nil {
		return part, fault.NotFound.Errorf("%s leads to %s, which is under no source or root", text.Printable(path), text.Printable(part.Real))
	}
	if part.Attr, err = (&Tree{Source: s, Ops: new(OpCounts)}).Restat(part.Real); err != nil {
		return part, err
	}
	if !part.Attr.IsFile() {
		return part, fault.NotFound.Errorf("%s is not a file", text.Printable(path))
	}
	return part, nil
}
