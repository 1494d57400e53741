package catalog

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/spread"
	"stagefs/internal/text"
)

// leadPatience is how long a part lasts when nobody asks about it. A round can take 30 s if a node is silent.
const leadPatience = time.Minute

// part is one node's request for its share in a spread, from the first step until that is kept or given back.
type part struct {
	id     string
	call   spreadCall
	q      *request
	detach func() // q.detach, once

	asked atomic.Pointer[time.Time]

	// data and err are set before finished is closed.
	finished chan struct{}
	data     []string
	err      error

	// calledOff takes the reason to give the part back, and kept the news that the spread has succeeded.
	calledOff chan text.Raw
	kept      chan struct{}
	// ending is set once the part's answers no longer count. gone is closed when another may take its place.
	ending atomic.Bool
	gone   chan struct{}
}

// parts is this node's parts, by their calls' IDs. mu comes before Catalog.mu.
type parts struct {
	mu   sync.Mutex
	byID map[string]*part
}

func (ps *parts) get(id string) *part {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.byID[id]
}

func (ps *parts) remove(p *part) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	delete(ps.byID, p.id)
	close(p.gone)
}

// joinPart returns the part for a call. Any step starts it if it is missing, as after a restart.
func (c *Catalog) joinPart(ctx context.Context, call spreadCall, share spread.Share) (*part, error) {
	id := call.id()
	if p := c.parts.get(id); p != nil {
		return p, nil
	}
	q, err := c.newRequest(ctx, Caller{Identity: call.Who}, call.stageRequest(), share)
	if err != nil {
		return nil, err
	}
	q.agreement = newAgreement()
	q.spreadID = id
	if err := q.holdList(Caller{Identity: call.Who}); err != nil {
		return nil, err
	}
	c.parts.mu.Lock()
	defer c.parts.mu.Unlock()
	if p := c.parts.byID[id]; p != nil {
		q.releaseList()
		return p, nil
	}
	if err := c.start(q); err != nil {
		return nil, err
	}
	p := &part{
		id: id, call: call, q: q, detach: sync.OnceFunc(q.detach), finished: make(chan struct{}),
		calledOff: make(chan text.Raw, 1), kept: make(chan struct{}, 1), gone: make(chan struct{}),
	}
	p.asked.Store(new(time.Now()))
	if !c.spawn(p.attend) {
		return nil, context.Canceled
	}
	if c.parts.byID == nil {
		c.parts.byID = map[string]*part{}
	}
	c.parts.byID[id] = p
	return p, nil
}

// attend owns the part. If those who lead have died, a request that may evict already goes on by itself.
func (p *part) attend(ctx context.Context) {
	defer p.q.c.parts.remove(p)
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	done := p.q.done
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.kept:
			return
		case reason := <-p.calledOff:
			p.giveBack(reason)
			return
		case <-done:
			done = nil
			p.data, p.err = p.outcome()
			close(p.finished)
		case <-tick.C:
			if time.Since(*p.asked.Load()) < leadPatience {
				p.extendLease()
				continue
			}
			failed := closed(p.finished) && p.err != nil
			if failed || p.q.agreement.awaited() {
				p.giveBack("the node that asked for it has not been heard from")
			}
			p.detach()
			return
		}
	}
}

func (p *part) giveBack(reason text.Raw) {
	p.ending.Store(true)
	p.q.cancel()
	<-p.q.done
	p.detach() // so that a client who leaves later cannot take the lease again
	p.q.c.withdrawOrders(p.q.wish.request, true)
	p.q.c.giveBackLease(p.call, reason)
}

// outcome is for a request that is done. It has a word for the data of each version.
func (p *part) outcome() (data []string, err error) {
	list, err := p.q.result()
	if err != nil {
		return nil, err
	}
	for _, v := range list.Versions {
		g := p.q.c.current(source.Name{Dataset: string(v.Dataset), Version: string(v.Version)})
		if g == nil || !g.hold() {
			return nil, fault.NoSpace.Errorf("its share was evicted as soon as it was staged; add --lease")
		}
		word, err := g.describeData()
		g.release()
		if err != nil {
			return nil, err
		}
		data = append(data, word)
	}
	return data, nil
}
