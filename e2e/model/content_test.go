package model

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// maxFileSize is more than one piece of the cache.
	maxFileSize = 2<<20 + 5
	headerSize  = 12
	bodyShifts  = 1 << 16
)

// content is one state of a file. Its bytes are these three numbers, and then noise that body selects.
// A rewrite in place changes only the stamp, in one write of four bytes, so the source never shows a torn file.
type content struct{ stamp, body, size uint32 }

var (
	lastStamp atomic.Uint32
	noise     = sync.OnceValue(func() []byte {
		data := make([]byte, maxFileSize+bodyShifts)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data) // it cannot fail
		return data
	})
)

func newContent(size uint32) content {
	stamp := lastStamp.Add(1)
	return content{stamp, stamp, size}
}

func (c content) String() string { return fmt.Sprintf("#%d", c.stamp) }

func (c content) header() []byte {
	header := binary.BigEndian.AppendUint32(nil, c.stamp)
	header = binary.BigEndian.AppendUint32(header, c.body)
	return binary.BigEndian.AppendUint32(header, c.size)
}

func (c content) noise() []byte { return noise()[c.body%bodyShifts:][:c.size-headerSize] }

// parseContent reports false for bytes that are short, long, damaged or a mix of two states.
func parseContent(data []byte) (content, bool) {
	if len(data) < headerSize || len(data) > maxFileSize {
		return content{}, false
	}
	c := content{binary.BigEndian.Uint32(data), binary.BigEndian.Uint32(data[4:]), binary.BigEndian.Uint32(data[8:])}
	return c, int(c.size) == len(data) && bytes.Equal(data[headerSize:], c.noise())
}

// tree is one state of a version: its files by relative path. Each lies in one of treeDirs.
type tree map[string]content

// splitDir is what a split picks.
const splitDir = "train"

var treeDirs = []string{".", splitDir, "val"}

// largeFile makes up most of a version. It is never renamed or removed, so that the cache fills.
const largeFile = "train/large"

func newTree(largeBytes uint32) tree {
	return tree{
		"top": newContent(700), "train/a": newContent(3000), "train/b": newContent(20 << 10),
		largeFile: newContent(largeBytes), "val/c": newContent(5000),
	}
}

func (t tree) names() []string { return slices.Sorted(maps.Keys(t)) }

// in returns the files that lie in dir itself.
func (t tree) in(dir string) []string {
	return slices.DeleteFunc(t.names(), func(name string) bool { return path.Dir(name) != dir })
}
