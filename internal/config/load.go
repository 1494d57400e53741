package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"stagefs/internal/fault"
	"stagefs/internal/text"
)

const maxFileBytes = 1 << 20

// Load reads a file over the defaults, and checks each value by itself.
// Validate checks them together, once flags have had their turn.
func Load(path string) (Config, error) {
	data, err := Read(path)
	if err != nil {
		return Config{}, err
	}
	return Parse(path, data)
}

// Read is the first half of Load.
func Read(path string) ([]byte, error) {
	data, err := readFile(path)
	if err != nil {
		return nil, fault.Usage.Errorf("cannot read the configuration: %w", err)
	}
	return data, nil
}

// Parse is the second half.
func Parse(path string, data []byte) (Config, error) {
	c, err := parse(data)
	if err != nil {
		return Config{}, fault.Usage.Errorf("%s: %w", text.Printable(path), err)
	}
	return c, nil
}

func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than 1 MiB", text.Printable(path))
	}
	return data, err
}

func parse(data []byte) (Config, error) {
	data, err := normalize(data)
	if err != nil {
		return Config{}, err
	}
	// The decoder enforces all of TOML's rules. The walk that follows knows the line of each key.
	if err := toml.Unmarshal(data, new(struct{})); err != nil {
		return Config{}, syntaxError(data, err)
	}
	c := Default()
	w := walker{top: c.table()}
	w.parser.Reset(data)
	if err := w.document(); err != nil {
		return Config{}, fmt.Errorf("line %d: %w", w.line, err)
	}
	for _, list := range [][]Source{c.Sources, c.Roots} {
		for i := range list {
			if list[i].Name == "" {
				list[i].Name = list[i].Path
			}
		}
	}
	for i, r := range c.Rules {
		if r.Newest == 0 && len(r.Versions) == 0 {
			c.Rules[i].Newest = 1
		}
	}
	return c, nil
}

// normalize turns what editors save into UTF-8 with plain line ends. Without a byte-order mark
// the bytes stay as they are, so that a path in another encoding is refused and not altered.
func normalize(data []byte) ([]byte, error) {
	decoded, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, fmt.Errorf("%w; save the file as UTF-8", err)
	}
	return []byte(strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n").Replace(string(decoded))), nil
}

func syntaxError(data []byte, err error) error {
	cause := text.Printable(strings.TrimPrefix(err.Error(), "toml: "))
	located, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return errors.New(cause)
	}
	row, _ := located.Position()
	lines := bytes.Split(data, []byte("\n"))
	line := strings.Trim(string(lines[max(0, min(row, len(lines))-1)]), " \t")
	_, value, assigns := strings.Cut(line, "=")
	hint := ""
	switch {
	case strings.ToValidUTF8(line, "") != line || strings.ContainsRune(line, 0):
		hint = "; save the file as UTF-8"
	case strings.ContainsAny(line, "\u00a0\u202f\u3000"):
		hint = "; the line has a special space, as pasted text may: type it again"
	case strings.ContainsAny(line, "“”‘’"):
		hint = `; use straight quotes (")`
	case assigns && !strings.ContainsAny(value, `"'[{`) && !strings.Contains(cause, "already"):
		hint = `; sizes, durations and paths need quotes, as in capacity = "500G"`
	}
	return fmt.Errorf("line %d: %s, in %.120s%s", row, cause, text.Printable(line), hint)
}

// walker applies a document that is known to be valid TOML.
type walker struct {
	parser unstable.Parser
	top    table
	line   int // of the last key seen
}

func (w *walker) document() error {
	current, header := w.top, ""
	for w.parser.NextExpression() {
		node := w.parser.Expression()
		if node.Kind == unstable.KeyValue {
			if err := w.assign(current, node); err != nil {
				return w.misplaced(err, header, current, node)
			}
			continue
		}
		s, key, err := w.lookup(w.top, node)
		if err != nil {
			return err
		}
		if s.open == nil {
			if one := strings.TrimSuffix(key, "s"); w.top[one].open != nil {
				return fmt.Errorf("write [[%s]] above each of the %s", one, key)
			}
			return fmt.Errorf("%s is not a section: write %[1]s = …", key)
		}
		if !s.list && node.Kind == unstable.ArrayTable {
			return fmt.Errorf("write [%s], with single brackets", key)
		}
		current, header = s.open(), key
	}
	return w.parser.Error()
}

// misplaced explains the commonest slip in TOML: a top-level key written below a section's header.
func (w *walker) misplaced(err error, header string, current table, node *unstable.Node) error {
	keys := node.Key()
	keys.Next()
	key := string(keys.Node().Data)
	_, here := current[key]
	if _, above := w.top[key]; above && !here {
		return fmt.Errorf("%s does not belong to the %s section: move it above the first section", key, header)
	}
	return err
}

// lookup follows a key, which may be dotted, from t.
func (w *walker) lookup(t table, node *unstable.Node) (s setting, key string, err error) {
	for parts := node.Key(); parts.Next(); {
		part := parts.Node()
		w.line = w.parser.Shape(part.Raw).Start.Line
		if key != "" {
			if s.open == nil || s.list {
				return s, key, fmt.Errorf("%s has no part %q", key, part.Data)
			}
			t = s.open()
		}
		key = string(part.Data)
		if s, err = t.find(key); err != nil {
			return s, key, err
		}
	}
	return s, key, nil
}

func (w *walker) assign(t table, node *unstable.Node) error {
	s, key, err := w.lookup(t, node)
	if err != nil {
		return err
	}
	if value := node.Value(); value.Kind != unstable.Array || !s.list {
		return w.value(s, key, value)
	}
	for items := node.Value().Children(); items.Next(); {
		if err := w.value(s, key, items.Node()); err != nil {
			return err
		}
	}
	return nil
}

func (w *walker) value(s setting, key string, node *unstable.Node) error {
	switch {
	case s.open != nil && node.Kind == unstable.InlineTable:
		t := s.open()
		for pairs := node.Children(); pairs.Next(); {
			if err := w.assign(t, pairs.Node()); err != nil {
				return err
			}
		}
		return nil
	case s.open != nil && s.list:
		return fmt.Errorf("%s is a section: write [[%[1]s]], with its keys on the lines below", key)
	case s.open != nil:
		return fmt.Errorf("%s is a section: write [%[1]s], with its keys on the lines below", key)
	case node.Kind == unstable.Array || node.Kind == unstable.InlineTable:
		return fmt.Errorf("%s: expected a plain value, not a list or a table", key)
	}
	if err := s.set(string(node.Data)); err != nil {
		return fmt.Errorf("%s: %w", key, err)
	}
	return nil
}
