package catalog

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/delay"
	"stagefs/internal/fault"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const (
	// memberPatience lets a daemon that has just started find the others.
	memberPatience = 2 * time.Second
	// restartPatience is how long a node may be out of reach before it counts as dead.
	restartPatience = 10 * time.Second
	recallPause     = 250 * time.Millisecond
)

// spreadStep is what a call asks of a node.
type spreadStep string

const (
	// checkStep changes nothing.
	checkStep spreadStep = "check"
	// beginStep is done once the node's paths work.
	beginStep spreadStep = "begin"
	// prepareStep is done while the node has listed all, and its share fits or would fit. It evicts nothing.
	prepareStep spreadStep = "prepare"
	// takeStep says that all are prepared, so that the node may evict. It is done once the share is local.
	takeStep spreadStep = "take"
	// keepStep follows a success, and giveBackStep a failure.
	keepStep     spreadStep = "keep"
	giveBackStep spreadStep = "give back"
	releaseStep  spreadStep = "release"
)

// spreadCall passes between nodes. It has nothing that differs between the tasks of one srun.
type spreadCall struct {
	Step spreadStep `json:"step"`
	// ToAll has the node pass the call on to all of Nodes, and answer for them.
	ToAll bool            `json:"to_all,omitempty"`
	Who   source.Identity `json:"who"`

	Nodes  string     `json:"nodes,omitempty"` // in Slurm's syntax
	Refs   []text.Raw `json:"refs,omitempty"`
	NoWait bool       `json:"no_wait,omitempty"`

	Lease      text.Raw `json:"lease,omitempty"`
	TTLSeconds float64  `json:"ttl_seconds,omitempty"`
	Job        string   `json:"job,omitempty"` // in a release: the lease stays while this job has a step on the node
	Components []string `json:"components,omitempty"`

	// Lead, when the shares are kept, names the node that asks if that is not among Nodes. It has the lease too.
	Lead string `json:"lead,omitempty"`
	// Reason is why the shares are given back.
	Reason text.Raw `json:"reason,omitempty"`
}

// id is the same in all the steps of a spread.
func (call *spreadCall) id() string {
	request := *call
	request.Step, request.ToAll = "", false
	request.Lead, request.Reason = "", ""
	encoded, _ := json.Marshal(request) // it came as JSON
	sum := sha256.Sum256(encoded)
	return hex.EncodeToString(sum[:16])
}

// spreadAnswer is what one node, or all, say to a step.
type spreadAnswer struct {
	// AtWork says that the step is not done, and must be asked again.
	AtWork bool `json:"at_work,omitempty"`
	// Data has a word for each reference, which is equal on nodes that have the same data.
	Data []string `json:"data,omitempty"`
}

// spreadReply is an answer or an error, as it passes between nodes.
type spreadReply struct {
	spreadAnswer
	Error *api.Error `json:"error,omitempty"`
}

// onNode names the node in an error, and keeps its class.
func onNode(node string, err error) error {
	err = Classify(err)
	return fault.Of(err).Errorf("node %s: %w", node, err)
}

func checkSameData(node string, data []string, other string, otherData []string) error {
	if slices.Equal(data, otherData) {
		return nil
	}
	return fault.Differs.Errorf("nodes %s and %s do not have the same data: either their NAS mounts differ, or the source has changed "+
		"since one of them staged it; release and evict the version on them, and stage it again", node, other)
}

// awaitMembers returns nil if all the nodes are alive in the pool.
func (c *Catalog) awaitMembers(ctx context.Context, nodes []string) error {
	for began := time.Now(); ; {
		absent := slices.DeleteFunc(slices.Clone(nodes), func(node string) bool { return c.opt.Pool.AddressOf(node) != "" })
		if len(absent) == 0 {
			return nil
		}
		if time.Since(began) > memberPatience || !delay.Sleep(ctx, recallPause) {
			return fault.NotFound.Errorf("node %s%s is not in the pool, or is down; `stagefs pool status` lists the members", absent[0], andMore(len(absent)-1))
		}
	}
}

func andMore(others int) string {
	if others == 0 {
		return ""
	}
	return fmt.Sprintf(" (and %d more)", others)
}

// callAll has every node carry out a call. It goes through the first, so that the equal calls of an srun become one.
func (c *Catalog) callAll(ctx context.Context, call spreadCall, nodes []string) (spreadAnswer, error) {
	call.ToAll = true
	return c.shareCall(ctx, call, func(ctx context.Context) (spreadAnswer, error) {
		reply, err := c.callPatiently(ctx, nodes[0], call)
		switch {
		case err != nil:
			return spreadAnswer{}, onNode(nodes[0], err)
		case reply.Error != nil:
			return spreadAnswer{}, reply.Error.Err()
		}
		return reply.spreadAnswer, nil
	})
}

// passOn is the first node's part in callAll.
func (c *Catalog) passOn(ctx context.Context, call spreadCall, nodes []string) (spreadAnswer, error) {
	call.ToAll = false
	return c.shareCall(ctx, call, func(ctx context.Context) (spreadAnswer, error) { return c.callEach(ctx, call, nodes) })
}

// callEach waits for all the nodes, and returns the data that they agree on.
func (c *Catalog) callEach(ctx context.Context, call spreadCall, nodes []string) (spreadAnswer, error) {
	answers, failures := make([]spreadAnswer, len(nodes)), make([]error, len(nodes))
	var calls sync.WaitGroup
	for i, node := range nodes {
		calls.Go(func() {
			reply, err := c.callPatiently(ctx, node, call)
			if err == nil && reply.Error != nil {
				err = reply.Error.Err()
			}
			if err != nil {
				failures[i] = onNode(node, err)
			}
			answers[i] = reply.spreadAnswer
		})
	}
	calls.Wait()
	failures = slices.DeleteFunc(failures, func(err error) bool { return err == nil })
	if len(failures) > 0 {
		return spreadAnswer{}, fmt.Errorf("%w%s", failures[0], andMore(len(failures)-1))
	}
	if slices.ContainsFunc(answers, func(a spreadAnswer) bool { return a.AtWork }) {
		return spreadAnswer{AtWork: true}, nil
	}
	for i, node := range nodes {
		if err := checkSameData(nodes[0], answers[0].Data, node, answers[i].Data); err != nil {
			return spreadAnswer{}, err
		}
	}
	return answers[0], nil
}

// callPatiently calls again if a node restarts. Each step can be repeated.
func (c *Catalog) callPatiently(ctx context.Context, node string, call spreadCall) (spreadReply, error) {
	var lost time.Time
	for {
		began := time.Now()
		reply, err := c.callNode(ctx, node, call)
		if err == nil || ctx.Err() != nil {
			return reply, err
		}
		wasAtWork := time.Since(began) > 2*restartPatience // a silent node is given up sooner
		if lost.IsZero() || wasAtWork {
			lost = time.Now()
		}
		if time.Since(lost) > restartPatience || !delay.Sleep(ctx, recallPause) {
			return reply, fault.Other.Errorf("its daemon is dead or out of reach (%w); see `stagefs pool status`, or leave it out of the list", err)
		}
	}
}

// callNode returns an error only if there was no answer.
func (c *Catalog) callNode(ctx context.Context, node string, call spreadCall) (reply spreadReply, err error) {
	if node == c.opt.Pool.Name() {
		return c.answerSpread(ctx, call)
	}
	address := c.opt.Pool.AddressOf(node)
	if address == "" {
		return reply, fault.Other.Errorf("it has left the pool")
	}
	request, err := json.Marshal(call)
	if err != nil {
		return reply, err
	}
	answer, err := c.opt.Pool.Call(ctx, address, request)
	if err != nil {
		return reply, err
	}
	err = json.Unmarshal(answer, &reply)
	return reply, err
}
