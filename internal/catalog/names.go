package catalog

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"stagefs/internal/source"
)

// This file keeps the paths of unversioned data working after their generations are gone.

// maxRemembered is how many names a dataset's note lists.
const maxRemembered = 256

// generationName is the directory of a generation of unversioned data.
func generationName(sequence uint64) string { return "g" + strconv.FormatUint(sequence, 10) }

func isGenerationName(name string) bool {
	sequence, err := strconv.ParseUint(strings.TrimPrefix(name, "g"), 10, 64)
	return err == nil && name == generationName(sequence)
}

func noteName(prefix string, parts ...string) string {
	return fmt.Sprintf("%s%.16x", prefix, sha256.Sum256([]byte(strings.Join(parts, "\x00"))))
}

func pathNote(dataset string) string        { return "path-" + dataset }
func generationsNote(dataset string) string { return noteName("generations-", dataset) }

func (c *Catalog) notedNames(dataset string) []string {
	names, _ := c.store.Note(generationsNote(dataset))
	return strings.Fields(string(names))
}

// pastNames returns the last names that a dataset's generations have had, in order.
func (c *Catalog) pastNames(dataset string) []string {
	var names []string
	for _, g := range c.generationsOf(dataset) { // first, since a name is noted before its generation goes
		if !g.record().Pending && g.source.Kind != source.Single && isGenerationName(g.name.Version) {
			names = append(names, g.name.Version)
		}
	}
	names = append(names, c.notedNames(dataset)...)
	slices.SortFunc(names, source.CompareVersions)
	return slices.Compact(names)
}

// hadName reports whether a generation may have had a name. One that is older than a full note counts.
func (c *Catalog) hadName(n source.Name) bool {
	names := c.pastNames(n.Dataset)
	beforeTheNote := len(names) >= maxRemembered && isGenerationName(n.Version) &&
		source.CompareVersions(n.Version, names[len(names)-maxRemembered]) < 0
	return beforeTheNote || slices.Contains(names, n.Version)
}

// nameForLooking returns the name for a generation of unversioned data that is only looked at:
// the last that the dataset had, so that looking uses up none. It is "" if there was none.
func (c *Catalog) nameForLooking(dataset string) string {
	if names := c.pastNames(dataset); len(names) > 0 {
		return names[len(names)-1]
	}
	return ""
}

// pastPath returns the directory under a root from which a dataset's name was derived, or "".
func (c *Catalog) pastPath(dataset string) string {
	for _, g := range c.generationsOf(dataset) {
		if g.source.Kind == source.Root {
			return g.origin
		}
	}
	path, _ := c.store.Note(pathNote(dataset))
	return string(path)
}

// rememberNames notes what the record of a generation that is about to be removed says of its path.
func (c *Catalog) rememberNames(g *generation) {
	if g.source.Versioned() || g.source.Kind == source.Single || g.record().Pending {
		return
	}
	c.noting.Lock()
	defer c.noting.Unlock()
	dataset := g.name.Dataset
	if _, missing := c.store.Note(pathNote(dataset)); missing != nil && g.source.Kind == source.Root {
		if err := c.store.SaveNote(pathNote(dataset), []byte(g.origin)); err != nil {
			c.log.Warn("cannot record a directory's name; it must be staged again for its path to work", "error", err)
		}
	}
	names := c.notedNames(dataset)
	if slices.Contains(names, g.name.Version) {
		return
	}
	names = append(names, g.name.Version)
	slices.SortFunc(names, source.CompareVersions)
	names = names[max(len(names)-maxRemembered, 0):]
	if err := c.store.SaveNote(generationsNote(dataset), []byte(strings.Join(names, "\n"))); err != nil {
		c.log.Warn("cannot record a generation's name; its path ends with it", "error", err)
	}
}
