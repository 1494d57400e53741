package api

import (
	"strconv"
	"time"

	"stagefs/internal/text"
)

// State says how much of a version is local.
type State string

// The states of a version.
const (
	Absent  State = "absent"
	Partial State = "partial"
	Staging State = "staging"
	Ready   State = "ready"
	Spread  State = "spread" // this node's share is local, and other nodes have the rest
	Failed  State = "failed"
)

// WhyStagedBy is the format of the entry in Status.Why that names Status.StagedBy by number.
const WhyStagedBy = "staged by user %d"

// Status describes one version on this node.
type Status struct {
	Dataset     text.Raw          `json:"dataset"`
	Version     text.Raw          `json:"version"`
	State       State             `json:"state"`
	Path        text.Raw          `json:"path"`               // in the mount
	Source      text.Raw          `json:"source"`             // on the NAS
	ByPath      bool              `json:"by_path,omitempty"`  // Dataset is derived from Source, as under a root
	Relinked    bool              `json:"relinked,omitempty"` // in the answer to a stage: Source leads elsewhere by now, and a lease keeps this copy
	Files       int64             `json:"files"`              // regular files found so far
	Bytes       int64             `json:"bytes"`
	LocalFiles  int64             `json:"local_files"`
	LocalBytes  int64             `json:"local_bytes"`
	CacheBytes  int64             `json:"cache_bytes,omitempty"` // on the cache disk, with a part of each file that other versions share
	Owner       *User             `json:"owner,omitempty"`       // for whom its data was fetched
	StagedBy    *User             `json:"staged_by,omitempty"`   // who last staged it, if a command did
	PeerBytes   int64             `json:"peer_bytes,omitempty"`  // taken from the pool since the serving process began
	Listed      bool              `json:"listed"`                // Files and Bytes are final
	Digest      string            `json:"digest,omitempty"`
	Fingerprint string            `json:"fingerprint,omitempty"`
	Latest      bool              `json:"latest,omitempty"`
	Served      string            `json:"served,omitempty"`       // "main", "sealed" or "image"
	WhyNoImage  text.Raw          `json:"why_no_image,omitempty"` // of a ready version that no image serves, while images are on
	Origin      string            `json:"origin,omitempty"`       // "tree", "archive" or "publication"
	Publication *PublicationUse   `json:"publication,omitempty"`  // if that is the origin
	Split       *Split            `json:"split,omitempty"`        // the one that the request or the reference names
	Splits      []Split           `json:"splits,omitempty"`       // those that the user has staged, until it is ready
	Why         []text.Raw        `json:"why,omitempty"`          // why the version is here
	Pinned      bool              `json:"pinned"`
	Leases      []Lease           `json:"leases,omitempty"`
	Unleased    text.Raw          `json:"unleased,omitempty"` // why the user's last lease on it was refused
	LastUsed    time.Time         `json:"last_used,omitzero"`
	Tags        map[string]string `json:"tags,omitempty"`
	Traffic     Traffic           `json:"traffic"`
	LimitedBy   *Limit            `json:"limited_by,omitempty"` // what slows its staging at present
	Warnings    []text.Raw        `json:"warnings,omitempty"`
	Error       *Error            `json:"error,omitempty"` // why the last attempt to stage it failed
}

// Limit is a limit that makes requests of a source wait.
type Limit struct {
	Name      string   `json:"name"`                 // "bwlimit", "request_limit", or "readers" for the CPU time that prefetch leaves them
	PerSecond int64    `json:"per_second,omitempty"` // the setting
	Source    text.Raw `json:"source,omitempty"`     // its name, unless the limit is the whole node's
}

// PublicationCheck says how a publication was compared with its source.
type PublicationCheck string

// The checks, named as the setting published_check names them.
const (
	SampleCheck PublicationCheck = "sample"
	FullCheck   PublicationCheck = "full"
)

// PublicationUse describes the publication that a version came from.
type PublicationUse struct {
	Date  time.Time        `json:"date,omitzero"` // when it was written
	Check PublicationCheck `json:"check"`
	// DifferingFiles are those that a full check found new or changed, and left to the source.
	DifferingFiles int64 `json:"differing_files,omitempty"`
}

// StatusList is several versions.
type StatusList struct {
	Versions []Status   `json:"versions"`
	Warnings []text.Raw `json:"warnings,omitempty"`
	// Users is in the status of the whole node.
	Users []UserTotal `json:"users,omitempty"`
}

// User is a user of the node. The name is missing if the name service has none, or has not answered yet.
type User struct {
	UID  uint32   `json:"uid"`
	Name text.Raw `json:"user,omitempty"`
}

// String gives the name, or else the number, in a form that is safe to print.
func (u User) String() string {
	if u.Name == "" {
		return strconv.FormatUint(uint64(u.UID), 10)
	}
	return text.Printable(u.Name)
}

// UserTotal is one user's part in the versions that the caller may see.
type UserTotal struct {
	User
	// Versions and CacheBytes count what the user owns. No byte counts for two users.
	Versions   int   `json:"versions"`
	CacheBytes int64 `json:"cache_bytes"`
	// LeasedBytes is what the user's leases keep there, whoever owns it. It is missing if the caller may not see them.
	LeasedBytes *int64 `json:"leased_bytes,omitempty"`
}

// Lease is a hold on a version.
type Lease struct {
	ID      text.Raw  `json:"id"`
	UID     uint32    `json:"uid"`
	User    text.Raw  `json:"user,omitempty"`
	Job     string    `json:"job,omitempty"`
	Expires time.Time `json:"expires"`
}
