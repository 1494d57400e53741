package access

import (
	"encoding/binary"
	"syscall"
	"testing"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/fault"
	"stagefs/internal/manifest"
	"stagefs/internal/source"
)

const (
	owner    = 1000
	readable = fusefs.Stat | fusefs.Read
)

func encodeACL(entries ...aclEntry) string {
	raw := binary.LittleEndian.AppendUint32(nil, 2)
	for _, e := range entries {
		raw = binary.LittleEndian.AppendUint16(raw, e.tag)
		raw = binary.LittleEndian.AppendUint16(raw, e.bits)
		raw = binary.LittleEndian.AppendUint32(raw, e.id)
	}
	return string(raw)
}

func TestPermits(t *testing.T) {
	named := func(bits uint16) aclEntry { return aclEntry{aclNamedUser, bits, bob.UID} }
	group := func(bits uint16) aclEntry { return aclEntry{aclNamedGroup, bits, 2000} }
	owning := func(bits uint16) aclEntry { return aclEntry{tag: aclOwningGroup, bits: bits} }
	for name, c := range map[string]struct {
		attr manifest.Attr
		want bool
	}{
		"owner":                          {manifest.Attr{Mode: 0o500, UID: bob.UID}, true},
		"owner, though others may":       {manifest.Attr{Mode: 0o077, UID: bob.UID}, false},
		"member":                         {manifest.Attr{Mode: 0o050, GID: 2000}, true},
		"member, though others may":      {manifest.Attr{Mode: 0o707, GID: 2000}, false},
		"other":                          {manifest.Attr{Mode: 0o005}, true},
		"other with one right of two":    {manifest.Attr{Mode: 0o774}, false},
		"named user":                     {manifest.Attr{Mode: 0o750, ACL: encodeACL(named(5))}, true},
		"named user beyond the mask":     {manifest.Attr{Mode: 0o747, ACL: encodeACL(named(5))}, false},
		"named user before a group":      {manifest.Attr{Mode: 0o777, ACL: encodeACL(named(0), group(5))}, false},
		"the second of two groups":       {manifest.Attr{Mode: 0o750, GID: bob.GID, ACL: encodeACL(owning(0), group(5))}, true},
		"two groups do not add up":       {manifest.Attr{Mode: 0o757, GID: bob.GID, ACL: encodeACL(owning(4), group(1))}, false},
		"not listed":                     {manifest.Attr{Mode: 0o755, ACL: encodeACL(owning(0))}, true},
		"an empty mask disables the ACL": {manifest.Attr{Mode: 0o705, ACL: encodeACL(named(0))}, true},
		"a truncated entry":              {manifest.Attr{Mode: 0o750, ACL: encodeACL(named(5))[:11]}, false},
	} {
		if got := permits(&c.attr, bob, AllRights); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestFormerRights(t *testing.T) {
	opened := manifest.Attr{Mode: 0o644}
	for name, c := range map[string]struct {
		staged        manifest.Attr
		earlier, want fusefs.Rights
	}{
		"was open":                        {manifest.Attr{Mode: 0o644}, 0, readable},
		"was closed":                      {manifest.Attr{Mode: 0o600}, 0, fusefs.Stat},
		"was closed, but granted":         {manifest.Attr{Mode: 0o600}, fusefs.Read, readable},
		"classed, with the same mode":     {manifest.Attr{Mode: 0o644, Class: 1}, 0, fusefs.Stat | AllRights},
		"classed, with another mode":      {manifest.Attr{Mode: 0o666, Class: 1}, 0, fusefs.Stat},
		"classed, with another group":     {manifest.Attr{Mode: 0o644, GID: 7, Class: 1}, 0, fusefs.Stat},
		"classed, and the user's own one": {manifest.Attr{Mode: 0o600, UID: bob.UID, Class: 1}, 0, fusefs.Stat | AllRights},
	} {
		if got := formerRights(&c.staged, &opened, bob, c.earlier); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestDecide(t *testing.T) {
	now := new(testClock).now()
	onClass := func(rights fusefs.Rights, lasts time.Duration) Verdict {
		return Verdict{UID: bob.UID, Class: 9, Rights: rights, Until: now.Add(lasts)}
	}
	onFile := func(rights fusefs.Rights, lasts time.Duration) Verdict {
		return Verdict{UID: bob.UID, Serial: 5, Rights: rights, Until: now.Add(lasts)}
	}
	gone := fault.NotFound.Errorf("gone")
	for name, c := range map[string]struct {
		vary    func(*nodeCase)
		earlier Verdict
		want    Verdict // it is to be kept if it names a user
	}{
		"unchanged":             {vary: func(*nodeCase) {}, want: onClass(readable, life)},
		"refused":               {vary: func(c *nodeCase) { c.answer.rights = fusefs.Stat }, want: onClass(fusefs.Stat, 0)},
		"per user":              {vary: func(c *nodeCase) { c.perUser = true }, want: onFile(readable, life)},
		"judged alone before":   {vary: func(*nodeCase) {}, earlier: onFile(0, 0), want: onFile(readable, life)},
		"opened since":          {vary: func(c *nodeCase) { c.answer.attr.Mode |= 0o044 }, want: onFile(readable, life)},
		"rewritten and opened":  {vary: func(c *nodeCase) { c.answer.attr.Size, c.answer.attr.Mode = 1, 0o644 }, want: onFile(fusefs.Stat, 0)},
		"replaced by its owner": {vary: func(c *nodeCase) { c.answer.attr.Ino++ }},
		"replaced, judged before": {
			vary: func(c *nodeCase) { c.answer.attr.Ino++ }, earlier: onClass(readable, -life), want: onFile(readable, graceTime),
		},
		"replaced by its owner's closed one": {
			vary:    func(c *nodeCase) { c.answer.attr.Ino, c.answer.rights = 1, fusefs.Stat },
			earlier: onClass(readable, -life), want: onFile(fusefs.Stat, 0),
		},
		"replaced by another": {vary: func(c *nodeCase) { c.answer.attr.Ino, c.answer.attr.UID = 1, bob.UID }},
		"down":                {vary: func(c *nodeCase) { c.err = errDown }},
		"down, for its owner": {vary: func(c *nodeCase) { c.err, c.who = errDown, source.Identity{UID: owner} }},
		"down, judged before": {vary: func(c *nodeCase) { c.err = errDown }, earlier: onClass(readable, -life), want: onClass(readable, graceTime)},
		"gone":                {vary: func(c *nodeCase) { c.err = gone }},
		"gone, judged before": {vary: func(c *nodeCase) { c.err = gone }, earlier: onClass(readable, -life), want: onClass(readable, graceTime)},
		"gone, for its owner": {
			vary: func(c *nodeCase) { c.err, c.who = gone, source.Identity{UID: owner} }, want: Verdict{Rights: AllRights | fusefs.Stat},
		},
	} {
		attr := manifest.Attr{Mode: syscall.S_IFREG | 0o600, UID: owner, Ino: 77, Size: 10, Class: 9}
		question := nodeCase{
			who: bob, node: &cache.Node{Serial: 5, Attr: attr}, answer: nodeAnswer{rights: readable, attr: attr},
			earlier: c.earlier, hasEarlier: c.earlier.UID != 0,
		}
		c.vary(&question)
		if got, keep := question.decide(now, life); got != c.want || keep != (c.want.UID != 0) {
			t.Errorf("%s: got %+v (keep %v), want %+v", name, got, keep, c.want)
		}
	}
}

func TestVerdictFromBeforeARevocationIsDropped(t *testing.T) {
	var table verdictTable
	verdict := Verdict{UID: bob.UID, Serial: 5, Rights: readable}
	before := table.epoch()
	table.revoke()
	table.put(verdict, before)
	if got := table.some(1); len(got) != 0 {
		t.Errorf("kept %v", got)
	}
	table.put(verdict, table.epoch())
	if got, _ := table.get(verdictKey{uid: bob.UID, serial: 5}); got != verdict {
		t.Errorf("a new verdict is %v", got)
	}
}
