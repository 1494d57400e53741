// Package lease keeps the leases on generations, their files, and the rules for when each is alive:
// by time, by process or by Slurm job.
//
// What a lease forbids is the business of package lifecycle.
package lease

import (
	"regexp"
	"slices"
	"strings"
	"time"

	"stagefs/internal/lifecycle"
	"stagefs/internal/pathlist"
	"stagefs/internal/spread"
	"stagefs/internal/text"
)

// Format is the version of the lease files that this release writes, and the newest that it reads.
const Format = 1

const (
	// MaxName is the length of the longest name.
	MaxName = 256
	// MaxPerUser is the most leases that one user may have.
	MaxPerUser = 1024
	// MaxSplits is the most splits of one version that a lease may have.
	MaxSplits = 1024
	// MaxComponents is Slurm's limit on the components of a heterogeneous job.
	MaxComponents = 128
	// maxAttached bounds the further processes of one lease.
	maxAttached = 64
)

// RunPrefix starts the name of each lease that `stagefs run` takes.
const RunPrefix = "run-"

// Key names a lease.
type Key = lifecycle.LeaseKey

// Lease is a job's hold on generations, as it is stored.
type Lease struct {
	Format int      `json:"format"`
	UID    uint32   `json:"uid"`
	ID     text.Raw `json:"id"`
	Job    string   `json:"job,omitempty"`
	// Components are those of a heterogeneous job that are known. Job is then its leader.
	Components []string `json:"components,omitempty"`
	// Process, if set, took the lease, which then lasts while it or one of Attached lives.
	Process  Process       `json:"process,omitzero"`
	Attached []Process     `json:"attached,omitempty"`
	TTL      time.Duration `json:"ttl_ns"`
	Taken    time.Time     `json:"taken"`
	Expires  time.Time     `json:"expires"`
	Holds    []Hold        `json:"holds"`
	// OtherNodes have the lease too, and are in none of its shares: they have led a spread
	// from outside its list, or a refresh has taken their share off the lease here.
	OtherNodes []string `json:"former_nodes,omitempty"`
}

// Hold is one generation of a lease.
type Hold struct {
	Dataset text.Raw `json:"dataset"`
	Version text.Raw `json:"version"`
	// Generation is 0 in the oldest files, which hold what the name meant when they were read.
	Generation uint32 `json:"generation,omitempty"`
	// Scopes is empty in those files too, and then the hold is on all of the version.
	Scopes []Scope `json:"scopes,omitempty"`
	// Sheds is the generation's count of them when the hold began to keep its content.
	Sheds int64 `json:"sheds,omitempty"`
	// UnmeasuredBy names the request that made the hold, until the version's size is known to be within its user's limit.
	UnmeasuredBy string `json:"unmeasured_by,omitempty"`

	// takenOnce says that this process made the hold, and that no request has taken it again.
	takenOnce bool
}

// Scope is the files that one request asked to have staged: all, if it has no patterns, paths or list.
type Scope struct {
	Include []text.Raw `json:"include,omitempty"`
	Exclude []text.Raw `json:"exclude,omitempty"`
	// Under are the paths in the version, and List the list of paths, that it keeps to.
	Under   []text.Raw  `json:"under,omitempty"`
	List    pathlist.ID `json:"list,omitempty"`
	Partial bool        `json:"partial,omitempty"`
	// Share, if set, stands in place of the patterns. See OfShare.
	Share spread.Share `json:"share,omitzero"`
	// Spreads has the IDs of the spreads in progress that took the scope. It goes if all of them fail.
	Spreads []string `json:"spreads,omitempty"`
	// Refused says that they did not fit, so that the lease holds no room for them.
	Refused bool `json:"refused,omitempty"`
	// FittedBelow is set once a list has fitted. Paths that it missed then can appear at the source,
	// and be refused. The lease goes on holding room for the files whose serials are below this.
	FittedBelow uint64 `json:"fitted_below,omitempty"`
}

// OfShare returns the scope of a node's share. Its pattern is for a release that knows no shares, and
// would take it for the whole version: that sees a split without files, and so neither fetches nor claims any.
func OfShare(share spread.Share) Scope { return Scope{Share: share, Exclude: []text.Raw{"**"}} }

// SpreadOver returns the nodes that were asked to take the lease together with this one.
func (l *Lease) SpreadOver() (nodes []string) {
	nodes = slices.Clone(l.OtherNodes)
	for _, hold := range l.Holds {
		for _, scope := range hold.Scopes {
			nodes = append(nodes, scope.Share.Nodes...)
		}
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

// AddOtherNodes has a release reach these nodes too.
func (l *Lease) AddOtherNodes(nodes ...string) {
	l.OtherNodes = slices.Compact(slices.Sorted(slices.Values(slices.Concat(l.OtherNodes, nodes))))
}

// HoldsRoom reports whether the lease holds room for any of the scope's files.
func (s Scope) HoldsRoom() bool { return !s.Refused || s.FittedBelow > 0 }

// All reports whether the scope is the whole version.
func (s Scope) All() bool { return len(s.Under) == 0 && s.onlyPaths() }

func (s Scope) onlyPaths() bool { return len(s.Include)+len(s.Exclude) == 0 && s.List == "" }

// SameFiles reports whether two scopes have the same patterns, paths, list and share.
func (s Scope) SameFiles(other Scope) bool {
	return slices.Equal(s.Include, other.Include) && slices.Equal(s.Exclude, other.Exclude) &&
		slices.Equal(s.Under, other.Under) && s.List == other.List && s.Share.Equal(other.Share)
}

// Covers reports whether s is known to have all the files of other.
func (s Scope) Covers(other Scope) bool {
	if !s.Share.IsZero() || !other.Share.IsZero() {
		return s.All() || s.SameFiles(other)
	}
	if s.onlyPaths() && len(other.Under) > 0 {
		return !slices.ContainsFunc(other.Under, s.leavesOut)
	}
	// Patterns and lists count from the paths.
	if !slices.Equal(s.Under, other.Under) || s.List != "" && s.List != other.List {
		return false
	}
	includesAllOfIt := len(s.Include) == 0 || len(other.Include) > 0 && subset(other.Include, s.Include)
	return includesAllOfIt && subset(s.Exclude, other.Exclude)
}

// leavesOut reports whether a path lies under none of the scope's.
func (s Scope) leavesOut(path text.Raw) bool {
	return len(s.Under) > 0 && !slices.ContainsFunc(s.Under, func(dir text.Raw) bool { return strings.HasPrefix(string(path)+"/", string(dir)+"/") })
}

func subset(some, all []text.Raw) bool {
	return !slices.ContainsFunc(some, func(pattern text.Raw) bool { return !slices.Contains(all, pattern) })
}

// Key returns the lease's name.
func (l *Lease) Key() Key { return Key{UID: l.UID, ID: string(l.ID)} }

// Name returns the path that the hold keeps.
func (h *Hold) Name() lifecycle.Name {
	return lifecycle.Name{Dataset: string(h.Dataset), Version: string(h.Version)}
}

// Hold returns the lease's hold under a name, or nil.
func (l *Lease) Hold(name lifecycle.Name) *Hold {
	for i := range l.Holds {
		if l.Holds[i].Name() == name {
			return &l.Holds[i]
		}
	}
	return nil
}

// moveHold puts a hold on the generation of another. Only scopes that the other makes needless go.
func (l *Lease) moveHold(h *Hold, to Hold) {
	var left []Scope
	for _, s := range h.Scopes {
		if to.leaves(s) {
			s.FittedBelow = 0 // a serial of the old generation
			left = append(left, s)
		} else {
			l.AddOtherNodes(s.Share.Nodes...)
		}
	}
	h.Generation, h.Sheds, h.UnmeasuredBy, h.Scopes = to.Generation, to.Sheds, to.UnmeasuredBy, left
}

// leaves reports whether a scope stays when its hold moves to h's generation.
func (h *Hold) leaves(s Scope) bool {
	return s.HoldsRoom() && !slices.ContainsFunc(h.Scopes, func(own Scope) bool { return own.Covers(s) })
}

func (h *Hold) addScope(s Scope) {
	for i := range h.Scopes {
		if have := &h.Scopes[i]; have.SameFiles(s) {
			have.Partial = have.Partial || s.Partial
			have.Refused = have.Refused && !s.Partial
			have.Spreads = joinSpreads(have.Spreads, s.Spreads)
			return
		}
	}
	h.Scopes = append(h.Scopes, s)
}

// OfJob returns the name of a Slurm job's own lease.
func OfJob(job string) text.Raw { return text.Raw("slurm-" + job) }

var jobPattern = regexp.MustCompile(`^[0-9A-Za-z_.+-]{1,64}$`)

// ValidJob reports whether a word can be a job's ID.
func ValidJob(job string) bool { return jobPattern.MatchString(job) }

// EndsWith reports whether a lease is a job's own or its command's. One that a user has named outlives the job.
func (l *Lease) EndsWith(job string) bool {
	return l.Job == job && (l.ID == OfJob(job) || l.Tied())
}

// Tied reports whether the lease lasts as long as a process does.
func (l *Lease) Tied() bool { return l.Process != Process{} }

// Signs tells whether processes and jobs still run.
type Signs struct {
	Alive func(Process) bool
	// Running reports whether Slurm has a step of the job here, and whether a process at least says that it belongs to it.
	Running func(job string) (step, claimed bool)
}

// Lasts reports whether a lease is still in force. longest is the limit on its user's leases, or 0.
// Only its own process, or a real step of its job, keeps one beyond that limit, since anyone can claim to be in a job.
func (l *Lease) Lasts(now time.Time, longest time.Duration, signs Signs) bool {
	overdue := longest > 0 && now.Sub(l.Taken) > longest
	switch {
	case l.Tied():
		return signs.Alive(l.Process) || slices.ContainsFunc(l.Attached, signs.Alive)
	case !now.After(l.Expires):
		return true
	case l.Job == "":
		return false
	}
	return slices.ContainsFunc(l.JobIDs(), func(id string) bool {
		step, claimed := signs.Running(id)
		return step || claimed && !overdue
	})
}

// JobIDs returns the IDs under which the steps of the lease's job may run.
func (l *Lease) JobIDs() []string { return append([]string{l.Job}, l.Components...) }

// joinJob adds what a request says of its job. It makes a new slice, since copies of a lease are read without a lock.
func (l *Lease) joinJob(terms *Lease) {
	if terms.Job != "" && terms.Job != l.Job {
		l.Job, l.Components = terms.Job, nil
	}
	known := slices.Compact(slices.Sorted(slices.Values(slices.Concat(l.Components, terms.Components))))
	l.Components = known[:min(len(known), MaxComponents)]
}
