package access

import (
	"encoding/binary"

	"stagefs/fusefs"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

// The layout of the attribute system.posix_acl_access, from linux/posix_acl_xattr.h.
const (
	aclHeaderSize = 4
	aclEntrySize  = 8

	aclNamedUser   = 2
	aclOwningGroup = 4
	aclNamedGroup  = 8
)

type aclEntry struct {
	tag, bits uint16
	id        uint32
}

// parseACL returns the entries in the kernel's order, which has users before groups.
func parseACL(acl string) []aclEntry {
	var entries []aclEntry
	for at := aclHeaderSize; at+aclEntrySize <= len(acl); at += aclEntrySize {
		raw := []byte(acl[at : at+aclEntrySize])
		entries = append(entries, aclEntry{
			tag:  binary.LittleEndian.Uint16(raw),
			bits: binary.LittleEndian.Uint16(raw[2:]),
			id:   binary.LittleEndian.Uint32(raw[4:]),
		})
	}
	return entries
}

// permits applies a mode and a POSIX ACL as the kernel does.
func permits(a *manifest.Attr, who source.Identity, want fusefs.Rights) bool {
	suffices := func(bits uint32) bool { return fusefs.Rights(bits)&want == want }
	ownerBits, groupBits, otherBits := a.Mode>>6&7, a.Mode>>3&7, a.Mode&7
	if who.UID == a.UID {
		return suffices(ownerBits)
	}
	// With an ACL, the group's bits are its mask. The kernel ignores an ACL whose mask is empty.
	if a.ACL == "" || groupBits == 0 {
		if who.In(a.GID) {
			return suffices(groupBits)
		}
		return suffices(otherBits)
	}
	inListedGroup := false
	for _, e := range parseACL(a.ACL) {
		allowed := suffices(uint32(e.bits) & groupBits)
		switch {
		case e.tag == aclNamedUser && e.id == who.UID:
			return allowed
		case e.tag == aclOwningGroup && who.In(a.GID), e.tag == aclNamedGroup && who.In(e.id):
			if allowed {
				return true
			}
			inListedGroup = true
		}
	}
	return !inListedGroup && suffices(otherBits)
}
