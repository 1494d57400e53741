package catalog

import (
	"testing"
	"time"
)

func TestPauseDoublesOnlyOnceItHasPassed(t *testing.T) {
	now := time.Unix(1000, 0)
	for name, c := range map[string]struct {
		last backoff
		want time.Duration
	}{
		"the first failure": {backoff{}, time.Second},
		"within the pause":  {backoff{4 * time.Second, now.Add(time.Second)}, 4 * time.Second},
		"after the pause":   {backoff{4 * time.Second, now}, 8 * time.Second},
		"at the longest":    {backoff{time.Hour, now}, time.Hour},
	} {
		if got := c.last.next(now); got != c.want {
			t.Errorf("%s: the next pause is %v, want %v", name, got, c.want)
		}
	}
}
