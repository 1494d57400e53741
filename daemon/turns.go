package daemon

import (
	"context"

	"golang.org/x/sync/semaphore"
)

// cost says how a route's requests are bounded.
type cost int

const (
	// light requests are answered from memory or with one small write, and wait for no others.
	light cost = iota
	// waiting ones only wait for work that the catalog bounds, and may be many.
	waiting
	// heavy ones may ask the NAS or read the disk.
	heavy
	// reporting ones describe jobs, and soon end whatever the NAS does.
	reporting
	// listing ones hold a description of every version that the sources offer.
	listing
	// verifying ones have 32 pieces in memory, and read a whole version.
	verifying
	// publishing ones may write a whole version.
	publishing
	// comparing ones hold every path that differs.
	comparing
)

// atOnce says how many of one user's requests of each cost are carried out at a time.
var atOnce = map[cost]int64{heavy: 128, reporting: 16, listing: 8, verifying: 4, publishing: 4, comparing: 2}

// turns are one user's. A request waits only for that user's earlier ones of the same cost.
type turns map[cost]*semaphore.Weighted

func newTurns() turns {
	t := turns{}
	for kind, count := range atOnce {
		t[kind] = semaphore.NewWeighted(count)
	}
	return t
}

func (t turns) takeTurn(ctx context.Context, kind cost) (end func(), err error) {
	turn, bounded := t[kind]
	if !bounded {
		return func() {}, nil
	}
	if err := turn.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	return func() { turn.Release(1) }, nil
}
