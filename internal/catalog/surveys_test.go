package catalog

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"

	"stagefs/internal/source"
)

func TestCrowdSharesASurveyThatBeganAfterItCame(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s surveys
		var requests sync.WaitGroup
		who, walks, proceed := source.Identity{UID: 1}, 0, make(chan struct{})
		// The first walk has missed a change, and the second fails.
		walk := func() (bool, error) {
			walks++
			<-proceed
			if walks == 2 {
				return false, errors.New("its client has left")
			}
			return walks > 1, nil
		}
		requests.Go(func() { _, _ = s.do(t.Context(), who, walk) })
		synctest.Wait()
		for range 100 {
			requests.Go(func() {
				if changed, err := s.do(t.Context(), who, walk); !changed && err == nil {
					t.Error("a request got the outcome of a walk that had begun before it, or had failed")
				}
			})
		}
		synctest.Wait()
		if changed, _ := s.do(t.Context(), source.Identity{UID: 2}, func() (bool, error) { return true, nil }); !changed {
			t.Error("another user got no walk")
		}
		requests.Go(func() { _, _ = s.do(t.Context(), who.With([]int{7}), walk) })
		synctest.Wait()
		close(proceed)
		requests.Wait()
		if walks != 4 {
			t.Errorf("%d walks, want the first, the failed one, one for the crowd and one for other groups", walks)
		}
	})
}
