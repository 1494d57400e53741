package daemon

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/pathlist"
)

// listLimit is how long a client may take to send a list of paths.
const listLimit = 10 * time.Minute

// storeList serves api.RoutePaths. The list goes to the disk as it arrives.
func (d *daemon) storeList(w http.ResponseWriter, r *http.Request) {
	p, ok := r.Context().Value(peerKey{}).(*peer)
	if !ok {
		return
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(listLimit))
	stored, err := d.receiveList(p, r)
	event := api.Event[api.StoredList]{Result: &stored}
	if err != nil {
		event = api.Event[api.StoredList]{Error: api.ErrorOf(err)}
	}
	if err != nil && !errors.Is(err, api.ErrBusy) {
		d.metrics.failed(err)
	}
	w.Header().Set("Content-Type", "application/x-ndjson")
	_ = control.SetWriteDeadline(time.Now().Add(ioLimit))
	_ = json.NewEncoder(w).Encode(event) // a client that has gone needs no answer
}

func (d *daemon) receiveList(p *peer, r *http.Request) (api.StoredList, error) {
	if err := cmp.Or(p.refusal, p.waitRefusal); err != nil {
		return api.StoredList{}, err
	}
	endTurn, err := p.takeTurn(r.Context(), heavy)
	if err != nil {
		return api.StoredList{}, err
	}
	defer endTurn()
	query := r.URL.Query()
	paths, _ := strconv.ParseInt(query.Get("paths"), 10, 64) // the store refuses a list of no paths
	return d.catalog.AddList(r.Context(), p.caller, pathlist.Summary{Paths: paths, Bytes: r.ContentLength, Sum: query.Get("sha256")}, r.Body)
}
