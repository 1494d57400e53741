package model

import (
	"fmt"
	"strings"
	"sync"
)

// An invariant is a statement that must hold in every history.
type invariant string

const (
	rightBytes       invariant = "a read gives one whole state of the file, or an error"
	pathWorks        invariant = "a path works while its source is unchanged"
	listingComplete  invariant = "a listing is complete or an error"
	exitCodeFits     invariant = "a command fails only for a reason that applies"
	stagedIsLocal    invariant = "stage exits 0 only if the data is on the disk"
	stagedIsPresent  invariant = "a refresh, or a stage of unversioned data, gives the present state"
	readyIsFixed     invariant = "a ready version stays as it is until it is refreshed or evicted"
	leasedBytes      invariant = "a leased file keeps its bytes"
	leasedNames      invariant = "a leased directory gains no name and loses no staged name"
	leaseLasts       invariant = "a lease lasts until it is released"
	leaseEnds        invariant = "what nobody holds any more can be evicted"
	leasePerUser     invariant = "release ends the acting user's lease and no other"
	leaseOutlivesRun invariant = "run's lease lasts as long as its command"
	leaseRefuses     invariant = "others can neither refresh nor evict what is leased"
	firstLeaseIsNew  invariant = "a first lease on an unfinished version gets the present state"
	manyJobs         invariant = "any number of jobs can lease a version that is staging"
	pinHolds         invariant = "a pinned version is not evicted"
	linksFollowed    invariant = "a repointed link is followed unless a lease holds the path"
	mismatchRefused  invariant = "a wrong fingerprint or digest exits 9"
	mismatchHarmless invariant = "a wrong fingerprint or digest changes nothing"
	diffSeesSource   invariant = "diff against a source path sees the source as it is now"
	failureIsFree    invariant = "a request that fails has evicted nothing"
	oversizeYields   invariant = "a version that was refused for its size holds no room"
	holdersNamed     invariant = "an error about room names who holds it"
	lookingIsFree    invariant = "looking evicts nothing"
	withinCapacity   invariant = "the cache stays within its capacity"
	daemonResponds   invariant = "the daemon restarts, answers and comes to rest"
)

var invariants = []invariant{
	rightBytes, pathWorks, listingComplete, exitCodeFits, stagedIsLocal, stagedIsPresent, readyIsFixed,
	leasedBytes, leasedNames, leaseLasts, leaseEnds, leasePerUser, leaseOutlivesRun, leaseRefuses, firstLeaseIsNew,
	manyJobs, pinHolds, linksFollowed, mismatchRefused, mismatchHarmless, diffSeesSource,
	failureIsFree, oversizeYields, holdersNamed, lookingIsFree, withinCapacity, daemonResponds,
}

// tally is the outcome of all histories.
type tally struct {
	mu        sync.Mutex
	exercised map[invariant]int
	broken    map[invariant][]uint64 // the seeds
}

func (t *tally) exercise(inv invariant) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.exercised[inv]++
}

// recordBroken reports whether this is the first history to break the invariant.
func (t *tally) recordBroken(inv invariant, seed uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.broken[inv] = append(t.broken[inv], seed)
	return len(t.broken[inv]) == 1
}

func (t *tally) String() string {
	var table strings.Builder
	fmt.Fprintf(&table, "%9s %9s\n", "exercised", "broken in")
	for _, inv := range invariants {
		fmt.Fprintf(&table, "%9d %9d  %s\n", t.exercised[inv], len(t.broken[inv]), inv)
	}
	return table.String()
}
