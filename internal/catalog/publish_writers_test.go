package catalog

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stagefs/internal/publish"
)

func TestAbandonedPublicationsDoNotPileUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var writers publishWriters
		var begun atomic.Int64
		answers := make(chan struct{})
		write := func() (publish.Result, error) {
			begun.Add(1)
			<-answers
			return publish.Result{Packs: 1}, nil
		}
		giveUp := func(uid uint32) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, _ = writers.do(ctx, uid, write)
		}
		for range 100 {
			giveUp(1)
		}
		giveUp(2)
		if got := begun.Load(); got != maxPublishWriters+1 {
			t.Errorf("%d writers hang, want %d of one user and one of another", got, maxPublishWriters)
		}
		close(answers)
		if result, err := writers.do(t.Context(), 1, write); err != nil || result.Packs != 1 {
			t.Errorf("once the NAS answers: %+v, %v", result, err)
		}
	})
}
