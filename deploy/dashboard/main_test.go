package main

import (
	"bytes"
	"os"
	"testing"
)

func TestCommittedDashboardIsCurrent(t *testing.T) {
	want, err := render()
	if err != nil {
		t.Fatal(err)
	}
	got, err := os.ReadFile("stagefs.json")
	if err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(got, want) {
		t.Error("stagefs.json differs from the generator's output: run `go run . > stagefs.json` in deploy/dashboard")
	}
}
