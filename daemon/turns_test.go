package daemon

import (
	"context"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"stagefs/internal/api"
	"stagefs/internal/catalog"
)

// slowClient takes no answer until reads is closed.
type slowClient struct {
	*httptest.ResponseRecorder
	reads chan struct{}
}

func (c slowClient) Write(p []byte) (int, error) {
	<-c.reads
	return len(p), nil
}

func TestUnreadAnswersHoldUpOnlyTheirUsersLikeRequests(t *testing.T) {
	for kind, most := range atOnce {
		synctest.Test(t, func(t *testing.T) {
			d, admission, reads := &daemon{}, newAdmission(), make(chan struct{})
			// send returns the count of the requests that have been carried out.
			send := func(uid uint32, kind cost, count int64) *atomic.Int64 {
				served := new(atomic.Int64)
				handler := plain(d, kind, func(context.Context, catalog.Caller, api.Empty) (api.Empty, error) {
					served.Add(1)
					return api.Empty{}, nil
				})
				for range count {
					ticket, _ := admission.admit(uid, true)
					ctx := context.WithValue(t.Context(), peerKey{}, &peer{ticket: ticket})
					go handler(slowClient{httptest.NewRecorder(), reads}, httptest.NewRequestWithContext(ctx, http.MethodPost, "/", nil))
				}
				synctest.Wait()
				return served
			}
			crowd := send(1, kind, most+130)
			if got := crowd.Load(); got != most {
				t.Errorf("cost %d: %d answers are in memory, want %d", kind, got, most)
			}
			if send(2, kind, 1).Load() != 1 {
				t.Errorf("cost %d: another user waits", kind)
			}
			for other := range atOnce {
				if other != kind && send(1, other, 1).Load() != 1 {
					t.Errorf("cost %d: a request of cost %d waits", kind, other)
				}
			}
			close(reads)
			synctest.Wait()
			if got := crowd.Load(); got != most+130 {
				t.Errorf("cost %d: only %d were served in the end", kind, got)
			}
		})
	}
}
