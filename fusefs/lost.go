package fusefs

import (
	"slices"

	"github.com/moby/sys/mountinfo"
)

// SealedPaths returns where the kernel has a sealed mount, whether or not anyone serves it.
func (s *Server) SealedPaths() map[string]bool {
	paths := map[string]bool{}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(s.opt.Path))
	if err != nil {
		s.opt.Log.Warn("cannot read the table of mounts", "error", err)
	}
	for _, m := range mounts {
		if m.FSType == fsType && m.Mountpoint != s.opt.Path {
			paths[m.Mountpoint] = true
		}
	}
	return paths
}

// Warn logs what a takeover has lost, and keeps it for Warnings.
func (s *Server) Warn(warning string) {
	s.opt.Log.Warn(warning)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.warnings = append(s.warnings, warning)
}

// Warnings returns all that Warn was given.
func (s *Server) Warnings() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.warnings)
}
