package space

import (
	"slices"
	"testing"
	"time"
	"unicode"
)

// crowdOf reads a letter for each generation, from the least recently used: its owner, in upper case if it is held.
func crowdOf(letters string) (crowd Crowd) {
	for i, letter := range letters {
		crowd = append(crowd, Member{
			ID: uint32(i), Owner: uint32(unicode.ToLower(letter)), LastUsed: time.Unix(int64(i), 0), Held: unicode.IsUpper(letter),
		})
	}
	slices.Reverse(crowd)
	return crowd
}

func TestThin(t *testing.T) {
	for name, c := range map[string]struct {
		crowd string
		most  int
		want  []uint32
	}{
		"nobody":                             {"", 3, nil},
		"no need":                            {"aaa", 0, nil},
		"one owner":                          {"aaaa", 2, []uint32{0, 1}},
		"what is held stays":                 {"AaAa", 3, []uint32{1, 3}},
		"the largest owner, not the oldest":  {"bcaaaa", 3, []uint32{2, 3, 4}},
		"equal owners take turns":            {"aaabbb", 4, []uint32{0, 3, 1, 4}},
		"others do not pay for what is held": {"bbcAAAAAa", 3, []uint32{8}},
		"a second large owner does":          {"cbbbbAAAAA", 3, []uint32{1, 2}},
		"the larger is brought to the other": {"bbbaaaaa", 4, []uint32{3, 4, 0, 5}},
	} {
		if got := crowdOf(c.crowd).Thin(c.most); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestShare(t *testing.T) {
	for _, c := range []struct {
		crowd string
		owned int
		large bool
	}{{"", 0, false}, {"bb", 0, false}, {"abb", 1, false}, {"aAbb", 2, true}, {"a", 1, true}, {"aaAbc", 3, true}} {
		if owned, large := crowdOf(c.crowd).Share('a'); owned != c.owned || large != c.large {
			t.Errorf("in %q a has %d, large %v; want %d, %v", c.crowd, owned, large, c.owned, c.large)
		}
	}
}
