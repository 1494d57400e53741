// Package api is the control protocol, HTTP and JSON over a Unix socket: its
// types and its client.
//
// Every route is a POST whose body is the request. The answer is a stream of
// Event lines: any number with progress, then one with a result or an error.
package api

import "stagefs/internal/text"

// The routes, each with its request and result.
const (
	RouteInfo    = "/v1/info"    // Empty, Info
	RouteStage   = "/v1/stage"   // StageRequest, StatusList (in the order of Refs)
	RouteStatus  = "/v1/status"  // RefRequest (Ref optional), StatusList
	RouteList    = "/v1/ls"      // ListRequest, StatusList
	RouteResolve = "/v1/resolve" // RefRequest, Resolved
	RouteEvict   = "/v1/evict"   // EvictRequest, Evicted
	RoutePin     = "/v1/pin"     // RefRequest, Status
	RouteUnpin   = "/v1/unpin"   // RefRequest, Status
	RouteRelease = "/v1/release" // ReleaseRequest, Released
	RouteAttach  = "/v1/attach"  // AttachRequest, Empty
	RouteVerify  = "/v1/verify"  // VerifyRequest, Verified
	RouteDiff    = "/v1/diff"    // DiffRequest, Diff
	RouteRecheck = "/v1/recheck" // RefRequest (Ref optional), Rechecked
	RouteLimit   = "/v1/limit"   // LimitRequest, Info
	RoutePublish = "/v1/publish" // PublishRequest, Published
	RouteSample  = "/v1/sample"  // SampleRequest, Sample
)

// DefaultSocket is where a daemon that runs as root listens.
const DefaultSocket = "/run/stagefs/stagefs.sock"

// Event is one line of an answer. Exactly one field is set.
type Event[R any] struct {
	Progress []Status `json:"progress,omitempty"`
	Result   *R       `json:"result,omitempty"`
	Error    *Error   `json:"error,omitempty"`
}

// Error is a failure on the wire.
type Error struct {
	Code    int      `json:"code"` // the exit code
	Class   string   `json:"class"`
	Message text.Raw `json:"message"`
	Busy    bool     `json:"busy,omitempty"` // the request was not begun, and may be sent again
}

// Empty is a request without fields.
type Empty struct{}

// Actor lets root act for someone else. The zero value is the caller.
type Actor struct {
	User string  `json:"user,omitempty"` // a name or a number
	GID  *uint32 `json:"gid,omitempty"`  // the primary group, where it is not the user's own
}

// RefRequest names a version. A reference that is a path must be absolute.
type RefRequest struct {
	Actor
	Ref text.Raw `json:"ref,omitempty"`
}

// StageRequest makes versions local.
type StageRequest struct {
	Actor
	Refs    []text.Raw `json:"refs"`
	NoWait  bool       `json:"no_wait,omitempty"`
	Refresh bool       `json:"refresh,omitempty"`
	Partial bool       `json:"partial,omitempty"`
	Warm    bool       `json:"warm,omitempty"`
	Expect  string     `json:"expect,omitempty"` // a digest; needs a single reference
	Include []text.Raw `json:"include,omitempty"`
	Exclude []text.Raw `json:"exclude,omitempty"`
	List    string     `json:"list,omitempty"` // a StoredList's ID; needs a single reference
	// Spread lists the nodes that are each to hold a share, in Slurm's syntax.
	Spread string `json:"spread,omitempty"`

	Lease      text.Raw `json:"lease,omitempty"`
	TTLSeconds float64  `json:"ttl_seconds,omitempty"`
	// Job is a Slurm job ID. The lease does not expire while that job runs here,
	// and is called "slurm-" + Job unless Lease names it.
	Job string `json:"job,omitempty"`
	// Components are IDs of the components of a heterogeneous job, whose leader is Job. Their steps count as its own.
	Components []string `json:"components,omitempty"`
	// Restarts is how often Slurm has requeued Job.
	Restarts int `json:"restarts,omitempty"`
	// WhileAlive ties the lease to the calling process.
	WhileAlive bool `json:"while_alive,omitempty"`
	// InPlace says that the copy is to cover its source, so that the answer's Relinked must be up to date.
	InPlace bool `json:"in_place,omitempty"`
	// Writable, with InPlace, says that a copy which cannot cover its source is of no use.
	Writable bool `json:"writable,omitempty"`
	// Prompt asks for the paths within about a second, as NoWait does, but then waits for the data.
	Prompt bool `json:"prompt,omitempty"`
}

// ListRequest asks what the sources offer, beside what is local.
type ListRequest struct {
	Actor
	Dataset text.Raw `json:"dataset,omitempty"`
	Tags    []string `json:"tags,omitempty"` // KEY or KEY=VALUE; all must match
}

// Resolved is a reference that means the same data on every node.
type Resolved struct {
	Ref         text.Raw   `json:"ref"`
	Dataset     text.Raw   `json:"dataset"`
	Version     text.Raw   `json:"version"`
	Fingerprint string     `json:"fingerprint,omitempty"`
	Warnings    []text.Raw `json:"warnings,omitempty"`
}

// VerifyRequest checks a version's local data.
type VerifyRequest struct {
	RefRequest
	Source bool `json:"source,omitempty"`
	Repair bool `json:"repair,omitempty"`
}

// Verified is the outcome of a check. Files that are still bad make it a failure of class Differs.
type Verified struct {
	Dataset  text.Raw  `json:"dataset"`
	Version  text.Raw  `json:"version"`
	Files    int64     `json:"files"`
	Bytes    int64     `json:"bytes"`
	Bad      int64     `json:"bad"`
	Repaired int64     `json:"repaired"`
	Problems []Problem `json:"problems"` // the first thousand
}

// Problem is one finding of a check.
type Problem struct {
	Path     text.Raw `json:"path"`
	Problem  text.Raw `json:"problem"`
	Repaired bool     `json:"repaired"`
}

// DiffRequest compares two versions.
type DiffRequest struct {
	Actor
	A text.Raw `json:"a"`
	B text.Raw `json:"b"`
}

// Diff lists paths, relative to the versions.
type Diff struct {
	Added   []text.Raw `json:"added"`
	Removed []text.Raw `json:"removed"`
	Changed []text.Raw `json:"changed"`
}

// Rechecked is the outcome of applying the source's present permissions.
type Rechecked struct {
	Versions int `json:"versions"`
	// PerUser lists the versions whose permissions no longer match the source's.
	// The source judges each access to them until they are refreshed.
	PerUser []text.Raw `json:"per_user"`
}

// PublishRequest writes a version's manifest, and perhaps its data, for other nodes.
type PublishRequest struct {
	RefRequest
	To   text.Raw `json:"to,omitempty"` // absolute; by default the source's published directory
	Data bool     `json:"data,omitempty"`
}

// Published describes a publication.
type Published struct {
	Dataset  text.Raw   `json:"dataset"`
	Version  text.Raw   `json:"version"`
	Path     text.Raw   `json:"path"`
	Digest   string     `json:"digest"`
	Files    int64      `json:"files"`
	Bytes    int64      `json:"bytes"`
	Packs    int        `json:"packs"`
	Mode     string     `json:"mode"` // of its files, in octal
	Warnings []text.Raw `json:"warnings,omitempty"`
}

// SampleRequest asks for a short, bounded measurement of the cache disk.
type SampleRequest struct {
	Concurrency int   `json:"concurrency"`
	ReadBytes   int64 `json:"read_bytes"` // the size of one read
}

// Sample is a measurement of a device.
type Sample struct {
	BytesPerSecond      float64 `json:"bytes_per_second"`
	OpensPerSecond      float64 `json:"opens_per_second"`
	P99Seconds          float64 `json:"p99_seconds"`
	WriteBytesPerSecond float64 `json:"write_bytes_per_second,omitempty"`
}
