package catalog

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

const (
	leasePrefix      = "lease-"
	maxLeaseID       = 256
	maxLeasesPerUser = 1024
)

// leaseKey keeps each user's lease names apart, so that nobody can take another's.
type leaseKey struct {
	UID uint32   `json:"uid"`
	ID  text.Raw `json:"id"`
}

func noteName(prefix string, parts ...string) string {
	return fmt.Sprintf("%s%.16x", prefix, sha256.Sum256([]byte(strings.Join(parts, "\x00"))))
}

func (k leaseKey) note() string {
	return noteName(leasePrefix, strconv.FormatUint(uint64(k.UID), 10), string(k.ID))
}

// lease is guarded by Catalog.mu.
type lease struct {
	Format int `json:"format"`
	leaseKey
	Job      string        `json:"job,omitempty"`
	Process  process       `json:"process,omitzero"`
	Attached process       `json:"attached,omitzero"`
	TTL      time.Duration `json:"ttl_ns"`
	Taken    time.Time     `json:"taken"`
	Expires  time.Time     `json:"expires"`
	Holds    []held        `json:"holds"`

	unsaved bool
}

type held struct {
	Dataset text.Raw     `json:"dataset"`
	Version text.Raw     `json:"version"`
	before  *api.Traffic // nil if an earlier process took it
}

func (h held) name() source.Name {
	return source.Name{Dataset: string(h.Dataset), Version: string(h.Version)}
}

func (l *lease) holds(name source.Name) bool {
	return slices.ContainsFunc(l.Holds, func(h held) bool { return h.name() == name })
}

func jobLease(job string) text.Raw { return text.Raw("slurm-" + job) }

// endsWith reports whether a lease is a job's own or its command's. One that a user has named outlives the job.
func (l *lease) endsWith(job string) bool {
	return l.Job == job && (l.ID == jobLease(job) || l.Process != process{})
}

// process is one process of one boot, whatever becomes of its number.
type process struct {
	PID   int    `json:"pid"`
	Start string `json:"start"`
}

func processOf(pid int) process {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	const state, startTime = 0, 19 // counted from the end of the command's name
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) <= startTime || fields[state] == "Z" {
		return process{}
	}
	return process{pid, fields[startTime] + "@" + string(bytes.TrimSpace(boot))}
}

// jobRuns reports whether Slurm has a step of the job here, and whether a process at least says that it belongs to it.
func jobRuns(job string) (step, claimed bool) {
	entries, _ := os.ReadDir("/proc")
	for _, e := range entries {
		if e.Name()[0] > '9' {
			continue
		}
		dir := "/proc/" + e.Name()
		if comm, _ := os.ReadFile(dir + "/comm"); string(comm) == "slurmstepd\n" && runsAsRoot(dir) {
			if title, _ := os.ReadFile(dir + "/cmdline"); bytes.HasPrefix(title, []byte("slurmstepd: ["+job+".")) {
				return true, true
			}
		} else if !claimed {
			env, _ := os.ReadFile(dir + "/environ")
			claimed = bytes.Contains(append([]byte{0}, env...), []byte("\x00SLURM_JOB_ID="+job+"\x00"))
		}
	}
	return false, claimed
}

func runsAsRoot(dir string) bool {
	status, _ := os.ReadFile(dir + "/status")
	return bytes.Contains(status, []byte("\nUid:\t0\t"))
}

var jobPattern = regexp.MustCompile(`^[0-9A-Za-z_.+-]{1,64}$`)

// newLease returns the lease that a request asks for, without holds, or nil.
func (c *Catalog) newLease(who source.Identity, pid int, req *api.StageRequest) (*lease, error) {
	cfg := c.cfg()
	l := &lease{Format: recordFormat, leaseKey: leaseKey{who.UID, req.Lease}, Job: req.Job, TTL: cfg.LeaseTTL}
	if l.ID == "" && req.Job != "" {
		l.ID = jobLease(req.Job)
	}
	c.mu.Lock()
	if have := c.leases[l.leaseKey]; have != nil {
		l.TTL = have.TTL // adding a version must not cut short what the lease holds already
	}
	c.mu.Unlock()
	limited := who.UID != source.Self().UID && cfg.Users.MaxLease > 0
	if req.TTLSeconds > 0 {
		l.TTL = time.Duration(min(req.TTLSeconds, 100*365*86400) * float64(time.Second))
	} else if limited {
		l.TTL = min(l.TTL, cfg.Users.MaxLease)
	}
	switch {
	case l.ID == "" && req.TTLSeconds == 0:
		return nil, nil
	case l.ID == "" || req.TTLSeconds < 0:
		return nil, fault.Usage.Errorf("a time to live must be positive, and needs a lease; name one with --lease")
	case len(l.ID) > maxLeaseID || req.Job != "" && !jobPattern.MatchString(req.Job):
		return nil, fault.Usage.Errorf("a lease's name has at most %d bytes, and a job's ID is a short word; check --lease and SLURM_JOB_ID", maxLeaseID)
	case limited && l.TTL > cfg.Users.MaxLease:
		return nil, fault.NoSpace.Errorf("a lease may last at most %s on this node; ask for a shorter --ttl", units.Duration(cfg.Users.MaxLease))
	case req.WhileAlive:
		l.Process = processOf(pid)
	}
	return l, nil
}

// leasesOn returns the leases that hold a version. The caller holds mu.
func (c *Catalog) leasesOn(name source.Name) (leases []*lease) {
	for _, l := range c.leases {
		if l.holds(name) {
			leases = append(leases, l)
		}
	}
	slices.SortFunc(leases, func(a, b *lease) int { return cmp.Or(cmp.Compare(a.ID, b.ID), cmp.Compare(a.UID, b.UID)) })
	return leases
}

// takeLease adds versions to a lease, or makes it, and starts its time anew. It is
// in force even if it could not be stored, which is then the warning.
func (c *Catalog) takeLease(want *lease, versions []*capture) (warning, err error) {
	c.mu.Lock()
	l, count := c.leases[want.leaseKey], 0
	for key := range c.leases {
		if key.UID == want.UID {
			count++
		}
	}
	if l == nil && count >= maxLeasesPerUser {
		c.mu.Unlock()
		return nil, fault.NoSpace.Errorf("user %d has %d leases, the limit; release some", want.UID, count)
	} else if l == nil {
		l = new(*want)
		c.leases[l.leaseKey] = l
	}
	l.Job, l.Process, l.TTL = cmp.Or(want.Job, l.Job), want.Process, want.TTL
	l.Taken, l.Expires = time.Now(), time.Now().Add(want.TTL)
	for _, v := range versions {
		if delete(v.unleased, l.UID); !l.holds(v.Name) {
			l.Holds = append(l.Holds, held{text.Raw(v.Dataset), text.Raw(v.Name.Version), new(v.tally.traffic())})
		}
	}
	c.mu.Unlock()
	if err := c.saveLease(want.leaseKey); err != nil {
		return fmt.Errorf("the lease holds, but would not survive a restart yet: %w", err), nil
	}
	return nil, nil
}

// saveLease stores a lease's present state, which may be that it is gone.
func (c *Catalog) saveLease(key leaseKey) error {
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mu.Lock()
	l := c.leases[key]
	data, err := json.Marshal(l)
	c.mu.Unlock()
	if l == nil {
		return c.store.DeleteNote(key.note())
	} else if err == nil {
		err = c.store.SaveNote(key.note(), data)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	l.unsaved = err != nil
	return err
}

// withinLeaseLimit returns an error, and takes v off the lease, if its user now holds more than one user may.
func (c *Catalog) withinLeaseLimit(key leaseKey, v *capture) error {
	limit := c.cfg().Users.MaxLeased
	if key.UID == source.Self().UID || limit.Bytes == 0 && limit.Share == 0 {
		return nil
	}
	versions := map[*capture]bool{}
	c.mu.Lock()
	for _, l := range c.leases {
		for _, h := range l.Holds {
			if o := c.current[h.name()]; o != nil && l.UID == key.UID {
				versions[o] = true
			}
		}
	}
	c.mu.Unlock()
	var bytes int64
	for o := range versions {
		bytes += o.Gen.Totals().Bytes
	}
	most := limit.Of(c.store.Usage().Capacity)
	if bytes <= most {
		return nil
	}
	refusal := fault.NoSpace.Errorf("with %s, user %d would lease %s or more, and the limit is %s; release a lease, or read it without one",
		v, key.UID, units.Size(bytes), units.Size(most))
	c.log.Warn("a version was taken off a lease", "lease", string(key.ID), "error", refusal)
	c.mu.Lock()
	v.unleased[key.UID] = text.Raw("it is not leased: " + refusal.Error())
	if l := c.leases[key]; l != nil {
		if l.Holds = slices.DeleteFunc(l.Holds, func(h held) bool { return h.name() == v.Name }); len(l.Holds) == 0 {
			delete(c.leases, key)
		}
	}
	c.mu.Unlock()
	return errors.Join(refusal, c.saveLease(key))
}

// Release ends a lease, or a job's leases. An operator can end anyone's.
func (c *Catalog) Release(ctx context.Context, caller Caller, req api.ReleaseRequest) (api.Released, error) {
	result := api.Released{Versions: []api.Usage{}}
	who, err := c.actor(ctx, caller, req.Actor)
	if err != nil {
		return result, err
	} else if (req.Lease == "") == (req.Job == "") {
		return result, fault.Usage.Errorf("name either a lease or a job")
	}
	var ended []leaseKey
	var own []string
	foreign := false
	c.mu.Lock()
	for key, l := range c.leases {
		mine := key.UID == who.UID || who.UID == source.Self().UID
		if mine {
			own = append(own, string(key.ID))
		}
		if named := key.ID == req.Lease || req.Job != "" && l.endsWith(req.Job); named && mine {
			ended = append(ended, key)
			result.Versions = c.endLocked(l, result.Versions)
		} else if named {
			foreign = true
		}
	}
	c.mu.Unlock()
	for _, key := range ended {
		err = errors.Join(err, c.saveLease(key))
	}
	switch {
	case len(ended) > 0 || req.Job != "":
	case foreign:
		err = fault.Permission.Errorf("the lease %s is another user's", text.Printable(req.Lease))
	case len(own) > 0:
		err = fault.NotFound.Errorf("no lease %s; did you mean %s?", text.Printable(req.Lease), text.Printable(text.Nearest(string(req.Lease), own)))
	default:
		err = fault.NotFound.Errorf("no lease %s; it may have expired", text.Printable(req.Lease))
	}
	return result, err
}

// endLocked removes a lease, and adds its versions' traffic meanwhile to usage.
func (c *Catalog) endLocked(l *lease, usage []api.Usage) []api.Usage {
	delete(c.leases, l.leaseKey)
	for _, h := range l.Holds {
		u := api.Usage{Dataset: h.Dataset, Version: h.Version, SinceRestart: h.before == nil}
		if v := c.current[h.name()]; v != nil {
			u.Traffic = trafficSince(v.tally.traffic(), *cmp.Or(h.before, &api.Traffic{}))
		}
		if !slices.ContainsFunc(usage, func(have api.Usage) bool { return have.Dataset == u.Dataset && have.Version == u.Version }) {
			usage = append(usage, u)
		}
	}
	return usage
}

func (c *Catalog) leaseLoop() {
	for c.sleep(250 * time.Millisecond) {
		c.mu.Lock()
		var leases []lease
		for l := range maps.Values(c.leases) {
			leases = append(leases, *l)
		}
		c.mu.Unlock()
		for i := range leases {
			c.reviewLease(&leases[i])
		}
	}
}

// reviewLease ends a lease whose process has gone, or whose time is up and whose job does not run.
// Only a real step of a job keeps one beyond the limit on leases.
func (c *Catalog) reviewLease(seen *lease) {
	now, longest := time.Now(), c.cfg().Users.MaxLease
	overdue := seen.UID != source.Self().UID && longest > 0 && now.Sub(seen.Taken) > longest
	tied, lapsed := seen.Process.PID != 0, now.After(seen.Expires)
	keep := !tied && !lapsed
	attachedAlive := seen.Attached.PID != 0 && processOf(seen.Attached.PID) == seen.Attached
	if tied && (attachedAlive || processOf(seen.Process.PID) == seen.Process) {
		keep, tied = !overdue, false
	}
	if !keep && !tied && seen.Job != "" {
		step, claimed := jobRuns(seen.Job)
		keep = step || claimed && !overdue
	}
	if keep && !lapsed && !seen.unsaved {
		return
	}
	c.mu.Lock()
	l := c.leases[seen.leaseKey]
	if l != nil && l.Taken.Equal(seen.Taken) && l.Attached == seen.Attached && !keep {
		c.endLocked(l, nil)
		c.log.Info("a lease has expired", "lease", string(l.ID), "uid", l.UID)
	} else if l != nil && lapsed {
		l.Expires = now.Add(min(max(l.TTL, time.Second), 10*time.Minute))
	}
	c.mu.Unlock()
	if err := c.saveLease(seen.leaseKey); err != nil && !seen.unsaved {
		c.log.Warn("cannot store a lease", "lease", string(seen.ID), "error", err)
	}
}

// Attach ties one of the caller's leases to the calling process as well.
func (c *Catalog) Attach(ctx context.Context, caller Caller, req api.AttachRequest) (api.Empty, error) {
	who, err := c.actor(ctx, caller, api.Actor{})
	if err != nil {
		return api.Empty{}, err
	}
	key, attached := leaseKey{who.UID, req.Lease}, processOf(caller.PID)
	c.mu.Lock()
	l := c.leases[key]
	if l != nil {
		l.Attached = attached
	}
	c.mu.Unlock()
	if l == nil {
		return api.Empty{}, fault.NotFound.Errorf("no lease %s; it may have expired", text.Printable(req.Lease))
	}
	if err := c.saveLease(key); err != nil { // it holds, and the loop stores it later
		c.log.Warn("cannot store a lease", "lease", string(key.ID), "error", err)
	}
	return api.Empty{}, nil
}
