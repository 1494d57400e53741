// Package access decides who may read a local copy. The source is the only judge: this package asks it as the
// user, and remembers the answers.
//
// A gate is a directory of the mount whose ACL lists the users that the source has admitted. A grant is one user's
// entry in it. A verdict is the source's answer about a node inside a version whose mode does not tell, such as a
// file with an NFSv4 ACL. A guard is the gate and the verdicts of one generation.
//
// Grants and verdicts run out, and the source is then asked again. If it cannot answer, because it is down or the
// directory is gone, the last answer stands. So a permission that is withdrawn during an outage takes no effect
// before the outage ends.
//
// No lock of this package is held across a call to the source or to a hook, or while another lock is taken.
package access

import (
	"context"
	"sync/atomic"
	"time"

	"stagefs/fusefs"
	"stagefs/internal/source"
)

// AllRights is what it takes to list and enter a directory.
const AllRights = fusefs.Read | fusefs.Search

const (
	// graceTime is how long the last answer stands, each time, when the source gives no new one.
	graceTime = 30 * time.Second
	// longWait is how long a user waits for the source when no earlier answer can stand in.
	longWait = 15 * time.Second
	// shortWait is how long a user waits when one can.
	shortWait = time.Second
	// outageWait is how long a user waits at a gate whose source is known to be down.
	outageWait = shortWait / 10
	// questionLimit ends a question that has outlasted everyone who waited for it.
	questionLimit = 4 * longWait
)

// Options configure an Authority. All the functions are required.
type Options struct {
	// Shared says that the mount serves several users. Otherwise its one user may read everything.
	Shared bool
	// RecheckAfter returns how long a new grant or verdict lasts.
	RecheckAfter func() time.Duration
	Now          func() time.Time
	// Spawn runs work on a goroutine, with a context that ends at shutdown. It reports false after shutdown.
	Spawn func(work func(context.Context)) bool
}

// Authority makes the gates and guards of one mount.
type Authority struct {
	opt      Options
	accounts accounts
	// coarseNow is the time of the last sweep or command, in Unix nanoseconds. Verdicts run out by it, which
	// keeps the reading of a clock out of every lookup and open.
	coarseNow atomic.Int64
}

// New returns an Authority. Its owner must sweep each gate and guard several times a second.
func New(opt Options) *Authority {
	a := &Authority{opt: opt, accounts: accounts{lookUp: source.AccountGroups, running: source.Identity.Running}}
	a.tick(opt.Now())
	return a
}

func (a *Authority) tick(now time.Time) { a.coarseNow.Store(now.UnixNano()) }

// Identity returns who a reader is to the source.
func (a *Authority) Identity(caller fusefs.Caller) source.Identity {
	who, _ := a.identity(caller)
	return who
}

// identity also reports whether the groups are known. They are not if the reader's process has gone.
func (a *Authority) identity(caller fusefs.Caller) (who source.Identity, hasGroups bool) {
	if !a.opt.Shared {
		return source.Self(), true
	}
	return source.ProcessIdentity(caller.PID, caller.UID, caller.GID)
}

// exempt reports whether who may read every local copy without the source being asked.
func (a *Authority) exempt(who source.Identity) bool { return !a.opt.Shared || who.UID == 0 }
