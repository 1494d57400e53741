// Package text carries file names, which may hold any byte, through JSON,
// terminals and metric labels without loss and without side effects.
package text

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Raw is a string of arbitrary bytes. In JSON a byte that is not valid UTF-8
// becomes a lone surrogate, \udc80 to \udcff, which Python's os.fsencode turns
// back into that byte.
type Raw string

// MarshalJSON implements json.Marshaler.
func (r Raw) MarshalJSON() ([]byte, error) {
	out := append(make([]byte, 0, len(r)+2), '"')
	for s := string(r); s != ""; {
		c, n := utf8.DecodeRuneInString(s)
		switch {
		case c == utf8.RuneError && n == 1:
			out = fmt.Appendf(out, `\udc%02x`, s[0])
		case c == '"' || c == '\\':
			out = append(out, '\\', s[0])
		case unicode.IsControl(c):
			out = fmt.Appendf(out, `\u%04x`, c)
		default:
			out = append(out, s[:n]...)
		}
		s = s[n:]
	}
	return append(out, '"'), nil
}

// UnmarshalJSON implements json.Unmarshaler.
func (r *Raw) UnmarshalJSON(data []byte) error {
	var plain string
	if err := json.Unmarshal(data, &plain); err != nil {
		return err
	}
	if !strings.ContainsRune(plain, utf8.RuneError) {
		*r = Raw(plain)
		return nil
	}
	// data is a valid JSON string. Cut it at each escaped byte and decode the parts between.
	var out []byte
	body, from, paired := data[1:len(data)-1], 0, false
	flush := func(to int) error {
		err := json.Unmarshal([]byte(`"`+string(body[from:to])+`"`), &plain)
		out = append(out, plain...)
		return err
	}
	for i := 0; i < len(body); i++ {
		afterHigh := paired
		paired = false
		if body[i] != '\\' {
			continue
		}
		i++
		if body[i] != 'u' {
			continue
		}
		c, err := strconv.ParseUint(string(body[i+1:i+5]), 16, 16)
		if err != nil {
			return err
		}
		if !afterHigh && c >= 0xdc80 && c <= 0xdcff {
			if err := flush(i - 1); err != nil {
				return err
			}
			out, from = append(out, byte(c)), i+5
		}
		paired = utf16.IsSurrogate(rune(c)) && c < 0xdc00
		i += 4
	}
	err := flush(len(body))
	*r = Raw(out)
	return err
}

// Printable returns s as it is when it is safe on one line of a terminal, and quoted otherwise.
// Different strings stay different, so the result also serves as a metric label.
func Printable[S ~string](s S) string {
	plain := string(s)
	unsafe := func(c rune) bool { return !unicode.IsPrint(c) }
	if !utf8.ValidString(plain) || strings.HasPrefix(plain, `"`) || strings.ContainsFunc(plain, unsafe) {
		return strconv.Quote(plain)
	}
	return plain
}
