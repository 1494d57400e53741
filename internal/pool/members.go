package pool

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"

	"stagefs/internal/delay"
)

const (
	// A node that has found nobody tries its seeds each seekAlone. Any other does so now and then, which heals a partition.
	seekAlone = time.Second
	seekAgain = 30 * time.Second
	// forgetAfter is how long a node that has left is remembered.
	forgetAfter = 10 * time.Minute
	leaveWait   = 200 * time.Millisecond
)

// meta is what a node tells the others of itself. It never changes, since gossip is too slow for more than liveness.
type meta struct {
	Protocol int    `json:"protocol"`
	Name     string `json:"name"`
	// Process tells a restart, after which a keeper has forgotten everything.
	Process uint64 `json:"process"`
}

// peer is what this node knows of another, or of itself.
type peer struct {
	meta
	left     time.Time // zero while it is alive
	avoid    time.Time // until when
	trouble  string    // why
	rejected int64     // pieces with the wrong hash
}

// members follows memberlist. A member is known by its gossip address.
type members struct {
	pool     *Pool
	own      meta
	keyring  *memberlist.Keyring
	departed atomic.Bool // some member has, since seekLoop last looked

	mu      sync.Mutex
	list    *memberlist.Memberlist // nil unless it listens
	peers   map[string]*peer
	usable  []string // alive, and of this protocol; replaced and never changed
	changes uint64
	seedErr error
}

func newMembers(p *Pool) *members {
	own := meta{Protocol: Protocol, Name: p.opt.Name, Process: rand.Uint64()}
	return &members{pool: p, own: own, keyring: new(memberlist.Keyring), peers: map[string]*peer{}}
}

func (m *members) useKeys(keys []Key) error {
	var wanted [][]byte
	for _, key := range keys {
		wanted = append(wanted, key.gossip())
		if err := m.keyring.AddKey(key.gossip()); err != nil {
			return err
		}
	}
	if err := m.keyring.UseKey(wanted[0]); err != nil {
		return err
	}
	for _, old := range slices.Clone(m.keyring.GetKeys()) {
		if slices.ContainsFunc(wanted, func(key []byte) bool { return bytes.Equal(key, old) }) {
			continue
		}
		if err := m.keyring.RemoveKey(old); err != nil {
			return err
		}
	}
	return nil
}

func (m *members) start() error {
	opt := &m.pool.opt
	cfg := memberlist.DefaultLANConfig()
	cfg.Name, cfg.Keyring, cfg.Delegate, cfg.Events = m.pool.self, m.keyring, gossipDelegate{m}, gossipDelegate{m}
	cfg.BindAddr, cfg.BindPort = opt.Address.Addr().String(), int(opt.Address.Port())
	cfg.AdvertiseAddr, cfg.AdvertisePort = cfg.BindAddr, cfg.BindPort
	// Staging fills the links, and a probe waits in their queues.
	cfg.ProbeInterval, cfg.ProbeTimeout, cfg.TCPTimeout = 2*time.Second, time.Second, 3*time.Second
	cfg.Logger = slog.NewLogLogger(opt.Log.Handler(), slog.LevelDebug)
	list, err := memberlist.Create(cfg)
	if err != nil {
		return fmt.Errorf("cannot listen for the pool's members on %s: %w", opt.Address, err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.list = list
	return nil
}

func (m *members) running() *memberlist.Memberlist {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.list
}

func (m *members) stop() {
	m.mu.Lock()
	list := m.list
	m.list = nil
	m.mu.Unlock()
	if list != nil {
		_ = list.Leave(leaveWait) // the others find out by themselves otherwise
		_ = list.Shutdown()
	}
}

// seekLoop also seeks soon after a member has left. If that comes back, it may know of nobody but other seeds that have restarted.
func (m *members) seekLoop() {
	var due time.Time
	pace := seekAgain
	for wait := time.Duration(0); delay.Sleep(m.pool.ctx, wait); wait = seekAlone {
		// The more there are, the less often each needs to. A join sends the whole list.
		others := len(m.alive()) - 1
		jitter := func() time.Duration { return rand.N(time.Duration(max(others, 1)) * pace / 30) }
		if m.departed.Swap(false) && pace == seekAgain {
			pace = seekAlone
			due = time.Now().Add(jitter())
		}
		if others > 0 && time.Now().Before(due) {
			continue
		}
		m.seek()
		pace = min(2*pace, seekAgain)
		due = time.Now().Add(pace + jitter())
	}
}

// seek joins through each seed. It leaves a join that hangs behind when the pool closes.
func (m *members) seek() {
	list, seeds := m.running(), m.pool.settings.Load().Seeds
	if list == nil || len(seeds) == 0 {
		return
	}
	results := make(chan error, len(seeds))
	for _, seed := range seeds {
		go func() {
			_, err := list.Join([]string{seed})
			results <- err
		}()
	}
	var failed error
	for range seeds {
		select {
		case err := <-results:
			if err != nil {
				failed = err
			}
		case <-m.pool.ctx.Done():
			return
		}
	}
	m.noteSeeking(failed)
}

func (m *members) noteSeeking(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.usable) > 1 {
		err = nil
	}
	if err != nil && m.seedErr == nil {
		m.pool.opt.Log.Warn("no seed of the pool answers; check their addresses, and that they have the same key", "error", err)
	}
	m.seedErr = err
}

// alive returns the members that can be asked, this one among them.
func (m *members) alive() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.usable
}

// version changes whenever another member might have to be a version's keeper, or be told again.
func (m *members) version() uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.changes
}

// noteChangeLocked has new keepers told at once. They settle a roster sooner than an idle holder would look.
func (m *members) noteChangeLocked() {
	m.changes++
	m.pool.Changed()
}

func (m *members) process(node string) uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	if known := m.peers[node]; known != nil {
		return known.Process
	}
	return 0
}

// gone is false for a node that gossip has not told of yet.
func (m *members) gone(node string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.peers[node]
	return known != nil && !known.left.IsZero()
}

func (m *members) avoided(node string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.peers[node]
	return known != nil && (!known.left.IsZero() || time.Now().Before(known.avoid))
}

func (m *members) peerLocked(node string) *peer {
	if m.peers[node] == nil {
		m.peers[node] = &peer{}
	}
	return m.peers[node]
}

// avoid keeps a node from being asked for a while. It returns the node's name, and whether that is news.
func (m *members) avoid(node string, d time.Duration, why error) (name string, news bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	known, now := m.peerLocked(node), time.Now()
	news = !now.Before(known.avoid)
	if why == errWrongData {
		news = news || known.trouble != why.Error()
		known.rejected++
	}
	if until := now.Add(d); until.After(known.avoid) {
		known.avoid, known.trouble = until, why.Error()
	}
	m.noteChangeLocked()
	return known.Name, news
}

func (m *members) update(n *memberlist.Node, alive bool) {
	var told meta
	_ = json.Unmarshal(n.Meta, &told) // what cannot be read is of another protocol
	m.mu.Lock()
	defer m.mu.Unlock()
	known, now := m.peerLocked(n.Name), time.Now()
	restarted := known.Process != told.Process
	if restarted && known.rejected == 0 {
		known.avoid = time.Time{}
	}
	known.meta, known.left = told, time.Time{}
	if !alive {
		known.left = now
		m.departed.Store(true)
	}
	m.usable = nil
	for node, other := range m.peers {
		switch {
		case other.left.IsZero() && other.Protocol == Protocol:
			m.usable = append(m.usable, node)
		case !other.left.IsZero() && now.Sub(other.left) > forgetAfter:
			delete(m.peers, node)
		}
	}
	m.noteChangeLocked()
}

// gossipDelegate gives memberlist this node's meta, and takes its events.
type gossipDelegate struct{ m *members }

func (d gossipDelegate) NodeMeta(int) []byte {
	encoded, _ := json.Marshal(d.m.own) // it has only numbers and a string
	return encoded
}

func (d gossipDelegate) NotifyJoin(n *memberlist.Node)   { d.m.update(n, true) }
func (d gossipDelegate) NotifyUpdate(n *memberlist.Node) { d.m.update(n, true) }
func (d gossipDelegate) NotifyLeave(n *memberlist.Node)  { d.m.update(n, false) }

func (gossipDelegate) NotifyMsg([]byte)                {}
func (gossipDelegate) GetBroadcasts(int, int) [][]byte { return nil }
func (gossipDelegate) LocalState(bool) []byte          { return nil }
func (gossipDelegate) MergeRemoteState([]byte, bool)   {}
