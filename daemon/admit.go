package daemon

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"stagefs/internal/api"
	"stagefs/internal/fault"
)

// A connection costs a descriptor and some tens of kilobytes. Most belong to jobs that wait for a version.
const (
	maxConnectionsPerUser = 1024
	// maxSharedConnections is what all users but the operators compete for.
	maxSharedConnections = 4096
	// assuredConnections is what a user can have although others have taken all of those.
	assuredConnections = 16
	// maxRefusedPerUser bounds the connections that are kept only to be told that they are too many.
	maxRefusedPerUser = 128

	// Requests larger than smallRequest together take at most maxRequestBytesPerUser.
	smallRequest           = 4 << 10
	maxRequestBytesPerUser = 16 << 20
)

// admission shares out the control socket's connections. Operators are counted apart, so users cannot lock them out.
type admission struct {
	shared int

	mu       sync.Mutex
	accounts map[uint32]*account // of those who have a connection
	ofUsers  int                 // never more than twice shared
}

// account is what one user's connections share.
type account struct {
	connections  int // guarded by admission.mu
	requestBytes *semaphore.Weighted
	turns
}

// ticket is one connection's admission.
type ticket struct {
	*account
	// refusal, if not nil, is the answer to any request, and waitRefusal that to one which waits for
	// staging. The second comes sooner, so that a job array leaves room for its user's other commands.
	refusal, waitRefusal error
	release              func()
}

// newAdmission leaves users at most a quarter of the process's descriptors.
func newAdmission() *admission {
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return &admission{shared: int(min(limit.Cur/8, maxSharedConnections)), accounts: map[uint32]*account{}}
}

// admit counts a connection. One somewhat over a limit is kept to be told so, and one far over it is not.
func (a *admission) admit(uid uint32, operator bool) (t ticket, keep bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	t.account = a.accounts[uid]
	if t.account == nil {
		t.account = &account{turns: newTurns(), requestBytes: semaphore.NewWeighted(maxRequestBytesPerUser)}
	}
	allowed, kept := a.limits(operator)
	if t.connections >= kept {
		return ticket{}, false
	}
	if t.connections >= allowed-allowed/8 {
		t.waitRefusal = fault.NoSpace.Errorf("%w (at most %d for user %d at present); try again later", api.ErrBusy, allowed, uid)
	}
	if t.connections >= allowed {
		t.refusal = t.waitRefusal
	}
	weight := 1
	if operator {
		weight = 0
	}
	a.accounts[uid] = t.account
	t.connections++
	a.ofUsers += weight
	t.release = sync.OnceFunc(func() { a.leave(uid, weight) })
	return t, true
}

// limits returns how many connections one user may have served at present, and how many open. The caller holds mu.
func (a *admission) limits(operator bool) (allowed, kept int) {
	share := min(maxConnectionsPerUser, a.shared/2)
	switch {
	case operator:
		return maxConnectionsPerUser, maxConnectionsPerUser + maxRefusedPerUser
	case a.ofUsers < a.shared:
		return share, share + maxRefusedPerUser
	case a.ofUsers < a.shared+a.shared/4:
		return assuredConnections, share + maxRefusedPerUser
	case a.ofUsers < 2*a.shared: // what is left is for those who have few
		return assuredConnections, assuredConnections
	}
	return 0, 0
}

func (a *admission) leave(uid uint32, weight int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.ofUsers -= weight
	a.accounts[uid].connections--
	if a.accounts[uid].connections == 0 {
		delete(a.accounts, uid)
	}
}

// reserve waits until the user may have a request of this length in memory. A negative length is unknown.
func (a *account) reserve(ctx context.Context, length int64) (release func(), err error) {
	if length < 0 || length > maxRequestSize {
		length = maxRequestSize
	}
	if length <= smallRequest {
		return func() {}, nil
	}
	if err := a.requestBytes.Acquire(ctx, length); err != nil {
		return nil, err
	}
	return func() { a.requestBytes.Release(length) }, nil
}
