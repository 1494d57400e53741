package cache

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync/atomic"

	"github.com/dgraph-io/badger/v4"
	"github.com/dgraph-io/badger/v4/options"

	"stagefs/internal/memory"
)

// badgerLog passes on badger's complaints, and drops its chatter.
type badgerLog struct{ log *slog.Logger }

func (l badgerLog) Errorf(format string, args ...any) {
	l.log.Error("badger", "detail", strings.TrimSpace(fmt.Sprintf(format, args...)))
}

func (l badgerLog) Warningf(format string, args ...any) {
	l.log.Debug("badger", "detail", strings.TrimSpace(fmt.Sprintf(format, args...)))
}
func (badgerLog) Infof(string, ...any)  {}
func (badgerLog) Debugf(string, ...any) {}

// openIndex returns at once, since badger takes longer to open the more it holds. Users of the index wait for that.
func openIndex(s *Store, commits *atomic.Uint64) *index {
	x := &index{store: s, commits: commits}
	x.cache.fit(memory.Available())
	if commits == nil {
		x.commits = new(atomic.Uint64)
	}
	x.epoch.Store(1)
	gens, crash := s.Generations(), x.lastCrash()
	x.life.Lock()
	s.workers.Go(func() {
		defer x.life.Unlock()
		behind := x.start(crash)
		for _, g := range gens {
			if behind && g.Summary() == nil {
				g.lose("the index lost changes that the kernel has seen")
			}
		}
	})
	return x
}

// start opens badger, or starts over if that fails or err is not nil. It reports whether badger lacks commits that had been counted.
func (x *index) start(err error) (behind bool) {
	if err == nil {
		err = x.open()
	}
	var stored page
	if err == nil {
		stored, err = x.read(commitsKey)
	}
	if err != nil {
		x.startOver(err)
	}
	var count uint64
	if len(stored) == 8 {
		count = binary.LittleEndian.Uint64(stored)
	}
	behind = count == torn || count < x.commits.Load()
	if count != torn {
		x.commits.Store(max(count, x.commits.Load()))
	}
	return behind
}

// lastCrash reports a panic that badger's own goroutines raised in the last
// process, where nobody can recover it, and has this process's recorded.
func (x *index) lastCrash() error {
	path := x.store.path("crash")
	report, _ := os.ReadFile(path)
	if f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600); err == nil {
		_ = debug.SetCrashOutput(f, debug.CrashOptions{})
		_ = f.Close()
	}
	cause, rest, _ := bytes.Cut(report, []byte("\ngoroutine "))
	culprit, _, _ := bytes.Cut(rest, []byte("\n\n"))
	if bytes.Contains(culprit, []byte("dgraph-io/badger")) && !bytes.Contains(cause, []byte("SIGQUIT")) && !bytes.Contains(cause, []byte("SIGABRT")) {
		return errors.New("the index's database crashed the last process")
	}
	return nil
}

func (x *index) open() error {
	d, dir := x.store.disk, x.store.path("index")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if d.roomForIndex() != nil {
		// Opening writes out the last log, which takes less room than steady work does.
		d.releaseSpare()
		if d.free(spareInodes/2) < 3*d.memtable {
			return errors.New("the cache disk is full")
		}
	}
	// A kill between creating a log and sizing it leaves an empty file, which badger refuses.
	for _, path := range x.logs() {
		if info, err := os.Stat(path); err == nil && info.Size() == 0 {
			_ = os.Remove(path)
		}
	}
	opt := badger.DefaultOptions(dir).WithLogger(badgerLog{x.store.log}).WithMetricsEnabled(false).
		WithBypassLockGuard(true).WithDetectConflicts(false).
		WithCompression(options.None).WithBlockCacheSize(0).WithIndexCacheSize(0).
		WithChecksumVerificationMode(options.OnBlockRead).
		WithMemTableSize(d.memtable).WithNumMemtables(2).WithNumCompactors(2).
		WithBaseTableSize(d.memtable).WithBaseLevelSize(4 * d.memtable).
		WithNumLevelZeroTables(3).WithNumLevelZeroTablesStall(24).
		WithValueThreshold(d.valueLimit()).WithValueLogFileSize(64 << 20)
	opt.TableSizeMultiplier = 1
	return survive(func() (err error) {
		if x.db, err = badger.OpenManaged(opt); err == nil {
			x.version = x.db.MaxVersion()
			x.db.SetDiscardTs(x.version)
		}
		return err
	})
}

// view reads the newest version of each key. The index numbers the versions itself: it needs
// no snapshots, and badger's own tracking of readers wakes a goroutine twice for each read.
func (x *index) view(fn func(*badger.Txn) error) error {
	return survive(func() error {
		txn := x.db.NewTransactionAt(math.MaxUint64, false)
		defer txn.Discard()
		return fn(txn)
	})
}

// update commits what fn writes as the next version, and lets compactions drop the older ones.
func (x *index) update(fn func(*badger.Txn) error) error {
	txn := x.db.NewTransactionAt(math.MaxUint64, true)
	defer txn.Discard()
	if err := fn(txn); err != nil {
		return err
	}
	x.stamping.Lock()
	defer x.stamping.Unlock()
	x.version++
	err := txn.CommitAt(x.version, nil)
	if err == nil {
		x.db.SetDiscardTs(x.version)
	}
	return err
}

// logs returns the files that badger writes without syncing them.
func (x *index) logs() (paths []string) {
	entries, _ := os.ReadDir(x.store.path("index"))
	for _, e := range entries {
		if ext := filepath.Ext(e.Name()); ext == ".mem" || ext == ".vlog" {
			paths = append(paths, x.store.path("index", e.Name()))
		}
	}
	return paths
}

// startOver sets the badger directory aside and starts an empty one, or does without until it can.
func (x *index) startOver(cause error) {
	s := x.store
	s.log.Error("the index is set aside, to be rebuilt from the manifests", "cause", cause, "directory", s.path("index.damaged"))
	_ = x.shut()
	_ = os.RemoveAll(s.path("index.damaged"))
	size, _ := measure(s.path("index"))
	if size > 16*s.disk.memtable || s.disk.roomForIndex() != nil || os.Rename(s.path("index"), s.path("index.damaged")) != nil {
		_ = os.RemoveAll(s.path("index")) // too large to keep for a post-mortem
	}
	x.held, x.heldLen = nil, 0
	if s.disk.roomForIndex() != nil || x.open() != nil {
		x.held = map[key]page{}
	}
}

// reset starts over after damage was seen in the given epoch, unless someone has already.
func (x *index) reset(epoch uint64, cause error) {
	x.life.Lock()
	defer x.life.Unlock()
	if !x.closed && x.epoch.Load() == epoch {
		x.cache.clear() // first, or a generation could load the new epoch from old pages
		x.epoch.Add(1)
		x.startOver(cause)
	}
}

// reopen gives a badger directory to an index that has had to do without.
func (x *index) reopen() {
	x.life.RLock()
	missing := x.db == nil
	x.life.RUnlock()
	if missing {
		x.life.Lock()
		defer x.life.Unlock()
		if x.db == nil && !x.closed && os.RemoveAll(x.store.path("index")) == nil {
			_ = x.open() // tried again at the next checkpoint
		}
	}
}

// sync makes all that badger has been given durable. Its own Sync covers only the newest log.
func (x *index) sync() error {
	if err := x.store.step("sync the index"); err != nil {
		return err
	}
	for _, path := range append(x.logs(), x.store.path("index")) {
		if err := syncPath(path); err != nil && !errors.Is(err, fs.ErrNotExist) && !isFull(err) {
			return err
		}
	}
	return nil
}

// shut closes badger, unless the table that closing writes would not fit. Its logs then stay to be replayed.
func (x *index) shut() error {
	db := x.db
	x.db = nil
	if db == nil || x.store.disk.roomForIndex() != nil {
		return nil
	}
	return survive(db.Close)
}

func (x *index) close() error {
	x.resume()
	x.life.Lock()
	defer x.life.Unlock()
	x.closed = true
	return x.shut()
}
