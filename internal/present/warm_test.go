package present

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
)

func TestRequestsToWarmShareOnePass(t *testing.T) {
	for name, c := range map[string]struct {
		firstLeaves, othersNeedACLs bool
		passes                      int
	}{
		"all want the same":       {passes: 1},
		"the first client leaves": {firstLeaves: true, passes: 2},
		"the others need more":    {othersNeedACLs: true, passes: 2},
	} {
		synctest.Test(t, func(t *testing.T) {
			warms, passes, proceed := newSharedWarms(), 0, make(chan struct{})
			warm := func() error {
				passes++
				<-proceed
				return ErrTooLarge
			}
			first, leave := context.WithCancel(t.Context())
			defer leave()
			var requests sync.WaitGroup
			requests.Go(func() { _ = warms.do(first, false, warm) })
			synctest.Wait()
			for range 20 {
				requests.Go(func() {
					if err := warms.do(t.Context(), c.othersNeedACLs, warm); !errors.Is(err, ErrTooLarge) {
						t.Errorf("%s: a request got %v, and not the outcome of the pass", name, err)
					}
				})
			}
			synctest.Wait()
			if c.firstLeaves {
				leave()
			}
			close(proceed)
			requests.Wait()
			if passes != c.passes {
				t.Errorf("%s: %d passes, want %d", name, passes, c.passes)
			}
			_ = warms.do(t.Context(), false, warm)
			if passes != c.passes+1 {
				t.Errorf("%s: a later request got no pass of its own", name)
			}
		})
	}
}
