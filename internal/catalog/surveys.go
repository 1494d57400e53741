package catalog

import (
	"context"
	"sync"
	"sync/atomic"

	"stagefs/internal/source"
)

// surveys has each user's comparisons of one generation with its source take turns and share their
// outcomes, so that all the tasks of a job array cost two walks. Its zero value is ready.
type surveys struct {
	mu     sync.Mutex
	byUser map[uint32]*userSurveys
}

type userSurveys struct {
	turn  chan struct{} // guards last
	begun atomic.Int64
	last  surveyOutcome
}

type surveyOutcome struct {
	number  int64 // the count of surveys begun, with this one
	who     source.Identity
	changed bool
}

func (s *surveys) of(uid uint32) *userSurveys {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byUser == nil {
		s.byUser = map[uint32]*userSurveys{}
	}
	if s.byUser[uid] == nil {
		s.byUser[uid] = &userSurveys{turn: make(chan struct{}, 1)}
	}
	return s.byUser[uid]
}

// do calls walk, unless a walk with the same rights has both begun and succeeded since do was called.
func (s *surveys) do(ctx context.Context, who source.Identity, walk func() (changed bool, err error)) (bool, error) {
	user := s.of(who.UID)
	before := user.begun.Load()
	select {
	case user.turn <- struct{}{}:
		defer func() { <-user.turn }()
	case <-ctx.Done():
		return false, context.Cause(ctx)
	}
	if last := user.last; last.number > before && last.who.Equal(who) {
		return last.changed, nil
	}
	number := user.begun.Add(1)
	changed, err := walk()
	if err == nil {
		user.last = surveyOutcome{number: number, who: who, changed: changed}
	}
	return changed, err
}
