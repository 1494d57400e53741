package pool

import (
	"cmp"
	"context"
	"sync"
	"time"

	"stagefs/internal/manifest"
)

const (
	// Answers are kept for the nodes that ask the same a little later.
	answerLife   = 2 * time.Minute
	answerBudget = 96 << 20
	// answerOverhead is about what an entry takes beside its key and its content.
	answerOverhead = 256
	// answerLimit is how long a node works on one. A directory of a million names takes about a minute.
	answerLimit = 10 * time.Minute
)

// answeringKey marks the context in which a Local works out an answer.
type answeringKey struct{}

// answers is a node's recent answers, and those that it is working on. Each belongs to one user.
type answers struct {
	mu     sync.Mutex
	byKey  map[string]*answer
	oldest []*answer // of those that are done
	bytes  int
}

// answer has its result once done is closed.
type answer struct {
	key     string
	began   time.Time
	done    chan struct{}
	ended   time.Time
	content []byte
	err     error
}

func (a *answer) size() int { return len(a.key) + len(a.content) + answerOverhead }

// answer returns one that was begun after since.
func (p *Pool) answer(ctx context.Context, local Local, q Question, since time.Time) ([]byte, error) {
	key := manifest.AppendString(appendIdentity(nil, q.Who), local.Key())
	key = append(key, q.Text...)
	for {
		a, mine := p.answers.join(string(key), since)
		if mine && !p.spawn(func() { p.workOut(a, local, q) }) {
			p.answers.land(a, nil, context.Canceled)
		}
		select {
		case <-a.done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if mine || !a.began.Before(since) {
			return a.content, a.err
		}
	}
}

// workOut outlives the node that asked first.
func (p *Pool) workOut(a *answer, local Local, q Question) {
	ctx, cancel := context.WithTimeout(context.WithValue(p.ctx, answeringKey{}, true), answerLimit)
	defer cancel()
	content, err := local.Answer(ctx, q)
	if len(content) > MaxAnswer {
		content, err = nil, cmp.Or(err, errLacking)
	}
	p.answers.land(a, content, err)
}

// join returns the answer to wait for, and whether the caller must work it out. One in progress may be too old.
func (t *answers) join(key string, since time.Time) (a *answer, mine bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	a = t.byKey[key]
	if a != nil && (a.ended.IsZero() || !a.began.Before(since)) {
		return a, false
	}
	if t.byKey == nil {
		t.byKey = map[string]*answer{}
	}
	a = &answer{key: key, began: time.Now(), done: make(chan struct{})}
	t.byKey[key] = a
	return a, true
}

func (t *answers) land(a *answer, content []byte, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	a.content, a.err, a.ended = content, err, time.Now()
	close(a.done)
	if err != nil {
		delete(t.byKey, a.key)
		return
	}
	t.oldest = append(t.oldest, a)
	t.bytes += a.size()
	for t.bytes > answerBudget {
		t.dropOldestLocked()
	}
}

func (t *answers) dropOldestLocked() {
	a := t.oldest[0]
	t.oldest[0] = nil
	t.oldest = t.oldest[1:]
	t.bytes -= a.size()
	if t.byKey[a.key] == a {
		delete(t.byKey, a.key)
	}
}

func (t *answers) sweep(now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.oldest) > 0 && now.Sub(t.oldest[0].ended) > answerLife {
		t.dropOldestLocked()
	}
}
