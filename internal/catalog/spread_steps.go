package catalog

import (
	"context"
	"time"

	"stagefs/internal/delay"
	"stagefs/internal/fault"
	"stagefs/internal/spread"
)

// This file has a node's answers to the steps of a spread. None waits for another node.

const (
	// roundLimit is how long a node waits for its part before it answers that it is at work.
	roundLimit = time.Second
	partPause  = 10 * time.Millisecond
)

var errLeaseEnded = fault.Other.Errorf("the lease ended before all nodes had their shares; stage it again")

func (c *Catalog) answerStep(ctx context.Context, call spreadCall, share spread.Share) (spreadAnswer, error) {
	switch call.Step {
	case checkStep:
		sources, err := c.checkShare(ctx, call, share)
		return spreadAnswer{Data: sources}, err
	case beginStep, prepareStep, takeStep:
		return c.awaitPart(ctx, call, share)
	case keepStep:
		return spreadAnswer{}, c.keepPart(ctx, call)
	}
	return spreadAnswer{}, fault.Usage.Errorf("it does not know the request; do the nodes run the same release?")
}

func (c *Catalog) awaitPart(ctx context.Context, call spreadCall, share spread.Share) (spreadAnswer, error) {
	p, err := c.joinPart(ctx, call, share)
	if err != nil {
		return spreadAnswer{}, err
	}
	p.asked.Store(new(time.Now()))
	if call.Step == takeStep {
		p.q.agreement.reach()
	}
	for began := time.Now(); time.Since(began) < roundLimit && !closed(p.gone); {
		answer, err := p.answer(call.Step)
		if counts := !p.ending.Load(); counts && !answer.AtWork {
			return answer, err
		}
		if !delay.Sleep(ctx, partPause) {
			return spreadAnswer{}, ctx.Err()
		}
	}
	return spreadAnswer{AtWork: true}, nil
}

func (p *part) answer(step spreadStep) (spreadAnswer, error) {
	q, finished := p.q, closed(p.finished)
	vote := q.agreement.currentVote()
	switch {
	case step == beginStep && q.NoWait && closed(q.pathsWork): // staging has started, however it has gone since
		p.detach()
		return spreadAnswer{Data: q.poolKeys()}, nil
	case finished && p.err != nil:
		return spreadAnswer{}, p.err
	case q.leaseEnded():
		return spreadAnswer{}, errLeaseEnded
	case step == beginStep && closed(q.pathsWork):
		return spreadAnswer{Data: q.poolKeys()}, nil
	case finished:
		return spreadAnswer{Data: p.data}, nil
	case step == prepareStep && vote != nil && !closed(q.done):
		return spreadAnswer{Data: vote}, nil
	}
	return spreadAnswer{AtWork: true}, nil
}

// poolKeys returns a word for each version, which is equal on nodes that see the same directory.
func (q *request) poolKeys() (keys []string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, it := range q.items {
		keys = append(keys, it.gen.fetcher.Local().Key())
	}
	return keys
}

func (q *request) leaseEnded() bool {
	q.c.mu.Lock()
	defer q.c.mu.Unlock()
	return q.leasing != nil && q.leasing.ended
}

// keepPart ends a spread that has succeeded. A part that is still at work was started by a later task of the same srun.
func (c *Catalog) keepPart(ctx context.Context, call spreadCall) error {
	if err := c.keepLease(call); err != nil {
		return err
	}
	p := c.parts.get(call.id())
	if p == nil || !closed(p.finished) {
		return nil
	}
	select {
	case p.kept <- struct{}{}:
	default:
	}
	return p.awaitGone(ctx)
}

// giveBackPart ends a spread that has failed. After a restart there are only its lease and its orders.
func (c *Catalog) giveBackPart(ctx context.Context, call spreadCall) error {
	if p := c.parts.get(call.id()); p != nil {
		select {
		case p.calledOff <- call.Reason:
		default:
		}
		return p.awaitGone(ctx)
	}
	c.giveBackLease(call, call.Reason)
	share, err := c.shareOf(call)
	if err != nil {
		return err
	}
	q, err := c.newRequest(ctx, Caller{Identity: call.Who}, call.stageRequest(), share)
	if err != nil {
		return err
	}
	c.withdrawOrders(q.wish.request, true)
	return nil
}

func (p *part) awaitGone(ctx context.Context) error {
	select {
	case <-p.gone:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
