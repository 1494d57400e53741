package catalog

import (
	"path/filepath"
	"strings"
	"testing"

	"stagefs/internal/fault"
	"stagefs/internal/source"
)

func TestParseReference(t *testing.T) {
	const fingerprint = "0123456789abcdef0123"
	for ref, want := range map[string]reference{
		"a":                        {Name: source.Name{Dataset: "a"}},
		"a@v1/":                    {Name: source.Name{Dataset: "a", Version: "v1"}},
		"a@snap@noon":              {Name: source.Name{Dataset: "a", Version: "snap@noon"}},
		"a@fp-" + fingerprint:      {Name: source.Name{Dataset: "a"}, fingerprint: fingerprint},
		"/x/../y@z/":               {path: "/y@z"},
		"/nas/d@fp-" + fingerprint: {path: "/nas/d", fingerprint: fingerprint},
		"a@fp-" + fingerprint[:19]: {Name: source.Name{Dataset: "a", Version: "fp-" + fingerprint[:19]}},
	} {
		if got, err := parseReference(ref); err != nil || got != want {
			t.Errorf("%q is %+v (%v), want %+v", ref, got, err, want)
		}
	}
	for _, ref := range []string{"", "@", "a@", "@v", "..", "a@..", "a@../b", "a/b@c", "a\x00", strings.Repeat("a", 256)} {
		if _, err := parseReference(ref); fault.Of(err) != fault.Usage {
			t.Errorf("%q: %v", ref, err)
		}
	}
}

func FuzzReference(f *testing.F) {
	for _, seed := range []string{"a@v1", "a@../b", "/nas/../etc", "a@fp-0123456789abcdef0123", "\xff@\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, ref string) {
		r, err := parseReference(ref)
		if err != nil || r.path != "" {
			if err == nil && (!filepath.IsAbs(r.path) || filepath.Clean(r.path) != r.path) || err != nil && fault.Of(err) != fault.Usage {
				t.Fatalf("%q is %+v: %v", ref, r, err)
			}
			return
		}
		if want := strings.TrimSuffix("/nas/"+r.Dataset+"/"+r.Version, "/"); filepath.Clean(want) != want || strings.Count(want, "/") > 3 {
			t.Fatalf("%q leads to %q", ref, want)
		}
	})
}

func TestParseTags(t *testing.T) {
	tags := parseTags([]byte("\ufeffsplit = \"train\"\r\nrows = 5\r\n[tags]\r\nlicence = \"cc\"\r\n"))
	if len(tags) != 3 || tags["split"] != "train" || tags["rows"] != "5" || tags["licence"] != "cc" {
		t.Errorf("got %v", tags)
	}
	if tags := parseTags([]byte("split = train")); !strings.Contains(tags[tagsError], tagsFile) {
		t.Errorf("a bad file gave %v", tags)
	}
}
