package manifest

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"reflect"
	"syscall"
	"testing"

	"lukechampine.com/blake3"
)

func file(serial uint64, name string, data []byte) *Entry {
	e := &Entry{Dir: 1, Name: name, Serial: serial, Node: serial, Attr: Attr{Mode: syscall.S_IFREG | 0o644, Size: int64(len(data))}}
	for i := range Pieces(e.Size) {
		p := Describe(data[i*PieceSize:][:PieceLen(e.Size, i)])
		p.CRCs = append([]byte{}, p.CRCs...)
		e.Pieces = append(e.Pieces, p)
	}
	return e
}

func sample() []*Entry {
	return []*Entry{
		{Serial: 1, Node: 1, Attr: Attr{Mode: syscall.S_IFDIR | 0o755, Mtime: Time{-5, 7}, ACL: "acl", Class: 3}},
		file(2, "a", []byte("abc")),
		file(3, "b\xff", append(make([]byte, PieceSize), 1)),
		{Dir: 1, Name: "c", Serial: 4, Node: 4, Attr: Attr{Mode: syscall.S_IFLNK | 0o777, Target: "a", Leaves: true}},
	}
}

func encode(t testing.TB, entries []*Entry) ([]byte, Summary) {
	t.Helper()
	var buf bytes.Buffer
	w := NewWriter(&buf)
	for _, e := range entries {
		if err := w.Add(e.Name, e); err != nil {
			t.Fatal(err)
		}
	}
	sum, err := w.Finish()
	if err != nil {
		t.Fatal(err)
	}
	return buf.Bytes(), sum
}

func decode(data []byte) (entries []*Entry, sum Summary, err error) {
	sum, err = Read(bytes.NewReader(data), func(e *Entry) error {
		entries = append(entries, e)
		return nil
	})
	return entries, sum, err
}

func TestRoundTrip(t *testing.T) {
	want := sample()
	huge := file(5, "d", bytes.Repeat([]byte{1}, PieceSize))
	for range 2000 { // its pieces span frames
		huge.Size, huge.Pieces = huge.Size+PieceSize, append(huge.Pieces, huge.Pieces[0])
	}
	want = append(want, huge)
	data, sum := encode(t, want)
	got, read, err := decode(data)
	if err != nil || read != sum || !reflect.DeepEqual(got, want) {
		t.Fatalf("read back %d entries, summary %+v, error %v", len(got), read, err)
	}
	if tail, err := ReadSummary(bytes.NewReader(data), int64(len(data))); err != nil || tail != sum || sum.Files != 3 || sum.Large != 2 {
		t.Fatalf("summary %+v, error %v", tail, err)
	}
}

// The digest names data in papers and configs, so this spells its definition out a second time.
func TestDigestDefinition(t *testing.T) {
	entries := sample()
	_, sum := encode(t, []*Entry{entries[0], entries[1], entries[3]})
	abc, _ := hex.DecodeString("6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85") // BLAKE3
	want := sha256.Sum256([]byte("\x00\x04" + "\x00\x00\x00\x00\x00\x00\x00\x00" + "\x00" +
		"a\x00\x08" + "\x00\x00\x00\x00\x00\x00\x00\x03" + "\x00" + string(abc) +
		"c\x00\x0a" + "\x00\x00\x00\x00\x00\x00\x00\x00" + "a\x00"))
	if sum.Content != want {
		t.Fatalf("digest %s", sum.Digest())
	}
}

func TestDigestIgnoresTimesOwnersAndLayout(t *testing.T) {
	_, before := encode(t, sample())
	other := sample()
	other[1].Mtime.Sec, other[1].UID, other[1].Mode, other[1].Pieces[0].Offset = 9, 9, syscall.S_IFREG|0o600, 512
	_, after := encode(t, other)
	if after.Digest() != before.Digest() || after.Fingerprint() == before.Fingerprint() {
		t.Fatal("only the fingerprint should follow the times")
	}
	other[1] = file(2, "a", []byte("abd"))
	_, after = encode(t, other)
	if after.Digest() == before.Digest() {
		t.Fatal("the digest missed a changed byte")
	}
}

func TestEveryFlipAndCutIsNoticed(t *testing.T) {
	data, _ := encode(t, sample())
	for i := range data {
		flipped := bytes.Clone(data)
		flipped[i] ^= 0x10
		if _, _, err := decode(flipped); !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrNewer) {
			t.Fatalf("flip at %d: %v", i, err)
		}
		if _, _, err := decode(data[:i]); !errors.Is(err, ErrDamaged) {
			t.Fatalf("cut at %d: %v", i, err)
		}
	}
	data[len(magic)] = Version + 1
	if _, err := ReadSummary(bytes.NewReader(data), int64(len(data))); !errors.Is(err, ErrNewer) {
		t.Fatalf("a newer format: %v", err)
	}
}

func TestCheckFindsTheBadBlock(t *testing.T) {
	data := bytes.Repeat([]byte("0123456789"), BlockSize/4)
	p := Describe(data)
	if p.Sum != blake3.Sum256(data) {
		t.Fatal("hashing by blocks gives another sum")
	}
	data[BlockSize+5]++
	if !p.Check(data[:BlockSize], 0) || p.Check(data[BlockSize:2*BlockSize], BlockSize) || !p.Check(data[2*BlockSize:], 2*BlockSize) {
		t.Fatal("only the second block is bad")
	}
}

// FuzzRecords puts the input inside a frame with a right checksum, which random bytes would never get past.
func FuzzRecords(f *testing.F) {
	data, _ := encode(f, sample())
	f.Add(data[headSize+8 : len(data)-tailSize-8])
	f.Fuzz(func(t *testing.T, records []byte) {
		var buf bytes.Buffer
		w := NewWriter(&buf)
		w.frame = append(w.frame, records...)
		if _, err := w.Finish(); err != nil {
			t.Fatal(err)
		}
		entries, _, err := decode(buf.Bytes())
		if err != nil {
			return
		}
		again, _ := encode(t, entries)
		if got, _, err := decode(again); err != nil || !reflect.DeepEqual(got, entries) {
			t.Fatalf("accepted entries do not survive a round trip: %v", err)
		}
	})
}

func FuzzRead(f *testing.F) {
	data, _ := encode(f, sample())
	f.Add(data)
	f.Fuzz(func(t *testing.T, data []byte) {
		entries, _, err := decode(data)
		if err != nil && !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrNewer) {
			t.Fatalf("an error of no known kind: %v", err)
		}
		for _, e := range entries {
			if e.Dir != 0 && !ValidName(e.Name) {
				t.Fatalf("accepted the name %q", e.Name)
			}
		}
	})
}
