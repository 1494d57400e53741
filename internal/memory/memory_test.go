package memory

import (
	"os"
	"path/filepath"
	"testing"
)

func TestAvailableIsTheLeastOfTheMachineAndTheCgroups(t *testing.T) {
	for name, c := range map[string]struct {
		cgroup string
		limits map[string]string
		want   int64
	}{
		"no limit":           {"0::/a/b", map[string]string{"a/b/memory.max": "max"}, 8 << 10},
		"a higher limit":     {"0::/a/b", map[string]string{"a/b/memory.max": "99999"}, 8 << 10},
		"an ancestor's":      {"0::/a/b", map[string]string{"a/b/memory.max": "500", "a/memory.max": "300"}, 300},
		"a container's root": {"0::/host/path", map[string]string{"memory.max": "200"}, 200},
		"version 1":          {"3:cpu:/c\n2:memory:/a", map[string]string{"memory/a/memory.limit_in_bytes": "700", "memory/c/memory.limit_in_bytes": "1"}, 700},
	} {
		t.Run(name, func(t *testing.T) {
			proc, groups := t.TempDir(), t.TempDir()
			write(t, proc, "meminfo", "MemTotal: 16 kB\nMemAvailable: 8 kB")
			write(t, proc, "7/cgroup", c.cgroup)
			if err := os.Symlink("7", filepath.Join(proc, "self")); err != nil {
				t.Fatal(err)
			}
			for file, limit := range c.limits {
				write(t, groups, file, limit)
			}
			if got := available(proc, groups); got != c.want {
				t.Errorf("got %d, want %d", got, c.want)
			}
		})
	}
	if Available() <= 0 {
		t.Error("this machine's files were not understood")
	}
}

func write(t *testing.T, dir, name, line string) {
	t.Helper()
	file := filepath.Join(dir, name)
	if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(file, []byte(line+"\n"), 0o644); err != nil {
		t.Fatal(err)
	}
}
