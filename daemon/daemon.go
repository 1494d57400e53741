// Package daemon wires the cache, the stager, the catalog and the mount into one
// serving process, with its control socket and its metrics.
//
// The process may be killed at any moment. Its keeper then still holds the
// mounts, the shared state and the control socket, and the next Run goes on with them.
package daemon

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"stagefs/cache"
	"stagefs/fusefs"
	"stagefs/internal/api"
	"stagefs/internal/catalog"
	"stagefs/internal/config"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/stager"
)

// ErrRestart is Run's result when it has left the mounts to a successor.
var ErrRestart = errors.New("restart")

const (
	// A planned restart waits this long for the requests that have been read: briefly
	// if the kernel will send the rest again, and else for as long as readers can bear.
	drainWithResend = 200 * time.Millisecond
	drainWithout    = 20 * time.Second
	// stopLimit bounds the wait for work that has been cancelled, which a hung source can hold for good.
	stopLimit = 5 * time.Second

	memoryTarget = 400 << 20
)

type daemon struct {
	opt     Options
	log     *slog.Logger
	config  atomic.Pointer[config.Config]
	shared  bool
	metrics *metrics
	health  diskHealth
	streams atomic.Int64 // control requests in progress

	reloadFailure atomic.Pointer[api.ReloadFailure] // nil while the file is in force
	limiting      sync.Mutex                        // held while limits are changed and the change is logged

	store   *cache.Store
	sources *source.Set
	stager  *stager.Stager
	catalog *catalog.Catalog
	server  *fusefs.Server
	state   *fusefs.State
	control *control
	web     *web
	member  membership

	checkpoints checkpoints
	step        func(name string) error // the hook for testing faults; may be nil
}

// tuneRuntime suits Go to a process whose threads mostly sit in system calls.
func tuneRuntime() {
	if os.Getenv("GOMAXPROCS") == "" {
		// A goroutine that returns from a call would otherwise wait for the monitor to take a processor from another.
		runtime.GOMAXPROCS(min(max(4*runtime.NumCPU(), 16), 64))
	}
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(memoryTarget)
	}
}

// Run serves until ctx ends or the mount is unmounted, and then cleans up. On
// SIGHUP it reloads. On SIGUSR2 it drains and returns ErrRestart.
func Run(ctx context.Context, opt Options) error {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGUSR2) // for good: a late one must not kill the process
	tuneRuntime()
	d := &daemon{opt: opt, log: opt.Log, shared: os.Geteuid() == 0 && opt.Single == nil}
	d.metrics = newMetrics(d)
	defer d.close()
	if opt.Refused != nil {
		d.refuseConfig(opt.Refused)
	}
	takenOver, err := d.start(ctx)
	if err != nil {
		return err
	}
	cfg := d.cfg()
	d.log.Info("serving", "mount", text.Printable(cfg.Mount), "cache", text.Printable(cfg.CacheDir), "socket", text.Printable(cfg.Socket),
		"engine", d.stager.Engine(), "passthrough", d.server.Passthrough(), "taken_over", takenOver)
	d.inForce()
	opt.Keeper.Status("serving " + text.Printable(cfg.Mount))
	opt.Keeper.Ready()
	// Clients wait in the listeners' queues until here, so whoever has an answer can count on a successor after a crash.
	d.control.start()
	d.web.start()
	if opt.Ready != nil {
		opt.Ready(takenOver)
	}
	return d.serve(ctx, signals)
}

func (d *daemon) inForce() {
	for _, doubt := range d.cfg().Doubts() {
		d.log.Warn(doubt)
	}
	if d.opt.InForce != nil {
		d.opt.InForce()
	}
}

func (d *daemon) cfg() *config.Config { return d.config.Load() }

func (d *daemon) start(ctx context.Context) (takenOver bool, err error) {
	cfg := d.opt.Config
	if err := checkPlaces(&cfg, d.opt.Single); err != nil {
		return false, err
	}
	if err := checkBufferPlace(&cfg); err != nil {
		return false, err
	}
	d.config.Store(&cfg)
	hadMount := slices.ContainsFunc(d.opt.Keeper.Names(), func(name string) bool { return name == fusefs.MainName || name == fusefs.StateName })
	device, err := d.inherit()
	if err != nil {
		return false, err
	}
	takenOver = device >= 0
	lockWait := time.Second // for a process that has just been killed
	if takenOver {
		lockWait = 10 * time.Second
	}
	if d.stager, err = stager.New(cfg.Engine, d.log); err != nil {
		return false, err
	}
	d.step = injectedFault(d.log)
	d.store, err = cache.Open(cache.Options{
		Dir: cfg.CacheDir, Capacity: cfg.Capacity, MinFree: cfg.MinFree, Log: d.log,
		LockWait: lockWait, Commits: d.state.Commits(), Step: d.step,
	})
	if err != nil {
		return false, err
	}
	if d.store.Superseded() && !takenOver {
		// The stuck process keeps its mount's connection open, so that does not answer.
		if err := fusefs.ClearDead(cfg.Mount, true); err != nil {
			return false, err
		}
	}
	d.sources = source.NewSet()
	d.sources.Avoid, d.sources.Shared, d.sources.Observe = []string{cfg.Mount, cfg.CacheDir}, d.shared, d.metrics.observeSource
	d.apply(&cfg)
	if err := d.openPool(takenOver); err != nil {
		return false, err
	}
	options := catalog.Options{
		Config: cfg, Store: d.store, Sources: d.sources, Stager: d.stager, Log: d.log, Now: time.Now, Pool: d.member.pool,
		Staged: d.metrics.staged, Evicted: d.metrics.evicted, Failed: d.metrics.failed, MaxGenerations: injectedGenerationLimit(),
	}
	if d.opt.Single != nil {
		options.Single = d.state.Single()
	}
	if d.catalog, err = catalog.Open(ctx, options); err != nil {
		return false, err
	}
	if err := d.startCheckpoints(takenOver); err != nil {
		return false, err
	}
	if d.control, err = d.listenControl(); err != nil {
		return false, err
	}
	if d.web, err = d.listenWeb(takenOver); err != nil {
		return false, err
	}
	if err := d.listenPool(takenOver); err != nil {
		return false, err
	}
	d.server, err = fusefs.Serve(fusefs.Options{
		Path: cfg.Mount, Namespace: d.catalog.Namespace(), Single: d.opt.Single != nil, Shared: d.shared,
		Passthrough: cfg.Passthrough, StackDepth: d.stackDepth(), State: d.state, Keeper: d.opt.Keeper, Log: d.log,
		Disk: d.store.DiskStat, Observe: d.metrics.observeRequest, Failed: d.readFailed, Damaged: d.readDamaged,
	}, device)
	if err != nil {
		return false, err
	}
	if hadMount && !takenOver {
		d.server.Warn("the mount at " + text.Printable(cfg.Mount) + " could not be taken over, so it was replaced, and what was open in it gives errors")
	}
	d.catalog.Start(d.server, takenOver)
	return takenOver, nil
}

// apply hands the settings that can change to those who use them.
func (d *daemon) apply(cfg *config.Config) {
	d.config.Store(cfg)
	d.sources.Configure(cfg, d.opt.Single)
	d.stager.SetPatience(cfg.MissTimeout)
	d.store.SetLimits(cfg.Capacity, cfg.MinFree)
}

func (d *daemon) serve(ctx context.Context, signals <-chan os.Signal) error {
	var watchdog <-chan time.Time
	if interval := d.opt.Keeper.WatchdogInterval(); interval > 0 {
		tick := time.NewTicker(interval)
		defer tick.Stop()
		watchdog = tick.C
	}
	for {
		select {
		case <-ctx.Done():
			return d.unmount()
		case <-d.server.Ended():
			d.log.Info("the mount was unmounted from outside")
			return errors.Join(d.unmount(), fusefs.ClearDead(d.cfg().Mount, false))
		case <-watchdog:
			// Asking for the leases blocks if the catalog is deadlocked. A hung NAS or disk is no reason to restart.
			d.catalog.Leases()
			if d.server.Serving() {
				d.opt.Keeper.Watchdog()
			}
		case sig := <-signals:
			if sig == syscall.SIGHUP {
				d.reload()
			} else if d.opt.Keeper.Managed() {
				return d.handOver()
			}
		}
	}
}

func (d *daemon) unmount() error {
	d.opt.Keeper.Stopping()
	d.catalog.Stopping()
	d.control.stop()
	err := d.server.Close()
	d.log.Info("unmounted")
	return err
}

func (d *daemon) handOver() error {
	limit := drainWithout
	if d.server.Resend() {
		limit = drainWithResend
	}
	d.log.Info("leaving the mounts to a successor")
	d.control.keep = true
	d.catalog.Stopping()
	d.control.stop()
	if !d.server.Pause(limit) && !d.server.Resend() {
		d.log.Warn("some requests still waited for the source, and this kernel cannot send them again; they fail")
	}
	return ErrRestart
}

// close ends all that start began, and can follow a start that failed.
func (d *daemon) close() {
	if d.control != nil {
		d.control.close()
	}
	if d.web != nil {
		d.web.close()
	}
	if !d.stopWork() {
		// The cache stays open and locked under the work, and the exit is then as safe as a kill.
		d.log.Warn("some work still waits for a source; exiting without it")
		return
	}
	if d.store != nil {
		if err := d.store.Close(); err != nil {
			d.log.Error("closing the cache", "error", err)
		}
	}
}

// stopWork reports whether the buffer, the pool, the catalog and the stager have ended within stopLimit.
func (d *daemon) stopWork() bool {
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		d.checkpoints.close()
		d.member.close()
		if d.catalog != nil {
			d.catalog.Close()
		}
		if d.stager != nil {
			d.stager.Close()
		}
	}()
	select {
	case <-stopped:
		return true
	case <-time.After(stopLimit):
		return false
	}
}

func (d *daemon) readFailed(cause error) {
	d.metrics.failed(cause)
	if d.metrics.logLimit.Allow() {
		d.log.Error("a reader got EIO", "cause", cause)
	}
}

func (d *daemon) readDamaged(cause error) {
	d.metrics.damaged.Inc()
	if d.metrics.logLimit.Allow() {
		d.log.Warn("local data is damaged; fetching it again", "cause", cause)
	}
}
