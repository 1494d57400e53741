package catalog

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"stagefs/internal/spread"
	"stagefs/internal/text"
)

// This file takes all the nodes through the steps of a spread. The node where it was typed does that, and goes on if
// its client leaves. Under srun each node does it for the same parts, so any of them may die.

// lead carries out a spread, or has every node that it can reach give back what that took.
func (c *Catalog) lead(ctx context.Context, call spreadCall, share spread.Share, shared *sharedCall) error {
	err := c.leadSteps(ctx, call, share, shared)
	if err == nil || c.stopping.Load() || ctx.Err() != nil { // a client asks the next process again
		return err
	}
	c.log.Warn("cannot spread a version over its nodes", "nodes", call.Nodes, "uid", call.Who.UID, "error", err)
	call.Step = giveBackStep
	call.Reason = text.Raw(err.Error())
	ctx, cancel := context.WithTimeout(ctx, releasePatience)
	defer cancel()
	var calls sync.WaitGroup
	calls.Go(func() { _ = c.giveBackPart(ctx, call) }) // it goes on after the deadline
	calls.Go(func() { c.releaseOn(ctx, share.Nodes, call) })
	calls.Wait()
	return err
}

func (c *Catalog) leadSteps(ctx context.Context, call spreadCall, share spread.Share, shared *sharedCall) error {
	for _, step := range []spreadStep{beginStep, prepareStep, takeStep, keepStep} {
		call.Step = step
		if step == keepStep && !slices.Contains(share.Nodes, share.Node) {
			call.Lead = share.Node
		}
		for done := false; !done; {
			var err error
			done, err = c.askEverywhere(ctx, call, share)
			if err != nil {
				return err
			}
			if own := c.parts.get(call.id()); own != nil && step != keepStep {
				shared.own.Store(own)
			}
			done = done && shared.own.Load() != nil // another task of the srun may have ended the part already
		}
		if step == beginStep {
			close(shared.begun)
		}
	}
	return nil
}

// askEverywhere is one round of a step. It is done only if all say so in the same round, so no old vote counts.
// This node is asked directly as well, since it may not be in the list.
func (c *Catalog) askEverywhere(ctx context.Context, call spreadCall, share spread.Share) (done bool, err error) {
	var theirs spreadAnswer
	var theirErr error
	var calls sync.WaitGroup
	calls.Go(func() { theirs, theirErr = c.callAll(ctx, call, share.Nodes) })
	own, err := c.answerStep(ctx, call, share)
	calls.Wait()
	if err != nil {
		err = onNode(share.Node, err)
	}
	if err := cmp.Or(err, theirErr); err != nil {
		return false, err
	}
	if own.AtWork || theirs.AtWork {
		return false, nil
	}
	return true, checkSameData(share.Node, own.Data, share.Nodes[0], theirs.Data)
}
