package cache

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"stagefs/internal/manifest"
)

// A light generation has no folder, only a file that is never synced: a checksum and its record.
// The suffix is the file's version. A release that does not know it removes the file.
const (
	lightSuffix        = "light"
	lightEvictedSuffix = "light-evicted"
)

// bootID names this run of the kernel. If it cannot be read, a light file is only checked for tears.
var bootID = sync.OnceValue(func() []byte {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return id
})

// lightChecksum covers the boot as well, since after a power cut even a whole file
// may have outlived its generation's keys, or its own removal.
func lightChecksum(record []byte) []byte {
	return binary.LittleEndian.AppendUint32(nil, manifest.CRC(append(bytes.Clone(bootID()), record...)))
}

// CreateLight is Create without a sync. The generation outlives the process but not the boot, until
// its first SaveRecord or data makes it durable. sequence orders all generations that the cache has
// had, and equals id until IDs wrap. On a full disk the generation lives in memory.
func (s *Store) CreateLight(root manifest.Attr, record func(id uint32, sequence uint64) ([]byte, error)) (*Generation, error) {
	g, err := s.create(root, lightBatch, record)
	if err != nil {
		return nil, err
	}
	if err := g.writeLight(); err != nil {
		g.warnInMemory(err)
	}
	return g, nil
}

func (g *Generation) lightPath(evicted bool) string {
	suffix := lightSuffix
	if evicted {
		suffix = lightEvictedSuffix
	}
	return g.store.path("gen", fmt.Sprintf("%d.%s", g.id, suffix))
}

func (g *Generation) writeLight() error {
	g.folder.Lock()
	defer g.folder.Unlock()
	if g.onDisk.Load() || g.dropped.Load() {
		return nil
	}
	if err := g.store.step("write a light generation"); err != nil {
		return err
	}
	path := g.lightPath(g.Evicted())
	if err := os.WriteFile(path, append(lightChecksum(g.record), g.record...), 0o600); err != nil {
		_ = os.Remove(path) // what stays fails its checksum
		return err
	}
	g.setLight(true)
	return nil
}

// readLight reports whether the generation has a whole light file of this boot.
func (g *Generation) readLight() bool {
	const checksumSize = 4
	data, err := os.ReadFile(g.lightPath(g.Evicted()))
	if err != nil || len(data) < checksumSize || !bytes.Equal(data[:checksumSize], lightChecksum(data[checksumSize:])) {
		return false
	}
	g.record = data[checksumSize:]
	g.setLight(true)
	return true
}

// removeLight removes the light file, if there is one. The caller holds folder.
func (g *Generation) removeLight() error {
	if !g.light.Load() {
		return nil
	}
	for _, evicted := range []bool{false, true} {
		if err := os.Remove(g.lightPath(evicted)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	g.setLight(false)
	return nil
}

func (g *Generation) setLight(light bool) {
	g.light.Store(light)
	g.updateAccount(func(a *account) {
		a.lightFile = 0
		if light {
			a.lightFile = roundUp(int64(len(g.record))+1, diskBlock)
		}
	})
}
