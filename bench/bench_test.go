package main

import (
	"os"
	"path/filepath"
	"testing"

	"stagefs/internal/testkit/testtree"
)

func TestReadersCountWhatTheyReadAndRefuseWrongData(t *testing.T) {
	data, root := testtree.Flat{Files: 9, Size: 1 << 20}, t.TempDir()
	if err := data.Write(root); err != nil {
		t.Fatal(err)
	}
	readers := map[string]func() (outcome, error){
		"epoch":      load{Root: root, Data: data, Verify: true}.files,
		"sequential": load{Root: root, Data: data, Pattern: sequential}.shards,
		"mmap":       load{Root: root, Data: data, Pattern: scattered, Mmap: true}.shards,
	}
	for name, read := range readers {
		if o, err := read(); err != nil || o.Bytes != data.Bytes() {
			t.Errorf("%s read %d of %d bytes: %v", name, o.Bytes, data.Bytes(), err)
		}
	}
	if err := os.WriteFile(filepath.Join(root, data.Path(8)), make([]byte, data.Size), 0o644); err != nil {
		t.Fatal(err)
	}
	for name, read := range readers {
		if _, err := read(); err == nil {
			t.Errorf("%s took zeros for the data", name)
		}
	}
}

func TestVerdictIsOnTheMedian(t *testing.T) {
	r, one := &rig{}, single("s", 1)
	r.compare("odd", &series{values: []float64{100, 0.9, 0.1}}, one, atLeast(0.95))
	r.compare("even", &series{values: []float64{1, 0, 1.1, 9}}, one, within(10))
	r.compare("no runs", &series{}, one, atMost(1))
	if want := (table{met: 1, missed: 1, failed: 1}); r.table != want {
		t.Errorf("the score is %+v, want %+v", r.table, want)
	}
}
