package catalog

import (
	"bytes"
	"fmt"

	"github.com/pelletier/go-toml/v2"

	"stagefs/cache"
)

const (
	tagsFile    = ".stagefs.toml"
	maxTagsSize = 64 << 10
	// tagsError is the tag that a version gets in place of those that cannot be read.
	tagsError = "tags_error"
)

// parseTags takes the top-level values of a TOML file, and those of its table [tags].
func parseTags(data []byte) map[string]string {
	var values map[string]any // TOML has no narrower type for a table of any scalars
	if err := toml.Unmarshal(bytes.TrimPrefix(data, []byte("\ufeff")), &values); err != nil {
		return map[string]string{tagsError: tagsFile + ": " + err.Error()}
	}
	tags := map[string]string{}
	nested, _ := values["tags"].(map[string]any)
	for _, table := range []map[string]any{values, nested} {
		for key, value := range table {
			if _, isTable := value.(map[string]any); !isTable {
				tags[key] = fmt.Sprint(value)
			}
		}
	}
	return tags
}

// localTags reads the tags of a ready version, if all who can enter it may read them.
func (v *capture) localTags() map[string]string {
	n, err := v.Gen.Lookup(cache.Root, tagsFile)
	if err != nil || !n.IsFile() || n.Size == 0 || n.Hidden {
		return nil
	}
	root := &v.Root
	open := n.Mode&0o044 == 0o044 || n.UID == root.UID && n.GID == root.GID && root.ACL == "" && root.Mode&^n.Mode&0o044 == 0
	data := make([]byte, min(n.Size, maxTagsSize))
	if v.c.shared && (!open || n.ACL != "" || n.Class != 0 && root.Class == 0) || v.Gen.ReadPiece(&n, 0, data, 0) != nil {
		return nil
	}
	return parseTags(data)
}
