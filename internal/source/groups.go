package source

import (
	"context"
	"fmt"
	"math"
	"os/exec"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/procfs"
)

// With returns the identity with these groups as well.
func (id Identity) With(groups []int) Identity {
	all := slices.Concat(id.Groups, groups)
	slices.Sort(all)
	id.Groups = slices.Compact(all)
	return id
}

// InAll reports whether the identity belongs to each of the groups.
func (id Identity) InAll(groups []int) bool {
	return !slices.ContainsFunc(groups, func(gid int) bool { return !id.In(uint32(gid)) })
}

// AccountGroups returns the groups that a login would give a user now, or none if the name service has no such user.
func AccountGroups(ctx context.Context, uid uint32) ([]int, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	// Its exit status adds nothing: for an unknown user it prints no group.
	out, _ := exec.CommandContext(ctx, "/usr/bin/id", "-G", "--", strconv.FormatUint(uint64(uid), 10)).Output()
	if ctx.Err() != nil {
		return nil, fmt.Errorf("looking up the groups of user %d: %w; check the name service", uid, ctx.Err())
	}
	return numbers(string(out)), nil
}

// Running reports whether a process of the identity's user has all of its supplementary groups.
func (id Identity) Running() bool {
	// A process's primary group is not read. The identity's must not stand in, or it would count with any process.
	const noGroup = math.MaxUint32
	processes, _ := procfs.AllProcs() // without /proc, none is known to run
	return slices.ContainsFunc(processes, func(p procfs.Proc) bool {
		process, isUsers := ProcessIdentity(uint32(p.PID), id.UID, noGroup)
		return isUsers && process.InAll(id.Groups)
	})
}
