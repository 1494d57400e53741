package model

import "sync"

// stagings records the requests that may have a version staging since the daemon was last at rest.
// A request that arrives meanwhile may join one, and then gets the source as that one saw it.
type stagings struct {
	mu       sync.Mutex
	requests []*staging
}

type staging struct{ began, ended moment }

// add records a request. It counts as going on until end is called.
func (s *stagings) add(began moment) (end func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	request := &staging{began, forever}
	s.requests = append(s.requests, request)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		request.ended = now()
	}
}

// earliest returns the start of the first request that had not ended at a moment, or else that moment.
func (s *stagings) earliest(at moment) moment {
	s.mu.Lock()
	defer s.mu.Unlock()
	first := at
	for _, request := range s.requests {
		if request.ended >= at {
			first = min(first, request.began)
		}
	}
	return first
}

func (s *stagings) reset() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.requests = nil
}
