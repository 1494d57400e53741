package access

import (
	"sync"
	"time"

	"stagefs/fusefs"
)

const (
	maxVerdicts       = 1 << 18
	maxStoredVerdicts = 1024
)

// Verdict is the source's answer about one user and either one node or a class of nodes, as it is stored.
// The nodes of a class have the same owner, mode and ACL.
type Verdict struct {
	UID    uint32        `json:"uid"`
	Class  uint64        `json:"class,string,omitempty"`
	Serial uint64        `json:"serial,omitempty"`
	Rights fusefs.Rights `json:"rights"`
	Until  time.Time     `json:"until"`
}

type verdictKey struct {
	uid           uint32
	class, serial uint64
}

// verdictTable holds the verdicts of one generation. Its zero value is empty.
type verdictTable struct {
	mu          sync.Mutex
	byKey       map[verdictKey]Verdict
	revocations uint64
}

func (t *verdictTable) get(key verdictKey) (Verdict, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	verdict, ok := t.byKey[key]
	return verdict, ok
}

// epoch is to be read before the source is asked, and given to put with the answer.
func (t *verdictTable) epoch() uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.revocations
}

// put records a verdict, unless the table has been revoked since epoch. A full table starts again empty.
func (t *verdictTable) put(verdict Verdict, epoch uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if epoch != t.revocations {
		return
	}
	if t.byKey == nil || len(t.byKey) >= maxVerdicts {
		t.byKey = map[verdictKey]Verdict{}
	}
	t.byKey[verdictKey{uid: verdict.UID, class: verdict.Class, serial: verdict.Serial}] = verdict
}

func (t *verdictTable) revoke() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byKey = nil
	t.revocations++
}

// some returns up to limit verdicts, in no order.
func (t *verdictTable) some(limit int) []Verdict {
	t.mu.Lock()
	defer t.mu.Unlock()
	var list []Verdict
	for _, verdict := range t.byKey {
		if len(list) == limit {
			break
		}
		list = append(list, verdict)
	}
	return list
}
